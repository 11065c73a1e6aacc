"""Bounds the work on a recipe, which is a program and so may ask for any amount."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path

from trainer.errors import BadInput

MAX_STEPS = 50_000
MAX_VALUE_CHARACTERS = 2**20
MAX_HANDLED_CHARACTERS = 2**24
"""Over all reads and writes of a script's variables."""
MAX_CPU_SECONDS = 5.0
"""For all that the counts don't see. A real recipe takes a fraction of one."""


class TooLarge(Exception):
    """The recipe grows or runs past every real one."""


@contextlib.contextmanager
def within_limits(file: Path) -> Iterator[None]:
    def give_up(*_: object) -> None:
        raise TooLarge

    before = signal.signal(signal.SIGVTALRM, give_up)
    # It repeats, since an exception is lost if it is raised within a finalizer or a callback of the collector.
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_CPU_SECONDS, MAX_CPU_SECONDS)
    try:
        yield
    except RecursionError:
        raise BadInput(f"{file}: nested too deeply, or it refers to itself; import its overrides alone") from None
    except TooLarge:
        raise BadInput(
            f"{file}: it takes over {MAX_STEPS:,} steps or {MAX_CPU_SECONDS:g} seconds, or handles megabytes of text; "
            "import its overrides alone"
        ) from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def bounded(text: str) -> str:
    if len(text) > MAX_VALUE_CHARACTERS:
        raise TooLarge
    return text
