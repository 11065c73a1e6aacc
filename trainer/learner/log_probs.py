"""Log-probs and entropy from hidden states, in chunks, so that the logits of all tokens never exist."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

CHUNK_LOGITS = 2**26
"""256 MiB in fp32: 441 tokens of Qwen3's vocabulary."""


def chunked_log_probs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Each target's log-prob and each position's entropy, in fp32. The backward pass makes each chunk again."""
    log_probs, entropy = _ChunkedLogProbs.apply(hidden, weight, bias, targets, temperature)
    return log_probs, entropy


def _chunks(hidden: Tensor, weight: Tensor, bias: Tensor | None, temperature: float) -> Iterator[tuple[slice, Tensor]]:
    size = max(CHUNK_LOGITS // len(weight), 1)
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        yield rows, linear(hidden[rows], weight, bias).float().div_(temperature).log_softmax(-1)


class _ChunkedLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        log_probs = hidden.new_empty(len(hidden), dtype=torch.float32)
        entropy = torch.empty_like(log_probs)
        for rows, all_log_probs in _chunks(hidden, weight, bias, temperature):
            log_probs[rows] = all_log_probs.gather(1, targets[rows, None])[:, 0]
            entropy[rows] = -all_log_probs.exp().mul_(all_log_probs).sum(-1)
        ctx.save_for_backward(hidden, weight, bias, targets, entropy)
        ctx.temperature = temperature
        ctx.set_materialize_grads(False)
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, by_log_prob: Tensor | None, by_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy = ctx.saved_tensors
        if by_log_prob is None:
            by_log_prob = torch.zeros_like(entropy)
        by_hidden = torch.empty_like(hidden)
        by_weight = torch.zeros_like(weight, dtype=torch.float32)
        by_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        for rows, all_log_probs in _chunks(hidden, weight, bias, ctx.temperature):
            # By a logit, log p(target) changes as [is target] - p, and the entropy H as -p (log p + H).
            factor = by_log_prob[rows, None]
            if by_entropy is not None:
                factor = factor + by_entropy[rows, None] * (all_log_probs + entropy[rows, None])
            by_logits = all_log_probs.exp_().mul_(-factor)
            by_logits.scatter_add_(1, targets[rows, None], by_log_prob[rows, None]).div_(ctx.temperature)
            if by_bias is not None:
                by_bias += by_logits.sum(0)
            by_logits = by_logits.to(weight.dtype)
            by_hidden[rows] = by_logits @ weight
            by_weight += by_logits.T @ hidden[rows]
        return (
            by_hidden,
            by_weight.to(weight.dtype),
            None if by_bias is None else by_bias.to(bias.dtype),
            None,
            None,
        )
