"""Decides why an attempt ended, and whether the run is requeued."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from runner.host.attempts import CANCELLED, FAILED, FINISHED, INTERRUPTED, REQUEUED, Attempt, device_hours
from runner.host.launch import Launch
from runner.host.scontrol import CANCEL, NODE_FAILURE, PREEMPTED, REQUEUE, SlurmState
from trainer.errors import (
    BAD_INPUT,
    CRASH,
    DISK_FULL,
    EXIT_FINISHED,
    EXIT_STOPPED,
    NODE_MISSING,
    OUT_OF_MEMORY,
    UNHEALTHY,
)
from trainer.run.folder import RunFolder
from trainer.run.health_file import HealthFile
from trainer.system.files import is_present

SIGNAL, BUDGET, STALL = "stop signal", "max_device_hours", "stall"
"""The causes that only the supervisor detects. The others are defined in `scontrol.py` and `trainer/errors.py`."""

_FAILURES = (CRASH, OUT_OF_MEMORY, STALL)
_NEVER_COUNTED = (PREEMPTED, REQUEUE, NODE_FAILURE)
"""The causes that don't count towards the limit on attempts without progress, because the run is not to blame."""
MAX_NODE_FAILURES = 10
"""A run fails after this many node failures without progress, since the run itself may be crashing its nodes."""


@dataclass(frozen=True)
class ExitInfo:
    """Everything that the head node's supervisor knows about the end of an attempt."""

    exit_code: int | None
    """The child's exit code, or None if the supervisor had to kill it."""
    slurm_state: SlurmState = field(default_factory=SlurmState)
    request: str | None = None
    """The reason why the supervisor asked the trainer to stop, if it did."""
    error: dict[str, Any] | None = None
    """The first error that any process of the attempt reported, with its `kind` and `message`."""
    stall: str | None = None
    """The message that describes a stall, if there was one."""
    silent_nodes: Sequence[str] = ()
    """The nodes whose heartbeats had stopped."""
    oom_nodes: Sequence[str] = ()
    """The nodes on which the OOM killer killed a process. Empty if `error` doesn't look like the result of a kill."""
    unlaunched_nodes: Sequence[str] = ()
    """The nodes that could not launch the job."""
    exclusion: str | None = None
    """The `ExcNodeList` that keeps the next attempt off `unlaunched_nodes`, if the job can start without them."""


def find_cause(exit_info: ExitInfo) -> tuple[str, str]:
    """Returns why the attempt ended, and a message for the user.

    The order of the checks matters. A lost node or a preemption often makes the trainer crash too, and the underlying
    cause must be reported instead of the crash.
    """
    error, slurm_state = exit_info.error, exit_info.slurm_state
    kind, message = (error["kind"], error["message"]) if error else (None, "")
    if exit_info.exit_code == EXIT_FINISHED:
        return FINISHED, ""
    if CANCEL in (slurm_state.cause, exit_info.request):
        return CANCEL, ""
    if kind == NODE_MISSING and exit_info.exclusion:
        return NODE_FAILURE, f"{', '.join(exit_info.unlaunched_nodes)} did not launch the job"
    if kind in (BAD_INPUT, UNHEALTHY, NODE_MISSING):
        return kind, message
    if exit_info.silent_nodes and exit_info.exit_code != EXIT_STOPPED:
        return NODE_FAILURE, f"{', '.join(exit_info.silent_nodes)} stopped answering"
    if slurm_state.cause:
        return slurm_state.cause, message
    if exit_info.stall:
        return STALL, exit_info.stall
    if exit_info.exit_code == EXIT_STOPPED and not error:
        return exit_info.request or SIGNAL, ""
    if exit_info.oom_nodes and kind != OUT_OF_MEMORY:
        advice = f"the kernel killed a process on {', '.join(exit_info.oom_nodes)}; raise resources.memory_per_device"
        return OUT_OF_MEMORY, f"{advice}\n{message}".strip()
    return kind or CRASH, message or "a node's process exited without reporting an error; see the logs"


