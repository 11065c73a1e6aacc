"""Estimates the memory that the learner needs on each of its devices."""

from dataclasses import dataclass

from trainer.config import Config
from trainer.config.aux_models import AuxModelConfig
from trainer.config.judge import JUDGE
from trainer.config.trainer import TrainerConfig
from trainer.models.architecture import Architecture
from trainer.models.blocks import Block
from trainer.models.files import ModelFiles
from trainer.models.layer_stack import Layer
from trainer.models.lora import Adapter
from trainer.models.shape import ModelShape
from trainer.models.vision import tower_activation_bytes, tower_parameters

CHUNK_LOGITS = 2**26
"""The number of logits that are computed at a time: 256 MiB in fp32, or the logits of 441 tokens for Qwen3."""
EXPERT_IMBALANCE = 2.0
"""Under expert parallelism, the busiest rank is assumed to get this multiple of the mean number of tokens."""
STATE_BYTES = {"none": 12, "optimizer": 4, "all": 0}
"""For each value of `trainer.offload`, the bytes per trained parameter that stay on the device during sampling."""


@dataclass(frozen=True)
class LearnerBytes:
    """The memory that the learner uses on each of its devices."""

    training: int
    """The peak during training."""
    resting: int
    """The bytes that stay on the device while the samplers run."""


def adapter_parameters(config: Config, shape: ModelShape) -> int:
    adapter = Adapter.of(config.model)
    return shape.adapter_parameters(adapter.rank, adapter.targets) if adapter else 0


