"""Lists the mapping rules for the generation engine, its layout and its options."""

from collections.abc import Iterator
from typing import Any

from pydantic import PositiveInt

from hardware.sglang_support import EAGER_OPTION
from runner.verl.derived import ENGINE, ROLLOUT_EXPERTS, ROLLOUT_NAME
from runner.verl.rules import Approximate, Rule, WithNote
from runner.verl.unknowns import with_placeholders
from trainer.config.engines import SGLANG, VLLM, EngineSpec

ROLLOUT, MTP = "actor_rollout_ref.rollout", "actor_rollout_ref.model.mtp"
ON_VLLM, ON_SGLANG = {ENGINE: (VLLM.name,)}, {ENGINE: (SGLANG.name,)}
SIZES = (f"{ROLLOUT}.tensor_model_parallel_size", f"{ROLLOUT}.pipeline_model_parallel_size", ROLLOUT_EXPERTS)


def sampler_rules() -> Iterator[Rule]:
    yield Rule("rollout.engine", ROLLOUT_NAME, ENGINE, convert=_engine)
    yield Rule("rollout.tensor_parallel", *SIZES, convert=_replica_devices)
    yield Rule("rollout.expert_parallel", ROLLOUT_EXPERTS, convert=_expert_parallel)
    yield Rule("rollout.max_concurrent_responses", f"{ROLLOUT}.max_num_seqs")
    yield Rule("rollout.weight_precision", f"{ROLLOUT}.quantization", convert=_weight_precision)
    yield Rule("rollout.speculation", f"{MTP}.enable_rollout", f"{MTP}.enable", f"{MTP}.method", convert=_speculation)

    for engine, convert in ((VLLM, _vllm_options), (SGLANG, _sglang_options)):
        source, when = f"{ROLLOUT}.engine_kwargs.{engine.name}.*", {ENGINE: (engine.name,)}
        yield Rule(f"rollout.{engine.name}", source, convert=convert, on_unknown=with_placeholders, when=when)
    for name in (
        *("gpu_memory_utilization", "max_num_batched_tokens"),
        *("enable_chunked_prefill", "enable_prefix_caching", "enforce_eager"),
    ):
        yield Rule(f"rollout.vllm.{name}", f"{ROLLOUT}.{name}", when=ON_VLLM)
    yield Rule("rollout.sglang.mem_fraction_static", f"{ROLLOUT}.gpu_memory_utilization", when=ON_SGLANG)
    yield Rule(f"rollout.sglang.{EAGER_OPTION}", f"{ROLLOUT}.enforce_eager", when=ON_SGLANG)


def _engine(name: str | None, chosen: str) -> str | WithNote | None:
    if chosen == SGLANG.name:
        return chosen
    if name == SGLANG.name:
        return WithNote(
            None, "vLLM is used, since Baton's SGLang sampler lacks MoE models, images, quantization and speculation"
        )
    return None if name in (None, VLLM.name) else WithNote(None, f"Baton has no {name} engine, so vLLM is used")


def _replica_devices(
    tensor: PositiveInt | None, pipeline: PositiveInt | None, experts: PositiveInt | None
) -> int | WithNote | None:
    """Returns the number of devices over which verl spreads one copy of the model."""
    devices = max((tensor or 1) * (pipeline or 1), experts or 1)
    if devices == (tensor or 1):
        return tensor
    return WithNote(devices, f"a replica still has {devices} devices, but attention is tensor-parallel over them all")


def _expert_parallel(size: PositiveInt | None) -> bool | None:
    return (size or 1) > 1 or None


def _weight_precision(name: str | None) -> Approximate | None:
    if name is None:
        return None
    if name in ("fp8", "mxfp8"):
        return Approximate(
            name, "vLLM chooses the scales, whereas verl quantizes the weights in blocks before it sends them"
        )
    return Approximate(None, "Baton can quantize only to fp8 or mxfp8, so the samplers use bf16")


def _speculation(in_rollout: bool | None, is_enabled: bool | None, method: str | None) -> str | None:
    return (method if method in ("ngram", "suffix") else "mtp") if in_rollout and is_enabled else None


def _vllm_options(options: dict[str, Any]) -> dict[str, Any] | Approximate:
    return _without_reserved(options, VLLM)


def _sglang_options(options: dict[str, Any]) -> dict[str, Any] | Approximate:
    return _without_reserved(options, SGLANG)


def _without_reserved(options: dict[str, Any], engine: EngineSpec) -> dict[str, Any] | Approximate:
    """Returns the recipe's options for an engine, except the options that Baton sets itself."""
    given = {key: value for key, value in options.items() if value is not None}
    reserved = [key for key in given if key.replace("-", "_") in engine.reserved_options]
    allowed = {key: value for key, value in given.items() if key not in reserved}
    return Approximate(allowed, f"Baton sets these itself: {', '.join(reserved)}") if reserved else allowed
