"""Defines each model family's format of tool calls, as a template for transformers' response parser.

That parser rejects a whole text if one call in it is malformed, and treats an unrecognized call as prose. So Baton
splits a turn wherever a call opens, and requires each piece to parse.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from trainer.data.multi_turn import Schemas

LOWEST_TRANSFORMERS = "5.15"
"""The first version whose response parser converts each argument to the type that the tool's schema declares."""

_NAME = r"(?P<name>[\w.-]+)"
_FUNCTION = {"function": {"name": "{name}", "arguments": "{content}"}}


@dataclass(frozen=True)
class CallFormat:
    name: str
    opening: str
    """A pattern for the start of a call, even of a malformed one."""
    fields: Sequence[Mapping[str, Any]]
    """The fields of the parser's response template: one for each way in which a call may be written."""
    form: str
    """The call syntax, as shown to the model.

    It has no special tokens, because the error for a malformed call quotes it. The model gets that error as a tool's
    result, which can't contain special tokens.
    """
    is_untyped: bool = False
    """Whether all arguments are written as bare text, so that only the tool's schema gives their types."""
    one_call_a_turn: bool = False
    result_role: str = "tool"

    def split(self, text: str) -> list[str]:
        """Splits a text wherever a call opens, and returns the pieces. Any text before the first call is dropped."""
        starts = [match.start() for match in re.finditer(self.opening, text)]
        return [text[start:end] for start, end in zip(starts, [*starts[1:], None], strict=False)]

    def read(self, piece: str, tools: Schemas) -> list[Any]:
        """Returns the calls in one piece from `split`, not yet validated. A malformed piece gives an empty list."""
        # The parser is imported only here, because the import takes seconds and older versions of transformers lack it.
        from transformers.utils.chat_parsing import parse_response

        template = {"start_anchor": "unused", "fields": {str(key): field for key, field in enumerate(self.fields)}}
        typed: list[Any] | None = [_with_types_inlined(tool) for tool in tools] if self.is_untyped else None
        try:
            found: Any = next(iter(parse_response(piece, template, prefix="", tools=typed).values()), [])
        except (ValueError, RecursionError):
            return []
        return found if isinstance(found, list) else [found]


def version_errors(installed: str | None, where: str) -> Iterator[str]:
    """Yields an error if the `installed` version of transformers can't read these formats.

    `where` names the Python environment that has this version, for the message.
    """
    if installed and Version(installed).release < Version(LOWEST_TRANSFORMERS).release:
        yield (
            f"episode.call_format: reading this model's tool calls needs transformers {LOWEST_TRANSFORMERS} or later, "
            f"and {where} has {installed}; upgrade it, or give a parser as FILE.py:FUNCTION"
        )


def _tagged_arguments(opening: str, argument: str, closing: str) -> dict[str, Any]:
    """Returns an entry of `CallFormat.fields` for calls whose arguments are in XML-style tags.

    Only arguments and white space may stand between `opening` and `closing`.
    """
    unnamed = re.sub(r"\?P<\w+>", "?:", argument)
    return {
        "open_pattern": rf"\A{opening}(?=(?>\s*{unnamed})*+\s*{closing})",
        "close_pattern": closing,
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument},
        "transform": _FUNCTION,
    }


