"""Scans the words of a script, with their quotes, escapes and expansions."""

import bisect
import re
from abc import ABC, abstractmethod

from runner.verl.shell.tree import Arithmetic, Block, Parameter, Part, Substitution, Text, Word
from trainer.errors import BadInput

WORD_ENDS = " \t\n;&|<>()"

_PLAIN = re.compile(r"[\w.=,+]+")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}


class Scanner(ABC):
    """A cursor that reads the words of a script's text.

    A word can contain commands in `$( )`. The scanner reads them with `block`, which the subclass `Parser` implements.
    """

    def __init__(self, text: str, source: str, first_line: int = 1) -> None:
        self.text, self.source, self.position = text, source, 0
        self._first_line = first_line
        self._line_ends = [match.start() for match in re.finditer("\n", text)]

    @abstractmethod
    def block(self, *ends: str) -> Block:
        """Reads commands until the text ends, or until a token in `ends` comes next. That token is not consumed."""

    @property
    def line(self) -> int:
        return self._first_line + bisect.bisect_left(self._line_ends, self.position)

    @property
    def location(self) -> str:
        return f"{self.source}:{self.line}"

    def peek(self, pattern: str) -> re.Match[str] | None:
        """Matches a regular expression at the cursor, without consuming anything."""
        return re.compile(pattern).match(self.text, self.position)

    def accept(self, pattern: str) -> re.Match[str] | None:
        """Matches a regular expression at the cursor, and consumes the match if there is one."""
        if match := self.peek(pattern):
            self.position = match.end()
        return match

    def expect(self, pattern: str, opening: str, location: str) -> re.Match[str]:
        """Consumes the pattern, or raises an error which says that `opening` at `location` is never closed."""
        if match := self.accept(pattern):
            return match
        raise BadInput(f"{location}: the {opening} here is never closed; run `bash -n` on the file for details")

    def word(self, ends: str = WORD_ENDS, quoted: bool = False) -> Word:
        """Reads a word up to an unquoted character of `ends`. `quoted` says whether the cursor is in double quotes."""
        parts: list[Part] = []
        while self.position < len(self.text) and self.text[self.position] not in ends:
            parts += self._parts(quoted)
        return tuple(parts)

    def arithmetic(self, quoted: bool) -> Arithmetic:
        """Reads an arithmetic expression and its closing `))`. The cursor must be just after the `((`."""
        location, parts, depth = self.location, list(self.word("()", quoted=True)), 0
        while bracket := self.accept(r"[()]" if depth else r"\("):
            depth += 1 if bracket[0] == "(" else -1
            parts += [Text(bracket[0], True), *self.word("()", quoted=True)]
        self.expect(r"\)\)", "((", location)
        return Arithmetic(tuple(parts), quoted)

    def substitution(self, quoted: bool) -> Substitution:
        """Reads the commands of a substitution and its closing `)`. The cursor must be just after the `(`."""
        location, body = self.location, self.block(")")
        self.expect(r"\)", "(", location)
        return Substitution(body, quoted)

    def _parts(self, quoted: bool) -> Word:
        """Reads the next piece of a word: plain text, an escape, a quoted string or an expansion."""
        if plain := _PLAIN.match(self.text, self.position):
            self.position = plain.end()
            return (Text(plain[0], quoted),)
        location, line, character = self.location, self.line, self.text[self.position]
        self.position += 1
        if character == "\\" and (escaped := self.accept(r'[$`"\\\n]' if quoted else r"[\s\S]")):
            return () if escaped[0] == "\n" else (Text(escaped[0], True),)
        if character == "'" and not quoted:
            return (Text(self.expect(r"([^']*)'", "'", location)[1], True),)
        if character == '"':
            inner = self.word('"', quoted=True)
            self.expect('"', '"', location)
            return inner or (Text("", True),)
        if character == "`":
            body = self.expect(r"((?:[^`\\]|\\[\s\S])*)`", "`", location)[1]
            return (Substitution(type(self)(body, self.source, line).block(), quoted),)
        return (self._expansion(quoted) if character == "$" else Text(character, quoted),)

    def _expansion(self, quoted: bool) -> Part:
        """Reads what follows a `$`."""
        if self.accept(r"\(\("):
            return self.arithmetic(quoted)
        if self.accept(r"\("):
            return self.substitution(quoted)
        if self.accept(r"\{"):
            return self._braced_parameter(quoted)
        if not quoted and (escaped := self.accept(r"'((?:[^'\\]|\\.)*)'")):
            return Text(re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[0]), escaped[1]), True)
        name = self.accept(r"(?a)[A-Za-z_]\w*|[\d@*#?$!-]")
        return Parameter(name[0], quoted) if name else Text("$", quoted)

    def _braced_parameter(self, quoted: bool) -> Parameter:
        """Reads what follows a `${`."""
        location = self.location
        prefix = self.accept(r"[#!](?=[\w@*])")
        name = self.accept(r"(?a)\w+|[@*#?$!-]")
        index: Word = ()
        if self.accept(r"\["):
            index = self.word("]")
            self.expect(r"\]", "[", location)
        found = self.accept(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|(?=\})")
        operator = found[0] if found else "unknown"
        # Double quotes around `${…}` also quote a default value inside it, but not a pattern.
        is_default = operator.lstrip(":") in ("-", "=", "+", "?")
        operand = self.word("/}" if operator.startswith("/") else "}", quoted and is_default)
        replacement = self.word("}") if self.accept("/") else ()
        self.expect(r"\}", "${", location)
        return Parameter(
            name[0] if name else "", quoted, prefix[0] if prefix else "", index, operator, operand, replacement
        )
