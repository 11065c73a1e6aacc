"""The table of generation engines. Config validation, device placement and the memory estimate all read it.

To add an engine, write a `Sampler` in a new folder of `trainer/backends/`, add a row to `ENGINES` and its name to
`EngineName`, and add a field for its options to `RolloutConfig`. The trainer learns what an engine can do from its row.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from hardware import PLATFORMS
from hardware.sglang_support import SGLANG_SUPPORT
from hardware.vllm_support import VLLM_SUPPORT

EngineName = Literal["auto", "vllm", "sglang", "torch"]
"""The values of `rollout.engine` and `reward.judge.engine`."""


@dataclass(frozen=True)
class MemoryPool:
    """The memory options of an engine that reserves a fraction of each device for its weights and KV cache."""

    fraction_option: str
    """The option that sets the fraction."""
    absolute_size_option: str | None
    """The option that sets the KV cache's size in bytes. If this option is set, the engine ignores the fraction."""
    offload_option: str
    """The option that moves some weights to host memory."""


@dataclass(frozen=True)
class Feature:
    """The platforms and the engine versions on which an optional feature of an engine is available."""

    platforms: tuple[str, ...] = tuple(PLATFORMS)
    lowest_version: str = "0"


@dataclass(frozen=True)
class EngineSpec:
    name: str
    """The value of `rollout.engine`. The user's options for the engine are under `rollout.NAME`."""
    title: str
    """The engine's name in messages."""
    sampler: str
    """The `Sampler` class as `MODULE:CLASS`. It is not imported here, because it needs torch."""
    package: str | None = None
    """The package that the nodes must have installed."""
    lowest_version: str = "0"
    """The oldest version of the engine's package that Baton works with."""
    installs_beside_default: bool = True
    """Whether the engine can be installed in the same Python environment as vLLM, the default engine."""
    platforms: tuple[str, ...] = tuple(PLATFORMS)
    needs_own_process: bool = False
    """Whether each replica needs a separate process. If not, a colocated replica runs in its learner rank's process."""
    compiles_kernels: bool = False
    """Whether the engine needs a C compiler on the node at run time."""
    supports_tensor_parallel: bool = False
    follower: str | None = None
    """The class that runs a replica's workers on each node after the first, as `MODULE:CLASS`. None means that a
    replica can't span nodes."""
    moe_model_types: tuple[str, ...] | None = None
    """The MoE model types whose weights Baton can send to the engine. None means all of them."""
    takes_changed_models: bool = True
    """Whether the engine supports a model that the learner changes while loading it: a quantized model, which is
    dequantized, or a model whose unused vision or audio towers are dropped."""
    vision_model_types: tuple[str, ...] | None = None
    """The vision model types for which the engine is known to process images as the learner does. None means all
    types."""
    causal_image_platforms: tuple[str, ...] = ()
    """The platforms on which the engine lacks bidirectional attention within an image, which Gemma 3 needs."""
    memory_pool: MemoryPool | None = None
    kv_cache_dtype_option: str | None = None
    """The option that sets the dtype of the KV cache."""
    features: Mapping[tuple[str, object], Feature] = field(default_factory=dict)
    """The engine's optional features. Each key is the setting that turns a feature on, as `(dotted key, value)`."""
    resumes_exactly: bool = False
    """Whether a response's tokens stay the same regardless of batching and interruptions."""
    reserved_options: Mapping[str, str] = field(default_factory=dict)
    """The options that Baton sets itself, each with the advice for a user who tries to set it."""


def _vllm_quantizes(what: str) -> Feature:
    return Feature(tuple(name for name, on in VLLM_SUPPORT.items() if what in on.quantizations))


NATIVE = EngineSpec(
    name="torch",
    title="the torch sampler",
    sampler="trainer.backends.native.sampler:TorchSampler",
    features={("model.vision", True): Feature()},
    resumes_exactly=True,
)

