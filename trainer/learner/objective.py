"""Computes the total loss of a micro-batch. This code runs on the learner's ranks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.algorithms.aggregation import Totals, aggregate
from trainer.algorithms.corrections import importance_weights, kl_divergence
from trainer.algorithms.lookup import find_loss
from trainer.algorithms.losses import clipped_value_loss
from trainer.algorithms.results import checked_loss
from trainer.algorithms.types import TokenLoss, Tokens
from trainer.config.algorithms import loss_spec
from trainer.config.aux_models import DistillationConfig
from trainer.config.schema import Aggregation, AlgorithmConfig
from trainer.errors import BadInput
from trainer.learner.branches import WholeEpisodes
from trainer.learner.engine import MicroBatch, TokenOutputs, ValueOutput
from trainer.types import Sample


def flatten(arrays: Iterable[NDArray[Any] | None], device: torch.device | None = None) -> Tensor:
    """Concatenates one field of several samples into a flat tensor. Every sample must have the field."""
    present = list(arrays)
    assert all(array is not None for array in present)
    return torch.from_numpy(np.concatenate(cast(list[NDArray[Any]], present))).to(device)


def unflatten(values: Tensor, samples: Sequence[Sample]) -> list[NDArray[Any]]:
    """Splits a [tokens] tensor into one array for each sample."""
    ends = np.cumsum([sample.sampled_tokens for sample in samples])
    return np.split(values.detach().cpu().numpy(), ends[:-1])


def response_index(samples: Sequence[Sample], device: torch.device | None = None) -> Tensor:
    """Returns, for each sampled token, the index of the sample that the token belongs to. The result is [tokens]."""
    return torch.from_numpy(np.arange(len(samples)).repeat([sample.sampled_tokens for sample in samples])).to(device)


def tokens_of(samples: Sequence[Sample], log_probs: Tensor, entropy: Tensor | None = None, step: int = 0) -> Tokens:
    """Builds the input of a loss from the samples and their current log-probs.

    In a step's first update the samples may have no old log-probs yet, and the current log-probs are used instead.
    Supervised samples have no advantages, and get an advantage of 1.
    """
    device, first = log_probs.device, samples[0]
    is_first_update, is_supervised = first.old_log_probs is None, first.advantages is None
    assert all((sample.old_log_probs is None) == is_first_update for sample in samples)
    response = response_index(samples, device)

    def column(name: str) -> Tensor | None:
        return None if getattr(first, name) is None else flatten((getattr(s, name) for s in samples), device)

    return Tokens(
        log_probs=log_probs,
        old_log_probs=log_probs.detach() if is_first_update else flatten((s.old_log_probs for s in samples), device),
        advantages=torch.ones_like(log_probs) if is_supervised else flatten((s.advantages for s in samples), device),
        response=response,
        singled_out=column("statistic"),
        entropy=entropy,
        sampler_log_probs=column("sampler_log_probs"),
        reference_log_probs=column("reference_log_probs"),
        token_ids=flatten((sample.token_ids[sample.loss_mask] for sample in samples), device).long(),
        staleness=column("staleness"),
        truncated=torch.tensor([sample.is_truncated for sample in samples], device=device)[response],
        step=step,
    )


@dataclass(frozen=True)
class Objective:
    """The policy's total loss for one update. The engine calls it on each micro-batch.

    loss = aggregate(importance weight * (policy loss + distillation loss))
         + kl_coefficient * aggregate(KL from the reference model)
         + balance_coefficient * aggregate(the experts' imbalance)
         - entropy_bonus * aggregate(entropy)
    """

    options: AlgorithmConfig
    totals: Totals
    kl_coefficient: float = 0.0
    """The weight of the KL term in the loss. It is 0 if the KL is applied to the reward instead."""
    mean_importance: float = 1.0
    """The divisor of the importance weights. It is 1 unless they are normalized."""
    skipped_tokens: int = 0
    """The number of tokens in `totals` that get no forward pass. Per-token metrics are averaged over the others."""
    distillation: DistillationConfig | None = None
    step: int = 0

    def __call__(self, outputs: TokenOutputs, samples: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        options, whole = self.options, WholeEpisodes(samples, outputs.log_probs.device)
        samples, outputs = whole.samples, whole.token_outputs(outputs)
        tokens = tokens_of(samples, outputs.log_probs, outputs.entropy, self.step)
        distillation_loss: TokenLoss | None = None
        if self.distillation:
            tokens, distillation_loss = _apply_distillation(self.distillation, tokens, outputs, samples)
        policy = checked_loss(options.loss, find_loss(options)(tokens, options), tokens)

        def aggregated(values: Tensor) -> Tensor:
            return aggregate(values, tokens.response, options.aggregation, self.totals)

        per_token, means = policy.loss, {**policy.metrics, "entropy": outputs.entropy}
        if distillation_loss:
            per_token, means = per_token + distillation_loss.loss, means | dict(distillation_loss.metrics)
        if options.importance.level in ("token", "sequence"):
            sampler_log_probs = cast(Tensor, tokens.sampler_log_probs)
            weights = importance_weights(tokens.old_log_probs, sampler_log_probs, tokens.response, options.importance)
            means["importance_weight"] = weights / self.mean_importance
            per_token = per_token * means["importance_weight"]
        loss = aggregated(per_token)
        metrics = {loss_spec(options.loss).metric: aggregated(whole.own(per_token))}
        if self.kl_coefficient:
            reference = cast(Tensor, tokens.reference_log_probs)
            divergence = kl_divergence(tokens.log_probs, reference, options.kl.estimator)
            metrics["kl_loss"] = aggregated(whole.own(divergence))
            loss = loss + self.kl_coefficient * metrics["kl_loss"]
        if outputs.imbalance is not None:
            metrics["balance_loss"] = aggregated(outputs.imbalance)
            loss = loss + options.balance_coefficient * metrics["balance_loss"]
        if options.entropy_bonus:
            loss = loss - options.entropy_bonus * aggregated(outputs.entropy)
        if outputs.log_probs.requires_grad and not loss.requires_grad:
            raise BadInput(
                f"algorithm.loss: {options.loss} returned a loss without a gradient; compute it from tokens.log_probs "
                "or tokens.entropy, the only fields that require grad, and don't detach it"
            )
        trained_tokens = self.totals.tokens - self.skipped_tokens
        metrics |= {name: whole.own(values.to(loss.dtype)).sum() / trained_tokens for name, values in means.items()}
        return loss, {f"actor/{name}": value.detach() for name, value in metrics.items()}

    def from_sums(self, sums: Mapping[str, float]) -> dict[str, float]:
        """Divides summed metrics by this update's denominators.

        `sums` comes from the passes in `early_passes.py`, which use an `Objective` whose totals are all 1.
        """
        losses = (f"actor/{loss_spec(self.options.loss).metric}", "actor/kl_loss", "actor/balance_loss")
        by_loss, by_token = self.totals.denominator(self.options.aggregation), self.totals.tokens - self.skipped_tokens
        return {name: value / (by_loss if name in losses else by_token) for name, value in sums.items()}


def _apply_distillation(
    options: DistillationConfig, tokens: Tokens, outputs: TokenOutputs, samples: MicroBatch
) -> tuple[Tokens, TokenLoss]:
    """Returns the tokens with their advantages adjusted for distillation, and a term to add to the policy loss.

    The losses are from Agarwal et al., 2023 (arXiv:2306.13649). A is the advantage, p is the student's probability and
    q is the teacher's:

        reverse_kl   A = task_weight * A - coefficient * (log p_old - log q)
                     term = 0
        forward_kl   A = task_weight * A
                     term = coefficient * (sum over the teacher's top k tokens of q * (log q - log p))
    """
    teacher = flatten((sample.teacher_log_probs for sample in samples), tokens.log_probs.device)
    advantages = options.task_weight * tokens.advantages
    if outputs.at_teacher_ids is None:
        # With the negated log-ratio as a token's advantage, the policy gradient is the gradient of the reverse KL.
        divergence = tokens.old_log_probs - teacher
        term = TokenLoss(torch.zeros_like(divergence), {"teacher_kl": divergence})
        return replace(tokens, advantages=advantages - options.coefficient * divergence), term
    teacher = teacher.view_as(outputs.at_teacher_ids)
    divergence = (teacher.exp() * (teacher - outputs.at_teacher_ids)).sum(1)
    metrics = {"teacher_kl": divergence, "teacher_mass": teacher.exp().sum(1)}
    return replace(tokens, advantages=advantages), TokenLoss(options.coefficient * divergence, metrics)


@dataclass(frozen=True)
class ValueObjective:
    """The critic's loss for one update. The engine calls it on each micro-batch."""

    clip: float
    aggregation: Aggregation
    totals: Totals

    def __call__(self, outputs: ValueOutput, samples: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        device = outputs.values.device
        samples = (whole := WholeEpisodes(samples, device)).samples
        old, returns = flatten((s.values for s in samples), device), flatten((s.returns for s in samples), device)
        value_loss = clipped_value_loss(
            whole.fill(outputs.values, lambda sample: sample.values), old, returns, self.clip
        )
        loss = aggregate(whole.own(value_loss.loss), response_index(samples, device), self.aggregation, self.totals)
        metrics = {"vf_loss": loss} | {
            name: whole.own(flags).sum() / self.totals.tokens for name, flags in value_loss.metrics.items()
        }
        return loss, {f"critic/{name}": value.detach() for name, value in metrics.items()}
