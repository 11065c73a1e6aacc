"""A recipe's settings as verl would see them: under today's names, with references resolved and defaults added."""

import os
import re
from collections import defaultdict
from typing import Any

from runner.verl.derived import DERIVED
from runner.verl.gaps import causes, gap, unset
from runner.verl.keys import Keys, fits
from runner.verl.limits import MAX_VALUE_CHARACTERS
from runner.verl.overrides import parse_value
from runner.verl.recipe import Recipe
from runner.verl.secrets import without_secrets

MAX_REFERENCE_DEPTH = 16

_REFERENCE = re.compile(r"\$\{([^${}]*)\}")


class Settings:
    def __init__(self, recipe: Recipe, keys: Keys) -> None:
        self._written, self._keys = recipe.settings, keys
        self.program = recipe.program
        self._resolved: dict[str, Any] = {}
        spellings = defaultdict(list)
        for key in recipe.settings:
            spellings[keys.current_name(key)].append(key)
        self.spelling: dict[str, str] = {}
        """For each stated key, the spelling that counts."""
        self.overruled: list[str] = []
        """The other spellings."""
        for name, written in spellings.items():
            # A whole config holds old and new names alike, and only one of them was set by its user.
            ranks = {
                key: (self._value(key) is not None, self._value(key) != keys.defaults.get(name)) for key in written
            }
            self.spelling[name] = max(reversed(written), key=ranks.__getitem__)
            self.overruled += [key for key in written if key != self.spelling[name]]

    def __getitem__(self, key: str) -> Any:
        """`SECTION.*` gives all that is stated within, as a mapping, and `SECTION.*.KEY` that key of each entry."""
        if key in DERIVED:
            return DERIVED[key](self)
        if ".*." in key:
            return {name.split(".")[key.split(".").index("*")]: self[name] for name in self.stated(key)}
        if not key.endswith(".*"):
            default = self._keys.defaults.get(key)
            value = self._value(self.spelling[key]) if key in self.spelling else default
            return _truth(value) if isinstance(default, bool) else value
        tree: dict[str, Any] = {}
        for name in self.stated(key):
            *path, last = name.removeprefix(key[:-1]).split(".")
            node = tree
            for word in path:
                node[word] = node[word] if isinstance(node.get(word), dict) else {}
                node = node[word]
            node[last] = self[name]
        return tree

    def stated(self, key: str) -> list[str]:
        if ".*." in key:
            return [name for name in self.spelling if fits(name, [key]) and name.count(".") == key.count(".")]
        if key.endswith(".*"):
            return [name for name in self.spelling if name.startswith(key[:-1])]
        return [key] if key in self.spelling else []

    def _value(self, key: str, depth: int = 0) -> Any:
        if key not in self._resolved:
            self._resolved[key] = gap(f"{key} refers to itself, or through too many others")
            if depth < MAX_REFERENCE_DEPTH:
                self._resolved[key] = self._resolve(self._written[key], key, depth)
        return self._resolved[key]

    def _resolve(self, value: Any, key: str, depth: int) -> Any:
        if isinstance(value, list):
            return [self._resolve(item, key, depth) for item in value]
        if not isinstance(value, str) or value in ("???", "None"):
            return None if isinstance(value, str) else value
        # From the innermost reference outward.
        for _ in range(MAX_REFERENCE_DEPTH):
            if whole := _REFERENCE.fullmatch(value):
                return self._look_up(whole[1], key, depth)
            parts = _REFERENCE.split(value)
            parts[1::2] = [str(self._look_up(reference, key, depth)) for reference in parts[1::2]]
            if sum(map(len, parts)) > MAX_VALUE_CHARACTERS:
                return gap(f"{key} grows past 1 MiB")
            value = "".join(parts)
        return value

    def _look_up(self, reference: str, key: str, depth: int) -> Any:
        resolver, _, arguments = reference.partition(":") if ":" in reference else ("", "", reference)
        name, has_default, default = (part.strip() for part in arguments.partition(","))
        if resolver not in ("", "oc.select", "oc.env"):
            return gap(f"it needs the resolver `{resolver}`")
        if dots := len(name) - len(name.lstrip(".")):
            name = ".".join([*key.split(".")[:-dots], name[dots:]])
        if resolver != "oc.env":
            if name in self._written:
                value = self._value(name, depth + 1)
                # Lists of references to lists would grow exponentially.
                is_nested = isinstance(value, list) and any(isinstance(item, list) for item in value)
                return gap(f"it refers to {name}, a list of lists") if is_nested else value
            if self._keys.current_name(name) in self._keys.defaults:
                return self._keys.defaults[self._keys.current_name(name)]
        # In a list that was cut out of a script, `${HOME}` is the shell's.
        is_variable = resolver == "oc.env" or (not resolver and name.isidentifier())
        if is_variable and name in os.environ:
            return without_secrets(name, parse_value(os.environ[name]))
        if has_default:
            return parse_value(default)
        return unset(name) if is_variable else gap(f"it refers to {name}, which the recipe doesn't set")


def _truth(value: Any) -> Any:
    """A switch with any other value must not pass for one that is off."""
    words = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
    return value if causes(value) else words.get(str(value or 0).lower(), gap("expected true or false"))
