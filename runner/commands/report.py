"""The commands that inspect results: `report`, `diff` and `responses`.

They import `runner.report` lazily, so that the other commands start quickly.
"""

import contextlib
import os
import sys
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from runner.commands.arguments import SiteFile, site_output
from runner.job.plan import find_site
from runner.report.text import one_line
from runner.runs.registry import find_run, find_runs
from trainer.errors import BadInput, ErrorCollector
from trainer.run.folder import RunFolder, split_selection

DiffOperand = Annotated[
    str, typer.Argument(help="A run's folder or name, a job file or a config file.", show_default=False)
]

BEST_STEP = -1
"""The sentinel value for `--step best`."""


class XAxis(str, Enum):
    steps = "steps"
    tokens = "tokens"
    hours = "hours"
    device_hours = "device-hours"


def _step_or_best(text: str) -> int:
    if text == "best":
        return BEST_STEP
    with contextlib.suppress(ValueError):
        if int(text) >= 0:
            return int(text)
    raise BadInput(f"--step: expected the number of a step or `best`, found {text}")


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs or sweeps, by folder or name.")],
    metrics: Annotated[
        list[str] | None,
        typer.Option(
            "--metric",
            metavar="NAME",
            help="A metric from metrics.jsonl to show. May be repeated; the first one ranks the runs. "
            "By default validation accuracy, reward and response length.",
        ),
    ] = None,
    lowest: Annotated[
        bool, typer.Option("--lowest", help="Treat lower values of the first --metric as better.")
    ] = False,
    step: Annotated[
        int | None,
        typer.Option(
            parser=_step_or_best,
            metavar="N|best",
            help="The step to compare at, or `best` for each run's best step by the first metric. By default the last "
            "step that all runs have reached.",
        ),
    ] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the table as CSV.")] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write an HTML page with curves and sample responses.")
    ] = None,
    figure: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw each --metric in a PDF, SVG or PNG figure.")
    ] = None,
    latex: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the table as LaTeX.")] = None,
    curves: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the metrics' curves as CSV.")] = None,
    smooth: Annotated[
        int, typer.Option(min=1, metavar="N", help="Average each point of a curve over the last N steps.")
    ] = 1,
    x_axis: Annotated[XAxis, typer.Option("--x", help="The x axis of the curves.")] = XAxis.steps,
    width: Annotated[
        float,
        typer.Option(min=1.5, max=30, metavar="INCHES", help="The figure's width. The default fits a paper's column."),
    ] = 3.25,
    renames: Annotated[
        list[str] | None,
        typer.Option(
            "--rename",
            metavar="OLD=NEW",
            help="Show OLD as NEW in the figure, the curves and the LaTeX table. OLD is a run's name, a "
            "setting, a setting's value or a column's title. May be repeated.",
        ),
    ] = None,
    site: SiteFile = None,
) -> None:
    """Compare runs at the same step.

    Shows the settings that differ, the mean and standard deviation of each metric over seeds, and the best result.
    """
    from runner.report.comparison import compare
    from runner.report.curves import CurveStyle
    from runner.report.outputs import SUFFIXES, Outputs
    from runner.report.table import print_table

    errors, output, folders = ErrorCollector(), site_output(site), []
    for name in runs:
        with errors.gather():
            folders += find_runs(name, output)
    if lowest and not metrics:
        errors.add("--lowest: name the metric, as in --metric timing_s/step --lowest")
    given = {"csv": csv, "html": html, "figure": figure, "latex": latex, "curves": curves}
    files = {option: file for option, file in given.items() if file}
    for option, file in files.items():
        if message := _output_file_error(file, SUFFIXES[option]):
            errors.add(f"--{option}: {message}")
    if csv and curves and csv.resolve() == curves.resolve():
        errors.add("--curves: --csv writes the same file; give each option its own file")
    errors.raise_any()
    comparison = compare(folders, metrics or (), None if step == BEST_STEP else step, lowest, step == BEST_STEP)
    names = dict.fromkeys(Path(os.path.normpath(Path(name).absolute())).name for name in runs)
    title = ", ".join(names) if len(names) <= 4 else f"{len(folders)} runs"
    outputs = Outputs(comparison, title, CurveStyle(x_axis.value, smooth), bool(metrics), width, renames or ())
    # The files are written first, because a reader such as `head` may close the pipe while the table is printed.
    outputs.write(files)
    print_table(comparison)
    for file in files.values():
        print(one_line(f"Wrote {file}"))


def diff(a: DiffOperand, b: DiffOperand, site: SiteFile = None) -> None:
    """Show how the resolved settings of two runs, jobs or configs differ.

    Models, data and code are compared by their contents. If two runs were evaluated on the same sets, their scores are
    shown too. These are each set's latest scores, unless you give RUN:STEP or RUN:best.
    """
    from runner.report.evaluations import chosen_results, evaluation_differences
    from runner.report.settings import differing, file_settings, read_contents, run_settings

    errors, sides, results = ErrorCollector(), [], []
    for reference in (a, b):
        with errors.gather():
            file = Path(reference).expanduser()
            if file.is_file():
                sides.append(file_settings(file, find_site(site)))
            else:
                name, selection = split_selection(reference)
                sides.append(run_settings(run := _find_run_to_diff(name, site), read_contents))
                results.append(chosen_results(run, selection))
    errors.raise_any()
    differences = differing(sides)
    for key, (old, new) in differences.items():
        print(one_line(f"{key}: {old} -> {new}"))
    if not differences:
        print(f"Their {'configs and jobs' if all(side.has_job for side in sides) else 'configs'} are the same.")
    for line in evaluation_differences(*results) if len(results) == 2 else ():
        print(one_line(line))


def responses(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or name.", show_default=False)],
    step: Annotated[int | None, typer.Option(min=0, help="The step to show. By default the last one.")] = None,
    validation: Annotated[
        bool, typer.Option("--validation", help="Show the responses of validation and evaluations, not of training.")
    ] = False,
    set_name: Annotated[
        str | None, typer.Option("--set", metavar="NAME", help="Show only this validation or evaluation set.")
    ] = None,
    site: SiteFile = None,
) -> None:
    """Print the responses that were sampled at one step, each with its extracted answer and score."""
    from runner.report.responses import response_lines

    folder = find_run(run, site_output(site))
    is_held_out = validation or set_name is not None or (folder.evals.is_dir() and not folder.metrics_file.exists())
    for line in response_lines(
        folder, step, is_held_out, set_name, sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    ):
        print(line)


def _find_run_to_diff(reference: str, site: Path | None) -> RunFolder:
    """Returns the named run. If there is none and the name looks like a YAML file's, reports a missing file."""
    try:
        return find_run(reference, site_output(site))
    except BadInput:
        if reference.endswith((".yaml", ".yml")):
            raise BadInput(f"{reference}: no such file") from None
        raise


def _output_file_error(file: Path, suffixes: Sequence[str]) -> str | None:
    """Returns why `file` can't be written, or None if it can.

    The file must have one of `suffixes`. This guards against a forgotten value: the option would then take the next
    argument as its file name, and could overwrite a job file or one of a run's files.
    """
    if file.suffix.lower()[1:] not in suffixes or file.is_dir():
        return f"{file} is not a valid name for this file; give a file such as report.{' or .'.join(suffixes)}"
    if not (file.parent.is_dir() and os.access(file.parent, os.W_OK)):
        return f"{file.parent} is not a writable folder; create it, or choose another"
    return None
