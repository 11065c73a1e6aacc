"""Chooses and calls the fused kernels for attention and for the gated delta rule on NVIDIA GPUs."""

import functools
import importlib.metadata
import importlib.util
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from hardware.attention import attend_in_blocks, attend_with, attend_without_gqa, warn_of_slow_path
from hardware.platform import AttentionOptions, DeltaRuleInputs, Segments

MAX_FLASH_HEAD_SIZE = 256
NEWER_FLASH_ATTENTION = (("FA3", "flash-attn-3", (9,)), ("FA4", "flash-attn-4", (9, 10)))
"""The newer versions of FlashAttention, in order of preference.

Each entry holds the version's name in PyTorch, its package, and the major compute capabilities that it supports.
"""


def attend(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    """Runs the fastest kernel that supports the options and the head size."""
    query, key, options = query.to(value.dtype), key.to(value.dtype), options.within(segments)
    fits_flash = query.shape[2] == value.shape[2] <= MAX_FLASH_HEAD_SIZE
    prefers_torch = activate_newest_flash_attention() and not options.soft_cap
    if fits_flash and options.sinks is None and _has_flash_attn() and not prefers_torch:
        return _flash_attn(query, key, value, segments, options)
    if fits_flash and not options.soft_cap:
        if options.sinks is None:
            return _varlen_attn(query, key, value, segments, options)
        return attend_with(FlashKernel(segments, options), query, key, value, options.sinks)
    if options.is_plain:
        return attend_without_gqa(query, key, value, segments, options.scale)
    reason = "only flash-attn supports a soft cap" if fits_flash else "FlashAttention doesn't support this head size"
    warn_of_slow_path("Attention", reason)
    return attend_in_blocks(query, key, value, segments, options)


@functools.cache
def activate_newest_flash_attention() -> str | None:
    """Switches PyTorch's attention to FlashAttention 3 or 4, and returns that version's name.

    Returns None if no installed version supports this GPU.
    """
    installed = {(package.name or "").lower().replace("_", "-") for package in importlib.metadata.distributions()}
    known = torch.nn.attention.list_flash_attention_impls()
    for name, package, generations in NEWER_FLASH_ATTENTION:
        if package in installed and name in known and torch.cuda.get_device_capability()[0] in generations:
            torch.nn.attention.activate_flash_attention_impl(name)
            return name
    return None


@functools.cache
def _has_flash_attn() -> bool:
    # Look for the compiled extension, since other packages install a `flash_attn` module without its functions.
    return importlib.util.find_spec("flash_attn_2_cuda") is not None


def _boundaries(segments: Segments) -> tuple[Tensor, Tensor, int, int]:
    """Returns FlashAttention's arguments `cu_seqlens_q`, `cu_seqlens_k`, `max_seqlen_q` and `max_seqlen_k`."""
    longest = max(segments.lengths)
    return segments.cu_seqlens, segments.cu_seqlens, longest, longest


def _window_size(options: AttentionOptions) -> tuple[int, int]:
    """Returns how many earlier and later tokens a query sees, where -1 means all."""
    return -1 if options.window is None else options.window - 1, 0


def _flash_attn(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    settings = {"softmax_scale": options.scale, "causal": True, "window_size": _window_size(options)}
    if options.soft_cap:
        settings["softcap"] = options.soft_cap
    output: Tensor = flash_attn_varlen_func(query, key, value, *_boundaries(segments), **settings)
    return output


def _varlen_attn(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    settings = {"scale": options.scale, "window_size": _window_size(options)}
    output: Tensor = _varlen_attn_with_gqa()(query, key, value, *_boundaries(segments), **settings)
    return output


@functools.cache
def _varlen_attn_with_gqa() -> Any:
    from torch.nn.attention.varlen import varlen_attn

    # Versions of torch without this argument accept grouped-query attention by default.
    has_argument = "enable_gqa" in inspect.signature(varlen_attn).parameters
    return functools.partial(varlen_attn, enable_gqa=True) if has_argument else varlen_attn


@dataclass(frozen=True)
class FlashKernel:
    """A `Kernel` that runs PyTorch's FlashAttention, through the same two operators that `varlen_attn` calls."""

    segments: Segments
    options: AttentionOptions

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, lse, *_ = torch.ops.aten._flash_attention_forward(
            query, key, value, *_boundaries(self.segments), return_debug_mask=False, **self._settings()
        )
        return output, lse

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor
    ) -> tuple[Tensor, ...]:
        # The operator requires a random generator's state, but reads it only for dropout, so placeholders are enough.
        no_dropout = {"rng_state": query.new_zeros(2, dtype=torch.uint64), "unused": lse.new_empty(0)}
        gradients: tuple[Tensor, ...] = torch.ops.aten._flash_attention_backward(
            grad, query, key, value, output, lse, *_boundaries(self.segments), **no_dropout, **self._settings()
        )
        return gradients

    def _settings(self) -> dict[str, Any]:
        left, right = _window_size(self.options)
        window = {"is_causal": left == -1, "window_size_left": left, "window_size_right": right}
        return {"dropout_p": 0.0, "scale": self.options.scale, **window}


def delta_rule(inputs: DeltaRuleInputs, segments: Segments, keep_states: bool) -> tuple[Tensor, Tensor | None]:
    """Runs flash-linear-attention's kernel if it can, and plain PyTorch otherwise."""
    if reason := _why_no_fla():
        from hardware.delta_rule import plain_delta_rule

        warn_of_slow_path("The gated delta rule", reason)
        return plain_delta_rule(inputs, segments, keep_states)
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    output, states = chunk_gated_delta_rule(
        *(tensor[None] for tensor in inputs),
        output_final_state=keep_states,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=segments.cu_seqlens.long(),
    )
    return output[0], states


@functools.cache
def _why_no_fla() -> str | None:
    if not importlib.util.find_spec("fla"):
        return "fla-core is not installed"
    # Triton 3.4 to 3.7.0 miscompiles the backward pass on Hopper, so fla-core refuses to run it there.
    is_affected = Version("3.4") <= Version(importlib.metadata.version("triton")) < Version("3.7.1")
    if is_affected and torch.cuda.get_device_capability()[0] == 9 and not importlib.util.find_spec("tilelang"):
        return "on this GPU, fla-core needs tilelang, or Triton 3.7.1 or later"
    return None
