"""Loads prompts from data files: reads and deduplicates the rows, tokenizes them, and applies the length limit."""

import contextlib
import itertools
import logging
import statistics
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.config.schema import DataConfig
from trainer.data.chat_template import Chat, ChatEncoder
from trainer.data.columns import ColumnSpec, Layout
from trainer.data.examples import Example, count_placeholders, read_examples
from trainer.data.multi_turn import MultiTurnTemplate, Schemas
from trainer.data.readers.formats import file_stem, shards_of
from trainer.data.records import limit_errors, raise_any
from trainer.data.report import DataReport
from trainer.data.round_trip import RoundTrip
from trainer.data.row_tools import has_schemas
from trainer.data.sft import SftEncoder
from trainer.data.stream import PromptStream, split_by_rows
from trainer.data.suspects import (
    damage_errors,
    warn_of_literal_escapes,
    warn_of_placeholders,
    warn_of_promoted_integers,
    warn_of_terminal_output,
    warn_of_unread_images,
)
from trainer.data.token_cache import TokenCache, Tokenized
from trainer.data.tokenizing import Tokenizing
from trainer.data.tool_choice import ToolSpec, choose_tools
from trainer.errors import BadInput, ErrorCollector
from trainer.image_refs import IMAGE, Images
from trainer.images.processor import ImageProcessor
from trainer.images.store import PackIndex, pack_in
from trainer.types import Group, Ints, Prompt

TRAINING_KEY = "data.train"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromptSet:
    """The prompts of the training data or of one validation set, with a report on how they were loaded."""

    prompts: Sequence[Prompt]
    """The prompts, in the order of the files."""
    report: DataReport
    rows_by_file: Sequence[int]
    """The number of rows that were read from each file, including those that were later dropped."""

    def find(self, row: int) -> Prompt | None:
        """Returns a row's prompt, or None if the set has no such row.

        A row can be missing after a resume with changed data. The resume keeps a half-trained batch, whose groups still
        refer to rows of the old data.
        """
        index = bisect_left(self.prompts, row, key=lambda prompt: prompt.row)
        return next((prompt for prompt in self.prompts[index : index + 1] if prompt.row == row), None)

    def by_source(self, groups: Sequence[Group]) -> dict[str, list[Group]]:
        """Splits groups by the `data_source` of their rows. The result is empty if the data has only one source."""
        found: dict[str, list[Group]] = {source: [] for source in self.report.sources}
        for group in groups:
            if prompt := self.find(group.row):
                found[prompt.data_source].append(group)
        return found if len(found) > 1 else {}

    def stream(self, data: DataConfig, seed: int) -> PromptStream:
        """Returns the stream that yields these prompts in training order."""
        return PromptStream(self.prompts, seed, data.shuffle, _mixture(data, self.rows_by_file))


@dataclass(frozen=True)
class ToolSet:
    """The tools that prompts may offer in multi-turn episodes, and the template that shows them to the model."""

    multi_turn: MultiTurnTemplate
    tools: Mapping[str, ToolSpec]

    def schemas(self, names: Sequence[str]) -> Schemas:
        return [self.tools[name].schema for name in names]


