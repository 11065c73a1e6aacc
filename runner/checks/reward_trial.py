"""Calls a custom reward function on a few real rows before the job is queued, and decides if a failure is an error.

The trial differs from the real run in two ways: the responses are made up, and this machine is not the compute node. So
the job is refused only if neither difference can explain the failure. Any other failure is a warning.
"""

import asyncio
import contextlib
import importlib.util
import re
import symtable
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.checks.findings import Findings
from runner.checks.user_code import original_paths, temporary_snapshot
from runner.job.plan import Plan
from runner.slurm.snapshot import UserCode
from runner.software.preparation import Software
from trainer.rewards.evidence import Evidence, NeedsNode
from trainer.rewards.judge_client import JudgeNotServed
from trainer.rewards.pool.protocol import Failure, Outcome, OverLimit, functions_by_key
from trainer.rewards.rows import SourceRows, count_rows
from trainer.rewards.trial import TrialRow, TrialWorker, made_up_responses
from trainer.score import Score
from trainer.system.user_code import MissingPackage, split_reference
from trainer.types import Prompt

SWITCH_OFF = "reward.trial=false skips this trial"
_CODE_ERRORS = ("KeyError", "NameError", "TypeError", "AttributeError")
_OPTIONAL_IMPORT = re.compile(rb"except\b.*(ImportError|ModuleNotFoundError)|try:\s+(import|from) ")
_MAY_DIFFER_ON_NODE = re.compile(r"NoneType|module '|keyword argument")
"""Matches the errors that may occur only in the trial, and not on the node.

Their cause may be an unset environment variable, a regex that didn't match the made-up response, or a different version
of a library.
"""


@dataclass(frozen=True)
class Reach:
    """Says which rows a run is certain to grade. If the reward function fails on one of them, the run will fail."""

    any_row: bool
    """Whether the run is certain to grade at least one row. It is false for a custom environment or an agent, which may
    never call the function."""
    every_training_row: bool
    """Whether the run has enough steps to grade every training row."""


@dataclass(frozen=True)
class _RowTrial:
    """The outcomes of the made-up responses to one row."""

    prompt: Prompt
    outcomes: list[Outcome]

    @property
    def failures(self) -> list[Failure]:
        return [] if self.reached_judge else [outcome for outcome in self.outcomes if isinstance(outcome, Failure)]

    @property
    def reached_judge(self) -> bool:
        """Whether the function got as far as calling the judge model, which is served only while the job runs."""
        return any((evidence := _evidence(item)) and evidence.kind == JudgeNotServed.__name__ for item in self.outcomes)


def try_reward(
    plan: Plan, code: UserCode, software: Software, key: str, sources: Sequence[SourceRows], reach: Reach
) -> Findings:
    """Tries the reward function at the config key `key` on each source's sample rows, from a snapshot of the code."""
    findings = Findings()
    with temporary_snapshot(plan, code, software) as (config, snapshot), tempfile.TemporaryDirectory() as empty:
        # On the node, a reward's working directory is the run's folder, which holds none of the user's files. An empty
        # folder stands in for it here, unless the job's `setup` changes the directory.
        folder = Path.cwd() if _setup_changes_folder(plan) else Path(empty)
        worker = TrialWorker(config.reward, key, functions_by_key(config.reward)[key], folder)
        with contextlib.suppress(NeedsNode, MissingPackage):  # `check_functions` has reported these.
            trials = asyncio.run(_run_trials(worker, sources))
            assessor = _Assessor(plan, code, snapshot, key, reach, worker.limit_seconds)
            for rows, row_trials in zip(sources, trials, strict=True):
                assessor.report(rows, row_trials, findings)
        if not findings.lines:
            findings.lines.append(f"{key}.function was not tried, because it can't be imported on this machine")
        elif reach.any_row:
            _require_packages(key, trials)
    return findings


