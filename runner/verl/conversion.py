"""Applies the mapping rules to a recipe, and records what happened to each of the recipe's settings."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ValidationError, validate_call

from runner.job.schema import Job
from runner.verl.keys import Keys, UnsupportedFeature, load_keys, matches_any
from runner.verl.mapping import RULES
from runner.verl.recipe import Recipe
from runner.verl.rules import Approximate, Rule, Unconvertible, WithNote
from runner.verl.settings import Settings
from runner.verl.unknowns import FILL_IN, causes, drop_unknowns, with_placeholders
from trainer.config import Config
from trainer.config.aliases import stored_key

OFF = "switched off, or without effect given the recipe's other settings"
SAME_BY_DEFAULT = "Baton does the same by default"
UNKNOWN = "Baton doesn't know this key, so it may change the result"


@dataclass
class Conversion:
    """The result of converting a recipe. Each verl key appears here as the recipe spells it."""

    values: dict[str, Any] = field(default_factory=dict)
    """The values to write, by Baton's dotted key."""
    carried: dict[str, list[str]] = field(default_factory=dict)
    """For each converted verl key, the Baton keys that it went into."""
    defaults: list[str] = field(default_factory=list)
    """The Baton keys that the recipe doesn't set, but that are written because verl's default differs from Baton's."""
    ignored: dict[str, str] = field(default_factory=dict)
    """The verl keys that were left out without changing the result, each with the reason."""
    different: dict[str, str] = field(default_factory=dict)
    """The verl keys that Baton can't reproduce exactly, each with a description of how training will differ."""
    notes: list[str] = field(default_factory=list)
    unresolved: dict[str, str] = field(default_factory=dict)
    """The Baton keys that the user must fill in, each with the reason."""


def convert(recipe: Recipe) -> Conversion:
    """Converts a recipe. Each of its keys ends up in `carried`, `ignored` or `different`."""
    keys = load_keys()
    converter = _Converter(Settings(recipe, keys), keys)
    for rule in RULES:
        converter.apply(rule)
    converter.classify_remaining_keys()
    return converter.result


