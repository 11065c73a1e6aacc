"""Chooses the metrics and the step at which runs are compared, and ranks the rows of the report."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from runner.host.attempts import CANCELLED, FAILED, FINISHED
from runner.report.rows import SEED, Row, Summary, make_rows
from runner.report.runs import Run, read_runs
from runner.report.text import count
from trainer.errors import BadInput
from trainer.run.best import CORE, ranking_metric
from trainer.run.folder import RunFolder
from trainer.run.history import merit
from trainer.run.identity import differences

REWARD, LENGTH = "critic/score/mean", "response_length/mean"
SAMPLED_ENTROPY = "training/rollout_entropy"
ENTROPY, GAP = "actor/entropy", "training/rollout_log_probs_diff_mean"
EPISODES = {"episode/turns": "turns", "episode/tool_calls": "tool calls", "episode/tool_errors": "tool errors"}
LOSSES = {"actor/loss": "loss", "actor/teacher_kl": "teacher's KL"}
"""The losses by which runs are ranked if they have no reward, as in supervised training or distillation."""
TITLES = {REWARD: "reward", **LOSSES, LENGTH: "length", ENTROPY: "entropy", GAP: "log-prob gap", **EPISODES}
TITLES[SAMPLED_ENTROPY] = "entropy of all responses"
STABILITY = {
    "actor/grad_norm": "gradient norm",
    "actor/pg_clipfrac": "share of clipped tokens",
    "actor/ppo_kl": "KL to the old policy",
    "actor/reference_kl": "KL to the reference",
    "response_length/clip_ratio": "share of truncated responses",
}
TITLES |= STABILITY

MAX_NAMED = 3

_SHORTENED = re.compile(r"val-(?:core|aux)/(.+)/acc/(mean|pass|maj)@(\d+)(?:/mean)?")
_ACCURACY = re.compile(r"val-core/(.+)/acc/mean@(\d+)")


@dataclass(frozen=True)
class Comparison:
    """A set of runs, compared on some metrics at one step.

    The comparison is a table. Each row holds the runs that differ only in their seed.
    """

    runs: Sequence[Run]
    metrics: Sequence[str]
    """The metrics to show. The first one ranks the rows."""
    step: int | None
    """The step at which the runs are compared, or None if no run has logged the first metric yet."""
    lowest_is_best: bool
    left_out: Sequence[str] = ()
    """A note on each run whose files can't be read."""
    at_best: bool = False
    """Whether each run is compared at its own best step instead of at `step`."""

    def step_of(self, run: Run) -> int | None:
        return 0 if run.is_baseline else self._best_steps[run] if self.at_best else self.step

    def summary(self, row: Row, metric: str) -> Summary | None:
        """Returns the mean of `metric` over the row's runs, each at the step that `step_of` gives for it.

        Runs without a value at that step are left out. Returns None if no run has a value.
        """
        found = (run.curve(metric).get(step) for run in row.runs if (step := self.step_of(run)) is not None)
        values = [value for value in found if value is not None]
        return Summary.of(values) if values else None

    @cached_property
    def _best_steps(self) -> dict[Run, int | None]:
        """Each run's best step by the first metric.

        A step is a candidate only if the run logged all of the report's validation metrics there. Metrics that the run
        never logged after step 0 are ignored. If no step qualifies, all steps are candidates.
        """
        chosen = {}
        for run in self.runs:
            trained = ({step for step in run.curve(name) if step} for name in self.metrics if name.startswith("val-"))
            complete = set(run.curve(self.metrics[0])).intersection(*filter(None, trained))
            chosen[run] = self._best_among(run, complete or run.curve(self.metrics[0]))
        return chosen

    def _best_among(self, run: Run, steps: Iterable[int]) -> int | None:
        """Returns the step in `steps` with the best value of the first metric.

        Step 0 doesn't count. If several steps tie, the earliest is returned.
        """
        curve, sign = run.curve(self.metrics[0]), 1 if self.lowest_is_best else -1
        return min((step for step in steps if step), key=lambda step: (sign * curve[step], step), default=None)

    @cached_property
    def rows(self) -> list[Row]:
        """The rows of the table, best first."""
        return sorted(make_rows(self.runs), key=lambda row: (self._rank(row) is None, self._rank(row)))

    @cached_property
    def best(self) -> list[Row]:
        """The rows that tie for first place. The list is empty if all ranked rows tie, or only one row is ranked."""
        ranks = {row: rank for row in self.rows if (rank := self._rank(row)) is not None}
        first = min(ranks.values(), default=None)
        best = [row for row in ranks if ranks[row] == first]
        return best if len(best) < len(ranks) else []

    @property
    def headline(self) -> str:
        if self.step is None:
            return f"{count(len(self.runs), 'run')}, with no metrics yet."
        order = f"{'lowest' if self.lowest_is_best else 'highest'} {self.metrics[0]} first"
        where = "at their best steps" if self.at_best else f"at step {self.step}"
        return f"{count(len(self.runs), 'run')} {where}, {order}."

    def method_notes(self, rename: Callable[[str], str] = str) -> Iterator[str]:
        """Yields notes that explain how the table's numbers were computed."""
        if any(len(row.runs) > 1 for row in self.rows):
            yield "Values are the mean ± standard deviation over seeds."
        if self.at_best:
            yield (
                f"Each run is shown at the step of its best {rename(title_of(self.metrics[0]))}, so that column is "
                "biased in the run's favour. The run's other columns are taken from the same step."
            )

    def run_notes(self) -> Iterator[str]:
        """Yields notes on individual runs, for example that a run is unfinished or that its settings were changed."""
        last = {run: max(run.curve(self.metrics[0]), default=None) for run in self.runs}
        behind = [run for run in self.runs if self.step is not None and last[run] == self.step]
        if behind and not self.at_best and any(step and step > (self.step or 0) for step in last.values()):
            yield f"{_list_names(behind)}: no values after this step. Use --step to compare at another step."
        by_remark: dict[str, list[Run]] = {}
        for run in self.runs:
            for remark in self._remarks(run):
                by_remark.setdefault(remark, []).append(run)
        yield from (f"{_list_names(runs)}: {remark}" for remark, runs in by_remark.items())
        yield from self._unequal_evaluations()
        yield from self.left_out

    def _unequal_evaluations(self) -> Iterator[str]:
        """Yields a note for each evaluation set whose data or sampling settings differ between the runs."""
        for name in dict.fromkeys(metric.split("/")[1] for metric in self.metrics if metric.startswith("val-")):
            sides = [(run, run.evaluated[name]) for run in self.runs if name in run.evaluated]
            # Only the set's own settings are compared. The seed and keys such as `reward.function` belong to the run.
            own = [
                (run, {key: value for key, value in side.items() if "." not in key and key != SEED})
                for run, side in sides
            ]
            for run, changes in [(run, found) for run, side in own if (found := differences(own[0][1], side))][:1]:
                yield f"{own[0][0].name} and {run.name} were evaluated on {name} differently: {'; '.join(changes)}"

    def _remarks(self, run: Run) -> Iterator[str]:
        status = run.status
        step, curve = self.step_of(run), run.curve(self.metrics[0])
        is_left_out = self.step is not None and step not in curve
        if self.at_best and step and (best := self._best_among(run, curve)) and curve[best] != curve[step]:
            yield f"step {best} is better than step {step}, but has not been evaluated for every column"
        if self.at_best and step and status.best and status.best.step != step and not run.is_baseline:
            yield f"shown at step {step}, but its best checkpoint (`:best`) is at step {status.best.step}"
        if run.is_baseline:
            yield from [f"not evaluated for {title_of(self.metrics[0])}, so not in the ranking"] * is_left_out
        elif is_left_out or status.state != FINISHED:
            state = f"{status.state} at step {status.step}" if status.step else status.state
            reason = status.reason.partition("\n")[0]
            yield state + (", so not in the ranking" if is_left_out else "") + (f" ({reason})" if reason else "")
        yield from (warning.text for warning in status.warnings)
        yield from (f"changed after step {step}: {change}" for step, change in run.changes)

    def _rank(self, row: Row) -> float | None:
        """Returns the row's sort key, for which lower is better, or None if the row has no value at the step."""
        summary = self.summary(row, self.metrics[0])
        return None if summary is None else summary.mean * (1 if self.lowest_is_best else -1)


