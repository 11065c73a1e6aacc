"""The errors that end a run early, and the trainer's exit codes.

The supervisor imports this module on the host, so it may use only the standard library of Python 3.9.
"""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterator, Sequence

EXIT_FINISHED = 0
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75

BAD_INPUT, OUT_OF_MEMORY, NODE_MISSING, CRASH = "bad input", "out of memory", "node missing", "crash"
UNHEALTHY, DISK_FULL = "unhealthy", "disk full"
"""The kinds of failure, as they are recorded in an attempt's folder."""


class BadInput(Exception):
    """One or more errors that only the user can fix, so retrying is useless.

    Each error's message says where the problem is, and how to fix it.
    """

    def __init__(self, *errors: str) -> None:
        super().__init__(*errors)
        self.errors = errors

    def __str__(self) -> str:
        return "\n".join(self.errors)


class Misuse(RuntimeError, TypeError):
    """A user's function called a method of its `Episode` wrongly. The error is raised inside that function."""


class RunError(Exception):
    """A failure at run time whose message explains it fully. Baton's own traceback is therefore not shown."""


class RewardError(RunError):
    """A reward function raised an exception, or returned no finite number. The message includes any traceback."""


class WorkerDied(RunError):
    """A worker process exited without reporting an error.

    This error is reported in place of the other workers' errors, which are only its consequences.
    """


class NodeJoinTimeout(RunError):
    """A node of the job did not join the Ray cluster in time."""


class OutOfMemory(RunError):
    """A device or the host ran out of memory."""


class DiskFull(RunError):
    """The disk or the user's quota has no space for a file of the run."""


class UserCodeError(BadInput):
    """A filter or a curriculum failed. The run saves a checkpoint, so that it can resume once the code is fixed."""


class DynamicSamplingExhausted(BadInput):
    """Dynamic sampling found too few groups to train on."""


class Unhealthy(BadInput, RunError):
    """The run has stopped learning, and can't recover until the user fixes the cause."""


class NonFiniteLogProbs(RunError):
    """A sampler keeps giving log-probs that are not finite."""


class Stopped(Exception):
    """Work was abandoned because the run was asked to stop."""


def kind_of(error: BaseException) -> str:
    """Returns the kind of failure under which an error is recorded."""
    kinds = {
        Unhealthy: UNHEALTHY,
        BadInput: BAD_INPUT,
        OutOfMemory: OUT_OF_MEMORY,
        NodeJoinTimeout: NODE_MISSING,
        DiskFull: DISK_FULL,
    }
    return next((kind for cls, kind in kinds.items() if isinstance(error, cls)), CRASH)


class ErrorCollector:
    """Collects the errors of independent checks, so that the user sees them all at once."""

    def __init__(self) -> None:
        self._found: dict[str, None] = {}

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, *errors: str) -> None:
        self._found.update(dict.fromkeys(errors))

    @contextlib.contextmanager
    def gather(self) -> Iterator[None]:
        """Catches a `BadInput` from the block, and collects its errors."""
        try:
            yield
        except BadInput as error:
            self.add(*error.errors)

    def raise_any(self) -> None:
        if self._found:
            raise BadInput(*self._found)


def suggest(word: str, choices: Sequence[str]) -> str:
    """Returns a hint for a misspelled name: the closest choice, or else all the choices."""
    close = difflib.get_close_matches(word, choices, n=1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(choices)}"
