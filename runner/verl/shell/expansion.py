"""Turns a parsed word into text, as bash would."""

import fnmatch
import glob
import re
from collections.abc import Callable, Iterator, Sequence

from runner.verl.gaps import as_bash_sees, first_gap, gap, unset, with_advice
from runner.verl.limits import MAX_VALUE_CHARACTERS, TooLarge, bounded
from runner.verl.shell.arithmetic import calculate
from runner.verl.shell.conditions import is_filled
from runner.verl.shell.tree import Arithmetic, Block, Parameter, Substitution, Text, Word
from runner.verl.shell.variables import Variables

MAX_EDITED_CHARACTERS = 512
"""Matching a pattern against every part of a text takes cubic time."""

Piece = tuple[str, bool, bool] | None
"""A text, whether it is quoted and whether it splits at blanks; None parts the items of an array."""

_CASES: dict[str, Callable[[str], str]] = {
    "^^": str.upper,
    ",,": str.lower,
    "^": lambda text: text[:1].upper() + text[1:],
    ",": lambda text: text[:1].lower() + text[1:],
}


class Expander:
    def __init__(self, variables: Variables, output_of: Callable[[Block], str]) -> None:
        self._variables, self._output_of = variables, output_of

    def fields(self, words: Sequence[Word]) -> list[str]:
        """As a command gets them. No file name is matched."""
        fields: list[str | None] = []
        size = 0
        for word in words:
            fields.append(None)
            for piece in self._pieces(word):
                if piece is None:
                    fields.append(None)
                    continue
                text, quoted, splits = piece
                if (size := size + len(text) + 1) > MAX_VALUE_CHARACTERS:
                    raise TooLarge
                for position, chunk in enumerate(re.split(r"[ \t\n]+", text) if splits else [text]):
                    if position:
                        fields.append(None)
                    if chunk or quoted:
                        fields[-1] = (fields[-1] or "") + chunk
        return [field for field in fields if field is not None]

    def text(self, word: Word) -> str:
        return _joined(piece[0] if piece else " " for piece in self._pieces(word))

    def pattern(self, word: Word) -> str:
        return _joined(glob.escape(piece[0]) if piece[1] else piece[0] for piece in self._pieces(word) if piece)

    def calculate(self, expression: str) -> str:
        """`x = …`, `x += …` and `x++` also assign."""
        if step := re.fullmatch(r"\s*([A-Za-z_]\w*)\s*(\+\+|--)\s*", expression):
            before = self.calculate(step[1])
            self.calculate(f"{step[1]} {step[2][0]}= 1")
            return before
        target = re.fullmatch(r"(?s)\s*([A-Za-z_]\w*)\s*([-+*/%]?)=(?!=)(.*)", expression)
        if not target:
            return calculate(expression, self._variables.text)
        name, symbol, right = target.groups()
        result = self.calculate(f"{name} {symbol} ({right})" if symbol else right)
        self._variables.set(name, [result])
        return result

    def _pieces(self, word: Word) -> Iterator[Piece]:
        for part in word:
            match part:
                case Text():
                    yield part.text, part.quoted, False
                case Arithmetic():
                    yield self.calculate(self.text(part.expression)), part.quoted, False
                case Substitution():
                    yield self._output_of(part.body).rstrip("\n"), part.quoted, not part.quoted
                case Parameter():
                    yield from self._parameter(part)

    def _parameter(self, part: Parameter) -> Iterator[Piece]:
        index = self.text(part.index) if part.index else part.name if part.name in ("@", "*") else "0"
        items = self._items(part, index)
        action = part.operator.lstrip(":")
        if action in ("-", "=", "+", "?"):
            is_given = is_filled("".join(items or [])) if part.operator[0] == ":" else bool(items)
            if action == "+" and isinstance(is_given, str):
                items = [is_given]
            elif action == "+":
                yield "", part.quoted and index != "@", False
                yield from self._operand(part) if is_given else ()
                return
            elif not is_given and action == "-":
                yield "", part.quoted, False
                yield from self._operand(part)
                return
            elif not is_given and action == "=":
                items = [self.text(part.operand)]
                self._variables.set(part.name, items)
        elif part.operator and items:
            items = [self._edit(item, part) for item in items] if index == "0" else [_not_understood(part)]
        if index == "*" and part.quoted:
            items = [" ".join(items or [])]
        for position, item in enumerate(items or ([] if index in ("@", "*") else [unset(part.name)])):
            if position:
                yield None
            yield item, part.quoted, not part.quoted

    def _operand(self, part: Parameter) -> Iterator[Piece]:
        can_export = part.operator[-1] == "-" and part.name.isidentifier() and part.name not in self._variables.values
        for piece in self._pieces(part.operand):
            text = piece[0] if piece else ""
            text = with_advice(text, f"export {part.name} and import again") if can_export else text
            yield piece and (text, piece[1], not piece[1])

    def _items(self, part: Parameter, index: str) -> list[str] | None:
        items = self._variables.get(part.name)
        if not part.name or (part.prefix == "!" and part.index):
            return [_not_understood(part)]
        if index in ("@", "*"):
            return [str(len(items or []))] if part.prefix == "#" else items
        position = self.calculate(index)
        if first_gap(position):
            return [_not_understood(part)]
        items = (items or [])[int(position) :][:1] or None
        text = as_bash_sees("".join(items or []))
        if part.prefix and (unknown := first_gap(text)):
            return [unknown]
        return [str(len(text))] if part.prefix == "#" else self._variables.get(text) if part.prefix else items

    def _edit(self, text: str, part: Parameter) -> str:
        symbol, pattern = part.operator, as_bash_sees(self.pattern(part.operand))
        if unknown := first_gap(text + pattern):
            return unknown
        if symbol in _CASES and not pattern:
            return _CASES[symbol](text)
        if len(text) > MAX_EDITED_CHARACTERS:
            return _not_understood(part)
        if symbol == ":":
            bounds = [self.calculate(bound) for bound in self.text(part.operand).split(":")]
            return first_gap("".join(bounds)) or text[int(bounds[0]) :][: int(bounds[1]) if bounds[1:] else None]
        if symbol in ("#", "##", "%", "%%"):
            return _trimmed(text, symbol, pattern)
        if symbol in ("/", "//"):
            return _replaced(text, pattern, self.text(part.replacement), everywhere=symbol == "//")
        return _not_understood(part)


def _joined(texts: Iterator[str]) -> str:
    whole = ""
    for text in texts:
        whole = bounded(whole + text)
    return whole


def _not_understood(part: Parameter) -> str:
    return gap(f"this use of ${{{part.name}…}} is not understood")


def _trimmed(text: str, symbol: str, pattern: str) -> str:
    cuts = range(len(text) + 1)
    for cut in cuts if symbol in ("#", "%%") else reversed(cuts):
        removed, kept = (text[:cut], text[cut:]) if symbol[0] == "#" else (text[cut:], text[:cut])
        if fnmatch.fnmatchcase(removed, pattern):
            return kept
    return text


def _replaced(text: str, pattern: str, replacement: str, everywhere: bool) -> str:
    done = ""
    while text:
        rest = _trimmed(text, "##", pattern)
        if rest == text:
            done, text = done + text[0], text[1:]
        elif everywhere:
            done, text = bounded(done + replacement), rest
        else:
            return done + replacement + rest
    return done
