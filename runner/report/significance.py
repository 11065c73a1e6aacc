"""Computes a paired confidence interval for the difference between two rows of a report, and states it in words."""

from collections.abc import Callable, Iterator, Sequence

from runner.report.comparison import Comparison, title_of
from runner.report.paired import CONFIDENCE, paired_interval
from runner.report.rows import SEED, Row
from runner.report.text import count, format_number
from trainer.run.best import CORE
from trainer.run.evaluations import PromptScores, read_prompt_scores


def paired_notes(comparison: Comparison, labels: Sequence[str], rename: Callable[[str], str] = str) -> Iterator[str]:
    """Yields a sentence for each metric that has per-prompt scores, saying whether two rows differ by more than noise.

    The table must have exactly two rows, or exactly two rows besides its baselines. Otherwise nothing is yielded.
    """
    named = list(zip(comparison.rows, labels, strict=True))
    named = named if len(named) == 2 else [(row, label) for row, label in named if not row.is_baseline]
    if len(named) != 2:
        return
    (first, first_label), (second, second_label) = named
    for metric in comparison.metrics:
        sides = [_scores_by_seed(comparison, row, metric) for row in (first, second)]
        if not all(sides):
            continue
        subject, key = f"{rename(title_of(metric))}, {first_label} minus {second_label}", metric.split("/", 2)[2]
        if len({scores.data for side in sides for scores in side.values()}) > 1:
            yield f"{subject}: no paired interval, because the runs answered different prompts."
            continue
        values = [{seed: scores.values[key] for seed, scores in side.items()} for side in sides]
        if len(next(iter(values[0].values()))) < 2:
            continue
        interval, seeds = paired_interval(*values), dict.fromkeys(map(len, sides))
        low, high = (format_number(interval.difference + sign * interval.margin) for sign in (-1, 1))
        verdict = "more than noise" if interval.excludes_zero else "within the noise"
        basis = f"{count(interval.prompts, 'prompt')} and {' and '.join(count(number, 'seed') for number in seeds)}"
        is_lone = any(len(side) == 1 and not row.is_baseline for side, row in zip(sides, (first, second), strict=True))
        yield (
            f"{subject}: {format_number(interval.difference)}, which is {verdict} ({CONFIDENCE:.0%} paired interval "
            f"{low} to {high}, over {basis})." + (" One seed can't show how much training varies." if is_lone else "")
        )


def _scores_by_seed(comparison: Comparison, row: Row, metric: str) -> dict[object, PromptScores]:
    """Returns the per-prompt scores behind a cell of the table, by seed.

    The result is empty if any of the runs in the cell has no per-prompt scores.
    """
    if not metric.startswith(CORE):
        return {}
    _, set_name, key = metric.split("/", 2)
    found: dict[object, PromptScores] = {}
    for run in row.runs:
        if (step := comparison.step_of(run)) is not None and step in run.curve(metric):
            scores = read_prompt_scores(run.status.run, step, set_name)
            if scores is None or key not in scores.values:
                return {}
            found[run.settings.get(SEED)] = scores
    return found
