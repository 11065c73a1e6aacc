"""Trains on one batch: log-probs, advantages, then each update in turn."""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import fmean

import torch
from torch import Tensor

from trainer.algorithms.advantages import ESTIMATORS
from trainer.algorithms.aggregation import Totals
from trainer.algorithms.corrections import importance_weights, kl_adaptation, kl_divergence, mean_importance
from trainer.algorithms.flat import Rewards
from trainer.algorithms.losses import PROPORTIONAL, SELECTORS
from trainer.algorithms.schedules import learning_rate
from trainer.config import Config
from trainer.errors import BadInput, RunError
from trainer.learner.objective import Objective, flatten, pick, response_index, tokens_of, unflatten
from trainer.learner.ranks import Ranks
from trainer.model_files import ModelFiles
from trainer.model_shape import ModelShape
from trainer.progress import Batch, Metrics, Progress
from trainer.seeds import derive_seed
from trainer.types import Group, Sample

MAX_SKIPPED_UPDATES_IN_A_ROW = 3

log = logging.getLogger(__name__)


def plan_batch(groups: list[Group], config: Config) -> Batch:
    samples = [Sample.of(trajectory) for group in groups for trajectory in group.trajectories]
    starts = [0, *accumulate(len(group.trajectories) for group in groups)]
    size = config.trainer.prompts_per_update or len(groups)
    updates = [list(range(starts[first], starts[first + size])) for first in range(0, len(groups), size)]
    return Batch(groups, samples, updates * config.trainer.epochs_per_step)


