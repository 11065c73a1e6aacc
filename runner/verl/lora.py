"""The mapping's lines for LoRA under FSDP."""

from collections.abc import Iterator
from typing import Any, get_args

from runner.verl.lines import AnyBut, Line, Near, Unusable
from runner.verl.values import positive, stated
from trainer.config.schema import LoraTarget

MODEL = "actor_rollout_ref.model"
ADAPTED = {f"{MODEL}.lora_rank": AnyBut(None, 0)}


def lora_lines() -> Iterator[Line]:
    yield Line("model.lora.rank", f"{MODEL}.lora_rank", by=positive)
    yield Line("model.lora.alpha", f"{MODEL}.lora_alpha", by=stated, when=ADAPTED)
    yield Line("model.lora.targets", f"{MODEL}.target_modules", by=_targets, when=ADAPTED)
    for key in ("exclude_modules", "target_parameters"):
        yield Line("model.lora.targets", f"{MODEL}.{key}", by=_other_choice, when=ADAPTED)


def _targets(names: Any) -> list[str] | None:
    """To peft, a text other than `all-linear` is a regular expression."""
    if names == "all-linear":
        return None
    if isinstance(names, list) and names and all(name in get_args(LoraTarget) for name in names):
        return names
    raise Unusable(f"Baton takes a list out of {', '.join(get_args(LoraTarget))}")


def _other_choice(choice: Any) -> Near | None:
    return Near(None, "Baton adapts the matrices of model.lora.targets, in every layer") if choice else None
