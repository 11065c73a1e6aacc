"""Prefill and decoding for the torch sampler, over a KV cache whose batch changes as responses start and finish."""

import functools
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from hardware import Platform
from hardware.attention import can_see, soft_cap_
from hardware.platform import AttentionOptions
from trainer.backends.hf.causal_lm import PackedRow, hidden_states, logit_soft_cap
from trainer.backends.hf.delta_net import DeltaNetInputs, pack_delta_nets
from trainer.backends.hf.vision import RowInputs, row_inputs
from trainer.backends.native.delta_net_states import DeltaNetStates
from trainer.backends.native.onednn import Prepacking
from trainer.backends.native.rows import Row, append_samples

GROWTH_TOKENS = 128
"""The spare tokens that each row gets when the cache is reallocated, so that the cache need not grow at every step."""
ANY_SHAPE_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""The attention kernels for decoding. cuDNN's is left out, because it is rebuilt for each new sequence length."""


class Decoder:
    """Generates tokens for a batch of responses.

    Slot i of the KV cache belongs to `rows[i]`, and holds all of that row's tokens except the newest.
    """

    def __init__(self, lm: Any, platform: Platform, device: torch.device) -> None:
        self.rows: list[Row] = []
        self._lm, self._platform, self._device = lm, platform, device
        self._cache: dict[Hashable, Tensor] = {}
        """For each layer, the keys and values as [2, rows, KV heads, tokens, head size]."""
        self._delta_nets = DeltaNetStates()
        self._soft_cap = logit_soft_cap(lm)
        pack_delta_nets(lm)
        self._prepacking = Prepacking(lm)
        """A copy of the weights in oneDNN's layout.

        It is dropped whenever the batch is empty, since a weight update may then make it stale.
        """

    @torch.inference_mode()
    def admit(self, rows: Sequence[Row]) -> None:
        """Adds rows to the batch, and samples the first token of each.

        Equal prompts are prefilled once. If a running row has the same prompt as a new row, the prompt's keys and
        values are copied from the running row.
        """
        first = len(self.rows)
        # With delta nets nothing is copied: a running row's recurrent state has advanced past its prompt, and can't be
        # rewound.
        sources = () if self._delta_nets else self.rows
        cached_slots = {row.request.key: slot for slot, row in enumerate(sources)}
        self.rows += rows
        slots: dict[bytes, list[int]] = {}
        for slot, row in enumerate(rows, first):
            if (prompt := row.request.key) in cached_slots:
                self._copy_prefill(cached_slots[prompt], slot)
            else:
                slots.setdefault(prompt, []).append(slot)
        if slots:
            self._prefill(list(slots.values()))
        self._sample_next(rows, torch.stack([cast(Tensor, row.prefill_state) for row in rows]))

    def _copy_prefill(self, source: int, slot: int) -> None:
        length = self.rows[slot].length
        self.rows[slot].prefill_state = self.rows[source].prefill_state
        self.rows[slot].position_shift = self.rows[source].position_shift
        for layer, old in list(self._cache.items()):
            cache = self._reserve(layer, old[0, :, :, 0], length)
            cache[:, slot, :, :length] = cache[:, source, :, :length]

    def _prefill(self, groups: Sequence[list[int]]) -> None:
        """Prefills one prompt for each group, in one packed row. A group lists the slots that have that prompt."""
        prompts = [self.rows[slots[0]].request.token_ids for slots in groups]
        lengths = [len(prompt) for prompt in prompts]
        packed = PackedRow(lengths, self._platform, self._device)

        def attend(layer: Hashable, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            cache = self._reserve(layer, value, max(lengths))
            for slots, part in zip(groups, torch.stack([key, value]).split(lengths, 1), strict=True):
                cache[:, slots, :, : part.shape[1]] = part.transpose(1, 2)[:, None].to(cache.dtype)
            return packed.attend(layer, query, key, value, options)

        def recur(layer: Hashable, inputs: DeltaNetInputs) -> Tensor:
            output, states = packed.delta_net(inputs, keep_states=True)
            self._delta_nets.store(layer, groups, inputs, lengths, cast(Tensor, states))
            return output

        inputs = row_inputs(
            self._lm, prompts, [self.rows[slots[0]].request.images for slots in groups], packed.positions
        )
        hidden, lasts = hidden_states(self._lm, inputs, attend, recur), [end - 1 for end in accumulate(lengths)]
        # A prompt ends with text, whose position is the same on all three axes of multimodal RoPE. So the first axis is
        # enough to compute `Row.position_shift`.
        shifts = (inputs.positions[lasts].reshape(len(lasts), -1)[:, 0] - packed.positions[lasts]).tolist()
        for slots, state, shift in zip(groups, hidden[lasts], shifts, strict=True):
            for slot in slots:
                self.rows[slot].prefill_state, self.rows[slot].position_shift = state, shift

    @torch.inference_mode()
    def advance(self) -> None:
        """Runs one decoding step, which gives every row one more token."""
        count, longest = len(self.rows), max(row.length for row in self.rows)
        slots = torch.arange(count, device=self._device)
        positions = torch.tensor([row.length - 1 for row in self.rows], device=self._device)
        shortest = min(row.length for row in self.rows)

        @functools.cache
        def visible(window: int | None) -> tuple[int, Tensor]:
            """Returns the index of the earliest token that any row attends to, and the attention mask.

            The mask is [rows, 1, 1, tokens], and covers the tokens from that index on.
            """
            first = 0 if window is None else max(0, shortest - window)
            distances = positions[:, None] - torch.arange(first, longest, device=self._device)
            return first, can_see(distances, window)[:, None, None]

        def attend(layer: Hashable, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            # The keys and the values are each [rows, KV heads, longest, head size].
            keys, values = self._reserve(layer, value, longest)[:, :count, :, :longest]
            keys[slots, :, positions], values[slots, :, positions] = key.to(keys.dtype), value
            # `grouped` is [rows, KV heads, query heads per KV head, head size]. Attention treats the query heads of
            # one KV head as if they were tokens, so the cache need not be repeated for each query head.
            grouped = query.reshape(count, key.shape[1], -1, query.shape[2]).to(keys.dtype)
            first, mask = visible(options.window)
            return _decode_attention(grouped, keys[:, :, first:], values[:, :, first:], mask, options).flatten(1, 2)

        token_ids = torch.tensor([row.token_ids[-1] for row in self.rows], device=self._device)
        inputs = RowInputs(token_ids, positions + positions.new_tensor([row.position_shift for row in self.rows]))
        with sdpa_kernel(ANY_SHAPE_KERNELS), self._prepacking.applied():
            self._sample_next(self.rows, hidden_states(self._lm, inputs, attend, self._delta_nets.advance))

    @torch.inference_mode()
    def remove(self, row: Row) -> None:
        """Removes a row from the batch. The last row moves into its slot, so the used slots stay contiguous."""
        slot, last = self.rows.index(row), self.rows.pop()
        if last is not row:
            self.rows[slot] = last
            for cache in self._cache.values():
                cache[:, slot, :, : last.length] = cache[:, len(self.rows), :, : last.length]
            self._delta_nets.move(len(self.rows), slot)
        if not self.rows:
            self.clear()

    def clear(self) -> None:
        self.rows.clear()
        self._cache.clear()
        self._delta_nets.clear()
        self._prepacking.clear()

    def _reserve(self, layer: Hashable, like: Tensor, tokens: int) -> Tensor:
        """Returns the layer's cache, after enlarging it if it can't hold `tokens` tokens for every row.

        `like` is [any, KV heads, head size], and gives the sizes, dtype and device of a new cache.
        """
        old = self._cache.get(layer)
        if old is not None and old.shape[1] >= len(self.rows) and old.shape[3] >= tokens:
            return old
        longest = max(row.length for row in self.rows)
        new = like.new_zeros(2, len(self.rows), like.shape[1], longest + GROWTH_TOKENS, like.shape[2])
        if old is not None:
            kept = old[:, : len(self.rows), :, :longest]
            new[:, : kept.shape[1], :, : kept.shape[3]] = kept
        self._cache[layer] = new
        return new

    def _sample_next(self, rows: Sequence[Row], hidden: Tensor) -> None:
        """Samples one token for each row from `hidden` [rows, hidden size], and appends it to the row."""
        head = self._lm.get_output_embeddings()
        append_samples(rows, soft_cap_(head(hidden.to(head.weight.dtype)), self._soft_cap))


def _decode_attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    """Computes attention for one token of each row.

    The query and the result are [rows, KV heads, query heads per KV head, head size].
    """
    if options.sinks is None and not options.soft_cap:
        return scaled_dot_product_attention(query, keys, values, mask, scale=options.scale)
    scores = soft_cap_(query.float() @ keys.float().mT * options.scale, options.soft_cap).masked_fill_(
        ~mask, -torch.inf
    )
    weights = scores.softmax(-1)
    if options.sinks is not None:
        # An attention sink is one more logit in the softmax. This factor is the probability that is left for the
        # tokens.
        weights *= torch.sigmoid(scores.logsumexp(-1) - options.sinks.view(query.shape[1:3]))[..., None]
    return weights.to(values.dtype) @ values
