"""Grades a JSON Lines file of responses, so that a reward can be tested without training."""

import asyncio
import contextlib
import io
import itertools
import json
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.loading import load_reward_config
from trainer.config.schema import RewardConfig
from trainer.errors import BadInput
from trainer.rewards.pool.grader import Grader, Text, worker_count
from trainer.rewards.pool.protocol import with_num_turns
from trainer.rewards.pool.slots import ASYNC_CALLS_PER_WORKER
from trainer.score import Score
from trainer.system.escapes import lost_backslash_errors
from trainer.system.text import decode_lines
from trainer.types import Prompt

_MAX_ERRORS_SHOWN = 10


def grade_file(file: Path, config: RewardConfig) -> Iterator[dict[str, Any]]:
    """Returns an iterator over each row's score and fields, in order. The whole file is validated first."""
    if config.judge.path:
        raise BadInput("reward.judge: `grade` starts no model; to try a judge, use `eval` on a small validation set")
    return _grade_rows(_read_rows(file), config)


def _grade_rows(rows: list[tuple[str, Prompt]], config: RewardConfig) -> Iterator[dict[str, Any]]:
    """Yields each row's result in order, and keeps enough later rows in flight to occupy all workers."""
    workers = min(worker_count(config), len(rows))
    grader = Grader(config if workers == worker_count(config) else config.model_copy(update={"workers": workers}))
    pending: deque[asyncio.Task[Sequence[Score]]] = deque()
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        try:
            loop.run_until_complete(grader.__aenter__())
            # If a function scores whole groups, adjacent lines with the same prompt and ground truth form a group.
            by_prompt = itertools.groupby(
                rows, lambda row: (row[1].messages, row[1].ground_truth) if grader.scores_groups else row[1].row
            )
            tasks = (loop.create_task(_grade_group(grader, list(group))) for _, group in by_prompt)
            pending.extend(itertools.islice(tasks, 2 * workers * ASYNC_CALLS_PER_WORKER))
            while pending:
                scores = loop.run_until_complete(pending.popleft())
                pending.extend(itertools.islice(tasks, 1))
                yield from map(_result_line, scores)
        finally:
            loop.run_until_complete(_shut_down(grader, pending))


async def _grade_group(grader: Grader, rows: list[tuple[str, Prompt]]) -> Sequence[Score]:
    scores = [await grader.grade(response, prompt) for response, prompt in rows]
    return await grader.grade_group(scores, [Text(response, response) for response, _ in rows], rows[0][1])


def _result_line(score: Score) -> dict[str, Any]:
    flags = {"timed_out": score.timed_out} | ({"over_memory": True} if score.over_memory else {})
    return {"score": score.value, "acc": score.accuracy, **score.fields, **flags}


async def _shut_down(grader: Grader, unread: deque[asyncio.Task[Sequence[Score]]]) -> None:
    await grader.__aexit__()
    others = asyncio.all_tasks() - {asyncio.current_task()}
    await asyncio.gather(*others, *unread, return_exceptions=True)


def _read_rows(file: Path) -> list[tuple[str, Prompt]]:
    """Returns each row's response and prompt. Raises BadInput with a list of the invalid lines, if there are any."""
    try:
        stream = io.BytesIO(file.read_bytes())
    except OSError as error:
        raise BadInput(f"{file}: {error.strerror}") from error
    rows: list[tuple[str, Prompt]] = []
    errors, texts = [], []
    for number, line in enumerate(decode_lines(stream, f"{file}:", "save the file as JSON Lines in UTF-8"), 1):
        if line.strip():
            try:
                rows.append(_parse_row(line.removesuffix("\n"), len(rows)))
                texts.append((f"{file}:{number}", [rows[-1][0], rows[-1][1].ground_truth]))
            except ValueError as error:
                errors.append(f"{file}:{number}: {error}")
    errors += lost_backslash_errors(texts, str(file))
    if len(errors) > _MAX_ERRORS_SHOWN:
        errors[_MAX_ERRORS_SHOWN:] = [f"{file}: and {len(errors) - _MAX_ERRORS_SHOWN} more bad lines"]
    if errors:
        raise BadInput(*errors)
    if not rows:
        raise BadInput(f"{file} is empty; expected JSON Lines with `response` and `ground_truth`")
    return rows


def _parse_row(line: str, index: int) -> tuple[str, Prompt]:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, column {error.colno}); expected one object per line") from error
    if not isinstance(row, dict):
        raise ValueError(f"expected an object with `response` and `ground_truth`, found {line.strip()[:40]}")
    found = f"keys found: {', '.join(row) or 'none'}"
    if missing := [f"`{key}`" for key in ("response", "ground_truth") if row.get(key) is None]:
        raise ValueError(f"no value for {' or '.join(missing)}; {found}")
    for key, kind, expected in (
        ("response", str, "text"),
        ("data_source", str, "text"),
        ("extra_info", dict, "an object"),
    ):
        if row.get(key) is not None and not isinstance(row[key], kind):
            raise ValueError(f"`{key}` must be {expected}, not {json.dumps(row[key])[:40]}; {found}")
    source, extra_info = row.get("data_source") or "", with_num_turns(row.get("extra_info") or {}, 1)
    return row["response"], Prompt(
        index, np.zeros(0, np.int32), row["ground_truth"], source, extra_info, _messages(row)
    )


def _messages(row: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the chat messages in a row's `messages` or `prompt` field. A plain string becomes one user message."""
    given = row.get("messages") or row.get("prompt")
    if isinstance(given, list) and all(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in given):
        return given
    return [{"role": "user", "content": given}] if isinstance(given, str) else []


def print_grades(file: Path, function: str, overrides: Sequence[str]) -> None:
    """Runs the `grade` command: prints a JSON line for each response in the file."""
    for line in grade_file(file, load_reward_config([f"reward.function={function}", "reward.retries=0", *overrides])):
        print(json.dumps(line))
