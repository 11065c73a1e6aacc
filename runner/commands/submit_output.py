"""Prints the outcome of `submit` and `resume`. The commands import this module lazily, because it loads numpy."""

import shlex
from collections.abc import Sequence

from runner.commands.after_submit import print_queued, run_or_wait
from runner.host.launch import Submission
from runner.host.tickets import job_ids_of
from runner.job.plan import Plan
from runner.runs.registry import run_name
from runner.runs.sweep_folder import SweepFolder
from runner.runs.tables import cost, count_states
from runner.slurm.arrays import array_id
from runner.submission.evaluation import submit_validation_jobs
from runner.submission.run import SubmitOptions, submit
from runner.submission.sweep import SweepEntry


def submit_and_report(plan: Plan, options: SubmitOptions, wait: bool) -> None:
    """Submits one run and prints what happened.

    If the run is local, this then runs it. If it is queued and `wait` is true, this waits until it ends.
    """
    if submit(plan, options):
        print_queued([plan], wait)
        jobs = submit_validation_jobs([plan])
        print_queued(jobs, wait=True)
        run_or_wait([plan], wait)
        if wait and jobs:
            run_or_wait(jobs, wait)
    else:
        print(f"{plan.name} is finished already; raise trainer.steps to continue. The model is in {plan.run.model}")


def report_sweep(folder: SweepFolder, entries: Sequence[SweepEntry], wait: bool) -> None:
    """Prints which of a sweep's points will run.

    If the points are local, this then runs them. If they are queued and `wait` is true, this waits until they end.
    """
    due = [entry for entry in entries if entry.is_due]
    skipped = [entry for entry in entries if not entry.is_due]
    plans, name = [entry.plan for entry in due], folder.path.name
    for entry in skipped:
        if entry.skip_reason:
            print(f"{run_name(entry.plan.run)} is skipped: {entry.skip_reason}")
    if due:
        print(f"{name}: {len(due):,} to run ({count_states(entry.state for entry in due)}), {cost(plans)}.")
    if skipped:
        print(f"{name}: {len(skipped):,} left as they are ({count_states(entry.state for entry in skipped)}).")
    if queued := [job_ids_of(plan.run, Submission.of(plan.run))[:1] for plan in plans if not plan.is_local]:
        jobs = list(dict.fromkeys(array_id(job_id) for job_ids in queued for job_id in job_ids))
        if waiting := queued.count([]):
            print(f"{len(queued) - waiting:,} are queued, in {folder.path}")
            print(f"{waiting:,} can't be queued yet. They will be queued by the jobs that they wait for.")
        else:
            print(f"They are queued as job {', '.join(jobs)}, in {folder.path}")
        if not wait:
            print(f"To watch them: python -m runner status --watch {shlex.quote(str(folder.path))}")
    if validation_jobs := submit_validation_jobs(plans):
        print("Each point with validation.job_devices has a validation job, which starts when the point starts.")
    run_or_wait(plans, wait, [entry.plan.run for entry in entries])
    if wait and validation_jobs:
        run_or_wait(validation_jobs, wait)
