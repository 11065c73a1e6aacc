"""The built-in `math` reward, which compares a response's final answer with the ground truth using math-verify.

Only worker processes import this module. math-verify's timeouts are disabled, because it reports a timeout as a wrong
answer. The grading pool enforces the time limit instead.
"""

import functools
import logging
import re
from collections.abc import Callable
from typing import Any, TypeVar

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from trainer.rewards.math.extract import final_answer
from trainer.rewards.math.notation import as_integer, factors, is_words, plain_text
from trainer.rewards.math.options import MathOptions
from trainer.rewards.math.truths import accepted_answers, answer_text

_DERIVATION = re.compile(r"(?:(?:[-+*/^().\d ]|[A-Za-z](?![A-Za-z])|\\times|\\cdot|\\div)+= *)+(?=\S)")
"""Matches the steps before the result, such as "x = 3 + 4 = " in "x = 3 + 4 = 7"."""
_LITERALS = (
    r"^(\d+)_\{?(\d+)\}?$",
    r"^0?(\d{1,2}:[0-5]\d)(?![\d:])",
    r"\d\W*([ap])\.? ?m\b",
)
"""Patterns for answers that are compared literally: a number with a base, a time of day, and a.m. or p.m.

math-verify would ignore the base, would read a time as a ratio, and would ignore "a.m." and "p.m.".
"""
_LETTERS = re.compile(r"[a-z ]{3,}")
_PRED_CHARACTERS = 100
_DIGITS_COMPARED = 60
_EXACT_TOLERANCE = 1e-50
_DECIMAL_TOLERANCE = 1e-3
_LARGEST_EXPONENT = 10_000

T = TypeVar("T")

# Otherwise every worker would warn that the timeouts are disabled.
for _name in ("math_verify.parser", "math_verify.grader"):
    logging.getLogger(_name).addFilter(lambda record: not record.getMessage().startswith("Timeout is disabled"))


def compute_score(solution_str: str, ground_truth: Any, options: MathOptions) -> dict[str, Any]:
    """Grades one response. Returns `score`, `acc`, the canonical answer `pred`, and the flag `no_answer`."""
    truths = accepted_answers(ground_truth, options.list_truth)
    answer = final_answer(solution_str, options.answer_format)
    correct, pred = False, None
    if answer:
        for truth in truths:
            correct, pred = _compare(answer_text(answer, truth), truth)
            if correct:
                break
    return {
        "score": options.correct_score if correct else options.wrong_score,
        "acc": float(correct),
        "pred": pred and pred[:_PRED_CHARACTERS],
        "no_answer": float(answer is None),
    }


def warm_up() -> None:
    """Runs one comparison, so that sympy's slow first use doesn't count against a response's time limit."""
    _compare(r"\frac{x^2}{2} + \sqrt{2}", "x + 1")


def _compare(answer: str, truth: str) -> tuple[bool, str]:
    """Returns whether the answer is correct, and its canonical text."""
    if "=" not in truth and (derivation := _DERIVATION.match(answer)):
        answer = answer[derivation.end() :]
    integer, true_integer = as_integer(answer), as_integer(truth)
    if integer and true_integer:
        return integer == true_integer, integer
    # Products of variables are compared here, because math-verify would read the `dc` in `abdc` as a differential.
    if (letters := factors(answer)) and letters == factors(truth):
        return True, "*".join(letters)
    parsed, true_parsed = _parse(integer or answer), _parse(true_integer or truth)
    correct = plain_text(answer) == plain_text(truth) or (
        not _differ_literally(answer, truth)
        and verify(true_parsed, parsed, allow_set_relation_comp=True, timeout_seconds=None)
        and not _try_sympy(_differ_in_value, true_parsed[0], parsed[0])
    )
    if integer or not parsed or is_words(answer):
        return correct, integer or plain_text(answer)
    return correct, "*".join(letters) if letters else _try_sympy(_canonical, parsed[0]) or answer


