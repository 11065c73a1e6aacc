"""Assembles the reward that is trained on. No other module adds anything to the reward function's score.

    reward = the reward function's score
           + weight * each of `reward.terms`           `add_term`, as the episode or its group is graded
           + the rewards that tools returned           `add_tool_reward`, as the episode ends
           + the overlong penalty                      `OverlongPenalty`, as the episode ends; not in validation
           + weight * the reward model's score         `add_reward_model_score`, once the batch is complete
           - coefficient * KL from the reference       `token_rewards`, per token, with `algorithm.kl.apply_to: reward`

The right column names the code that adds each part. The parts are added separately, because their inputs become
available at different times. If there is a reward function, the accuracy comes from that function alone, so dynamic
sampling and `val-core/*/acc` ignore the other parts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.score import FUNCTION_FIELD, Score

REWARD_MODEL_FIELD, WAS_CUT_FIELD = "reward_model", "reward_model_cut"


def add_function_score(score: Score, result: Score, has_terms: bool) -> Score:
    """Adds the score of `reward.function`, and stores its accuracy in `acc`, so that other terms can't change it."""
    own = {**result.fields, "acc": result.accuracy} | ({FUNCTION_FIELD: result.value} if has_terms else {})
    return _add(score, result, result.value, {**score.fields, **own})


def add_term(score: Score, name: str, result: Score, weight: float) -> Score:
    """Adds one of `reward.terms`. Without a reward function, the first term that has an `acc` gives the accuracy."""
    own = {name: result.value} | {f"{name}/{field}": value for field, value in result.fields.items() if field != "pred"}
    answer = {field: result.fields[field] for field in ("acc", "pred") if field in result.fields}
    return _add(
        score, result, weight * result.value, {**({} if "acc" in score.fields else answer), **score.fields, **own}
    )


def _add(score: Score, result: Score, value: float, fields: Mapping[str, Any]) -> Score:
    timed_out, over_memory = score.timed_out or result.timed_out, score.over_memory or result.over_memory
    return Score(score.value + value, fields, timed_out, score.penalty, over_memory)


def add_tool_reward(score: Score, tool_reward: float) -> Score:
    """Adds the rewards that tools returned. The accuracy is stored in `acc` first, so that it stays unchanged."""
    return replace(score, value=score.value + tool_reward, fields={**score.fields, "acc": score.accuracy})


@dataclass(frozen=True)
class OverlongPenalty:
    """DAPO's overlong penalty. It goes linearly from 0 to `-size` over the last `buffer_tokens` before the limit."""

    max_response_tokens: int
    buffer_tokens: int
    size: float

    def __call__(self, response_tokens: int) -> float:
        excess = response_tokens - (self.max_response_tokens - self.buffer_tokens)
        # The excess is capped, because an agent's calls together can exceed `max_response_tokens`.
        return (
            -self.size * min(excess, self.buffer_tokens) / self.buffer_tokens
            if self.buffer_tokens and excess > 0
            else 0.0
        )

    def add_to(self, score: Score, response_tokens: int) -> Score:
        return replace(score, penalty=self(response_tokens))


def add_reward_model_score(score: Score, value: float, weight: float, was_cut: bool, has_function: bool) -> Score:
    """Adds a reward model's score. An `acc` field is added only if a reward function graded the response."""
    accuracy = {"acc": score.accuracy} if has_function else {}
    fields = {**accuracy, **score.fields, REWARD_MODEL_FIELD: value, WAS_CUT_FIELD: was_cut}
    return replace(score, value=score.value + weight * value, fields=fields)


def token_rewards(
    scores: Sequence[Score], lengths: Sequence[int], kl_penalty: NDArray[np.float64] | None
) -> NDArray[np.float64]:
    """Returns a reward for each sampled token.

    A response's reward goes on its last token, and the KL penalty is subtracted from every token.
    """
    rewards = np.zeros(sum(lengths))
    rewards[np.cumsum(lengths) - 1] = [score.reward for score in scores]
    return rewards if kl_penalty is None else rewards - kl_penalty
