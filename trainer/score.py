"""The result of grading a response. Every grading process imports this module, so it uses only the standard library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MATH, CODE, NO_REWARD = "math", "code", "none"
"""The names of the built-in reward functions."""
FUNCTION_FIELD = "function"
"""If `reward.terms` apply to a response, this field holds the score of `reward.function` without them."""
RESERVED_FIELDS = frozenset(
    """
    acc pred function reward_model reward_model_cut overlong_penalty timeouts row group_id set prompt response
    ground_truth reward score response_tokens truncated timed_out over_memory data_source advantage filtered
    greedy_reward tokens turns transcript tool_calls tool_errors tool_reward
    """.split()  # noqa: SIM905
)
"""The names that Baton itself uses in a score's fields and in rollout files. A reward term must not use them."""


@dataclass(frozen=True)
class Score:
    """A reward function's result for one response."""

    value: float
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The other values that the function returned, such as `acc` and `pred`. They are all valid JSON."""
    timed_out: bool = False
    """Whether grading exceeded its time or memory limit, or the episode exceeded `episode.max_seconds`."""
    penalty: float = 0.0
    """The overlong penalty, which is added to `value`. It is never positive."""
    over_memory: bool = False
    """Whether grading exceeded its memory limit. `timed_out` is then true as well."""

    @property
    def reward(self) -> float:
        return self.value + self.penalty

    @property
    def accuracy(self) -> float:
        """The `acc` field. Without that field, the accuracy is `value`, or 0 if grading timed out."""
        return float(self.fields.get("acc", 0 if self.timed_out else self.value))


def numeric_fields(scores: Sequence[Score]) -> dict[str, list[float]]:
    """Returns a list for `acc` and for each other numeric field, with one value per score. Missing values are 0."""
    columns: dict[str, list[float]] = {}
    for index, score in enumerate(scores):
        for name, value in score.fields.items():
            if isinstance(value, int | float) and name != "pred":
                if name not in columns:
                    columns[name] = [0.0] * len(scores)
                columns[name][index] = float(value)
    return columns | {"acc": [score.accuracy for score in scores]}
