"""Lets an idle learner start on a batch's finished groups while the samplers are still generating the other groups.

The weights won't change until training on the batch begins. So the learner can already compute a finished group's
reference log-probs and old log-probs. If the group is in the first mini-batch, the learner can compute the group's
gradient too. The loss's denominator is not known yet, so these early passes take the gradient of the summed loss. That
gradient is divided by the denominator when the first update begins.

None of this is in `TrainState`. After a stop, the passes are simply run again.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace

from trainer.algorithms.aggregation import Totals
from trainer.config import Config
from trainer.config.algorithms import LOSSES, advantage_spec
from trainer.learner.advantages import estimate_advantages
from trainer.learner.engine import ForwardOutput
from trainer.learner.models import Models, compute_missing
from trainer.learner.objective import Objective
from trainer.state import Batch, TrainState
from trainer.system.stop import POLL_SECONDS
from trainer.types import Floats, Group, Sample

FinishedGroups = Callable[[], Sequence[tuple[Group, int]]]
"""A function that returns the finished groups that are certain to be in the next batch.

Each group comes with the highest index that it can get in that batch. The real index is lower if a filter drops an
earlier group that is still unfinished.
"""


class EarlyPasses:
    """Runs forward and backward passes on the next batch's finished groups, and keeps the results for the updates."""

    def __init__(self, config: Config, models: Models, has_gradient: Callable[[Sample], bool]) -> None:
        self._config, self._options, self._models = config, config.resolved_algorithm, models
        self._has_gradient = has_gradient
        self._samples: dict[Group, list[Sample]] = {}
        self._trained: dict[tuple[Group, int], Floats] = {}
        """The log-probs of the samples whose gradient has been accumulated, by (group, index in the group)."""
        self._sums: dict[str, float] = defaultdict(float)
        """The metrics of the backward passes so far, as sums that are not yet divided by their denominators."""
        self.trained: dict[int, Floats] = {}
        """The log-probs from `_trained`, by the sample's index in the batch. `add_to` moves them here."""

    @property
    def _is_additive(self) -> bool:
        """Whether a group's gradient can be computed before the batch is complete, except for the loss's denominator.

        It can't if the loss or the advantages depend on other groups, or on an input that early passes don't compute.
        """
        options, loss = self._options, LOSSES.get(self._options.loss)
        reads_batch = loss is None or loss.needs_statistic or advantage_spec(options.advantage).reads_batch
        has_later_input = self._models.reward_model or self._models.teachers or options.kl.apply_to == "reward"
        return not (reads_batch or has_later_input or options.importance.normalize)

    @contextlib.asynccontextmanager
    async def running(self, finished: FinishedGroups, state: TrainState) -> AsyncIterator[None]:
        """Runs passes in the background during the block. Leaving the block waits for the pass that is under way."""
        is_over = asyncio.Event()

        async def run() -> None:
            while not is_over.is_set():
                if new := [(group, place) for group, place in finished() if group not in self._samples]:
                    await self._run(new, state)
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(is_over.wait(), POLL_SECONDS)

        task = asyncio.create_task(run())
        try:
            yield
            is_over.set()
            await task
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    async def _run(self, new: Sequence[tuple[Group, int]], state: TrainState) -> None:
        groups, policy = [group for group, _ in new], self._models.policy
        batch = Batch(groups, [Sample.of(trajectory) for group in groups for trajectory in group.trajectories], [])
        samples, keys = batch.samples, _keys(groups)
        if reference := self._models.reference:
            with state.timing("ref"):
                await compute_missing(samples, range(len(samples)), "reference_log_probs", reference.log_probs)
        if self._is_additive:
            estimate_advantages(batch, self._config, None, (), state.step + 1)
        size = self._config.trainer.prompts_per_update or self._config.trainer.prompts_per_step
        is_first = [place < size for group, place in new for _ in group.trajectories]
        needed = [index for index, sample in enumerate(samples) if self._has_gradient(sample)]
        first = [index for index in needed if is_first[index] and not samples[index].branches]
        if first and self._is_additive:
            # With totals of 1, the loss and the metrics are plain sums. `forward_backward` rescales them later.
            objective = Objective(self._options, Totals(1, 1, 1), self._options.kl.coefficient * state.kl_scale)
            with state.timing("update_actor"):
                result = await policy.forward_backward([samples[index] for index in first], objective)
            self._trained |= {keys[index]: output for index, output in zip(first, result.outputs, strict=True)}
            for name, value in result.metrics.items():
                self._sums[name] += value
        with state.timing("old_log_prob"):
            await compute_missing(samples, (n for n in needed if not is_first[n]), "old_log_probs", policy.log_probs)
        for (group, _), sample in zip(keys, samples, strict=True):
            self._samples.setdefault(group, []).append(sample)

    def add_to(self, batch: Batch) -> None:
        """Copies the reference log-probs and the old log-probs from the early passes into the batch.

        The samples of the first update get no old log-probs here, because that update computes them itself. This method
        also fills `trained`.
        """
        first = set(batch.pending_updates[0]) if batch.pending_updates else set()
        for index, (group, member) in enumerate(_keys(batch.groups)):
            if group in self._samples:
                early = self._samples[group][member]
                old = None if index in first else early.old_log_probs
                batch.samples[index] = replace(
                    batch.samples[index], reference_log_probs=early.reference_log_probs, old_log_probs=old
                )
            if (group, member) in self._trained:
                self.trained[index] = self._trained.pop((group, member))
        assert not self._trained and self.trained.keys() <= first
        self._samples.clear()

    async def forward_backward(self, samples: Sequence[Sample], objective: Objective) -> ForwardOutput:
        """Divides the early passes' gradient by the loss's denominator, and then adds the gradient of `samples`.

        `samples` are the update's samples that are not in `trained`. The returned metrics cover the whole update.
        """
        policy, sums = self._models.policy, self._sums
        if not self.trained:
            return await policy.forward_backward(samples, objective)
        await policy.scale_gradient(1 / objective.totals.denominator(self._options.aggregation))
        result = await policy.forward_backward(samples, objective)
        # The engine counts the experts' load over the whole update, so that metric already covers the early passes.
        earlier = {name: value for name, value in objective.from_sums(sums).items() if "/expert_load/" not in name}
        self.trained, self._sums = {}, defaultdict(float)
        totals = {name: value + result.metrics.get(name, 0.0) for name, value in earlier.items()}
        return ForwardOutput(result.outputs, result.metrics | totals)


def _keys(groups: Sequence[Group]) -> list[tuple[Group, int]]:
    """Returns (group, index in the group) for each sample of the groups, in order."""
    return [(group, member) for group in groups for member in range(len(group.trajectories))]
