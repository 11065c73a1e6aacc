"""The supervisor, which Slurm starts on each node to run one attempt, clean up after it and requeue the job.

An attempt passes through these states. The head node (rank 0) records its start and its end in `run.json`.

    starting -> running -> stopping (the trainer saves) -> ended
                   `------- exit, crash or stall ----------^

The processes are:

        Slurm: USR2 before the time limit, TERM to preempt, requeue or cancel
          |                                      |
          v  head node                           v  each worker node
        supervisor <------ shared files ------> supervisor
          `- child (`runner.node`)                `- child (`runner.node`)
               |- Ray's head and its workers           `- Ray and its workers
               `- trainer (the controller)

All these processes block the stop signals, because some clusters signal every process of a job. A supervisor doesn't
forward a signal; it creates the `stop` file. It sends only two signals to its own processes: USR1 to collect their
stacks after a stall, and KILL when the attempt is over. All other communication uses files in `logs/attempt-NNN/`:

    file          written by         read by            meaning
    stop          any supervisor     all supervisors    save and exit
    cancelled     `baton cancel`     head supervisor    stop, and don't requeue
    progress      evaluation job     head supervisor    this attempt saved some of its work
    error-*.json  whatever failed    head supervisor    the kind and message of an error
    pulse-N       supervisor N       head supervisor    node N is alive; its child's exit code
    exited        a worker node      head supervisor    a worker's child has exited
    joined-N      child N            children           Ray is up on node N; `joined-0` holds the head's address
    no-start-N    supervisor N       head supervisor    node N's container or environment didn't start
    stalled       head supervisor    all supervisors    write your processes' stacks to `stacks-N.txt`
    done          head supervisor    worker nodes       the attempt is over

Each supervisor mirrors `stop` and `stalled` in its node's scratch folder, where the child and the trainer look for
them. In that folder, the trainer touches a `heartbeat` file as it makes progress. After a stall, the trainer writes a
description of the work that it is waiting for into the scratch folder's `stalled` file.

When the head's child exits, `outcome.py` finds the cause and picks one outcome for the run:

    finished      the trainer exited with 0
    cancelled     the user ran `baton cancel` or `scancel`
    failed        bad input, an unhealthy run, a full disk, too many attempts without progress, or a node that never
                  joined Ray. (If that node failed to launch the job and can be excluded, the run is requeued instead.)
                  Local runs and the jobs of `export` and `exec` are not retried, so they also fail after a crash, a
                  stall or running out of memory. The jobs of `export` and `exec` fail after a lost node too.
    interrupted   `max_device_hours` is spent, a local run was stopped, or Slurm refused both a requeue and a new job
    requeued      anything else: preemption, the time limit, a stop signal, a lost node, a crash, a stall or
                  running out of memory. `successor.py` requeues the job, or queues a successor job.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import submitit

from runner.host.attempts import (
    CANCELLED,
    FAILED,
    FINISHED,
    INTERRUPTED,
    REQUEUED,
    Attempt,
    AttemptFiles,
    device_hours,
    read_attempts,
    record_attempt,
    record_successor,
)
from runner.host.child import Child, ChildSpec
from runner.host.exclusion import choose_exclusion
from runner.host.launch import Launch, Submission
from runner.host.monitor import HeadMonitor, NodeMonitor
from runner.host.outcome import ExitInfo, close_attempt, decide, find_cause
from runner.host.scontrol import NODE_FAILURE, SlurmJob
from runner.host.successor import NextJob
from runner.host.tickets import Ticket
from trainer.errors import DISK_FULL, EXIT_FAILED, EXIT_STOPPED
from trainer.run.folder import RunFolder
from trainer.system.processes import adopt_orphans, block_stop_signals
from trainer.system.scratch import scratch_folder

MAX_RAY_LOG_BYTES = 2**20


def supervise(run_path: str, ticket_fields: dict[str, Any] | None = None) -> None:
    """Runs this node's part of one attempt.

    `ticket_fields` are the fields of the run's `Ticket`, the record that lets a node queue further jobs for the run.
    They are None unless this is a batch job.

    This is submitit's entry point. submitit pickles only this function's name and the arguments, so the name must not
    change.
    """
    # `NodeMonitor` polls for the blocked signals. Blocking also disables submitit's handlers, and every descendant
    # inherits the mask.
    block_stop_signals()
    run, environment = RunFolder(Path(run_path)), submitit.JobEnvironment()
    job_id, rank = environment.job_id, environment.global_rank
    launch, submission = Launch.read(run), Submission.of(run)
    # `adopt_orphans` makes this process a subreaper. Under pyxis or podman, that would bring back the child, which is
    # moved out of this process tree on purpose. There, `runner.node.step_wrapper` adopts orphaned processes instead.
    if not launch.is_detached:
        adopt_orphans()
    restarts, next_job = 0, None
    is_current = submission.job_id in (None, job_id)
    if ticket := Ticket(**ticket_fields) if ticket_fields else None:
        restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        is_current = submission.job_id == job_id or submission.time == ticket.submitted
        if rank == 0:
            next_job = NextJob(SlurmJob(job_id, restarts, environment.paths.stdout), launch, ticket, supervise)
    if not is_current or submission.is_cancelled or _is_over(run, submission, job_id):
        print("The run is over, or has moved on to another job. There is nothing to do.")
        if next_job:
            next_job.leave(None)
        return
    number, files = AttemptFiles.claim(run, f"job {job_id}, restart {restarts}, {submission.time}")
    supervisor = Supervisor(run, launch, number, files, rank, launch.step_nodes or list(environment.hostnames))
    if rank > 0:
        supervisor.run_worker()
        return
    outcome = supervisor.run_head(job_id, next_job, submission.first_attempt)
    if next_job and not next_job.is_requeued:
        next_job.leave(outcome)
        if outcome == REQUEUED:
            # With an exit code of 0, Slurm would start the jobs that wait for this run to finish.
            sys.exit(EXIT_STOPPED)
    if outcome == FAILED:
        sys.exit(EXIT_FAILED)


def _is_over(run: RunFolder, submission: Submission, job_id: str) -> bool:
    """Returns whether the submission needs no more attempts.

    An `interrupted` attempt ends the submission only if it ran in a job other than `job_id`, because the user may
    requeue an interrupted job by hand.
    """
    return any(
        attempt.outcome in (FINISHED, FAILED, CANCELLED)
        or (attempt.outcome == INTERRUPTED and attempt.job_id != job_id)
        for attempt in read_attempts(run)
        if attempt.number >= submission.first_attempt
    )


class Supervisor:
    """The supervisor of one node in one attempt."""

    def __init__(
        self, run: RunFolder, launch: Launch, number: int, files: AttemptFiles, rank: int, node_names: list[str]
    ) -> None:
        self._run, self._launch, self._number, self._files = run, launch, number, files
        self._rank, self._node_names = rank, node_names

    def run_worker(self) -> None:
        """Runs a worker node's child until the attempt is over."""
        with self._scratch_folder() as scratch, self._child(scratch) as child:
            NodeMonitor(self._files, self._rank, scratch).wait_until_done(child)

    def run_head(self, job_id: str, next_job: NextJob | None, first_attempt: int) -> str | None:
        """Runs the attempt on the head node, records it, and requeues the job if needed.

        Returns the outcome, or None if a newer attempt has taken over the run.
        """
        run, launch, files = self._run, self._launch, self._files
        job = next_job.job if next_job else None
        earlier = self._close_lost_attempt(first_attempt)
        if earlier and earlier[-1].number >= first_attempt and earlier[-1].outcome == FAILED:
            files.done_file.touch()
            return FAILED
        paths, devices = run.checkpoint_paths(), len(self._node_names) * launch.devices_per_node
        newest = paths[-1].name if paths else None
        attempt = Attempt(self._number, job_id, self._node_names, devices, time.time(), newest, run.saved_step())
        record_attempt(run, attempt)
        if earlier and earlier[-1].number >= first_attempt and earlier[-1].job_id != job_id:
            record_successor(run, job_id)
        self._log(f"Attempt {self._number} begins on {', '.join(self._node_names)}, as job {job_id}.")
        if next_job:
            next_job.prepare(self._log)
        hours = launch.max_device_hours
        budget_seconds = None if hours is None else (hours - device_hours(earlier)) * 3600 / devices
        with self._scratch_folder() as scratch:
            monitor = HeadMonitor(
                NodeMonitor(files, 0, scratch),
                run,
                launch,
                self._node_names,
                job,
                budget_seconds,
                on_killing=lambda state: next_job.on_killing(state, self._log) if next_job else None,
            )
            try:
                with self._child(scratch) as child:
                    exit_info = monitor.wait_for_exit(child)
            finally:
                files.token_file.unlink(missing_ok=True)
        if job and exit_info.unlaunched_nodes and launch.is_resumable and not exit_info.slurm_state.is_killing:
            exit_info = replace(exit_info, exclusion=choose_exclusion(job_id, exit_info.unlaunched_nodes))
        # The job's state is read again just before the decision, because requeueing would undo a recent `scancel`.
        if job and not exit_info.slurm_state.is_killing:
            exit_info = replace(exit_info, slurm_state=job.slurm_state())
        attempt = close_attempt(attempt, run, *find_cause(exit_info), time.time())
        attempt = decide([*earlier, attempt], first_attempt, launch)
        return self._record_outcome(attempt, next_job, exit_info)

    def _record_outcome(self, attempt: Attempt, next_job: NextJob | None, exit_info: ExitInfo) -> str | None:
        """Records the ended attempt, requeues the job if that is the outcome, and returns the final outcome."""
        if len(self._run.attempts()) > self._number:
            self._log("A newer attempt has taken over.")
            return None
        if attempt.outcome != FINISHED:
            reason = "." if attempt.reason == attempt.outcome else f": {attempt.reason.splitlines()[0]}"
            self._log(f"Attempt {self._number} ends, and the run is {attempt.outcome}{reason}")
        record_attempt(self._run, attempt)
        is_due = attempt.outcome == REQUEUED
        if is_due and next_job and (error := next_job.come_back(exit_info, self._log)):
            self._log(f"The run can't come back by itself: {error}")
            attempt = replace(attempt, outcome=INTERRUPTED, message=f"{error}; {attempt.message}".removesuffix("; "))
            record_attempt(self._run, attempt)
        return attempt.outcome

    def _close_lost_attempt(self, first_attempt: int) -> list[Attempt]:
        """Returns all earlier attempts.

        If the last attempt's supervisor died before it could record the attempt's end, the end is recorded here first.
        """
        attempts = read_attempts(self._run)
        if attempts and attempts[-1].ended is None:
            lost = attempts[-1]
            files = AttemptFiles(self._run.attempt(lost.number).path)
            files.token_file.unlink(missing_ok=True)
            heartbeat = files.node_heartbeat_file(0)
            ended = heartbeat.stat().st_mtime if heartbeat.exists() else lost.started
            cause, message = NODE_FAILURE, f"its supervisor on {lost.nodes[0]} was killed, or lost with its node"
            # A full disk also keeps a supervisor from recording the end.
            if (error := files.first_error()) and error["kind"] == DISK_FULL:
                cause, message = DISK_FULL, error["message"]
            attempts[-1] = close_attempt(lost, self._run, cause, message, max(ended, lost.started))
            attempts[-1] = decide(attempts, first_attempt, self._launch)
            record_attempt(self._run, attempts[-1])
        return attempts

    def _scratch_folder(self) -> contextlib.AbstractContextManager[Path]:
        return scratch_folder(f"{self._run.path}, node {self._rank}")

    @contextlib.contextmanager
    def _child(self, scratch: Path) -> Iterator[Child]:
        """Starts the node's child, and kills it when the block ends. The head node then also creates `done`."""
        names, rank = self._node_names, self._rank
        start = ChildSpec(
            self._run, self._launch, str(self._number), str(rank), names[rank], ",".join(names), str(scratch)
        )
        child = Child(start, self._files)
        try:
            yield child
        finally:
            if rank == 0:
                with contextlib.suppress(OSError):
                    self._files.done_file.touch()
            child.end()
            self._save_ray_logs(scratch)

    def _save_ray_logs(self, scratch: Path) -> None:
        """Copies the tails of Ray's logs out of the scratch folder, if the attempt had an error or a stall."""
        if not self._files.first_error() and not self._files.stall_file.exists():
            return
        target = self._files.path / f"ray-{self._rank}"
        for file in (*scratch.glob("ray-start.log"), *scratch.glob("ray/session_latest/logs/*.*")):
            with contextlib.suppress(OSError), file.open("rb") as stream:
                if size := stream.seek(0, os.SEEK_END):
                    stream.seek(max(size - MAX_RAY_LOG_BYTES, 0))
                    target.mkdir(exist_ok=True)
                    with (target / file.name).open("wb") as copy:
                        shutil.copyfileobj(stream, copy)

    def _log(self, text: str) -> None:
        with contextlib.suppress(OSError), self._files.log_file(self._rank).open("a", encoding="utf-8") as log:
            log.write(f"{time.strftime('%H:%M:%S')} {text}\n")
