"""Finds the rows that a run grades, and checks on the node that the `math` reward can match their ground truths."""

import logging
from collections.abc import Mapping

from trainer.config import Config
from trainer.data.tool_choice import ToolSpec
from trainer.errors import ErrorCollector
from trainer.rewards.math.options import MathOptions
from trainer.rewards.math.survey import describe_problems, is_mostly_unmatched, survey_truths
from trainer.rewards.pool.protocol import config_key, functions_by_key
from trainer.rewards.rows import SourceRows, rows_by_source
from trainer.score import MATH
from trainer.startup.inputs import Inputs

log = logging.getLogger(__name__)


def graded_rows(config: Config, inputs: Inputs) -> list[SourceRows]:
    """Returns each data set's rows, grouped by data source. Supervised training grades only the validation sets."""
    sets = {} if config.is_supervised else {"data.train": inputs.train}
    sets |= {f"validation.sets.{name}": held_out for name, held_out in inputs.validation.items()}
    return [rows for key, data in sets.items() for rows in rows_by_source(key, data.prompts)]


def learns_from_function_alone(config: Config, tools: Mapping[str, ToolSpec]) -> bool:
    """Returns whether the reward function is the run's only training signal.

    Ground truths are checked only in that case, because a run with another signal may simply have left
    `reward.function` at its default, `math`.
    """
    has_other_reward = config.reward.model.path or config.reward.terms or config.episode.program
    tools_give_rewards = any(tool.has_state for tool in tools.values())
    return config.learns_from_reward and not (has_other_reward or tools_give_rewards or config.distillation.teachers)


def check_truths(config: Config, inputs: Inputs, may_refuse: bool) -> None:
    """Warns about ground truths that the `math` reward can't match.

    With `may_refuse`, it raises BadInput instead if most of a data source's ground truths can't be matched.
    """
    if not learns_from_function_alone(config, inputs.tools):
        return
    errors, functions = ErrorCollector(), functions_by_key(config.reward)
    for rows in graded_rows(config, inputs):
        key = config_key(config.reward, rows.source)
        if functions[key].function == MATH:
            survey = survey_truths(rows, MathOptions.from_kwargs(functions[key].kwargs, key))
            problems = survey.problems
            if may_refuse and is_mostly_unmatched(survey, problems):
                errors.add(describe_problems(rows, problems))
            elif problems:
                log.warning("%s.", describe_problems(rows, problems))
    errors.raise_any()
