"""Collects the data on which reward functions are tried before a job is queued: all ground truths, and a few rows."""

import functools
import hashlib
import pickle
import reprlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainer.types import Prompt

MAX_SAMPLE_ROWS = 8

_REPR = reprlib.Repr()
_REPR.maxstring = _REPR.maxother = 60


@dataclass(frozen=True, eq=False)
class SourceRows:
    """The rows of one data source in the training data or in one validation set."""

    data_key: str
    """The config key of the data set."""
    source: str
    truths: dict[int, Any]
    """The ground truth of each row, by the row's index."""
    samples: list[Prompt]
    """The rows for trial calls: the first, middle and last row, and one row of each shape (see `_sample`)."""
    share: float
    """The fraction of the data set's rows that are from this source."""
    extra_infos: dict[int, Mapping[str, Any]]
    """The `extra_info` of each row, by the row's index."""

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the ground truths, the sample rows and `share`. It doesn't depend on the tokenizer."""
        samples = [(prompt.row, prompt.extra_info) for prompt in self.samples]
        return hashlib.sha256(pickle.dumps((self.truths, samples, self.share))).hexdigest()

    @property
    def is_training(self) -> bool:
        return self.data_key == "data.train"

    @property
    def title(self) -> str:
        return f"{self.data_key}, data_source {self.source}"


def rows_by_source(data_key: str, prompts: Sequence[Prompt]) -> list[SourceRows]:
    by_source = defaultdict(list)
    for prompt in prompts:
        by_source[prompt.data_source].append(prompt)
    return [
        SourceRows(
            data_key,
            source,
            {row.row: row.ground_truth for row in rows},
            _sample(rows),
            len(rows) / len(prompts),
            {row.row: row.extra_info for row in rows},
        )
        for source, rows in by_source.items()
    ]


def count_rows(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"


def show_truth(truth: Any) -> str:
    return _REPR.repr(truth)


def _sample(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Returns the first, middle and last row, and one row of each shape, up to `MAX_SAMPLE_ROWS` in all.

    A row's shape is the type of its ground truth, together with the `extra_info` fields that it fills.
    """
    by_shape: dict[object, Prompt] = {}
    for prompt in prompts:
        fields = frozenset(name for name, value in prompt.extra_info.items() if value is not None)
        by_shape.setdefault((type(prompt.ground_truth), fields), prompt)
    chosen = dict.fromkeys([prompts[0], prompts[len(prompts) // 2], prompts[-1], *by_shape.values()])
    return list(chosen)[:MAX_SAMPLE_ROWS]
