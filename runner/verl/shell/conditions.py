"""Evaluates `[ ]` and `[[ ]]` in three-valued logic: true, false or unknown.

With known operands, `=`, `==`, `!=`, `-n`, `-z` and the numeric comparisons give true or false. Every other operator,
such as a file test or `=~`, gives unknown.
"""

import fnmatch
import operator
import re
from collections import deque
from collections.abc import Callable, Sequence

from runner.verl.unknowns import drop_unknowns, drop_unset, first_unknown, unknown

Status = bool | str
"""A command's exit status: True for success, and False for failure. If the status depends on an unknown value, it is
that value's marker string (see `runner.verl.unknowns`)."""

_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_BINARY = {"=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_NUMERIC}


def negated(status: Status) -> Status:
    return status if isinstance(status, str) else not status


def either(left: Status, right: Status) -> Status:
    """Returns the logical OR: true if one side is true, even if the other is unknown."""
    return True if True in (left, right) else left or right


def both(left: Status, right: Status) -> Status:
    """Returns the logical AND: false if one side is false, even if the other is unknown."""
    return negated(either(negated(left), negated(right)))


def is_nonempty(text: str) -> Status:
    return bool(drop_unknowns(text)) or first_unknown(drop_unset(text)) or False


def matches(text: str, pattern: str) -> Status:
    """Returns whether the text matches a glob pattern."""
    text, pattern = drop_unset(text), drop_unset(pattern)
    return pattern == "*" or first_unknown(text + pattern) or fnmatch.fnmatchcase(text, pattern)


def evaluate_test(words: Sequence[str], patterns: Sequence[str], location: str) -> Status:
    """Evaluates the expanded words of a test.

    `patterns` holds the same words as glob patterns. The right operand of `=`, `==` or `!=` is taken from `patterns`.
    """
    undecided = unknown(f"the test at {location} depends on the machine")
    rest = deque(zip(map(drop_unset, words), patterns, strict=True))

    def accept(*symbols: str) -> bool:
        return bool(rest and rest[0][0] in symbols and rest.popleft())

    def disjunction() -> Status:
        status = conjunction()
        return either(status, disjunction()) if accept("||", "-o") else status

    def conjunction() -> Status:
        status = primary()
        return both(status, conjunction()) if accept("&&", "-a") else status

    def primary() -> Status:
        if len(rest) > 2 and rest[1][0] in _BINARY:
            (left, _), (symbol, _), (right, pattern) = rest.popleft(), rest.popleft(), rest.popleft()
            return _compare(left, symbol, right, pattern, undecided)
        if accept("!"):
            return negated(primary())
        if accept("("):
            status = disjunction()
            return status if accept(")") else undecided
        word = rest.popleft()[0] if rest else ""
        if not (rest and re.fullmatch(r"-[A-Za-z]", word)):
            return is_nonempty(word)
        nonempty = is_nonempty(rest.popleft()[0])
        return {"-n": nonempty, "-z": negated(nonempty)}.get(word, undecided)

    status = disjunction()
    return undecided if rest else status


def _compare(left: str, symbol: str, right: str, pattern: str, undecided: str) -> Status:
    if symbol in ("=", "==", "!="):
        return negated(matches(left, pattern)) if symbol == "!=" else matches(left, pattern)
    if symbol in _NUMERIC and all(re.fullmatch(r"-?[0-9]{1,18}", side) for side in (left, right)):
        return _NUMERIC[symbol](int(left), int(right))
    return first_unknown(left + right) or undecided
