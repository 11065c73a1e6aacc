"""Reads CSV and TSV as spreadsheets save them: with any common separator, titles above the header, and empty rows."""

import csv
import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from trainer.data.columns import ColumnFilter, ColumnSpec, columns_found, normalize_name
from trainer.data.records import MakeRecord, Record, Table, excerpt, raise_any, row_location
from trainer.errors import BadInput

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES = 50
HEADER_WITHIN_CHARACTERS = 2**18
MAX_COLUMNS = 20_000
"""The limit on a file's columns. It is higher than any spreadsheet's own limit."""
MAX_CELL_CHARACTERS = 2**31 - 1
TOTAL_LABELS = ("total", "totals", "grand total", "subtotal", "sum", "average")

_QUOTED_CELL = re.compile(r'"[^"]*(""[^"]*)*"')


def read_csv(
    open_lines: Callable[[], Iterator[str]], spec: ColumnSpec, ignored: ColumnFilter, make_record: MakeRecord
) -> Table:
    """Reads a CSV file. Rows that differ only in the ignored columns share one Record, that of the first."""
    # The csv module's default limit on a cell, 128 KiB, is too small for long prompts. The module has no limit per
    # reader, so this raises the limit for the whole process.
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    lines = open_lines()
    head = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    if not any(line.strip() for line in head):
        raise BadInput(f"no header in the first {HEADER_WITHIN_LINES} lines, which are blank")
    index, separator = _find_header(head, spec)
    names = _column_names(_cells(head[index], separator))
    body = itertools.chain(head[index + 1 :], lines)
    is_plain = separator == "\t" and _is_plain_tsv(head[index], itertools.islice(open_lines(), index + 1, None))
    quoting: Any = csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting)
    return Table(_read_rows(reader, index + 1, names, spec, ignored, make_record), separator)


def _is_plain_tsv(header: str, lines: Iterable[str]) -> bool:
    """Returns whether a TSV file's quotation marks are ordinary text.

    That is the case if each line is a whole row, and some cell starts with a quotation mark but is not validly quoted.
    """
    if '"' in header:
        return False
    tabs, has_stray_quote = header.rstrip().count("\t"), False
    for line in filter(str.strip, lines):
        if not line.rstrip().count("\t") <= tabs <= line.count("\t"):
            return False
        if '"' in line and not has_stray_quote:
            cells = map(str.strip, line.split("\t"))
            has_stray_quote = any(cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell) for cell in cells)
    return has_stray_quote


def _find_header(lines: Sequence[str], spec: ColumnSpec) -> tuple[int, str]:
    """Returns the index of the header line, and the separator.

    Every separator is tried on each of the first lines. The best split is one that yields the names of a prompt column
    and an answer column. Counting separators would not work, because prompts are full of commas and semicolons.
    """

    def rank(candidate: tuple[int, str]) -> tuple[bool, int, bool, int, int]:
        """Returns a sort key for a line and a separator, where higher is better.

        The key's items are, in order of priority:
        1. whether the line names a prompt or answer column, and is not inside a multi-line cell;
        2. how many of the two columns, prompt and answer, the line names;
        3. whether the line has several cells;
        4. how early the line comes, with blank lines last;
        5. the line's number of cells.
        """
        index, separator = candidate
        names = [cell for cell in _cells(lines[index][: HEADER_WITHIN_CHARACTERS * 8], separator) if cell]
        found = any(map(spec.is_prompt, names)) + any(map(spec.is_answer, names))
        # After an odd number of quotation marks, the line is part of a multi-line cell.
        is_within_cell = sum(line.count('"') for line in lines[:index]) % 2
        return bool(found and not is_within_cell), found, len(names) > 1, -index if names else -len(lines), len(names)

    starts = itertools.accumulate(map(len, lines[:-1]), initial=0)
    candidates = [index for index, start in enumerate(starts) if start <= HEADER_WITHIN_CHARACTERS]
    return max(itertools.product(candidates, SEPARATORS), key=rank)


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _column_names(header: Sequence[str]) -> list[str]:
    """Returns the header's column names. A blank name, such as that of pandas' index, becomes `Unnamed: N`."""
    names = _strip_trailing_empty(header)
    if len(names) > MAX_COLUMNS:
        raise BadInput(
            f"the header has {len(names):,} columns, and at most {MAX_COLUMNS:,} are read; give each prompt a row "
            f"of its own, and remove the columns that the reward doesn't need; {columns_found(names)}"
        )
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise BadInput(f"the header has {repeated[0]!r} twice; rename one; {columns_found(names)}")
    return [name or f"Unnamed: {index}" for index, name in enumerate(names)]


def _read_rows(
    reader: Any, lines_before: int, names: list[str], spec: ColumnSpec, ignored: ColumnFilter, make_record: MakeRecord
) -> list[Record]:
    """Parses the lines below the header. All bad rows are reported together."""
    rows: list[Record] = []
    errors: list[str] = []
    seen: dict[bytes, Record] = {}
    header = [normalize_name(name) for name in names if not name.startswith("Unnamed: ")]
    separator, is_compared = reader.dialect.delimiter, [not ignored((name,)) for name in names]
    while True:
        row, line = len(rows) + len(errors), lines_before + reader.line_num + 1
        try:
            cells = tuple(_strip_trailing_empty([cell.strip() for cell in next(reader)]))
        except StopIteration:
            break
        except csv.Error as error:
            errors.append(
                f"{row_location(row, line)}: a quotation mark is not closed, or text follows it ({error}); "
                "put the whole cell in double quotes, and write each quotation mark inside it twice"
            )
            continue
        if not cells or _is_header(cells, header):
            continue
        if len(cells) > len(names):
            errors.append(
                f"{row_location(row, line)}: {len(cells)} cells under {len(names)} columns, the last being "
                f"{excerpt(cells[-1])}; put a cell that holds {separator!r} in double quotes; "
                f"{columns_found(names)}"
            )
            continue
        if cells[0].rstrip(":").lower() in TOTAL_LABELS and spec.is_prompt(names[0]):
            errors.append(f"{row_location(row, line)}: {cells[0]!r} starts a sheet's row of totals; remove it")
            continue
        if (
            content := hashlib.sha256(repr(tuple(itertools.compress(cells, is_compared))).encode()).digest()
        ) not in seen:
            values = {name: cell or None for name, cell in itertools.zip_longest(names, cells)}
            # An empty column with no name is only the sheet's margin.
            filled = {name: cell for name, cell in values.items() if cell or not name.startswith("Unnamed: ")}
            seen[content] = make_record(filled, row, line)
        rows.append(seen[content])
    raise_any(errors)
    return rows


def _is_header(cells: Sequence[str], header: Sequence[str]) -> bool:
    """Returns whether a row repeats the header, as happens when files are concatenated."""
    filled = [cell for cell in cells if cell]
    return len(filled) == len(header) and all(
        len(cell) <= 2 * len(name) and normalize_name(cell) == name for cell, name in zip(filled, header, strict=True)
    )


def _strip_trailing_empty(cells: Sequence[str]) -> list[str]:
    kept = list(cells)
    while kept and not kept[-1]:
        kept.pop()
    return kept
