"""Builds a comparison's table, and formats it for the terminal or as CSV."""

import csv
import io
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table
from rich.text import Text

from runner.report.comparison import MAX_NAMED, Comparison, title_of
from runner.report.rows import Row
from runner.report.significance import paired_notes
from runner.report.text import escape_formula, one_line

NO_VALUE = "-"

_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?")
_POINT = re.compile(r"[^,=/]+=[^,]*(,[^,=]+=[^,]*)*")
"""Matches the name of a sweep's point, such as `lr=1e-06,seed=2`."""


@dataclass(frozen=True)
class Column:
    title: str
    cells: Sequence[str]
    """One cell for each of the comparison's rows."""
    is_numeric: bool = False
    metric: str | None = None


def naming_columns(comparison: Comparison) -> list[Column]:
    """Returns the columns that identify the rows: the run's name, and the settings that differ.

    The name is left out if it would only repeat the settings. That happens in a sweep, whose points have names such as
    `lr=1e-06`.
    """
    rows = comparison.rows
    settings = [Column(key, [row.settings[key] or NO_VALUE for row in rows]) for key in rows[0].settings]
    trained = [row for row in rows if not row.is_baseline]
    settings_are_unique = len({tuple(row.settings.values()) for row in trained}) == len(trained)
    if settings and settings_are_unique and all(_POINT.fullmatch(run.name) for row in trained for run in row.runs):
        first = [row.name if row.is_baseline else cell for row, cell in zip(rows, settings[0].cells, strict=True)]
        return [Column(settings[0].title, first), *settings[1:]]
    return [Column("run", [row.name for row in rows]), *settings]


def row_labels(comparison: Comparison, rename: Callable[[str], str] = str) -> list[str]:
    """Returns the label of each row, for a legend or a sentence.

    A setting appears as KEY=VALUE. If `rename` maps the value to a display name, only that name appears.
    """
    first, *_ = columns = naming_columns(comparison)

    def part(column: Column, rank: int) -> str:
        value = column.cells[rank]
        return rename(value) if rename(value) != value else f"{rename(column.title)}={value}"

    return [
        rename(
            first.cells[rank]
            if first.title == "run" or row.is_baseline
            else ", ".join(part(column, rank) for column in columns)
        )
        for rank, row in enumerate(comparison.rows)
    ]


def all_notes(comparison: Comparison) -> list[str]:
    """Returns the notes under the table: how the numbers were computed, paired intervals, best checkpoints, caveats."""
    best = [(run, run.status.best) for run in comparison.rows[0].runs[:MAX_NAMED] if not run.is_baseline]
    checkpoints = [f"The best checkpoint of {run.name} is {found}." for run, found in best if found]
    paired = paired_notes(comparison, row_labels(comparison))
    return [*comparison.method_notes(), *paired, *checkpoints, *comparison.run_notes()]


def columns_of(comparison: Comparison) -> list[Column]:
    """Returns all the columns of the table, in order."""
    rows, step = comparison.rows, comparison.step
    columns = naming_columns(comparison)
    if any(len(row.runs) > 1 for row in rows):
        columns.append(Column("seeds", [_seeds(comparison, row) for row in rows], is_numeric=True))
    if comparison.at_best:
        columns.append(Column("step", [_steps(comparison, row) for row in rows], is_numeric=True))
    for metric in comparison.metrics if step is not None else ():
        columns.append(Column(title_of(metric), [_cell(comparison, row, metric) for row in rows], True, metric))
    return [*columns, Column("state", [row.states for row in rows])]


def print_table(comparison: Comparison) -> None:
    table, columns = Table(box=None, pad_edge=False), columns_of(comparison)
    table.add_column(no_wrap=True)
    for column in columns:
        title = Text(one_line(column.title))
        table.add_column(title, justify="right" if column.is_numeric else "left", overflow="fold")
    for index, row in enumerate(comparison.rows):
        is_best = row in comparison.best
        cells = (Text(one_line(column.cells[index])) for column in columns)
        table.add_row("best" if is_best else "", *cells, style="bold green" if is_best else None)
    print(one_line(comparison.headline), end="\n\n")
    # When the output is piped, rows are never wrapped.
    Console(width=None if sys.stdout.isatty() else 10**6).print(table)
    if notes := all_notes(comparison):
        print("", *map(one_line, notes), sep="\n")


def csv_text(comparison: Comparison) -> str:
    """Returns the table as CSV, in full precision, with separate columns for each metric's mean, std and count."""
    rows, step = comparison.rows, comparison.step
    titles = [f"{metric} {part}" for metric in comparison.metrics for part in ("mean", "std", "n")]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(escape_formula, ["run", *rows[0].settings, "seeds", "step", *titles, "best", "state"]))
    for row in rows:
        values: list[float | None] = []
        for metric in comparison.metrics:
            summary = comparison.summary(row, metric)
            values += [summary.mean, summary.std, summary.runs] if summary else [None, None, 0]
        settings = (value if _NUMBER.fullmatch(value) else escape_formula(value) for value in row.settings.values())
        at = _steps(comparison, row) if comparison.at_best else step
        is_best = str(row in comparison.best).lower()
        writer.writerow([escape_formula(row.name), *settings, len(row.runs), at, *values, is_best, row.states])
    return text.getvalue()


def _cell(comparison: Comparison, row: Row, metric: str) -> str:
    """Returns the text of a metric's cell. It ends in `(n=N)` if fewer runs have this metric than the first metric."""
    summary, first = comparison.summary(row, metric), comparison.summary(row, comparison.metrics[0])
    if summary is None:
        return NO_VALUE
    return f"{summary} (n={summary.runs})" if first and summary.runs < first.runs else str(summary)


def _steps(comparison: Comparison, row: Row) -> str:
    steps = [comparison.step_of(run) for run in row.runs]
    return ", ".join(NO_VALUE if step is None else str(step) for step in (steps if len(set(steps)) > 1 else steps[:1]))


def _seeds(comparison: Comparison, row: Row) -> str:
    measured = sum(comparison.step_of(run) in run.curve(comparison.metrics[0]) for run in row.runs)
    return str(measured) if measured == len(row.runs) else f"{measured} of {len(row.runs)}"