VLLM = EngineSpec(
    name="vllm",
    title="vLLM",
    sampler="trainer.backends.vllm.sampler:VllmSampler",
    package="vllm",
    lowest_version="0.23",
    needs_own_process=True,
    compiles_kernels=True,
    supports_tensor_parallel=True,
    follower="trainer.backends.vllm.sampler:VllmFollower",
    moe_model_types=(
        *("gemma4_text", "glm4_moe", "gpt_oss", "mixtral", "olmoe"),
        *("qwen2_moe", "qwen3_5_moe_text", "qwen3_moe", "qwen3_next"),
    ),
    vision_model_types=("gemma3", "idefics3", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl"),
    causal_image_platforms=tuple(name for name, on in VLLM_SUPPORT.items() if not on.has_two_way_image_attention),
    memory_pool=MemoryPool("gpu_memory_utilization", "kv_cache_memory_bytes", "cpu_offload_gb"),
    kv_cache_dtype_option="kv_cache_dtype",
    features={
        ("rollout.kv_cache_precision", "fp8"): _vllm_quantizes("fp8 cache"),
        ("rollout.weight_precision", "fp8"): _vllm_quantizes("fp8"),
        ("rollout.weight_precision", "mxfp8"): _vllm_quantizes("mxfp8"),
        ("rollout.speculation", "ngram"): Feature(),
        # vLLM 0.23 needs an extra package for suffix decoding.
        ("rollout.speculation", "suffix"): Feature(lowest_version="0.35"),
        ("rollout.speculation", "mtp"): Feature(),
        ("rollout.expert_parallel", True): Feature(),
        ("algorithm.router_replay", True): Feature(),
        ("model.vision", True): Feature(),
    },
    reserved_options={
        "model": "set model.path",
        "tokenizer": "set model.path",
        "revision": "set model.revision",
        "trust_remote_code": "set model.trust_remote_code",
        "tensor_parallel_size": "set rollout.tensor_parallel",
        "data_parallel_size": "the number of replicas follows from rollout.devices",
        "pipeline_parallel_size": "set rollout.tensor_parallel",
        "max_model_len": "it follows from data.max_prompt_tokens and rollout.max_response_tokens",
        "max_num_seqs": "set rollout.max_concurrent_responses",
        "seed": "set seed",
        "enable_sleep_mode": "it follows from rollout.devices",
        "dtype": "samplers compute in the learner's precision",
        "quantization": "set rollout.weight_precision",
        "hf_overrides": "the learner would not see these overrides",
        "generation_config": "the model's own sampling defaults would bias training",
        "override_generation_config": "set rollout.temperature",
        "logprobs_mode": "the learner needs log-probs at the sampling temperature",
        "load_format": "weights come from the learner",
        "worker_extension_cls": "Baton's worker extension receives the weights",
        "distributed_executor_backend": "Baton places the replicas",
        "skip_tokenizer_init": "samplers see only tokens",
        "enable_lora": "set model.lora.rank",
        "max_lora_rank": "set model.lora.rank",
        "max_loras": "there is one adapter at most",
        "lora_target_modules": "set model.lora.targets",
        "lora_dtype": "samplers compute in the learner's precision",
        "moe_backend": "other MoE kernels rearrange the experts' weights, which would break weight updates",
        **dict.fromkeys(("nnodes", "node_rank", "master_addr", "master_port"), "Baton places the replicas"),
        "enable_return_routed_experts": "set algorithm.router_replay",
        "expert_placement_strategy": "weight updates rely on each device holding consecutive experts",
        "enable_eplb": "weight updates rely on each expert staying on its device",
    },
)

SGLANG = EngineSpec(
    name="sglang",
    title="SGLang",
    sampler="trainer.backends.sglang.sampler:SglangSampler",
    package="sglang",
    lowest_version="1.0.1",
    installs_beside_default=False,
    platforms=tuple(SGLANG_SUPPORT),
    needs_own_process=True,
    compiles_kernels=True,
    supports_tensor_parallel=True,
    moe_model_types=(),
    takes_changed_models=False,
    memory_pool=MemoryPool("mem_fraction_static", None, "cpu_offload_gb"),
    kv_cache_dtype_option="kv_cache_dtype",
    reserved_options={
        **dict.fromkeys(("model_path", "tokenizer_path"), "set model.path"),
        "revision": "set model.revision",
        "trust_remote_code": "set model.trust_remote_code",
        **dict.fromkeys(("tp_size", "pp_size", "ep_size"), "set rollout.tensor_parallel"),
        **dict.fromkeys(("dp_size", "nnodes", "node_rank", "base_gpu_id", "device"), "Baton places the replicas"),
        "context_length": "it follows from data.max_prompt_tokens and rollout.max_response_tokens",
        "max_running_requests": "set rollout.max_concurrent_responses",
        "random_seed": "set seed",
        "enable_memory_saver": "it follows from rollout.devices",
        **dict.fromkeys(("dtype", "quantization"), "samplers compute in the learner's precision"),
        "json_model_override_args": "the learner would not see these overrides",
        "sampling_defaults": "the model's own sampling defaults would bias training",
        **dict.fromkeys(("load_format", "custom_weight_loader"), "weights come from the learner"),
        "skip_tokenizer_init": "samplers see only tokens",
        **dict.fromkeys(("enable_lora", "max_lora_rank", "lora_paths", "max_device_loras"), "set model.lora.rank"),
        "lora_target_modules": "set model.lora.targets",
    },
)

ENGINES = {engine.name: engine for engine in (VLLM, SGLANG, NATIVE)}
LOWEST_ENGINE_VERSIONS = {engine.package: engine.lowest_version for engine in ENGINES.values() if engine.package}


def choose_engine(name: str, on_accelerator: bool = True) -> EngineSpec:
    """Returns the engine for a value of `rollout.engine`, without looking at the model.

    `engine_for` in `models/engine_choice.py` also takes the model into account. A caller that doesn't know the device
    leaves `on_accelerator` true.
    """
    if name == "auto":
        return VLLM if on_accelerator else NATIVE
    return ENGINES[name]
