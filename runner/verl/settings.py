"""Looks up a recipe's settings as verl would see them."""

import os
import re
from collections import defaultdict
from typing import Any

from runner.verl.derived import DERIVED
from runner.verl.keys import Keys, matches_any
from runner.verl.limits import MAX_VALUE_CHARACTERS
from runner.verl.overrides import parse_value
from runner.verl.recipe import Recipe
from runner.verl.secrets import without_secrets
from runner.verl.unknowns import causes, unknown, unset_variable

MAX_REFERENCE_DEPTH = 16

_REFERENCE = re.compile(r"\$\{([^${}]*)\}")


class Settings:
    """A recipe's settings, with interpolations resolved and verl's defaults added.

    Each key is looked up by its current name, which is its name in the newest supported verl.
    """

    def __init__(self, recipe: Recipe, keys: Keys) -> None:
        self._written, self._keys = recipe.settings, keys
        self.program = recipe.program
        self._resolved: dict[str, Any] = {}
        by_name = defaultdict(list)
        for key in recipe.settings:
            by_name[keys.current_name(key)].append(key)
        self.spellings: dict[str, str] = {}
        """For each key that the recipe sets, maps the current name to the name that the recipe uses. If the recipe
        uses several names for one key, this is the name whose value takes effect."""
        self.overridden: list[str] = []
        """The keys that have no effect, because the recipe also sets them under another name."""
        for name, written in by_name.items():
            # A complete dump of verl's config holds a key under both its old and its new name. Prefer the name whose
            # value is neither null nor the default, since the user most likely set that one.
            ranks = {
                key: (self._value(key) is not None, self._value(key) != keys.defaults.get(name)) for key in written
            }
            self.spellings[name] = max(reversed(written), key=ranks.__getitem__)
            self.overridden += [key for key in written if key != self.spellings[name]]

    def __getitem__(self, key: str) -> Any:
        """Returns the value of a key. The key may name a derived setting (see `derived.py`), or contain a wildcard.

        `SECTION.*` gives everything that the recipe sets in the section, as a nested dict. `SECTION.*.KEY` gives a dict
        from the name of each entry in the section to that entry's KEY.
        """
        if key in DERIVED:
            return DERIVED[key](self)
        if ".*." in key:
            return {name.split(".")[key.split(".").index("*")]: self[name] for name in self.keys_set(key)}
        if not key.endswith(".*"):
            default = self._keys.defaults.get(key)
            value = self._value(self.spellings[key]) if key in self.spellings else default
            return _parse_bool(value) if isinstance(default, bool) else value
        tree: dict[str, Any] = {}
        for name in self.keys_set(key):
            *path, last = name.removeprefix(key[:-1]).split(".")
            node = tree
            for part in path:
                node[part] = node[part] if isinstance(node.get(part), dict) else {}
                node = node[part]
            node[last] = self[name]
        return tree

    def keys_set(self, key: str) -> list[str]:
        """Returns the current names of the recipe's keys that match `key`, which may contain a wildcard."""
        if ".*." in key:
            return [name for name in self.spellings if matches_any(name, [key]) and name.count(".") == key.count(".")]
        if key.endswith(".*"):
            return [name for name in self.spellings if name.startswith(key[:-1])]
        return [key] if key in self.spellings else []

    def _value(self, key: str, depth: int = 0) -> Any:
        if key not in self._resolved:
            # This placeholder is stored first, so that a cycle of references finds it instead of recursing forever.
            self._resolved[key] = unknown(f"{key} refers to itself, or its chain of references is too long")
            if depth < MAX_REFERENCE_DEPTH:
                self._resolved[key] = self._resolve(self._written[key], key, depth)
        return self._resolved[key]

    def _resolve(self, value: Any, key: str, depth: int) -> Any:
        """Resolves the OmegaConf interpolations in the value of `key`."""
        if isinstance(value, list):
            return [self._resolve(item, key, depth) for item in value]
        if not isinstance(value, str) or value in ("???", "None"):
            return None if isinstance(value, str) else value
        # Each pass resolves the innermost references.
        for _ in range(MAX_REFERENCE_DEPTH):
            if whole := _REFERENCE.fullmatch(value):
                return self._look_up(whole[1], key, depth)
            parts = _REFERENCE.split(value)
            parts[1::2] = [str(self._look_up(reference, key, depth)) for reference in parts[1::2]]
            if sum(map(len, parts)) > MAX_VALUE_CHARACTERS:
                return unknown(f"{key} grows past 1 MiB")
            value = "".join(parts)
        return value

    def _look_up(self, reference: str, key: str, depth: int) -> Any:
        """Returns the value of one interpolation, `${reference}`, that occurs in the value of `key`."""
        resolver, _, arguments = reference.partition(":") if ":" in reference else ("", "", reference)
        name, has_default, default = (part.strip() for part in arguments.partition(","))
        if resolver not in ("", "oc.select", "oc.env"):
            return unknown(f"it needs the resolver `{resolver}`")
        if dots := len(name) - len(name.lstrip(".")):
            name = ".".join([*key.split(".")[:-dots], name[dots:]])
        if resolver != "oc.env":
            if name in self._written:
                value = self._value(name, depth + 1)
                # Refuse nested lists. If lists could refer to lists at any depth, a value could grow exponentially.
                is_nested = isinstance(value, list) and any(isinstance(item, list) for item in value)
                return unknown(f"it refers to {name}, a list of lists") if is_nested else value
            if self._keys.current_name(name) in self._keys.defaults:
                return self._keys.defaults[self._keys.current_name(name)]
        # In overrides that were copied from a script, `${HOME}` means the environment variable.
        is_variable = resolver == "oc.env" or (not resolver and name.isidentifier())
        if is_variable and name in os.environ:
            return without_secrets(name, parse_value(os.environ[name]))
        if has_default:
            return parse_value(default)
        return unset_variable(name) if is_variable else unknown(f"it refers to {name}, which the recipe doesn't set")


def _parse_bool(value: Any) -> Any:
    """Parses a boolean. A null or empty value is false.

    Any other value that is not a boolean is marked as unknown (see `unknowns.py`), so that it isn't mistaken for false.
    """
    booleans = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
    return value if causes(value) else booleans.get(str(value or 0).lower(), unknown("expected true or false"))
