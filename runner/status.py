"""Where runs stand, from their folders and one question to Slurm."""

import socket
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from shlex import quote

import psutil

from runner.attempts import (
    CANCELLED,
    FAILED,
    FINISHED,
    INTERRUPTED,
    REQUEUED,
    Attempt,
    AttemptFiles,
    read_attempts,
)
from runner.launch import Submission, batch_logs
from trainer.run_folder import RunFolder, list_folder

PENDING, RUNNING = "pending", "running"

SQUEUE_SECONDS = 60
PULSE_SECONDS = 60
"""A job that no scheduler can vouch for is alive if its pulse is younger than this."""

_WAITING = {"PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_HOLDING_NODES = {
    "RUNNING",
    "CONFIGURING",
    "COMPLETING",
    "SUSPENDED",
    "STOPPED",
    "SIGNALING",
    "RESIZING",
    "STAGE_OUT",
}


@dataclass(frozen=True)
class QueueEntry:
    state: str
    reason: str = ""


UNKNOWN, GONE = QueueEntry("UNKNOWN"), QueueEntry("GONE")


@dataclass(frozen=True)
class Status:
    run: RunFolder
    state: str
    reason: str
    step: int
    restarts: int
    job_id: str | None
    holds_nodes: bool = False

    def to_json(self) -> dict[str, object]:
        own = {"state": self.state, "step": self.step, "restarts": self.restarts, "job_id": self.job_id}
        return {"name": self.run.path.name, "dir": str(self.run.path), **own, "reason": self.reason}

    @property
    def is_live(self) -> bool:
        return self.state in (PENDING, RUNNING)


def read_statuses(runs: Sequence[RunFolder]) -> list[Status]:
    # Slurm is asked first: a job that ends in between has its outcome on record by the time that is read.
    submissions = [Submission.read(run) for run in runs]
    queue = _ask_slurm([own.job_id for own in submissions if own and own.job_id and not own.is_local])
    return [_status(run, submission, queue) for run, submission in zip(runs, submissions, strict=True)]


def _status(run: RunFolder, submission: Submission | None, queue: dict[str, QueueEntry] | None) -> Status:
    entry = _queue_entry(run, submission, queue) if submission else GONE
    attempts = read_attempts(run)
    if submission is None:
        is_finished = run.exported_step() == run.saved_step()
        state, reason = (
            (FINISHED, "") if is_finished else (INTERRUPTED, "the runner did not start it, and can't watch it")
        )
    else:
        own = [attempt for attempt in attempts if attempt.number >= submission.first_attempt]
        state, reason = _state(run, submission, own[-1] if own else None, entry)
        if state == INTERRUPTED:
            reason += f". To go on: python -m runner resume {quote(str(run.path))}"
    step = int(run.last_metrics().get("step", 0))
    job_id = submission.job_id if submission else None
    return Status(run, state, reason, step, max(len(attempts) - 1, 0), job_id, entry.state in _HOLDING_NODES)


def _state(run: RunFolder, submission: Submission, last: Attempt | None, entry: QueueEntry) -> tuple[str, str]:
    outcome = last.outcome if last else None
    if last and outcome in (FINISHED, FAILED, CANCELLED):
        return str(outcome), "" if outcome == FINISHED else last.reason
    after = f"; requeued after {last.reason}" if last and outcome == REQUEUED else ""
    if entry.state in _WAITING or (entry.state == "COMPLETING" and after):
        return PENDING, entry.reason + after
    if last and outcome == INTERRUPTED:
        return INTERRUPTED, last.reason
    if entry.state in _HOLDING_NODES:
        return RUNNING, "" if entry.state == "RUNNING" else entry.state.lower()
    if submission.is_cancelled or entry.state == "CANCELLED":
        return CANCELLED, "cancelled"
    if entry is UNKNOWN:
        return PENDING, "Slurm does not answer, so this is a guess" + after
    if submission.job_id is None:
        return FAILED, "it was never queued; submit it again"
    if last and not after:
        error = run.attempt(last.number).first_error()
        ending = last.cause or ("killed" if entry is GONE else f"Slurm says {entry.state}")
        state = FAILED if error or entry.state in ("FAILED", "OUT_OF_MEMORY") else INTERRUPTED
        return (
            state,
            f"{error['kind']}: {error['message']}" if error else f"{ending}, and it did not come back",
        )
    # No supervisor got as far as a record.
    if entry.state == "FAILED" or (not last and _batch_output(run, submission.job_id)):
        output = _batch_output(run, submission.job_id)
        return (
            FAILED,
            f"the job ended before it began: {output or f'it wrote nothing. Is {run.path} on shared storage?'}",
        )
    hint = "" if last else f" (was it cancelled, or is {run.path} not on shared storage?)"
    return INTERRUPTED, f"the job has left the queue{hint}{after}"


def _queue_entry(run: RunFolder, submission: Submission, queue: dict[str, QueueEntry] | None) -> QueueEntry:
    if submission.job_id is None:
        return GONE
    if not submission.is_local and queue is not None:
        return queue.get(submission.job_id, GONE)
    if submission.is_local and submission.host == socket.gethostname():
        return QueueEntry("RUNNING") if _is_alive(int(submission.job_id), submission.time) else GONE
    for attempt in run.attempts()[submission.first_attempt - 1 :][-1:]:
        pulse = AttemptFiles(attempt.path).pulse_file(0)
        if pulse.exists() and time.time() - pulse.stat().st_mtime < PULSE_SECONDS:
            return QueueEntry("RUNNING")
    return GONE if submission.is_local else UNKNOWN


def _is_alive(pid: int, submitted: float) -> bool:
    """A process that began much later only has the same id."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and abs(process.create_time() - submitted) < 60
    except psutil.Error:
        return False


def _ask_slurm(job_ids: Sequence[str]) -> dict[str, QueueEntry] | None:
    """None if it doesn't answer. `sacct` is never needed, since many sites have none."""
    if not job_ids:
        return {}
    command = [
        "squeue",
        "--noheader",
        "--all",
        "--states=all",
        "--format=%i|%T|%r",
        f"--jobs={','.join(job_ids)}",
    ]
    try:
        reply = subprocess.run(command, capture_output=True, text=True, timeout=SQUEUE_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if reply.returncode:
        return {} if "Invalid job id" in reply.stderr else None
    rows = (line.split("|", 2) for line in reply.stdout.splitlines() if line.count("|") >= 2)
    return {job_id: QueueEntry(state, "waiting" if reason == "None" else reason) for job_id, state, reason in rows}


def _batch_output(run: RunFolder, job_id: str) -> str:
    """The last lines that the batch script printed."""
    files = (
        file for file in list_folder(batch_logs(run)) if file.name.startswith(f"{job_id}_") and file.suffix == ".out"
    )
    lines = [line for file in files for line in file.read_text(errors="replace").splitlines()]
    return " / ".join([line for line in lines if not line.startswith("submitit INFO")][-4:])
