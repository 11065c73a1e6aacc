"""Turns a full disk or quota into an error that says so, and reserves enough space to report that error.

The supervisor imports this on the host, so it needs only the standard library of Python 3.9.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from trainer.errors import DiskFull

RESERVE_BYTES = 2**17


def no_space_reason(error: object) -> str | None:
    """Returns the operating system's message for a full disk or quota if the error contains it, or else None.

    The error's text is searched, because libraries such as safetensors raise their own exceptions, without an errno.
    """
    return next((words for words in map(os.strerror, (errno.ENOSPC, errno.EDQUOT)) if words in str(error)), None)


def is_full(folder: Path) -> bool:
    """Returns whether the folder's file system is almost out of space. Most kinds of quota go undetected."""
    with contextlib.suppress(OSError):
        disk = os.statvfs(folder)
        return disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < RESERVE_BYTES
    return False


def disk_full(path: Path, reason: str) -> DiskFull:
    return DiskFull(
        f"could not write {path}, because the disk or your quota is full ({reason}). Free some space and try again"
    )


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Raises `DiskFull`, which names `path`, if the block fails for lack of space."""
    try:
        yield
    except DiskFull:
        raise
    except Exception as error:
        if reason := no_space_reason(error):
            raise disk_full(path, reason) from error
        raise


def explain_full_disk(error: Exception, folder: Path | None) -> Exception:
    """Returns a `DiskFull` if the error was caused by lack of space in `folder`, or else the error itself.

    Cleaning up after a failed write often raises a second error. So if `error` was raised while a `DiskFull` was being
    handled, that `DiskFull` is returned.
    """
    earlier: BaseException | None = error
    while earlier:
        if isinstance(earlier, DiskFull):
            return earlier
        earlier = earlier.__context__
    if folder and isinstance(error, OSError) and (reason := no_space_reason(error)):
        path = Path(os.fsdecode(error.filename)) if error.filename else folder
        return disk_full(path, reason) if path.is_relative_to(folder) else error
    return error


class Reserve:
    """A file that holds space on a disk, so that a report can still be written there once the disk is full."""

    def __init__(self, file: Path) -> None:
        self._file = file
        # The bytes are random, because a compressing file system would allocate no space for zeros.
        with contextlib.suppress(OSError):
            file.write_bytes(os.urandom(RESERVE_BYTES))

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._file.unlink()

    def turn_into(self, file: Path, text: str) -> None:
        """Overwrites the reserve with `text`, truncates it, and renames it to `file`. This works on a full disk."""
        with contextlib.suppress(OSError):
            with self._file.open("r+b") as stream:
                stream.write(text.encode())
                stream.truncate()
            self._file.rename(file)
