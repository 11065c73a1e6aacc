"""Tells the kinds of recipe apart by their content."""

import os
import re
from pathlib import Path

from runner.verl.hydra_file import read_config
from runner.verl.overrides import is_override_list, read_override_list
from runner.verl.recipe import Recipe
from runner.verl.script import read_script
from runner.verl.text_file import read_cleaned
from trainer.errors import BadInput

_SECTIONS = (
    "actor_rollout_ref.",
    "algorithm.adv_estimator",
    "data.train_",
    "data.max_response_length",
    "trainer.total_",
)


def read_recipe(file: Path) -> Recipe:
    text = read_cleaned(file)
    if not text.startswith("#!") and is_override_list(text):
        return read_override_list(text, file)
    if file.suffix in (".yaml", ".yml", ".json") or (file.suffix != ".sh" and _is_structured(text)):
        recipe = Recipe()
        read_config(file, recipe)
        if not any(key.startswith(_SECTIONS) for key in recipe.settings):
            raise BadInput(
                f"{file}: holds none of verl's settings, such as actor_rollout_ref.model.path", *recipe.unread
            )
        return recipe
    return read_script(text, file, os.environ)


def _is_structured(text: str) -> bool:
    lines = (line.strip() for line in text.split("\n"))
    start = " ".join([line for line in lines if line and not line.startswith("#")][:2])
    return bool(re.match(r"""---|- |[{[]\s*"|["']?[\w./-]+["']?\s*:(\s|$)""", start))
