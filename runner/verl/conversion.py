"""Applies the mapping to a recipe, and accounts for every setting."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ValidationError, validate_call

from runner.job.schema import Job
from runner.verl.gaps import FILL_IN, causes, drop_gaps, spell_gaps
from runner.verl.keys import Keys, Missing, fits, load_keys
from runner.verl.lines import Line, Near, Noted, Unusable
from runner.verl.mapping import LINES
from runner.verl.recipe import Recipe
from runner.verl.settings import Settings
from trainer.config import Config

OFF = "switched off, or without effect beside the recipe's other settings"
ANYWAY = "Baton does the same without being told"
UNKNOWN = "Baton doesn't know this key, so it may change the result"


@dataclass
class Conversion:
    """Verl's keys are as the recipe spells them."""

    values: dict[str, Any] = field(default_factory=dict)
    """By Baton's dotted key."""
    carried: dict[str, list[str]] = field(default_factory=dict)
    """For a key of verl's, those of Baton's that it went into."""
    defaults: list[str] = field(default_factory=list)
    """Baton's keys that state a default of verl's."""
    needless: dict[str, str] = field(default_factory=dict)
    """The keys that were left out without changing the result, with the reason."""
    different: dict[str, str] = field(default_factory=dict)
    """The keys with which Baton trains otherwise than verl, with the reason."""
    notes: list[str] = field(default_factory=list)
    open: dict[str, str] = field(default_factory=dict)
    """Baton's keys that the user must fill in, with the reason."""


def convert(recipe: Recipe) -> Conversion:
    keys = load_keys()
    converter = _Converter(Settings(recipe, keys), keys)
    for line in LINES:
        converter.apply(line)
    converter.account_for_the_rest()
    return converter.result


class _Converter:
    def __init__(self, settings: Settings, keys: Keys) -> None:
        self._settings, self._keys = settings, keys
        self._idle: dict[str, str] = {}
        """The keys that some line looked at, with the reason in case that none carries them."""
        self.result = Conversion()

    def apply(self, line: Line) -> None:
        settings = self._settings
        unknown = [key for key in line.when if causes(settings[key])]
        if any(settings[key] not in wanted for key, wanted in line.when.items() if key not in unknown):
            self._idle |= dict.fromkeys(self._written(*line.when, *line.sources), OFF)
            return
        involved = [*line.sources, *line.when]
        try:
            value = self._value(line, is_undecided=bool(unknown))
        except Unusable as error:
            value = FILL_IN
            self.result.open[line.target] = f"{self._subject(line.sources)}: {error}"
        if isinstance(value, Near):
            subjects = self._written(line.sources[0]) or [self._subject(line.sources[:1])]
            self.result.different |= dict.fromkeys(subjects, value.difference)
        if isinstance(value, Noted):
            self.result.notes += [f"{key}: {value.note}" for key in self._written(line.sources[0])]
        value = value.value if isinstance(value, Near | Noted) else value
        if value is None or value in ({}, []):
            self._idle |= dict.fromkeys(self._written(*involved), ANYWAY)
            return
        gaps = [(key, cause) for key in self._stated(*involved) for cause in causes(settings[key])]
        if gaps and (line.gaps is not drop_gaps or unknown):
            reason = "; ".join(dict.fromkeys(cause for _, cause in gaps))
            self.result.open[line.target] = f"{self._subject([key for key, _ in gaps])}: {reason}"
        self._record(line, value)

    def _value(self, line: Line, is_undecided: bool) -> Any:
        arguments = [self._settings[key] for key in line.sources]
        if is_undecided or (causes(arguments) and not line.gaps):
            return FILL_IN
        try:
            return _checked(line.by)(*_map_texts(arguments, line.gaps or spell_gaps))
        except ValidationError as error:
            details = error.errors()[0]
            key = line.sources[int(details["loc"][0])]
            raise Unusable(f"{key.rpartition('.')[2]}: {details['msg'][0].lower()}{details['msg'][1:]}") from None
        except OverflowError:
            raise Unusable("the number is too large") from None

    def _record(self, line: Line, value: Any) -> None:
        result, sources = self.result, self._written(*line.sources)
        switches = [key for key in self._written(*line.when) if key not in result.carried]
        if not sources and value == _default_of(line.target):
            self._idle |= dict.fromkeys(switches, ANYWAY)
            return
        if not sources and not switches and line.target not in result.open:
            result.defaults.append(line.target)
        old = result.values.get(line.target)
        result.values[line.target] = old | value if isinstance(old, dict) and isinstance(value, dict) else value
        for key in [*sources, *switches]:
            result.carried[key] = list(dict.fromkeys([*result.carried.get(key, []), line.target]))

    def account_for_the_rest(self) -> None:
        result = self.result
        for name, key in self._settings.spelling.items():
            if key in result.carried or key in result.different:
                continue
            matters, reason = (False, self._idle[key]) if key in self._idle else self._judge(name)
            (result.different if matters else result.needless)[key] = reason
        result.needless |= dict.fromkeys(self._settings.overruled, "the recipe also sets it under another name")

    def _judge(self, name: str) -> tuple[bool, str]:
        """Whether leaving the key out may change the result, and why."""
        if not self._can_act(name):
            return False, OFF
        value = self._settings[name]
        needless = next((reason for reason, patterns in self._keys.needless.items() if fits(name, patterns)), None)
        for feature in self._keys.missing if not name.endswith("_target_") else ():
            if fits(name, feature.neutral):
                return (True, feature.reason) if self._switches_on(name, feature) else (False, OFF)
            if fits(name, feature.details):
                return (True, feature.reason) if value is not None and self._is_on(feature) else (False, OFF)
        if needless or value in (None, {}):
            return False, needless or OFF
        return True, UNKNOWN

    def _can_act(self, name: str) -> bool:
        needs = (need for pattern, own in self._keys.only_with.items() if fits(name, [pattern]) for need in own.items())
        return all(self._settings[key] in wanted or causes(self._settings[key]) for key, wanted in needs)

    def _is_on(self, feature: Missing) -> bool:
        is_needed = any(self._settings[key] == value for key, value in feature.needed_by.items())
        switches = (name for name in self._settings.spelling if fits(name, feature.neutral))
        return is_needed or any(self._switches_on(name, feature) for name in switches)

    def _switches_on(self, name: str, feature: Missing) -> bool:
        neutral = next(values for pattern, values in feature.neutral.items() if fits(name, [pattern]))
        return self._settings[name] not in (None, {}, *neutral)

    def _stated(self, *keys: str) -> list[str]:
        return [name for key in keys for name in self._settings.stated(key)]

    def _written(self, *keys: str) -> list[str]:
        return [self._settings.spelling[name] for name in self._stated(*keys)]

    def _subject(self, keys: Sequence[str]) -> str:
        return ", ".join(dict.fromkeys(self._written(*keys))) or f"{keys[0]} (not set)"


@functools.cache
def _checked(function: Callable[..., Any]) -> Callable[..., Any]:
    return validate_call(function)


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _default_of(target: str) -> Any:
    """Baton's, or None."""
    node: Any = Job if target.partition(".")[0] in Job.model_fields else Config
    for name in target.split("."):
        if not (isinstance(node, type) and issubclass(node, BaseModel)):
            return None
        found = node.model_fields[name]
        node = found.annotation
    return list(found.default) if isinstance(found.default, tuple) else found.default
