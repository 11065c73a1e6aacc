"""Reads the tool schemas that a row of supervised data lists in its `tools` column."""

import ast
import json
import re
from typing import Any

from trainer.data.messages import Messages
from trainer.data.multi_turn import Schemas
from trainer.data.records import excerpt

_SCHEMAS_AS_TEXT = re.compile(r"""\s*(\[\s*"?)?\{""")
_NULLABLE_KEYWORDS = ("default", "const")
"""The JSON Schema keywords for which null is a real value, and so is kept."""


def read_schemas(value: Any) -> Schemas:
    """Returns the tool schemas in a cell, or an empty list if the cell holds something else, such as tool names.

    Any of these may be stored as JSON text: the whole list, one schema, or a schema's `function` or `parameters`.
    """
    value = _parsed(value)
    items = [_parsed(item) for item in value] if isinstance(value, list) else [value]
    schemas = [_schema(item) for item in items]
    are_mappings = all(isinstance(schema, dict) and isinstance(_function(schema), dict) for schema in schemas)
    return schemas if are_mappings and any("name" in _function(schema) for schema in schemas) else []


def are_listed(schemas: Schemas, messages: Messages) -> bool:
    """Returns whether the prompt's own text already describes all the tools, as it does in some data sets."""
    text = "".join(message["content"] for message in messages)

    def is_listed(function: dict[str, Any]) -> bool:
        name, description = str(function.get("name")), str(function.get("description") or "")
        is_in_schema = re.search(rf"""["']name["']\s*:\s*["']{re.escape(name)}["']""", text)
        return bool(is_in_schema or (name in text and description and description in text))

    return all(is_listed(_function(schema)) for schema in schemas)


def has_schemas(value: Any, messages: Messages) -> bool:
    """Returns whether a cell has the schema of a tool that the prompt's own text doesn't describe."""
    try:
        return not are_listed(read_schemas(value), messages)
    except ValueError:
        return False


def _function(schema: dict[str, Any]) -> Any:
    return schema.get("function", schema)


def _parsed(value: Any) -> Any:
    if not isinstance(value, str) or not _SCHEMAS_AS_TEXT.match(value):
        return value
    try:
        return json.loads(value)
    except ValueError:
        try:
            # pandas writes a list into a CSV cell as a Python literal.
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
        except (ValueError, SyntaxError, TypeError, MemoryError):
            raise ValueError(f"`tools` looks like tool schemas, but is not valid JSON: {excerpt(value)}") from None


def _schema(value: Any) -> Any:
    """Returns a schema without the null fields that Arrow adds. JSON that was exported from Arrow has them too."""
    if isinstance(value, list):
        return [_schema(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: _schema(_parsed(item) if name in ("function", "parameters") else item)
        for name, item in value.items()
        if item is not None or name in _NULLABLE_KEYWORDS
    }
