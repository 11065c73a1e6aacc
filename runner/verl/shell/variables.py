"""A script's variables, and what is still known of them after branches of which any may have run."""

import re
from collections.abc import Mapping, Sequence

from runner.verl.gaps import gap, unset
from runner.verl.limits import MAX_HANDLED_CHARACTERS, MAX_VALUE_CHARACTERS, TooLarge
from runner.verl.secrets import without_secrets

Values = dict[str, list[str] | None]
"""A plain variable is an array of one, the arguments are `@`, and None is what `unset` leaves."""


class Variables:
    def __init__(self, environment: Mapping[str, str], values: Values) -> None:
        self._environment = environment
        self.values = values
        self._handled = 0
        self.inherited: set[str] = set()
        """The names that were read from the environment."""

    def get(self, name: str) -> list[str] | None:
        if name.isdecimal() and name != "0":
            return (self.get("@") or [])[int(name[:9]) - 1 :][:1] or None
        if name == "#":
            return [str(len(self.get("@") or []))]
        if name in ("?", "$", "!", "-", "RANDOM", "SECONDS"):
            return [gap(f"${name} differs from run to run")]
        if name not in self.values and name in self._environment:
            self.inherited.add(name)
        return self._counted(self._in(self.values, "@" if name == "*" else name))

    def text(self, name: str) -> str:
        return (self.get(name) or [unset(name)])[0]

    def set(self, name: str, items: list[str] | None) -> None:
        self.values[name] = without_secrets(name, self._counted(items))

    def merge(self, outcomes: Sequence[Values], cause: str) -> None:
        """What the outcomes disagree on becomes the gap `cause`."""
        self.values = {}
        for name in dict.fromkeys(name for outcome in outcomes for name in outcome):
            versions = [self._in(outcome, name) for outcome in outcomes]
            is_settled = all(version == versions[0] for version in versions)
            self.values[name] = versions[0] if is_settled else _blend([items or [] for items in versions], cause)

    def _counted(self, items: list[str] | None) -> list[str] | None:
        size = sum(len(item) + 1 for item in items or ())
        self._handled += size
        if size > MAX_VALUE_CHARACTERS or self._handled > MAX_HANDLED_CHARACTERS:
            raise TooLarge
        return items

    def _in(self, values: Values, name: str) -> list[str] | None:
        if name in values or name not in self._environment:
            return values.get(name)
        return [without_secrets(name, self._environment[name])]


def _blend(versions: list[list[str]], cause: str) -> list[str]:
    """A `KEY=VALUE` that only some versions hold keeps its key, so that the report can name it."""
    common = set.intersection(*map(set, versions))
    doubtful = [item for items in versions for item in items if item not in common]
    keys = [re.fullmatch(r"([+\w]+\.[\w.]+=)\S*", item) for item in doubtful]
    if not keys or not all(keys):
        return [*(item for item in versions[0] if item in common and "=" in item), cause]
    return [*(item for item in versions[0] if item in common), *dict.fromkeys(key[1] + cause for key in keys if key)]
