"""Finds the ground truths of a data source that the `math` reward could never match, and describes them.

Each ground truth ("truth" for short) is written into a made-up response. The answer is then extracted from that
response, and compared with the truth.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from trainer.rewards.math.options import ANY_OF, MathOptions
from trainer.rewards.math.truths import matches_own_text, shape_problem, structure_of
from trainer.rewards.rows import SourceRows, count_rows, show_truth

MAX_GRADED_TRUTHS = 20_000
"""If a source has more distinct truths than this, not counting whole numbers, only a sample of them is graded."""
MIN_REFUSED_ROWS = 10
ROWS_SHOWN = 3


@dataclass(frozen=True)
class Survey:
    """What can be found out about a data source's ground truths without math-verify.

    `unsure` and `formulas` have one entry for each distinct truth. The entry lists the rows that have this truth.
    """

    rows: SourceRows
    problems: dict[int, str]
    """The rows whose truth can't be an answer at all, each with the reason."""
    unsure: list[list[int]]
    """The truths whose text changes when they are written into a response and extracted again."""
    formulas: list[list[int]]
    """The truths that are extracted unchanged, apart from whole numbers. In training, they go through math-verify."""
    lists: list[int]
    """The rows whose truth is a list of several items."""
    skipped: int
    """The number of rows that were not examined, because the source has over `MAX_GRADED_TRUTHS` distinct truths."""


def survey_truths(rows: SourceRows, options: MathOptions) -> Survey:
    by_text = defaultdict(list)
    for row, truth in rows.truths.items():
        # A whole number matches itself in every format.
        if not str(truth).removeprefix("-").isdecimal():
            by_text[repr(truth)].append(row)
    stride = len(by_text) // (MAX_GRADED_TRUTHS + 1) + 1
    problems, lists, skipped = dict[int, str](), list[int](), 0
    unsure, formulas = list[list[int]](), list[list[int]]()
    for index, same in enumerate(by_text.values()):
        truth = rows.truths[same[0]]
        structure = structure_of(truth)
        if index % stride and isinstance(structure, str | float):
            skipped += len(same)
        elif problem := shape_problem(truth, options.list_truth):
            problems |= dict.fromkeys(same, f"is {problem}")
        else:
            lists += same if isinstance(structure, list | tuple) and len(structure) > 1 else []
            (formulas if matches_own_text(truth, options) else unsure).append(same)
    return Survey(rows, problems, unsure, formulas, lists, skipped)


def is_mostly_unmatched(survey: Survey, problems: Mapping[int, str]) -> bool:
    """Returns whether so many truths can't be matched that the source's scores mean nothing.

    This is the case if more than half of the source's rows are in `problems`. Fewer than `MIN_REFUSED_ROWS` such rows
    waste only a few samples, so they are tolerated unless they make up over half of the whole data set.
    """
    share = len(problems) / (len(survey.rows.truths) - survey.skipped)
    return share > 0.5 and (len(problems) >= MIN_REFUSED_ROWS or share * survey.rows.share > 0.5)


def describe_problems(rows: SourceRows, problems: Mapping[int, str]) -> str:
    examples = (f"row {row}, {show_truth(rows.truths[row])}, {problems[row]}" for row in sorted(problems)[:ROWS_SHOWN])
    return (
        f"{rows.title}: `math` can't match the ground truth in {len(problems):,} of {count_rows(len(rows.truths))}, so "
        f"right answers to them score as wrong: {'; '.join(examples)}. Put the answer itself in the answer column, "
        "or grade these rows with your own function in reward.by_source"
    )


def describe_lists(survey: Survey, options: MathOptions, key: str) -> Iterator[str]:
    """If any ground truth is a list, yields a sentence that tells the user how `math` reads a list."""
    if not survey.lists:
        return
    row = min(survey.lists)
    truth = survey.rows.truths[row]
    found = f"the ground truth is a list in {count_rows(len(survey.lists))}, such as {show_truth(truth)} in row {row}"
    if options.list_truth == ANY_OF:
        yield f"{found}; an answer that matches any one item is correct"
    else:
        yield (
            f"{found}; it is read as one answer whose parts must all be given. If the items are accepted spellings, "
            f"set {key}.kwargs.list_truth={ANY_OF}"
        )
