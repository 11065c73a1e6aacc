"""Cancels runs. A run that is training saves a checkpoint before it stops, so it can be resumed later."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from runner.host.attempts import AttemptFiles
from runner.host.tickets import job_ids_of
from runner.runs.current_job import read_submission
from runner.runs.liveness import run_unfiltered
from runner.runs.parallel_io import for_each
from runner.runs.recovery import newest_cluster, queued_jobs
from runner.runs.status import RUNNING, Status
from trainer.errors import RunError

IDS_PER_CALL = 1000


def cancel(statuses: Sequence[Status]) -> None:
    """Cancels pending and running runs.

    Pending runs are cancelled first. Otherwise they would start in the slots that the running ones free.
    """
    # A running job is marked as cancelled, and gets no `scancel`. Its supervisor sees the mark, waits for the save and
    # ends the job. With `scancel`, Slurm would kill the job after KillWait seconds, even in the middle of the save.
    running = list(filter(_is_running, statuses))
    waiting = list(itertools.filterfalse(_is_running, statuses))
    job_ids: dict[str | None, set[str]] = defaultdict(set)
    for_each(_mark_cancelled, waiting)
    for status in waiting:
        if (submission := read_submission(status.run)) and not status.is_local:
            # The run may have a newer job than `status.job_id`: a successor, or a job that a node has just queued.
            newest = job_ids_of(status.run, submission)[-1:]
            job_ids[submission.cluster].update(filter(None, [status.job_id, *newest]))
        # If we can't enter the folder, we can't tell whether it holds one run or a sweep with many jobs. So cancel
        # every job whose batch script is in that folder.
        if status.run.is_inaccessible():
            job_ids[newest_cluster(status.run.path)].update(queued_jobs(status.run.path))
    try:
        for cluster, ids in job_ids.items():
            ordered = sorted(ids, key=lambda job_id: [int(part) for part in job_id.split("_")])
            for start in range(0, len(ordered), IDS_PER_CALL):
                _scancel(cluster, ordered[start : start + IDS_PER_CALL])
    finally:
        for_each(_mark_cancelled, running)


def _cluster(status: Status) -> str | None:
    submission = read_submission(status.run)
    return submission.cluster if submission else None


def _is_running(status: Status) -> bool:
    """Returns whether the job is running, and not just pending, configuring or completing."""
    return status.state == RUNNING and not status.reason


def _mark_cancelled(status: Status) -> None:
    """Marks the submission as cancelled. Supervisors check this mark, so even a job that is requeued stops."""
    try:
        if submission := read_submission(status.run):
            replace(submission, is_cancelled=True).write(status.run)
            for attempt in status.run.attempts()[submission.first_attempt - 1 :][-1:]:
                # This file only makes the supervisor notice the mark sooner, so a failure to create it is harmless.
                with contextlib.suppress(OSError):
                    AttemptFiles(attempt.path).cancel_file.touch()
    except OSError as error:
        if status.is_local or not status.job_id:
            raise RunError(f"{status.name} can't be cancelled, because {status.run.path} is not writable") from error
        # The mark could not be written, so only `scancel` can stop a running job. A job that is not running needs
        # nothing here, because the caller, `cancel()`, runs `scancel` on it anyway.
        if _is_running(status):
            _scancel(_cluster(status), [status.job_id])


def _scancel(cluster: str | None, job_ids: Sequence[str]) -> None:
    """Runs `scancel` on the jobs, with all the tasks of an array in one request."""
    tasks: dict[str, list[str]] = {}
    for job, _, task in (job_id.partition("_") for job_id in job_ids):
        tasks.setdefault(job, []).append(task)
    targets = [f"{job}_[{','.join(indices)}]" if indices[0] else job for job, indices in tasks.items()]
    note = f"job {', '.join(tasks)} is still in Slurm's queue, so cancel it again"
    try:
        reply = run_unfiltered(["scancel", *targets], cluster)
    except OSError as error:
        raise RunError(f"scancel: {error.strerror}; {note}") from error
    if reply.returncode:
        raise RunError(f"{reply.stderr.strip()}; {note}")
