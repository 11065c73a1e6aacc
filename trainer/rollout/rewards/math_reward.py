"""The built-in `math` reward: compares a response's final answer with the truth, through math-verify.

Only workers import this. math-verify's own time-outs are off, since they would pass for wrong answers.
"""

import functools
import logging
import re
from decimal import Decimal
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from trainer.rollout.rewards.answers import final_answer, last_box
from trainer.rollout.rewards.math_options import MathOptions

_INTEGER = re.compile(r"(?P<sign>[-+]?)(?P<digits>[0-9]+|[1-9][0-9]{0,2}(?:[, ][0-9]{3})+)(?:\.0*)?")
_THOUSANDS_MARK = re.compile(r"(?<=\d)(?:\{,\}|,\\!\s*|\\,)(?=\d{3}(?!\d))")
_STYLED = re.compile(r"\\(?:text|textbf|mathbf|mathrm)\{([^{}]*)\}")
_SYMBOLS = str.maketrans({"\u03c0": r"\pi ", "\u00d7": r"\times ", "\u00f7": "/", "\u00b0": r"^\circ"})
_PRED_CHARACTERS = 100
_DIGITS_COMPARED = 60
_EXACT_TOLERANCE = 1e-50
_DECIMAL_TOLERANCE = 1e-3

# Every worker would warn of what is intended.
for _name in ("math_verify.parser", "math_verify.grader"):
    logging.getLogger(_name).addFilter(
        lambda record: not record.getMessage().startswith("Timeout is disabled")
    )


def compute_score(solution_str: str, ground_truth: Any, options: MathOptions) -> dict[str, Any]:
    truth = _truth_text(ground_truth)
    answer = final_answer(solution_str, options.answer_format)
    correct, pred = False, None
    if answer:
        several = len(answer.listed) > 1 and not _integer(truth) and ("," in truth or r"\pm" in truth)
        correct, pred = _judge(_tidy(", ".join(answer.listed) if several else answer.text), truth)
    return {
        "score": options.correct_score if correct else options.wrong_score,
        "acc": float(correct),
        "pred": pred and pred[:_PRED_CHARACTERS],
        "no_answer": float(answer is None),
    }


@functools.cache
def warm_up() -> None:
    """The parser and sympy load much on first use, which must not count against a response."""
    _judge(r"\frac{x^2}{2} + \sqrt{2}", "x + 1")


def _truth_text(truth: Any) -> str:
    if isinstance(truth, list | tuple):
        text = ", ".join(map(_truth_text, truth))
    elif isinstance(truth, float):
        text = format(Decimal(str(truth)), "f")
    else:
        text = "" if truth is None else str(truth).rpartition("####")[2]
    box = last_box(text)
    text = _tidy(box.text if box else text)
    if not text:
        raise ValueError(f"the ground truth is {truth!r}, so there is nothing to compare with")
    return text


def _tidy(text: str) -> str:
    text = _THOUSANDS_MARK.sub("", re.sub(r"\\?\$|\\[()]", "", text).translate(_SYMBOLS))
    text = re.sub(r"\u221a\s*(\d+|[a-z]|\([^()]*\))", r"\\sqrt{\1}", text)
    text = re.sub(r"(?<![\\A-Za-z])pi(?![A-Za-z])", r"\\pi ", text)
    return " ".join(text.split()).removesuffix(".")


def _judge(answer: str, truth: str) -> tuple[bool, str]:
    """Whether the answer is right, and its canonical text."""
    if "=" not in truth and not re.search(r"[<>;]|\\[lg]e|=.*,.*=", answer):
        answer = re.split(r"=|\\approx", answer)[-1].strip() or answer
    whole, true_whole = _integer(answer), _integer(truth)
    if whole and true_whole:
        return whole == true_whole, whole
    parsed, true_parsed = _parse(whole or answer), _parse(true_whole or truth)
    correct = _words(answer) == _words(truth) or (
        verify(true_parsed, parsed, timeout_seconds=None) and not _differ_in_value(true_parsed[0], parsed[0])
    )
    return correct, whole or (_canonical(parsed[0]) if parsed else None) or answer


def _integer(text: str) -> str | None:
    """Without sign, separators or zeros that change nothing. As text, since int() refuses long numbers."""
    match = _INTEGER.fullmatch(text)
    if not match:
        return None
    digits = re.sub("[, ]", "", match["digits"]).lstrip("0")
    return match["sign"].strip("+") + digits if digits else "0"


def _words(text: str) -> str:
    plain = _STYLED.sub(r"\1", text).strip()
    return plain.lower() if re.fullmatch(r"[A-Za-z ]{2,}", plain) else plain


@functools.lru_cache(maxsize=1024)
def _parse(latex: str) -> list[Any]:
    """Its sympy form if it has one, and then its normalised text."""
    parsed: list[Any] = parse(rf"\boxed{{{latex}}}", [LatexExtractionConfig()], parsing_timeout=None)
    return parsed


def _differ_in_value(first: Any, second: Any) -> bool:
    """math-verify's tolerances are absolute, so that it takes all tiny numbers for equal."""
    if isinstance(first, sympy.Tuple) and isinstance(second, sympy.Tuple):
        return any(map(_differ_in_value, first, second))
    if isinstance(first, sympy.Eq) != isinstance(second, sympy.Eq):
        first, second = (side.rhs if isinstance(side, sympy.Eq) else side for side in (first, second))
    elif isinstance(first, sympy.Eq) and first.lhs == second.lhs:
        first, second = first.rhs, second.rhs
    pair = (first, second)
    # A percentage holds an UnevaluatedExpr, and rightly matches both 50 and 0.5.
    if not all(
        isinstance(one, sympy.Expr) and one.is_number and not one.has(sympy.UnevaluatedExpr) for one in pair
    ):
        return False
    # Zero has no relative error, and an expression for it evaluates to mere noise.
    if any(one.is_zero for one in pair):
        return any(one.is_zero is False for one in pair)
    a, b = (one.evalf(_DIGITS_COMPARED) for one in pair)
    if not (a.is_finite and b.is_finite):
        return False
    tolerance = _DECIMAL_TOLERANCE if any(one.has(sympy.Float) for one in pair) else _EXACT_TOLERANCE
    return (abs(a - b) > tolerance * abs(a)) is sympy.true


def _canonical(parsed: Any) -> str | None:
    if isinstance(parsed, str):
        return _words(parsed)
    try:
        exact = parsed.xreplace({one: sympy.Rational(str(one)) for one in parsed.atoms(sympy.Float)})
        if percent := exact.atoms(sympy.UnevaluatedExpr):
            return f"{exact.xreplace(dict.fromkeys(percent, 1))}%"
        return " ".join(str(exact.doit()).split())
    except (ArithmeticError, AttributeError, NotImplementedError, RecursionError, TypeError, ValueError):
        # sympy parses more than it can evaluate or print. This text is only a label, never the verdict.
        return None
