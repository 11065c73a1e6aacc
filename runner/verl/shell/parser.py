"""Parses the commands of a script by recursive descent. Redirections and here-documents are skipped.

tree-sitter-bash 0.25 can't replace this parser, because it silently misreads ordinary lines. For example, it reads
`out=$HOME/$project/$name` as an assignment followed by a command.
"""

import re

from runner.verl.shell.scanner import Scanner
from runner.verl.shell.tree import (
    Assignment,
    Block,
    Case,
    Chain,
    Command,
    For,
    Function,
    If,
    Not,
    Parameter,
    Simple,
    Test,
    Text,
    While,
    Word,
)
from trainer.errors import BadInput

DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")

_BOUNDARY = r"(?![^\s;&|<>()])"
_ASSIGNMENT = r"(?a)([A-Za-z_]\w*)(?:\[([^]\n]*)\])?(\+?)="


class Parser(Scanner):
    """A parser for one text. `source` and `first_line` say where the text is from, for messages."""

    def __init__(self, text: str, source: str, first_line: int = 1) -> None:
        super().__init__(text, source, first_line)
        self._heredoc_delimiters: list[str] = []
        """The delimiters of the here-documents whose bodies start after the next newline."""

    def block(self, *ends: str) -> Block:
        commands: list[Command] = []
        while True:
            self._skip(newlines=True)
            if self.position == len(self.text) or any(self.peek(_token_pattern(end)) for end in ends):
                return Block(commands)
            commands.append(self._chain())
            self._skip()
            self.accept(r";(?![;&])|&")

    def _skip(self, newlines: bool = False) -> None:
        """Skips blanks, line continuations and a comment. With `newlines`, also skips newlines and here-documents."""
        while self.accept(r"(?:[ \t]|\\\n|\\\Z)*(?:#.*)?") and newlines and self.accept("\n"):
            while self._heredoc_delimiters:
                self.accept(rf"(?:.*\n)*?\t*{re.escape(self._heredoc_delimiters.pop(0))}(?:\n|\Z)|[\s\S]*")

    def _keyword(self, word: str) -> bool:
        """Consumes the reserved word if it comes next, and returns whether it did."""
        self._skip()
        return bool(self.accept(_token_pattern(word)))

    def _block_until(self, end: str, opening: str, location: str) -> Block:
        """Reads commands up to the token `end`, and consumes that token."""
        body = self.block(end)
        self.expect(_token_pattern(end), opening, location)
        return body

    def _chain(self) -> Command:
        """Reads pipelines that are joined by `&&` and `||`."""
        command = self._pipeline()
        while operator := self.accept(r"&&|\|\|"):
            self._skip(newlines=True)
            command = Chain(command, operator[0], self._pipeline())
        return command

    def _pipeline(self) -> Command:
        if self._keyword("!"):
            return Not(self._pipeline())
        command = self._command()
        while self._skip_redirection():
            pass
        if self.accept(r"\|(?!\|)&?"):
            self._skip(newlines=True)
            return Chain(command, "|", self._pipeline())
        return command

    def _command(self) -> Command:
        location = self.location
        if self.accept(r"\(\("):
            return self.arithmetic(quoted=True)
        if self.accept(r"\("):
            return Block(self._block_until(")", "(", location).commands, is_subshell=True)
        if named := self.accept(r"function[ \t]+([\w:.-]+)[ \t]*(?:\(\))?|([\w:.-]+)[ \t]*\([ \t]*\)"):
            self._skip(newlines=True)
            return Function(named[1] or named[2], self._command())
        keyword = self.accept(r"(\{|\[\[|if|case|for|while|until)" + _BOUNDARY)
        match keyword[0] if keyword else None:
            case "{":
                return self._block_until("}", "{", location)
            case "[[":
                return self._test(location)
            case "if":
                return self._if(location)
            case "case":
                return self._case(location)
            case "for":
                return self._for(location)
            case "while" | "until" as kind:
                condition = self._block_until("do", f"`{kind}`", location)
                return While(
                    location,
                    Not(condition) if kind == "until" else condition,
                    self._block_until("done", "loop", location),
                )
        return self._simple(location)

    def _if(self, location: str) -> If:
        condition, then = self._block_until("then", "`if`", location), self.block("elif", "else", "fi")
        if self._keyword("elif"):
            return If(condition, then, self._if(location))
        self._keyword("else")
        return If(condition, then, self._block_until("fi", "`if`", location))

    def _case(self, location: str) -> Case:
        self._skip()
        subject = self.word()
        arms: list[tuple[list[Word], Block]] = []
        self._skip(newlines=True)
        self.expect(_token_pattern("in"), "`case`", location)
        while True:
            self._skip(newlines=True)
            if self._keyword("esac"):
                return Case(subject, arms)
            self.accept(r"\(")
            patterns = self._words()
            while self.accept(r"\|"):
                patterns += self._words()
            self.expect(r"\)", "`case`", location)
            arms.append((patterns, self.block(";;", "esac")))
            self.accept(";;")

    def _for(self, location: str) -> Command:
        self._skip()
        if self.accept(r"\(\("):
            header = self.arithmetic(quoted=True)
            return While(location, header, self._loop_body(location))
        name = self.expect(r"\w+", "`for`", location)[0]
        words: list[Word] = self._words() if self._keyword("in") else [(Parameter("@", True),)]
        return For(name, words, self._loop_body(location))

    def _loop_body(self, location: str) -> Block:
        self.accept(r"[ \t]*;")
        self._block_until("do", "`for`", location)
        return self._block_until("done", "loop", location)

    def _test(self, location: str) -> Test:
        words: list[Word] = []
        while True:
            self._skip(newlines=True)
            if self.position == len(self.text) or self.peek(_token_pattern("]]")):
                self.expect(r"\]\]", "[[", location)
                return Test(location, words)
            if operator := self.accept(r"=~(?=\s)"):
                self._skip()
                words += [(Text(operator[0], False),), self.word(" \t\n")]
            elif operator := self.accept(r"&&|\|\||[;&|<>()]"):
                words.append((Text(operator[0], False),))
            else:
                words.append(self.word())

    def _words(self, newlines: bool = False) -> list[Word]:
        words: list[Word] = []
        while True:
            self._skip(newlines)
            if not (word := self.word()):
                return words
            words.append(word)

    def _simple(self, location: str) -> Simple:
        start, is_declaration = self.position, False
        assignments: list[Assignment] = []
        words: list[Word] = []
        while True:
            if self._skip_redirection():
                continue
            if (is_declaration or not words) and (target := self.accept(_ASSIGNMENT)):
                assignments.append(Assignment(target[1], target[2], bool(target[3]), self._assigned_value(location)))
            elif word := (self.substitution(True),) if self.accept(r"[<>]\(") else self.word():
                is_declaration = is_declaration or (
                    not words and word in [(Text(name, False),) for name in DECLARATIONS]
                )
                words.append(word)
            elif self.position == start:
                raise BadInput(f"{location}: can't read this as bash; run `bash -n` on the file for details")
            else:
                return Simple(location, assignments, words)

    def _assigned_value(self, location: str) -> Word | list[Word]:
        if not self.accept(r"\("):
            return self.word()
        words = self._words(newlines=True)
        self.expect(r"\)", "array", location)
        return words

    def _skip_redirection(self) -> bool:
        """Consumes a redirection if one comes next, and returns whether it did."""
        self._skip()
        operator = self.accept(r"\d*(<<<|<<-?|&>>?|>>|[<>][&|]?)(?!\()[ \t]*")
        if operator:
            target = (self.substitution(True),) if self.accept(r"[<>]\(") else self.word()
            if operator[1] in ("<<", "<<-"):
                self._heredoc_delimiters.append("".join(part.text for part in target if isinstance(part, Text)))
        return bool(operator)


def _token_pattern(text: str) -> str:
    """Returns a regular expression that matches the text as a whole token, and not as the start of a longer word."""
    return re.escape(text) + ("" if text in (")", ";;") else _BOUNDARY)
