"""Converts a reward function's return value to a Score that holds only valid JSON."""

import math
import numbers
import reprlib
from collections.abc import Mapping, Set
from decimal import Decimal
from typing import Any

from trainer.score import Score

MAX_FIELD = 1e300
"""A number of at least this magnitude in the extra fields of a reward's result becomes null.

A function may copy any number from the response into a field, and the field's mean over the batch must not overflow.
"""


class BadResult(Exception):
    """A function returned something that is not a valid score."""


def to_score(result: Any) -> Score:
    """Converts a number, or a dict with `score`, to a Score. Raises BadResult for anything else."""
    if not isinstance(result, Mapping):
        return Score(require_finite(result, "it returned", "a finite number, or a dict with `score`"))
    if "score" not in result:
        keys = ", ".join(map(str, result)) or "none"
        raise BadResult(f"it returned a dict without `score`; its keys are: {keys}")
    value = require_finite(result["score"], "its `score` is", "a finite number")
    fields = {_text(key): json_safe(item) for key, item in result.items() if key != "score"}
    if "acc" in result:
        fields["acc"] = require_finite(result["acc"], "its `acc` is", "a finite number or a bool")
    return Score(value, fields)


def to_scores(result: Any, count: int) -> tuple[Score, ...]:
    """Converts the result of a function that scored a group of `count` responses."""
    results = _without_arrays(result)
    if not isinstance(results, list | tuple) or len(results) != count:
        excerpt = " ".join(reprlib.repr(result).split())
        raise BadResult(f"it returned {excerpt} for {count} responses; expected a list with a score for each")
    return tuple(map(to_score, results))


def require_finite(value: Any, subject: str, expected: str) -> float:
    """Returns a finite number as a float, or raises BadResult with a message made of `subject` and `expected`."""
    number = _without_arrays(value)
    if not isinstance(number, numbers.Real | Decimal) or not math.isfinite(number):
        excerpt = " ".join(reprlib.repr(value).split())
        raise BadResult(f"{subject} {excerpt} ({type(value).__name__}); expected {expected}")
    return float(number)


def _without_arrays(value: Any) -> Any:
    """Converts numpy and torch values to Python numbers and lists."""
    return value.tolist() if hasattr(type(value), "tolist") else value


def json_safe(value: Any) -> Any:
    """Converts a value to the built-in types that JSON can hold.

    Subclasses, such as a user's subclass of `dict`, become the plain type too. The controller can't import the user's
    classes, so it could not unpickle them.
    """
    value = _without_arrays(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value) if abs(int(value)) < MAX_FIELD else None
    if isinstance(value, numbers.Real | Decimal):
        return float(value) if math.isfinite(value) and abs(float(value)) < MAX_FIELD else None
    if isinstance(value, Mapping):
        return {_text(key): json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if isinstance(value, Set):
        return sorted(map(json_safe, value), key=repr)
    return _text(value)


def _text(value: Any) -> str:
    # A lone surrogate could not be written to a UTF-8 log.
    return (value if isinstance(value, str) else str(value)).encode(errors="replace").decode()
