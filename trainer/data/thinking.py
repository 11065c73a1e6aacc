"""Separates a model's thinking from its answer, whichever markers its family uses.

Most families put their thinking between two tags in the response's text. Gemma 4 and gpt-oss write it to a separate
channel instead. The channels' names are ordinary words, so decoding without special tokens would run the names, the
thinking and the answer together.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

THINK_TAGS = ("<think>", "</think>")
THINK_TOKENS = (
    THINK_TAGS,
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
)
"""The pairs of added tokens with which models open and close their thinking."""
THOUGHT_TOKENS = ("<|channel>", "<channel|>")
"""The tokens around Gemma 4's thought channel."""
HARMONY_TOKENS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")
"""The tokens of a message in gpt-oss's format: `<|start|>ROLE<|channel|>CHANNEL<|message|>BODY<|end|>`."""
CONTEXT_TAIL_TOKENS = 12
"""The number of tokens at the end of a turn's context that are searched for a tag that opens the thinking."""

_CHANNEL = re.compile(r"<\|channel\|>\s*(\w*)")
_RECIPIENT = re.compile(r"\bto=")


@dataclass(frozen=True)
class _Part:
    """A part of a response that is in one channel."""

    header: list[int]
    body: list[int]
    is_thinking: bool
    has_recipient: bool = False
    """Whether the part is addressed to a tool. gpt-oss calls tools from its analysis channel too."""


class ResponseDecoder:
    """Decodes a response to text. The methods differ in how they treat the thinking and the special tokens.

    The `context` argument is the tokens before the response. Only the last few of them are read, to see whether the
    chat template has already written the tag that opens the thinking.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._ids = {token.content: index for index, token in tokenizer.added_tokens_decoder.items()}
        tags = {token: tag for pair in THINK_TOKENS for token, tag in zip(pair, THINK_TAGS, strict=True)}
        self._tags = {self._ids[token]: tag for token, tag in tags.items() if token in self._ids}
        self._other_tags = {index: tag for index, tag in self._tags.items() if index != self._ids.get(tag)}
        self._is_harmony = all(token in self._ids for token in HARMONY_TOKENS)
        self._has_channels = self._is_harmony or all(token in self._ids for token in THOUGHT_TOKENS)

    def plain(self, tokens: list[int], context: list[int]) -> str:
        """Returns the text without special tokens. For a model with channels, the thinking is left out too."""
        if not self._has_channels:
            return self._decode(tokens)
        texts = (self._decode(part.body) for part in self._parts(tokens, context) if not part.is_thinking)
        return "\n".join(filter(None, texts))

    def tagged(self, tokens: list[int], context: list[int]) -> str:
        """Returns the text with its thinking in `<think>` tags.

        If the chat template wrote the opening tag into the prompt, that tag is added to the front of the text. For a
        model with channels, the thinking is left out, as in `plain`.
        """
        if self._has_channels:
            return self.plain(tokens, context)
        return self._opening(context) + self._with_tags(tokens, self._tags)

    def with_thinking(self, tokens: list[int], context: list[int]) -> str:
        """Like `tagged`, but for a model with channels, the thinking is kept and put first, in `<think>` tags."""
        if not self._has_channels:
            return self.tagged(tokens, context)
        parts = (part for part in self._parts(tokens, context) if part.is_thinking and not part.has_recipient)
        thinking = "\n".join(filter(None, (self._decode(part.body).removeprefix("thought\n") for part in parts)))
        return (thinking and thinking.join(THINK_TAGS)) + self.plain(tokens, context)

    def with_calls(self, tokens: list[int], context: list[int]) -> str:
        """Returns the same text as `tagged`, but keeps the special tokens, since tool calls may use them."""
        if not self._has_channels:
            return self._opening(context) + self._with_tags(tokens, self._other_tags, special_tokens=True)
        parts = (part for part in self._parts(tokens, context) if part.has_recipient or not part.is_thinking)
        return self._decode([token for part in parts for token in (*part.header, *part.body)], special_tokens=True)

    def for_logs(self, tokens: list[int]) -> str:
        """Returns the text without special tokens. Thinking that has its own channel is put in `<think>` tags."""
        if not self._has_channels:
            return self._decode(tokens)
        texts = []
        for part in self._parts(tokens, []):
            text = self._decode(part.body).removeprefix("thought\n" if part.is_thinking else "")
            texts += [text.join(THINK_TAGS) if part.is_thinking else text] if text else []
        return "\n".join(texts)

    def _decode(self, tokens: list[int], special_tokens: bool = False) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=not special_tokens))

    def _with_tags(self, tokens: list[int], tags: dict[int, str], special_tokens: bool = False) -> str:
        return "".join(tag or self._decode(list(span), special_tokens) for tag, span in groupby(tokens, tags.get))

    def _opening(self, context: list[int]) -> str:
        tail = self._with_tags(context[-CONTEXT_TAIL_TOKENS:], self._tags)
        return THINK_TAGS[0] if tail.rstrip().endswith(THINK_TAGS[0]) else ""

    def _parts(self, tokens: list[int], context: list[int]) -> Iterator[_Part]:
        return self._harmony_parts(tokens) if self._is_harmony else self._thought_parts(tokens, context)

    def _thought_parts(self, tokens: list[int], context: list[int]) -> Iterator[_Part]:
        opening, closing = (self._ids[token] for token in THOUGHT_TOKENS)
        markers = [token for token in context[-CONTEXT_TAIL_TOKENS:] if token in (opening, closing)]
        is_thinking, start = markers[-1:] == [opening], 0
        for index, token in enumerate(tokens):
            if token in (opening, closing):
                yield _Part([], tokens[start:index], is_thinking or token == closing)
                is_thinking, start = token == opening, index + 1
        yield _Part([], tokens[start:], is_thinking)

    def _harmony_parts(self, tokens: list[int]) -> Iterator[_Part]:
        start, channel, message, end = (self._ids[token] for token in HARMONY_TOKENS)
        first, is_in_body = 0, False
        for index, token in enumerate(tokens):
            # The model may leave out `<|end|>` or `<|start|>`. So a new message begins at `<|start|>`, after `<|end|>`,
            # or at a `<|channel|>` inside a message's body.
            if index > first and (token == start or tokens[index - 1] == end or (token == channel and is_in_body)):
                yield self._harmony_part(tokens[first:index])
                first, is_in_body = index, False
            is_in_body |= token == message
        yield self._harmony_part(tokens[first:])

    def _harmony_part(self, tokens: list[int]) -> _Part:
        start, channel, message, _ = (self._ids[token] for token in HARMONY_TOKENS)
        if message in tokens:
            length = tokens.index(message) + 1
        else:  # Either the response was cut off in a header, or the model wrote bare text.
            length = len(tokens) if start in tokens or channel in tokens else 0
        header = self._decode(tokens[:length], special_tokens=True)
        name, has_recipient = "".join(_CHANNEL.findall(header)[-1:]), bool(_RECIPIENT.search(header))
        is_shown = name in ("", "final") or (name == "commentary" and has_recipient)
        return _Part(tokens[:length], tokens[length:], not is_shown, has_recipient)
