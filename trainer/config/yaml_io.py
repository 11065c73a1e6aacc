"""Reads and writes YAML without guessing types: every scalar is read as text, and the schema converts it.

PyYAML's implicit typing would read `1e-6` as a string, `no` as false, `010` as 8, and `12:00:00` as 43200.
"""

from __future__ import annotations

import io
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from trainer.errors import BadInput
from trainer.system.escapes import ESCAPES, lost_command
from trainer.system.text import decode_lines

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES, MAX_CHARACTERS = 100_000, 10_000_000
"""The limits on a document's size after its aliases are expanded."""

NULLS = ("", "~", "null", "Null", "NULL")
RECORD_FILES = ("run.json", "sweep.json")
STORED_FILES = ("config.yaml", "job.yaml")
"""The names of the settings files that Baton itself writes.

A file counts as written by Baton if it has one of these names and its folder also holds one of `RECORD_FILES`. Such a
file skips the check in `_reject_lost_backslash`, because that check must not stop a run from resuming.
"""
BACKSLASH_ADVICE = "between double quotes, write each backslash twice"

Tree = dict[str, Any]

_LOOK_ALIKES = {
    r"(^ *|:)\xa0": "a no-break space",
    r"(^ *|:)\u3000": "a full-width space",
    r"^ *[a-z_.]+\uff1a": "a full-width colon",
}
"""Patterns for Unicode characters that look like YAML's spaces and colons, each with its name.

Such characters come from web pages and East Asian keyboards.
"""
_HASHES = re.compile(r" +(#[#\d].*)")
"""Matches a YAML comment that the user may have meant as part of the value, as in `Give the answer after ####`."""

log = logging.getLogger(__name__)


class Scalar(str):
    """The text of a key or value, together with where it was written."""

    origin: str
    """The location to show in error messages, such as `config.yaml:12`."""
    folder: Path
    """The folder against which a relative path in the text is resolved."""
    quoted: bool

    def __new__(cls, text: str, origin: str, folder: Path, quoted: bool = False) -> Scalar:
        scalar = super().__new__(cls, text)
        scalar.origin, scalar.folder, scalar.quoted = origin, folder, quoted
        return scalar

    def part(self, text: str) -> Scalar:
        """Returns `text` as a Scalar with the same origin, folder and quoting."""
        return Scalar(text, self.origin, self.folder, self.quoted)


def read_text(file: Path) -> str:
    """Returns the text of a small file that a user wrote, such as a config or a launch script."""
    try:
        with file.open("rb") as stream:
            raw = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{file}: {error.strerror}") from error
    if len(raw) > MAX_FILE_BYTES:
        raise BadInput(f"{file}: larger than {MAX_FILE_BYTES // 2**20} MiB, which is too large for a settings file")
    return "".join(decode_lines(io.BytesIO(raw), f"{file}:", "save it as UTF-8"))


def read_yaml(file: Path) -> Tree:
    """Returns the top-level mapping of a YAML file. Its leaves are Scalars or None."""
    is_stored = file.name in STORED_FILES and any(file.with_name(name).is_file() for name in RECORD_FILES)
    tree = _Reader(str(file), file.absolute().parent, numbered=True, is_stored=is_stored).parse(read_text(file))
    if not isinstance(tree, dict | None):
        raise BadInput(f"{file}: expected `key: value` lines at the top level")
    return tree or {}


def parse_yaml(text: Scalar) -> Any:
    """Parses YAML that is written inside a single value, such as a list in a command-line override."""
    return _Reader(text.origin, text.folder, numbered=False).parse(str(text))


def dump_yaml(tree: Tree) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _reject_lost_backslash(source: str, origin: str) -> None:
    r"""Raises BadInput if YAML would read the start of a LaTeX command as an escape, such as the `\t` of `\times`.

    `source` is the unparsed text between a string's double quotes.
    """
    # Only a backslash before a letter can start a LaTeX command, so only those escapes are decoded. Real line breaks
    # and tabs become spaces first, so that they are not mistaken for decoded escapes.
    text = re.sub(r"\\(.)", lambda match: ESCAPES.get(match[1], match[1]), re.sub(r"\s", " ", source))
    if command := lost_command(text):
        character = ESCAPES[command[1]]
        raise BadInput(
            f"{origin}: {command} would be read as the character {character!r} and {command[2:]!r}; "
            f"{BACKSLASH_ADVICE}, as in \\{command}. If the character is meant, write \\u{ord(character):04x}"
        )


class _Dumper(yaml.SafeDumper):
    """A dumper that also quotes strings such as `1e-6`, which in free-form options would be read back as a number."""

    def represent_text(self, text: str) -> yaml.Node:
        is_ambiguous = re.search("|".join([r"^[-+.\d]", "^(?i:true|false)$", *_LOOK_ALIKES]), text)
        # PyYAML reads the line break U+0085 back as a space unless it is escaped, and only double quotes allow escapes.
        style = '"' if "\x85" in text else "'" if is_ambiguous else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)

    def write_double_quoted(self, text: str, split: bool = True) -> None:
        """Writes a double-quoted string, and uses numeric escapes if escapes such as `\\t` would look like LaTeX.

        For example, a tab that is followed by `imes` is written as `\\x09`. The usual escape would give `\\times`,
        which Baton's reader refuses as a LaTeX command with a lost backslash.
        """
        letters = {'"': '"', "\\": "\\"} if lost_command(text) else yaml.SafeDumper.ESCAPE_REPLACEMENTS
        self.ESCAPE_REPLACEMENTS = letters  # type: ignore[misc]
        super().write_double_quoted(text, split)


