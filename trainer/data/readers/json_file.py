"""Reads JSON Lines and JSON. The content decides which of the two a file is, because suffixes are often wrong."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from trainer.data.columns import ColumnFilter, ColumnSpec, columns_found
from trainer.data.records import MakeRecord, Record, Table, excerpt, raise_any, row_location
from trainer.errors import BadInput

_SPACE = re.compile(r"\s*")
_WHOLE_OBJECT = re.compile(r"\s*\{.*\}\s*", re.DOTALL)


def read_json(lines: Iterator[str], spec: ColumnSpec, ignored: ColumnFilter, make_record: MakeRecord) -> Table:
    """Reads a JSON file. Lines that differ only in the ignored columns share the first such line's Record."""
    head: list[str] = []
    non_blank: list[str] = []
    for line in lines:
        head.append(line)
        if line.strip():
            non_blank.append(line)
        if len(non_blank) == 2:
            break
    all_lines = itertools.chain(head, lines)
    # The file is JSON Lines if either of its first two non-blank lines is a whole object. Looking at the second line
    # lets most files with a broken first line still be read line by line, so that all their bad lines are reported.
    if len(non_blank) == 2 and (_WHOLE_OBJECT.fullmatch(non_blank[0]) or _are_rows(*non_blank)):
        return Table(_read_lines(all_lines, ignored, make_record))
    return Table(_read_document("".join(all_lines), spec, make_record))


def _are_rows(first: str, second: str) -> bool:
    """Returns whether the second line is a complete object, and the first has no `[` that may open a list."""
    return "[" not in first and bool(_WHOLE_OBJECT.fullmatch(second))


def _read_lines(lines: Iterable[str], ignored: ColumnFilter, make_record: MakeRecord) -> list[Record]:
    """Parses JSON Lines. Repeated rows share one Record, and an exact copy of that Record's line is not parsed."""
    rows: list[Record] = []
    errors: list[str] = []
    by_line: dict[bytes, Record] = {}
    by_content: dict[bytes, Record] = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        digest = hashlib.sha256(line.encode()).digest()
        row = len(rows) + len(errors)
        try:
            if (record := by_line.get(digest)) is None:
                values = _as_row(_DECODER.decode(line.rstrip()))
                content = hashlib.sha256(repr(_compared(values, ignored)).encode()).digest()
                if (record := by_content.get(content)) is None:
                    record = by_line[digest] = by_content[content] = make_record(values, row, number)
            rows.append(record)
        except (ValueError, RecursionError) as error:
            errors.append(f"{row_location(row, number)}: {_describe_error(error)}")
    raise_any(errors)
    return rows


def _compared(values: dict[str, Any], ignored: ColumnFilter) -> dict[str, Any]:
    """Returns a row without the ignored columns. An ignored column is top-level, or a field of a top-level struct."""
    return {
        name: {field: item for field, item in value.items() if not ignored((name, field))}
        if isinstance(value, dict)
        else value
        for name, value in values.items()
        if not ignored((name,))
    }


def _read_document(text: str, spec: ColumnSpec, make_record: MakeRecord) -> list[Record]:
    """Parses JSON that holds a list of rows, an object around such a list, or several values in sequence."""
    documents = list(_documents(text))
    if len(documents) == 1:
        documents = [_unwrapped(documents[0], spec)]
    items = (item for value in documents for item in (value if isinstance(value, list) else [value]))
    rows, errors = [], []
    for row, item in enumerate(items):
        try:
            rows.append(make_record(_as_row(item), row, None))
        except ValueError as error:
            errors.append(f"{row_location(row, None)}: {error}")
    raise_any(errors)
    return rows


def _documents(text: str) -> Iterator[Any]:
    """Yields each top-level JSON value in the text. `jq`, for example, writes several in sequence."""
    position = 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        try:
            value, position = _DECODER.raw_decode(text, space.end())
        except (ValueError, RecursionError) as error:
            line = f"line {error.lineno}: " if isinstance(error, json.JSONDecodeError) else ""
            raise BadInput(line + _describe_error(error)) from None
        yield value


def _unwrapped(document: Any, spec: ColumnSpec) -> Any:
    """Returns the list of rows inside a wrapper such as `{"data": [...]}`, or else the document unchanged.

    An object that has a prompt column is a row, and not a wrapper.
    """
    prompt_root = (spec.prompt or "").partition(".")[0]
    if not isinstance(document, dict) or any(spec.is_prompt(name) or name == prompt_root for name in document):
        return document
    lists = [
        name for name, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if len(lists) > 1:
        raise BadInput(f"holds several lists of rows; save each in a file of its own; {columns_found(lists)}")
    return document[lists[0]] if lists else document


def _as_row(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f'expected an object such as {{"question": ..., "answer": ...}}, not {excerpt(value)}')
    return value


def _describe_error(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "nested too deeply to read"
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    hint = "; write each backslash twice" if "escape" in error.msg else ""
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
    return f"not valid JSON at column {error.colno}, near {near!r}: {error.msg.removesuffix(' at')}{hint}"


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object, and raises ValueError if a key occurs twice with different values."""
    values: dict[str, Any] = {}
    for name, value in pairs:
        if values.setdefault(name, value) is not value and values[name] != value:
            raise ValueError(f"{name!r} is given twice in one object; keep one")
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
