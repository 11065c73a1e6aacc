"""Attention on packed rows in plain PyTorch, for the options that a device's own kernel lacks.

The query and the result are [tokens, heads, head size]. The key and value are [tokens, KV heads, head size].
"""

import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hardware.platform import AttentionOptions, Segments

BLOCK_SCORES = 2**26
"""The maximum number of attention scores that `BlockwiseKernel` holds in one tensor."""
BLOCK_QUERIES = 512


class Kernel(Protocol):
    """The forward and backward passes of attention without sinks, with FlashAttention's inputs and outputs."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output, and the log-sum-exp (LSE) of each query's scores as [heads, tokens] in fp32."""

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        """Returns the gradients of the query, key and value.

        The attention weights are recomputed from the given `lse`, as exp(score - lse).
        """


def attend_with(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
    """Runs a kernel under autograd, and applies the attention sinks [heads] to its output if there are any."""
    output: Tensor = _KernelWithSinks.apply(query, key, value, sinks, kernel)
    return output


def attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """Computes attention with any options on any device, in memory that is linear in the number of tokens."""
    return attend_with(BlockwiseKernel(segments, options), query, key, value, options.sinks)


def attend_without_gqa(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float) -> Tensor:
    """Computes plain causal attention in a way that lets PyTorch use its memory-efficient kernel.

    That kernel takes head sizes that FlashAttention doesn't, but has no grouped-query attention (GQA). So the KV heads
    become the batch dimension, and each KV head is broadcast to its query heads.
    """
    grouped = query.unflatten(1, (key.shape[1], -1))
    broadcast = (tensor[:, :, None].expand(-1, -1, grouped.shape[2], -1) for tensor in (key, value))
    parts = (tensor.permute(1, 2, 0, 3).split(segments.lengths, 2) for tensor in (grouped, *broadcast))
    outputs = [
        scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale) for q, k, v in zip(*parts, strict=True)
    ]
    return torch.cat([output.permute(2, 0, 1, 3) for output in outputs]).flatten(1, 2)


@functools.cache
def warn_of_slow_path(what: str, reason: str) -> None:
    """Warns, once per process, that an accelerator computes `what` without a fused kernel."""
    warnings.warn(f"{what} runs in plain PyTorch, which is slower: {reason}.", stacklevel=1)


class _KernelWithSinks(torch.autograd.Function):
    """Adds attention sinks to a kernel that doesn't support them.

    A sink is an extra score in each softmax, with a value vector of zeros. It raises the LSE, and so shrinks the
    output. Autograd can't differentiate this correction, because fused kernels drop the gradient of their LSE. But the
    kernel's own backward pass is exact if it is given the corrected output and LSE.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, kernel: Kernel) -> Tensor:
        output, lse = kernel.forward(query, key, value)
        if sinks is not None:
            output.mul_(torch.sigmoid(lse - sinks[:, None]).T[..., None])
            lse = torch.logaddexp(lse, sinks[:, None].float())
        ctx.save_for_backward(query, key, value, output, lse, sinks)
        ctx.kernel = kernel
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse, sinks = ctx.saved_tensors
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            sink_weights = (sinks[:, None] - lse).exp()
            grad_sinks = -(sink_weights * (output.float() * grad).sum(-1).T).sum(1).to(sinks.dtype)
        return *ctx.kernel.backward(grad.contiguous(), query, key, value, output, lse), grad_sinks, None


@dataclass(frozen=True)
class BlockwiseKernel:
    """A `Kernel` that handles one block of queries at a time, in fp32.

    Each block reads only the keys that its queries can see.

    The einsum indices are q (query token), k (key token), h (KV head), g (query head in the KV head's group) and d
    (channel).
    """

    segments: Segments
    options: AttentionOptions

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        query = query.unflatten(1, (key.shape[1], -1))
        output = value.new_empty(*query.shape[:3], value.shape[2])
        lse = query.new_empty(*query.shape[1:3], len(query), dtype=torch.float32)
        for queries, keys in self._blocks(query.shape[1] * query.shape[2]):
            scores = self._masked(self._scores(query[queries], key[keys]), queries, keys)
            lse[..., queries] = scores.logsumexp(-1)
            output[queries] = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), value[keys].float())
        return output.flatten(1, 2), lse.flatten(0, 1)

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        grad, query, output = (tensor.unflatten(1, (key.shape[1], -1)) for tensor in (grad, query, output))
        lse, grad_query = lse.unflatten(0, (key.shape[1], -1)), torch.empty_like(query)
        grad_key, grad_value = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (key, value))
        for queries, keys in self._blocks(query.shape[1] * query.shape[2]):
            scores, block_grad = self._scores(query[queries], key[keys]), grad[queries].float()
            weights = self._masked(scores - lse[..., queries, None], queries, keys).exp_()
            grad_value[keys] += torch.einsum("hgqk,qhgd->khd", weights, block_grad)
            grad_weights = torch.einsum("qhgd,khd->hgqk", block_grad, value[keys].float())
            mean_grad = (block_grad * output[queries]).sum(-1).permute(1, 2, 0)
            grad_scores = grad_weights.sub_(mean_grad[..., None]).mul_(weights).mul_(self.options.scale)
            if cap := self.options.soft_cap:
                grad_scores *= 1 - (scores / cap).square()
            grad_query[queries] = torch.einsum("hgqk,khd->qhgd", grad_scores, key[keys].float())
            grad_key[keys] += torch.einsum("hgqk,qhgd->khd", grad_scores, query[queries].float())
        return grad_query.flatten(1, 2), grad_key.to(key.dtype), grad_value.to(value.dtype)

    def _blocks(self, heads: int) -> Iterator[tuple[slice, slice]]:
        """Yields two slices of the packed row for each block: its queries, and the keys that those queries can see."""
        start = 0
        for length in self.segments.lengths:
            window = min(self.options.window or length, length)
            size = max(1, min(BLOCK_QUERIES, BLOCK_SCORES // (heads * (window + BLOCK_QUERIES))))
            for first in range(start, start + length, size):
                end = min(first + size, start + length)
                yield slice(first, end), slice(max(start, first - window + 1), end)
            start += length

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        scores = torch.einsum("qhgd,khd->hgqk", query.float(), key.float()).mul_(self.options.scale)
        return soft_cap_(scores, self.options.soft_cap)

    def _masked(self, scores: Tensor, queries: slice, keys: slice) -> Tensor:
        rows, columns = (torch.arange(part.start, part.stop, device=scores.device) for part in (queries, keys))
        return scores.masked_fill_(~can_see(rows[:, None] - columns, self.options.window), -torch.inf)


def can_see(distances: Tensor, window: int | None) -> Tensor:
    """Returns whether a query attends to a key, given the query's position minus the key's."""
    return distances >= 0 if window is None else (distances >= 0) & (distances < window)


def soft_cap_(values: Tensor, cap: float | None) -> Tensor:
    """Replaces the values with cap * tanh(values / cap) in place, if there is a cap."""
    return values.div_(cap).tanh_().mul_(cap) if cap else values
