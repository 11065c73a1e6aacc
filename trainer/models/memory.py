"""Estimates the device memory that each phase of a run needs, and advises what to change when it runs out."""

import math
from dataclasses import dataclass

from trainer.config import Config
from trainer.config.engines import ENGINES, EngineSpec, MemoryPool
from trainer.config.placement import Placement
from trainer.models.architecture import Architecture
from trainer.models.files import ModelFiles
from trainer.models.judge import colocated_judge_bytes
from trainer.models.learner_memory import STATE_BYTES, adapter_parameters, learner_bytes
from trainer.models.shape import ModelShape
from trainer.models.vision import tower_parameters

COLOCATED_MEMORY_UTILIZATION = 0.6
"""By default, vLLM or SGLang reserves at least this fraction of a device's memory when colocated with the learner."""
MAX_COLOCATED_MEMORY_UTILIZATION = 0.85
SPARE_FRACTION = 0.1
"""By default, a colocated engine leaves this fraction of a device free, in case the learner's estimate is too low."""
MAX_TRAINING_FRACTION = 0.8
"""The fraction of a device's memory that the estimate for training may fill.

By default, gradient checkpointing recomputes just enough layers to keep the estimate within this fraction.
"""
DEDICATED_MEMORY_UTILIZATION = 0.9
"""The default fraction of a dedicated device that vLLM or SGLang reserves. It leaves room for incoming weights."""
PROCESS_BYTES = 3 * 2**29
"""An allowance for memory that no allocator counts: a process's device context, kernels and communicators."""


_PREFILL_TOKENS = 8192
"""The number of tokens that an engine prefills in one pass.

A sliding-window layer caches this many tokens in addition to its window.
"""

_ACTIVATION_ADVICE = (
    "lower trainer.max_tokens_per_device (and raise trainer.sequence_parallel if a sequence no longer fits), "
    "set trainer.gradient_checkpointing=true or trainer.offload, or add devices"
)
_SHARDING_ADVICE = "add devices, or raise trainer.shard_devices"


def _colocation_advice(*engines: EngineSpec) -> str:
    keys = [f"rollout.{engine.name}.{engine.memory_pool.fraction_option}" for engine in engines if engine.memory_pool]
    return f"lower {' or '.join(keys)}, or set trainer.offload=all"


_COLOCATION_ADVICE = _colocation_advice(*ENGINES.values())
_PHASES = {
    "FsdpEngine": ("loading the learner", _SHARDING_ADVICE),
    "CriticEngine": ("loading the critic", _SHARDING_ADVICE),
    "RewardModelEngine": ("loading the reward model", _SHARDING_ADVICE),
    "topk_log_probs": ("computing the teacher's log-probs", _ACTIVATION_ADVICE),
    **dict.fromkeys(("forward", "forward_with_entropy"), ("computing log-probs", _ACTIVATION_ADVICE)),
    "forward_backward": ("training", _ACTIVATION_ADVICE),
    "step": ("stepping the optimizer", _SHARDING_ADVICE),
    "load": ("loading a checkpoint", _SHARDING_ADVICE),
    "begin_save": ("saving", "raise resources.memory_per_device; a save copies the learner's state to the host"),
    **{
        engine.sampler.partition(":")[2]: (
            f"starting {engine.title}",
            f"{_colocation_advice(engine)}, or raise rollout.tensor_parallel",
        )
        for engine in ENGINES.values()
        if engine.memory_pool
    },
    "generate": ("generating", f"lower rollout.max_concurrent_responses; with vLLM or SGLang, {_COLOCATION_ADVICE}"),
    **dict.fromkeys(
        ("begin_update", "send_weights", "load_bucket", "finish_update"), ("updating weights", _COLOCATION_ADVICE)
    ),
}
"""Maps the worker method or constructor that ran out of memory to a description of the phase, and to advice."""


def out_of_memory_advice(method: str) -> str | None:
    """Returns what a worker was doing when it ran out of memory and what to change, or None for an unknown method."""
    return "while {}; {}".format(*_PHASES[method]) if method in _PHASES else None


@dataclass(frozen=True)
class MemoryNeed:
    """The memory that one phase needs on one device."""

    phase: str
    bytes: int
    room: int
    """The bytes that are available to the phase."""
    advice: str


