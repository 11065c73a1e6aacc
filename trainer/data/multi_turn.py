"""Finds the tokens that a chat template puts around tool results and between the model's turns.

Earlier turns are never rendered again, for two reasons. Templates rewrite them: Qwen3's template drops their thinking.
And tokenizing their text again may give different tokens from those that were sampled. Instead the template renders a
chat with a marker in place of the model's turn, and only the text after the marker is used.
"""

import functools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from trainer.data.chat_template import RENDER_ERRORS
from trainer.data.messages import Messages
from trainer.errors import BadInput
from trainer.image_refs import IMAGE, ImageRef, Images
from trainer.images.processor import ImageProcessor

Schemas = list[dict[str, Any]]
CallHeader = tuple[str, str]
"""A tool call's tool name and ID. Some templates repeat them in the message that holds the call's result."""

# Made-up chats and tools for probing a template. To test whether a template writes a message or a tool, `_PROBE` is put
# into it and then looked for in the rendered text.
_TURN_MARKER, _PROBE = "baton_turn", "baton_probe"
_QUESTION = {"role": "user", "content": "question"}
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "a"}}, "required": ["word"]}
_CALL_ID = "123456789"
_TOOLS = [{"type": "function", "function": {"name": _PROBE, "description": "b", "parameters": _PARAMETERS}}]


