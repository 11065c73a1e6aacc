"""Limits the time and memory spent on a recipe. A script can loop forever, or grow a value without bound."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path

from trainer.errors import BadInput

MAX_STEPS = 50_000
"""The maximum number of commands to interpret in a script."""
MAX_VALUE_CHARACTERS = 2**20
MAX_HANDLED_CHARACTERS = 2**24
"""The limit on the total number of characters that a script reads from and writes to its variables."""
MAX_CPU_SECONDS = 5.0
"""The limit on CPU time, which catches work that the limits above don't count. A real recipe takes a fraction of a
second."""


class TooLarge(Exception):
    """Raised when a recipe exceeds one of the limits."""


@contextlib.contextmanager
def within_limits(file: Path) -> Iterator[None]:
    """Enforces the CPU time limit, and turns any exceeded limit into a `BadInput` that names the file."""

    def on_timeout(*_: object) -> None:
        raise TooLarge

    previous_handler = signal.signal(signal.SIGVTALRM, on_timeout)
    # The timer repeats, because the first `TooLarge` may get lost: Python discards an exception that is raised in a
    # finalizer or a garbage collector callback.
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_SECONDS, MAX_CPU_SECONDS)
    try:
        yield
    except RecursionError:
        raise BadInput(
            f"{file}: nested too deeply, or it refers to itself; import a list of its KEY=VALUE overrides instead"
        ) from None
    except TooLarge:
        raise BadInput(
            f"{file}: reading it takes more than {MAX_STEPS:,} shell commands or {MAX_CPU_SECONDS:g} seconds, "
            "or produces megabytes of text; import a list of its KEY=VALUE overrides instead"
        ) from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)


def bounded(text: str) -> str:
    """Returns the text unchanged, or raises `TooLarge` if it is longer than `MAX_VALUE_CHARACTERS`."""
    if len(text) > MAX_VALUE_CHARACTERS:
        raise TooLarge
    return text
