"""Converts a file's rows to examples: chat messages, a ground truth, and the other inputs of a reward function."""

import functools
import hashlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from trainer.config.schema import DataConfig
from trainer.data.columns import (
    VERL_ANSWER,
    VIDEO_NAMES,
    Column,
    ColumnSpec,
    Layout,
    columns_found,
    dotted,
    find_layout,
    normalize_name,
    value_at,
)
from trainer.data.ground_truth import boxed_result, cell_answer, ground_truth
from trainer.data.image_cells import holds_media, take_images
from trainer.data.messages import Messages, as_prompt, read_chat
from trainer.data.multi_turn import Schemas
from trainer.data.readers.formats import read_table
from trainer.data.records import Record, as_fields, excerpt, raise_any, without_nulls
from trainer.data.row_tools import are_listed, read_schemas
from trainer.data.tool_choice import NEED_TOOLS_KWARGS, TOOL_SELECTION, TOOLS_KWARGS
from trainer.errors import BadInput
from trainer.image_refs import IMAGE, ImageRef
from trainer.images.decoding import NO_VIDEO
from trainer.images.store import PackIndex

_ENCODER = json.JSONEncoder(sort_keys=True, default=repr)


@dataclass(frozen=True, eq=False, slots=True)
class Example:
    """A row that has been parsed and validated, but not yet tokenized."""

    file: str
    location: str
    """The row's position in its file, for error messages."""
    messages: Messages
    ground_truth: Any
    data_source: str
    extra_info: dict[str, Any]
    prompt_key: bytes
    """A digest of the messages, images and tools. Examples with the same key share their token ids."""
    answer_key: bytes
    repeat_key: bytes
    """The digest by which rows are deduplicated. It covers the prompt, the answer, the data source and `extra_info`,
    but ignores index and id columns."""
    responses: Messages
    """For supervised training, the rest of the chat, starting with the first assistant message. Otherwise empty."""
    tools: tuple[str, ...] = ()
    """The names of the config's tools that the row offers."""
    schemas: Schemas | None = None
    """For supervised training, the schemas in the row's `tools` column. None if the prompt's text already has them."""
    images: tuple[ImageRef, ...] = ()
    """One image for each `<image>` placeholder, in order: first those in `messages`, then those in `responses`."""

    @property
    def prompt_images(self) -> tuple[ImageRef, ...]:
        return self.images[: count_placeholders(self.messages)] if self.responses else self.images

    @property
    def prompt_characters(self) -> int:
        """The prompt's length in characters. Assistant turns don't count, because a chat template may shorten them."""
        return sum(len(message["content"]) for message in self.messages if message["role"] != "assistant")

    def with_tools(self, tools: tuple[str, ...]) -> "Example":
        return replace(self, tools=tools, prompt_key=_digest([self.prompt_key, tools]))


def count_placeholders(messages: Messages) -> int:
    return sum(message["content"].count(IMAGE) for message in messages if message["role"] != "assistant")


def read_examples(
    file: str, data: DataConfig, spec: ColumnSpec, default_source: str, pack: PackIndex | None = None
) -> tuple[list[Example], Layout]:
    """Returns an example for each row of the file, and the file's layout. Duplicate rows may share one object.

    `pack` is the index of the file's stored images (see `images/store.py`), or None if the file has no images.
    """
    make_record = functools.partial(_record_with_images, pack, spec, data.image_column) if pack else Record
    table = read_table(file, spec, not data.fold_repeats, make_record)
    records = list(dict.fromkeys(table.rows))
    layout = find_layout(records, spec, is_spreadsheet=table.separator is not None)
    places_images = bool(pack) and (
        layout.is_verl
        or IMAGE in (data.prompt_template or "")
        or any(IMAGE in str(value_at(record.values, layout.prompt)) for record in records)
    )
    if pack and not data.image_column:
        raise_any(list(_unread_image_errors(records, layout)))
    reader = _RowReader(file, default_source, data, spec, layout, table.separator, table.fills_structs, places_images)
    examples, errors = {}, []
    for record in records:
        try:
            examples[record] = reader.example(record)
        except ValueError as error:
            errors.append(f"{record.location}: {error}; {columns_found(list(record.values))}")
        except RecursionError:
            errors.append(f"{record.location}: nested too deeply to read")
    raise_any(errors)
    return [examples[record] for record in table.rows], layout