def load_prompts(
    files: Sequence[str],
    data: DataConfig,
    tokenizer: Any,
    *,
    key: str,
    drop_long: bool,
    tool_set: ToolSet | None = None,
    sft_encoder: SftEncoder | None = None,
    cache: TokenCache | None = None,
    refuse_damage: bool = True,
    processor: ImageProcessor | None = None,
    has_tower: bool = False,
) -> PromptSet:
    """Loads and tokenizes the prompts in `files`, which are local paths or `generated://` addresses.

    `key` is the config key that lists the files, for error messages. A prompt over the length limit is dropped if
    `drop_long` is set. Otherwise it is an error, because dropping it would silently change a benchmark. For supervised
    training, `sft_encoder` encodes the responses in each row. If `refuse_damage` is false, rows that look damaged (see
    `suspects.py`) cause a warning instead of an error. `processor` is the model's image processor, or None if the run
    uses no images. `has_tower` says whether the model has a vision tower, whether or not the run loads it.
    """
    errors = ErrorCollector()
    with errors.gather():
        encoder = ChatEncoder(tokenizer, data)
    with errors.gather():
        rows, layouts, rows_by_file = _read_files(files, data, key, sft_encoder is not None, refuse_damage)
    errors.raise_any()
    if key == TRAINING_KEY:
        warn_of_literal_escapes(data)
    for file, examples_of_file in itertools.groupby(rows if has_tower else (), lambda example: example.file):
        warn_of_unread_images(list(examples_of_file), f"{key}: {file}")
    if tool_set and tool_set.tools:
        rows = _with_tools(rows, tool_set.tools, key)

    first_rows: dict[bytes, int] = {}
    for row, example in enumerate(rows):
        first_rows.setdefault(example.repeat_key, row)
    unique = [rows[row] for row in first_rows.values()]
    limit, tokenizing = data.max_prompt_tokens, Tokenizing(tokenizer, cache, key)
    distinct: dict[bytes, Example] = {}
    for example in unique:
        distinct.setdefault(example.prompt_key, example)
    examples = _without_enormous(list(distinct.values()), tokenizing, limit, drop_long)
    chats = [_chat(example, tool_set, sft_encoder) for example in examples]
    inputs = itertools.chain(["prompts", data.chat_template_kwargs, processor is None], chats)
    arrays = tokenizing.run("prompt", examples, inputs, lambda: _tokenize(examples, chats, encoder, key))
    tokens = {example.prompt_key: ids for example, ids in zip(examples, arrays, strict=True)}
    images = _place_images(examples, tokens, processor, key)

    def prompt_of(row: int) -> Prompt:
        example = rows[row]
        fields = (example.ground_truth, example.data_source, example.extra_info, example.messages, example.tools)
        return Prompt(row, tokens[example.prompt_key], *fields, images=images.get(example.prompt_key, ()))

    kept = first_rows.values() if data.fold_repeats else range(len(rows))
    tokenized = [prompt_of(row) for row in kept if rows[row].prompt_key in tokens]
    prompts = [prompt for prompt in tokenized if prompt.length <= limit]
    advice = ". Or lower data.max_image_tokens" if images else ""
    if len(prompts) < len(kept) and not drop_long:
        raise BadInput(*(f"{key}: {message}" for message in _length_errors(rows, tokenized, limit, advice)))
    if not prompts:
        sizes = [prompt.length for prompt in tokenized]
        raise BadInput(
            f"{key}: every prompt is longer than data.max_prompt_tokens, {limit}, after the chat template; "
            f"the shortest has {min(sizes)} tokens, and a limit of {max(sizes)} holds them all{advice}"
        )

    short_prompts = len(prompts)
    if sft_encoder:
        prompts = sft_encoder.attach(prompts, rows, tokenizing)
    image_tokens = [len(span.token_ids) for prompt in prompts for span in prompt.images]
    lengths = [prompt.length for prompt in prompts]
    answers = Counter(prompt for prompt, _ in {(item.prompt_key, item.answer_key) for item in unique})
    decode, target = RoundTrip(tokenizer).decode, prompts[0].sft_target
    report = DataReport(
        rows=len(rows),
        distinct=len(distinct),
        repeats=len(rows) - len(unique),
        folded=len(rows) - len(kept),
        conflicting=sum(count > 1 for count in answers.values()),
        too_long=len(kept) - len(prompts),
        long_replies=short_prompts - len(prompts),
        used=len(prompts),
        min_prompt_tokens=min(lengths),
        median_prompt_tokens=statistics.median_low(lengths),
        max_prompt_tokens=max(lengths),
        sources=dict(Counter(prompt.data_source for prompt in prompts).most_common()),
        columns=layouts,
        example=decode(prompts[0].token_ids.tolist()),
        example_response=decode(target.token_ids.tolist()) if target else "",
        tools=dict(Counter(name for prompt in prompts for name in prompt.tools)),
        mixture=_describe_mixture(prompts, data, rows_by_file) if key == TRAINING_KEY and data.mixture else [],
        images=len(image_tokens),
        rows_with_images=sum(bool(prompt.images) for prompt in prompts),
        max_image_tokens=max(image_tokens, default=0),
    )
    return PromptSet(prompts, report, rows_by_file)


