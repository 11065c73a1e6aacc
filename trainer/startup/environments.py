"""Opens the environment that a config asks for."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from trainer.config import Config
from trainer.data.end_tokens import call_end_tokens
from trainer.endpoint.server import Endpoints
from trainer.envs.agents.calls import AgentSettings
from trainer.envs.agents.template import AgentTemplate
from trainer.envs.base import Environment, Penalized, SingleTurn, Validating
from trainer.envs.custom import CustomEnvironment
from trainer.envs.grading import Grading, GroupScoring
from trainer.envs.tool_calling import ToolCalling
from trainer.envs.tools.formats import FORMATS
from trainer.envs.tools.parser import load_parser
from trainer.envs.tools.registry import open_tools
from trainer.envs.workers.pool import WorkerPool
from trainer.envs.workers.remote_tools import start_remote_tools
from trainer.images.store import ImageFolder
from trainer.rewards.pool.grader import Grader
from trainer.rewards.total import OverlongPenalty
from trainer.startup.inputs import Inputs


@dataclass(frozen=True)
class Environments:
    training: Environment
    validation: Environment
    """The same environment as in training, but without the overlong penalty, and with `is_validation` set."""
    group_scoring: GroupScoring | None
    workers: WorkerPool | None
    """The processes that run the user's environment or Python tools. `add_nodes` extends them to other nodes."""


@contextlib.asynccontextmanager
async def open_environments(
    config: Config, inputs: Inputs, grader: Grader, image_folder: Path | None = None
) -> AsyncIterator[Environments]:
    """Starts the environment, and yields its training and validation forms.

    Episodes store the images that they show to the model in `image_folder`, so every node must be able to read it.
    """
    images = ImageFolder(image_folder) if image_folder and config.model.vision else None
    reward, options = config.reward, config.episode
    grading = Grading(reward, inputs.tokenizer, inputs.end_tokens, grader)
    penalty = OverlongPenalty(
        config.rollout.max_response_tokens, reward.overlong_buffer_tokens, reward.overlong_penalty
    )

    environment: Environment
    async with contextlib.AsyncExitStack() as stack:
        pool = (
            await stack.enter_async_context(WorkerPool(options, images)) if options.program or options.tools else None
        )
        if inputs.multi_turn is None:
            environment = SingleTurn(grading)
        elif pool and options.program:
            template = AgentTemplate(inputs.multi_turn, inputs.tokenizer, inputs.end_tokens, inputs.call_format)
            settings = AgentSettings(options, template, config.data.max_prompt_tokens, images)
            if is_agent := (await pool.shared()).is_agent:
                pool.end_shared()
            endpoints = await stack.enter_async_context(contextlib.aclosing(Endpoints()))
            environment = CustomEnvironment(settings, inputs.multi_turn, grading, pool, endpoints.at, is_agent)
        else:
            python_tools = await start_remote_tools(pool, options, inputs.tools) if pool else {}
            tools = await stack.enter_async_context(open_tools(options, inputs.tools, python_tools))
            parse = load_parser(inputs.call_format, [spec.schema for spec in inputs.tools.values()])
            known = FORMATS.get(inputs.call_format)
            # With `names_calls`, the chat template is told which tool call each result belongs to. Without it, the
            # results are rendered as if they followed plain text. The flag is set if the call format is built in, or if
            # the model ends its calls with a special token.
            names_calls = bool(known or call_end_tokens(inputs.tokenizer))
            role = known.result_role if known else "tool"
            environment = ToolCalling(options, tools, parse, inputs.multi_turn, grading, role, names_calls, images)
        scoring = GroupScoring(grading, grader, options.graded_text == "transcript") if grader.scores_groups else None
        yield Environments(Penalized(environment, penalty), Validating(environment), scoring, pool)
