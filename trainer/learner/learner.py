"""Trains on one batch: runs the auxiliary models, computes the advantages, and makes the optimizer updates."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import fmean

from torch import Tensor

from trainer.algorithms.aggregation import Totals
from trainer.algorithms.corrections import importance_weights, kl_adaptation, kl_divergence, mean_importance
from trainer.algorithms.lookup import find_statistic
from trainer.algorithms.lr_schedules import learning_rate
from trainer.algorithms.results import checked_statistic
from trainer.config import Config
from trainer.config.algorithms import advantage_spec, loss_spec
from trainer.health.monitor import HealthMonitor
from trainer.learner.advantages import estimate_advantages
from trainer.learner.early_passes import EarlyPasses
from trainer.learner.engine_group import EngineGroup
from trainer.learner.models import Models, compute_missing
from trainer.learner.objective import Objective, ValueObjective, flatten, response_index, tokens_of, unflatten
from trainer.learner.reward_model import RewardModel
from trainer.learner.teachers import Teachers
from trainer.models.files import ModelFiles
from trainer.models.shape import ModelShape
from trainer.seeds import derive_seed
from trainer.state import Batch, Metrics, TrainState
from trainer.system.user_code import names_a_file
from trainer.types import Group, Prompt, Sample, Trajectory

log = logging.getLogger(__name__)


def plan_batch(groups: list[Group], config: Config, critic_steps: int) -> Batch:
    """Turns the groups of a step into samples, and splits the samples into updates (mini-batches).

    The groups keep their order, and no group is split between updates. During the critic's warm-up the policy gets no
    updates.
    """
    samples = [Sample.of(trajectory) for group in groups for trajectory in group.trajectories]
    starts = [0, *accumulate(len(group.trajectories) for group in groups)]
    size = config.trainer.prompts_per_update or len(groups)
    updates = [
        list(range(starts[first], starts[min(first + size, len(groups))])) for first in range(0, len(groups), size)
    ]
    updates *= config.trainer.epochs_per_step
    return Batch(
        groups,
        samples,
        pending_updates=[] if critic_steps < config.critic.warmup_steps else updates,
        pending_critic_updates=list(updates) if config.has_critic else [],
    )


class Learner:
    """Runs the training half of a step on the controller. The forward and backward passes run on the ranks.

    All finished work is recorded in `TrainState`, so a stop at any `await` loses only the pass or update under way.
    """

    def __init__(
        self,
        config: Config,
        models: Models,
        prompt_at: Callable[[int], Prompt],
        reward_model: RewardModel | None = None,
        health: HealthMonitor | None = None,
    ) -> None:
        """`prompt_at` returns the prompt for a group id."""
        self.models = models
        self._config, self._options = config, config.resolved_algorithm
        self._prompt_at, self._reward_model = prompt_at, reward_model
        self._teachers = Teachers(config, models.teachers) if models.teachers else None
        self._shape = ModelShape.of(ModelFiles(config.model.path))
        self._health = health
        self.early_passes = EarlyPasses(config, models, self._has_gradient)

    async def train(self, batch: Batch, state: TrainState) -> None:
        """Makes the batch's pending updates of the policy and the critic, and adds their metrics to `state`."""
        kl, samples, models = self._options.kl, batch.samples, self.models
        kl_coefficient = kl.coefficient * state.kl_scale
        # Old log-probs, values and advantages must come from the weights at the start of the step, so they are
        # computed only before the first update. A run that resumes in mid-step finds them in the batch.
        if not batch.update_metrics:
            self.early_passes.add_to(batch)
            await self._run_aux_models(batch, state)
            if not self._config.is_supervised:
                await self._compute_advantages_and_old_log_probs(batch, state, kl_coefficient)
        elif not all(self._has_loss_inputs(samples[index]) for update in batch.pending_updates for index in update):
            log.warning(
                "Skipping the rest of this step's updates, because the new settings need values that were not "
                "computed before its first update."
            )
            batch.pending_updates.clear()

        # The policy's learning-rate schedule starts after the critic's warm-up.
        critic_only_steps = min(state.critic_steps, self._config.critic.warmup_steps)
        decay_steps = max(state.lr_decay_steps - critic_only_steps, 1)
        lr = learning_rate(state.step + 1 - critic_only_steps, decay_steps, self._config.optim)
        with state.timing("update_actor"):
            while batch.pending_updates:
                metrics = await self._update_policy(batch, state, lr, kl_coefficient if kl.apply_to == "loss" else 0.0)
                _record_update(batch, batch.pending_updates, metrics, state)
        while models.critic and batch.pending_critic_updates:
            with state.timing("update_critic"):
                metrics = await self._update_critic(models.critic, batch)
            _record_update(batch, batch.pending_critic_updates, metrics, state)
            state.critic_updates += 1

        # A step's metric is the mean over the updates that reported it.
        names = {name: None for metrics in batch.update_metrics for name in metrics}
        state.metrics |= {name: fmean(m[name] for m in batch.update_metrics if name in m) for name in names}
        if critic_only_steps == self._config.critic.warmup_steps:
            state.metrics |= {"actor/lr": lr} | await self._efficiency_metrics(samples, state)
        state.critic_steps += self._config.has_critic
        if models.reference and all(s.reference_log_probs is not None and s.old_log_probs is not None for s in samples):
            divergence = float(self._reference_kl(samples).mean())
            state.metrics |= {"actor/kl_coef": kl_coefficient, "actor/reference_kl": divergence}
            state.kl_scale *= kl_adaptation(divergence, len(samples), kl)

    async def _run_aux_models(self, batch: Batch, state: TrainState) -> None:
        """Runs the reward model, reference model, teachers and critic. A resumed step reuses saved results."""
        samples, models = batch.samples, self.models
        all_indices = range(len(samples))
        if self._reward_model:
            prompts = [self._prompt_at(group.group_id) for group in batch.groups]
            with state.timing("reward"):
                batch.groups = await self._reward_model.add_scores(batch.groups, prompts)
        if models.reference:
            with state.timing("ref"):
                await compute_missing(samples, all_indices, "reference_log_probs", models.reference.log_probs)
        if self._teachers:
            with state.timing("teacher"):
                await self._teachers.add_targets(samples, self._sources(batch))
        if models.critic:
            with state.timing("values"):
                await compute_missing(samples, all_indices, "values", models.critic.values)

    async def _compute_advantages_and_old_log_probs(
        self, batch: Batch, state: TrainState, kl_coefficient: float
    ) -> None:
        """Sets the samples' `advantages` and `old_log_probs`. The log-probs come first if the advantages use them."""
        samples, log_probs, options = batch.samples, self.models.policy.log_probs, self._options
        if options.kl.apply_to == "reward" or advantage_spec(options.advantage).needs_reference:
            with state.timing("old_log_prob"):
                await compute_missing(samples, range(len(samples)), "old_log_probs", log_probs)
        penalty = kl_coefficient * self._reference_kl(samples) if options.kl.apply_to == "reward" else None
        with state.timing("adv"):
            sources = self._sources(batch) if names_a_file(options.advantage) else ()
            state.metrics |= estimate_advantages(batch, self._config, penalty, sources, state.step + 1)
        with state.timing("old_log_prob"):
            await compute_missing(samples, self._needing_old_log_probs(batch), "old_log_probs", log_probs)

    def _sources(self, batch: Batch) -> list[str]:
        """Returns the `data_source` of each sample."""
        return [self._prompt_at(group.group_id).data_source for group in batch.groups for _ in group.trajectories]

    def _has_gradient(self, sample: Sample) -> bool:
        """Returns whether the sample needs a forward and backward pass.

        A sample whose advantages are all zero is skipped if the loss sets `skips_zero_advantages`. But no sample is
        skipped if the run uses a KL loss, an entropy bonus, a balancing loss, distillation or normalized importance
        weights. Skipped samples still count in the denominators of the loss.
        """
        options = self._options
        has_other_term = (options.kl.coefficient and options.kl.apply_to == "loss") or options.entropy_bonus
        if (
            not loss_spec(options.loss).skips_zero_advantages
            or has_other_term
            or options.balance_coefficient
            or self._teachers
            or options.importance.normalize
        ):
            return True
        return sample.advantages is None or bool(sample.advantages.any())

    def _has_loss_inputs(self, sample: Sample) -> bool:
        """Returns whether the sample has every input that the loss needs.

        An input can be missing if the run was stopped in mid-step, and was resumed with different settings.
        """
        inputs = [] if self._config.is_supervised else [sample.advantages, sample.old_log_probs]
        inputs += [sample.reference_log_probs] if self.models.reference else []
        if self._teachers and not self._teachers.has_targets(sample):
            return False
        return not self._has_gradient(sample) or all(value is not None for value in inputs)

    def _needing_old_log_probs(self, batch: Batch) -> list[int]:
        """Returns the indices of the samples whose old log-probs need a forward pass of their own.

        The samples of the first update normally need none. That update runs on the old weights, so its own forward
        passes give the old log-probs. The exception is `importance.normalize`, which needs the old log-probs before the
        update starts.
        """
        later = {index for update in batch.pending_updates for index in update}
        if later and not self._options.importance.normalize:
            later -= set(batch.pending_updates[0])
        return [index for index in sorted(later) if self._has_gradient(batch.samples[index])]

    def _reference_kl(self, samples: Sequence[Sample]) -> Tensor:
        """Returns the estimated KL divergence of the old policy from the reference model, as [tokens]."""
        old, reference = flatten(s.old_log_probs for s in samples), flatten(s.reference_log_probs for s in samples)
        return kl_divergence(old.double(), reference.double(), self._options.kl.estimator)

    async def _update_policy(self, batch: Batch, state: TrainState, lr: float, kl_coefficient: float) -> Metrics:
        """Makes one optimizer step on the batch's next mini-batch, and returns its metrics."""
        options, policy, mini_batch = self._options, self.models.policy, batch.pending_updates[0]
        trained, early = [index for index in mini_batch if self._has_gradient(batch.samples[index])], self.early_passes
        indices, early_outputs = [index for index in trained if index not in early.trained], early.trained
        samples = [batch.samples[index] for index in indices]
        if names_a_file(options.loss):
            trajectories = [trajectory for group in batch.groups for trajectory in group.trajectories]
            samples = [_with_origin(batch.samples[index], trajectories[index], state.step) for index in indices]
        samples = await self._with_current(await self._with_statistic(samples, state))
        totals = self._totals([batch.samples[index] for index in mini_batch])
        skipped_tokens = totals.tokens - sum(batch.samples[index].sampled_tokens for index in trained)
        distillation = self._config.distillation if self._teachers else None
        objective = Objective(
            options,
            totals,
            kl_coefficient,
            self._mean_importance(samples),
            skipped_tokens,
            distillation,
            state.step + 1,
        )
        result = await early.forward_backward(samples, objective)
        norm = await policy.step(lr)
        # In the step's first update, the forward pass ran on the old weights, so it gave the old log-probs.
        for index, log_probs in (*early_outputs.items(), *zip(indices, result.outputs, strict=True)):
            if batch.samples[index].old_log_probs is None:
                batch.samples[index] = replace(batch.samples[index], old_log_probs=log_probs)
        return self._check_grad_norm("actor", norm, result.metrics if trained else {"actor/pg_loss": 0.0})

    async def _with_statistic(self, samples: list[Sample], state: TrainState) -> list[Sample]:
        """Returns the samples with their `statistic` set, if the loss declares a `@needs(statistic=...)` function.

        That function gets all the tokens of the update, with log-probs from an extra forward pass on the current
        weights.
        """
        options, seed = self._options, derive_seed(self._config.seed, "update", state.updates)
        if (statistic := find_statistic(options, seed)) is None:
            return samples
        log_probs, entropy = flatten(await self.models.policy.log_probs_and_entropy(samples)).unbind(1)
        tokens = tokens_of(samples, log_probs, entropy, state.step + 1)
        parts = unflatten(checked_statistic(options.loss, statistic(tokens, options), tokens), samples)
        return [replace(sample, statistic=part) for sample, part in zip(samples, parts, strict=True)]

    async def _with_current(self, samples: list[Sample]) -> list[Sample]:
        """Stores the current log-probs and entropy in `Sample.current`, for each episode that has several branches.

        An episode's branches can be in different micro-batches. So if a token's loss depends on the whole episode, this
        extra forward pass, without gradients, supplies the values of the other branches. Other losses don't need it.
        """
        indices = [index for index, sample in enumerate(samples) if sample.branches]
        if indices and (loss_spec(self._options.loss).reads_response or self._options.importance.level == "sequence"):
            await compute_missing(samples, indices, "current", self.models.policy.log_probs_and_entropy)
        return samples

    async def _update_critic(self, critic: EngineGroup, batch: Batch) -> Metrics:
        options, samples = self._config.critic, [batch.samples[index] for index in batch.pending_critic_updates[0]]
        objective = ValueObjective(options.value_clip, self._options.aggregation, self._totals(samples))
        result = await critic.forward_backward(samples, objective)
        metrics = {name.replace("actor/", "critic/"): value for name, value in result.metrics.items()}
        return self._check_grad_norm("critic", await critic.step(options.lr), metrics)

    def _totals(self, samples: Sequence[Sample]) -> Totals:
        tokens = sum(sample.sampled_tokens for sample in samples)
        return Totals(tokens, len(samples), self._config.rollout.max_response_tokens)

    def _check_grad_norm(self, model: str, norm: float, metrics: Metrics) -> Metrics:
        """Returns the update's metrics with the gradient norm added. A skipped update gets only `skipped_updates`.

        The engine skips an update whose norm is not finite. With `health.stop`, too many such updates in a row
        raise `Unhealthy`.
        """
        # A norm of 0 may mean that the update had no samples to train on. Such an update says nothing about the
        # weights, so it must not reset the health monitor's count of skipped updates.
        if self._health and norm != 0:
            self._health.check_update(model, math.isfinite(norm))
        if math.isfinite(norm):
            return metrics | {f"{model}/grad_norm": norm, f"{model}/skipped_updates": 0.0}
        return {f"{model}/skipped_updates": 1.0}

    def _mean_importance(self, samples: Sequence[Sample]) -> float:
        options = self._options.importance
        if not options.normalize:
            return 1.0
        old, sampler = flatten(s.old_log_probs for s in samples), flatten(s.sampler_log_probs for s in samples)
        response = response_index(samples)
        return mean_importance(importance_weights(old, sampler, response, options), response, options)

    async def _efficiency_metrics(self, samples: Sequence[Sample], state: TrainState) -> Metrics:
        """Returns the share of skipped tokens, and the MFU if the model's FLOPs and the peak FLOPS are known."""
        trained = list(filter(self._has_gradient, samples))
        sampled = sum(sample.sampled_tokens for sample in trained)
        # `actor/spared_share` is an alias of the first metric, kept for compatibility.
        metrics = dict.fromkeys(
            ("actor/skipped_token_share", "actor/spared_share"), 1 - sampled / self._totals(samples).tokens
        )
        if self._shape and self._shape.has_known_layers and (peak := await self.models.policy.peak_flops()):
            lengths, is_frozen = (
                (len(part.token_ids) for sample in trained for part in sample.branches or [sample]),
                bool(self._config.model.lora.rank),
            )
            flops = self._config.trainer.epochs_per_step * self._shape.training_flops(lengths, sampled, is_frozen)
            metrics["perf/mfu/actor"] = flops / state.metrics["timing_s/update_actor"] / peak
        return metrics


def _with_origin(sample: Sample, trajectory: Trajectory, version: int) -> Sample:
    """Returns the sample with `staleness` and `is_truncated` set. Only a custom loss reads these fields.

    `version` is the version of the weights at the start of the step.
    """
    staleness = version - trajectory.sampled("versions")
    return replace(sample, staleness=staleness, is_truncated=trajectory.finish == "length")


def _record_update(batch: Batch, pending: list[list[int]], metrics: Metrics, state: TrainState) -> None:
    batch.update_metrics.append(metrics)
    del pending[0]
    state.updates += 1
