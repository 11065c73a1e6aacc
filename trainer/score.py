"""What a reward function makes of a response. Every grading process imports this, so it needs no library."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

MATH, NO_REWARD = "math", "none"
"""The built-in functions."""


@dataclass(frozen=True)
class Score:
    """A reward function's verdict on one response."""

    value: float
    fields: Mapping[str, Any] = field(default_factory=dict)
    """What else the function returned, such as `acc` and `pred`; all of it is valid JSON."""
    timed_out: bool = False
    """Grading passed its limit on time or memory."""
    penalty: float = 0.0
    """Shaping that is added to the value; never positive."""

    @property
    def reward(self) -> float:
        return self.value + self.penalty

    @property
    def accuracy(self) -> float:
        return float(self.fields.get("acc", 0 if self.timed_out else self.value))
