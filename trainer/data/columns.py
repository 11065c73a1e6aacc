"""Finds which columns of a file hold the prompt, the answer, the data source and the extra information."""

import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainer.data.records import Record
from trainer.errors import BadInput, ErrorCollector, suggest

Column = tuple[str, ...]
"""The path to a column: a top-level name, followed by the names of nested struct fields."""
ColumnFilter = Callable[[Column], bool]

# The usual column names come in groups, in order of priority. The column is taken from the first group that has a
# match. For example, MATH-500 has the columns `answer` and `solution`, and `answer` has the higher priority.
PROMPT_NAMES = (("prompt", "messages", "question", "problem", "query"), ("instruction", "input", "text"))
VERL_ANSWER = "reward_model.ground_truth"
ANSWER_NAMES = (
    (VERL_ANSWER,),
    (
        "answer",
        "answers",
        "ground_truth",
        "final_answer",
        "expected_answer",
        "correct_answer",
        "target",
        "label",
    ),
    ("solution", "output"),
)
RESPONSE_NAMES = (("response", "completion", "output"), ("solution",), ("answer", "target"))
IMAGE_NAMES, VIDEO_NAMES = ("images", "image"), ("videos", "video")
NO_ANSWER = "none"
MAX_DEPTH = 8
MAX_LISTED = 30

# Matches the names of columns that only number or identify the rows. `task_id`, `db_id` and the like are deliberately
# not matched, because reward functions use them as lookup keys.
_ROW_LABEL = re.compile(
    r"(extra_info\.)?(index|idx|id|uid|uuid|(unique|row|sample|example|question|problem|prompt)_(id|idx|index)"
    r"|index_level_\d+|unnamed:_\d+)"
)


@dataclass(frozen=True)
class ColumnSpec:
    """Which columns to look for: those that the config names, or else those with the usual names."""

    prompt: str | None
    answer: str | None
    must_exist: bool
    """Whether it is an error if a file lacks a configured column. If false, the usual names are tried instead."""
    has_responses: bool = False
    """Whether rows hold responses for supervised training, either in the chat or in the answer column."""

    @property
    def answer_names(self) -> Sequence[Sequence[str]]:
        return RESPONSE_NAMES if self.has_responses else ANSWER_NAMES

    def is_prompt(self, name: str) -> bool:
        return _is_among(name, self.prompt, PROMPT_NAMES)

    def is_answer(self, name: str) -> bool:
        return _is_among(name, self.answer, self.answer_names)

    def is_row_label(self, column: Column) -> bool:
        """Returns whether the column is only an index or id, which is ignored when rows are deduplicated."""
        name = dotted(column)
        return bool(_ROW_LABEL.fullmatch(normalize_name(name))) and not (self.is_prompt(name) or self.is_answer(name))


@dataclass(frozen=True)
class Layout:
    """The role of each column in one file."""

    prompt: Column
    answer: Column | None
    source: Column | None
    extra_info: Column | None
    others: tuple[str, ...]
    """The remaining top-level columns, which are added to `extra_info`.

    This is empty for a file in verl's schema, because verl's reward functions expect `extra_info` unchanged.
    """
    media: tuple[str, ...]
    """The media columns (such as `images` or `video`) that have cells which were not read as images.

    Those cells are checked later, so that an image or a video is not silently ignored.
    """
    tools: Column | None
    is_spreadsheet: bool
    is_verl: bool

    def __str__(self) -> str:
        answer = f"answer from `{dotted(self.answer)}`" if self.answer else "no answer"
        return f"prompt from `{dotted(self.prompt)}`, {answer}"


