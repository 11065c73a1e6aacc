"""Reads what a comparison needs from each run's folder."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.host.attempts import Attempt, read_attempts
from runner.report.settings import Settings, read_contents, run_settings
from runner.runs.status import Status, read_statuses
from trainer.errors import BadInput
from trainer.run.evaluations import Result, read_results
from trainer.run.folder import RunFolder
from trainer.run.history import is_finite_number, read_metrics

Curve = Mapping[int, float]
"""The values of one metric, by step."""


@dataclass(frozen=True, eq=False)
class Run:
    """The settings, metrics and history of one run."""

    name: str
    """A name that is unique among the compared runs."""
    status: Status
    settings: Settings
    curves: Mapping[str, Curve]
    """A curve for every logged metric. The curves of metrics that were not requested are empty."""
    attempts: Sequence[Attempt]
    changes: Sequence[tuple[int, str]]
    """The changes to the run's settings, data or code that the user accepted, each as (step, description)."""
    is_baseline: bool
    """Whether this is a baseline: a model that `eval --model` scored, with no training. A baseline's scores are stored
    at step 0, and are shown even when the report compares the other runs at a later step."""
    evaluated: Mapping[str, Mapping[str, Any]]
    """For each data set that the run was evaluated on, the settings of that evaluation."""

    def curve(self, metric: str) -> Curve:
        return self.curves.get(metric, {})

    @property
    def restart_steps(self) -> list[int]:
        return [attempt.start_step for attempt in self.attempts[1:]]


def read_runs(folders: Sequence[RunFolder], is_wanted: Callable[[str], bool]) -> tuple[list[Run], list[str]]:
    """Returns the runs that could be read, and a note on each run that couldn't. A folder given twice is read once.

    Values are loaded only for the metrics whose names satisfy `is_wanted`. Raises `BadInput` if no run can be read.
    """
    folders = list({folder.path.resolve(): folder for folder in folders}.values())
    runs, problems, read = [], {}, functools.cache(read_contents)
    for name, status in zip(_names([folder.path for folder in folders]), read_statuses(folders), strict=True):
        folder = status.run
        try:
            record, results = folder.read_record(), list(read_results(folder))
            changes = [(entry["step"], text) for entry in record["changes"] for text in entry["changes"]]
            curves, evaluated = _curves(folder, results, is_wanted), {result.set: result.settings for result in results}
            history = (read_attempts(folder), changes, record.get("is_baseline", False), evaluated)
            runs.append(Run(name, status, run_settings(folder, read), curves, *history))
        except (BadInput, OSError) as error:
            problems[name] = "; ".join(str(error).splitlines())
    if not runs:
        raise BadInput(*problems.values())
    return runs, [f"{name} is left out: {problem}" for name, problem in problems.items()]


def _curves(
    folder: RunFolder, results: Sequence[Result], is_wanted: Callable[[str], bool]
) -> dict[str, dict[int, float]]:
    """Returns a run's curves, from its evaluations and `metrics.jsonl`. If both have a value, `metrics.jsonl` wins."""
    curves: dict[str, dict[int, float]] = {}
    wanted: list[str] = []
    for step, metrics in itertools.chain(((result.step, result.metrics) for result in results), read_metrics(folder)):
        for name in sorted(metrics.keys() - curves.keys()):
            curves[name] = {}
            wanted += [name] if is_wanted(name) else []
        for name in wanted:
            if is_finite_number(metrics.get(name)):
                curves[name][step] = metrics[name]
    return curves


def _names(paths: Sequence[Path]) -> list[str]:
    """Returns the folders' names, with as many parent folders as are needed to make them unique."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [str(Path(*path.parts[-depth:])) for path in paths]
