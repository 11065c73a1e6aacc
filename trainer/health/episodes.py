"""Watches the running episodes: ends any that exceeds `episode.max_seconds`, and reports any that delays the run.

    RolloutPool --watching--> EpisodeWatch <-- a tick, ten times a second
         ^                       |   `--> warn: an episode is far slower than the others, or was ended
         `-- on_limit -----------+
    the stop thread --describe_wait--> the episodes that a stalled run waits for

All durations come from `EpisodeClock`, so they leave out the waits for a sampler, for a grading worker, and for a tool
that is at its limit of concurrent calls.
"""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from trainer.config import Config
from trainer.envs.tool_calling import CALLS, ERRORS, REWARD
from trainer.health.conditions import GRADING_TIMEOUT, TIME_LIMIT
from trainer.rewards.pool.protocol import config_key, functions_by_key
from trainer.score import Score
from trainer.system.episode_clock import EpisodeClock, start_clock
from trainer.system.stop import Heartbeat
from trainer.types import Prompt, Trajectory

SLOW_EPISODE, EPISODE_LIMIT = "slow_episode", "episode_limit"

TICK_SECONDS = 0.1
FROZEN_SECONDS = 2.0
"""If this much time passes between two ticks, the job was suspended or the event loop was blocked.

That time is subtracted from the clock of every running episode.
"""
LAST_SECONDS = 60.0
"""While an episode is within this many seconds of its time limit, each tick sends the run's heartbeat.

This gives the limit time to end the episode, before the supervisor can declare the whole run stalled.
"""
SLOW_FACTOR = 10
"""An episode is reported as slow only if it has taken this many times as long as the slowest recent episode."""
MIN_COMPARED, MAX_COMPARED = 3, 1000
"""The smallest and largest number of finished episodes that a slow episode is compared with."""
MAX_NAMED = 3
"""The largest number of episodes that the message about a stall names."""


log = logging.getLogger(__name__)


@dataclass(eq=False)
class WatchedEpisode:
    prompt: Prompt
    place: str
    """The episode's row and data file, for messages."""
    clock: EpisodeClock
    on_limit: Callable[[], None]


