"""Preserves a node's compile caches from one attempt of a run to the next.

The compilers work in a private folder on the node, since their caches hold thousands of small files and rely on locks.
Between attempts, that folder is stored as one archive in the run's folder. There is a separate archive for each node
rank and each combination of software and hardware, so a kernel is loaded only with the software and hardware that it
was compiled for.
"""

import contextlib
import importlib.metadata
import os
import platform
import re
import shutil
import sys
import tarfile
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from trainer.run.folder import RunFolder
from trainer.run.identity import digest

QUIET_SECONDS = 10.0
"""The caches are archived once they have not changed for this long, so that no file is half written."""
PCI_DEVICES = Path("/sys/bus/pci/devices")

_GPU_OR_ACCELERATOR_CLASS = re.compile("bc(03|12)sc")
"""Matches the PCI base class in a device's `modalias`: 03 is a display controller, and 12 a processing accelerator."""

Listing = dict[Path, tuple[int, int]]
"""The size and modification time of each file in the caches."""


def archive_file(run: RunFolder, rank: int) -> Path:
    """Returns the path of the archive for this node's rank, installed packages and hardware."""
    packages = sorted(f"{package.name}=={package.version}" for package in importlib.metadata.distributions())
    # CPU kernels are compiled for the exact instruction set of the processor.
    instructions = re.findall(r"^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[:1]
    # Devices are identified by PCI id, because a call to the driver could make this process hold device memory.
    pci_ids = {file.read_text() for file in PCI_DEVICES.glob("*/modalias")}
    devices = sorted(filter(_GPU_OR_ACCELERATOR_CLASS.search, pci_ids))
    key = digest([packages, sys.version, platform.libc_ver(), instructions, devices])
    return run.compile_cache / f"node-{rank}-{key}.tar"


class CompileCache:
    """A node's cache folder and its archive.

    Errors are printed instead of raised, because losing the cache only costs a recompilation.
    """

    def __init__(self, folder: Path, archive: Path) -> None:
        self._folder, self._archive = folder, archive
        self._archived: Listing = {}
        self._last_seen: Listing = {}

    def restore(self) -> None:
        """Unpacks the archive into the cache folder. If that fails, any files already unpacked are deleted."""
        try:
            with tarfile.open(self._archive) as archive:
                # `data_filter` blocks unsafe paths. Python before 3.11.4 may lack it.
                archive.extraction_filter = getattr(tarfile, "data_filter", None)
                archive.extractall(self._folder)
        except (OSError, tarfile.TarError) as error:
            print(f"warning: The compile cache {self._archive} is unreadable, so kernels are compiled again: {error}")
            for file in self._list():
                file.unlink()
        else:
            self._archived = self._last_seen = self._list()
            print("Restored the compile cache of an earlier attempt.")

    def keep_archiving(self, is_stopping: Callable[[], bool]) -> None:
        """Starts a thread that keeps the archive up to date.

        The thread ends when a stop is requested, so that it doesn't compete with the checkpoint for disk bandwidth.
        """

        def work() -> None:
            try:
                while not is_stopping():
                    self.archive_if_quiet()
                    time.sleep(QUIET_SECONDS)
            except OSError as error:
                print(f"warning: The compile cache can't be kept, so the next attempt compiles again: {error}")

        threading.Thread(target=work, name="compile-cache", daemon=True).start()

    def archive_if_quiet(self) -> None:
        """Rewrites the archive if it is out of date and the caches have stayed the same since the previous call."""
        before, self._last_seen = self._last_seen, self._list()
        if self._last_seen != before or self._last_seen == self._archived:
            return
        self._archive.parent.mkdir(exist_ok=True)
        temporary = self._archive.with_name(f".draft-{uuid.uuid4().hex}")
        try:
            # A compiler may change or delete a file during the archiving. The new archive is then discarded.
            with contextlib.suppress(FileNotFoundError), temporary.open("wb") as stream:
                with tarfile.open(fileobj=stream, mode="w") as archive:
                    for file in before:
                        archive.add(file, file.relative_to(self._folder))
                stream.flush()
                os.fsync(stream.fileno())
                if self._list() == before:
                    temporary.replace(self._archive)
                    self._archived = before
        finally:
            temporary.unlink(missing_ok=True)

    def _list(self) -> Listing:
        listing = {}
        for parent, _, names in os.walk(self._folder):
            for file in (Path(parent, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    status = file.lstat()
                    listing[file] = (status.st_size, status.st_mtime_ns)
        return listing


def remove_archives(run: RunFolder) -> None:
    shutil.rmtree(run.compile_cache, ignore_errors=True)
