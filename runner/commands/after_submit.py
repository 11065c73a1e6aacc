"""The last stage of each command that submits work: prints the job ids, starts local runs, and waits if asked to."""

import shlex
from collections.abc import Sequence

import typer

from runner.host.launch import Submission
from runner.host.tickets import job_ids_of
from runner.job.plan import Plan
from runner.runs.registry import run_name
from runner.runs.status import read_statuses
from trainer.errors import EXIT_FAILED
from trainer.run.folder import RunFolder

EXIT_INTERRUPTED = 130


def run_or_wait(plans: Sequence[Plan], wait: bool, runs: Sequence[RunFolder] = ()) -> None:
    """Runs the local plans one after another and, with `wait`, follows the queued ones until they end.

    `plans` have just been enqueued. `runs` lists the runs that must finish; by default, these are the runs of `plans`.
    For a sweep, `runs` also has the points that were not enqueued this time. After running or waiting, this exits with
    a non-zero code unless all `runs` have finished.
    """
    from runner.submission.wait import report_outcome, run_locally, wait_for

    runs = runs or [plan.run for plan in plans]
    local = [plan for plan in plans if plan.is_local]
    if not wait and not local:
        return
    try:
        run_locally(local)
        statuses = read_statuses(runs) if local and (len(runs) == 1 or not wait) else wait_for(runs)
    except KeyboardInterrupt:
        print("No further runs will start." if local else "Stopped waiting. The queued jobs continue.")
        raise typer.Exit(EXIT_INTERRUPTED) from None
    if not report_outcome(statuses):
        raise typer.Exit(EXIT_FAILED)


def print_queued(plans: Sequence[Plan], wait: bool) -> None:
    """Prints the Slurm job id and the folder of each queued run."""
    queued = [plan for plan in plans if not plan.is_local]
    for plan in queued:
        job_ids = job_ids_of(plan.run, Submission.of(plan.run))
        state = f"is queued as job {job_ids[0]}" if job_ids else "will be queued by the job that it waits for"
        print(f"{run_name(plan.run)} {state}, in {plan.run.path}")
    if len(queued) == 1 and not wait:
        print(f"To watch it: python -m runner logs -f {shlex.quote(str(queued[0].run.path))}")
