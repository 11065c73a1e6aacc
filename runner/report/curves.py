"""Computes the curves for a report's charts, its figure and the CSV file of `--curves`.

A row of the report holds the runs that differ only in their seed. Its curve is the mean over those runs, with a band of
one standard deviation.
"""

import csv
import io
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from runner.report.rows import Row, Summary
from runner.report.runs import Curve, Run
from runner.report.text import escape_formula
from trainer.errors import BadInput

TOKENS, THROUGHPUT, SECONDS = "perf/total_num_tokens", "perf/throughput", "timing_s/step"


def _device_hours(run: Run) -> Curve:
    # The throughput is in tokens per second per device, so tokens / throughput is device-seconds. This is also correct
    # for a run that was resumed on a different number of devices.
    tokens = run.curve(TOKENS)
    return {step: tokens[step] / rate / 3600 for step, rate in run.curve(THROUGHPUT).items() if rate and step in tokens}


COSTS: dict[str, tuple[str, Callable[[Run], Curve]]] = {
    "tokens": ("training tokens", lambda run: run.curve(TOKENS)),
    "hours": ("training hours", lambda run: {step: value / 3600 for step, value in run.curve(SECONDS).items()}),
    "device-hours": ("device-hours", _device_hours),
}
"""For each x axis other than `steps`: its title, and a function that returns how much each step of a run adds to x."""


@dataclass(frozen=True)
class Point:
    step: int
    x: float
    summary: Summary


@dataclass(frozen=True)
class CurveStyle:
    x_axis: str = "steps"
    window: int = 1
    """The number of steps that the moving average spans."""

    @property
    def x_title(self) -> str:
        return COSTS[self.x_axis][0] if self.x_axis in COSTS else "step"

    def points(self, row: Row, metric: str) -> list[Point]:
        """Returns the mean and standard deviation at each step, over the row's runs that have a value there.

        Each run is smoothed first, so the band shows how the smoothed runs differ.
        """
        curves = [(self._positions(run), self._smoothed(run.curve(metric))) for run in row.runs if run.curve(metric)]
        points = []
        for step in sorted({step for _, curve in curves for step in curve}):
            having = [(position(step), curve[step]) for position, curve in curves if step in curve]
            x = sum(x for x, _ in having) / len(having)
            points.append(Point(step, x, Summary.of([value for _, value in having])))
        return points

    def _smoothed(self, curve: Curve) -> Curve:
        """Returns the moving average of a curve: at each step, the mean of its values in the last `window` steps."""
        if self.window == 1:
            return curve
        steps = sorted(curve)
        values, firsts = (
            np.array([curve[step] for step in steps]),
            np.searchsorted(steps, np.add(steps, 1 - self.window)),
        )
        return {step: float(values[firsts[index] : index + 1].mean()) for index, step in enumerate(steps)}

    def _positions(self, run: Run) -> Callable[[int], float]:
        """Returns the function that gives a step's place on the x axis."""
        if self.x_axis not in COSTS:
            return float
        costs = sorted(COSTS[self.x_axis][1](run).items())
        if not costs and run.status.step:
            raise BadInput(f"--x: {run.name} has not logged its {self.x_axis}")
        steps, totals = [0, *(step for step, _ in costs)], [0.0, *itertools.accumulate(cost for _, cost in costs)]
        return lambda step: float(np.interp(step, steps, totals))


def curves_csv(rows: Sequence[Row], labels: Sequence[str], metrics: Sequence[str], style: CurveStyle) -> str:
    """Returns the plotted points as CSV, with one line for each combination of report row, metric and step."""
    text, has_x = io.StringIO(), style.x_axis in COSTS
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["run", "metric", "step", *[style.x_axis] * has_x, "mean", "std", "n"])
    for (row, label), metric in itertools.product(zip(rows, labels, strict=True), metrics):
        for point in style.points(row, metric):
            values = (point.step, *[point.x] * has_x, point.summary.mean, point.summary.std, point.summary.runs)
            writer.writerow([escape_formula(label), escape_formula(metric), *values])
    return text.getvalue()
