"""Runs the model on a packed row, either on one rank or split over several (Ulysses sequence parallelism).

With Ulysses over n ranks, each rank holds one contiguous shard of the row's T tokens. Only attention needs all the
tokens. So an all-to-all before attention gives each rank all the tokens, but only 1 / n of the heads. A second
all-to-all after attention reverses that:

    [T / n, heads, head size] -> all-to-all -> [T, heads / n, head size] -> attention -> all-to-all -> [T / n, ...]

A gated delta net (linear attention) also computes each head independently, so it uses the same two all-to-alls.

Each rank then runs the output head on its shard, and an all-gather gives every rank the outputs of the whole row.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from hardware import Platform
from trainer.backends.fsdp.routing import Routers
from trainer.backends.fsdp.shared_prefix import SharedPrefixes
from trainer.backends.hf.causal_lm import PackedRow, hidden_states
from trainer.backends.hf.row_layout import RowLayout, WholeRow
from trainer.backends.hf.vision import row_inputs
from trainer.image_refs import Images
from trainer.learner.packing import MIN_SHARED_PREFIX_SAVING
from trainer.types import Ints

TokenHead = Callable[..., Sequence[Tensor]]
"""An output head. It takes hidden states [tokens, hidden size] and per-token inputs. Each result is [tokens, ...]."""


class SequenceParallel(Protocol):
    """How the tokens of a packed row are divided among ranks."""

    def run(
        self,
        lm: Any,
        sequences: Sequence[Ints],
        images: Sequence[Images],
        output_indices: Ints,
        head: TokenHead,
        *inputs: Tensor,
        routers: Routers | None = None,
    ) -> tuple[Tensor, ...]:
        """Packs the sequences into one row, runs the model, and returns the head's outputs at `output_indices`.

        `images` has each sequence's images, or is empty. `output_indices` are positions in the whole row, in increasing
        order. `inputs` are passed on to the head. Each input and each result is [len(output_indices), ...]. If
        `routers` is given, the results of `routers.end` follow the head's results.
        """

    def local_tokens(self, total: int) -> int:
        """Returns how many of a row's `total` tokens are in this rank's shard, not counting padding."""


@dataclass(frozen=True)
class NoSequenceParallel:
    """Runs the whole row on this rank, and computes shared prompts once if that saves enough tokens."""

    platform: Platform
    device: torch.device

    def run(
        self,
        lm: Any,
        sequences: Sequence[Ints],
        images: Sequence[Images],
        output_indices: Ints,
        head: TokenHead,
        *inputs: Tensor,
        routers: Routers | None = None,
    ) -> tuple[Tensor, ...]:
        row = PackedRow([len(sequence) for sequence in sequences], self.platform, self.device)
        tokens = row_inputs(lm, sequences, images, row.positions)
        shared = SharedPrefixes(sequences, output_indices, images, routers.keys if routers else ())
        layout: RowLayout = WholeRow()
        if shared.saved_share >= MIN_SHARED_PREFIX_SAVING:
            layout, output_indices = shared, shared.output_indices
        if routers:
            routers.begin(layout.from_row)
        hidden = hidden_states(lm, tokens.select(layout.from_row), row.attend, row.recur, layout)
        indices = as_indices(output_indices, self.device)
        return *head(hidden[indices], *inputs), *(routers.end(indices) if routers else ())

    def local_tokens(self, total: int) -> int:
        return total


@dataclass(frozen=True)
class Ulysses:
    """Splits the row evenly over the ranks of `group`.

    All ranks of the group get the same row, and must compute the same loss from its outputs. Each rank backpropagates
    only through its own shard, so the ranks' gradients add up to the gradient of the row.
    """

    platform: Platform
    device: torch.device
    group: dist.ProcessGroup

    def run(
        self,
        lm: Any,
        sequences: Sequence[Ints],
        images: Sequence[Images],
        output_indices: Ints,
        head: TokenHead,
        *inputs: Tensor,
        routers: Routers | None = None,
    ) -> tuple[Tensor, ...]:
        size, rank = self.group.size(), self.group.rank()
        if padding := -sum(map(len, sequences)) % size:
            sequences, images = [*sequences, np.zeros(padding, np.int32)], [*images, ()]
        row = PackedRow([len(sequence) for sequence in sequences], self.platform, self.device)

        def select(tensor: Tensor) -> Tensor:
            return tensor.chunk(size)[rank]

        if routers:
            routers.begin(select, padding)
        shard = row_inputs(lm, sequences, images, row.positions).select(select)
        hidden = hidden_states(lm, shard, row.attend, row.recur, _HeadsForTokens(self.group))
        # The outputs of rank r are output_indices[bounds[r] : bounds[r + 1]].
        bounds = np.searchsorted(output_indices, len(hidden) * np.arange(size + 1))
        local = slice(bounds[rank], bounds[rank + 1])
        # A rank with no outputs must still run the head. Otherwise it would have no backward pass through the layers,
        # and would miss their collectives.
        local_indices = as_indices(output_indices[local] - rank * len(hidden), self.device)
        outputs = head(hidden[local_indices], *(tensor[local] for tensor in inputs))
        outputs = (*outputs, *(routers.end(local_indices) if routers else ()))
        return tuple(_AllGather.apply(output, np.diff(bounds).tolist(), self.group) for output in outputs)

    def local_tokens(self, total: int) -> int:
        shard_tokens = math.ceil(total / self.group.size())
        return max(0, min(shard_tokens, total - self.group.rank() * shard_tokens))


class _HeadsForTokens:
    """The `RowLayout` of Ulysses: in attention, a rank has all T tokens, but only its share of the heads."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group

    def to_row(self, tensor: Tensor) -> Tensor:
        # [T / n, heads, ...] -> [n, T / n, heads / n, ...] -> [T, heads / n, ...]
        received: Tensor = _AllToAll.apply(self._by_rank(tensor, 1).transpose(0, 1), self._group)
        return received.flatten(0, 1)

    def from_row(self, tensor: Tensor) -> Tensor:
        # [T, heads / n, ...] -> [n, T / n, heads / n, ...] -> [T / n, heads, ...]
        received: Tensor = _AllToAll.apply(tensor.unflatten(0, (self._group.size(), -1)), self._group)
        return received.transpose(0, 1).flatten(1, 2)

    def local_heads(self, weight: Tensor) -> Tensor:
        return self._by_rank(weight, 0)[self._group.rank()]

    def _by_rank(self, tensor: Tensor, dim: int) -> Tensor:
        """Splits the dimension of the heads into [n, heads / n]."""
        size = self._group.size()
        # Shared heads, such as the KV heads of grouped-query attention, are repeated until their number is a multiple
        # of the number of ranks.
        if (repeats := size // math.gcd(size, tensor.shape[dim])) > 1:
            tensor = tensor.repeat_interleave(repeats, dim)
        by_rank: Tensor = tensor.unflatten(dim, (size, -1))
        return by_rank


def as_indices(values: Ints, device: torch.device) -> Tensor:
    return torch.from_numpy(values.astype(np.int64)).to(device)


class _AllToAll(torch.autograd.Function):
    """Sends `parts[i]` to rank i, and replaces it with what rank i sends. The backward pass is the same exchange."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        received = parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


class _AllGather(torch.autograd.Function):
    """Concatenates the ranks' tensors, whose lengths may differ. The backward pass keeps only this rank's slice."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, lengths: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.lengths, ctx.rank = lengths, group.rank()
        ctx.set_materialize_grads(False)
        padded = local.new_zeros(max(lengths), *local.shape[1:])
        padded[: len(local)] = local
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded, group=group)
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        return None if gradient is None else gradient.split(ctx.lengths)[ctx.rank], None, None
