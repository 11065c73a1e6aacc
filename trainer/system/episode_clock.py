"""Measures an episode's own time: the time that its environment, its tools and its grading take.

The clock is paused while the episode waits for something that all episodes share: a sampler, a grading worker, or a
tool's limit on concurrent calls. Those waits depend on the load, and say nothing about the episode.
"""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal


class EpisodeClock:
    """The stopwatch of one episode."""

    def __init__(self) -> None:
        self.timeouts: list[bool] = []
        """For each time that the episode was graded, whether the grading timed out."""
        self.line: str | None = None
        """The line of the user's code at which the episode was last seen waiting, as FILE:LINE."""
        self._seconds, self._read_at = 0.0, time.monotonic()
        self._waits = self._gradings = 0

    @property
    def is_grading(self) -> bool:
        return self._gradings > 0

    @property
    def is_running(self) -> bool:
        return self.is_grading or not self._waits

    @property
    def seconds(self) -> float:
        return self._seconds + (time.monotonic() - self._read_at) * self.is_running

    def discount(self, seconds: float) -> None:
        """Subtracts time that the episode is not to blame for. With `math.inf`, this resets the clock to zero."""
        self._seconds, self._read_at = max(self.seconds - seconds, 0.0), time.monotonic()

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Pauses the clock for the duration of a `with` block."""
        return self._during(waits=1, gradings=0)

    def grading(self) -> contextlib.AbstractContextManager[None]:
        """Keeps the clock running while a worker grades the episode, even inside `paused`."""
        return self._during(waits=0, gradings=1)

    @contextlib.contextmanager
    def _during(self, waits: int, gradings: int) -> Iterator[None]:
        self._change(waits, gradings)
        try:
            yield
        finally:
            self._change(-waits, -gradings)

    def _change(self, waits: int, gradings: int) -> None:
        self._seconds, self._read_at = self.seconds, time.monotonic()
        self._waits, self._gradings = self._waits + waits, self._gradings + gradings


_CURRENT: ContextVar[EpisodeClock] = ContextVar("episode_clock")


def start_clock() -> EpisodeClock:
    """Starts a clock for the episode that the current task runs. The task's child tasks share the clock."""
    _CURRENT.set(clock := EpisodeClock())
    return clock


def current_clock() -> EpisodeClock:
    """Returns the current episode's clock. Outside an episode, it returns a dummy clock."""
    return _CURRENT.get(None) or EpisodeClock()


class UntimedSemaphore(asyncio.Semaphore):
    """A semaphore that pauses the episode's clock while it waits."""

    async def acquire(self) -> Literal[True]:
        with current_clock().paused():
            return await super().acquire()
