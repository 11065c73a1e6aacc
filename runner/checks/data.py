"""Reads and tokenizes a job's data on the login node, and keeps what the other checks need of it."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.job.images import cache_folder
from runner.job.plan import Plan
from trainer.config import Config
from trainer.data import DataReport
from trainer.data.stream import PromptStream
from trainer.data.tool_choice import ToolSpec
from trainer.errors import BadInput
from trainer.rewards.rows import SourceRows
from trainer.run.date import run_date
from trainer.startup.inputs import DataContext, load_data
from trainer.startup.truths import graded_rows


def data_context(plan: Plan, restart: bool) -> DataContext:
    """Returns the context for loading a plan's data.

    Rows that look damaged are an error, except in a run that was started with Baton 0.1.0. That release accepted
    damaged rows, and its runs must still resume. A run is from 0.1.0 if its `run.json` has no `date`.
    """
    folder = cache_folder(plan.job) / "tokens"
    if restart:
        return DataContext(cache_folder=folder)
    # Reading `run.json` may fail: a new run has none yet, and `--restart` replaces one that is unreadable.
    with contextlib.suppress(BadInput):
        record = plan.run.read_record()
        return DataContext(run_date(record), folder, refuse_damage="date" in record)
    return DataContext(cache_folder=folder)


@dataclass(frozen=True)
class DataSummary:
    """What the checks keep of a plan's data."""

    train: DataReport
    validation: dict[str, DataReport]
    token_files: Sequence[Path]
    call_format: str
    graded: list[SourceRows]
    stream: PromptStream | None
    """The stream of training prompts on which the curriculum is tried, or None if the config has no curriculum."""


def read_data(config: Config, tools: dict[str, ToolSpec], context: DataContext) -> DataSummary:
    inputs = load_data(config, tools, context)
    validation = {name: dataset.report for name, dataset in inputs.validation.items()}
    stream = inputs.train.stream(config.data, 0) if config.data.curriculum else None
    return DataSummary(
        inputs.train.report, validation, inputs.token_files, inputs.call_format, graded_rows(config, inputs), stream
    )


@contextlib.contextmanager
def without_torch() -> Iterator[None]:
    """Keeps transformers from importing torch. The import takes seconds, and a tokenizer doesn't need torch."""
    is_hidden = not {"torch", "transformers"} & set(sys.modules)
    if is_hidden:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["torch"]
