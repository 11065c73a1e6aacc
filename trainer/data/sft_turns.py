"""Finds the text that a model would have to generate to produce an assistant message, including the reasoning.

Many chat templates cut the reasoning out of a finished turn, and some open `<think>` in the generation prompt. In these
cases the rendered turn is not what the model would generate. So the reasoning and the content are taken from the
message itself, and only the text around them comes from the template.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainer.data.chat_template import RENDER_ERRORS
from trainer.data.messages import Messages
from trainer.data.multi_turn import CallHeader, call_id
from trainer.data.thinking import HARMONY_TOKENS, THINK_TAGS, THOUGHT_TOKENS

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_MARKER = "baton_marker"
_THINK_BLOCK = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)

Message = dict[str, Any]


@dataclass(frozen=True)
class _Tags:
    """How a model family writes its reasoning at the start of a turn."""

    opening: str
    closing: str
    block: str
    """The reasoning with its tags, with `{}` in place of the text."""
    empty_block: str


_THINK = _Tags(*THINK_TAGS, "<think>\n{}\n</think>\n\n", "<think>\n\n</think>\n\n")
_GEMMA = _Tags("<|channel>thought", "<channel|>", "<|channel>thought\n{}\n<channel|>", "<|channel>thought\n<channel|>")
_MISTRAL = _Tags("[THINK]", "[/THINK]", "[THINK]{}[/THINK]", "[THINK][/THINK]")


class _StartsDifferently(ValueError):
    """Raised if the template starts a finished turn with text that differs from its generation prompt."""


class TurnRenderer:
    """Renders the assistant's turns with a chat template. A turn that can't be rendered raises ValueError."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, options
        template = str(tokenizer.chat_template)
        known = [tags for tags in (_THINK, _GEMMA, _MISTRAL) if tags.opening[1:] in template]
        self._tags, self._has_tags = (*known, _THINK)[0], bool(known)
        self._has_channels = any(all(token in template for token in each) for each in (THOUGHT_TOKENS, HARMONY_TOKENS))

    def text(self, chat: Messages, message: Message) -> str:
        """Renders `message` as the turn after `chat`, and returns the text that follows the generation prompt."""
        if self._has_channels and (block := _THINK_BLOCK.match(message["content"])) and not reasoning_field(message):
            message = message | {"content": message["content"][block.end() :], "reasoning_content": block[1].strip()}
        try:
            return self._text(chat, message)
        except _StartsDifferently:
            # Some templates rewrite earlier turns once a later one is finished. For example, gpt-oss's template drops
            # their reasoning. So the turn is rendered again, with as few earlier messages as possible.
            return self._text(_shortest_context(chat), message)

    def _text(self, chat: Messages, message: Message) -> str:
        message = self.with_parsed_arguments(chat, self._with_readable_reasoning(chat, message))
        prefix, full = self._render(chat, True), self._finished(chat, message)
        if message.get("tool_calls") and self._omits_calls(chat, message):
            raise ValueError("the model's chat template leaves `tool_calls` out; write the calls into `content`")
        content, closing = message["content"], self._tags.closing
        # To test whether the template keeps the reasoning, a marker is put at the end of the reasoning and then looked
        # for in the rendered turn.
        marked = message | {"content": content.replace(closing, _MARKER + closing, 1)}
        keeps_reasoning = closing not in content or _MARKER in self._finished(chat, marked)
        if full.startswith(prefix) and keeps_reasoning and not (content and self._writes_calls_first(message)):
            return full[len(prefix) :]
        return self._with_reasoning(chat, message, prefix)

    def _omits_calls(self, chat: Messages, message: Message) -> bool:
        # The content is filled in, because Mistral's template refuses a message with neither content nor calls.
        filled = _without(message, *REASONING_FIELDS) | {"content": _MARKER}
        return self._finished(chat, filled) == self._finished(chat, _without(filled, "tool_calls"))

    def _writes_calls_first(self, message: Message) -> bool:
        """Whether the template puts this message's content after its tool calls and their results, as Gemma's does.

        A model can't generate that order, because its turn ends at the calls.
        """
        return self._tags is _GEMMA and bool(message.get("tool_calls"))

    def _with_reasoning(self, chat: Messages, message: Message, prefix: str) -> str:
        """Builds a turn from the message's own reasoning and content, and the template's text around them."""
        opening, closing = self._tags.opening, self._tags.closing
        closed_block = re.compile(rf"({re.escape(opening)}\s*)?{re.escape(closing)}\s*\Z")
        content = self._reasoning_in_content(message)["content"]
        bare = _without(message, *REASONING_FIELDS) | {"content": _MARKER}
        # `head` and `tail` are what the template writes before and after the turn's content.
        head, marker, tail = self._finished(chat, bare).partition(_MARKER)
        # `opener` matches if the generation prompt has already opened the reasoning, as with a final `<think>`.
        head, opener = closed_block.sub("", head), re.search(rf"{re.escape(opening)}\s*\Z", prefix)
        if closing in content and closed_block.search(prefix):
            raise ValueError(
                "has reasoning, but the chat template's generation prompt switches thinking off; switch it on in "
                "data.chat_template_kwargs, or remove the reasoning"
            )
        start = prefix[: opener.start()] if opener else closed_block.sub("", prefix)
        if not marker or not head.rstrip().startswith(start.rstrip()):
            raise _StartsDifferently(
                "the model's chat template starts a finished turn differently from its generation prompt; "
                "make the two agree in the model's chat_template.jinja"
            )
        if self._writes_calls_first(message):
            head, tail = start, head[len(start) :] + tail
        if not opener:
            return f"{head[len(start) :]}{content}{tail}"
        if closing not in content:
            if opening in content:
                raise ValueError(
                    f"has a response that opens {opening} and never closes it; add {closing} or remove the row"
                )
            content = self._tags.empty_block + content
        if content.lstrip().startswith(opening):
            content = content.lstrip().removeprefix(opening).removeprefix(opener[0].removeprefix(opening))
        return f"{content}{tail}"

    def _with_readable_reasoning(self, chat: Messages, message: Message) -> Message:
        """Moves the text of a message's reasoning field to where the chat template will find it.

        If the template reads a reasoning field, the text is copied to each of `REASONING_FIELDS`. Otherwise, if the
        template knows reasoning tags, the text is moved into the content, between those tags.
        """
        if not (reasoning := reasoning_field(message)):
            return message
        # All of `REASONING_FIELDS` are set, because templates read different ones. Only newer versions of transformers
        # copy the reasoning to all these fields themselves.
        if _MARKER in self._finished(chat, message | dict.fromkeys(REASONING_FIELDS, _MARKER)):
            return message | dict.fromkeys(REASONING_FIELDS, reasoning)
        return self._reasoning_in_content(message) if self._has_tags else message

    def _reasoning_in_content(self, message: Message) -> Message:
        if not (reasoning := reasoning_field(message)) or self._tags.closing in message["content"]:
            return message
        content = self._tags.block.format(reasoning.strip()) + message["content"]
        return _without(message, *REASONING_FIELDS) | {"content": content}

    def with_parsed_arguments(self, chat: Messages, message: Message) -> Message:
        """Returns the message with the arguments of its tool calls parsed from JSON text into dicts.

        OpenAI's API gives arguments as JSON text. They are left as text if the template writes that text verbatim.
        """
        calls = message.get("tool_calls")
        if not isinstance(calls, list) or (parsed := [_parsed_call(call) for call in calls]) == calls:
            return message
        texts = [text for call in calls if isinstance(text := _arguments(call), str)]
        try:
            full = self._finished(chat, message)
        except RENDER_ERRORS:  # The template needs a mapping.
            return message | {"tool_calls": parsed}
        is_verbatim = all(text in full and json.dumps(text, ensure_ascii=False) not in full for text in texts)
        return message if is_verbatim else message | {"tool_calls": parsed}

    def _finished(self, chat: Messages, message: Message) -> str:
        return self._render([*chat, message], False)

    def _render(self, chat: Messages, add_generation_prompt: bool) -> str:
        kwargs = {**self._options, "add_generation_prompt": add_generation_prompt, "tokenize": False}
        return str(self._tokenizer.apply_chat_template(chat, **kwargs))


