"""Tokenizes the responses in a row as targets for supervised fine-tuning (SFT).

The tokens are laid out as in a sampled episode. Each assistant turn is rendered as if it were the chat's last message,
and is cut after its end token. The user and tool messages between two turns are rendered by the chat template, and are
masked out of the loss.
"""

import functools
import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import Any

import numpy as np

from trainer.config.schema import DataConfig
from trainer.data.chat_template import RENDER_ERRORS, Chat
from trainer.data.examples import Example
from trainer.data.messages import Messages
from trainer.data.multi_turn import MultiTurnTemplate, with_headers
from trainer.data.records import raise_any
from trainer.data.round_trip import RoundTrip
from trainer.data.sft_turns import Message, TurnRenderer, call_headers, reasoning_field
from trainer.data.token_cache import Tokenized
from trainer.data.tokenizing import Tokenizing
from trainer.errors import BadInput
from trainer.image_refs import with_image_tokens
from trainer.images.processor import ImageProcessor
from trainer.types import Flags, Ints, Prompt, SftTarget

log = logging.getLogger(__name__)


class SftEncoder:
    """Builds each prompt's SFT target: the token ids of its responses, and their loss mask."""

    def __init__(
        self,
        tokenizer: Any,
        data: DataConfig,
        end_tokens: Collection[int],
        max_tokens: int,
        processor: ImageProcessor | None = None,
    ) -> None:
        self._tokenizer, self._options, self._processor = tokenizer, data.chat_template_kwargs, processor
        self._end_tokens, self._max_tokens = end_tokens, max_tokens
        self._round_trip = RoundTrip(tokenizer)

    def attach(self, prompts: Sequence[Prompt], rows: Sequence[Example], tokenizing: Tokenizing) -> list[Prompt]:
        """Returns the prompts with their SFT targets attached. A prompt is dropped if its responses are too long.

        Such responses are not truncated, because that would teach the model not to end its turn.
        """
        distinct = dict.fromkeys(rows[prompt.row] for prompt in prompts)
        examples = [
            example
            for example in distinct
            if not tokenizing.is_surely_longer(
                sum(len(turn["content"]) for turn in example.responses), self._max_tokens
            )
        ]
        self._warn_of_unused_reasoning(examples, tokenizing.key)
        chats = ((example.messages, example.responses, example.schemas) for example in examples)
        inputs = chain(["responses", self._options, sorted(self._end_tokens), self._processor is None], chats)
        arrays = tokenizing.run("response", examples, inputs, lambda: self._encode_targets(examples, tokenizing.key))
        targets = {
            # `lengths` has the token count of each part. Even parts are assistant turns, which are trained on. Odd
            # parts are the messages between them.
            example: self._target(example, token_ids, np.repeat(np.arange(len(lengths)) % 2 == 0, lengths))
            for example, token_ids, lengths in zip(examples, arrays[::2], arrays[1::2], strict=True)
        }
        kept = [
            replace(prompt, sft_target=target)
            for prompt in prompts
            if (target := targets.get(rows[prompt.row])) and len(target.token_ids) <= self._max_tokens
        ]
        if not kept:
            shortest = f"; the shortest is {min(map(len, arrays[::2]))}" if arrays else ""
            raise BadInput(f"{tokenizing.key}: every response is longer than rollout.max_response_tokens{shortest}")
        return kept

    def _target(self, example: Example, token_ids: Ints, loss_mask: Flags) -> SftTarget:
        """Builds a target. An image in a message between turns is expanded to its tokens, which get no loss."""
        if not (self._processor and (later := example.images[len(example.prompt_images) :])):
            return SftTarget(token_ids, loss_mask)
        try:
            # The assistant's tokens are hidden (set to -1) from `place`, so that an image placeholder in the
            # assistant's text is not taken for an image.
            images = self._processor.place(np.where(loss_mask, -1, token_ids), later)
        except ValueError as error:
            raise BadInput(f"{example.file}: {example.location}: {error}") from None
        for span in images:
            loss_mask = np.insert(loss_mask, span.start, np.zeros(len(span.token_ids) - 1, bool))
        return SftTarget(with_image_tokens(token_ids, images), loss_mask, images)

    def with_row_tools(self, example: Example) -> Chat:
        """Returns the messages and tool schemas for the prompt of a row that has its own `tools`."""
        assert example.schemas
        if not self._tokenizer.chat_template:
            raise BadInput(
                f"{example.file}: {example.location}: has `tools`, and the model has no chat template to show them; "
                "put a chat_template.jinja in the model's folder, or rename the column"
            )
        multi_turn = self._multi_turn
        return multi_turn.with_tool_list(example.messages, example.schemas), multi_turn.template_tools(example.schemas)

    @functools.cached_property
    def _multi_turn(self) -> MultiTurnTemplate:
        return MultiTurnTemplate(self._tokenizer, self._options, self._end_tokens, None, self._processor)

    def _warn_of_unused_reasoning(self, examples: Sequence[Example], key: str) -> None:
        if any(word in str(self._tokenizer.chat_template) for word in ("think", "reasoning")):
            return
        if first := next((example for example in examples if any(map(reasoning_field, example.responses))), None):
            log.warning(
                "%s: %s: %s has reasoning in a separate field, which the model's chat template never reads. "
                "To train on it, write it into `content`.",
                *(key, first.file, first.location),
            )

    def _encode_targets(self, examples: Sequence[Example], key: str) -> Tokenized:
        """Returns two arrays for each row: its tokens, and the lengths of its parts.

        A part is either an assistant turn or the messages between two turns.
        """
        arrays: list[Ints] = []
        changes, errors = [], []
        for index, example in enumerate(examples):
            try:
                parts, change = self._encode_parts(example)
            except RENDER_ERRORS as error:
                errors.append(f"{example.file}: {example.location}: {error}")
                continue
            arrays += [np.asarray([*chain(*parts)], np.int32), np.asarray([*map(len, parts)], np.int32)]
            if change:
                changes.append((index, change))
        raise_any(errors, f"{key}: ")
        return Tokenized(arrays, changes)

    def _encode_parts(self, example: Example) -> tuple[list[list[int]], str | None]:
        """Returns the tokens of each assistant turn and of each part between turns.

        Also returns a description of the first place where a turn's tokens don't decode back to its text, or None if
        there is no such place.
        """
        chat, tools = self.with_row_tools(example) if example.schemas else (example.messages, None)
        renderer = TurnRenderer(self._tokenizer, self._options | ({"tools": tools} if tools else {}))
        parts: list[list[int]] = []
        change = None
        for is_assistant, group in groupby(example.responses, key=lambda message: message["role"] == "assistant"):
            messages = list(group)
            if is_assistant and len(messages) > 1:
                raise ValueError("has two of the assistant's messages in a row; join them")
            if is_assistant:
                text = messages[0]["content"]
                if self._tokenizer.chat_template:
                    text = renderer.text(chat, messages[0])
                    messages = [renderer.with_parsed_arguments(chat, messages[0])]
                token_ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
                change = change or self._round_trip.change(text, token_ids)
                parts.append(self._up_to_end_token(token_ids, messages[0]))
            else:
                parts[-1:] = self._turn_and_reply(parts[-1], chat[-1], messages)
                messages = with_headers(messages, call_headers(chat[-1]))
            if not parts[-1]:
                raise ValueError("the model's chat template refuses the messages between the assistant's turns")
            chat = chat + messages
        return parts, change

    def _turn_and_reply(self, turn: list[int], message: Message, reply: Messages) -> list[list[int]]:
        """Returns the tokens of an assistant turn in mid-chat, and those of the user or tool messages in `reply`."""
        between = self._multi_turn.after_messages(turn[-1], reply, call_headers(message))
        # Some templates, such as OLMo 3's, use one end token for a chat's last turn and another for earlier turns. This
        # turn was rendered as the last, so its end token is replaced.
        if between[:1] and between[0] in self._end_tokens and not set(self._end_tokens).intersection(turn[:-1]):
            return [[*turn[:-1], between[0]], between[1:]]
        return [turn, between]

    def _up_to_end_token(self, token_ids: list[int], message: Message) -> list[int]:
        """Returns a turn's tokens up to its last end token. If the template wrote none, an end token is appended."""
        if not self._tokenizer.chat_template:
            return [*token_ids, self._tokenizer.eos_token_id]
        if ends := [index for index, token in enumerate(token_ids) if token in self._end_tokens]:
            return token_ids[: ends[-1] + 1]
        if (end := self._multi_turn.opening_end_token("tool" if message.get("tool_calls") else "user")) is not None:
            return [*token_ids, end]
        raise ValueError(
            "the model's chat template closes the turn with none of the model's end tokens; "
            "add the template's closing token to eos_token_id in generation_config.json"
        )