def _place_images(
    examples: Sequence[Example], tokens: Mapping[bytes, Ints], processor: ImageProcessor | None, key: str
) -> dict[bytes, Images]:
    """Finds where each prompt's images are in its tokens. The result is keyed by `prompt_key`."""
    images, errors = {}, []
    for example in examples if processor else ():
        try:
            if processor and example.images:
                images[example.prompt_key] = processor.place(tokens[example.prompt_key], example.prompt_images)
            elif count_placeholders(example.messages + example.responses):
                raise ValueError(f"has {IMAGE} in its text, and no image")
        except ValueError as error:
            errors.append(f"{example.file}: {example.location}: {error}")
    raise_any(errors, f"{key}: ")
    return images


def _mixture(data: DataConfig, rows_by_file: Sequence[int]) -> list[tuple[int, float]]:
    """Returns the number of rows and the weight of each part of the training mixture."""
    rows = iter(rows_by_file)
    return [(sum(itertools.islice(rows, files)), weight) for files, weight in data.mixture]


def _describe_mixture(prompts: Sequence[Prompt], data: DataConfig, rows_by_file: Sequence[int]) -> list[str]:
    """Describes the share and size of each part of the mixture. Raises `BadInput` if a part has no usable prompt."""
    mixture, lines = _mixture(data, rows_by_file), []
    parts, total = split_by_rows(prompts, [rows for rows, _ in mixture]), sum(weight for _, weight in mixture)
    for entry, part, (_, weight) in zip(data.train, parts, mixture, strict=True):
        name = ", ".join(Path(file).name for file in ([entry] if isinstance(entry, str) else entry.path))
        if not part:
            raise BadInput(f"{TRAINING_KEY}: {name} has a weight, but each of its rows is too long or repeats another")
        lines.append(f"{weight / total:.1%} from {name} ({len(part):,} rows)")
    return lines


def _read_files(
    files: Sequence[str], data: DataConfig, key: str, has_responses: bool, refuse_damage: bool
) -> tuple[list[Example], list[str], list[int]]:
    """Returns the rows of all the files, a description of each distinct column layout, and each file's row count."""
    # Only the training data must have the configured columns, because a public benchmark may use different names.
    spec = ColumnSpec(
        data.prompt_column, data.answer_column, must_exist=key == TRAINING_KEY, has_responses=has_responses
    )
    rows: list[Example] = []
    layouts, counts = [], []
    errors = ErrorCollector()
    for file in files:
        counts.append(0)
        for shard in shards_of(file):
            try:
                with (
                    contextlib.closing(PackIndex(pack))
                    if (pack := pack_in(file))
                    else contextlib.nullcontext() as index
                ):
                    # Data with images is read from a folder that holds two things: the pack (the file that stores the
                    # images) and a symlink to the user's data file. Following the link makes messages name the user's
                    # own file.
                    shard = str(Path(shard).readlink()) if pack and Path(shard).is_symlink() else shard
                    examples, layout = read_examples(shard, data, spec, file_stem(file), index)
                _inspect(examples, layout, f"{key}: {shard}", refuse_damage)
            except BadInput as error:
                errors.add(*(f"{key}: {shard}: {message}" for message in error.errors))
            else:
                rows += examples
                counts[-1] += len(examples)
                layouts.append(str(layout))
    errors.raise_any()
    return rows, list(dict.fromkeys(layouts)), counts


