"""Lists the mapping rules for the learner's parallel sizes, under each of verl's training backends."""

import math
from collections.abc import Callable, Iterator

from pydantic import PositiveInt

from runner.verl.derived import ENGINE, MEGATRON, REPLAY, VEOMNI
from runner.verl.rules import Approximate, Rule, WithNote
from trainer.config.engines import ENGINES

ACTOR, MODEL = "actor_rollout_ref.actor", "actor_rollout_ref.model"
SEQUENCE_SIZES = (
    f"{ACTOR}.ulysses_sequence_parallel_size",
    f"{MEGATRON}.context_parallel_size",
    f"{VEOMNI}.ulysses_parallel_size",
)
"""The keys that divide a sequence among devices, one for each of verl's backends. A recipe sets only one of them."""
TENSOR, EXPERTS = f"{MEGATRON}.tensor_model_parallel_size", f"{MEGATRON}.expert_model_parallel_size"
TRANSFORMER = f"{MEGATRON}.override_transformer_config"

_ULYSSES_NOTE = "Baton uses Ulysses, whose size must divide the number of attention heads"
_NO_COUNTERPART = {
    "pipeline_model_parallel_size": "Baton has no pipeline parallelism; it shards every layer with FSDP instead",
    "expert_tensor_parallel_size": "with trainer.expert_parallel, Baton shards each expert with FSDP instead",
}


def layout_rules() -> Iterator[Rule]:
    yield Rule("trainer.sequence_parallel", *SEQUENCE_SIZES, convert=sequence_parallel)
    yield Rule("trainer.sequence_parallel", SEQUENCE_SIZES[1], convert=_note_above_one(_ULYSSES_NOTE))
    limits = (EXPERTS, ENGINE, f"{MODEL}.lora_rank", f"{MODEL}.use_liger")
    yield Rule("trainer.tensor_parallel", TENSOR, *limits, convert=_tensor_parallel)
    for key in (EXPERTS, f"{VEOMNI}.expert_parallel_size"):
        yield Rule("trainer.expert_parallel", key, convert=_above_one)
    for key, note in _NO_COUNTERPART.items():
        yield Rule(
            "trainer.shard_devices",
            f"{MEGATRON}.{key}",
            convert=_note_above_one(f"{note}. `check` says whether the model fits"),
        )
    yield Rule("algorithm.router_replay", REPLAY, convert=_router_replay)
    yield Rule(
        "algorithm.balance_coefficient",
        *(f"{TRANSFORMER}.moe_{name}" for name in ("aux_loss_coeff", "router_load_balancing_type")),
        convert=_balance_coefficient,
    )
    yield Rule("model.train_routers", f"{MODEL}.moe_config.freeze_moe_router", convert=_train_routers)


def sequence_parallel(ulysses: PositiveInt, context: PositiveInt | None, veomni: PositiveInt | None) -> int:
    return max(ulysses, context or 1, veomni or 1)


def _above_one(size: PositiveInt | None) -> int | None:
    return None if size == 1 else size


def _note_above_one(note: str) -> Callable[[int | None], WithNote | None]:
    def convert(size: PositiveInt | None) -> WithNote | None:
        return WithNote(None, note) if _above_one(size) else None

    return convert


def _tensor_parallel(
    size: PositiveInt | None, experts: PositiveInt | None, engine: str, lora_rank: int | None, liger: bool | None
) -> int | WithNote | None:
    if size is None or size == 1:
        return None
    # SGLang needs a separate Python environment, whose pinned transformers is too old for tensor parallelism.
    if not ENGINES[engine].installs_beside_default or lora_rank or liger:
        return WithNote(
            None, "with SGLang, LoRA or Liger, Baton's learner uses FSDP and Ulysses instead; the result is the same"
        )
    if experts and experts > 1 and experts % size:
        return WithNote(math.gcd(size, experts), "the size is lowered, since it must divide trainer.expert_parallel")
    return size


def _router_replay(mode: str | None) -> bool | Approximate | None:
    if mode == "R2":
        return Approximate(
            True, "Baton replays the sampler's choice of experts (R3), not the choice in the learner's first pass (R2)"
        )
    return mode == "R3" or None


def _balance_coefficient(coefficient: float | None, kind: str | None) -> Approximate | None:
    if not coefficient or kind == "none":
        return None
    return Approximate(
        coefficient, "Baton's balance loss is per sequence, and is averaged over the layers; Megatron sums over them"
    )


def _train_routers(is_frozen: bool | None) -> bool | None:
    return False if is_frozen else None
