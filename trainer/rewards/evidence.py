"""Collects evidence on whether a trial call failed because of a bug, or because this machine lacks something.

A trial call tests a reward function on a made-up response before the job is queued (see `trial.py`). This code runs in
the grading worker.
"""

import functools
import socket
import sys
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.errors import BadInput
from trainer.rewards.results import BadResult

_NETWORK_EVENTS = ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto")


class NeedsNode(BadInput):
    """Importing a reward function failed because a service is unreachable from here. The job's node may reach it."""


@dataclass(frozen=True)
class Evidence:
    """What is known about one failed trial call."""

    kind: str
    """The name of the exception's class."""
    summary: str
    frames: tuple[tuple[str, int], ...]
    """The file and line of each frame of the traceback. The exception was raised in the last frame."""
    line: str
    """The source text of the line that raised."""
    missing_file: str | None
    """The file that the function could not find, if any. A program that `subprocess` could not find doesn't count."""
    missing_fields: tuple[str, ...]
    """The keys whose lookup in `extra_info` gave None or raised KeyError."""
    used_network: bool
    """Whether the import or any call has used the network. If so, a swallowed network error may explain the failure."""


class WatchedFields(dict[str, Any]):
    """A trial call's `extra_info`, which records the lookups that found nothing."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        self.missed: list[str] = []

    def __getitem__(self, key: str) -> Any:
        if super().get(key) is None:
            self.missed.append(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        if (value := super().get(key, default)) is None:
            self.missed.append(key)
        return value


def evidence_of(error: BaseException, fields: WatchedFields) -> Evidence:
    frames = traceback.extract_tb(error.__traceback__)
    missing_files = (
        # numpy names the file only in its message.
        str(cause.filename or str(cause).removesuffix(" not found."))
        # `__context__` is not examined, because it may be an unrelated exception that the function was handling, such
        # as a missing cache file.
        for cause in (error, error.__cause__)
        if isinstance(cause, FileNotFoundError) and Path(frames[-1].filename).name != "subprocess.py"
    )
    first_line = str(error).strip().splitlines()[:1]
    return Evidence(
        type(error).__name__,
        str(error) if isinstance(error, BadResult) else ": ".join([type(error).__name__, *first_line]),
        tuple((frame.filename, frame.lineno or 0) for frame in frames),
        frames[-1].line or "",
        next(missing_files, None),
        tuple(map(str, dict.fromkeys(fields.missed))),
        bool(network_events()),
    )


def is_unreachable(error: BaseException) -> bool:
    """Returns whether an error was caused, directly or not, by an unreachable service."""
    return any(isinstance(cause, ConnectionError | TimeoutError | socket.gaierror) for cause in _causes(error))


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yields an exception, and then the chain of exceptions that led to it."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        seen.append(cause)
        yield cause
        cause = cause.__cause__ or cause.__context__


@functools.cache
def network_events() -> set[str]:
    """Returns the kinds of network use that this process has tried since the first call of this function."""
    events: set[str] = set()
    sys.addaudithook(lambda event, _: events.add(event) if event in _NETWORK_EVENTS else None)
    return events
