"""Reads the log files of a run's attempts, including files that are still being written."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from runner.host.attempts import AttemptFiles
from trainer.run.folder import RunFolder
from trainer.run.progress import PROGRESS

TAIL_BYTES = 2**16
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")

log = logging.getLogger(__name__)


def strip_escapes(text: str) -> str:
    """Removes terminal escapes and control characters, since logs and errors may quote a model's output."""
    return _ESCAPES.sub("", text)


def read_progress(job: RunFolder) -> float | None:
    """Returns the progress that an evaluation or export job last logged, from 0 to 1, or None if it has logged none."""
    with contextlib.suppress(OSError):
        for attempt in reversed(job.attempts()):
            with contextlib.suppress(FileNotFoundError), AttemptFiles(attempt.path).log_file(0).open("rb") as stream:
                stream.seek(max(stream.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
                for done, total in PROGRESS.findall(stream.read().decode(errors="replace"))[-1:]:
                    return int(done) / max(int(total), 1)
    return None


class LogReader:
    """Reads one node's log over a range of attempts, and remembers how far it has read."""

    def __init__(self, run: RunFolder, node: int, first_attempt: int, last_attempt: int | None = None) -> None:
        self.run, self._node = run, node
        self._attempts = slice(first_attempt - 1, last_attempt)
        self._offsets: dict[Path, int] = {}
        self._unreadable: set[Path] = set()

    def new_lines(self, is_last_call: bool = False) -> Iterator[str]:
        """Yields the lines that were added since the previous call.

        A line without a newline may still be growing, so it is held back. If `is_last_call` is true, it is yielded
        anyway, because it may be the last output of a killed process.
        """
        attempts = []
        with self._skipping_unreadable(self.run.logs):
            attempts = self.run.attempts()[self._attempts]
        for attempt in attempts:
            file = AttemptFiles(attempt.path).log_file(self._node)
            with self._skipping_unreadable(file), file.open("rb") as stream:
                stream.seek(self._offsets.get(file, 0))
                for line in stream:
                    if is_last_call or line.endswith(b"\n"):
                        self._offsets[file] = self._offsets.get(file, 0) + len(line)
                        # A progress bar redraws itself with carriage returns, and only its last state is useful.
                        yield strip_escapes(line.decode(errors="replace").rstrip().rpartition("\r")[2])

    @contextlib.contextmanager
    def _skipping_unreadable(self, path: Path) -> Iterator[None]:
        """Skips the rest of the `with` block if `path` can't be read.

        Each unreadable path gets one warning. A path that doesn't exist is skipped silently.
        """
        try:
            yield
        except OSError as error:
            if not isinstance(error, FileNotFoundError) and path not in self._unreadable:
                self._unreadable.add(path)
                log.warning("Skipped %s, because it can't be read (%s).", path, error.strerror)