def estimate_needs(config: Config, shape: ModelShape, placement: Placement, capacity: int) -> list[MemoryNeed]:
    """Returns the memory needs of training (always first) and of generation, on a device of `capacity` bytes."""
    learner = learner_bytes(config, shape, len(placement.learner))
    contexts = PROCESS_BYTES * (2 if placement.is_colocated and not placement.shares_workers else 1)
    if placement.is_colocated:
        contexts += colocated_judge_bytes(config, capacity)
    needs = [MemoryNeed("training", learner.training + contexts, capacity, _ACTIVATION_ADVICE)]
    if pool := (engine := placement.engine).memory_pool:
        budget = int(capacity * _reserved_fraction(config, placement, pool, capacity))
        kv_cache = cache_bytes(shape, config.max_sequence_tokens)
        weights = shape.parameters + adapter_parameters(config, shape) + tower_parameters(config)
        minimum = (
            _sampler_weight_bytes(config, weights) + kv_cache
        ) // config.rollout.tensor_parallel + 2 * PROCESS_BYTES
        advice = f"raise rollout.tensor_parallel or rollout.{engine.name}.{pool.fraction_option}"
        needs.append(
            MemoryNeed(
                f"{engine.title}'s weights and the longest sequence's KV cache, in the memory that it reserves",
                minimum,
                budget,
                advice,
            )
        )
        if placement.is_colocated:
            total = budget + learner.resting + contexts
            needs.append(
                MemoryNeed(
                    f"{engine.title}'s reserved memory plus the idle learner",
                    total,
                    capacity,
                    _colocation_advice(engine),
                )
            )
    return needs


def _sampler_weight_bytes(config: Config, parameters: int) -> int:
    return parameters * (2 if config.rollout.weight_precision == "auto" else 1)


def cache_bytes(shape: ModelShape, tokens: int) -> int:
    """Returns the size of one sequence's KV cache in bf16, and of its recurrent states in fp32."""

    def cached_tokens(window: int | None) -> int:
        return min(tokens, window + _PREFILL_TOKENS) if window else tokens

    return sum(4 * block.key_width * cached_tokens(block.window) + 4 * block.state_size for block in shape.blocks())


def default_memory_utilization(config: Config) -> float:
    """Returns the fraction of a device that an engine reserves if `with_memory_utilization` has not chosen a value."""
    return COLOCATED_MEMORY_UTILIZATION if config.rollout.devices == "shared" else DEDICATED_MEMORY_UTILIZATION


def colocated_memory_utilization(config: Config, ranks: int, capacity: int) -> float:
    """Returns the fraction of a device's memory that a colocated engine reserves by default.

    This is the memory that the idle learner and any colocated judge leave free, minus `SPARE_FRACTION`. The result is
    kept between `COLOCATED_MEMORY_UTILIZATION` and `MAX_COLOCATED_MEMORY_UTILIZATION`.
    """
    shape = ModelShape.of(ModelFiles(config.model.path))
    if not (shape and shape.has_known_layers and ranks):
        return COLOCATED_MEMORY_UTILIZATION
    taken = learner_bytes(config, shape, ranks).resting + 2 * PROCESS_BYTES + colocated_judge_bytes(config, capacity)
    free = math.floor(100 * (1 - SPARE_FRACTION - taken / capacity)) / 100
    return min(max(free, COLOCATED_MEMORY_UTILIZATION), MAX_COLOCATED_MEMORY_UTILIZATION)


def with_memory_utilization(config: Config, placement: Placement, capacity: int) -> Config:
    """Returns the config with the engine's memory utilization filled in, for devices of `capacity` bytes."""
    engine, pool = placement.engine, placement.engine.memory_pool
    if pool is None or config.rollout.engine_option(engine, pool.fraction_option) is not None:
        return config
    fraction = _reserved_fraction(config, placement, pool, capacity)
    options = config.rollout.engine_options(engine) | {pool.fraction_option: fraction}
    return config.model_copy(update={"rollout": config.rollout.model_copy(update={engine.name: options})})


def with_recomputed_layers(config: Config, placement: Placement, capacity: int) -> Config:
    """Returns the config with `trainer.recomputed_layers` set to the fewest layers with which training should fit.

    The config is unchanged if the user has chosen what to recompute, if the estimate is unreliable for the model, or if
    every layer must be recomputed.
    """
    options, shape = config.trainer, ModelShape.of(ModelFiles(config.model.path))
    is_estimable = shape and shape.has_known_layers and Architecture.of_model(config.model).is_packed
    is_chosen = options.gradient_checkpointing is not None or options.recomputed_layers is not None
    if shape is None or not is_estimable or config.model.vision or is_chosen:
        return config
    # An engine that reserves no memory pool (the torch sampler) doesn't sleep, so its weights stay on the device.
    beside = 2 * shape.parameters if placement.is_colocated and not placement.engine.memory_pool else 0
    for count in range(len(shape.layers)):
        fewer = config.model_copy(update={"trainer": options.model_copy(update={"recomputed_layers": count})})
        if estimate_needs(fewer, shape, placement, capacity)[0].bytes + beside <= MAX_TRAINING_FRACTION * capacity:
            return fewer
    return config