class MultiTurnTemplate:
    """Wraps a chat template for multi-turn episodes, with fallbacks for templates that lack tools or a role."""

    def __init__(
        self,
        tokenizer: Any,
        options: Mapping[str, Any],
        end_tokens: Collection[int],
        call_form: str | None,
        processor: ImageProcessor | None = None,
    ) -> None:
        """Probes which features the template supports.

        `call_form` is an example of a tool call, which is added to the prompt if the template doesn't list tools.
        """
        self._tokenizer, self._options, self._call_form = tokenizer, options, call_form
        self.processor = processor
        """The image processor, if the model sees images. Each `<image>` in a message then stands for one image."""
        if not tokenizer.chat_template:
            raise BadInput("episode: several turns need a chat template; put a chat_template.jinja in model.path")
        self._end_tokens = end_tokens
        ends = [re.escape(text) for token in sorted(end_tokens) if (text := tokenizer.decode([token]))]
        self._end = re.compile("|".join(ends) or "(?!)")
        self._lists_tools = _PROBE in self._render([_QUESTION], _TOOLS)
        self._has_system_role = _PROBE in self._render([{"role": "system", "content": _PROBE}, _QUESTION], None)
        self._has_tool_role = self.writes_role("tool")
        result = {"role": "tool", "content": _PROBE}
        self.writes_results_of_calls = _PROBE in self._after_calls([("look_up", _CALL_ID)], [result])
        """Whether the template closes a turn of tool calls with an end token, and then writes the tool results."""
        if not self.writes_role("user"):
            raise BadInput("episode: the chat template of model.path writes no message after the model's first turn")
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        special = [text for text in special if not (processor and text == IMAGE)]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def writes_role(self, role: str) -> bool:
        """Whether the template renders a message of this role when it follows an assistant turn."""
        return _PROBE in self._after_turn([{"role": role, "content": _PROBE}])

    def template_tools(self, tools: Schemas) -> Schemas | None:
        """Returns the value to pass as the chat template's `tools`: the tools, or None if the template ignores them."""
        return tools if self._lists_tools else None

    def with_tool_list(self, messages: Messages, tools: Schemas) -> Messages:
        """Returns the messages with a list of the tools at the start, unless the template lists the tools itself."""
        if self._lists_tools or not tools:
            return messages
        lines = [
            "You can call these tools:",
            *(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools),
        ]
        text = "\n".join([*lines, *(["To call one, write:", self._call_form] if self._call_form else [])])
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
        if self._has_system_role:
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]

    def render_prompt(self, messages: Messages, tools: Schemas) -> list[int]:
        """Tokenizes a whole chat, up to the model's next turn. Raises `ValueError` if the template refuses the chat."""
        chat = self.with_tool_list(self.portable(messages), tools)
        options = {**self._options, "tools": self.template_tools(tools) or None}
        try:
            text = self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **options)
        except RENDER_ERRORS as error:
            raise ValueError(f"The model's chat template refuses these messages: {error}") from None
        return self._encode(str(text).encode(errors="replace").decode())

    def portable(self, messages: Messages) -> Messages:
        """Returns the messages in a form that this template can render.

        Tool calls and tool results are rewritten as plain text if the template would leave them out. Special tokens are
        escaped, except in system and assistant messages.
        """
        chat: Messages = []
        for previous, message in zip([None, *messages], messages, strict=False):
            role, text = message["role"], message["content"]
            text = text if role in ("system", "assistant") else self._escape_special_tokens(text)
            if role == "tool" and not (self._has_tool_role or self.writes_results_of_calls):
                before = chat.pop()["content"] + "\n" if previous and previous["role"] == "tool" else ""
                chat.append({"role": "user", "content": f"{before}<tool_response>\n{text}\n</tool_response>"})
            elif message.get("tool_calls") and not self._writes_calls:
                calls = (f"<tool_call>\n{json.dumps(call['function'])}\n</tool_call>" for call in message["tool_calls"])
                chat.append({"role": role, "content": "\n".join(filter(None, [text, *calls]))})
            else:
                chat.append(message | {"content": text})
        return chat

    @functools.cached_property
    def _writes_calls(self) -> bool:
        return self.render_call("look_up", {"word": "a"}) is not None

    def place_images(self, token_ids: Sequence[int], images: Sequence[ImageRef]) -> Images:
        """Returns the span of each image in `token_ids`. The tokens must have been rendered by this template.

        Raises ValueError if the images don't match the placeholders.
        """
        return self.processor.place(token_ids, images) if self.processor else ()

    def without_special_tokens(self, text: str) -> str:
        return self._special.sub("", text)

    def after_results(
        self, end_token: int, results: Sequence[str], calls: Sequence[CallHeader] = (), role: str = "tool"
    ) -> list[int]:
        """Returns the tokens between two of the model's turns, when tool results come between them.

        `end_token` is the token that ended the earlier turn. Without `calls`, the results are rendered as if they
        followed a turn of plain text.
        """
        messages = [{"role": role, "content": self._escape_special_tokens(text)} for text in results]
        if calls and self.writes_results_of_calls:
            return self._turn_separator(end_token, self._after_calls(calls, messages))
        if self._has_tool_role or role != "tool":
            return self._turn_separator(end_token, self._after_turn(messages))
        tagged = (f"<tool_response>\n{text}\n</tool_response>" for text in results)
        return self.after_message(end_token, "\n".join(tagged))

    def after_message(self, end_token: int, text: str) -> list[int]:
        """Returns the tokens between two of the model's turns, when a user message comes between them."""
        message = {"role": "user", "content": self._escape_special_tokens(text)}
        return self._turn_separator(end_token, self._after_turn([message]))

    def after_messages(self, end_token: int, messages: Messages, calls: Sequence[CallHeader] = ()) -> list[int]:
        """Returns the tokens between two of the model's turns, when messages of any roles come between them."""
        if all(message["role"] == "tool" for message in messages):
            # Results that name their call's ID may come in any order, so the calls are sorted to match them.
            order = [message.get("tool_call_id") for message in messages]
            calls = sorted(calls, key=lambda call: order.index(call[1]) if call[1] in order else len(order))
            return self.after_results(end_token, [message["content"] for message in messages], calls)
        follows_calls = bool(calls) and self.writes_results_of_calls and messages[0]["role"] == "tool"
        text = self._after_calls(calls, messages) if follows_calls else self._after_turn(messages)
        return self._turn_separator(end_token, text)

    def opening_end_token(self, role: str) -> int | None:
        """Returns the first token of a message of this role if it is also an end token, and otherwise None.

        Some models, such as GLM, end their turn by writing the token that opens the next message.
        """
        first = self._encode(self._after_turn([{"role": role, "content": _PROBE}]).lstrip())[:1]
        return first[0] if first and first[0] in self._end_tokens else None

    def render_call(self, name: str, arguments: dict[str, Any]) -> str | None:
        """Returns what the model would write for a turn with this tool call, or None if the template omits the call."""
        tools, turn = self.template_tools(_TOOLS), _calling_turn([(name, _CALL_ID)], arguments)
        prompt = self._encode(self._render([_QUESTION], tools))
        whole = self._encode(self._render([_QUESTION, turn], tools, add_generation_prompt=False))
        start = next((index for index, token in enumerate(prompt) if whole[index : index + 1] != [token]), len(prompt))
        before, found, after = self._tokenizer.decode(whole[start:]).partition(name)
        return str(before + found + self._end.split(after)[0]) if found else None

    def _turn_separator(self, end_token: int, text: str) -> list[int]:
        # The model has already written `end_token`, so if the template's text starts with the same token, that copy is
        # dropped. If the template closes the turn with a different end token, both tokens stay.
        is_closed = text.lstrip().startswith(self._tokenizer.decode([end_token]))
        ids = self._encode(text.lstrip() if is_closed else text)
        return ids[1:] if ids[:1] == [end_token] else ids

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _after_calls(self, calls: Sequence[CallHeader], messages: Messages) -> str:
        """Renders `messages` after a turn that makes `calls`, and returns the text from that turn's end token on."""
        chat = [_QUESTION, _calling_turn(calls, {"word": _TURN_MARKER}), *with_headers(messages, calls)]
        text = self._render(chat, self.template_tools(_TOOLS)).partition(_TURN_MARKER)[2]
        return text[end.start() :] if (end := self._end.search(text)) else ""

    def _after_turn(self, messages: Messages) -> str:
        """Returns the text that the template renders after an assistant turn's content, when `messages` follow it."""
        chat = [_QUESTION, {"role": "assistant", "content": _TURN_MARKER}, *messages]
        # Tool results are rendered with a made-up tool, because a model may have a second chat template that is used
        # only when tools are passed.
        tools = self.template_tools(_TOOLS) if messages[0]["role"] == "tool" else None
        return self._render(chat, tools).partition(_TURN_MARKER)[2]

    def _render(self, chat: Messages, tools: Schemas | None, add_generation_prompt: bool = True) -> str:
        """Renders a chat as text. Returns an empty string if the template rejects the chat."""
        kwargs = {**self._options, "tools": tools, "add_generation_prompt": add_generation_prompt, "tokenize": False}
        try:
            return str(self._tokenizer.apply_chat_template(chat, **kwargs))
        except RENDER_ERRORS:
            return ""

    def _escape_special_tokens(self, text: str) -> str:
        """Inserts a space into each special token in the text, so that it is tokenized as ordinary text.

        Otherwise a tool result that contains an end token would end its message early.
        """
        return self._special.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text.encode(errors="replace").decode())


def _calling_turn(calls: Sequence[CallHeader], arguments: dict[str, Any]) -> dict[str, Any]:
    listed = [
        {"id": key, "type": "function", "function": {"name": name, "arguments": arguments}} for name, key in calls
    ]
    return {"role": "assistant", "content": "", "tool_calls": listed}


def with_headers(messages: Messages, calls: Sequence[CallHeader]) -> Messages:
    """Pairs the messages with `calls` in order, and adds each call's tool name and ID to its tool result.

    A result that already has a name or an ID keeps it.
    """
    named = [
        {"name": name, "tool_call_id": key} | message if message["role"] == "tool" else message
        for (name, key), message in zip(calls, messages, strict=False)
    ]
    return named + messages[len(named) :]


def call_id(written: str, index: int) -> str:
    """Returns the ID that the model wrote for a tool call if it is valid, or else an ID made from the call's index.

    A valid ID has exactly nine alphanumeric characters, because Mistral's templates refuse any other ID.
    """
    return written if re.fullmatch("[A-Za-z0-9]{9}", written) else f"call{index % 10**5:05d}"
