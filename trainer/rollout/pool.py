"""Turns the stream of prompts into batches of scored groups.

Each prompt of the stream becomes a group, whose id is its position in the stream. A group has these states:

    not admitted
         |  _admit: more groups are needed for the batches that the staleness limit allows
         v
    generating <--------+    in `state.in_flight`, with a task in `_episodes` for each unscored episode,
         |              |    and then a task for the reward functions that score the whole group
         |  all its     |  _restart: a token is too stale for the group's batch, so all its tokens are dropped
         |  episodes    |
         v  are scored  |
      scored -----------+    still in `state.in_flight`, and in `_filter_results`
         |  _accept_in_order: every group with a lower id has left `state.in_flight`
         +-------------------+
         v                   v
     accepted             filtered: the filter drops it, and `state.filtered` keeps its accuracy
         |  next_batch: `state.accepted` is a full batch
         v
     the learner

The pool and its episodes run on the controller's event loop. Each arrow means "waits for":

    Loop --next_batch--> RolloutPool --> episode tasks --> Environment --+--> SamplerGroup --> samplers
      |                                                                  +--> tools and reward function
      +--update_weights--> SamplerGroup, which interrupts the samplers and holds all requests until the update ends

Version v of the weights is the result of v training steps. Let s be the maximum staleness. A token that version v
sampled may be trained on by versions v to v + s, so the samplers may work up to s batches ahead of the learner. If s is
above 0, the episode tasks keep running while the loop trains.

    mode           s                       what happens at a weight update
    sync           0                       nothing is being generated
    one_step_off   1                       `drain` finishes the next batch first, with the old weights
    async          trainer.max_staleness   responses are interrupted, and continue with the new weights

The `async` mode is also known as partial rollout. In every mode, the learner waits for a slow response, so no response
is left out of its batch for being slow.
"""

import asyncio
import contextlib
import functools
import logging
import math
from collections import defaultdict
from collections.abc import Coroutine, Iterator
from dataclasses import replace
from statistics import mean

from trainer.envs.grading import GroupScoring
from trainer.errors import BadInput, DynamicSamplingExhausted, RewardError, RunError, Stopped, UserCodeError
from trainer.health.conditions import has_timed_out
from trainer.health.episodes import note_grading_timeouts
from trainer.rollout.batch_source import BatchSource
from trainer.rollout.episode_policy import EpisodePolicy
from trainer.rollout.filters import accuracy_varies
from trainer.rollout.load_balancer import Affinity
from trainer.rollout.metrics import exhaustion_message, filter_metrics, staleness_metrics
from trainer.rollout.sampler import NO_VERSION
from trainer.rollout.sampler_group import SamplerGroup
from trainer.rollout.spec import GroupRequest, RolloutSpec
from trainer.seeds import derive_seed
from trainer.state import Metrics, PoolState
from trainer.system.episode_clock import current_clock
from trainer.system.stop import POLL_SECONDS, StopRequest
from trainer.types import Group, GroupResult, Trajectory

MIN_ASSUMED_PASS_RATE = 0.25
"""Limits oversampling: dynamic sampling keeps at most four groups in flight for each group that it needs."""
DRAIN_SECONDS = 10.0
"""The limit on each of the two waits in `halt`: for the samplers' unfinished responses, and for the episodes to end."""

log = logging.getLogger(__name__)


