"""Reads the metrics and responses that a run has logged. It is safe to use while the run is still writing."""

import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.run.folder import RunFolder, step_name
from trainer.system.files import list_folder

ROLLOUTS, VALIDATION = "rollouts", "validation"
"""The subfolders of a run that hold its logged responses."""

IMAGE_REFS = "image_refs"
"""The key under which a response lists the images that the model was shown."""
Response = dict[str, Any]

log = logging.getLogger(__name__)


def read_metrics(run: RunFolder, having: str = "") -> Iterator[tuple[int, dict[str, float]]]:
    """Yields each step and its metrics. Values that are not finite numbers are left out.

    If `having` is given, lines that don't contain that text are skipped without being parsed.
    """
    for line in _read_lines(run.metrics_file, "step", having.encode()):
        yield line.pop("step"), {name: value for name, value in line.items() if is_finite_number(value)}


def is_finite_number(value: Any) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))


def merit(metric: str, value: float) -> float:
    """Returns a metric's value, negated if the metric is a loss, so that higher is always better."""
    return -value if metric.endswith("loss") else value


def responses_file(run: RunFolder, folder: str, step: int) -> Path:
    return run.path / folder / f"{step_name(step)}.jsonl"


def response_steps(run: RunFolder, folder: str) -> list[int]:
    """Returns the steps that have logged responses in `ROLLOUTS` or `VALIDATION`, in order."""
    numbers = (file.name.removeprefix("step-").removesuffix(".jsonl") for file in list_folder(run.path / folder))
    return sorted(int(number) for number in numbers if number.isdecimal())


def read_responses(run: RunFolder, folder: str, step: int) -> Iterator[Response]:
    return read_response_file(responses_file(run, folder, step))


def read_response_file(file: Path) -> Iterator[Response]:
    return _read_lines(file, "row")


def field_text(value: Any) -> str:
    """Returns a ground truth or an extracted answer, which may be any JSON value, as text."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _read_lines(file: Path, index_key: str, having: bytes = b"") -> Iterator[dict[str, Any]]:
    """Yields the lines of a JSONL file that have an integer under `index_key`, and warns about the others."""
    try:
        stream = file.open("rb")
    except FileNotFoundError:
        return
    with stream:
        for number, text in enumerate(stream, 1):
            if having not in text:
                continue
            try:
                line = json.loads(text)
            except ValueError:
                line = None
            if isinstance(line, dict) and isinstance(line.get(index_key), int):
                yield line
            elif text.endswith(b"\n"):  # A line without a newline is still being written.
                log.warning("%s:%d is damaged, and left out.", file, number)
