"""Collects a run's validation scores from training and from evaluations, and finds its best checkpoint."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass

from trainer.config.yaml_io import read_yaml
from trainer.errors import BadInput
from trainer.run.evaluations import read_results
from trainer.run.folder import RunFolder, checkpoint_order
from trainer.run.history import is_finite_number, merit, read_metrics

CORE = "val-core/"


@dataclass(frozen=True)
class Best:
    """The best of the checkpoints that the run has kept, by one metric."""

    step: int
    metric: str
    value: float
    better_step: int | None
    """Another step that scored better but has no checkpoint, if there is one."""

    def __str__(self) -> str:
        lost = "" if self.better_step is None else f" (step {self.better_step} scored better, but was not kept)"
        return f"step {self.step}, where {self.metric} is {self.value:.3f}{lost}"


def read_scores(run: RunFolder) -> dict[str, dict[int, float]]:
    """Returns the values of each `val-core/` metric, by step.

    If a step has a value from both validation during training and an evaluation job, the validation's value is used.
    """
    scores: dict[str, dict[int, float]] = defaultdict(dict)
    lines = [*((result.step, result.metrics) for result in read_results(run)), *read_metrics(run, CORE)]
    for step, metrics in lines:
        for name, value in metrics.items():
            if name.startswith(CORE) and is_finite_number(value):
                scores[name][step] = value
    return dict(scores)


def ranking_metric(run: RunFolder, names: list[str]) -> str | None:
    """Returns the metric among `names` by which the run's checkpoints are ranked.

    This is the metric that `checkpoint.keep_best` names, if it is among them, and otherwise the mean accuracy or the
    loss of the first validation set. The sets in the run's config come before the sets that only `eval` has scored.
    """
    sets: list[str] = []
    with contextlib.suppress(BadInput, KeyError, TypeError):
        config = read_yaml(run.config_file)
        if (kept := config["checkpoint"]["keep_best"]) in names:
            return str(kept)
        sets = [*config["validation"]["sets"], *config["validation"].get("loss_sets", ())]
    ranked = [name for name in sorted(names) if "/acc/mean@" in name or name.endswith("/loss")]
    own = [name for set_name in sets for name in ranked if name.split("/")[1] == set_name]
    return next(iter(own or ranked), None)


def find_best(run: RunFolder) -> Best | None:
    """Returns the best checkpoint, or None if no checkpoint has a score. The earliest one wins a tie."""
    # A checkpoint with a serial number, such as `step-000012-1`, is left out. It may be from mid-step, so its weights
    # may differ from those that were scored at its step.
    kept = {step for step, serial in map(checkpoint_order, run.checkpoint_paths()) if step and not serial}
    scores = read_scores(run) if kept else {}
    usable = [name for name, by_step in scores.items() if kept & by_step.keys()]
    if not usable or (metric := ranking_metric(run, usable)) is None:
        return None
    merits = {step: merit(metric, value) for step, value in sorted(scores[metric].items()) if step}
    step, overall = (max(steps, key=merits.__getitem__) for steps in (sorted(kept & merits.keys()), merits))
    return Best(step, metric, scores[metric][step], overall if merits[overall] > merits[step] else None)
