"""Puts runs into a backlog when they exceed Slurm's limit on submitted jobs.

The backlog stores each run's `Ticket`, the record from which a job for the run can be queued later.
`runner/host/backlog.py` describes how the compute nodes queue those jobs.
"""

import contextlib
import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from runner.host.backlog import Backlog, add_dependent
from runner.host.supervisor import supervise
from runner.host.tickets import BatchJob, Refused, Ticket
from runner.job.plan import Plan
from runner.runs.parallel_io import for_each
from runner.runs.recovery import queued_jobs
from runner.slurm.executors import batch_script, clean_environment
from trainer.errors import BadInput


def hold_back(runs: Sequence[tuple[Plan, Ticket]], refusal: Refused | None) -> None:
    """Stores the runs that could not be queued directly, so that other jobs queue them later.

    The ticket of an `--after` run is stored in its parent's folder. The other runs go into the backlog, from which this
    function immediately queues as many as the limit allows. `refusal` is the error with which Slurm refused to queue
    the runs directly, if it did. Raises `BadInput` if runs would remain in the backlog with no job to queue them.
    """
    if not runs:
        return
    if any(_is_validated_beside(plan) for plan, _ in runs):
        raise BadInput(
            f"{refusal or 'The run named in --after has no Slurm job yet'}. A run with a validation job can't wait "
            "outside Slurm's queue; submit it later, or set validation.job_devices=null"
        )
    plan, batch = runs[0][0], BatchJob.read(runs[0][1].batch_file)
    backlog, parentless = Backlog(batch.owner), [ticket for plan, ticket in runs if not plan.after]
    no_room = (
        "Your limit on submitted jobs must have room for two more jobs, because each job queues the next before it ends"
    )
    with clean_environment(plan), _spare_place(plan, batch) as has_room:
        if refusal and not has_room:
            raise BadInput(f"{refusal}. {no_room}")
        for_each(backlog.add, parentless)
        refusal = backlog.feed(supervise, is_on_node=False) if parentless else None
    if refusal and not (refusal.is_limit and _has_jobs(batch.owner)):
        for_each(backlog.withdraw, parentless)
        raise BadInput(f"{refusal}. {no_room}") if refusal.is_limit else refusal
    for plan, ticket in runs:
        if plan.after:
            add_dependent(plan.after, replace(ticket, after_job=None))


def drop_stranded(owner: str) -> None:
    """Empties the backlog of a run or sweep if no job is left to queue the runs in it.

    If those runs stayed, a later job, such as an export, would unexpectedly queue them when it ends.
    """
    backlog = Backlog(owner)
    if (tickets := backlog.tickets()) and not _has_jobs(owner):
        for_each(backlog.withdraw, tickets)


def _has_jobs(owner: str) -> bool:
    return bool(queued_jobs(Path(owner), with_aux_jobs=True))


def _is_validated_beside(plan: Plan) -> bool:
    """Returns whether the plan is a validation job, or a run that has one."""
    return bool(plan.command.follows_job if plan.command else plan.config.validation.job_devices)


@contextlib.contextmanager
def _spare_place(plan: Plan, batch: BatchJob) -> Iterator[bool]:
    """Reserves one place under the limit on submitted jobs, so that the place is still free after the `with` block.

    This submits a held job, yields whether Slurm accepted it, and cancels it when the block ends. The free place is
    needed because a job queues the next run while it still counts towards the limit itself. If the limit were used up
    and all jobs ended at once, none of them could queue another run.
    """
    reply = subprocess.run(
        ["sbatch", "--hold", "--parsable"], input=batch_script([plan]), capture_output=True, text=True
    )
    try:
        yield reply.returncode == 0
    finally:
        if job_id := re.match(r"\d+", reply.stdout):
            batch.cancel(job_id[0])