def reasoning_field(message: Message) -> str:
    """Returns the text of a message's separate reasoning field, or an empty string if it has none."""
    return next((text for name in REASONING_FIELDS if isinstance(text := message.get(name), str) and text), "")


def _shortest_context(chat: Messages) -> Messages:
    """Returns the chat's last user message, followed by the last tool calls and results if the chat ends with them."""
    roles = [message["role"] for message in chat]
    question = [message for message in chat if message["role"] == "user"][-1:]
    if roles[-1] != "tool" or "assistant" not in roles:
        return question
    last = len(roles) - 1 - roles[::-1].index("assistant")
    return [*question, _without(chat[last], *REASONING_FIELDS) | {"content": ""}, *chat[last + 1 :]]


def _without(message: Message, *names: str) -> Message:
    return {name: value for name, value in message.items() if name not in names}


def call_headers(message: Message) -> list[CallHeader]:
    """Returns the tool's name and the ID of each of a message's calls."""
    calls = [call for call in message.get("tool_calls") or [] if isinstance(call, dict)]
    return [
        (str((call.get("function") or call).get("name")), str(call.get("id") or call_id("", index)))
        for index, call in enumerate(calls)
    ]


def _arguments(call: Any) -> Any:
    function = call.get("function", call) if isinstance(call, dict) else None
    return function.get("arguments") if isinstance(function, dict) else None


def _parsed_call(call: Any) -> Any:
    """Returns the call with its arguments parsed, or unchanged if they are not a string that holds a JSON object."""
    try:
        arguments = json.loads(_arguments(call))
    except (TypeError, ValueError):
        return call
    if not isinstance(arguments, dict):
        return call
    if "function" in call:
        return call | {"function": call["function"] | {"arguments": arguments}}
    return call | {"arguments": arguments}