def _inspect(rows: Sequence[Example], layout: Layout, where: str, refuse_damage: bool) -> None:
    """Reports the rows of one file that look damaged. Also warns if the model won't see the file's `tools` column."""
    examples = list(dict.fromkeys(rows))
    if (errors := damage_errors(examples, where)) and refuse_damage:
        raise BadInput(*errors)
    for error in errors:
        log.warning("%s: %s", where, error)
    warn_of_placeholders(examples, where, layout.is_spreadsheet)
    warn_of_terminal_output(examples, where)
    warn_of_promoted_integers(examples, where)
    first = examples[0]
    if layout.tools and not first.responses and has_schemas(first.extra_info.get(layout.tools[0]), first.messages):
        log.warning(
            "%s: its `tools` column is not shown to the model, because that column is read only in supervised "
            "training. To offer tools, set episode.tools.",
            where,
        )


def _with_tools(rows: Sequence[Example], tools: Mapping[str, ToolSpec], key: str) -> list[Example]:
    """Returns the rows, each with the names of the tools that it offers."""
    chosen, errors = {}, []
    for example in dict.fromkeys(rows):
        try:
            chosen[example] = example.with_tools(choose_tools(example.extra_info, tools))
        except ValueError as error:
            errors.append(f"{example.file}: {example.location}: {error}")
    raise_any(errors, f"{key}: ")
    return [chosen[example] for example in rows]


def _without_enormous(
    examples: Sequence[Example], tokenizing: Tokenizing, limit: int, drop_long: bool
) -> list[Example]:
    """Removes the prompts that have far too many characters to fit in `limit` tokens, to avoid tokenizing them.

    Such a prompt causes a warning if `drop_long` is set and some other prompt remains. Otherwise it is an error.
    """
    kept, errors = [], []
    for example in examples:
        if tokenizing.is_surely_longer(size := example.prompt_characters, limit):
            errors.append(
                f"{tokenizing.key}: {example.file}: {example.location}: the prompt has {size:,} characters, "
                f"far too many to fit in data.max_prompt_tokens, {limit}"
            )
        else:
            kept.append(example)
    if not (drop_long and kept):
        raise_any(errors)
    for error in limit_errors(errors):
        log.warning("%s; dropped.", error)
    return kept


def _chat(example: Example, tool_set: ToolSet | None, sft_encoder: SftEncoder | None) -> Chat:
    """Returns the chat template's inputs for a prompt. In supervised training, a row's tools replace the config's."""
    if sft_encoder and example.schemas:
        return sft_encoder.with_row_tools(example)
    if tool_set is None:
        return example.messages, None
    schemas, multi_turn = tool_set.schemas(example.tools), tool_set.multi_turn
    return multi_turn.with_tool_list(example.messages, schemas), multi_turn.template_tools(schemas)


def _tokenize(examples: Sequence[Example], chats: Sequence[Chat], encoder: ChatEncoder, key: str) -> Tokenized:
    arrays, changes, errors = [], [], []
    for index, (example, result) in enumerate(zip(examples, encoder.encode(chats), strict=True)):
        if isinstance(result, str):
            errors.append(f"{example.file}: {example.location}: {result}")
            continue
        token_ids, change = result
        arrays.append(token_ids)
        if change:
            changes.append((index, change))
    raise_any(errors, f"{key}: ")
    return Tokenized(arrays, changes)


def _length_errors(rows: Sequence[Example], prompts: Sequence[Prompt], limit: int, advice: str) -> list[str]:
    errors = dict.fromkeys(
        f"{rows[prompt.row].file}: {rows[prompt.row].location}: the prompt has {prompt.length} tokens after the chat "
        "template"
        for prompt in prompts
        if prompt.length > limit
    )
    longest = max(prompt.length for prompt in prompts)
    return [
        *limit_errors(list(errors)),
        f"dropping prompts would change what this set measures; raise data.max_prompt_tokens from {limit} to {longest}"
        + advice,
    ]
