"""Converts a ground truth to the answers that the `math` reward accepts, and detects truths that nothing could match.

Nothing here imports math-verify, so it is quick on a whole data set, and works on a login node.
"""

import ast
import contextlib
import json
import math
import re
import warnings
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from trainer.rewards.math.extract import Answer, final_answer, last_box
from trainer.rewards.math.notation import as_integer, normalize, plain_text
from trainer.rewards.math.options import ANY_OF, MathOptions

_SERIALIZED = re.compile(r"\s*(?:\[[\s\[{]*|\{\s*)[\"']")
"""Matches the start of a list of strings or of a dict, in JSON or Python syntax, but not a math interval or set."""
_WORD = re.compile(r"(?<!\S)[A-Za-z]{3,}[.,:]?(?!\S)")
_PROSE_WORDS = 20
_MARKERS = {"any": "", "boxed": "", "answer_line": "Answer: ", "hashes": "#### "}


def structure_of(truth: Any) -> Any:
    """Parses a list or dict that is stored as a string, as in a CSV cell. Any other truth is returned unchanged."""
    if isinstance(truth, str) and _SERIALIZED.match(truth):
        # LaTeX's backslashes are doubled before parsing. Otherwise JSON would read the \f of \frac as a form feed, and
        # Python would warn about the invalid escape in \sqrt.
        escaped = re.sub(r"\\\\|\\(?!u[0-9a-fA-F]{4})(?=[A-Za-z{}%,])", r"\\\\", truth.strip())
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if isinstance(parsed := parse(escaped), list | dict):
                    return parsed
    return truth


def accepted_answers(truth: Any, list_truth: str) -> list[str]:
    """Returns the normalized text of each answer that counts as correct. Raises ValueError if the truth is missing."""
    is_missing = truth is None or (isinstance(truth, float) and math.isnan(truth))
    if is_missing or (
        isinstance(truth, str | list | tuple) and not (truth.strip() if isinstance(truth, str) else truth)
    ):
        raise ValueError(f"the ground truth is {truth!r}, so there is nothing to compare with")
    structure = structure_of(truth)
    if list_truth == ANY_OF and isinstance(structure, list | tuple):
        readings = structure
    else:
        # The unparsed string is accepted too, because the answer to a question about code may be that exact text.
        readings = [truth] if structure is truth else [structure, truth]
    return list(dict.fromkeys(filter(None, map(_truth_text, readings))))


def answer_text(answer: Answer, truth: str) -> str:
    """Returns the answer as normalized text. If `truth` has several parts, the answer's adjacent boxes are joined."""
    several = len(answer.listed) > 1 and not as_integer(truth) and ("," in truth or r"\pm" in truth)
    return normalize(", ".join(answer.listed) if several else answer.text)


def statements(answer: str, answer_format: str) -> list[str]:
    """Returns responses that give an answer in the format that `math` looks for."""
    marker = _MARKERS[answer_format]
    return [rf"{marker}\boxed{{{answer}}}", *([f"{marker}${answer}$", marker + answer] if marker else [])]


def shape_problem(truth: Any, list_truth: str) -> str | None:
    """Describes a truth that can't be an answer, such as "a mapping". Returns None for a usable truth."""
    structure = structure_of(truth)
    if isinstance(structure, list | tuple):
        problems = [shape_problem(item, list_truth) for item in structure]
        is_usable = problems and not (all if list_truth == ANY_OF else any)(problems)
        return None if is_usable else f"a list with an item that is {next(filter(None, problems), 'blank')}"
    if isinstance(structure, Mapping):
        return "a mapping"
    if isinstance(structure, bytes):
        return "bytes"
    text = _truth_text(structure)
    if len(_WORD.findall(text)) >= _PROSE_WORDS:
        return "a long text that marks no final answer"
    return None if text else "blank"


def matches_own_text(truth: Any, options: MathOptions) -> bool:
    """Returns whether `math` accepts a response that states the truth, without needing math-verify to decide.

    The truth is written into a response, and the answer is extracted from that response. If the answer has the same
    text as the truth, `math` is sure to accept it. Otherwise only math-verify can tell whether the two are equal.
    """
    return any(
        plain_text(answer_text(answer, accepted)) == plain_text(accepted)
        for accepted in accepted_answers(truth, options.list_truth)
        for response in statements(accepted, options.answer_format)
        if (answer := final_answer(response, options.answer_format))
    )


def _truth_text(truth: Any) -> str:
    """Returns one answer as normalized text, or "" if there is none. A worked solution is reduced to its result."""
    if isinstance(truth, list | tuple):
        parts = list(map(_truth_text, truth))
        text = ", ".join(parts) if all(parts) else ""
    elif isinstance(truth, float):
        text = "" if math.isnan(truth) else format(Decimal(str(truth)), "f")
    else:
        text = "" if truth is None else str(truth).rpartition("####")[2]
    box = last_box(text)
    return normalize(box.text if box else text)
