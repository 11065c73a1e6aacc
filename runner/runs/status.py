"""Works out the status of runs from their folders and one query to Slurm."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from shlex import quote

from runner.host.attempts import (
    CANCELLED,
    FAILED,
    FINISHED,
    INTERRUPTED,
    REQUEUED,
    Attempt,
    count_restarts,
)
from runner.host.launch import Submission, batch_logs, root_folder
from runner.runs.current_job import STRANDED, CurrentJob, find_jobs
from runner.runs.dependencies import has_finished, unfinished_parent
from runner.runs.liveness import GONE, MAX_SILENT_SECONDS, UNKNOWN, QueueEntry, silent_seconds
from runner.runs.registry import run_name
from trainer.errors import DISK_FULL, BadInput
from trainer.run.best import Best, find_best
from trainer.run.folder import RunFolder
from trainer.run.health_file import HealthFile, WarningEntry
from trainer.run.history import VALIDATION, is_finite_number
from trainer.system.disk import is_full

PENDING, RUNNING = "pending", "running"

_REASON_HINTS = {"JobArrayTaskLimit": " (max_parallel)"}


@dataclass(frozen=True)
class Status:
    """A run's state and progress, as `baton status` shows them."""

    run: RunFolder
    name: str
    state: str
    """One of pending, running, finished, failed, cancelled and interrupted."""
    reason: str
    step: int
    """The last step that has metrics."""
    restarts: int
    """How many times the run restarted by itself, through a requeue or a successor job. A `resume` doesn't count."""
    job_id: str | None
    is_local: bool
    is_aux_job: bool
    holds_nodes: bool
    steps: int | None
    """The total number of steps that the run is to train."""
    reward: float | None
    """The mean score of the last step."""
    step_seconds: float | None
    """The duration of the last step."""
    saved_at: float | None
    """The time at which the newest checkpoint was written."""
    seconds_left: int | None
    """The time until the running attempt's time limit."""
    warnings: Sequence[WarningEntry] = ()
    """The warnings that the run has given about its health."""
    is_damaged: bool = False
    """Whether one of the run's files is unusable. If so, `reason` names the file, and `state` is based only on the
    state of the Slurm job."""

    @functools.cached_property
    def best(self) -> Best | None:
        """The best checkpoint. It is found only on demand, because the search reads all the run's metrics."""
        with contextlib.suppress(OSError):
            if (self.run.path / VALIDATION).is_dir() or self.run.evals.is_dir():
                return find_best(self.run)
        return None

    def to_json(self) -> dict[str, object]:
        fields = {"state": self.state, "step": self.step, "restarts": self.restarts, "job_id": self.job_id}
        warnings = {"warnings": [asdict(warning) for warning in self.warnings]} if self.warnings else {}
        best = (
            {"best": {"step": self.best.step, "metric": self.best.metric, "value": self.best.value}}
            if self.best
            else {}
        )
        return {"name": self.name, "dir": str(self.run.path), **fields, "reason": self.reason, **warnings, **best}

    @property
    def is_live(self) -> bool:
        return self.state in (PENDING, RUNNING)

    @property
    def is_over(self) -> bool:
        """Whether the run has ended and its job has released its nodes."""
        return not self.is_live and not self.holds_nodes


def read_statuses(runs: Sequence[RunFolder]) -> list[Status]:
    # Query Slurm before reading `run.json`. In the other order, a job that ends between the two steps would seem to
    # have left the queue without recording an outcome.
    return [_status(run, job) for run, job in zip(runs, find_jobs(runs), strict=True)]


def _status(run: RunFolder, job: CurrentJob) -> Status:
    """Returns a run's status. If the run's files are damaged, the status is incomplete and has `is_damaged` set."""
    submission, entry, metrics = job.submission, job.entry, run.last_metrics()
    numbers = {name: value for name, value in metrics.items() if is_finite_number(value)}
    status = Status(
        run=run,
        name=run_name(run),
        state=RUNNING if entry.holds_nodes else PENDING if entry.is_waiting or entry is UNKNOWN else FAILED,
        reason="",
        step=numbers.get("step", 0),
        restarts=0,
        job_id=submission.job_id if submission else None,
        is_local=bool(submission and submission.is_local),
        is_aux_job=False,
        holds_nodes=entry.holds_nodes,
        steps=None,
        reward=numbers.get("critic/score/mean"),
        step_seconds=numbers.get("timing_s/step"),
        saved_at=_saved_at(run),
        seconds_left=None,
    )
    try:
        return _with_record(status, submission, entry)
    except (BadInput, OSError) as error:
        return replace(status, reason=str(error), is_damaged=True)


