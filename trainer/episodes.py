"""Opens the environment that a config asks for."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from trainer.config import Config
from trainer.inputs import Inputs
from trainer.rollout.environment import Environment, OverlongPenalty, SingleTurn
from trainer.rollout.rewards import Grader


@dataclass(frozen=True)
class Environments:
    training: Environment
    validation: Environment
    """Without shaping."""


@contextlib.asynccontextmanager
async def open_environments(config: Config, inputs: Inputs, grader: Grader) -> AsyncIterator[Environments]:
    reward = config.reward
    plain = SingleTurn(lambda trajectory: inputs.response_text(trajectory.response_ids), grader.grade)
    penalty = OverlongPenalty(
        config.rollout.max_response_tokens, reward.overlong_buffer_tokens, reward.overlong_penalty
    )
    yield Environments(replace(plain, penalty=penalty), plain)