def close_attempt(attempt: Attempt, run: RunFolder, cause: str, message: str, ended: float) -> Attempt:
    """Returns a copy of the attempt that records its end time, its cause and whether it made progress.

    Any new checkpoint normally counts as progress. After a crash, a stall or running out of memory, a checkpoint counts
    only if its step is later than the attempt's `start_step`. The reason is that a checkpoint can be saved in the
    middle of a step. Without this rule, a run that generates a few more tokens before each crash would be requeued for
    ever.

    An attempt has made no progress if the learner skipped every update of all its steps. An evaluation job saves no
    checkpoints, and reports its progress by creating the `progress` file.
    """
    paths = run.checkpoint_paths()
    has_saved = bool(paths) and paths[-1].name != attempt.start_checkpoint
    made_progress = run.saved_step() > attempt.start_step if cause in _FAILURES else has_saved
    made_progress = made_progress or is_present(run.attempt(attempt.number).progress_file)
    skipping_since = HealthFile.read(run).skipping_since_step
    if skipping_since is not None and skipping_since <= attempt.start_step + 1 <= run.saved_step():
        made_progress = False
    return replace(attempt, ended=ended, cause=cause, message=message, is_fruitful=made_progress)


def decide(attempts: Sequence[Attempt], first_attempt: int, launch: Launch) -> Attempt:
    """Returns the last of the run's attempts with its outcome filled in.

    All attempts count towards `max_device_hours`. The limit on attempts without progress counts only the attempts of
    the current submission, which begin at `first_attempt`.
    """
    last = attempts[-1]

    def with_outcome(outcome: str, note: str = "") -> Attempt:
        # The status table shows only the first line, so the note is added to that line, after the real error.
        head, _, rest = last.message.partition("\n")
        head = f"{head} ({note})" if head and note else head or note
        return replace(last, outcome=outcome, message=f"{head}\n{rest}".strip())

    if last.cause in (FINISHED, CANCEL):
        return with_outcome(FINISHED if last.cause == FINISHED else CANCELLED)
    # A command that is not resumable, as with `exec`, is not retried after a failure. It has nothing to resume from,
    # and may not be safe to run twice.
    is_retried = not launch.is_local and launch.is_resumable
    if last.cause in (BAD_INPUT, UNHEALTHY, DISK_FULL, NODE_MISSING) or (last.cause in _FAILURES and not is_retried):
        return with_outcome(FAILED)
    spent = device_hours(attempts)
    if launch.max_device_hours is not None and (last.cause == BUDGET or spent >= launch.max_device_hours):
        return with_outcome(
            INTERRUPTED, f"{spent:.3g} of max_device_hours={launch.max_device_hours:g} are spent; raise the limit"
        )
    if launch.is_local:
        return with_outcome(INTERRUPTED)
    causes = _causes_since_progress(attempts, first_attempt)
    without_progress, node_failures = sum(cause not in _NEVER_COUNTED for cause in causes), causes.count(NODE_FAILURE)
    if node_failures and not is_retried:
        return with_outcome(FAILED)
    if node_failures >= max(MAX_NODE_FAILURES, launch.max_fruitless_attempts):
        return with_outcome(FAILED, f"gave up after {node_failures} node failures without progress")
    if without_progress >= launch.max_fruitless_attempts:
        return with_outcome(FAILED, f"gave up after {without_progress} attempts without progress")
    return with_outcome(REQUEUED)


def _causes_since_progress(attempts: Sequence[Attempt], first_attempt: int) -> list[str | None]:
    """Returns why each attempt of the current submission ended, starting after the last attempt that made progress."""
    causes: list[str | None] = []
    for attempt in attempts:
        if attempt.number >= first_attempt:
            causes = [] if attempt.is_fruitful else [*causes, attempt.cause]
    return causes
