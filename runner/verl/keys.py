"""The shape of `keys.yaml`, which holds what Baton knows of verl's keys besides how to carry them."""

import fnmatch
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field

from runner.verl.recipe import Recipe
from trainer.config.fields import Section


class Missing(Section):
    """A feature that Baton lacks."""

    reason: str
    neutral: dict[str, list[Any]] = Field(default_factory=dict)
    """The keys that switch it on, each with the values, besides null, that don't."""
    needed_by: dict[str, Any] = Field(default_factory=dict)
    """Values of other keys that switch it on."""
    details: list[str] = Field(default_factory=list)
    """Keys that matter only while it is on."""


class Keys(Section):
    renamed: dict[str, str]
    defaults: dict[str, Any]
    only_with: dict[str, dict[str, list[Any]]]
    missing: list[Missing]
    needless: dict[str, list[str]]

    def current_name(self, key: str) -> str:
        for old, new in self.renamed.items():
            if f"{key}.".startswith(f"{old}."):
                key = new + key.removeprefix(old)
        return key


@functools.cache
def load_keys() -> Keys:
    tree = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_text(encoding="utf-8"))
    flat = Recipe()
    flat.set("", tree["defaults"])
    return Keys.model_validate(tree | {"defaults": flat.settings})


def fits(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)
