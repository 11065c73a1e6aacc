"""Queues prepared runs in Slurm or starts them locally, and records the job id of each."""

import contextlib
import os
import socket
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from runner.host.backlog import add_dependent, forget_dependents
from runner.host.launch import Submission
from runner.host.tickets import BatchJob, Refused, Ticket
from runner.job.plan import Plan
from runner.runs.parallel_io import for_each
from runner.runs.registry import register
from runner.runs.status import Status
from runner.slurm.arrays import ArrayThrottle, split_into_arrays
from runner.slurm.executors import batch_job, parent_dependency, parent_job, queue, start_now
from runner.slurm.interrupts import raise_if_interrupted
from runner.slurm.submit_limit import drop_stranded, hold_back
from trainer.errors import BadInput
from trainer.run.folder import RunFolder
from trainer.system.files import write_json


def enqueue(plans: Sequence[Plan], max_parallel: int | None = None, live: Sequence[Status] = ()) -> None:
    """Queues the runs in Slurm, as job arrays where possible.

    Runs that exceed the site's limit on submitted jobs wait in a backlog. `live` holds the runs that are already
    pending or running, which count towards `max_parallel`. Local runs are only marked as pending, and `start_pending`
    starts each of them later.
    """
    raise_if_interrupted()
    for_each(_mark_pending, plans)
    register(dict.fromkeys(plan.root.path for plan in plans))
    throttle = ArrayThrottle(max_parallel, (status.job_id for status in live if status.job_id and not status.is_local))
    queued, waiting, refusal = 0, list[tuple[Plan, Ticket]](), None
    positions = {plan.run: position for position, plan in enumerate(plans)}
    try:
        for array in split_into_arrays([plan for plan in plans if not plan.is_local]):
            raise_if_interrupted()
            batch, after_job = batch_job(array[0], max_parallel), parent_job(array[0])
            if not queued and not waiting:
                # Runs that an earlier submission left stuck in the backlog must not be started by the new jobs.
                drop_stranded(batch.owner)
            # A ticket is the record from which a compute node can later queue another job for a run.
            tickets = _issue_tickets(batch, array, positions, after_job)
            # The array must wait outside Slurm's queue if the limit on submitted jobs was reached. It must also wait if
            # its `--after` parent is in a backlog, because the parent then has no job for a Slurm dependency to name.
            if refusal or (array[0].after and not after_job):
                waiting += zip(array, tickets, strict=True)
                continue
            holders = [f"afterany:{holder}" for holder in throttle.holders(len(array))]
            try:
                job_ids = queue(batch, array, tickets, [*parent_dependency(array[0], after_job), *holders])
            except Refused as error:
                if not error.is_limit:
                    raise
                refusal = error
                waiting += zip(array, tickets, strict=True)
                continue
            throttle.take(job_ids)
            queued += len(array)
            for_each(lambda entry: _record_queued(*entry), zip(array, tickets, job_ids, strict=True))
        hold_back(waiting, refusal)
    except BadInput as error:
        advice = f"{queued} of {len(plans)} runs are queued; repeat the command to queue the others"
        raise BadInput(*error.errors, *([advice] if len(plans) > 1 else [])) from None
    finally:
        clear_pending([plan for plan in plans if not plan.is_local])


def _issue_tickets(
    batch: BatchJob, plans: Sequence[Plan], positions: Mapping[RunFolder, int], after_job: str | None
) -> list[Ticket]:
    """Saves the batch script's settings to a file, and returns one ticket per run. Each ticket points to the file."""
    file = Path(batch.folder, f"settings-{uuid.uuid4().hex[:8]}.json")
    file.parent.mkdir(parents=True, exist_ok=True)
    write_json(file, asdict(batch))
    return [
        Ticket(str(plan.run.path), Submission.of(plan.run).time, str(file), positions[plan.run], after_job)
        for plan in plans
    ]


def _record_queued(plan: Plan, ticket: Ticket, job_id: str) -> None:
    _record_job_id(plan, job_id)
    if plan.after:
        # This run's Slurm dependency names only the parent's current job. If the parent finishes in a successor job
        # instead, that job uses this ticket to queue this run again. The write fails if the parent's folder belongs to
        # another user, and this run then relies on the Slurm dependency alone.
        with contextlib.suppress(OSError):
            add_dependent(plan.after, ticket)


def start_pending(plan: Plan) -> str | None:
    """Starts a pending local run, and returns its process id.

    Returns None if the run was cancelled or submitted again while it waited.
    """
    raise_if_interrupted()
    submission = Submission.read(plan.run)
    if submission is None or submission.is_cancelled or submission.submitter != os.getpid():
        return None
    # Update the submission's time, because the run may have waited long for its turn. If the process started
    # over a minute after that time, `liveness.py` would treat it as an unrelated process that reuses the pid.
    replace(submission, time=time.time()).write(plan.run)
    job_id = start_now(plan)
    _record_job_id(plan, job_id)
    return job_id


def clear_pending(plans: Sequence[Plan]) -> None:
    """Clears the `submitter` field of the runs that this process has not queued or started.

    Otherwise `baton status` would show those runs as pending for as long as this process lives.
    """
    for plan in plans:
        if (submission := Submission.read(plan.run)) and submission.submitter == os.getpid():
            replace(submission, submitter=None).write(plan.run)


def _mark_pending(plan: Plan) -> None:
    """Writes a new submission that has no job id yet, and names this process as its submitter."""
    forget_dependents(plan.run)
    submission = Submission(plan.is_local, socket.gethostname(), time.time(), len(plan.run.attempts()) + 1)
    allocation = plan.allocation.job_id if plan.allocation else None
    replace(submission, submitter=os.getpid(), allocation=allocation, cluster=plan.cluster).write(plan.run)


def _record_job_id(plan: Plan, job_id: str) -> None:
    """Adds the job id to the run's submission. The file is read again, so that a recent cancellation isn't lost."""
    replace(Submission.of(plan.run), job_id=job_id, submitter=None).write(plan.run)
