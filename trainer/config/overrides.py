"""Merges settings files and KEY=VALUE overrides, and validates the result against a schema."""

import difflib
import re
import types
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from trainer.config.aliases import preferred_key, stored_key, with_stored_keys
from trainer.config.yaml_io import MAX_DEPTH, NULLS, Scalar, Tree, parse_yaml, read_yaml
from trainer.errors import BadInput
from trainer.system.escapes import lost_command

COMMAND_LINE = "command line"
MAX_ERRORS = 100
"""The maximum number of errors reported for one file. There is a limit because finding suggestions is slow."""

Model = TypeVar("Model", bound=BaseModel)
Override = tuple[Scalar, Any]
"""A dotted key and its value."""

_FOREIGN_NAMES = {
    **dict.fromkeys(("gpus", "gpus_per_node", "n_gpus_per_node"), "did you mean resources.devices_per_node?"),
    **dict.fromkeys(("n", "num_generations"), "did you mean rollout.samples_per_prompt?"),
    "nnodes": "did you mean resources.nodes?",
    "actor_rollout_ref": "that is a verl key; convert the recipe with `baton import-verl`, or see docs/glossary.md",
}
"""Advice for key names from verl, TRL and Slurm. For these names, the usual advice (the Baton key with the closest
spelling) would be misleading."""


def read_settings(file: Path) -> Tree:
    """Reads a config, job or site file. Keys are converted to their stored spelling (see `aliases.py`)."""
    tree: Tree = with_stored_keys(read_yaml(file))
    return tree


def merge(base: Tree, over: Tree) -> Tree:
    """Returns `base` overridden by `over`.

    Two mappings are merged key by key. Any other value in `over`, including an empty mapping, replaces the old value.
    """
    merged = dict(base)
    for key, value in over.items():
        # A key is a `Scalar`, which knows its file and line. Assigning to an existing key would keep the old key
        # object, so the old key is removed first.
        old = merged.pop(key, None)
        merged[key] = merge(old, value) if isinstance(old, dict) and isinstance(value, dict) and value else value
    return merged


def split_override(argument: str) -> tuple[Scalar, Scalar]:
    """Splits a KEY=VALUE argument into the key, in its stored spelling, and the unparsed value."""
    key, equals, value = argument.partition("=")
    if not equals or not all(key.split(".")):
        raise BadInput(f"{COMMAND_LINE}: expected KEY=VALUE, such as optim.lr=1e-6, not {argument!r}")
    return Scalar(stored_key(key), COMMAND_LINE, Path.cwd()), Scalar(value, COMMAND_LINE, Path.cwd())


def parse_override(argument: str, schema: type[BaseModel]) -> Override:
    """Parses a KEY=VALUE argument.

    A value is parsed as YAML only if it starts with a quote, a bracket or a brace. If the key takes a string, the value
    is parsed only if it starts with a quote, so that a template such as `{prompt}` stays text. An empty value, `~` and
    `null` become None.
    """
    key, text = split_override(argument)
    if text in NULLS:
        return key, None
    starts = "'\"" if _type_at(schema, key.split(".")) is str else "'\"[{"
    if text[0] in starts:
        return key, parse_yaml(text)
    if command := lost_command(text):
        raise BadInput(
            f"{COMMAND_LINE}: {preferred_key(key)}: the shell has read the backslash of {command} as an escape; "
            "write each backslash twice inside $'...', and in the arguments of echo or printf"
        )
    return key, text


def assign(tree: Tree, key: Scalar, value: Any, schema: type[BaseModel]) -> Tree:
    """Returns a copy of the tree with a dotted key set.

    If the key is a section and the value is a mapping, only the keys in that mapping are set, and the section's other
    keys stay. In every other case the new value replaces the old one.
    """

    def put(node: Any, path: list[Scalar], depth: int, item: Any) -> Any:
        if len(path) > MAX_DEPTH:
            raise BadInput(f"{key.origin}: {key[:80]}: nested more than {MAX_DEPTH} deep")
        if depth < len(path):
            copy = dict(node) if isinstance(node, dict) else {}
            copy[path[depth]] = put(copy.pop(path[depth], None), path, depth + 1, item)
            return copy
        if not (isinstance(item, dict) and _is_section(_type_at(schema, path))):
            return item
        for name, inner in item.items():
            node = put(node, [*path, *map(name.part, name.split("."))], depth, inner)
        return node

    parts = [key.part(name) for name in key.split(".")]
    assigned: Tree = put(tree, parts, 0, with_stored_keys(value, parts))
    return assigned


def validate(tree: Tree, schema: type[Model], file: Path, others: Sequence[type[BaseModel]] = ()) -> Model:
    """Builds the schema's model from a tree, or raises `BadInput` with the file and line of every error.

    `others` are further schemas to search when suggesting a correction for a misspelt key.
    """
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        errors = error.errors()
        messages = [
            text for details in errors[:MAX_ERRORS] for text in _describe(details, tree, [schema, *others], file)
        ]
        if len(errors) > MAX_ERRORS:
            messages.append(f"{file}: and {len(errors) - MAX_ERRORS:,} more errors")
        raise BadInput(*messages) from None