def _unread_image_errors(records: Sequence[Record], layout: Layout) -> Iterator[str]:
    """Yields an error for each cell that was not read as an image, in a column where other cells were images."""
    for name in layout.media:
        if any(record.images and name not in record.values for record in records):
            for record in records:
                if not record.images and isinstance(cell := record.values.get(name), str) and cell.strip(" []"):
                    yield (
                        f"{record.location}: {excerpt(cell)} in `{name}` is not known as an image, though other rows "
                        f"have images there; to read it as a path, set data.image_column={name}"
                    )


def _record_with_images(
    pack: PackIndex, spec: ColumnSpec, column: str | None, values: dict[str, Any], row: int, line: int | None
) -> Record:
    values, cells = take_images(values, spec, column)
    images = tuple(filter(None, (pack.find(cell.name) for cell in cells)))
    if len(images) < len(cells):
        raise BadInput(f"the images of row {row} are missing from this copy of the data; use the original file")
    return Record(values, row, line, images)


@dataclass(frozen=True)
class _RowReader:
    """Converts the records of one file to examples. A bad row raises ValueError."""

    file: str
    default_source: str
    data: DataConfig
    spec: ColumnSpec
    layout: Layout
    separator: str | None
    fills_structs: bool
    """Whether the file's format gives all structs in a column the same fields by adding nulls, as Parquet does."""
    places_images: bool
    """Whether `<image>` placeholders mark where the images go. If not, the images go at the start of the first user
    message."""

    def example(self, record: Record) -> Example:
        for name in (name for name in self.layout.media if holds_media(name, record.values.get(name))):
            if normalize_name(name) in VIDEO_NAMES:
                raise ValueError(f"has {name}, and {NO_VIDEO}; to ignore the column, rename it")
            if not self.data.image_column:
                raise ValueError(f"has {name} that can't be read as images; to ignore the column, rename it")
        (messages, responses), extra_info = self._chat(record), self._extra_info(record)
        if record.images or self.places_images:
            self._require_places(len(record.images), count_placeholders(messages + responses))
        answer = None if responses else self._answer(record)
        named_source = value_at(record.values, self.layout.source)
        source = self.default_source if _is_missing(named_source) else str(named_source)
        compared_info = {
            name: value for name, value in extra_info.items() if value is not None and not self._is_label(name)
        }
        schemas = self._schemas(record, messages)
        prompt_key = _digest([messages, schemas, *(image.digest for image in record.images)])
        answer_key = _digest(responses or answer)
        repeat_key = _digest([prompt_key, answer_key, source, compared_info])
        return Example(
            self.file,
            record.location,
            messages,
            answer,
            source,
            extra_info,
            prompt_key,
            answer_key,
            repeat_key,
            responses,
            schemas=schemas,
            images=record.images,
        )

    def _require_places(self, images: int, places: int) -> None:
        if images != places:
            keys = [key for key in ("system_prompt", "prompt_template") if IMAGE in (getattr(self.data, key) or "")]
            text = " and ".join(["its text", *(f"data.{key}" for key in keys)])
            placeholders = f"{places} {IMAGE} placeholder{'s' * (places != 1)}"
            raise ValueError(f"has {images} image{'s' * (images != 1)}, but {placeholders} in {text}")

    @functools.cached_property
    def _is_label(self) -> Callable[[str], bool]:
        return functools.cache(lambda name: self.spec.is_row_label((name,)))

    def _template_input(self, record: Record, column: Column | None) -> Any:
        """Returns a cell's value for the chat template, without any null fields that Arrow added as padding.

        The same row then renders to the same text in every file format.
        """
        value = value_at(record.values, column)
        is_padded = self.fills_structs or _is_padded(value_at(record.values, self.layout.prompt))
        return without_nulls(value) if is_padded else value

    def _schemas(self, record: Record, messages: Messages) -> Schemas | None:
        if not (self.spec.has_responses and self.layout.tools):
            return None
        schemas = read_schemas(self._template_input(record, self.layout.tools))
        return None if are_listed(schemas, messages) else schemas

    def _chat(self, record: Record) -> tuple[Messages, Messages]:
        """Returns the prompt's messages, and the responses for supervised training."""
        try:
            chat = read_chat(self._template_input(record, self.layout.prompt))
            if record.images and not self.places_images:
                for message in [message for message in chat if message["role"] == "user"][:1]:
                    message["content"] = IMAGE * len(record.images) + message["content"]
            if not self.spec.has_responses:
                return as_prompt(chat, self.data), []
            if chat[-1]["role"] != "assistant":
                chat += self._final_response(record)
            first = [message["role"] for message in chat].index("assistant")
            return as_prompt(chat[:first], self.data), chat[first:]
        except ValueError as error:
            raise ValueError(f"the prompt in `{dotted(self.layout.prompt)}` {error}") from None

    def _final_response(self, record: Record) -> Messages:
        response = self._template_input(record, self.layout.answer)
        if _is_missing(response):
            raise ValueError("has no response to train on; end it with the assistant's message, or fill in `response`")
        responses = read_chat(
            response if isinstance(response, list) else [{"role": "assistant", "content": _number_as_text(response)}]
        )
        if responses[-1]["role"] != "assistant":
            raise ValueError("has a response that doesn't end with the assistant's message")
        return responses

    def _answer(self, record: Record) -> Any:
        column = self.layout.answer
        if column is None:
            return None
        value = value_at(record.values, column)
        try:
            if isinstance(value, str) and self.separator is not None:
                value = cell_answer(value, self.separator)
            if isinstance(value, str) and normalize_name(dotted(column)) == "solution":
                value = boxed_result(value)
            truth = ground_truth(value)
            # A reward function written for verl expects this column's value with its original type and text.
            is_verl_column = self.separator is None and dotted(column) == VERL_ANSWER and not isinstance(value, Decimal)
            return value if is_verl_column else truth
        except ValueError as error:
            raise ValueError(f"the answer in `{dotted(column)}` {error}") from None

    def _extra_info(self, record: Record) -> dict[str, Any]:
        others = {_field_name(name): record.values[name] for name in self.layout.others if name in record.values}
        return others | as_fields(value_at(record.values, self.layout.extra_info), "extra_info")


def _field_name(column: str) -> str:
    """Returns a column's key in `extra_info`: the column's name, in snake case if Baton itself reads that field."""
    name = normalize_name(column)
    return name if name in (TOOL_SELECTION, TOOLS_KWARGS, NEED_TOOLS_KWARGS) else column


def _is_padded(chat: Any) -> bool:
    """Returns whether a chat was exported from Arrow, which gives all messages the same fields by adding nulls.

    Such a chat is recognized by a `tool_calls` field in a user message.
    """
    is_chat = isinstance(chat, list) and all(isinstance(message, dict) for message in chat)
    return is_chat and any(message.get("role") == "user" and "tool_calls" in message for message in chat)


def _is_missing(value: Any) -> bool:
    """Returns whether a value is null or empty. pandas writes null as NaN."""
    return value in (None, "", []) or (isinstance(value, float) and math.isnan(value))


def _number_as_text(response: Any) -> Any:
    return str(response) if isinstance(response, int | float) else response


def _digest(value: Any) -> bytes:
    return hashlib.sha256(_ENCODER.encode(value).encode()).digest()
