"""Reads the commands of a script. Redirections and here-documents are passed over."""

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
    def __init__(self, text: str, source: str, first_line: int = 1) -> None:
        super().__init__(text, source, first_line)
        self._document_ends: list[str] = []

    def block(self, *ends: str) -> Block:
        commands: list[Command] = []
        while True:
            self._skip(newlines=True)
            if self.at == len(self.text) or any(self.sees(_token(end)) for end in ends):
                return Block(commands)
            commands.append(self._chain())
            self._skip()
            self.take(r";(?![;&])|&")

    def _skip(self, newlines: bool = False) -> None:
        while self.take(r"(?:[ \t]|\\\n|\\\Z)*(?:#.*)?") and newlines and self.take("\n"):
            while self._document_ends:
                self.take(rf"(?:.*\n)*?\t*{re.escape(self._document_ends.pop(0))}(?:\n|\Z)|[\s\S]*")

    def _keyword(self, word: str) -> bool:
        self._skip()
        return bool(self.take(_token(word)))

    def _until(self, end: str, opening: str, place: str) -> Block:
        body = self.block(end)
        self.close(_token(end), opening, place)
        return body

    def _chain(self) -> Command:
        command = self._pipeline()
        while operator := self.take(r"&&|\|\|"):
            self._skip(newlines=True)
            command = Chain(command, operator[0], self._pipeline())
        return command

    def _pipeline(self) -> Command:
        if self._keyword("!"):
            return Not(self._pipeline())
        command = self._command()
        while self._redirection():
            pass
        if self.take(r"\|(?!\|)&?"):
            self._skip(newlines=True)
            return Chain(command, "|", self._pipeline())
        return command

    def _command(self) -> Command:
        place = self.place
        if self.take(r"\(\("):
            return self.arithmetic(quoted=True)
        if self.take(r"\("):
            return Block(self._until(")", "(", place).commands, is_subshell=True)
        if named := self.take(r"function[ \t]+([\w:.-]+)[ \t]*(?:\(\))?|([\w:.-]+)[ \t]*\([ \t]*\)"):
            self._skip(newlines=True)
            return Function(named[1] or named[2], self._command())
        keyword = self.take(r"(\{|\[\[|if|case|for|while|until)" + _BOUNDARY)
        match keyword[0] if keyword else None:
            case "{":
                return self._until("}", "{", place)
            case "[[":
                return self._test(place)
            case "if":
                return self._if(place)
            case "case":
                return self._case(place)
            case "for":
                return self._for(place)
            case "while" | "until" as kind:
                condition = self._until("do", f"`{kind}`", place)
                return While(
                    place, Not(condition) if kind == "until" else condition, self._until("done", "loop", place)
                )
        return self._simple(place)

    def _if(self, place: str) -> If:
        condition, then = self._until("then", "`if`", place), self.block("elif", "else", "fi")
        if self._keyword("elif"):
            return If(condition, then, self._if(place))
        self._keyword("else")
        return If(condition, then, self._until("fi", "`if`", place))

    def _case(self, place: str) -> Case:
        self._skip()
        subject = self.word()
        arms: list[tuple[list[Word], Block]] = []
        self._skip(newlines=True)
        self.close(_token("in"), "`case`", place)
        while True:
            self._skip(newlines=True)
            if self._keyword("esac"):
                return Case(subject, arms)
            self.take(r"\(")
            patterns = self._words()
            while self.take(r"\|"):
                patterns += self._words()
            self.close(r"\)", "`case`", place)
            arms.append((patterns, self.block(";;", "esac")))
            self.take(";;")

    def _for(self, place: str) -> Command:
        self._skip()
        if self.take(r"\(\("):
            header = self.arithmetic(quoted=True)
            return While(place, header, self._loop_body(place))
        name = self.close(r"\w+", "`for`", place)[0]
        words: list[Word] = self._words() if self._keyword("in") else [(Parameter("@", True),)]
        return For(name, words, self._loop_body(place))

    def _loop_body(self, place: str) -> Block:
        self.take(r"[ \t]*;")
        self._until("do", "`for`", place)
        return self._until("done", "loop", place)

    def _test(self, place: str) -> Test:
        words: list[Word] = []
        while True:
            self._skip(newlines=True)
            if self.at == len(self.text) or self.sees(_token("]]")):
                self.close(r"\]\]", "[[", place)
                return Test(place, words)
            if operator := self.take(r"=~(?=\s)"):
                self._skip()
                words += [(Text(operator[0], False),), self.word(" \t\n")]
            elif operator := self.take(r"&&|\|\||[;&|<>()]"):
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

    def _simple(self, place: str) -> Simple:
        start, declares = self.at, False
        assignments: list[Assignment] = []
        words: list[Word] = []
        while True:
            if self._redirection():
                continue
            if (declares or not words) and (target := self.take(_ASSIGNMENT)):
                assignments.append(Assignment(target[1], target[2], bool(target[3]), self._value(place)))
            elif word := (self.substitution(True),) if self.take(r"[<>]\(") else self.word():
                declares = declares or (not words and word in [(Text(name, False),) for name in DECLARATIONS])
                words.append(word)
            elif self.at == start:
                raise BadInput(f"{place}: can't read this as bash; `bash -n` on the file tells more")
            else:
                return Simple(place, assignments, words)

    def _value(self, place: str) -> Word | list[Word]:
        if not self.take(r"\("):
            return self.word()
        words = self._words(newlines=True)
        self.close(r"\)", "array", place)
        return words

    def _redirection(self) -> bool:
        self._skip()
        operator = self.take(r"\d*(<<<|<<-?|&>>?|>>|[<>][&|]?)(?!\()[ \t]*")
        if operator:
            target = (self.substitution(True),) if self.take(r"[<>]\(") else self.word()
            if operator[1] in ("<<", "<<-"):
                self._document_ends.append("".join(part.text for part in target if isinstance(part, Text)))
        return bool(operator)


def _token(text: str) -> str:
    return re.escape(text) + ("" if text in (")", ";;") else _BOUNDARY)