class _Converter:
    def __init__(self, settings: Settings, keys: Keys) -> None:
        self._settings, self._keys = settings, keys
        self._unused: dict[str, str] = {}
        """The keys that a rule read but didn't use, each with the reason. The report shows that reason only if no other
        rule uses the key."""
        self.result = Conversion()

    def apply(self, rule: Rule) -> None:
        """Applies one rule, and records its value and any difference, note or unknown value."""
        settings = self._settings
        undecided = [key for key in rule.when if causes(settings[key])]
        if any(settings[key] not in wanted for key, wanted in rule.when.items() if key not in undecided):
            self._unused |= dict.fromkeys(self._as_written(*rule.when, *rule.sources), OFF)
            return
        involved = [*rule.sources, *rule.when]
        try:
            value = self._value(rule, is_undecided=bool(undecided))
        except Unconvertible as error:
            value = FILL_IN
            self.result.unresolved[rule.target] = f"{self._subject(rule.sources)}: {error}"
        if isinstance(value, Approximate):
            subjects = self._as_written(rule.sources[0]) or [self._subject(rule.sources[:1])]
            self.result.different |= dict.fromkeys(subjects, value.difference)
        if isinstance(value, WithNote):
            self.result.notes += [f"{key}: {value.note}" for key in self._as_written(rule.sources[0])]
        value = value.value if isinstance(value, Approximate | WithNote) else value
        if value is None or value in ({}, []):
            self._unused |= dict.fromkeys(self._as_written(*involved), SAME_BY_DEFAULT)
            return
        unknowns = [(key, cause) for key in self._keys_set(*involved) for cause in causes(settings[key])]
        if unknowns and (rule.on_unknown is not drop_unknowns or undecided):
            reason = "; ".join(dict.fromkeys(cause for _, cause in unknowns))
            self.result.unresolved[rule.target] = f"{self._subject([key for key, _ in unknowns])}: {reason}"
        self._record(rule, value)

    def _value(self, rule: Rule, is_undecided: bool) -> Any:
        """Calls the rule's conversion function.

        A value is "unknown" if only running the recipe would reveal it (see `unknowns.py`). This returns `FILL_IN` if a
        key in the rule's `when` is unknown, or if a source is unknown and the rule has no `on_unknown`.
        """
        arguments = [self._settings[key] for key in rule.sources]
        if is_undecided or (causes(arguments) and not rule.on_unknown):
            return FILL_IN
        try:
            return _with_validation(rule.convert)(*_map_strings(arguments, rule.on_unknown or with_placeholders))
        except ValidationError as error:
            details = error.errors()[0]
            key = rule.sources[int(details["loc"][0])]
            raise Unconvertible(f"{key.rpartition('.')[2]}: {details['msg'][0].lower()}{details['msg'][1:]}") from None
        except OverflowError:
            raise Unconvertible("the number is too large") from None

    def _record(self, rule: Rule, value: Any) -> None:
        """Stores the rule's value, and records which of verl's keys it came from.

        The value is not stored if it equals Baton's default and the recipe sets none of the rule's sources.
        """
        result, sources = self.result, self._as_written(*rule.sources)
        switches = [key for key in self._as_written(*rule.when) if key not in result.carried]
        if not sources and value == _default_of(rule.target):
            self._unused |= dict.fromkeys(switches, SAME_BY_DEFAULT)
            return
        if not sources and not switches and rule.target not in result.unresolved:
            result.defaults.append(rule.target)
        old = result.values.get(rule.target)
        result.values[rule.target] = old | value if isinstance(old, dict) and isinstance(value, dict) else value
        for key in [*sources, *switches]:
            result.carried[key] = list(dict.fromkeys([*result.carried.get(key, []), rule.target]))

    def classify_remaining_keys(self) -> None:
        """Puts each key that no rule converted into `different` or `ignored`."""
        result = self.result
        for name, key in self._settings.spellings.items():
            if key in result.carried or key in result.different:
                continue
            affects_result, reason = (False, self._unused[key]) if key in self._unused else self._classify(name)
            (result.different if affects_result else result.ignored)[key] = reason
        result.ignored |= dict.fromkeys(self._settings.overridden, "the recipe also sets it under another name")

    def _classify(self, name: str) -> tuple[bool, str]:
        """Returns whether leaving the key out may change the result, and the reason."""
        if not self._is_read_by_verl(name):
            return False, OFF
        value = self._settings[name]
        ignored = next((reason for reason, patterns in self._keys.ignored.items() if matches_any(name, patterns)), None)
        # Keys that end in `_target_` or `attn_implementation` never change the result, even if they match the patterns
        # of an unsupported feature.
        for feature in self._keys.unsupported if not name.endswith(("_target_", "attn_implementation")) else ():
            if matches_any(name, feature.switches):
                return (True, feature.reason) if self._turns_on(name, feature) else (False, OFF)
            if matches_any(name, feature.details):
                return (True, feature.reason) if value is not None and self._is_on(feature) else (False, OFF)
        if ignored or value in (None, {}):
            return False, ignored or OFF
        return True, UNKNOWN

    def _is_read_by_verl(self, name: str) -> bool:
        """Returns whether verl would read this key, given the recipe's other settings.

        The conditions are listed under `only_with` in `keys.yaml`. A condition on an unknown value counts as met.
        """
        needs = (
            need
            for pattern, conditions in self._keys.only_with.items()
            if matches_any(name, [pattern])
            for need in conditions.items()
        )
        return all(self._settings[key] in wanted or causes(self._settings[key]) for key, wanted in needs)

    def _is_on(self, feature: UnsupportedFeature) -> bool:
        is_needed = any(self._settings[key] == value for key, value in feature.enabled_by.items())
        switches = (name for name in self._settings.spellings if matches_any(name, feature.switches))
        return is_needed or any(self._turns_on(name, feature) for name in switches)

    def _turns_on(self, name: str, feature: UnsupportedFeature) -> bool:
        off_values = next(values for pattern, values in feature.switches.items() if matches_any(name, [pattern]))
        return self._settings[name] not in (None, {}, *off_values)

    def _keys_set(self, *keys: str) -> list[str]:
        return [name for key in keys for name in self._settings.keys_set(key)]

    def _as_written(self, *keys: str) -> list[str]:
        """Returns each of `keys` that the recipe sets, spelled as in the recipe."""
        return [self._settings.spellings[name] for name in self._keys_set(*keys)]

    def _subject(self, keys: Sequence[str]) -> str:
        """Returns how the report names `keys`: it lists those that the recipe sets, or else says "KEY (not set)"."""
        return ", ".join(dict.fromkeys(self._as_written(*keys))) or f"{keys[0]} (not set)"


@functools.cache
def _with_validation(function: Callable[..., Any]) -> Callable[..., Any]:
    return validate_call(function)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _default_of(target: str) -> Any:
    """Returns Baton's default for a dotted key, or None for a key within free-form options or an optional section."""
    node: Any = Job if target.partition(".")[0] in Job.model_fields else Config
    for name in stored_key(target).split("."):
        if not (isinstance(node, type) and issubclass(node, BaseModel)):
            return None
        found = node.model_fields[name]
        node = found.annotation
    return list(found.default) if isinstance(found.default, tuple) else found.default
