"""Ensures that only the newest attempt of a run can change the run's checkpoints and results.

Each attempt has a numbered staging folder. The attempt commits a file by renaming the file out of that folder, and
deletes a file by renaming it into that folder. When a newer attempt starts, it replaces the older attempt's staging
folder with a plain file. From then on, every rename that the older attempt tries fails.
"""

import contextlib
import os
import shutil
import time
import uuid
from pathlib import Path

from trainer.errors import RunError
from trainer.run.folder import RunFolder
from trainer.system.disk import writing_to
from trainer.system.files import list_folder, write_file


class Staging:
    """The folder through which an attempt writes to the run. Creating a `Staging` locks out all earlier attempts."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self._root = run.path / ".staging"
        self._root.mkdir(parents=True, exist_ok=True)
        self.path = self._claim()
        for other in list_folder(self._root):
            if other.name.isdecimal() and int(other.name) < int(self.path.name):
                self._revoke(other)

    def _claim(self) -> Path:
        while True:
            numbers = [int(path.name) for path in list_folder(self._root) if path.name.isdecimal()]
            path = self._root / str(max(numbers, default=0) + 1)
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                return path

    def _revoke(self, folder: Path) -> None:
        """Locks out an earlier attempt, by replacing its staging folder with a plain file."""
        # An earlier attempt that is still saving may recreate its folder between the two steps below, so they are
        # repeated until the file exists.
        while not folder.is_file():
            with contextlib.suppress(FileNotFoundError):
                self.discard(folder)
            with contextlib.suppress(FileExistsError):
                folder.touch(exist_ok=False)

    @property
    def has_saved(self) -> bool:
        """Whether the run has ever saved trained weights, even if they are gone now."""
        return (self._root / "saved").exists()

    def mark_saved(self) -> None:
        if not self.has_saved:
            self.write(self._root / "saved", "")

    def unmark_saved(self) -> None:
        """Forgets that the run has saved trained weights, so that it may restart from its starting model."""
        (self._root / "saved").unlink(missing_ok=True)

    def require_ownership(self) -> None:
        """Raises `RunError` if a newer attempt has taken over the run."""
        if not self.path.is_dir():
            raise RunError(f"a newer attempt has taken over {self.run.path}, or the folder was moved; exiting")

    def write(self, file: Path, text: str) -> None:
        self.require_ownership()
        with writing_to(file):
            file.parent.mkdir(exist_ok=True)
            write_file(file, text, temporary_folder=self.path)

    def commit(self, temp_dir: Path, target: Path) -> None:
        """Flushes `temp_dir` to disk and renames it to `target`, replacing any existing `target`.

        `temp_dir` must be inside the staging folder.
        """
        self.require_ownership()
        for path in (*temp_dir.rglob("*"), temp_dir):
            _flush(path)
        target.parent.mkdir(exist_ok=True)
        if target.exists():
            self.discard(target)
        temp_dir.rename(target)
        _flush(target.parent)

    def move_aside(self, path: Path) -> Path:
        """Moves a file or folder into the staging folder, and returns its new path."""
        return path.rename(self.path / f"old-{uuid.uuid4().hex}")

    def keep_as_damaged(self, folder: Path) -> None:
        """Moves a folder to the run's `damaged/`, where the user can inspect or delete it."""
        self.commit(self.move_aside(folder), self.run.path / "damaged" / f"{folder.name}.{int(time.time())}")

    def discard(self, path: Path) -> None:
        shutil.rmtree(self.move_aside(path), ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