_Dumper.add_representer(str, _Dumper.represent_text)


class _Composer(yaml.SafeLoader):
    """A loader that checks the size limits at every node, so that an oversized file is never built in full."""

    def __init__(self, text: str, check: Callable[[int, int, int], None]) -> None:
        """`check(line, depth, nodes_so_far)` is called for each node, and raises if a limit is exceeded."""
        super().__init__(text)
        self._check, self._depth, self._values = check, 0, 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self._values += 1
        self._check(self.peek_event().start_mark.line, self._depth, self._values)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


class _Reader:
    """Converts one YAML document to dicts, lists and Scalars, and reports each error with its location."""

    def __init__(self, source: str, folder: Path, numbered: bool, is_stored: bool = False) -> None:
        self._source, self._folder, self._numbered = source, folder, numbered
        self._values = self._characters = 0
        self._is_stored, self._text = is_stored, ""

    def parse(self, text: str) -> Any:
        self._text = text
        try:
            composer = _Composer(text, self._check_limits)
            node = composer.get_single_node()
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line if error.problem_mark else 0
            self._reject_look_alikes("\n".join(text.split("\n")[: line + 1]), 0)
            problem = "a tab is used here; YAML needs spaces" if "'\\t'" in str(error.problem) else error.problem
            advice = f"; {BACKSLASH_ADVICE}" if "escape" in str(problem) else ""
            raise BadInput(f"{self._origin(line)}: not valid YAML: {problem}{advice}") from error
        except yaml.YAMLError as error:
            raise BadInput(f"{self._source}: not valid YAML: {str(error).splitlines()[0]}") from error
        except (ValueError, OverflowError) as error:
            # PyYAML converts the digits of a `\U` escape or a `%YAML` directive without checking their range.
            raise BadInput(
                f"{self._origin(composer.line)}: not valid YAML: an escape or version is out of range"
            ) from error
        return None if node is None else self._convert(node, 0)

    def _origin(self, line: int) -> str:
        return f"{self._source}:{line + 1}" if self._numbered else self._source

    def _check_limits(self, line: int, depth: int, values: int) -> None:
        if depth > MAX_DEPTH:
            raise BadInput(f"{self._origin(line)}: nested more than {MAX_DEPTH} deep")
        if values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            limit = f"{MAX_VALUES:,} values" if values > MAX_VALUES else f"{MAX_CHARACTERS:,} characters"
            raise BadInput(f"{self._source}: holds more than {limit} once aliases are expanded")

    def _reject_look_alikes(self, text: str, first_line: int) -> None:
        for pattern, name in _LOOK_ALIKES.items():
            if match := re.search(pattern, text, re.MULTILINE):
                origin = self._origin(first_line + text.count("\n", 0, match.start()))
                raise BadInput(f"{origin}: not valid YAML: {name} is used here; replace it with the ASCII one")

    def _convert(self, node: yaml.Node, depth: int) -> Any:
        line = node.start_mark.line
        self._values += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        self._check_limits(line, depth, self._values)
        if node.tag.startswith("!"):
            raise BadInput(
                f"{self._origin(line)}: {node.tag} is a YAML tag, which is unsupported; quote it if it is text"
            )
        if isinstance(node, yaml.ScalarNode):
            return self._convert_scalar(node)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, depth + 1) for item in node.value]
        return self._convert_mapping(node, depth)

    def _convert_scalar(self, node: yaml.ScalarNode) -> Scalar | None:
        origin, quoted = self._origin(node.start_mark.line), node.style is not None
        try:
            # JSON writes a character such as an emoji as a surrogate pair of escapes, which PyYAML doesn't join.
            text = node.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise BadInput(f"{origin}: an escape here is half of a character (a lone surrogate); remove it") from None
        if node.style == '"' and not self._is_stored:
            _reject_lost_backslash(self._text[node.start_mark.index + 1 : node.end_mark.index - 1], origin)
        if not quoted and " " in text and (cut := _HASHES.match(self._text, node.end_mark.index)):
            log.warning("%s: %r is a comment. If it is part of the value, put the value in quotes.", origin, cut[1])
        return None if text in NULLS and not quoted else Scalar(text, origin, self._folder, quoted)

    def _convert_mapping(self, node: yaml.Node, depth: int) -> Tree:
        """Converts a mapping and applies its `<<` merges.

        An explicit key overrides a merged key. If two merged mappings have the same key, the earlier mapping wins.
        """
        explicit: Tree = {}
        bases: list[Any] = []
        for key_node, value_node in node.value:
            key, value = self._convert(key_node, depth + 1), self._convert(value_node, depth + 1)
            origin = self._origin(key_node.start_mark.line)
            if not isinstance(key, Scalar):
                raise BadInput(f"{origin}: a key must be plain text; quote text that holds braces or brackets")
            if key in explicit:
                raise BadInput(f"{origin}: {key} is given twice; keep one")
            if not key.quoted:
                # YAML doesn't count a no-break or full-width space as indentation. A key that is indented with one
                # would silently end up in the wrong section.
                self._reject_look_alikes(key, key_node.start_mark.line)
            if key != "<<" or key.quoted:
                explicit[key] = value
                continue
            merged = value if isinstance(value, list) else [value]
            if not all(isinstance(base, dict) for base in merged):
                raise BadInput(f"{origin}: << takes a mapping, or a list of them")
            bases += merged
        return {key: value for layer in (*reversed(bases), explicit) for key, value in layer.items()}