def _with_types_inlined(tool: dict[str, Any]) -> dict[str, Any]:
    """Inlines each `$ref` in a tool's parameters. pydantic writes these references for enums and nested models."""
    function = tool.get("function", tool)
    parameters = function.get("parameters") or {}

    def inlined(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        if "$ref" in schema:
            return parameters.get("$defs", {}).get(str(schema["$ref"]).rpartition("/")[2], {})
        return schema | {key: list(map(inlined, schema[key])) for key in ("anyOf", "oneOf") if key in schema}

    properties = {name: inlined(schema) for name, schema in (parameters.get("properties") or {}).items()}
    return {"name": function["name"], "parameters": {"properties": properties}}


_QWEN_XML = CallFormat(
    "qwen3_coder",
    "<tool_call>",
    [
        _tagged_arguments(
            rf"<tool_call>\s*<function={_NAME}>",
            # One line break on each side belongs to the tags. Other white space, such as indentation, is kept.
            r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>(?:(?!<parameter=).)*?)\n?</parameter>",
            r"</function>\s*</tool_call>",
        )
    ],
    "<tool_call>\n<function=TOOL>\n<parameter=PARAMETER>\nVALUE\n</parameter>\n</function>\n</tool_call>",
    is_untyped=True,
)
_GLM = CallFormat(
    "glm",
    "<tool_call>",
    [
        _tagged_arguments(
            rf"<tool_call>\s*{_NAME}",
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>(?:(?!<arg_key>).)*?)</arg_value>",
            "</tool_call>",
        )
    ],
    "<tool_call>TOOL\n<arg_key>PARAMETER</arg_key>\n<arg_value>VALUE</arg_value>\n</tool_call>",
    is_untyped=True,
)
_GLM4 = CallFormat(
    "glm4",
    r"(?:\A|<\|assistant\|>)(?=[\w.-]+ ?\n\s*\{)",
    [{"open_pattern": rf"\A(?:<\|assistant\|>)?{_NAME}", "content": "json", "transform": _FUNCTION}],
    'TOOL\n{"PARAMETER": VALUE}',
    result_role="observation",
)
_HARMONY = CallFormat(
    "gpt_oss",
    # The recipient (`to=...`) may stand before or after the name of the channel.
    r"(?:\A|<\|start\|>|<\|channel\|>)[^<\n]*?\bto=(?=[^<\n]*<\|)",
    [
        {
            "open_pattern": rf"\A.*?\bto=(?:functions\.)?{_NAME}.*?<\|message\|>",
            "close": ["<|end|>", "<|start|>"],
            "content": "json",
            "transform": _FUNCTION,
        }
    ],
    "a message to=functions.TOOL in the commentary channel, which holds the arguments as a JSON object",
    one_call_a_turn=True,
)
_GEMMA4 = CallFormat(
    "gemma4",
    r"<\|tool_call>",
    [
        {
            "open_pattern": rf"\A<\|tool_call>\s*call:{_NAME}(?=.*<tool_call\|>)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": _FUNCTION,
        }
    ],
    "call:TOOL{PARAMETER:VALUE} between the tokens that open and close a tool call",
)
_LLAMA = CallFormat(
    "llama3_json",
    # A call need not start with a special token. So the pattern checks the keys, to tell a call from an answer in JSON.
    r'<\|python_tag\|>|\A(?=\s*\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(?:parameters|arguments)")',
    [
        {
            "open_pattern": r'\A(?:<\|python_tag\|>)?\s*\{\s*(?:"type":\s*"function",\s*)?'
            rf'"name":\s*"{_NAME}",\s*"(?:parameters|arguments)":(?=.*\}}\s*\Z)',
            "close_pattern": r"\}\s*\Z",
            "content": "json",
            "transform": _FUNCTION,
        }
    ],
    '{"name": "TOOL", "parameters": {"PARAMETER": VALUE}}',
    one_call_a_turn=True,
)
_MISTRAL = CallFormat(
    "mistral",
    r"\[TOOL_CALLS\]",
    [
        {
            "open_pattern": rf"\A\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\])?(?P<id>\w*)\[ARGS\]",
            "content": "json",
            "transform": {"name": "{name}", "arguments": "{content}", "id": "{id}"},
        },
        # Up to version 7 of Mistral's tokenizer, the calls of a turn are one JSON list.
        {"open_pattern": r"\A\[TOOL_CALLS\](?=\s*\[\s*\{)", "content": "json"},
    ],
    "the tool's name, and its arguments as a JSON object",
)
# Matches a JSON value. `(?&value)` is the `regex` module's syntax for recursing into the named group.
_JSON_VALUE = r'(?P<value>(?>"(?:[^"\\]|\\.)*+"|[\w.+-]++|[\[{](?:(?&value)|[\s,:])*+[\]}]))'
_OLMO3_CLOSING = r"\)\s*(?:</function_calls>|\Z)"
_OLMO3 = CallFormat(
    "olmo3",
    # The first call follows `<function_calls>`, and each further call starts a new line.
    r"<function_calls>|(?<=\))\n(?=(?:[\w.-]+\(.*\)\n)*[\w.-]+\(.*\)\s*</function_calls>)",
    [
        {
            "open_pattern": rf"\A(?:<function_calls>)?\s*{_NAME}\((?=(?>\s*\w+={_JSON_VALUE},?)*+\s*{_OLMO3_CLOSING})",
            "close_pattern": _OLMO3_CLOSING,
            "content": "xml-inline",
            "content_args": {"tag_pattern": rf"(?P<key>\w+)={_JSON_VALUE}", "value_parser": {"name": "json"}},
            "transform": _FUNCTION,
        }
    ],
    "<function_calls>TOOL(PARAMETER=VALUE)</function_calls>, with each value in JSON",
)

FORMATS = {each.name: each for each in (_QWEN_XML, _GLM, _GLM4, _HARMONY, _GEMMA4, _LLAMA, _MISTRAL, _OLMO3)}
"""The formats other than Hermes, by their names in `episode.call_format`."""
