"""Lists the mapping rules for LoRA under FSDP."""

from collections.abc import Iterator
from typing import Any

from runner.verl.rules import AnyExcept, Approximate, Rule, Unconvertible
from runner.verl.values import positive, required

MODEL = "actor_rollout_ref.model"
HAS_LORA = {f"{MODEL}.lora_rank": AnyExcept(None, 0)}


def lora_rules() -> Iterator[Rule]:
    yield Rule("model.lora.rank", f"{MODEL}.lora_rank", convert=positive)
    yield Rule("model.lora.alpha", f"{MODEL}.lora_alpha", convert=required, when=HAS_LORA)
    yield Rule("model.lora.targets", f"{MODEL}.target_modules", convert=_targets, when=HAS_LORA)
    for key in ("exclude_modules", "target_parameters"):
        yield Rule("model.lora.targets", f"{MODEL}.{key}", convert=_unsupported_selection, when=HAS_LORA)


def _targets(names: Any) -> list[str] | None:
    """Returns the list of modules to adapt, or None for `all-linear`.

    Any other string is refused, because peft would read it as a regular expression, and Baton takes only module names.
    """
    if names == "all-linear":
        return None
    if isinstance(names, list) and names and all(map(_is_in_a_layer, names)):
        return names
    raise Unconvertible("Baton takes a list of the names of linear modules in the model's layers, such as q_proj")


def _is_in_a_layer(name: Any) -> bool:
    return isinstance(name, str) and name.isidentifier() and name not in ("lm_head", "embed_tokens")


def _unsupported_selection(choice: Any) -> Approximate | None:
    return (
        Approximate(None, "Baton adapts exactly the modules in model.lora.targets, in every layer") if choice else None
    )
