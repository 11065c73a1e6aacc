"""Grades the ground truths of the `math` reward against themselves, before the job is queued.

First, each truth is written into a response, extracted again, and compared with the original as text. This decides
nearly every row, and doesn't need math-verify. A truth is called "unsure" if the extracted text differs. It is called a
"formula" if the text is the same and the truth is not a whole number. A real grading worker then grades up to
`MAX_UNSURE_GRADED` unsure truths and a sample of the formulas.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from runner.checks.findings import Findings
from trainer.config.schema import RewardConfig
from trainer.rewards.math.options import ANY_OF, MathOptions
from trainer.rewards.math.survey import Survey, describe_lists, describe_problems, is_mostly_unmatched, survey_truths
from trainer.rewards.math.truths import accepted_answers, statements
from trainer.rewards.pool.protocol import Failure, OverLimit, functions_by_key
from trainer.rewards.rows import SourceRows, count_rows
from trainer.rewards.trial import TrialRow, TrialWorker

SAMPLED_FORMULAS = 8
MAX_UNSURE_GRADED = 100
MAX_WORKERS_LOST = 2
"""The grading of a data source stops once this many workers have crashed or exceeded a limit.

The reason is that each replacement worker takes seconds to start.
"""


def check_math_truths(config: RewardConfig, key: str, sources: Sequence[SourceRows], may_refuse: bool) -> Findings:
    """Grades each ground truth in `sources` against itself, with the `math` reward at the config key `key`.

    Truths that don't match get a warning. The warning becomes an error if `may_refuse` is true and the source
    `is_mostly_unmatched`.
    """
    kwargs, findings = functions_by_key(config)[key].kwargs, Findings()
    options = MathOptions.from_kwargs(kwargs, key)
    surveys = [survey_truths(rows, options) for rows in sources]
    has_math_verify = find_spec("math_verify") is not None
    graded = asyncio.run(_grade_in_worker(config, key, options, surveys)) if config.trial and has_math_verify else None
    for index, survey in enumerate(surveys):
        rows = survey.rows
        unsure = {row: "changes when extracted from a response" for same in survey.unsure for row in same}
        certain = survey.problems | (graded[index] if graded else {})
        problems = certain if graded else certain | unsure
        if problems:
            findings.add_problem(describe_problems(rows, problems), may_refuse and is_mostly_unmatched(survey, certain))
        matched = len(rows.truths) - len(problems) - survey.skipped
        line = f"{rows.title}: math; the ground truth matches itself in {matched:,} of {count_rows(len(rows.truths))}"
        if survey.skipped:
            line += f", and {survey.skipped:,} were not checked"
        if (survey.formulas or unsure) and not has_math_verify:
            line += " (compared as text only, since math-verify is not installed here)"
        findings.lines.append(line)
        for sentence in describe_lists(survey, options, key):
            findings.lines.append(f"  {sentence}")
            if options.list_truth != ANY_OF and "list_truth" not in kwargs:
                advice = f"if the items are parts of one answer, set list_truth to {options.list_truth}"
                findings.warnings.append(f"{rows.title}: {sentence}; {advice}")
    return findings


async def _grade_in_worker(
    config: RewardConfig, key: str, options: MathOptions, surveys: Sequence[Survey]
) -> list[dict[int, str]]:
    """Returns, for each survey, what went wrong with each row that the worker could not match."""
    async with contextlib.aclosing(TrialWorker(config, key, functions_by_key(config)[key], Path.cwd())) as worker:
        return [await _unmatched_rows(worker, options, survey) for survey in surveys]


async def _unmatched_rows(worker: TrialWorker, options: MathOptions, survey: Survey) -> dict[int, str]:
    """Grades a survey's unsure truths and a sample of its formulas, and returns the problem of each row that fails.

    The survey groups the rows that have the same truth, so only the first row of each group (`same`) is graded.
    """
    truths = survey.rows.truths
    longest_first = sorted(survey.formulas, key=lambda same: -len(str(truths[same[0]])))
    sample = longest_first[:: len(longest_first) // SAMPLED_FORMULAS + 1]
    problems, graded, workers_lost = dict[int, str](), set[int](), 0
    for same in (*survey.unsure[:MAX_UNSURE_GRADED], *sample):
        graded.add(same[0])
        row = TrialRow(same[0], survey.rows.source, truths[same[0]], {})
        if problem := await _problem_of(worker, options, row):
            problems |= dict.fromkeys(same, problem)
            workers_lost += worker.is_lost
            if workers_lost == MAX_WORKERS_LOST:
                break
    # If most of the graded unsure truths failed, those that were not graded count as failures too.
    failed = [same[0] in problems for same in survey.unsure if same[0] in graded]
    if 2 * sum(failed) > len(failed):
        ungraded = (row for same in survey.unsure if same[0] not in graded for row in same)
        problems |= dict.fromkeys(ungraded, "changes when extracted from a response")
    return problems


async def _problem_of(worker: TrialWorker, options: MathOptions, row: TrialRow) -> str | None:
    """Grades responses that state the row's truth. Returns None if any is marked correct, and otherwise the problem."""
    for answer in accepted_answers(row.ground_truth, options.list_truth):
        for response in statements(answer, options.answer_format):
            outcome = await worker.call(response, row)
            if isinstance(outcome, OverLimit):
                limit = "reward.memory_gb" if outcome.is_memory else f"{worker.limit_seconds:g} s"
                return f"needs more than {limit} to grade"
            if isinstance(outcome, Failure):
                return "makes math-verify fail"
            if outcome.accuracy:
                return None
    return "doesn't match itself"
