"""Tries each of a job's reward functions on the rows that it will grade. Identical trials run only once."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from runner.checks.code_tests import check_code_tests
from runner.checks.findings import Findings
from runner.checks.math_truths import check_math_truths
from runner.checks.reward_trial import Reach, try_reward
from runner.job.plan import Plan
from runner.slurm.snapshot import UserCode
from runner.software.preparation import Software, software_key
from trainer.config import Config
from trainer.data.tool_choice import ToolSpec
from trainer.errors import BadInput
from trainer.rewards.pool.protocol import functions_by_key, grading_keys
from trainer.rewards.rows import SourceRows
from trainer.rewards.trial import CALL_SECONDS
from trainer.score import CODE, MATH
from trainer.startup.truths import learns_from_function_alone
from trainer.system.user_code import names_a_file, split_reference


@dataclass(frozen=True)
class Rehearsal:
    """The trial of one plan's rewards."""

    plan: Plan
    code: UserCode
    software: Software
    tools: Mapping[str, ToolSpec]
    covers_an_epoch: bool
    """Whether the run has enough steps to use every training row."""
    refuse_truths: bool
    """Whether the job may be refused because the `math` reward can't match its ground truths.

    This is false for a run that was started before Baton had this check, so that the run can still resume.
    """
    once: Callable[[Hashable, Callable[[], Findings]], Findings]
    """Runs a check and caches its result under the given key. All points of a sweep share the cache."""

    def run(self, sources: Sequence[SourceRows]) -> Findings:
        """Returns what the trials showed, or raises BadInput if a reward is certain to fail or to give wrong scores."""
        by_key: dict[str, list[SourceRows]] = {}
        for rows in sources if _calls_reward(self.plan.config) else ():
            for key in grading_keys(self.plan.config.reward, rows.source):
                by_key.setdefault(key, []).append(rows)
        findings = Findings()
        for key, graded in by_key.items():
            findings.extend(self._try_function(key, graded))
        if findings.errors:
            raise BadInput(*findings.errors)
        return findings

    def _try_function(self, key: str, sources: Sequence[SourceRows]) -> Findings:
        plan, reward = self.plan, self.plan.config.reward
        spec, data = functions_by_key(reward)[key], [(rows.title, rows.fingerprint) for rows in sources]
        inputs = repr((key, spec, data, reward.trial, reward.memory_gb, min(reward.timeout_seconds, CALL_SECONDS)))
        if spec.function == MATH:
            may_refuse = self.refuse_truths and learns_from_function_alone(plan.config, self.tools)
            return self.once((MATH, inputs, may_refuse), lambda: check_math_truths(reward, key, sources, may_refuse))
        if spec.function == CODE:
            return self.once((CODE, inputs, software_key(plan)), lambda: check_code_tests(plan, key, sources))
        if not (reward.trial and names_a_file(spec.function)):
            return Findings()
        reach = Reach(any_row=not plan.config.episode.program, every_training_row=self.covers_an_epoch)
        return self.once(
            ("trial", inputs, id(self.code), software_key(plan), reach),
            lambda: try_reward(plan, self.code, self.software, key, sources, reach),
        )


def _calls_reward(config: Config) -> bool:
    """Returns whether a run may call its reward functions.

    A custom environment calls them only through the method `Episode.grade`, so its file is searched for `.grade`.
    """
    environment = config.episode.environment
    return not environment or b".grade" in split_reference(environment)[0].read_bytes()
