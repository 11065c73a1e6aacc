"""Parses the tool calls that the model wrote in one turn."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from trainer.config.episodes import HERMES
from trainer.data.multi_turn import Schemas
from trainer.data.thinking import THINK_TAGS
from trainer.envs.tools.base import MALFORMED, CallFailed
from trainer.envs.tools.formats import FORMATS, CallFormat
from trainer.system.user_code import load_function

HERMES_FORM = '<tool_call>\n{"name": "TOOL", "arguments": {"PARAMETER": VALUE}}\n</tool_call>'

_OPENING, _CLOSING = re.compile(r"<tool_call>\s*"), re.compile(r"\s*</tool_call>")
_TAG = re.compile(rf"</?think>|{_OPENING.pattern}")
# The decoder is not strict, because models write unescaped line breaks inside JSON strings, especially in code.
_DECODER = json.JSONDecoder(strict=False)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str = field(default="", compare=False)
    """The ID that the model gave the call, if its format has IDs."""


class MalformedCall(CallFailed):
    """A call that can't be parsed. `name` is the tool that the model seems to have meant, or is empty."""

    def __init__(self, message: str, name: str) -> None:
        super().__init__(MALFORMED, message)
        self.name = name


Parser = Callable[[str], list[Call | CallFailed]]
"""A function from a turn's text to its calls, with a CallFailed in place of each malformed one."""


def load_parser(call_format: str, tools: Schemas | None = None) -> Parser:
    """Returns the parser for `call_format`, which names a built-in format or a user's function.

    `tools` has the tools' schemas, from which some formats take the types of the arguments.
    """
    if call_format == HERMES:
        return lambda text: list(_hermes_calls(_after_thinking(text)))
    if call_format in FORMATS:
        return lambda text: _family_calls(FORMATS[call_format], _after_leading_thinking(text), tools or [])
    function = load_function(call_format)

    def parse(text: str) -> list[Call | CallFailed]:
        try:
            return [_call(found) for found in function(_after_thinking(text))]
        except Exception as error:  # noqa: BLE001 (the model may write text that the user's parser doesn't expect)
            return [CallFailed(MALFORMED, f"the call can't be read: {error}")]

    return parse


def _family_calls(call_format: CallFormat, text: str, tools: Schemas) -> list[Call | CallFailed]:
    """Parses the calls in a text that is in a model family's own format, which is any built-in format but Hermes."""
    pieces, names = call_format.split(text), [tool.get("function", tool)["name"] for tool in tools]
    only_one = "make only one call in a turn, and " if call_format.one_call_a_turn else ""

    def malformed(piece: str) -> MalformedCall:
        name = next((word for word in re.findall(r"[\w.-]+", piece.replace("functions.", "")) if word in names), "")
        return MalformedCall(f"the call can't be read; {only_one}write it as\n{call_format.form}", name)

    if call_format.one_call_a_turn and len(pieces) > 1:
        return [malformed(pieces[0])]
    calls: list[Call | CallFailed] = []
    for piece in pieces:
        for entry in call_format.read(piece, tools) or [None]:
            found = entry.get("function", entry) if isinstance(entry, dict) else {}
            call = _call(found)
            calls.append(replace(call, id=str(found.get("id", ""))) if isinstance(call, Call) else malformed(piece))
    return calls


def _after_leading_thinking(text: str) -> str:
    """Returns the text after a leading `<think>` block. Later tags are kept, since they may be in a call's argument."""
    opening, closing = THINK_TAGS
    return text.partition(closing)[2] if text.lstrip().startswith(opening) else text


def _after_thinking(text: str) -> str:
    """Returns the text after the model's thinking, so that calls drafted during the thinking are ignored.

    The text may lack the opening `<think>`, because the chat template may have put that tag in the prompt. A thinking
    tag inside the JSON of a complete call is part of an argument, so it neither opens nor closes the thinking.
    """
    start, end, position = 0, len(text), 0
    while tag := _TAG.search(text, position):
        position = tag.end()
        if tag[0] == "</think>":
            start, end = position, len(text)
        elif tag[0] == "<think>":
            end = min(end, tag.start())
        else:
            with contextlib.suppress(ValueError, RecursionError):
                found, length = _DECODER.raw_decode(text[position:])
                if isinstance(found, dict) and _CLOSING.match(text, position + length):
                    position += length
    return text[start:end]


def _hermes_calls(text: str) -> Iterator[Call | CallFailed]:
    position = 0
    while opening := _OPENING.search(text, position):
        position = opening.end()
        try:
            # The decoder finds where the JSON ends. A search for `</tool_call>` could match inside a JSON string.
            found, length = _DECODER.raw_decode(text[position:])
        except (ValueError, RecursionError) as error:
            yield CallFailed(MALFORMED, f"the call is not valid JSON ({error}); write it as\n{HERMES_FORM}")
            continue
        position += length
        if _CLOSING.match(text, position):
            yield _call(found)
        else:
            yield CallFailed(MALFORMED, "</tool_call> must follow the call's JSON object")


def _call(found: Any) -> Call | CallFailed:
    if not isinstance(found, Mapping) or not isinstance(found.get("name"), str):
        return CallFailed(MALFORMED, 'a call must be an object with "name" and "arguments"')
    if "arguments" not in found and len(found) > 1:
        return CallFailed(MALFORMED, 'the arguments of a call belong under "arguments"')
    arguments = {} if found.get("arguments") is None else found["arguments"]
    if isinstance(arguments, str):
        # OpenAI's format gives the arguments as a JSON string.
        try:
            arguments = _DECODER.decode(arguments)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, Mapping):
        return CallFailed(MALFORMED, '"arguments" must be a JSON object')
    return Call(found["name"], dict(arguments))