def _with_record(status: Status, submission: Submission | None, entry: QueueEntry) -> Status:
    """Completes a status with everything that depends on `run.json`."""
    run = status.run
    record = run.read_record()
    attempts, is_aux_job = [Attempt.from_entry(entry) for entry in record["attempts"]], "command" in record
    if record.get("is_baseline"):
        state, reason, is_aux_job = FINISHED, "it holds evaluations of a model, and no training", True
    elif submission is None:
        is_finished = run.exported_step() == run.saved_step()
        state, reason = (
            (FINISHED, "") if is_finished else (INTERRUPTED, "`submit` did not start it, so its state is unknown")
        )
    else:
        current = [attempt for attempt in attempts if attempt.number >= submission.first_attempt]
        state, reason = _state(run, submission, current[-1] if current else None, entry)
        if "after" in record and not current and not submission.is_cancelled:
            state, reason = _state_given_parent(state, reason, RunFolder(Path(record["after"])))
        # A job that starts on a full disk can't record why it ended.
        if state in (FAILED, INTERRUPTED) and not reason.startswith(DISK_FULL) and is_full(run.path):
            reason = f"the disk that holds {run.path} is full; {reason}"
        if state == INTERRUPTED and not is_aux_job:
            reason += f". To resume: python -m runner resume {quote(str(run.path))}"
    return replace(
        status,
        state=state,
        reason=reason,
        restarts=count_restarts(attempts, record.get("successors", ())),
        is_aux_job=is_aux_job,
        steps=record.get("steps"),
        seconds_left=entry.seconds_left if state == RUNNING else None,
        warnings=HealthFile.read(run).warnings,
    )


def _state(run: RunFolder, submission: Submission, last: Attempt | None, entry: QueueEntry) -> tuple[str, str]:
    """Returns the run's state and the reason for it. `last` is the latest attempt of the current submission."""
    outcome = last.outcome if last else None
    if last and outcome in (FINISHED, FAILED, CANCELLED):
        return str(outcome), "" if outcome == FINISHED else last.reason
    requeue_note = f"; requeued after {last.reason}" if last and outcome == REQUEUED else ""
    if entry.is_waiting or (entry.state == "COMPLETING" and requeue_note):
        return PENDING, entry.reason + _REASON_HINTS.get(entry.reason, "") + requeue_note
    if last and outcome == INTERRUPTED:
        return INTERRUPTED, last.reason
    if entry.state == "SUSPENDED":
        return PENDING, "suspended"
    if entry.holds_nodes:
        silence = silent_seconds(run, last.number) if last and not last.ended else None
        if silence and silence > MAX_SILENT_SECONDS:
            # Slurm takes minutes to notice a lost node and requeue the job. Until then the run must count as pending,
            # so that nobody submits it a second time.
            return PENDING, f"no sign of life for {silence / 60:.0f} minutes, although its job is still there"
        return RUNNING, "" if entry.state == "RUNNING" else entry.state.lower()
    if submission.is_cancelled or entry.state == "CANCELLED":
        return CANCELLED, "cancelled"
    if entry.state == STRANDED:  # The run waits in a backlog, but no job is left that could queue it.
        return INTERRUPTED, entry.reason
    if entry is UNKNOWN:
        return PENDING, "Slurm does not answer, so this is a guess" + requeue_note
    if submission.job_id is None:
        if submission.is_local:
            return INTERRUPTED, "the command that submitted it ended before starting it"
        return FAILED, "it was never queued; submit it again"
    if last and not requeue_note:
        error = run.attempt(last.number).first_error()
        ending = last.cause or ("killed" if entry is GONE else f"Slurm says {entry.state}")
        state = FAILED if error or entry.state in ("FAILED", "OUT_OF_MEMORY") else INTERRUPTED
        return state, f"{error['kind']}: {error['message']}" if error else f"{ending}, and it did not come back"
    # The job ended before a supervisor recorded a new attempt.
    output = _batch_output(run, submission.job_id)
    if entry.state == "FAILED" or (not last and output):
        return (
            FAILED,
            "the job ended before its first attempt: "
            + (output or f"it wrote nothing. Is {run.path} on shared storage?"),
        )
    hint = "" if last else f" (was it cancelled, or is {run.path} not on shared storage?)"
    return INTERRUPTED, f"the job has left the queue{hint}{requeue_note}"


def _state_given_parent(state: str, reason: str, parent: RunFolder) -> tuple[str, str]:
    """Returns the state and reason of an `--after` run that has not started yet.

    Until the parent finishes, this run is pending and its reason names the parent. If this run's job leaves the queue
    before then, this run counts as failed.
    """
    if state in (RUNNING, FAILED) or has_finished(parent):
        return state, reason
    if state == PENDING:
        return state, f"{reason} (after {run_name(parent)})"
    return FAILED, unfinished_parent(parent)


def _saved_at(run: RunFolder) -> float | None:
    with contextlib.suppress(OSError):
        for path in run.checkpoint_paths()[-1:]:
            return path.stat().st_mtime
    return None


def _batch_output(run: RunFolder, job_id: str) -> str:
    """Returns the last lines that the batch script printed, joined into one line."""
    files = (batch_logs(root_folder(run)) / f"{job_id}_{task}_log.out" for task in itertools.count())
    texts = (file.read_text(errors="replace") for file in itertools.takewhile(Path.is_file, files))
    lines = [line for text in texts for line in text.splitlines()]
    return " / ".join([line for line in lines if not line.startswith("submitit INFO")][-4:])
