"""The requests, replies and errors of OpenAI's chat completions API."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveInt, ValidationError

from trainer.image_refs import IMAGE, with_placeholders

NEUTRAL_VALUES = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "min_p": 0}
"""The sampling parameters that no sampler applies, each with the value at which it would have no effect."""


class ApiError(Exception):
    """An error that is sent to the client, in OpenAI's format."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def context_is_full(cls, limit: int, length: int, advice: str = "") -> "ApiError":
        """Returns the error for a full context.

        Agents recognize it by its code or by the phrase `maximum context length`, so neither may change.
        """
        message = f"This model's maximum context length is {limit} tokens, and your messages have {length} tokens."
        return cls(f"{message} {advice}".strip(), "messages", "context_length_exceeded")


class ChatRequest(BaseModel):
    """The body of a request, with vLLM's common extensions. Other fields, such as `user`, are ignored."""

    model_config = ConfigDict(frozen=True)

    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: str | list[str] | None = None
    temperature: NonNegativeFloat | None = None
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    min_p: float | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    n: int | None = None
    logprobs: bool | None = None
    logit_bias: dict[str, float] | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    functions: list[Any] | None = None
    is_retry: bool = False
    """Whether the client marked this request as a retry. OpenAI's client marks retries with an HTTP header."""

    @classmethod
    def parse(cls, body: bytes) -> "ChatRequest":
        """Parses a request's body. Raises `ApiError` if it is malformed, or uses a feature that no sampler supports."""
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            param = str(first["loc"][0]) if first["loc"] else None
            raise ApiError(f"{param or 'The request'}: {first['msg']}", param) from None
        unsupported = {
            "n": request.n not in (None, 1),
            "logprobs": request.logprobs,
            "logit_bias": request.logit_bias,
            "functions": request.functions,
            "structured_outputs": request.structured_outputs,
            "response_format": (request.response_format or {}).get("type", "text") != "text",
        }
        for param in (param for param, is_set in unsupported.items() if is_set):
            raise ApiError(f"This endpoint can't honour `{param}`; leave it out.", param, "unsupported_parameter")
        functions = [tool.get("function") for tool in request.tools or ()]
        if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
            raise ApiError("Each of `tools` must be a function with a name.", "tools")
        return request

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools or ()]

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def stop_texts(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))

    @property
    def template_fields(self) -> list[str]:
        """The names of the chat template options that this request sets, such as `reasoning_effort`.

        The template's options come only from the config. So an agent's endpoint ignores these, and the judge refuses
        them.
        """
        return [name for name in ("reasoning_effort", "chat_template_kwargs") if getattr(self, name)]

    def text_messages(self, with_images: bool = False) -> list[dict[str, Any]]:
        """Returns the messages with their content as plain text, and with the role `developer` renamed to `system`.

        With `with_images`, each image becomes `<image>` in the text, and its URL goes into the message's `image_urls`.
        """
        messages = []
        for message in self.messages:
            role, content = message.get("role"), message.get("content") or ""
            if role not in ("system", "developer", "user", "assistant", "tool"):
                raise ApiError(f"A message has the unknown role {role!r}.", "messages")
            texts, urls, takes_images = [], [], with_images and role != "assistant"
            for part in content if isinstance(content, list) else [{"text": content}]:
                if isinstance(part, dict) and isinstance(text := part.get("text"), str):
                    texts.append(with_placeholders(text, 0) if takes_images else text)
                else:
                    texts.append(IMAGE)
                    urls.append(_image_url(part, takes_images))
            role = "system" if role == "developer" else role
            messages.append(message | {"role": role, "content": "".join(texts), "image_urls": urls})
        return messages


def _image_url(part: Any, is_allowed: bool) -> str:
    if not isinstance(part, dict) or part.get("type") != "image_url":
        raise ApiError("A message's content must be text or an `image_url`. Video and audio are refused.", "messages")
    if not is_allowed:
        raise ApiError("Images need model.vision=true, and can't be in the assistant's messages.", "messages")
    url = image.get("url") if isinstance(image := part.get("image_url"), dict) else image
    if not (isinstance(url, str) and url.startswith("data:")):
        raise ApiError("An image must be a `data:` URL, since this endpoint fetches nothing.", "messages")
    return url


@dataclass(frozen=True)
class ChatReply:
    content: str
    finish_reason: Literal["stop", "length", "tool_calls"]
    prompt_tokens: int
    completion_tokens: int
    reasoning: str = ""
    tool_calls: Sequence[dict[str, Any]] = ()

    @property
    def message(self) -> dict[str, Any]:
        # vLLM has used both names for the reasoning field, and a client may look for either.
        reasoning = dict.fromkeys(("reasoning_content", "reasoning"), self.reasoning) if self.reasoning else {}
        calls = {"tool_calls": list(self.tool_calls)} if self.tool_calls else {}
        return {"role": "assistant", "content": self.content or (None if calls else ""), **reasoning, **calls}

    def body(self, reply_id: str, model: str) -> dict[str, Any]:
        choice = {"index": 0, "message": self.message, "finish_reason": self.finish_reason, "logprobs": None}
        return _envelope("chat.completion", reply_id, model) | {"choices": [choice], "usage": self._usage}

    def chunks(self, reply_id: str, model: str, with_usage: bool) -> Iterator[dict[str, Any]]:
        """Yields the reply as the events of a stream. Samplers return whole turns, so the text is in one event."""
        envelope, delta = _envelope("chat.completion.chunk", reply_id, model), self.message
        if self.tool_calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(self.tool_calls)]
        yield envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        yield envelope | {"choices": [{"index": 0, "delta": {}, "finish_reason": self.finish_reason}]}
        if with_usage:
            yield envelope | {"choices": [], "usage": self._usage}

    @property
    def _usage(self) -> dict[str, int]:
        counts = {"prompt_tokens": self.prompt_tokens, "completion_tokens": self.completion_tokens}
        return counts | {"total_tokens": sum(counts.values())}


def cut_at_stop(text: str, stops: Sequence[str]) -> str:
    """Returns the text before the first of the stop strings, or all of it."""
    return text[: min((text.find(stop) for stop in stops if stop in text), default=len(text))]


def split_reasoning(tagged: str) -> tuple[str, str]:
    """Splits a response whose thinking is in `<think>` tags into the thinking and the answer."""
    if not tagged.lstrip().startswith("<think>"):
        return "", tagged
    reasoning, _, answer = tagged.lstrip().removeprefix("<think>").partition("</think>")
    return reasoning.strip(), answer.lstrip()


def _envelope(kind: str, reply_id: str, model: str) -> dict[str, Any]:
    return {"id": reply_id, "object": kind, "created": int(time.time()), "model": model}
