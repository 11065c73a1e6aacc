"""Reads YAML without guessing types: a scalar stays text, and the schema says what it means.

PyYAML's own guesses make `1e-6` a string, `no` false, `010` eight and `12:00:00` 43200.
"""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from trainer.errors import BadInput

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 100_000
"""After aliases are expanded."""

NULLS = ("", "~", "null", "Null", "NULL")

Tree = dict[str, Any]


class Scalar(str):
    """A key or value as it was written, which knows where."""

    origin: str
    folder: Path
    """What a relative path starts from."""
    quoted: bool

    def __new__(cls, text: str, origin: str, folder: Path, quoted: bool = False) -> Scalar:
        scalar = super().__new__(cls, text)
        scalar.origin, scalar.folder, scalar.quoted = origin, folder, quoted
        return scalar

    def part(self, text: str) -> Scalar:
        return Scalar(text, self.origin, self.folder, self.quoted)


def read_yaml(file: Path) -> Tree:
    try:
        with file.open("rb") as stream:
            raw = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{file}: {error.strerror}") from error
    if len(raw) > MAX_FILE_BYTES:
        raise BadInput(f"{file}: larger than {MAX_FILE_BYTES // 2**20} MiB, so it is no settings file")
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{file}:{line}: not UTF-8 text; save the file as UTF-8") from error
    tree = _Reader(str(file), file.absolute().parent, numbered=True).parse(text)
    if not isinstance(tree, dict | None):
        raise BadInput(f"{file}: expected `key: value` lines at the top level")
    return tree or {}


def parse_yaml(text: Scalar) -> Any:
    """A list or mapping that was written inside one value."""
    return _Reader(text.origin, text.folder, numbered=False).parse(str(text))


def dump_yaml(tree: Tree) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Quotes text that starts like a number: PyYAML leaves `1e-6` bare, and we would read a number back."""

    def represent_text(self, text: str) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="'" if text[:1] in "+-.0123456789" else None)


_Dumper.add_representer(str, _Dumper.represent_text)


class _Reader:
    def __init__(self, source: str, folder: Path, numbered: bool) -> None:
        self._source, self._folder, self._numbered = source, folder, numbered
        self._values = 0

    def parse(self, text: str) -> Any:
        try:
            node = yaml.compose(text, Loader=yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line if error.problem_mark else 0
            problem = "a tab stands here; YAML needs spaces" if "'\\t'" in str(error.problem) else error.problem
            if odd := re.search(r"(^ *|:)\xa0", text, re.MULTILINE):
                line, problem = text.count("\n", 0, odd.start()), "a no-break space stands here; type a plain one"
            raise BadInput(f"{self._origin(line)}: not valid YAML: {problem}") from error
        except yaml.YAMLError as error:
            raise BadInput(f"{self._source}: not valid YAML: {str(error).splitlines()[0]}") from error
        except RecursionError:
            raise BadInput(f"{self._source}: nested more than {MAX_DEPTH} deep") from None
        return None if node is None else self._convert(node, 0)

    def _origin(self, line: int) -> str:
        return f"{self._source}:{line + 1}" if self._numbered else self._source

    def _convert(self, node: yaml.Node, depth: int) -> Any:
        origin = self._origin(node.start_mark.line)
        self._values += 1
        if depth > MAX_DEPTH:
            raise BadInput(f"{origin}: nested more than {MAX_DEPTH} deep")
        if self._values > MAX_VALUES:
            raise BadInput(f"{self._source}: holds more than {MAX_VALUES:,} values once aliases are expanded")
        if isinstance(node, yaml.ScalarNode):
            quoted = node.style is not None
            return None if node.value in NULLS and not quoted else Scalar(node.value, origin, self._folder, quoted)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, depth + 1) for item in node.value]
        return self._convert_mapping(node, depth)

    def _convert_mapping(self, node: yaml.Node, depth: int) -> Tree:
        own: Tree = {}
        inherited: Tree = {}
        for key_node, value_node in node.value:
            key, value = self._convert(key_node, depth + 1), self._convert(value_node, depth + 1)
            origin = self._origin(key_node.start_mark.line)
            if not isinstance(key, str):
                raise BadInput(f"{origin}: a key must be a word; quote text that holds braces or brackets")
            if key in own:
                raise BadInput(f"{origin}: {key} is given twice; keep one")
            if key != "<<":
                own[key] = value
                continue
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise BadInput(f"{origin}: << takes a mapping, or a list of them")
                inherited = {**base, **inherited}
        return {**inherited, **own}
