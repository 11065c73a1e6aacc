"""Translates between OpenAI's messages and the policy's tokens."""

import bisect
import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from trainer.data.end_tokens import call_end_tokens
from trainer.data.messages import Messages
from trainer.data.multi_turn import MultiTurnTemplate, Schemas
from trainer.data.thinking import CONTEXT_TAIL_TOKENS, ResponseDecoder
from trainer.endpoint.chat import ApiError, ChatReply, ChatRequest, cut_at_stop, split_reasoning
from trainer.envs.agents.history import images_in
from trainer.envs.tools.format_choice import call_form, choose_format
from trainer.envs.tools.formats import FORMATS
from trainer.envs.tools.parser import Call, load_parser
from trainer.image_refs import Images
from trainer.types import Ints, ModelCall

_PROBE = "baton_tool"
"""A made-up tool name. It is used to render the start of a call when `tool_choice` is `required` and names no tool."""


class AgentTemplate:
    """Encodes an agent's messages as tokens, and decodes sampled tokens into replies. A run's episodes share one."""

    def __init__(self, multi_turn: MultiTurnTemplate, tokenizer: Any, end_tokens: frozenset[int], setting: str) -> None:
        self._multi_turn, self._tokenizer, self._end_tokens, self._setting = multi_turn, tokenizer, end_tokens, setting
        self._decoder = ResponseDecoder(tokenizer)
        self._render_cached = functools.lru_cache(maxsize=64)(self._render)
        self._ends_calls = bool(call_end_tokens(tokenizer))

    @functools.cached_property
    def _format(self) -> str:
        """The format of tool calls. It is found on first use, since an agent that offers no tools needs none."""
        return choose_format(self._setting, self._multi_turn)

    def whole_prompt(self, messages: Messages, tools: Schemas) -> list[int]:
        """Returns the tokens of a whole conversation, for a request that doesn't continue an earlier call.

        The result is cached, because the episodes of a group often start with the same messages.
        """
        texts = [{key: value for key, value in message.items() if key != "images"} for message in messages]
        return self._render_cached(json.dumps([texts, tools]))

    def place_images(self, tokens: list[int], messages: Messages) -> Images:
        """Returns where the messages' images are in `tokens`, which must be the encoding of those messages."""
        try:
            return self._multi_turn.place_images(tokens, images_in(messages))
        except ValueError as error:
            raise ApiError(f"These images can't be shown: {error}.", "messages", "invalid_image") from None

    def _render(self, as_json: str) -> list[int]:
        messages, tools = json.loads(as_json)
        try:
            return self._multi_turn.render_prompt(self._with_result_role(messages), tools)
        except ValueError as error:
            raise ApiError(str(error), "messages") from None

    def continuation(self, last_token: int, answer: dict[str, Any], messages: Messages) -> list[int]:
        """Encodes `messages`, which come between the model's `answer` and its next turn.

        `last_token` is the token that ended the answer. Returns [] if the chat template rejects the messages.
        """
        calls = [(call["function"]["name"], call["id"]) for call in answer.get("tool_calls", ())]
        names_calls = bool(calls) and (self._format in FORMATS or self._ends_calls)
        role = self._result_role if calls else "tool"
        if role != "tool" and all(message["role"] == "tool" for message in messages):
            return self._multi_turn.after_results(last_token, [message["content"] for message in messages], calls, role)
        if any(message["role"] != "tool" for message in messages):
            messages = self._multi_turn.portable(self._with_result_role(messages))
        return self._multi_turn.after_messages(last_token, messages, calls if names_calls else ())

    def call_opening(self, request: ChatRequest) -> list[int]:
        """Returns the opening tokens of a tool call if `tool_choice` forces a call, and otherwise [].

        These tokens are added to the prompt, so the model samples only the rest of the call.
        """
        choice, names = request.tool_choice, request.tool_names
        if choice in (None, "auto", "none"):
            return []
        function = choice.get("function") if isinstance(choice, dict) else None
        name = function.get("name") if isinstance(function, dict) else None
        if not names or (choice != "required" and name not in names):
            raise ApiError("`tool_choice` must be auto, none, required, or a function in `tools`.", "tool_choice")
        word, form = name or _PROBE, call_form(self._format) or ""
        written = self._multi_turn.render_call(word, {"a": 1}) or (
            form.replace("TOOL", word) if form[:1] == "<" else ""
        )
        if word not in written:
            raise ApiError("This model's format can't force a tool call; use auto.", "tool_choice", "unsupported_value")
        tokens = self._tokenizer(written, add_special_tokens=False)["input_ids"]
        lengths = [len(self._tokenizer.decode(tokens[:count])) for count in range(len(tokens) + 1)]
        start = written.index(word)
        # For a named tool, the opening includes the token after the name, so that the model can't extend the name.
        # Otherwise the opening ends before the name, and the model chooses the tool.
        count = bisect.bisect_left(lengths, start + len(word) + 1) if name else bisect.bisect_right(lengths, start) - 1
        return list(tokens[:count])

    def stop_length(self, tokens: Ints, stops: Sequence[str]) -> int | None:
        """Returns the length of the shortest prefix whose text holds a stop string, or None if the text has none."""

        def has_stop(count: int) -> bool:
            text = self._tokenizer.decode(tokens[:count].tolist(), skip_special_tokens=True)
            return any(stop in text for stop in stops)

        return bisect.bisect_left(range(len(tokens)), True, key=has_stop) if has_stop(len(tokens)) else None

    def reply(self, call: ModelCall, before: Ints, opening: list[int], request: ChatRequest) -> ChatReply:
        """Builds the reply for a finished call. `before` is the call's whole context, which ends with `opening`."""
        tokens, context = [*opening, *call.token_ids.tolist()], before[: len(before) - len(opening)]
        tail, decoder = context[-CONTEXT_TAIL_TOKENS:].tolist(), self._decoder
        if tokens[-1] in self._end_tokens:
            tokens.pop()
        reasoning, content = split_reasoning(decoder.with_thinking(tokens, tail))
        counts = (len(context), len(opening) + len(call.token_ids))
        if request.tools and request.tool_choice != "none" and call.finish == "stop":
            text = decoder.with_calls(tokens, tail)
            found = load_parser(self._format, request.tools)(text)
            # As with vLLM's server, a turn with a malformed call comes back as text.
            if found and len(calls := [each for each in found if isinstance(each, Call)]) == len(found):
                listed = [_listed(each, call, index) for index, each in enumerate(calls)]
                listed = listed[:1] if request.parallel_tool_calls is False else listed
                return ChatReply(self._before_calls(text, content), "tool_calls", *counts, reasoning, listed)
        return ChatReply(cut_at_stop(content, request.stop_texts), call.finish or "length", *counts, reasoning)

    def _before_calls(self, text: str, content: str) -> str:
        """Returns the text of a turn before its first tool call.

        A custom parser doesn't report where a call starts, so its calls are assumed to start at the Hermes tag
        `<tool_call>`.
        """
        if self._format not in FORMATS:
            return content.partition("<tool_call>")[0].strip()
        answer = split_reasoning(text)[1]
        opening = re.search(FORMATS[self._format].opening, answer)
        return self._multi_turn.without_special_tokens(answer[: opening.start() if opening else 0]).strip()

    @property
    def _result_role(self) -> str:
        return FORMATS[self._format].result_role if self._format in FORMATS else "tool"

    def _with_result_role(self, messages: Messages) -> Messages:
        return [message | {"role": self._result_role} if message["role"] == "tool" else message for message in messages]


def _listed(found: Call, call: ModelCall, index: int) -> dict[str, Any]:
    """Returns a tool call in OpenAI's format.

    Its id is deterministic, so a resumed run gives the same id. The id has nine alphanumeric characters, as Mistral's
    chat templates require.
    """
    own = re.fullmatch("[A-Za-z0-9]{9}", found.id)
    call_id = found.id if own else f"{call.request[:5]}{call.repeat % 256:02x}{index % 256:02x}"
    function = {"name": found.name, "arguments": json.dumps(found.arguments, ensure_ascii=False)}
    return {"id": call_id, "type": "function", "function": function}