async def _run_trials(worker: TrialWorker, sources: Sequence[SourceRows]) -> list[list[_RowTrial]]:
    """Returns the trials of each source. It stops at the first call that exceeds a limit, as such calls are slow."""
    trials: list[list[_RowTrial]] = [[] for _ in sources]
    async with contextlib.aclosing(worker):
        for rows, row_trials in zip(sources, trials, strict=True):
            for prompt in rows.samples:
                row = TrialRow(
                    prompt.row, rows.source, prompt.ground_truth, prompt.extra_info, prompt.messages, prompt.image_refs
                )
                row_trials.append(trial := _RowTrial(prompt, []))
                for response in made_up_responses(prompt.ground_truth):
                    trial.outcomes.append(await worker.call(response, row))
                    if isinstance(trial.outcomes[-1], OverLimit):
                        return trials
    return trials


def _require_packages(key: str, trials: Sequence[Sequence[_RowTrial]]) -> None:
    """Raises MissingPackage if there is a source on which every call failed to import a package.

    The nodes may still have the package, so `temporary_snapshot` decides whether this error refuses the job.
    """
    for row_trials in trials:
        found = [_evidence(outcome) for trial in row_trials for outcome in trial.outcomes]
        if found and found[0] and all(evidence and evidence.kind == "ModuleNotFoundError" for evidence in found):
            raise MissingPackage(f"{key}.function: calling it raised {found[0].summary}")


def _setup_changes_folder(plan: Plan) -> bool:
    return any(re.search(r"\b(cd|pushd)\b", line) for line in (*plan.job.setup, *plan.job.container.setup))


def _evidence(outcome: Outcome) -> Evidence | None:
    return outcome.evidence if isinstance(outcome, Failure) else None


