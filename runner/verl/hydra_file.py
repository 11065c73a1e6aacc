"""Reads a recipe from a config file: a Hydra YAML with the files in its `defaults` list, or an export from wandb."""

import json
import os
import re
from pathlib import Path
from typing import Any

from runner.verl.overrides import apply_override, typed
from runner.verl.recipe import Recipe, read_recipe_text
from trainer.config.yaml_io import Scalar, parse_yaml, read_yaml
from trainer.errors import BadInput

MAX_FILES = 100

VERL_BUILTIN_CONFIG = re.compile(
    r"(.*/)?(_generated_)?(ppo|dapo|(fully_async|one_step_off)_ppo)(_\w+)?_trainer(\.yaml)?"
)
"""The names of the configs that ship with verl. They hold only verl's defaults, so their files aren't needed."""


def read_config(file: Path, recipe: Recipe) -> None:
    """Adds the settings in a YAML or JSON file to the recipe."""
    tree = _parse(file)
    if isinstance(tree, list):
        # Hydra writes `.hydra/overrides.yaml` as a list.
        if invalid := [number for number, item in enumerate(tree, 1) if not apply_override(recipe, str(item))]:
            raise BadInput(*(f"{file}: item {number}: expected KEY=VALUE" for number in invalid))
    elif any(_is_wrapped(value) for value in tree.values()):
        for key, value in tree.items():
            if key not in ("_wandb", "wandb_version"):
                recipe.set(key.replace("/", "."), value["value"] if _is_wrapped(value) else value)
    else:
        _compose(file, tree, "", recipe, [file])


def _is_wrapped(value: Any) -> bool:
    """Returns whether the value has the form `{value: …}`, in which wandb exports each top-level key."""
    return isinstance(value, dict) and "value" in value and set(value) <= {"value", "desc"}


def _parse(file: Path) -> dict[str, Any] | list[Any]:
    text = read_recipe_text(file)
    first = next((line for line in map(str.strip, text.split("\n")) if line and not line.startswith(("#", "---"))), "")
    if first.startswith(("{", "[")):
        try:
            tree: dict[str, Any] | list[Any] = json.loads(text)
        except ValueError as error:
            if file.suffix == ".json":
                raise BadInput(f"{file}: not valid JSON: {error}") from error
        else:
            return tree
    if first.startswith(("- ", "[")):
        return list(parse_yaml(Scalar(text, str(file), file.parent)))
    return typed(read_yaml(file))


def _compose(file: Path, tree: dict[str, Any], package: str, recipe: Recipe, seen: list[Path]) -> None:
    """Adds a config and the files in its `defaults` list to the recipe, in the order in which Hydra merges them.

    `package` is Hydra's term for the dotted key under which the config's settings go. It is empty for the top level.
    """
    entries = tree.pop("defaults", None) or []
    entries = entries if isinstance(entries, list) else [entries]
    choices = {group: option for entry in entries if isinstance(entry, dict) for group, option in entry.items()}
    for entry in entries if "_self_" in entries else [*entries, "_self_"]:
        if entry == "_self_":
            recipe.set(package, tree)
            continue
        for group, option in entry.items() if isinstance(entry, dict) else [("", entry)]:
            if option is not None:
                chosen = re.sub(r"\$\{(\w+)\}", lambda match: str(choices.get(match[1], match[0])), str(option))
                _include(file, re.sub(r"^(override|optional) ", "", group), chosen, package, recipe, seen)


def _include(file: Path, group: str, option: str, package: str, recipe: Recipe, seen: list[Path]) -> None:
    """Adds the file that is named by one entry of a `defaults` list, or records that the file is missing."""
    folder, _, target = group.partition("@")
    name, _, option_target = option.partition("@")
    base = file.parent / folder.lstrip("/") / f"{name.lstrip('/').removesuffix('.yaml')}.yaml"
    if not os.path.isfile(base):  # noqa: PTH113 (Path raises for a long name)
        if not VERL_BUILTIN_CONFIG.fullmatch(name):
            recipe.unread.append(f"{file.name} builds on {base}, which is not there; copy it there and import again")
        return
    seen.append(base)
    if len(seen) > MAX_FILES:
        raise BadInput(f"{seen[0]}: its `defaults` form a loop, or include more than {MAX_FILES} files")
    target = target or option_target or folder.strip("./").replace("/", ".")
    if target == "_global_" or re.search(r"^#\s*@package\s+_global_", read_recipe_text(base), re.MULTILINE):
        package = ""
    elif target != "_here_":
        package = f"{package}.{target}".strip(".")
    _compose(base, typed(read_yaml(base)), package, recipe, seen)
