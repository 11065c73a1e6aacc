"""What a line of the mapping consists of."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Near:
    """A value that trains otherwise than verl would. The difference is reported for the line's first key."""

    value: Any
    difference: str


@dataclass(frozen=True)
class Noted:
    """A value that is most likely right, with what the user should know about it."""

    value: Any
    note: str


class Unusable(Exception):
    """Nothing can stand in for the value. Holds the reason."""


class AnyBut:
    """Holds all values except these."""

    def __init__(self, *values: Any) -> None:
        self._values = values

    def __contains__(self, value: object) -> bool:
        return value not in self._values


def same(value: Any) -> Any:
    return value


class Line:
    def __init__(
        self,
        target: str,
        *sources: str,
        by: Callable[..., Any] = same,
        when: Mapping[str, Container[Any]] | None = None,
        gaps: Callable[[str], str] | None = None,
    ) -> None:
        """`by` makes Baton's `target` from the values of verl's `sources`, which must fit its annotations; None sets
        nothing. verl looks at the sources only `when` each of those keys has one of its values. `gaps` makes a text
        with unknown parts usable.
        """
        self.target, self.sources, self.by, self.when, self.gaps = target, sources, by, when or {}, gaps
