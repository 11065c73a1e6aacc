"""Defines the rows that every reader returns, and the functions that report errors in rows."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainer.errors import BadInput
from trainer.image_refs import ImageRef

MAX_ERRORS = 10
"""The maximum number of row errors in one report. An error in every row would otherwise flood the output."""


@dataclass(frozen=True, eq=False, slots=True)
class Record:
    """A row's values by column. A reader may return the same object for every duplicate of the row."""

    values: Mapping[str, Any]
    row: int
    """The index of the row's first occurrence in its file, from 0."""
    line: int | None = None
    images: tuple[ImageRef, ...] = ()
    """The row's images. They have been removed from `values`."""

    @property
    def location(self) -> str:
        return row_location(self.row, self.line)


MakeRecord = Callable[[dict[str, Any], int, int | None], Record]
"""Makes a record from a row's values, its index and its line number.

A reader calls it as soon as each row is parsed, so that the row's image bytes don't stay in memory.
"""


@dataclass(frozen=True)
class Table:
    """The rows of one file, in the order in which they were written."""

    rows: Sequence[Record]
    separator: str | None = None
    """The cell separator of a CSV file, or None for other formats. CSV cells are always text, even numeric ones."""
    fills_structs: bool = False
    """Whether the format pads each struct with nulls for the fields that only other rows have, as Parquet does."""


def row_location(row: int, line: int | None) -> str:
    return f"row {row} (counted from 0)" if line is None else f"row {row} (line {line})"


def limit_errors(errors: Sequence[str]) -> list[str]:
    """Returns the first `MAX_ERRORS` errors, followed by a count of the rest."""
    if len(errors) <= MAX_ERRORS:
        return list(errors)
    return [*errors[:MAX_ERRORS], f"and {len(errors) - MAX_ERRORS:,} more rows with errors"]


def raise_any(errors: Sequence[str], prefix: str = "") -> None:
    """Raises BadInput if there are errors, with `prefix` before each."""
    if errors:
        raise BadInput(*(prefix + message for message in limit_errors(errors)))


def as_fields(value: Any, name: str) -> dict[str, Any]:
    """Returns a struct as a dict. The value may also be JSON text, which is how a CSV cell holds a struct."""
    if value in (None, ""):
        return {}
    try:
        fields = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ValueError(f"`{name}` must be a struct or a JSON object, not {excerpt(value)}")
    return fields


def without_nulls(value: Any) -> Any:
    """Removes the null fields from a Parquet value at every depth, and converts maps (lists of pairs) to dicts."""
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = dict(value)
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def excerpt(value: Any) -> str:
    """Returns a value's repr, shortened to fit in an error message."""
    text = repr(value[:100] if isinstance(value, str) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."
