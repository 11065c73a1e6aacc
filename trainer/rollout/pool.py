"""Turns the stream of prompts into batches of scored groups."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean

from trainer.errors import RunError, Starved, Stopped
from trainer.progress import Metrics, PoolState
from trainer.rollout.environment import Environment
from trainer.rollout.replicas import Replicas
from trainer.rollout.sampler import Request, Sampling
from trainer.seeds import derive_seed
from trainer.stop import POLL_SECONDS, StopRequest
from trainer.types import Group, Prompt, Trajectory

MIN_ASSUMED_PASS_RATE = 0.25
"""Keeps at most four batches' worth of prompts in flight."""
DRAIN_SECONDS = 10.0
"""How long a run that is ending waits for a sampler's unfinished tokens."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assignment:
    """What to sample for one ticket."""

    prompt: Prompt
    sampling: Sampling
    samples: int
    seed: int
    with_greedy: bool = False


@dataclass(frozen=True)
class Recipe:
    assignment_at: Callable[[int], Assignment]
    environment: Environment
    max_filtered_batches: int | None = None
    """None keeps every group; a number is dynamic sampling."""


class RolloutPool:
    """A batch is the first tickets that pass the filter, so it never depends on who finished first.

    All that the pool knows is in its `PoolState`, which is current whenever `take` returns or raises.
    """

    def __init__(self, recipe: Recipe, state: PoolState, replicas: Replicas, stop: StopRequest) -> None:
        self._recipe = recipe
        self._state = state
        self._replicas = replicas
        self._stop = stop
        self._episodes: set[asyncio.Task[None]] = set()
        self._failures: list[BaseException] = []
        self._verdicts: dict[int, bool] = {}
        """Whether each scored group of `admitted` passes, by ticket."""
        self._changed = asyncio.Event()
        self._halting = False

    async def take(self, count: int) -> tuple[list[Group], Metrics]:
        state = self._state
        self._halting = False
        for group in state.admitted:
            self._start(group)
        try:
            await self._fill(count)
        except (Stopped, RunError, Starved):
            # What was sampled is about to be saved, and a dead sampler must not prevent that.
            try:
                await asyncio.wait_for(self._halt(), DRAIN_SECONDS)
            except (RunError, asyncio.TimeoutError) as error:
                log.warning("Some unfinished responses are lost: %s", str(error) or "a sampler did not answer")
            raise
        await self._halt()
        batch, filtered = state.taken, state.filtered
        # Surplus groups would be stale after the update: they keep their place and lose their tokens.
        state.taken, state.filtered, state.admitted = [], [], []
        state.pass_rate = count / (count + len(filtered))
        self._verdicts.clear()
        return batch, self._filter_metrics(batch, filtered)

    async def _fill(self, count: int) -> None:
        while True:
            self._stop.check()
            if self._failures:
                raise self._failures[0]
            self._consume(count)
            if len(self._state.taken) == count:
                return
            self._admit(count)
            self._changed.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), POLL_SECONDS)

    def _consume(self, count: int) -> None:
        state, limit = self._state, self._recipe.max_filtered_batches
        while len(state.taken) < count:
            if limit is not None and len(state.filtered) >= limit * count:
                raise Starved(_starvation(len(state.taken), count, state.filtered))
            if state.next_ticket not in self._verdicts:
                return
            group = state.admitted.pop(0)
            state.next_ticket += 1
            if self._verdicts.pop(group.ticket):
                state.taken.append(group)
            else:
                state.filtered.append(group.trajectories[0].verdict.accuracy)

    def _admit(self, count: int) -> None:
        """Keeps enough groups in flight to fill the batch at the measured pass rate."""
        state = self._state
        passed = len(state.taken) + sum(self._verdicts.values())
        seen = len(state.taken) + len(state.filtered) + len(self._verdicts)
        rate = (passed + count * state.pass_rate) / (seen + count)
        wanted = math.ceil((count - passed) / max(rate, MIN_ASSUMED_PASS_RATE))
        for _ in range(wanted - (len(state.admitted) - len(self._verdicts))):
            ticket = state.next_ticket + len(state.admitted)
            work = self._recipe.assignment_at(ticket)
            start = Trajectory.start(work.prompt.token_ids)
            group = Group(ticket, work.prompt.row, (start,) * work.samples, start if work.with_greedy else None)
            state.admitted.append(group)
            self._start(group)

    def _start(self, group: Group) -> None:
        self._judge(group)
        for index, episode in enumerate(group.episodes):
            if episode.score is None:
                task = asyncio.create_task(self._run_episode(group.ticket, index))
                self._episodes.add(task)
                task.add_done_callback(self._episode_ended)

    def _episode_ended(self, task: asyncio.Task[None]) -> None:
        self._episodes.discard(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, Stopped):
            self._failures.append(error)
            self._changed.set()

    async def _run_episode(self, ticket: int, index: int) -> None:
        work = self._recipe.assignment_at(ticket)
        sampling = work.sampling if index < work.samples else replace(work.sampling, temperature=0.0)
        seed = derive_seed(work.seed, index)

        saved: Trajectory | None = self._group(ticket).episodes[index]
        if saved and not (saved.response_length and self._recipe.environment.can_resume(work.prompt)):
            saved = None

        async def generate(trajectory: Trajectory) -> Trajectory:
            nonlocal saved
            trajectory, saved = saved or trajectory, None
            self._record(ticket, index, trajectory)
            while trajectory.finish is None:
                if self._halting:
                    raise Stopped
                room = sampling.max_response_tokens - trajectory.response_length
                new = await self._replicas.generate(Request(trajectory.token_ids, room, sampling, seed))
                trajectory = trajectory.extended(new.token_ids, new.log_probs, new.version, new.finish)
                self._record(ticket, index, trajectory)
            return trajectory

        self._record(ticket, index, await self._recipe.environment(work.prompt, generate))

    def _group(self, ticket: int) -> Group:
        return self._state.admitted[ticket - self._state.next_ticket]

    def _record(self, ticket: int, index: int, trajectory: Trajectory) -> None:
        group = self._group(ticket).with_episode(index, trajectory)
        self._state.admitted[ticket - self._state.next_ticket] = group
        self._judge(group)

    def _judge(self, group: Group) -> None:
        if group.is_scored:
            accuracies = {trajectory.verdict.accuracy for trajectory in group.trajectories}
            self._verdicts[group.ticket] = self._recipe.max_filtered_batches is None or len(accuracies) > 1
            self._changed.set()

    async def _halt(self) -> None:
        """Collects the tokens so far, then ends the episodes. One that was being graded is graded again."""
        self._halting = True
        try:
            await self._replicas.drain()
        finally:
            for task in self._episodes:
                task.cancel()
            await asyncio.gather(*self._episodes, return_exceptions=True)

    def _filter_metrics(self, batch: list[Group], filtered: list[float]) -> Metrics:
        if self._recipe.max_filtered_batches is None:
            return {}
        kept = [fmean(trajectory.verdict.accuracy for trajectory in group.trajectories) for group in batch]
        right = sum(accuracy > 0 for accuracy in filtered)
        return {
            "train/num_gen_batches": 1 + len(filtered) / len(batch),
            "train/groups_all_right": right,
            "train/groups_all_wrong": len(filtered) - right,
            "train/unfiltered_acc": fmean(kept + filtered),
        }


def _starvation(found: int, count: int, filtered: list[float]) -> str:
    right = sum(accuracy > 0 for accuracy in filtered)
    counts = {"all right": right, "all wrong": len(filtered) - right}
    seen = " and ".join(f"{number} were {kind}" for kind, number in counts.items() if number)
    advice = "use harder data" if 2 * right > len(filtered) else "check the reward and the response limit"
    return (
        f"dynamic sampling found only {found} of {count} groups whose accuracy varies; of those passed over, "
        f"{seen}. Raise algorithm.max_filtered_batches, or {advice}"
    )