def _reserved_fraction(config: Config, placement: Placement, pool: MemoryPool, capacity: int) -> float:
    """Returns the fraction of each device that the engine reserves: the user's value, or else the default."""
    fraction = config.rollout.engine_option(placement.engine, pool.fraction_option)
    if isinstance(fraction, int | float):
        return fraction
    if placement.is_colocated:
        return colocated_memory_utilization(config, len(placement.learner), capacity)
    return DEDICATED_MEMORY_UTILIZATION


def judge_memory_error(config: Config, capacity: int) -> str | None:
    """Returns an error message if the judge's weights don't fit in the judge's part of a device's memory."""
    judge = config.reward.judge
    if judge.path is None or "quantization_config" in (files := ModelFiles(judge.path)).config:
        return None
    room = colocated_judge_bytes(config, capacity) or capacity
    if 2 * (count_parameters(files) or 0) // judge.tensor_parallel <= room:
        return None
    return (
        f"reward.judge: its weights don't fit in the {room / 2**30:.1f} GiB that it has on a device; set "
        "reward.judge.devices or reward.judge.tensor_parallel, or raise its memory fraction in "
        "reward.judge.engine_options"
    )


def engine_memory_error(config: Config, placement: Placement, capacity: int, is_training: bool) -> str | None:
    """Returns an error message if the engine can't reserve the memory that it needs, or else None.

    Unlike `estimate_needs`, this counts only tensors that are certain to exist, so an error is never a false alarm.
    """
    engine, pool = placement.engine, placement.engine.memory_pool
    if error := judge_memory_error(config, capacity):
        return error
    if pool is None or config.rollout.engine_option(engine, pool.absolute_size_option):
        return None
    files = ModelFiles(config.model.path)
    shape, parameters = ModelShape.of(files), count_parameters(files)
    if not parameters:
        return None
    fraction = _reserved_fraction(config, placement, pool, capacity)
    weights = _sampler_weight_bytes(config, parameters) // config.rollout.tensor_parallel
    reserved = fraction * capacity / 2**30
    budget = f"rollout.{engine.name}.{pool.fraction_option}={fraction:g} gives {engine.title} {reserved:.1f} GiB"
    if weights > fraction * capacity and not config.rollout.engine_option(engine, pool.offload_option):
        remedy = "raise that fraction or rollout.tensor_parallel"
        return f"{budget}, and its weights alone take {weights / 2**30:.1f}; {remedy}"
    ranks, offload = len(placement.learner), config.trainer.offload
    if not (is_training or config.evaluates_with_learner):
        resting = 0
    elif shape and shape.has_known_layers and is_training:
        resting = learner_bytes(config, shape, ranks).resting
    else:
        is_frozen = config.model.lora.rank or not is_training
        bytes_per_parameter = min(2, STATE_BYTES[offload]) if is_frozen else STATE_BYTES[offload]
        resting = bytes_per_parameter * parameters // (config.trainer.shard_devices or ranks)
    judge = colocated_judge_bytes(config, capacity)
    resting = resting * placement.is_colocated + judge
    if fraction * capacity + resting <= capacity:
        return None
    fixes = ["give the judge devices of its own" if judge else "set trainer.offload=all", "add devices"]
    if (room := capacity - resting - 2 * PROCESS_BYTES) > weights + 2 * PROCESS_BYTES:
        fixes.insert(0, f"lower that fraction to {room * 100 // capacity / 100:g}")
    return (
        f"{budget}, but the learner {'and the judge keep' if judge else 'keeps'} {resting / 2**30:.1f} of each "
        f"device's {capacity / 2**30:.1f} GiB while {engine.title} runs; {', or '.join(fixes)}"
    )


def count_parameters(files: ModelFiles) -> int | None:
    """Returns a language model's parameter count, or None if its layers are unknown and its weights are missing."""
    shape = ModelShape.of(files)
    return shape.parameters if shape and shape.has_known_layers else files.stored_parameters() or None


def checkpoint_bytes(config: Config) -> int | None:
    """Returns the size of a checkpoint, or None if a parameter count is unknown.

    A checkpoint holds fp32 weights and AdamW's two moments for the policy or its adapter, and for any critic.
    """
    files = ModelFiles(config.model.path)
    if config.model.lora.rank:
        shape = ModelShape.of(files)
        policy = adapter_parameters(config, shape) if shape else None
    else:
        policy = count_parameters(files)
    tower = tower_parameters(config) if config.model.train_vision else 0
    critic = count_parameters(ModelFiles(config.critic.path or config.model.path)) if config.has_critic else 0
    return None if policy is None or critic is None else STATE_BYTES["none"] * (policy + critic + tower)
