"""Deletes the images of past episodes, which would otherwise use up the user's quota on the number of files."""

import contextlib
import re
import time
from collections.abc import Iterable
from pathlib import Path

from trainer.checkpoint.serialize import STRUCTURE
from trainer.run.folder import RunFolder
from trainer.run.history import ROLLOUTS, VALIDATION
from trainer.system.files import list_folder

RECENT_SECONDS = 3600
"""An image younger than this is always kept, since its episode may not have recorded it in the run's state yet."""

_DIGEST = re.compile(r'"digest": "([0-9a-f]{32})"')


def named_images(files: Iterable[Path]) -> set[str]:
    """Returns the digests of the images that the files refer to. Each file is a `state.json` or a file of responses."""
    return {digest for file in files if file.is_file() for digest in _DIGEST.findall(file.read_text(errors="replace"))}


def prune_images(run: RunFolder) -> None:
    """Deletes the old images that no checkpoint or logged response refers to. Call this right after a save."""
    if not (images := list_folder(run.images)):
        return
    logs = [file for folder in (ROLLOUTS, VALIDATION) for file in list_folder(run.path / folder)]
    kept = named_images([*logs, *(checkpoint / STRUCTURE for checkpoint in run.checkpoint_paths())])
    for image in images:
        with contextlib.suppress(FileNotFoundError):
            if image.name not in kept and time.time() - image.stat().st_mtime > RECENT_SECONDS:
                image.unlink()
