"""Reads the words of a script: quotes, escapes and expansions."""

import bisect
import re
from abc import ABC, abstractmethod

from runner.verl.shell.tree import Arithmetic, Block, Parameter, Part, Substitution, Text, Word
from trainer.errors import BadInput

WORD_ENDS = " \t\n;&|<>()"

_PLAIN = re.compile(r"[\w.=,+]+")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}


class Scanner(ABC):
    def __init__(self, text: str, source: str, first_line: int = 1) -> None:
        self.text, self.source, self.at = text, source, 0
        self._first_line = first_line
        self._line_ends = [match.start() for match in re.finditer("\n", text)]

    @abstractmethod
    def block(self, *ends: str) -> Block:
        """The commands up to one of these, which is left unread."""

    @property
    def line(self) -> int:
        return self._first_line + bisect.bisect_left(self._line_ends, self.at)

    @property
    def place(self) -> str:
        return f"{self.source}:{self.line}"

    def sees(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern).match(self.text, self.at)

    def take(self, pattern: str) -> re.Match[str] | None:
        if match := self.sees(pattern):
            self.at = match.end()
        return match

    def close(self, pattern: str, opening: str, place: str) -> re.Match[str]:
        if match := self.take(pattern):
            return match
        raise BadInput(f"{place}: the {opening} here is never closed; `bash -n` on the file tells more")

    def word(self, ends: str = WORD_ENDS, quoted: bool = False) -> Word:
        parts: list[Part] = []
        while self.at < len(self.text) and self.text[self.at] not in ends:
            parts += self._parts(quoted)
        return tuple(parts)

    def arithmetic(self, quoted: bool) -> Arithmetic:
        """From after `((`."""
        place, parts, depth = self.place, list(self.word("()", quoted=True)), 0
        while bracket := self.take(r"[()]" if depth else r"\("):
            depth += 1 if bracket[0] == "(" else -1
            parts += [Text(bracket[0], True), *self.word("()", quoted=True)]
        self.close(r"\)\)", "((", place)
        return Arithmetic(tuple(parts), quoted)

    def substitution(self, quoted: bool) -> Substitution:
        """From after `$(`."""
        place, body = self.place, self.block(")")
        self.close(r"\)", "(", place)
        return Substitution(body, quoted)

    def _parts(self, quoted: bool) -> Word:
        if plain := _PLAIN.match(self.text, self.at):
            self.at = plain.end()
            return (Text(plain[0], quoted),)
        place, line, character = self.place, self.line, self.text[self.at]
        self.at += 1
        if character == "\\" and (escaped := self.take(r'[$`"\\\n]' if quoted else r"[\s\S]")):
            return () if escaped[0] == "\n" else (Text(escaped[0], True),)
        if character == "'" and not quoted:
            return (Text(self.close(r"([^']*)'", "'", place)[1], True),)
        if character == '"':
            inner = self.word('"', quoted=True)
            self.close('"', '"', place)
            return inner or (Text("", True),)
        if character == "`":
            body = self.close(r"((?:[^`\\]|\\[\s\S])*)`", "`", place)[1]
            return (Substitution(type(self)(body, self.source, line).block(), quoted),)
        return (self._expansion(quoted) if character == "$" else Text(character, quoted),)

    def _expansion(self, quoted: bool) -> Part:
        if self.take(r"\(\("):
            return self.arithmetic(quoted)
        if self.take(r"\("):
            return self.substitution(quoted)
        if self.take(r"\{"):
            return self._braces(quoted)
        if not quoted and (escaped := self.take(r"'((?:[^'\\]|\\.)*)'")):
            return Text(re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[0]), escaped[1]), True)
        name = self.take(r"(?a)[A-Za-z_]\w*|[\d@*#?$!-]")
        return Parameter(name[0], quoted) if name else Text("$", quoted)

    def _braces(self, quoted: bool) -> Parameter:
        place = self.place
        prefix = self.take(r"[#!](?=[\w@*])")
        name = self.take(r"(?a)\w+|[@*#?$!-]")
        index: Word = ()
        if self.take(r"\["):
            index = self.word("]")
            self.close(r"\]", "[", place)
        found = self.take(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|(?=\})")
        operator = found[0] if found else "unknown"
        # Double quotes around the braces quote a default, but not a pattern.
        is_default = operator.lstrip(":") in ("-", "=", "+", "?")
        operand = self.word("/}" if operator.startswith("/") else "}", quoted and is_default)
        replacement = self.word("}") if self.take("/") else ()
        self.close(r"\}", "${", place)
        return Parameter(
            name[0] if name else "", quoted, prefix[0] if prefix else "", index, operator, operand, replacement
        )