def find_layout(records: Sequence[Record], spec: ColumnSpec, is_spreadsheet: bool) -> Layout:
    """Assigns a role to each column. Raises BadInput if the prompt or answer column is missing or ambiguous."""
    found = dict.fromkeys(column for record in records for column in _columns_of(record.values))
    columns = sorted(found, key=len)
    names = tuple(column[0] for column in columns if len(column) == 1)
    is_verl = {"prompt", VERL_ANSWER} <= {normalize_name(dotted(column)) for column in columns}
    finder = _ColumnFinder(records, columns, spec.must_exist)
    errors = ErrorCollector()
    answer = None
    with errors.gather():
        prompt = finder.find("prompt", spec.prompt, (("prompt",),) if is_verl else PROMPT_NAMES)
    responses_are_in_chat = spec.has_responses and not (spec.answer or any(map(spec.is_answer, names)))
    if normalize_name(spec.answer or "") != NO_ANSWER and not responses_are_in_chat:
        with errors.gather():
            answer = finder.find("answer", spec.answer, spec.answer_names)
    errors.raise_any()
    if prompt == answer:
        raise BadInput(
            f"`{dotted(prompt)}` would be both prompt and answer; set data.prompt_column and "
            f"data.answer_column to different columns; {columns_found(names)}"
        )
    source, extra_info, tools = (
        next(iter(finder.named(name)), None) for name in ("data_source", "extra_info", "tools")
    )
    others = () if is_verl else (name for name in names if (name,) not in (prompt, answer, source, extra_info))
    media = (name for name in names if normalize_name(name) in (*IMAGE_NAMES, *VIDEO_NAMES))
    return Layout(prompt, answer, source, extra_info, tuple(others), tuple(media), tools, is_spreadsheet, is_verl)


def value_at(values: Any, column: Column | None) -> Any:
    """Returns a row's value in a possibly nested column, or None if it has none."""
    if column is None:
        return None
    for name in column:
        values = values.get(name) if isinstance(values, dict) else None
    return values


def dotted(column: Column) -> str:
    return ".".join(column)


@functools.lru_cache(maxsize=2**15)
def normalize_name(name: str) -> str:
    """Returns a column name in snake case, so that `Ground Truth`, `ground-truth` and `groundTruth` all match."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()


def columns_found(names: Sequence[str]) -> str:
    """Returns the text `columns found: ...`, which is appended to error messages."""
    listed = ", ".join(repr(name[:40]) for name in names[:MAX_LISTED]) or "none"
    return f"columns found: {listed}{', ...' if len(names) > MAX_LISTED else ''}"


@dataclass(frozen=True)
class _ColumnFinder:
    records: Sequence[Record]
    columns: Sequence[Column]
    must_exist: bool

    def named(self, *names: str) -> list[Column]:
        return [column for column in self.columns if normalize_name(dotted(column)) in names]

    def find(self, role: str, chosen: str | None, usual: Sequence[Sequence[str]]) -> Column:
        """Returns the column for a role, which is `prompt` or `answer`.

        `chosen` is the column name that the config gives, if any. If it gives none, the groups of names in `usual` are
        tried in order. They are also tried if the file lacks the chosen column, unless `must_exist` is set.
        """
        option = f"data.{role}_column"
        known = [dotted(column) for column in self.columns]
        if chosen is not None:
            if chosen in known:
                return self.columns[known.index(chosen)]
            if matches := self.named(normalize_name(chosen)):
                return self._unambiguous(matches, role)
            if self.must_exist:
                hint = suggest(chosen, known[:MAX_LISTED])
                found = f" ({columns_found(known)})" if hint.endswith("?") else ""
                raise BadInput(f"{option} is {chosen!r}, and there is no such column; {hint}{found}")
        for group in usual:
            if matches := self.named(*group):
                return self._unambiguous(matches, role)
        examples = ", ".join(name for group in usual for name in group[:3])
        otherwise = f", or to {NO_ANSWER} if the reward needs no answer" if role == "answer" else ""
        raise BadInput(
            f"no {role} column with a usual name (such as {examples}); set {option} to its name"
            f"{otherwise}; {columns_found(known)}"
        )

    def _unambiguous(self, matches: Sequence[Column], role: str) -> Column:
        """Returns one of the matching columns. Raises BadInput if two of them are non-empty and differ in content."""
        contents = {column: [value_at(record.values, column) for record in self.records] for column in matches}
        filled = [column for column in matches if any(value is not None for value in contents[column])]
        first = (filled or matches)[0]
        if all(contents[column] == contents[first] for column in filled):
            return first
        raise BadInput(
            f"{' and '.join(repr(dotted(column)) for column in filled)} could each be the {role}; "
            f"set data.{role}_column to one; {columns_found([dotted(column) for column in self.columns])}"
        )


def _columns_of(values: Mapping[str, Any], parent: Column = ()) -> Iterator[Column]:
    for name, value in values.items():
        yield (*parent, name)
        if isinstance(value, dict) and len(parent) < MAX_DEPTH:
            yield from _columns_of(value, (*parent, name))


def _is_among(name: str, chosen: str | None, usual: Sequence[Sequence[str]]) -> bool:
    name = normalize_name(name)
    return (chosen is not None and name == normalize_name(chosen)) or any(name in group for group in usual)