class Learner:
    """Keeps all its state in `Progress`, so that a stop at any await loses at most one partial gradient."""

    def __init__(self, config: Config, policy: Ranks, reference: Ranks | None) -> None:
        self.policy = policy
        self._reference = reference
        self._config = config
        self._options = config.settled_algorithm
        self._shape = ModelShape.read(ModelFiles(config.model.path).config)
        self._skipped_in_a_row = 0

    async def interrupt(self) -> None:
        await self.policy.interrupt()
        if self._reference:
            await self._reference.interrupt()

    async def train(self, batch: Batch, progress: Progress) -> None:
        kl, samples = self._options.kl, batch.samples
        kl_coefficient = kl.coefficient * progress.kl_scale
        if self._reference and samples[0].reference_log_probs is None:
            with progress.timing("ref"):
                log_probs = await self._reference.log_probs(samples)
            samples[:] = [replace(s, reference_log_probs=own) for s, own in zip(samples, log_probs, strict=True)]
        if not batch.update_metrics:
            if kl.apply_to == "reward":
                await self._take_old_log_probs(samples, range(len(samples)), progress)
            with progress.timing("adv"):
                self._estimate_advantages(batch, kl_coefficient if kl.apply_to == "reward" else 0.0, progress.metrics)
            await self._take_old_log_probs(samples, self._needing_old_log_probs(batch), progress)
        lr = learning_rate(progress.step + 1, progress.horizon_steps, self._config.optim)
        with progress.timing("update_actor"):
            while batch.pending_updates:
                seed = derive_seed(self._config.seed, "update", progress.updates)
                metrics = await self._update(batch, lr, kl_coefficient if kl.apply_to == "loss" else 0.0, seed)
                batch.update_metrics.append(metrics)
                del batch.pending_updates[0]
                progress.updates += 1
        names = {name: None for metrics in batch.update_metrics for name in metrics}
        progress.metrics |= {name: fmean(m[name] for m in batch.update_metrics if name in m) for name in names}
        progress.metrics["actor/lr"] = lr
        passed = list(filter(self._has_gradient, samples))
        sampled = sum(sample.sampled_tokens for sample in passed)
        progress.metrics["actor/spared_share"] = 1 - sampled / sum(sample.sampled_tokens for sample in samples)
        if self._shape and (peak := await self.policy.peak_flops()):
            flops = self._shape.training_flops((len(sample.token_ids) for sample in passed), sampled)
            seconds = progress.metrics["timing_s/update_actor"]
            progress.metrics["perf/mfu/actor"] = self._config.trainer.epochs_per_step * flops / seconds / peak
        if self._reference:
            divergence = float(self._divergence(samples).mean())
            progress.metrics |= {"actor/kl_coef": kl_coefficient, "actor/reference_kl": divergence}
            progress.kl_scale *= kl_adaptation(divergence, len(samples), kl)

    def _has_gradient(self, sample: Sample) -> bool:
        """Or a part in a statistic of the whole update. Any other sample only counts in the denominators."""
        options = self._options
        has_kl_term = options.kl.coefficient > 0 and options.kl.apply_to == "loss"
        if options.loss not in PROPORTIONAL or has_kl_term or options.entropy_bonus or options.importance.normalize:
            return True
        return sample.advantages is None or bool(sample.advantages.any())

    def _needing_old_log_probs(self, batch: Batch) -> list[int]:
        """The first update's own forward pass gives its old log-probs, unless they are needed before it."""
        needed_first = self._options.importance.normalize or self._options.loss in SELECTORS
        spared = set(() if needed_first else batch.pending_updates[0])
        return [i for i, sample in enumerate(batch.samples) if i not in spared and self._has_gradient(sample)]

    async def _take_old_log_probs(self, samples: list[Sample], indices: Iterable[int], progress: Progress) -> None:
        with progress.timing("old_log_prob"):
            if lacking := [index for index in indices if samples[index].old_log_probs is None]:
                log_probs = await self.policy.log_probs([samples[index] for index in lacking])
                for index, own in zip(lacking, log_probs, strict=True):
                    samples[index] = replace(samples[index], old_log_probs=own)

    def _divergence(self, samples: Sequence[Sample]) -> Tensor:
        old, reference = (
            flatten(s.old_log_probs for s in samples),
            flatten(s.reference_log_probs for s in samples),
        )
        return kl_divergence(old.double(), reference.double(), self._options.kl.estimator)

    def _estimate_advantages(self, batch: Batch, kl_coefficient: float, metrics: Metrics) -> None:
        samples = batch.samples
        penalty = kl_coefficient * self._divergence(samples) if kl_coefficient else None
        rewards = _rewards_of(batch, penalty)
        advantages = pick(self._options.advantage, ESTIMATORS)(rewards, self._options)
        if not isinstance(advantages, Tensor) or advantages.shape != rewards.per_token.shape:
            raise BadInput(f"algorithm.advantage: {self._options.advantage} must return one advantage for each token")
        if not advantages.isfinite().all():
            raise BadInput(f"algorithm.advantage: {self._options.advantage} returned a value that is not finite")
        per_sample = unflatten(advantages.float(), samples)
        samples[:] = [replace(sample, advantages=own) for sample, own in zip(samples, per_sample, strict=True)]
        for name, values in (("rewards", rewards.per_response), ("advantages", advantages)):
            figures = {"mean": values.mean(), "max": values.max(), "min": values.min()}
            metrics |= {f"critic/{name}/{figure}": float(value) for figure, value in figures.items()}

    async def _update(self, batch: Batch, lr: float, kl_coefficient: float, seed: int) -> Metrics:
        options, whole = self._options, batch.pending_updates[0]
        indices = [index for index in whole if self._has_gradient(batch.samples[index])]
        samples = [batch.samples[index] for index in indices]
        if select := SELECTORS.get(options.loss):
            is_first = not batch.update_metrics
            current = [s.old_log_probs for s in samples] if is_first else await self.policy.log_probs(samples)
            chosen = unflatten(select(tokens_of(samples, flatten(current)), options, seed), samples)
            samples = [replace(sample, singled_out=own) for sample, own in zip(samples, chosen, strict=True)]
        tokens = sum(batch.samples[index].sampled_tokens for index in whole)
        totals = Totals(tokens, len(whole), self._config.rollout.max_response_tokens)
        spared = tokens - sum(sample.sampled_tokens for sample in samples)
        objective = Objective(options, totals, kl_coefficient, self._mean_importance(samples), spared)
        result = await self.policy.forward_backward(samples, objective)
        norm = await self.policy.step(lr)
        for index, own in zip(indices, result.log_probs, strict=True):
            if batch.samples[index].old_log_probs is None:
                batch.samples[index] = replace(batch.samples[index], old_log_probs=own)
        if math.isfinite(norm):
            self._skipped_in_a_row = 0
            return result.metrics | {"actor/grad_norm": norm, "actor/skipped_updates": 0.0}
        self._skipped_in_a_row += 1
        log.warning("An update's gradient norm is %s, so the update is skipped.", norm)
        if self._skipped_in_a_row == MAX_SKIPPED_UPDATES_IN_A_ROW:
            raise RunError(f"the gradient was not finite in {MAX_SKIPPED_UPDATES_IN_A_ROW} updates in a row")
        return {"actor/skipped_updates": 1.0}

    def _mean_importance(self, samples: Sequence[Sample]) -> float:
        options = self._options.importance
        if not options.normalize:
            return 1.0
        old, sampler = (
            flatten(s.old_log_probs for s in samples),
            flatten(s.sampler_log_probs for s in samples),
        )
        response = response_index(samples)
        return mean_importance(importance_weights(old, sampler, response, options), response, options)


def _rewards_of(batch: Batch, kl_penalty: Tensor | None) -> Rewards:
    response = response_index(batch.samples)
    group = torch.repeat_interleave(torch.tensor([len(group.trajectories) for group in batch.groups]))
    earned = [trajectory.verdict.reward for group in batch.groups for trajectory in group.trajectories]
    per_token = torch.zeros(len(response), dtype=torch.float64)
    last = torch.tensor([sample.sampled_tokens for sample in batch.samples]).cumsum(0) - 1
    per_token[last] = torch.tensor(earned, dtype=torch.float64)
    if kl_penalty is not None:
        per_token -= kl_penalty
    greedy = [group.greedy.verdict.reward for group in batch.groups if group.greedy]
    return Rewards(
        per_token=per_token,
        response=response,
        per_response=per_token.new_zeros(len(earned)).index_add(0, response, per_token),
        group=group,
        greedy=torch.tensor(greedy, dtype=torch.float64)[group] if greedy else None,
    )