@functools.lru_cache(maxsize=1024)
def _parse(latex: str) -> list[Any]:
    """Returns math-verify's parse of a formula: its sympy form if it has one, followed by its normalized text."""
    parsed: list[Any] = parse(rf"\boxed{{{latex}}}", [LatexExtractionConfig()], parsing_timeout=None)
    return parsed


def _differ_literally(first: str, second: str) -> bool:
    """Returns whether two answers differ in a way that math-verify would miss.

    This is so if they are different words, or if a pattern in `_LITERALS` matches both but captures different text.
    """
    texts = (plain_text(first).lower(), plain_text(second).lower())
    # math-verify would read a word as a product, in which the order of the letters doesn't matter.
    if (is_words(first) or is_words(second)) and all(map(_LETTERS.fullmatch, texts)):
        return texts[0] != texts[1]
    pairs = ([re.search(pattern, text) for text in texts] for pattern in _LITERALS)
    return any(a and b and a.groups() != b.groups() for a, b in pairs)


def _differ_in_value(first: Any, second: Any) -> bool:
    """Returns whether two parsed answers differ numerically by more than a relative tolerance.

    This corrects math-verify, whose absolute tolerance treats all tiny numbers as equal.
    """
    if first == second:
        return False
    if isinstance(first, sympy.Tuple) and isinstance(second, sympy.Tuple):
        return any(map(_differ_in_value, first, second))
    if isinstance(first, sympy.Eq) != isinstance(second, sympy.Eq):
        first, second = (side.rhs if isinstance(side, sympy.Eq) else side for side in (first, second))
    elif isinstance(first, sympy.Eq) and first.lhs == second.lhs:
        first, second = first.rhs, second.rhs
    pair = (first, second)
    # Percentages, which hold an UnevaluatedExpr, are skipped, because 50% should match both 50 and 0.5.
    if not all(
        isinstance(expr, sympy.Expr) and expr.is_number and not expr.has(sympy.UnevaluatedExpr) for expr in pair
    ):
        return False
    # Zero is compared symbolically, since a relative tolerance would take any rounding error for a difference.
    if any(expr.is_zero for expr in pair):
        return any(expr.is_zero is False for expr in pair)
    a, b = (expr.evalf(_DIGITS_COMPARED) for expr in pair)
    if not (a.is_finite and b.is_finite):
        return False
    tolerance = _DECIMAL_TOLERANCE if any(expr.has(sympy.Float) for expr in pair) else _EXACT_TOLERANCE
    return (abs(a - b) > tolerance * abs(a)) is sympy.true


def _canonical(parsed: Any) -> str:
    """Returns the canonical text by which majority voting groups equal answers, or "" if the value is too large."""
    if isinstance(parsed, str):
        return plain_text(parsed)
    if _is_huge(parsed):
        return ""
    exact = parsed.xreplace({expr: sympy.Rational(str(expr)) for expr in parsed.atoms(sympy.Float)})
    if percent := exact.atoms(sympy.UnevaluatedExpr):
        return f"{exact.xreplace(dict.fromkeys(percent, 1))}%"
    return " ".join(str(exact.doit()).split())


def _is_huge(parsed: Any) -> bool:
    """Returns whether an expression is too large to evaluate.

    Without this check, a correct answer such as 2^{2023!} would time out while its `pred` field is computed.
    """
    growing = (sympy.Pow, sympy.factorial)
    # `sizes` holds the exponents and the factorials' arguments. If one of them itself contains a power or a factorial,
    # the expression counts as huge. The power x^-1 is exempt, because that is how sympy writes a division.
    sizes = [expr.args[-1] for expr in parsed.atoms(*growing)]
    return any(
        any(inner.args[-1] != -1 for inner in size.atoms(*growing))
        or any(abs(number) > _LARGEST_EXPONENT for number in size.atoms(sympy.Integer))
        for size in sizes
    )


def _try_sympy(function: Callable[..., T], *parsed: Any) -> T | None:
    """Returns `function(*parsed)`, or None if sympy can't evaluate or print what the model wrote."""
    try:
        return function(*parsed)
    except MemoryError:
        raise
    except Exception:  # noqa: BLE001 (sympy's errors share no narrower base)
        return None
