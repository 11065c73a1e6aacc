"""Bash's arithmetic, on whole numbers of 64 bits."""

import operator
import re
from collections import deque
from collections.abc import Callable

from runner.verl.gaps import first_gap, gap

_TOKEN = re.compile(r"\d+#\w+|\w+|\*\*|<<|>>|[<>=!]=|&&|\|\||\S")
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": operator.pos, "!": operator.not_, "~": operator.inv}


def _quotient(left: int, right: int) -> int:
    """Rounds toward 0, where Python rounds down."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise ValueError
    return pow(base, exponent, 2**64)


_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge},
    {"<<": lambda left, right: left << right % 64, ">>": lambda left, right: left >> right % 64},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda left, right: left - right * _quotient(left, right)},
    {"**": _power},
]
"""From the loosest to the tightest."""
_LEVEL_OF = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols}


class _Unknown(Exception):
    """Holds the gap of a variable."""


def calculate(expression: str, value_of: Callable[[str], str]) -> str:
    """The number as text, or a gap."""
    try:
        return str(_evaluate(expression, value_of))
    except _Unknown as unknown:
        return str(unknown)
    except (ValueError, IndexError, ZeroDivisionError):
        return gap("its arithmetic is not on whole numbers alone, or divides by 0")


def _evaluate(expression: str, value_of: Callable[[str], str]) -> int:
    if unknown := first_gap(expression):
        raise _Unknown(unknown)
    tokens = deque([*(_TOKEN.findall(expression) or ["0"]), ""])

    def expect(symbol: str) -> None:
        if tokens.popleft() != symbol:
            raise ValueError

    def choice() -> int:
        condition = binary(0)
        if tokens[0] != "?":
            return condition
        expect("?")
        then = choice()
        expect(":")
        otherwise = choice()
        return then if condition else otherwise

    def binary(lowest: int) -> int:
        left = operand()
        while (level := _LEVEL_OF.get(tokens[0], -1)) >= lowest:
            symbol = tokens.popleft()
            left = _wrapped(_LEVELS[level][symbol](left, binary(level if symbol == "**" else level + 1)))
        return left

    def operand() -> int:
        token = tokens.popleft()
        if token in _UNARY:
            return _wrapped(_UNARY[token](operand()))
        if token == "(":
            inner = choice()
            expect(")")
            return inner
        if token.isidentifier():
            return _evaluate(value_of(token), value_of)
        base, _, digits = token.rpartition("#")
        return _wrapped(int(digits, int(base) if base else 8 if re.fullmatch(r"0\d+", token) else 0))

    result = choice()
    expect("")
    return result


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63
