"""Runs the gated delta net layers of Qwen3-Next and Qwen3.5 on packed rows.

Such a layer mixes tokens twice: in a short causal convolution, and in a recurrence. transformers would carry the state
of both from one packed sequence into the next. So on a packed row, the caller supplies a function that does the mixing,
as it does for attention. The layer keeps only its own projections and its norm.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, softplus
from transformers.activations import ACT2FN

from hardware.platform import DeltaRuleInputs
from trainer.backends.hf.row_layout import RowLayout

_CLASS_NAMES = ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")


@dataclass(frozen=True)
class DeltaNetInputs:
    """The inputs of a gated delta net layer's convolution and recurrence."""

    projected: DeltaRuleInputs
    """The inputs of the recurrence. Its query, key and value have not been through the convolution yet."""
    filters: Tensor
    """[channels, 1, taps] The convolution's weights."""
    activation: Callable[[Tensor], Tensor]

    def channels(self) -> Tensor:
        """Returns the convolution's input [tokens, channels]: the query, key and value side by side."""
        return torch.cat([tensor.flatten(1) for tensor in self.projected[:3]], 1)

    @property
    def taps(self) -> int:
        """The number of tokens that the convolution reads for each output."""
        return self.filters.shape[2]

    def convolve_sequences(self, lengths: Sequence[int]) -> DeltaRuleInputs:
        """Convolves the sequences of a packed row.

        Zeros are put before each sequence, so that the convolution never reads the tokens of the previous sequence.
        """
        channels, gap = self.channels(), self.taps - 1
        zeros = channels.new_zeros(gap, channels.shape[1])
        spaced = torch.cat([piece for sequence in channels.split(list(lengths)) for piece in (zeros, sequence)])
        convolved = conv1d(spaced.T[None], self.filters, groups=len(self.filters))[0].T
        # `convolved` alternates between a sequence's outputs and `gap` outputs for the zeros, which are dropped.
        sizes = [size for length in lengths for size in (gap, length)][1:]
        return self._finish(torch.cat(convolved.split(sizes)[::2]))

    def convolve_step(self, recent: Tensor) -> DeltaRuleInputs:
        """Convolves one new token of each sequence. `recent` [sequences, taps, channels] ends with that token."""
        return self._finish((recent.float() * self.filters[:, 0].T).sum(1).to(recent.dtype))

    def _finish(self, convolved: Tensor) -> DeltaRuleInputs:
        shapes = [tensor.shape[1:] for tensor in self.projected[:3]]
        parts = self.activation(convolved).split([shape.numel() for shape in shapes], 1)
        query, key, value = (part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True))
        # Each query and key head serves several consecutive value heads.
        query, key = (tensor.repeat_interleave(value.shape[1] // key.shape[1], 1) for tensor in (query, key))
        return self.projected._replace(query=query, key=key, value=value)


Recur = Callable[[Hashable, DeltaNetInputs], Tensor]
"""A delta net's convolution and recurrence: `recur(layer_id, inputs)` returns [tokens, value heads, value size]."""


def pack_delta_nets(model: nn.Module) -> None:
    """Makes the model's delta net layers use the `Recur` that is passed to `causal_lm.hidden_states`.

    When the model is called in any other way, the layers run their own code.
    """
    for layer in model.modules():
        net: Any = getattr(layer, "linear_attn", None)
        if type(net).__name__ in _CLASS_NAMES:
            layer.forward = partial(_layer_forward, layer.forward)
            net.forward = partial(_net_forward, net, net.forward)


def _layer_forward(own_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if "baton_recur" in kwargs:
        # The `Recur` and the layout travel in `attention_mask`, because that is the only argument that every version of
        # transformers passes on to the delta net.
        kwargs["attention_mask"] = kwargs["baton_recur"], kwargs["baton_layout"]
    return own_forward(*args, **kwargs)


def _net_forward(
    net: Any, own_forward: Callable[..., Any], hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any
) -> Any:
    if not isinstance(attention_mask, tuple):
        return own_forward(hidden_states, attention_mask=attention_mask, **kwargs)
    query, key, value, gate, beta, step = (tensor[0] for tensor in _project(net, hidden_states))
    log_decay = -net.A_log.float().exp() * softplus(step.float() + net.dt_bias)
    mixed = _mix(net, *attention_mask, query, key, value, log_decay, beta.sigmoid())
    normed = net.norm(mixed.flatten(0, 1), gate.flatten(0, 1))
    return net.out_proj(normed.reshape(1, -1, net.value_dim))


def _project(net: Any, hidden: Tensor) -> Sequence[Tensor]:
    """Returns the outputs of the layer's input projections.

    The first four are the query, key, value and output gate, as [1, tokens, heads, size]. The last two are the logits
    of beta and of the decay's step size, as [1, tokens, heads].
    """
    if hasattr(net, "in_proj_qkvz"):
        # Qwen3-Next fuses the projections, and orders their outputs by key head.
        return tuple(net.fix_query_key_value_ordering(net.in_proj_qkvz(hidden), net.in_proj_ba(hidden)))
    gate = net.in_proj_z(hidden).unflatten(2, (-1, net.head_v_dim))
    return *_by_heads(net, net.in_proj_qkv(hidden), 2), gate, net.in_proj_b(hidden), net.in_proj_a(hidden)


def _by_heads(net: Any, channels: Tensor, dim: int) -> list[Tensor]:
    """Splits the channels in dimension `dim` into query, key and value. In each, `dim` becomes [heads, size]."""
    parts = channels.split([net.key_dim, net.key_dim, net.value_dim], dim)
    sizes = (net.head_k_dim, net.head_k_dim, net.head_v_dim)
    return [part.unflatten(dim, (-1, size)) for part, size in zip(parts, sizes, strict=True)]


# A graph break here keeps a compiled layer independent of the number of sequences in a row.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _mix(net: Any, recur: Recur, layout: RowLayout, *projected: Tensor) -> Tensor:
    filters = torch.cat([layout.local_heads(part).flatten(0, 1) for part in _by_heads(net, net.conv1d.weight, 0)])
    inputs = DeltaNetInputs(DeltaRuleInputs(*map(layout.to_row, projected)), filters, ACT2FN[net.activation])
    return layout.from_row(recur(id(net), inputs))