class EpisodeWatch:
    """Times the running episodes of training and validation, and remembers how long recent episodes took."""

    def __init__(
        self,
        config: Config,
        timeout_score: Callable[[Prompt], Score],
        warn: Callable[[str, str], None],
        end: Callable[[str], None],
        heartbeat: Heartbeat,
    ) -> None:
        """`warn` is called with a health condition's name and a message. `end` is called when the condition ends."""
        self._config, self._timeout_score, self._heartbeat = config, timeout_score, heartbeat
        self._warn, self._end = warn, end
        self._running: set[WatchedEpisode] = set()
        self._durations: deque[float] = deque(maxlen=MAX_COMPARED)

    @classmethod
    def logging_only(cls, config: Config, timeout_score: Callable[[Prompt], Score]) -> "EpisodeWatch":
        """Returns a watch for `eval`, which has nowhere to store warnings. Each condition is just logged, once."""
        logged: set[str] = set()

        def warn(condition: str, message: str) -> None:
            if condition not in logged:
                logged.add(condition)
                log.warning("%s", message)

        return cls(config, timeout_score, warn, lambda condition: None, Heartbeat(None))

    @contextlib.asynccontextmanager
    async def ticking(self) -> AsyncIterator[None]:
        """Checks the episodes in the background while the block runs."""
        task = asyncio.create_task(self._tick_forever())
        try:
            yield
        finally:
            if not task.cancel():
                task.result()

    @contextlib.contextmanager
    def watching(self, prompt: Prompt, place: str, on_limit: Callable[[], None]) -> Iterator[None]:
        """Times the episode that the current task runs, and calls `on_limit` if it exceeds `episode.max_seconds`."""
        episode = WatchedEpisode(prompt, place, start_clock(), on_limit)
        self._running.add(episode)
        try:
            yield
            self._durations.append(episode.clock.seconds)
            self._heartbeat.beat()
        finally:
            self._running.discard(episode)

    def score_expired(self, prompt: Prompt, trajectory: Trajectory) -> Trajectory:
        """Scores an episode that was ended at its time limit, as if the grading had timed out."""
        options = self._config.episode
        is_multi_turn = options.has_tools or options.program
        counts = dict.fromkeys((CALLS, ERRORS, REWARD) if options.has_tools else (), 0.0)
        stats = {**counts, **(trajectory.episode_stats or {}), TIME_LIMIT: 1.0} if is_multi_turn else None
        return replace(trajectory, score=self._timeout_score(prompt), episode_stats=stats)

    def describe_wait(self) -> str | None:
        """Describes the episodes that have been busy the longest, or returns None if none is busy.

        This method may be called from any thread.
        """
        busy = sorted(self._busy(), key=lambda episode: -episode.clock.seconds)
        named = list(dict.fromkeys(map(self._describe, busy)))
        more = f", and {len(named) - MAX_NAMED} more" if len(named) > MAX_NAMED else ""
        return "; ".join(named[:MAX_NAMED]) + more if named else None

    def _busy(self) -> list[WatchedEpisode]:
        """Returns the episodes whose clocks are running, which excludes those that wait for a shared resource."""
        return [episode for episode in self._running.copy() if episode.clock.is_running]

    async def _tick_forever(self) -> None:
        while True:
            before = time.monotonic()
            await asyncio.sleep(TICK_SECONDS)
            if (elapsed := time.monotonic() - before) > FROZEN_SECONDS:
                for episode in self._running:
                    episode.clock.discount(elapsed)
            self._end_expired()
            self._find_slow()

    def _end_expired(self) -> None:
        if (limit := self._config.episode.max_seconds) is None:
            return
        for episode in self._busy():
            if episode.clock.seconds > limit - LAST_SECONDS:
                self._heartbeat.beat()
            if episode.clock.seconds > limit:
                self._warn(
                    EPISODE_LIMIT,
                    f"An episode was ended at episode.max_seconds={limit:g}, and scored as timed out: "
                    f"{self._describe(episode)}. Further cases are counted in reward/timeouts.",
                )
                self._running.discard(episode)
                episode.on_limit()

    def _find_slow(self) -> None:
        """Warns if the episodes of a few data rows take far longer than any recent episode.

        If many rows are slower than the recent episodes, the task itself is slow, and there is no warning.
        """
        least = self._config.health.slow_seconds
        busy = [(episode.clock.seconds, episode) for episode in self._busy()]
        seconds, slowest = max(busy, key=lambda pair: pair[0], default=(0.0, None))
        if slowest is None or seconds < least:
            # After a restart, the slow episode may be the only one left, with its clock back at zero. That must not
            # look like a recovery. So the warning ends only if no episode is busy, or if enough other episodes have
            # finished.
            if slowest is None or len(self._durations) >= MIN_COMPARED:
                self._end(SLOW_EPISODE)
            return
        usual = max(self._durations, default=0.0)
        rows = {episode.place for elapsed, episode in busy if elapsed > usual}
        # "A few" is 2 rows, or 2% of the number of recent episodes if that is more.
        are_few = len(rows) <= max(2, len(self._durations) // 50)
        if len(self._durations) >= MIN_COMPARED and are_few and seconds > SLOW_FACTOR * usual:
            key = "reward.timeout_seconds" if slowest.clock.is_grading else "episode.max_seconds"
            self._warn(
                SLOW_EPISODE,
                f"The run is waiting for {self._describe(slowest)}. It has taken {seconds:.0f} s, and the others at "
                f"most {usual:.1f} s, so it probably hangs. {key} limits the wait.",
            )

    def _describe(self, episode: WatchedEpisode) -> str:
        if episode.clock.is_grading:
            reward = self._config.reward
            function = functions_by_key(reward)[config_key(reward, episode.prompt.data_source)].function
            return f"the grading of {episode.place} by {function}"
        options = self._config.episode
        sources = [options.tools[name].source if name in options.tools else name for name in episode.prompt.tools]
        code = episode.clock.line or options.program or " or ".join(sources)
        return f"the episode of {episode.place}" + (f", in {code}" if code else "")


def row_place(row: int, files: Sequence[str], rows_by_file: Sequence[int]) -> str:
    """Returns "row N of FILE" for a row index that is counted across all the files."""
    for file, count in zip(files, rows_by_file, strict=True):
        if row < count:
            return f"row {row} of {file}"
        row -= count
    raise IndexError(row)


def note_grading_timeouts(trajectory: Trajectory, clock: EpisodeClock) -> Trajectory:
    """Marks an episode in its `episode_stats` if all its gradings timed out.

    A custom environment computes its own score, which would otherwise hide the time-outs from the health checks.
    """
    if trajectory.episode_stats is None or trajectory.final_score.timed_out or set(clock.timeouts) != {True}:
        return trajectory
    return replace(trajectory, episode_stats={**trajectory.episode_stats, GRADING_TIMEOUT: 1.0})
