"""Arranges a run's next attempt, by requeueing its job or else by queueing a new job, called a successor.

The site's rules decide when a successor is queued:

- If the site allows `scontrol requeue`: only after that call fails.
- If it forbids requeueing, or its nodes lack `scontrol`: when the attempt begins, so that the run survives a lost node.
- If it preempts jobs by cancelling them: as soon as Slurm begins to end the job.

A successor has an `afterany` dependency on the job before it, so two jobs never write to the run at once. The successor
is cancelled when the run is over.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

from runner.host.attempts import FINISHED, REQUEUED, read_attempts
from runner.host.backlog import Backlog, release_dependents
from runner.host.launch import Launch, Submission
from runner.host.outcome import ExitInfo
from runner.host.scontrol import CANCEL, NODE_FAILURE, PREEMPTED, SlurmJob, SlurmState, is_in_queue, update_job
from runner.host.tickets import BatchJob, EntryPoint, Refused, Ticket, job_ids_of
from trainer.errors import BadInput
from trainer.run.folder import RunFolder
from trainer.system.processes import set_env


class NextJob:
    """Provides the Slurm job for a run's next attempt: either the current job, requeued, or a successor.

    Only the head node's supervisor uses this class. `ticket` holds what is needed to queue a job for the run.
    """

    def __init__(self, job: SlurmJob, launch: Launch, ticket: Ticket, entry: EntryPoint) -> None:
        self.job, self._launch, self._ticket, self._entry = job, launch, ticket, entry
        self._batch = BatchJob.read(ticket.batch_file)
        # A job that Slurm has requeued may have a successor from its earlier attempt.
        job_ids = job_ids_of(ticket.run, Submission.of(ticket.run))
        self._successor = job_ids[-1] if job.job_id in job_ids[:-1] else None
        self.is_requeued = False
        """Whether the current job has been requeued, and so stays in the queue."""

    def prepare(self, log: Callable[[str], None]) -> None:
        """Queues a successor now, if this job can't be requeued."""
        if self._launch.is_resumable and not self._followed_job() and not self.job.can_requeue():
            self.queue_successor(log)

    def queue_successor(self, log: Callable[[str], None]) -> Refused | None:
        """Queues a successor unless one is in the queue already. Returns None on success, and otherwise the refusal."""
        if self._successor and is_in_queue(self._successor):
            return None
        followed = [f"after:{job_id}"] if (job_id := self._followed_job()) else []
        try:
            with self._submitters_environment():
                self._successor = self._ticket.queue(self._entry, [f"afterany:{self.job.job_id}", *followed])
        except Refused as refusal:
            self._successor = None
            log(f"Could not queue a successor: {refusal}")
            return refusal
        log(f"Job {self._successor} is queued to continue the run if this job ends first.")
        return None

    def come_back(self, exit_info: ExitInfo, log: Callable[[str], None]) -> str | None:
        """Requeues the job or queues a successor. Returns None on success, and otherwise an error message.

        If the successor would exceed the limit on submitted jobs, the run waits in the backlog instead.
        """
        is_requeued, exclusion = exit_info.slurm_state.is_requeued, exit_info.exclusion
        error = None if is_requeued or self._successor else self.job.requeue()
        self.is_requeued = is_requeued or not (self._successor or error)
        if not self.is_requeued and (refusal := self.queue_successor(log)):
            if not refusal.is_limit:
                return f"scontrol could not requeue the job ({error}), and {refusal}" if error else str(refusal)
            Backlog(self._batch.owner).add(self._ticket)
        job_id = self.job.job_id if self.is_requeued else self._successor
        if job_id and exclusion:
            error = update_job(job_id, f"ExcNodeList={exclusion}")
            log(f"Could not exclude {exclusion}: {error}" if error else f"The next attempt avoids {exclusion}.")
        followed = self._followed_job() if self.is_requeued else None
        if followed and (error := update_job(self.job.job_id, f"Dependency=after:{followed}")):
            log(f"Could not make the next attempt wait for job {followed}: {error}")
        return None

    def leave(self, outcome: str | None) -> None:
        """Cancels an unneeded successor and queues waiting runs, just before the current job ends for good.

        The waiting runs are those in the backlog and, if this run has finished, those that were submitted with
        `--after` this run.
        """
        if outcome != REQUEUED:
            self._cancel_successor()
        # A user who runs `scancel` may want to empty the queue, so a cancelled job queues no further runs.
        if self.job.last_state.cause == CANCEL:
            return
        try:
            self._queue_waiting_runs(has_finished=outcome == FINISHED)
        except (BadInput, OSError) as error:
            # The error is only printed, because this job's exit code must tell Slurm how the job's own run ended.
            print(f"The waiting runs could not be queued: {error}")

    def on_killing(self, state: SlurmState, log: Callable[[str], None]) -> None:
        """Queues or cancels the successor as soon as Slurm begins to end the job.

        This can't wait for the end of the attempt, because Slurm may kill the supervisor before then.
        """
        if state.cause == CANCEL:
            self._cancel_successor()
        elif state.cause in (PREEMPTED, NODE_FAILURE) and not state.is_requeued:
            self.queue_successor(log)

    def _cancel_successor(self) -> None:
        if self._successor:
            self._batch.cancel(self._successor)
            self._successor = None

    def _queue_waiting_runs(self, has_finished: bool) -> None:
        waiting = release_dependents(self._ticket.run, self.job.job_id) if has_finished else []
        for owner in dict.fromkeys([*waiting, self._batch.owner]):
            with self._submitters_environment():
                refusal = Backlog(owner).feed(self._entry)
            if refusal and not refusal.is_limit:
                print(f"The waiting runs of {owner} can't be queued from this node. {refusal}")

    @contextlib.contextmanager
    def _submitters_environment(self) -> Iterator[None]:
        """Unsets the visible-devices variable and removes this job's additions to `PYTHONPATH`, for the `with` block.

        A job that is queued within the block would otherwise inherit both.
        """
        changes = {"PYTHONPATH": self._launch.user_python_path()}
        changes |= {self._launch.mask_variable: None} if self._launch.mask_variable else {}
        before = {name: os.environ.get(name) for name in changes}
        set_env(os.environ, changes)
        try:
            yield
        finally:
            set_env(os.environ, before)

    def _followed_job(self) -> str | None:
        """If this is a validation job, returns the id of its training run's current job. Otherwise returns None."""
        if not (self._launch.command and self._launch.command.follows_job):
            return None
        run = RunFolder(self._ticket.run.path.parents[1])
        with contextlib.suppress(BadInput):
            running = [attempt.job_id for attempt in read_attempts(run)[-1:] if not attempt.ended]
            return [*running, *job_ids_of(run, Submission.of(run))[::-1]][0]
        return self._launch.command.follows_job