def learner_bytes(config: Config, shape: ModelShape, ranks: int) -> LearnerBytes:
    """Estimates the learner's memory on each accelerator, assuming that every micro-batch is full.

    On the general path, a micro-batch is one sequence of the greatest length that the config allows.
    """
    options, adapter = config.trainer, adapter_parameters(config, shape)
    shards, architecture = options.shard_devices or ranks, Architecture.of_model(config.model)
    is_packed = architecture.is_packed
    tokens = options.max_tokens_per_device if is_packed else config.max_sequence_tokens
    tower = tower_parameters(config)
    trained_tower = tower if config.model.train_vision else 0
    # Tensor parallelism doesn't split the embeddings, the LM head or a vision tower. Unless expert parallelism is on,
    # it doesn't split the experts either. Each tensor-parallel rank has its own copy of these parameters, and `copies`
    # counts the parameters in the extra copies.
    tensor, routed = options.tensor_parallel, sum(block.parameters for block in shape.blocks() if block.is_routed)
    copies = (tensor - 1) * (shape.outer_parameters + tower + routed * (options.expert_parallel == 1))
    # `shard` is the number of trained parameters on one device. Each takes 4 bytes for its fp32 weight, 4 for its
    # gradient and 8 for AdamW's moments. A frozen parameter takes 2 bytes.
    shard = (adapter or shape.parameters + trained_tower + copies) // shards
    frozen = 2 * (shape.parameters + tower + copies) // shards
    weights = 4 * shard + (frozen if adapter else 2 * (tower - trained_tower) // shards)
    gradients, moments = 4 * shard, 8 * shard
    reference = frozen if config.has_reference and options.offload != "all" and not adapter else 0
    resting = {"none": weights + moments, "optimizer": weights, "all": 0}[options.offload] + reference

    recomputed = options.count_recomputed(len(shape.layers))
    # In transformers, only eager attention supports a soft cap or gpt-oss's attention sinks. Eager attention saves
    # every attention score for the backward pass.
    is_eager = not is_packed and (architecture.has_attention_cap or architecture.model_type == "gpt_oss")
    saved = [tokens * _saved_bytes(layer, options, tokens * is_eager) for layer in shape.layers]
    largest = max(sum(block.parameters // _divisor(block, options) for block in layer) for layer in shape.layers)
    # Gradient checkpointing keeps each layer's input, and on the packed path also attention's output.
    kept = sum(
        shape.width + is_packed * sum(block.query_width for block in it) // tensor for it in shape.layers[:recomputed]
    )
    before_layers = 12 * shape.width + 12 * shape.per_layer_input_width
    activations, layer = 2 * tokens * kept + sum(saved[recomputed:]) + tokens * before_layers, max(saved)
    activations += tower_activation_bytes(config, tokens * options.sequence_parallel)
    # FSDP holds the embeddings, the LM head, a vision tower and two layers unsharded, in bf16.
    unsharded = 2 * (shape.outer_parameters + tower) + 4 * largest
    # These are numbers of trained parameters: `head` in the LM head, `outer` outside the decoder layers, and `inner` in
    # the largest layer. Their gradients are unsharded until the reduce-scatter.
    head, outer, inner = shape.head_parameters, shape.outer_parameters + trained_tower, largest
    if adapter:
        head, outer, inner = 0, 0, adapter // len(shape.layers)
    # Memory peaks in one of three places: the LM head, a layer's backward pass, or the last gradient reduction. The
    # next three values estimate the temporary bytes in each place.
    in_head = 6 * head + 12 * CHUNK_LOGITS + (0 if is_packed else _logit_bytes(config) * tokens * shape.vocabulary)
    in_layer = 2 * head + layer * (3 if recomputed else 1) // 2 + 10 * inner
    in_reduction = 6 * outer + 4 * outer // ranks
    pass_peak = unsharded + max(activations + max(in_head, in_layer), in_reduction)
    # Offloaded optimizer state is on the device only for the optimizer step, after the activations are freed.
    peak = pass_peak + moments if options.offload == "none" else max(pass_peak, moments)
    aux_resting, aux_active = _aux_model_bytes(config, shape, shards)
    return LearnerBytes(weights + gradients + reference + peak + aux_resting + aux_active, resting + aux_resting)


def _logit_bytes(config: Config) -> int:
    """Returns the bytes per logit on the general path: 4 for a bf16 logit and its gradient, or 8 with a soft cap."""
    return 8 if ModelFiles(config.model.path).text_config.get("final_logit_softcapping") else 4


def _divisor(block: Block, options: TrainerConfig) -> int:
    """Returns the number of ranks among which a block's weights remain split even after FSDP has gathered them."""
    return options.expert_parallel if block.is_routed else options.tensor_parallel if block.linears else 1


def _saved_bytes(layer: Layer, options: TrainerConfig, scores_per_head: int) -> int:
    """Returns the bytes per token that a layer saves for its backward pass.

    `scores_per_head` is the number of attention scores that a head saves per token. It is 0 unless attention is eager.
    """
    total = 0
    for block in layer:
        saved = block.activation_bytes + 8 * block.heads * scores_per_head
        # Under sequence parallelism, attention's output is kept both before and after the all-to-all, which also has
        # its own buffers.
        saved += 4 * (block.query_width + block.key_width) * (options.sequence_parallel > 1)
        if block.is_routed and options.expert_parallel > 1:
            saved = int(saved * EXPERT_IMBALANCE) // options.tensor_parallel
        elif block.linears and not block.state_size:
            saved //= options.tensor_parallel
        total += saved
    return total


def _aux_model_bytes(config: Config, policy: ModelShape, shards: int) -> tuple[int, int]:
    """Returns the bytes that the auxiliary models hold while idle, and the peak extra bytes while one of them runs.

    The reference model and the judge are not counted here. A model of unknown size is assumed to be the policy's size.
    """

    def parameters(model: AuxModelConfig) -> int:
        shape = ModelShape.of(ModelFiles(model.path)) if model.path else None
        return (shape or policy).parameters

    offload = config.trainer.offload
    frozen = {model.path: parameters(model) for key, model in config.aux_models.items() if key not in ("critic", JUDGE)}
    critic = parameters(config.critic) // shards if config.has_critic else 0
    resting = (0 if offload == "all" else 2 * sum(frozen.values()) // shards) + critic * STATE_BYTES[offload]
    active = [critic * (16 - STATE_BYTES[offload]), 2 * frozen.get(config.reward.model.path, 0)]
    active += [2 * count // shards for count in frozen.values() if offload == "all"]
    return resting, max(active)