class RolloutPool(BatchSource):
    """Generates groups in the background, and returns them in batches.

    A batch consists of the next groups of the stream that pass the filter, so it never depends on which group finished
    first. `PoolState` holds all that a checkpoint needs, except for the tokens that the samplers have not returned yet.
    `halt` collects those tokens.
    """

    uses_samplers = True

    def __init__(self, spec: RolloutSpec, state: PoolState, samplers: SamplerGroup, stop: StopRequest) -> None:
        self._spec = spec
        self._state = state
        self._samplers = samplers
        self._stop = stop
        self._version = NO_VERSION
        """The version of the weights that the episodes sample from, or `NO_VERSION` while the pool is halted."""
        self._step = NO_VERSION
        """The version of the weights that will train on the next batch."""
        self._episodes: dict[int, set[asyncio.Task[None]]] = defaultdict(set)
        """The running episode tasks, by group id."""
        self._cancelled: set[asyncio.Task[None]] = set()
        """The tasks that were cancelled and have not ended yet."""
        self._failures: list[BaseException] = []
        self._filter_results: dict[int, bool] = {}
        """Whether each scored group in `state.in_flight` passes the filter, by group id."""
        self._passing_count = 0
        """The number of true values in `_filter_results`."""
        self._timed_out_count = 0
        """The number of groups dropped so far in this step in which every response timed out."""
        self._changed = asyncio.Event()

    def resume(self) -> None:
        """Starts or continues generating, once the samplers hold the weights that will train on the next batch.

        Groups that have become too stale are restarted. After a halt, other groups continue from their saved tokens.
        """
        if self._version == self._samplers.version:
            return
        state, was_halted = self._state, self._version == NO_VERSION
        self._version = self._step = self._samplers.version
        # If the next batch is already full, the groups in flight can only go into a later batch.
        earliest_use = self._step + (len(state.accepted) == self._spec.batch_groups)
        for group in list(state.in_flight):
            if self._is_too_stale(group, earliest_use):
                self._restart(group.group_id)
            elif was_halted:
                self._start(group)
        self._admit()

    async def next_batch(self) -> tuple[list[Group], Metrics]:
        self.resume()
        await self._fill_batch()
        state, spec = self._state, self._spec
        if state.in_flight and self._batches_ahead() == 1:
            # The batch is full, and the groups that are still in flight would be too stale for the following batch.
            # Their tokens are dropped, and their prompts are admitted again under the next weights.
            await self.halt()
            state.in_flight = []
        metrics = (
            spec.curriculum.end_batch(state.results, state.next_group_id, len(state.in_flight))
            if spec.curriculum
            else {}
        )
        batch, filtered, self.filtered_groups = state.accepted, state.filtered, state.filtered_groups
        state.accepted, state.filtered, state.filtered_groups, state.results, self._timed_out_count = [], [], [], [], 0
        state.pass_rate = len(batch) / (len(batch) + len(filtered))
        metrics |= filter_metrics(batch, filtered, spec.keep is accuracy_varies) if spec.max_filtered_batches else {}
        metrics |= staleness_metrics(batch, self._step) if spec.staleness.max_staleness else {}
        self._step += 1
        return batch, metrics

    def finished_groups(self) -> list[tuple[Group, int]]:
        finished = [(group, place) for place, group in enumerate(self._state.accepted)]
        place = len(finished)
        for group in self._state.in_flight:
            if place == self._spec.batch_groups:
                break
            # A group that is too stale will be sampled again, so it counts as undecided.
            passes = self._filter_results.get(group.group_id)
            passes = None if passes is None or self._is_too_stale(group, self._step) else passes
            finished += [(group, place)] if passes else []
            # An undecided group may still pass the filter, so an index in the batch is reserved for it.
            place += passes is not False
        return finished

    async def drain(self) -> None:
        """In `one_step_off` mode, finishes the next batch before the samplers sleep or get new weights."""
        if self._spec.staleness.drain_before_sync and self._batches_ahead() > 0:
            await self._fill_batch()

    async def halt(self) -> None:
        """Collects the unfinished responses from the samplers, and then cancels the episodes.

        An episode that was being graded is graded again when the pool resumes.
        """
        self._version = NO_VERSION
        try:
            await asyncio.wait_for(self._samplers.pause(), DRAIN_SECONDS)
        except (RunError, asyncio.TimeoutError) as error:
            # A checkpoint may follow, and a dead sampler must not prevent it.
            log.warning("Some unfinished responses are lost: %s", str(error) or "a sampler did not answer")
        finally:
            await self.abandon()

    async def abandon(self) -> None:
        self._version = NO_VERSION
        for group_id in list(self._episodes):
            self._cancel(group_id)
        self._filter_results, self._passing_count = {}, 0
        if self._cancelled:
            await asyncio.wait(self._cancelled, timeout=DRAIN_SECONDS)
            self._cancelled.clear()

    async def _fill_batch(self) -> None:
        """Waits until `state.accepted` is a full batch, and admits more groups meanwhile."""
        try:
            while not self._accept_in_order():
                self._admit()
                self._changed.clear()
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), POLL_SECONDS)
        except (Stopped, RunError, DynamicSamplingExhausted, UserCodeError):
            await self.halt()
            raise

    def _accept_in_order(self) -> bool:
        """Accepts or drops scored groups in the order of their ids, and returns whether the batch is full."""
        self._stop.check()
        if self._failures:
            raise self._failures[0]
        state, count, limit = self._state, self._spec.batch_groups, self._spec.max_filtered_batches
        while len(state.accepted) < count:
            if limit is not None and len(state.filtered) >= limit * count:
                is_custom = self._spec.keep is not accuracy_varies
                message = exhaustion_message(
                    len(state.accepted), count, state.filtered, self._timed_out_count, is_custom
                )
                raise DynamicSamplingExhausted(message)
            if state.next_group_id not in self._filter_results:
                return False
            if self._is_too_stale(state.in_flight[0], self._step):
                self._restart(state.next_group_id)
                return False
            group = state.in_flight.pop(0)
            state.next_group_id += 1
            if self._spec.curriculum:
                state.results.append(self._result(group))
            if self._pop_filter_result(group.group_id):
                state.accepted.append(group)
            else:
                state.filtered.append(mean(trajectory.final_score.accuracy for trajectory in group.trajectories))
                if len(state.filtered_groups) < self._spec.logged_filtered_groups:
                    state.filtered_groups.append(group)
                self._timed_out_count += all(map(has_timed_out, group.trajectories))
        return True

    def _batches_ahead(self) -> int:
        """Returns how many batches, starting with the next one, may train on tokens that are sampled now."""
        if self._version == NO_VERSION:
            return 0
        return min(self._version + self._spec.staleness.max_staleness + 1, self._spec.steps or 2**31) - self._step

    def _admit(self) -> None:
        """Starts enough groups to fill `_batches_ahead()` batches, given the filter's estimated pass rate."""
        state, spec = self._state, self._spec
        count, wanted = spec.batch_groups, spec.batch_groups * self._batches_ahead()
        if spec.max_filtered_batches and wanted > count and not spec.staleness.drain_before_sync:
            # Aim half a batch lower, because the pass rate is only an estimate. If more groups passed than expected,
            # the extra ones would become too stale before a batch had room for them.
            wanted -= count // 2
        passed = len(state.accepted) + self._passing_count
        seen = len(state.accepted) + len(state.filtered) + len(self._filter_results)
        # `_accept_in_order` gives up once this many groups have failed the filter, so new groups would be wasted.
        if seen - passed >= wanted * (spec.max_filtered_batches or 1):
            return
        rate = max(self._pass_rate(), MIN_ASSUMED_PASS_RATE)
        self._start_new(math.ceil((wanted - passed) / rate) - (len(state.in_flight) - len(self._filter_results)))

    def _pass_rate(self) -> float:
        """Estimates the filter's pass rate from the groups accepted or dropped so far for the next batch.

        The previous batch's rate is the prior, and weighs as much as one batch. Scored groups that are still waiting
        for earlier groups are not counted. They would bias the estimate: they finished early because their responses
        are short, and short responses are more often all correct.
        """
        state, count = self._state, self._spec.batch_groups
        return (len(state.accepted) + count * state.pass_rate) / (len(state.accepted) + len(state.filtered) + count)

    def _start_new(self, count: int) -> None:
        """Starts the next `count` groups of the stream."""
        state = self._state
        for _ in range(count):
            group_id = state.next_group_id + len(state.in_flight)
            state.in_flight.append(self._spec.request_at(group_id).empty_group(group_id))
            self._start(state.in_flight[-1])

    def _is_too_stale(self, group: Group, step: int) -> bool:
        """Returns whether the group has a token that is too stale for version `step` of the weights to train on."""
        oldest = step - self._spec.staleness.max_staleness
        return any(episode.first_version < oldest for episode in group.episodes)

    def _restart(self, group_id: int) -> None:
        """Drops a group's tokens, and generates the group again from its prompt."""
        self._cancel(group_id)
        self._pop_filter_result(group_id)
        group = self._spec.request_at(group_id).empty_group(group_id)
        self._state.in_flight[group_id - self._state.next_group_id] = group
        self._start(group)

    def _start(self, group: Group) -> None:
        """Starts a task for each episode of the group that has no score yet."""
        self._filter_if_scored(group)
        request = self._spec.request_at(group.group_id)
        for index, episode in enumerate(group.episodes):
            if episode.score is None:
                self._spawn(group.group_id, self._run_episode(request, group.group_id, index))

    def _spawn(self, group_id: int, episode: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(episode)
        self._episodes[group_id].add(task)
        task.add_done_callback(functools.partial(self._episode_ended, group_id))

    def _cancel(self, group_id: int) -> None:
        for task in self._episodes.pop(group_id, ()):
            task.cancel()
            self._cancelled.add(task)

    def _episode_ended(self, group_id: int, task: asyncio.Task[None]) -> None:
        """Removes a finished task from `_episodes`, and admits more groups if it was its group's last task.

        If the task failed, `_fill_batch` raises its error, unless the pool itself had cancelled the task.
        """
        is_live = task in self._episodes[group_id]
        self._cancelled.discard(task)
        self._episodes[group_id].discard(task)
        if not self._episodes[group_id]:
            del self._episodes[group_id]
            with self._reporting_failure():
                self._admit()
        error = None if task.cancelled() else task.exception()
        if task.cancelled() and is_live:
            # The pool did not cancel this episode, and would wait for its score for ever.
            error = RewardError(f"the episode of {self._spec.request_at(group_id).place} raised CancelledError")
        if error and is_live:
            self._failures.append(error)
            self._changed.set()

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        """Catches a `BadInput` from the user's code, and passes it to `_fill_batch`, which raises it.

        This is used in a task's done callback. If the error were raised there, the event loop would only log it.
        """
        try:
            yield
        except BadInput as error:
            self._failures.append(error)
            self._changed.set()

    async def _run_episode(self, request: GroupRequest, group_id: int, index: int) -> None:
        """Runs one episode through the environment, and records its scored trajectory."""
        environment, watch, task = self._spec.environment, self._spec.watch, asyncio.current_task()
        assert task is not None
        generate = self._generator(request, group_id, index, environment.can_resume(request.prompt))

        def end_at_limit() -> None:
            # The user's code may ignore cancellation. So a new task scores the episode without waiting for this task.
            if task in self._episodes.get(group_id, ()):
                self._episodes[group_id].discard(task)
                self._spawn(group_id, self._score_expired(request, group_id, index))
                self._cancelled.add(task)
                task.cancel()

        with watch.watching(request.prompt, request.place, end_at_limit) if watch else contextlib.nullcontext():
            trajectory = await environment(request.prompt, generate)
            self._require_live(group_id, task)
        self._filter_if_scored(self._record(group_id, index, note_grading_timeouts(trajectory, current_clock())))

    async def _score_expired(self, request: GroupRequest, group_id: int, index: int) -> None:
        """Scores an episode that exceeded its time limit. If it has no finished turn, a turn is sampled first."""
        assert self._spec.watch is not None
        policy = self._generator(request, group_id, index, True)
        if policy.saved and policy.saved.trained_calls:
            trajectory = policy.saved.as_finished_calls()
        else:
            trajectory = await policy(Trajectory.of(request.prompt))
        scored = self._spec.watch.score_expired(request.prompt, trajectory)
        self._filter_if_scored(self._record(group_id, index, scored))

    def _require_live(self, group_id: int, task: object) -> None:
        """Raises `CancelledError` again if the environment ignored it, so that a cancelled episode records nothing."""
        if task not in self._episodes.get(group_id, ()):
            raise asyncio.CancelledError

    def _generator(self, request: GroupRequest, group_id: int, index: int, can_resume: bool) -> EpisodePolicy:
        """Returns the `generate` function for the episode that the current task runs."""
        # The episode at index `request.samples`, if there is one, is the greedy baseline.
        sampling = request.sampling if index < request.samples else replace(request.sampling, temperature=0.0)
        recorded = self._state.in_flight[group_id - self._state.next_group_id].episodes[index]
        return EpisodePolicy(
            sampling,
            recorded if recorded.response_length and can_resume else None,
            derive_seed(request.seed, index),
            Affinity.of(group_id, request.prompt.length, sampling.max_response_tokens),
            self._samplers,
            functools.partial(self._require_live, group_id, asyncio.current_task()),
            functools.partial(self._record, group_id, index),
        )

    def _record(self, group_id: int, index: int, trajectory: Trajectory) -> Group:
        """Stores an episode's latest trajectory in the state, and returns the updated group."""
        groups, position = self._state.in_flight, group_id - self._state.next_group_id
        groups[position] = groups[position].with_episode(index, trajectory)
        return groups[position]

    def _filter_if_scored(self, group: Group) -> None:
        """Applies the filter to a group if all its episodes are scored.

        If some reward functions score the whole group, they run first, in a task that calls this method again.
        """
        spec = self._spec
        if not group.is_scored:
            return
        if spec.group_scoring and not group.has_group_scores:
            self._spawn(group.group_id, self._score_group(spec.group_scoring, group))
            return
        self._filter_results[group.group_id] = spec.max_filtered_batches is None or spec.keep(self._result(group))
        self._passing_count += self._filter_results[group.group_id]
        self._changed.set()

    async def _score_group(self, scoring: GroupScoring, group: Group) -> None:
        scored = await scoring.add_scores(group, self._spec.request_at(group.group_id).prompt)
        self._state.in_flight[group.group_id - self._state.next_group_id] = scored
        self._filter_if_scored(scored)

    def _result(self, group: Group) -> GroupResult:
        return GroupResult.of(group, self._spec.request_at(group.group_id).prompt.data_source, self._step + 1)

    def _pop_filter_result(self, group_id: int) -> bool:
        """Removes a group's filter result, and returns it. A group without a result counts as not passing."""
        passes = self._filter_results.pop(group_id, False)
        self._passing_count -= passes
        return passes
