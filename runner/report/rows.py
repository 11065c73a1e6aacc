"""Builds the rows of a report. A row holds the runs that differ only in their seed, and averages their metrics."""

import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from runner.job.schema import Site
from runner.report.runs import Run
from runner.report.settings import Setting, differing
from runner.report.text import format_number
from trainer.run.identity import MUTABLE_KEYS

SEED = "seed"
ENVIRONMENT_KEYS = ("env", "setup", "container.image", "container.setup")
"""The job's keys that may affect results, because they set the software and environment variables on the node."""


@dataclass(frozen=True)
class Summary:
    """The mean of one metric over the runs of a row."""

    mean: float
    std: float | None
    """The sample standard deviation, or None for a single run."""
    runs: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Summary":
        mean = fmean(values)
        squares = sum((value - mean) * (value - mean) for value in values)
        return cls(mean, math.sqrt(squares / (len(values) - 1)) if len(values) > 1 else None, len(values))

    def __str__(self) -> str:
        return format_number(self.mean) + ("" if self.std is None else f" ± {format_number(self.std)}")


@dataclass(frozen=True, eq=False)
class Row:
    """One row of the report: the runs of one experiment, with different seeds."""

    runs: Sequence[Run]
    settings: Mapping[str, str]
    """The settings that differ between the compared runs, with this row's value for each. The seed is left out."""

    @property
    def name(self) -> str:
        """The names of the row's runs, without their `seed=N` parts."""
        return _join(re.sub(rf"(?<![^/]){SEED}=\d+,|,{SEED}=\d+", "", run.name) for run in self.runs)

    @property
    def states(self) -> str:
        counts = Counter(run.status.state for run in self.runs)
        return ", ".join(state if len(counts) == 1 else f"{number} {state}" for state, number in counts.items())

    @property
    def is_baseline(self) -> bool:
        return self.runs[0].is_baseline


def make_rows(runs: Sequence[Run]) -> list[Row]:
    """Returns the rows of the trained runs, followed by the rows of the baselines.

    A baseline is a model that `eval --model` scored. It was not trained, so the settings in its row are left empty.
    """
    rows = _group_by_experiment([run for run in runs if not run.is_baseline])
    models = _split([run for run in runs if run.is_baseline], lambda run: run.settings.get("model.path"))
    groups = [part for group in models for part in ([[run] for run in group] if _repeats_a_seed(group) else [group])]
    return [*rows, *(Row(group, dict.fromkeys(rows[0].settings if rows else (), "")) for group in groups)]


def _group_by_experiment(runs: Sequence[Run]) -> list[Row]:
    """Groups the runs into rows, such that no row has the same seed twice.

    Runs are first grouped only by the settings that affect results. So a run that was resumed on different resources
    still shares a row with the other seeds of its experiment. If a group has the same seed twice, it is split by more
    and more of the other settings: first by the training, software and resource keys, then also by the logging and
    checkpoint keys, and then by all keys. If a seed still repeats, the group is split into single runs.
    """
    differences = differing([run.settings for run in runs])
    keys = [key for key in differences if key != SEED]
    values = {run: {key: differences[key][index] for key in keys} for index, run in enumerate(runs)}
    training_keys = [key for key in keys if not _is_job_key(key) or _is_under(key, (*ENVIRONMENT_KEYS, "resources"))]
    main_keys = [key for key in training_keys if not _is_under(key, ("logging", "checkpoint"))]
    tiers = (main_keys, training_keys, keys)

    def values_of(run: Run, chosen: Iterable[str]) -> tuple[str | None, ...]:
        return tuple(values[run][key] for key in chosen)

    groups = _split(runs, lambda run: values_of(run, (key for key in keys if _affects_results(key, run))))
    for tier in tiers:
        label = functools.partial(values_of, chosen=tier)
        groups = [part for group in groups for part in (_split(group, label) if _repeats_a_seed(group) else [group])]
    groups = [part for group in groups for part in ([[run] for run in group] if _repeats_a_seed(group) else [group])]
    # The table's columns are the keys of the first tier that tells all the rows apart.
    shown = next((tier for tier in tiers if len({values_of(group[0], tier) for group in groups}) == len(groups)), keys)
    return [Row(group, {key: _join(values[run][key] for run in group) for key in shown}) for group in groups]


def _split(runs: Sequence[Run], label: Callable[[Run], Hashable]) -> list[list[Run]]:
    by_label = defaultdict(list)
    for run in runs:
        by_label[label(run)].append(run)
    return list(by_label.values())


def _is_under(key: str, sections: Iterable[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def _is_job_key(key: str) -> bool:
    return key.partition(".")[0] in Site.model_fields


def _affects_results(key: str, run: Run) -> bool:
    """Returns whether the key affects the run's metrics at a given step."""
    if key in ("trainer.steps", "trainer.data_epochs"):
        # A run's length affects a given step only if the learning rate schedule is not constant.
        return run.settings.get("optim.schedule") != Setting("constant")
    if _is_under(key, (*ENVIRONMENT_KEYS, "validation.sets")):
        return True
    return not _is_job_key(key) and not _is_under(key, MUTABLE_KEYS)


def _repeats_a_seed(runs: Sequence[Run]) -> bool:
    return len({run.settings.get(SEED) for run in runs}) < len(runs)


def _join(texts: Iterable[str | None]) -> str:
    return " | ".join(dict.fromkeys(text for text in texts if text is not None))
