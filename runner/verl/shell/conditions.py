"""Decides `[ ]` and `[[ ]]`, where text and numbers alone do."""

import fnmatch
import operator
import re
from collections import deque
from collections.abc import Callable, Sequence

from runner.verl.gaps import as_bash_sees, drop_gaps, first_gap, gap

Verdict = bool | str
"""True, false, or the gap that it depends on."""

_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_BINARY = {"=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_NUMERIC}


def negated(verdict: Verdict) -> Verdict:
    return verdict if isinstance(verdict, str) else not verdict


def either(left: Verdict, right: Verdict) -> Verdict:
    return True if True in (left, right) else left or right


def both(left: Verdict, right: Verdict) -> Verdict:
    return negated(either(negated(left), negated(right)))


def is_filled(text: str) -> Verdict:
    return bool(drop_gaps(text)) or first_gap(as_bash_sees(text)) or False


def matches(text: str, pattern: str) -> Verdict:
    text, pattern = as_bash_sees(text), as_bash_sees(pattern)
    return pattern == "*" or first_gap(text + pattern) or fnmatch.fnmatchcase(text, pattern)


def decide(words: Sequence[str], patterns: Sequence[str], place: str) -> Verdict:
    """`patterns` are the same words as they read to the right of `==`."""
    undecided = gap(f"the test at {place} depends on the machine")
    rest = deque(zip(map(as_bash_sees, words), patterns, strict=True))

    def take(*symbols: str) -> bool:
        return bool(rest and rest[0][0] in symbols and rest.popleft())

    def alternatives() -> Verdict:
        verdict = conjunction()
        return either(verdict, alternatives()) if take("||", "-o") else verdict

    def conjunction() -> Verdict:
        verdict = single()
        return both(verdict, conjunction()) if take("&&", "-a") else verdict

    def single() -> Verdict:
        if len(rest) > 2 and rest[1][0] in _BINARY:
            (left, _), (symbol, _), (right, pattern) = rest.popleft(), rest.popleft(), rest.popleft()
            return _compare(left, symbol, right, pattern, undecided)
        if take("!"):
            return negated(single())
        if take("("):
            verdict = alternatives()
            return verdict if take(")") else undecided
        word = rest.popleft()[0] if rest else ""
        if not (rest and re.fullmatch(r"-[A-Za-z]", word)):
            return is_filled(word)
        filled = is_filled(rest.popleft()[0])
        return {"-n": filled, "-z": negated(filled)}.get(word, undecided)

    verdict = alternatives()
    return undecided if rest else verdict


def _compare(left: str, symbol: str, right: str, pattern: str, undecided: str) -> Verdict:
    if symbol in ("=", "==", "!="):
        return negated(matches(left, pattern)) if symbol == "!=" else matches(left, pattern)
    if symbol in _NUMERIC and all(re.fullmatch(r"-?[0-9]{1,18}", side) for side in (left, right)):
        return _NUMERIC[symbol](int(left), int(right))
    return first_gap(left + right) or undecided
