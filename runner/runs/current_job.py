"""Finds a run's current Slurm job, which is either its first job or a successor.

A run may also have no job for a while: it may be waiting in a backlog, or waiting for its `--after` parent to queue it.
"""

import contextlib
import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from runner.host.attempts import REQUEUED, read_attempts
from runner.host.backlog import find_dependent
from runner.host.launch import Submission
from runner.host.tickets import LaterJobs
from runner.runs.liveness import GONE, UNKNOWN, Queue, QueueEntry, ask_slurm, queue_entry
from runner.runs.recovery import queued_jobs, recover_submission
from trainer.errors import BadInput
from trainer.run.folder import RunFolder
from trainer.run.stored import DamagedFile

STRANDED = "STRANDED"
"""The state of a run that is stuck in a backlog. Each job of a sweep queues runs from the backlog as it ends, so the
waiting runs are stuck once the sweep has no job left."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CurrentJob:
    submission: Submission | None
    """The run's submission, with this job's id in place of the first job's."""
    entry: QueueEntry

    @property
    def job_id(self) -> str | None:
        return self.submission.job_id if self.submission else None


def find_jobs(runs: Sequence[RunFolder]) -> list[CurrentJob]:
    """Returns each run's current job. One `squeue` call is usually enough for all the runs."""
    submissions = {run: submission for run in runs if (submission := read_submission(run))}
    later = {run: LaterJobs.read(run, submission.time) for run, submission in submissions.items()}
    candidates = {run: _last_two_jobs(submissions[run], later[run]) for run in submissions}
    finder = _Finder(ask_slurm(job for jobs in candidates.values() for job in jobs))
    return [finder.find(run, candidates[run], later[run]) if run in later else CurrentJob(None, GONE) for run in runs]


def _last_two_jobs(submission: Submission, later: LaterJobs) -> list[Submission]:
    """Returns a copy of the submission for each of the run's last two jobs, with that job's id.

    Both jobs can be in the queue at once, because a successor is queued before its predecessor ends. Any older job has
    left the queue.
    """
    job_ids = later.with_first_job(submission.job_id)
    return [replace(submission, job_id=job_id) for job_id in job_ids[-2:]] or [submission]


def _last_used(run: RunFolder, jobs: Sequence[CurrentJob]) -> CurrentJob:
    """Returns the job to show for a run whose jobs have all ended.

    This is normally the newest job. But a successor may be queued and never needed, because the run ends in the job
    before it. That earlier job is then returned.
    """
    with contextlib.suppress(BadInput):
        for attempt in read_attempts(run)[-1:] if len(jobs) > 1 else ():
            if attempt.job_id == jobs[0].job_id and attempt.outcome not in (None, REQUEUED):
                return jobs[0]
    return jobs[-1]


def is_in_backlog(run: RunFolder) -> bool:
    submission = read_submission(run)
    return bool(submission and not submission.is_cancelled and LaterJobs.read(run, submission.time).waits_in)


class _Finder:
    """Finds the current job of each run from one listing of the queue, and caches any further queries to Slurm."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._has_jobs = functools.cache(lambda owner: bool(queued_jobs(Path(owner), with_aux_jobs=True)))
        self._parent_job = functools.cache(lambda parent: find_jobs([parent])[0])

    def find(self, run: RunFolder, candidates: Sequence[Submission], later: LaterJobs) -> CurrentJob:
        jobs = [CurrentJob(submission, queue_entry(run, submission, self._queue)) for submission in candidates]
        job, submission = (
            next((job for job in jobs if job.entry.is_live), None) or _last_used(run, jobs),
            candidates[-1],
        )
        if job.entry.is_live or job.entry is UNKNOWN or submission.is_local or submission.is_cancelled:
            return job
        entry = self._entry_without_job(run, later)
        return CurrentJob(replace(submission, job_id=None), entry) if entry else job

    def _entry_without_job(self, run: RunFolder, later: LaterJobs) -> QueueEntry | None:
        """Returns the state of a run that has no job in the queue, but is due to get one.

        A waiting run moves from its `--after` parent's list of dependents to a backlog, and from there to Slurm's
        queue. This method checks those places in the same order, so it can't miss a run that moves on meanwhile.
        """
        if self._waits_for_parent(run, later.submitted):
            return QueueEntry("PENDING", "Dependency")
        if later.waits_in and self._has_jobs(later.waits_in):
            return QueueEntry("PENDING", "waits for room under the limit on submitted jobs")
        if LaterJobs.read(run, later.submitted) != later:
            return QueueEntry("PENDING", "being submitted")
        if later.waits_in:
            return QueueEntry(
                STRANDED, later.refusal or "it waited for room in the queue, and no job is left to queue it"
            )
        return None

    def _waits_for_parent(self, run: RunFolder, submitted: float) -> bool:
        """Returns whether the run's parent is pending or running, and will queue the run when it finishes."""
        with contextlib.suppress(BadInput, OSError):
            # The ticket in the parent's folder lets the parent queue this run's job when the parent finishes.
            if (after := run.read_record().get("after")) and (ticket := find_dependent(RunFolder(Path(after)), run)):
                parent = self._parent_job(RunFolder(Path(after)))
                # If this run's job had a Slurm dependency on the parent's current job, the parent won't queue another.
                is_left_to_slurm = ticket.after_job is not None and ticket.after_job == parent.job_id
                return ticket.submitted == submitted and parent.entry.is_live and not is_left_to_slurm
        return False


def read_submission(run: RunFolder) -> Submission | None:
    """Returns the run's submission. If the submission has no job id, the id is taken from the run's latest attempt.

    Slurm may have accepted a job whose id was never recorded, because the reply of `sbatch` was lost or the submitting
    process was interrupted. A damaged submission is rebuilt from the run's other files.
    """
    try:
        submission = Submission.read(run)
    except DamagedFile as damage:
        if not run.is_inaccessible():
            _warn_of_damage(damage.problem)
        return recover_submission(run)
    if submission and submission.job_id is None and not submission.is_local:
        with contextlib.suppress(BadInput):
            for attempt in read_attempts(run)[-1:]:
                if attempt.number >= submission.first_attempt:
                    return replace(submission, job_id=attempt.job_id)
    return submission


@functools.cache
def _warn_of_damage(problem: str) -> None:
    log.warning("%s, so the run's job is looked up in its other files.", problem)
