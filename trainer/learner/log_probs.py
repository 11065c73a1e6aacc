"""Computes log-probs and entropy from hidden states in chunks, without holding all [tokens, vocab] logits at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from hardware.attention import soft_cap_
from trainer.models.learner_memory import CHUNK_LOGITS


def _softmax_stats(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the maximum logit, log(sum(exp((logit - maximum) / temperature))), and the entropy of each row.

    `logits` is [rows, vocab]. The results are [rows], in fp32.
    """
    top = logits.amax(-1).float()
    shifted = torch.add(-top[:, None] / temperature, logits, alpha=1 / temperature)
    weights = shifted.exp()
    total = weights.sum(-1)
    return top, total.log(), total.log() - weights.mul_(shifted).sum(-1) / total


def _softmax_grad(
    logits: Tensor, temperature: float, normalizer: Tensor, offset: Tensor, slope: Tensor | None
) -> Tensor:
    """Returns p * (offset + slope * log(p)), which is the gradient of every logit except the targets' logits.

    Here log(p) = logits / temperature - normalizer. The result has the shape and dtype of `logits`, [rows, vocab]. The
    other tensors are [rows].
    """
    log_probs = torch.add(-normalizer[:, None], logits, alpha=1 / temperature)
    factor = offset[:, None] if slope is None else torch.addcmul(offset[:, None], slope[:, None], log_probs)
    return log_probs.exp_().mul_(factor).to(logits.dtype)


@dataclass(frozen=True)
class ChunkedLmHead:
    """A language model's output projection, fused with the log-softmax and the entropy.

    All the elementwise work on a chunk of logits happens in `softmax_stats` and `softmax_grad`. These two functions are
    fields, so that the caller can replace them by versions that `torch.compile` has fused.
    """

    softmax_stats: Callable[..., tuple[Tensor, Tensor, Tensor]] = _softmax_stats
    softmax_grad: Callable[..., Tensor] = _softmax_grad
    chunk_logits: int = CHUNK_LOGITS
    """The number of logits (rows times vocabulary) in one chunk."""
    soft_cap: float | None = None
    """Each logit becomes soft_cap * tanh(logit / soft_cap), before the temperature divides it."""

    def __call__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Returns the log-prob of each target and the entropy at each position, in fp32.

        `hidden` is [tokens, width] and `weight` is [vocab, width]. `targets` is [tokens] or [tokens, k], and the
        log-probs have the same shape. The entropy is [tokens]. The backward pass recomputes the logits of each chunk.
        """
        columns = targets if targets.ndim == 2 else targets[:, None]
        log_probs, entropy = _ChunkedLogProbs.apply(hidden, weight, bias, columns, temperature, self)
        # The result is cloned because FSDP does not support views among a module's outputs.
        return log_probs.view_as(targets).clone(), entropy

    def topk_log_probs(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, temperature: float, count: int, vocabulary: int
    ) -> tuple[Tensor, Tensor]:
        """Returns the ids and log-probs of the top `count` tokens at each position, both as [tokens, count].

        Only ids below `vocabulary` are candidates, but the softmax covers all the logits.
        """
        ids, log_probs = (hidden.new_empty(len(hidden), count, dtype=dtype) for dtype in (torch.int32, torch.float32))
        for rows, logits in self.chunks(hidden, weight, bias):
            top, log_total, _ = self.softmax_stats(logits, temperature)
            top_logits, ids[rows] = logits[:, :vocabulary].topk(count)
            log_probs[rows] = (top_logits - top[:, None]) / temperature - log_total[:, None]
        return ids, log_probs

    def chunks(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        """Yields each slice of rows with its logits, which are [rows, vocab]."""
        size = max(self.chunk_logits // len(weight), 1)
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            yield rows, soft_cap_(linear(hidden[rows], weight, bias), self.soft_cap)


def _summed_by_target(values: Tensor, targets: Tensor) -> Tensor:
    """Within each row, sums the values that belong to the same target id, and gives that sum to each occurrence.

    `values`, `targets` and the result are all [tokens, k].
    """
    first = torch.searchsorted(targets.sort(1).values, targets)
    return torch.zeros_like(values).scatter_add_(1, first, values).gather(1, first)


class _ChunkedLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        head: ChunkedLmHead,
    ) -> tuple[Tensor, Tensor]:
        top, log_total, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3))
        target_logits = torch.empty_like(targets, dtype=torch.float32)
        for rows, logits in head.chunks(hidden, weight, bias):
            target_logits[rows] = logits.gather(1, targets[rows])
            top[rows], log_total[rows], entropy[rows] = head.softmax_stats(logits, temperature)
        log_probs = (target_logits - top[:, None]) / temperature - log_total[:, None]
        ctx.save_for_backward(hidden, weight, bias, targets, log_probs, entropy, top / temperature + log_total)
        ctx.temperature, ctx.head = temperature, head
        ctx.set_materialize_grads(False)
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, grad_log_probs: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, log_probs, entropy, normalizer = ctx.saved_tensors
        # For the logit z of a token with probability p, at temperature T and with entropy H:
        #     d log p(target) / dz = (1[the token is the target] - p) / T
        #     d H / dz             = -p * (log p + H) / T
        # Except at the targets, the whole gradient therefore has the form p * (offset + slope * log p).
        scaled_grad = torch.zeros_like(log_probs) if grad_log_probs is None else grad_log_probs / ctx.temperature
        slope = None if grad_entropy is None else -grad_entropy / ctx.temperature
        total = scaled_grad.sum(1)
        offset = -total if slope is None else slope * entropy - total
        # A target's gradient has the factor 1 - p, which loses its precision in bf16 if p is near 1. So the targets'
        # gradient is computed separately in fp32, and only then rounded to the dtype of the logits.
        target_grad = _summed_by_target(scaled_grad, targets)
        grad_at_target = -target_grad * log_probs.expm1() - (total[:, None] - target_grad) * log_probs.exp()
        if slope is not None:
            grad_at_target += slope[:, None] * log_probs.exp() * (log_probs + entropy[:, None])
        grad_at_target = grad_at_target.to(hidden.dtype)
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        for rows, logits in ctx.head.chunks(hidden, weight, bias):
            chunk_slope = None if slope is None else slope[rows]
            grad_logits = ctx.head.softmax_grad(logits, ctx.temperature, normalizer[rows], offset[rows], chunk_slope)
            grad_logits.scatter_(1, targets[rows], grad_at_target[rows])
            if cap := ctx.head.soft_cap:
                # The derivative of the cap is 1 - tanh², and the capped logits are cap * tanh.
                grad_logits.addcmul_(grad_logits, logits.div_(cap).square_(), value=-1)
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0, dtype=torch.float32)
            grad_hidden[rows] = grad_logits @ weight
            if grad_weight is not None and grad_weight.dtype == hidden.dtype:
                grad_weight.addmm_(grad_logits.T, hidden[rows])
            elif grad_weight is not None:
                grad_weight += grad_logits.T @ hidden[rows]
        rounded = (None if grad is None else grad.to(weight.dtype) for grad in (grad_weight, grad_bias))
        return grad_hidden, *rounded, *[None] * 3