def compare(
    folders: Sequence[RunFolder], metrics: Sequence[str], step: int | None, lowest_is_best: bool, at_best: bool = False
) -> Comparison:
    """Reads the runs and returns their comparison.

    The step is chosen automatically if `step` is None, and the metrics are chosen automatically if `metrics` is empty.

    The default ranking metric is the first validation accuracy that the runs share, or else the reward. Runs without a
    reward are ranked by their loss.
    """
    wanted = {*metrics, *TITLES}
    runs, left_out = read_runs(
        folders, lambda name: name in wanted or name.startswith(("val-core/", "timing_s/", "perf/"))
    )
    known = sorted({name for run in runs for name in run.curves})
    if known and (unknown := [name for name in metrics if name not in known]):
        raise BadInput(*(f"--metric: no run has {name}; {_suggest_metric(name, known)}" for name in unknown))
    if at_best and not metrics:
        trained = next((run for run in runs if not run.is_baseline), runs[0])
        first = ranking_metric(trained.status.run, [name for name in trained.curves if name.startswith(CORE)])
        if first is None:
            raise BadInput("--step best: the runs have no validation scores to choose by; name a metric with --metric")
        metrics = [first, *accuracy_metrics(runs), REWARD, LENGTH]
    # `merit` negates a loss, so a validation loss ranks lowest first even without `--lowest`.
    if metrics and metrics[0].startswith(CORE) and merit(metrics[0], 1) < 0:
        lowest_is_best = True
    if not metrics:
        defaults = [*accuracy_metrics(runs), REWARD, LENGTH]
        metrics = [next((name for name in defaults[:-2] if _is_shared(runs, name, step)), REWARD), *defaults]
        has_reward = any(value for run in runs for value in run.curve(REWARD).values())
        if metrics[0] == REWARD and not has_reward and (losses := [name for name in LOSSES if name in known]):
            metrics, lowest_is_best = [*losses, LENGTH], True
    steps = sorted({logged for run in runs for logged in run.curve(metrics[0])})
    if step is not None and step not in steps:
        raise BadInput(f"--step: no run has {metrics[0]} at step {step}; {nearest_steps(step, steps)}")
    step = _comparison_step(runs, metrics[0]) if step is None else step
    return Comparison(runs, list(dict.fromkeys(metrics)), step, lowest_is_best, left_out, at_best)