def locate(tree: Tree, key: str, file: Path) -> str:
    """Returns `FILE:LINE: KEY`, the prefix of a message about a dotted key."""
    return f"{_origin(tree, key.split('.')) or file}: {preferred_key(key)}"


def dotted_keys(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yields every section and key of a schema, in its stored spelling."""
    for name, field in schema.model_fields.items():
        yield prefix + name
        if _is_section(inner := _unwrap(field.annotation)):
            yield from dotted_keys(inner, f"{prefix}{name}.")


def takes_integer(schema: type[BaseModel], key: str) -> bool:
    return _type_at(schema, key.split(".")) is int


def _describe(details: ErrorDetails, tree: Tree, schemas: list[type[BaseModel]], file: Path) -> Iterator[str]:
    """Yields the messages for one of pydantic's errors."""
    path = [str(part) for part in details["loc"] if not isinstance(part, int)]
    given = details["input"]
    where = given.origin if isinstance(given, Scalar) else _origin(tree, path) or file
    key = preferred_key(".".join(path))
    if details["type"] == "extra_forbidden":
        yield f"{where}: {key}: unknown key; {_suggest_key(path, given, schemas)}"
    elif details["type"] == "missing":
        section = _type_at(schemas[0], path)
        required = section.model_fields.items() if _is_section(section) else ()
        for name in [f"{key}.{name}" for name, field in required if field.is_required()] or [key]:
            yield f"{where}: {name}: missing, and it has no default"
    else:
        message = details["msg"].removeprefix("Value error, ").split(", unable to parse")[0]
        if details["type"] != "value_error":
            # pydantic's messages start with a capital, which is lowered here. The messages of Baton's own validators
            # (type `value_error`) are left alone, because they may start with a case-sensitive name.
            message = message[0].lower() + message[1:]
        if details["type"] in ("model_type", "dict_type"):
            message = "expected a mapping of keys and values"
        # A URL may contain a password, which must not be printed.
        shown = f" (got {re.sub(r'://[^/]*@', '://...@', given)[:80]!r})" if isinstance(given, str) else ""
        yield f"{where}: {key}: {message}{shown}"


def _suggest_key(path: list[str], given: Any, schemas: list[type[BaseModel]]) -> str:
    """Returns advice for an unknown key. Both spellings of a key are matched, and the preferred one is suggested."""
    prefix = "".join(f"{name}." for name in path[:-1])
    section = _type_at(schemas[0], path[:-1])
    stored = list((section if _is_section(section) else _unwrap(typing.get_args(section)[0])).model_fields)
    siblings = [preferred_key(prefix + name).removeprefix(prefix) for name in stored]
    all_keys = [name for schema in schemas for key in dotted_keys(schema) for name in {key, preferred_key(key)}]
    if "." in path[-1] and ".".join(path) in all_keys:
        return "dotted keys work only under `set:` and on the command line; nest it here"
    if path[-1] in _FOREIGN_NAMES:
        return _FOREIGN_NAMES[path[-1]]
    if close := difflib.get_close_matches(path[-1], {*siblings, *stored}, n=1, cutoff=0.7):
        return f"did you mean {preferred_key(prefix + close[0])}?"
    inner = [next(iter(given))] if isinstance(given, dict) and given else []
    same_name = [key for key in all_keys if key.rpartition(".")[2] == path[-1] and key != ".".join(path)]
    if close := same_name or difflib.get_close_matches(".".join(path + inner), all_keys, n=1, cutoff=0.75):
        return f"did you mean {preferred_key(close[0])}?"
    return f"the keys here are {', '.join(siblings)}"


def _origin(tree: Tree, path: Sequence[str]) -> str | None:
    """Follows `path` into the tree as far as its keys exist, and returns the file and line of the last key found."""
    origin = None
    node: Any = tree
    for name in path:
        if not isinstance(node, dict) or name not in node:
            break
        key = next(key for key in node if key == name)
        origin, node = key.origin if isinstance(key, Scalar) else origin, node[name]
    return origin


def _type_at(schema: type[BaseModel], path: Sequence[str]) -> Any:
    """Returns the type of the key at a path, or None if the schema has no such key."""
    kind: Any = schema
    for name in path:
        if _is_section(kind) and name in kind.model_fields:
            kind = _unwrap(kind.model_fields[name].annotation)
        elif typing.get_origin(kind) is dict:
            kind = _unwrap(typing.get_args(kind)[1])
        else:
            return None
    return kind


def _unwrap(kind: Any) -> Any:
    """Strips `Annotated` from a type, and reduces a union to its first member: `int | None` becomes `int`."""
    while typing.get_origin(kind) in (typing.Annotated, typing.Union, types.UnionType):
        kind = typing.get_args(kind)[0]
    return kind


def _is_section(kind: Any) -> bool:
    return typing.get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel)
