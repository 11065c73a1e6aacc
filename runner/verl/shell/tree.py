"""The words and commands of a parsed script."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Text:
    text: str
    quoted: bool


@dataclass(frozen=True)
class Parameter:
    """`${PREFIX NAME [INDEX] OPERATOR OPERAND / REPLACEMENT}`, of which only the name is needed."""

    name: str
    quoted: bool
    prefix: str = ""
    index: Word = ()
    operator: str = ""
    operand: Word = ()
    replacement: Word = ()


@dataclass(frozen=True)
class Arithmetic:
    """`$(( ))` within a word, or `(( ))` as a command."""

    expression: Word
    quoted: bool


@dataclass(frozen=True)
class Substitution:
    body: Block
    quoted: bool


Part = Text | Parameter | Arithmetic | Substitution
Word = tuple[Part, ...]


@dataclass(frozen=True)
class Assignment:
    name: str
    index: str | None
    appends: bool
    value: Word | list[Word]


@dataclass(frozen=True)
class Simple:
    place: str
    assignments: list[Assignment]
    """Those before the command, or those that `export` and its like are given."""
    words: list[Word]


@dataclass(frozen=True)
class Test:
    """`[[ ]]`."""

    place: str
    words: list[Word]


@dataclass(frozen=True)
class Not:
    command: Command


@dataclass(frozen=True)
class Chain:
    left: Command
    operator: str
    """`&&`, `||` or `|`."""
    right: Command


@dataclass(frozen=True)
class Block:
    commands: list[Command]
    is_subshell: bool = False


@dataclass(frozen=True)
class If:
    condition: Command
    then: Command
    otherwise: Command


@dataclass(frozen=True)
class Case:
    subject: Word
    arms: list[tuple[list[Word], Block]]


@dataclass(frozen=True)
class For:
    name: str
    words: list[Word]
    body: Block


@dataclass(frozen=True)
class While:
    place: str
    condition: Command
    body: Command


@dataclass(frozen=True)
class Function:
    name: str
    body: Command


Command = Simple | Test | Arithmetic | Not | Chain | Block | If | Case | For | While | Function