def accuracy_metrics(runs: Sequence[Run]) -> list[str]:
    return sorted({name for run in runs for name in run.curves if _ACCURACY.fullmatch(name)})


def title_of(metric: str) -> str:
    """Returns the short name of a metric, for a column or a chart."""
    match = _SHORTENED.fullmatch(metric)
    return f"{match[1]} {match[2].replace('mean', 'acc')}@{match[3]}" if match else TITLES.get(metric, metric)


def nearest_steps(step: int, steps: Sequence[int]) -> str:
    """Returns a phrase for an error message that lists the available steps closest to `step`."""
    near = sorted(sorted(steps, key=lambda other: abs(other - step))[:5])
    return f"the nearest steps are {', '.join(map(str, near))}" if near else "there are none yet"


def _contenders(runs: Sequence[Run], metric: str) -> list[Run]:
    """Returns the runs that decide the comparison step.

    A run is left out if it failed, was cancelled or has no value after step 0, because it would force the comparison to
    an early step. If that leaves no run, the failed and cancelled runs are included.
    """
    measured = [run for run in runs if any(step > 0 for step in run.curve(metric))]
    return [run for run in measured if run.status.state not in (FAILED, CANCELLED)] or measured


def _comparison_step(runs: Sequence[Run], metric: str) -> int | None:
    """Returns the last step at which every run in `_contenders` logged `metric`.

    If they have no step in common, the step that the most runs logged is chosen, and a tie goes to the later step. Step
    0 is chosen only if there is no other step.
    """
    counts = Counter(step for run in _contenders(runs, metric) or runs for step in run.curve(metric))
    return max(counts, key=lambda step: (step > 0, counts[step], step), default=None)


def _is_shared(runs: Sequence[Run], metric: str, step: int | None) -> bool:
    """Returns whether a validation metric is available widely enough to rank the runs in place of the reward.

    If `step` is given, one run with a value at that step is enough. Otherwise, every run that has a reward after step
    0 must have logged the metric, and the runs that logged it must have a step in common. `_contenders` says which runs
    are ignored.
    """
    if step is not None:
        return any(step in run.curve(metric) for run in runs)
    trained, contenders = _contenders(runs, REWARD), _contenders(runs, metric)
    if not trained:
        return True
    step = _comparison_step(runs, metric)
    is_equal = bool(contenders) and all(step in run.curve(metric) for run in contenders)
    return is_equal and all(run.curve(metric) for run in trained)


def _suggest_metric(name: str, known: Sequence[str]) -> str:
    close = [metric for metric in known if name in metric or name == title_of(metric)]
    close = close or difflib.get_close_matches(name, known)
    return f"did you mean {' or '.join(close[:6])}?" if close else "see a run's metrics.jsonl for the names"


def _list_names(runs: Sequence[Run]) -> str:
    """Returns the names of the first few runs, and a count of the rest."""
    more = f" and {len(runs) - MAX_NAMED} more" if len(runs) > MAX_NAMED else ""
    return "; ".join(run.name for run in runs[:MAX_NAMED]) + more