@dataclass(frozen=True)
class _Assessor:
    """Turns the trials of one function into findings."""

    plan: Plan
    code: UserCode
    snapshot: Path
    key: str
    reach: Reach
    limit_seconds: float

    @property
    def _function(self) -> str:
        return functions_by_key(self.plan.config.reward)[self.key].function

    def report(self, rows: SourceRows, trials: Sequence[_RowTrial], findings: Findings) -> None:
        findings.lines.append(f"{rows.title}: {Path(self._function).name}; {_describe_scores(trials)}")
        subject = f"{self.key}.function: {self._function}"
        problems = {trial.prompt.row: problem for trial in trials if (problem := self._code_problem(trial))}
        if problems:
            row, problem = next(iter(problems.items()))
            is_reached = self.reach.every_training_row or not rows.is_training or len(problems) == len(trials)
            message = f"{subject} fails on row {row} of {rows.title}: {problem}. If it works on the node, {SWITCH_OFF}"
            findings.add_problem(message, self.reach.any_row and is_reached)
        elif failed := next((trial for trial in trials if trial.failures), None):
            findings.warnings.append(
                f"{subject} failed here on a made-up response to row {failed.prompt.row} of {rows.title}: "
                f"{self._describe(failed.failures[0])}. The job is not refused, since the cause may be that "
                f"response or this machine. But the same failure on the node would end the attempt. {SWITCH_OFF}"
            )
        if trials and isinstance(limit := trials[-1].outcomes[-1], OverLimit):
            excess, raised = f"gave no score within {self.limit_seconds:g} s", "reward.timeout_seconds"
            if limit.is_memory:
                excess, raised = "ran out of memory", "reward.memory_gb"
            findings.warnings.append(
                f"{subject} {excess} on row {trials[-1].prompt.row} of {rows.title}, so its trial was ended. On the "
                f"node, a response whose grading exceeds {raised} gets reward.timeout_score. {SWITCH_OFF}"
            )

    def _code_problem(self, trial: _RowTrial) -> str | None:
        """Returns the cause and the fix of a failure that would also happen on the node, or None if there is none."""
        for failure in trial.failures:
            if (evidence := failure.evidence) is None:
                continue
            if evidence.missing_file and (fix := self._fix_for_file(Path(evidence.missing_file))):
                return f"{self._describe(failure)}; {fix}"
            if evidence.used_network or (self._may_lack_a_package() and evidence.kind != "KeyError"):
                continue
            if evidence.kind == "NameError" and self._is_set_elsewhere(evidence):
                continue
            if evidence.kind == "BadResult":
                return f"{evidence.summary}; make every path through the function return a score"
            if evidence.kind == "NameError" or self._is_bug(evidence, trial):
                return f"{self._describe(failure)}; {_describe_row(trial.prompt)}"
        return None

    def _may_lack_a_package(self) -> bool:
        """Returns whether the function's file has an optional import that may fail here but succeed on the nodes."""
        source = split_reference(self._function)[0].read_bytes()
        return not self.plan.runs_this_python and bool(_OPTIONAL_IMPORT.search(source))

    def _is_set_elsewhere(self, evidence: Evidence) -> bool:
        """Returns whether the name that a NameError reports is defined at the top level of the function's file.

        If so, the definition is in a branch that didn't run on this machine, and may run on the node.
        """
        file = split_reference(self._function)[0]
        symbols = symtable.symtable(importlib.util.decode_source(file.read_bytes()), str(file), "exec").get_symbols()
        names = (symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported())
        return any(f"name '{name}' is not defined" in evidence.summary for name in names)

    def _is_bug(self, evidence: Evidence, trial: _RowTrial) -> bool:
        """Returns whether the error is a bug in the user's code. It must be the same for both made-up responses."""
        is_constant = all((other := _evidence(item)) and other.summary == evidence.summary for item in trial.outcomes)
        if not is_constant or evidence.kind not in _CODE_ERRORS:
            return False
        for name in evidence.missing_fields:
            if evidence.summary == f"KeyError: {name!r}" or ("NoneType" in evidence.summary and name in evidence.line):
                return True
        is_own_code = Path(evidence.frames[-1][0]).is_relative_to(self.snapshot)
        return is_own_code and not _MAY_DIFFER_ON_NODE.search(evidence.summary)

    def _fix_for_file(self, file: Path) -> str | None:
        """Returns advice on getting a missing file to the node, or None if the node may have the file already."""
        folder = split_reference(self._function)[0].parent
        add = f"add the folder {folder} to the job's `code`"
        if file.is_relative_to(self.snapshot):
            return f"the job gets only the Python files in the function's folder, so check the file's name, and {add}"
        is_users = not file.is_absolute() and any((start / file).exists() for start in (folder, Path.cwd()))
        if is_users and not _setup_changes_folder(self.plan) and not (self.plan.run.path / file).exists():
            return f"a job runs in its run's folder, so open the file relative to `Path(__file__).parent`, and {add}"
        return None

    def _describe(self, failure: Failure) -> str:
        """Describes a failure in one line, which names the file and line in the user's original code."""
        if failure.evidence is None:
            return failure.message.partition("\n")[0].rpartition(": ")[2]
        own = [f"{file}:{line}" for file, line in failure.evidence.frames if Path(file).is_relative_to(self.snapshot)]
        text = failure.evidence.summary + (f" (at {own[-1]})" if own else "")
        return original_paths(text, self.code, self.snapshot)


def _describe_scores(trials: Sequence[_RowTrial]) -> str:
    """Returns a phrase that gives each row's scores for its two made-up responses: the right one and the wrong one."""
    if not trials:
        return "not tried"
    if any(trial.reached_judge for trial in trials):
        return f"on {count_rows(len(trials))}, it ran until it asked the judge, which is served only in the job"
    if not any(isinstance(outcome, Score) for trial in trials for outcome in trial.outcomes):
        return f"on {count_rows(len(trials))}, no call gave a score on this machine"
    scores = [
        ", ".join(f"{item.value:.3g}" if isinstance(item, Score) else "nothing" for item in outcomes) or "nothing"
        for outcomes in ([trial.outcomes[at] for trial in trials if at < len(trial.outcomes)] for at in (0, 1))
    ]
    return f"on {count_rows(len(trials))}, the right answer scored {scores[0]}, and a wrong answer scored {scores[1]}"


def _describe_row(prompt: Prompt) -> str:
    fields = ", ".join(name for name, value in prompt.extra_info.items() if value is not None) or "no fields"
    return f"the row's ground_truth is a {type(prompt.ground_truth).__name__}, and its extra_info has {fields}"
