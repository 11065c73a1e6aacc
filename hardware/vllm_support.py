"""What vLLM needs on each platform: its sleep level, default options, environment variables and workarounds."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from hardware.ascend import Ascend
from hardware.cpu import Cpu
from hardware.cuda import Cuda
from hardware.platform import EnvChanges

CPU_KV_CACHE_BYTES = 2**30
"""The size of a replica's KV cache on a CPU. Without a limit, each replica would take most of the host's memory."""
CPU_EXPERT_TILE = 32
"""On a CPU, vLLM pads an expert's intermediate size to a multiple of this."""


class VllmSupport:
    """The defaults, for a platform on which vLLM needs nothing special."""

    sleep_level = 0
    """vLLM's sleep level for a colocated replica.

    Level 1 moves the weights to the host, and level 2 discards them. At 0, the replica keeps all its memory.
    """
    options: Mapping[str, Any] = {}
    """The defaults for the engine's arguments."""
    has_lora_kernel_for_experts = True
    """Whether vLLM's LoRA kernel for MoE experts exists on this platform.

    vLLM asks for that kernel whenever LoRA is enabled, even if no expert has an adapter.
    """
    has_two_way_image_attention = False
    """Whether vLLM supports bidirectional attention within an image. If not, it silently uses a causal mask."""
    quantizations: tuple[str, ...] = ()
    """The quantizations that work on the platform's usual devices.

    `fp8 cache` quantizes the KV cache. `fp8` and `mxfp8` quantize the weights.
    """
    full_runner_env: Mapping[str, str] = {}
    full_runner_options: Mapping[str, Any] = {}
    """The engine arguments that, together with `full_runner_env`, make vLLM use its GPU model runner (the full runner).

    Speculative decoding and router replay need that runner, even on a CPU. Both attributes are empty on a platform that
    needs no switch.
    """

    def env(self, environ: Mapping[str, str]) -> EnvChanges:
        """Returns the changes to the environment that must be made before vLLM is imported."""
        return {}

    def patch(self, model_runner: Any) -> None:
        """Applies workarounds inside one of vLLM's workers, before it receives weights."""

    def loading_experts(self, layer: Any) -> AbstractContextManager[None]:
        """Returns a context manager within which new weights can be loaded into a layer of MoE experts.

        On exit, the weights are put back into the memory layout that the layer's kernels expect.
        """
        return contextlib.nullcontext()


class _OnCuda(VllmSupport):
    sleep_level = 2
    # Only the Triton backend uses the experts' weights in the layout in which they are loaded. The other backends
    # reorder the weights at start-up, and so would misread the weights of a later update.
    options = {"moe_backend": "triton"}
    has_two_way_image_attention = True
    quantizations = ("fp8 cache", "fp8", "mxfp8")

    @contextlib.contextmanager
    def loading_experts(self, layer: Any) -> Iterator[None]:
        if (kernel := layer.quant_method.unquantized_backend.name) != "TRITON":
            raise ValueError(f"vLLM chose {kernel} for the experts instead of Triton, and would misread new weights")
        yield


class _OnAscend(VllmSupport):
    # Although vllm-ascend documents sleep level 2, that level has led to fluent but wrong text. Level 1 keeps a copy of
    # the weights on the host.
    sleep_level = 1
    # vllm-ascend's CPU binding divides up all cores of the node, including those of other jobs.
    options = {"additional_config": {"enable_cpu_binding": False}}

    def env(self, environ: Mapping[str, str]) -> EnvChanges:
        # Weights in NZ, Ascend's tiled memory layout, can't be updated in place.
        return {"VLLM_ASCEND_ENABLE_NZ": "0"}

    def patch(self, model_runner: Any) -> None:
        from hardware.ascend_sampling import random_sample

        if plugin := sys.modules.get("vllm_ascend.sample.sampler"):
            vars(plugin)["random_sample"] = random_sample
        # vllm-ascend 0.23 ignores `logprobs_mode` when it builds its sampler, and so reports log-probs as if the
        # temperature were 1.
        for part in (model_runner.sampler, model_runner.sampler.topk_topp_sampler):
            part.logprobs_mode = model_runner.model_config.logprobs_mode

    @contextlib.contextmanager
    def loading_experts(self, layer: Any) -> Iterator[None]:
        """Gives the loader a transposed view of the experts' memory, since the kernels store each matrix transposed."""
        import torch

        for_kernels = {}
        for name in ("w13_weight", "w2_weight"):
            weight = getattr(layer, name).data
            # After waking up, vllm-ascend 0.23 already holds a transposed view.
            for_kernels[name] = weight if weight.is_contiguous() else weight.transpose(1, 2)
            view: Any = torch.nn.Parameter(for_kernels[name].transpose(1, 2), requires_grad=False)
            view.weight_loader = layer.weight_loader
            setattr(layer, name, view)
        yield
        for name, weight in for_kernels.items():
            getattr(layer, name).data = weight


class _OnCpu(VllmSupport):
    options = {"enforce_eager": True, "kv_cache_memory_bytes": CPU_KV_CACHE_BYTES}
    has_lora_kernel_for_experts = False
    full_runner_env = {"TRITON_INTERPRET": "1"}
    full_runner_options = {"kernel_config": {"enable_jit_warmup": False}}

    def env(self, environ: Mapping[str, str]) -> EnvChanges:
        return {
            "VLLM_TARGET_DEVICE": "cpu",
            # vLLM would pin every replica of every job to the same cores.
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            # With no cores to bind, vLLM's single worker can run in the engine's process, as on an accelerator.
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            # Even in eager mode, vLLM would spend most of a minute compiling a few small functions to C++.
            "TORCHDYNAMO_DISABLE": "1",
            # An empty string here makes vLLM assume that a GPU will be assigned later, and pick its GPU model runner.
            # On a CPU, that runner needs Triton's interpreter. So if the interpreter is off, the variable is removed.
            "CUDA_VISIBLE_DEVICES": "" if environ.get("TRITON_INTERPRET") == "1" else None,
        }

    @contextlib.contextmanager
    def loading_experts(self, layer: Any) -> Iterator[None]:
        """Repacks the experts in place after loading. vLLM packs them into tiles only when the engine starts."""
        if (width := layer.moe_config.intermediate_size_per_partition) % CPU_EXPERT_TILE:
            raise ValueError(f"on a CPU, vLLM pads experts of intermediate size {width}; set rollout.engine=torch")
        yield
        kernel = layer.quant_method.moe_kernel.fused_experts
        kernel.process_weights_after_loading(layer)
        if layer.moe_config.use_ep:
            kernel.apply = functools.partial(_apply_local_experts, kernel)


def _apply_local_experts(kernel: Any, *, topk_ids: Any, topk_weights: Any, expert_map: Any, **others: Any) -> Any:
    """Runs the CPU's MoE kernel under expert parallelism, with a routing weight of 0 for other workers' experts.

    The kernel ignores `expert_map`, and would crash on the index of an expert that this worker doesn't hold.
    """
    local = expert_map[topk_ids].to(topk_ids.dtype)
    routing = {"topk_ids": local.clamp(min=0), "topk_weights": topk_weights * (local >= 0)}
    return type(kernel).apply(kernel, **routing, expert_map=None, **others)


VLLM_SUPPORT: dict[str, VllmSupport] = {Cuda.name: _OnCuda(), Ascend.name: _OnAscend(), Cpu.name: _OnCpu()}
"""The support for each platform, by the platform's name."""
