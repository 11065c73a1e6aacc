"""Copies Baton and the user's code and data into the run's folder, so that later edits can't affect a job."""

import functools
import importlib
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.host.launch import JobRoot
from trainer.config import Config
from trainer.errors import BadInput
from trainer.run.identity import digest, file_digest
from trainer.sources.references import dump_replaced, list_sources
from trainer.system.user_code import join_reference, split_reference

MAX_CODE_FILES, MAX_CODE_BYTES = 10_000, 256 * 2**20
BATON_PACKAGES = ("hardware", "runner", "trainer")
HOST_PACKAGES = ("submitit", "cloudpickle", "typing_extensions")


@dataclass(frozen=True)
class CodeRoot:
    """A set of files in one folder that are copied together. The copy's path contains a hash of their contents."""

    folder: Path
    digests: Mapping[str, str]
    """The hash of each file, keyed by its path within the folder."""

    @classmethod
    def of(cls, folder: Path, files: Iterator[Path]) -> "CodeRoot":
        """Hashes the files. Raises `BadInput` if there are too many of them, or they are too large."""
        digests: dict[str, str] = {}
        size = 0
        for file in files:
            size += file.stat().st_size
            if len(digests) == MAX_CODE_FILES or size > MAX_CODE_BYTES:
                limit = f"{MAX_CODE_FILES:,} files or {MAX_CODE_BYTES // 2**20} MiB"
                raise BadInput(f"code: {folder} holds more than {limit}; name only the folders that have your code")
            digests[str(file.relative_to(folder))] = file_digest(file)
        return cls(folder, digests)

    def snapshot_path(self, frozen: Path) -> Path:
        """Returns the path of this folder's copy in the snapshot folder `frozen`. It copies nothing."""
        return frozen / self._relative_copy

    @functools.cached_property
    def _relative_copy(self) -> Path:
        """The copy's path within the snapshot.

        The path goes on `PYTHONPATH`, so colons in the folder's name are replaced. This breaks no import, because a
        package's name can't contain a colon.
        """
        return Path("code", digest(dict(self.digests)), self.folder.name.replace(os.pathsep, "_"))

    def holds(self, path: Path) -> bool:
        """Returns whether `path` is this folder or one of the files that are copied from it."""
        return path == self.folder or (
            path.is_relative_to(self.folder) and str(path.relative_to(self.folder)) in self.digests
        )


@dataclass(frozen=True)
class UserCode:
    """All of the user's code that a job needs."""

    roots: Sequence[CodeRoot]

    @classmethod
    def find(cls, entries: Sequence[Path], config: Config) -> "UserCode":
        """Collects the files of the job's `code` entries, and the code files that the config names.

        If the config names a file that no `code` entry covers, every Python file in that file's folder is collected.
        """
        named = [(key, split_reference(reference)[0]) for key, reference in list_sources(config, "code")]
        wanted = [*named, *(("code", entry) for entry in entries)]
        if missing := [f"{key}: no such file: {path}" for key, path in wanted if not path.exists()]:
            raise BadInput(*missing)
        roots = [CodeRoot.of(entry, _walk(entry)) for entry in entries if entry.is_dir()]
        loose_files = [entry for entry in entries if not entry.is_dir()]
        for folder in dict.fromkeys(entry.parent for entry in loose_files):
            roots.append(CodeRoot.of(folder, (entry for entry in loose_files if entry.parent == folder)))
        for _, file in named:
            if not any(root.holds(file) for root in roots):
                roots.append(CodeRoot.of(file.parent, filter(Path.is_file, sorted(file.parent.glob("*.py")))))
        return cls(roots)

    def identity(self) -> dict[str, str]:
        """Returns the hash of each file, as entries for the run's identity."""
        names = {name for root in self.roots for name in root.digests}
        return {
            f"code {name}": "sha256 " + ", ".join(root.digests[name] for root in self.roots if name in root.digests)
            for name in sorted(names)
        }

    def import_path(self, frozen: Path) -> list[Path]:
        """Returns the folders to put on the import path.

        The list has each copied folder and also its parent. So `pkg/a.py` can be imported either as `a` or as `pkg.a`.
        """
        return [path for root in self.roots for path in (root.snapshot_path(frozen), root.snapshot_path(frozen).parent)]

    def moved(self, path: Path, frozen: Path) -> Path:
        """Returns the path that one of the user's files or folders has in the snapshot."""
        root = next(root for root in self.roots if root.holds(path))
        return root.snapshot_path(frozen) / path.relative_to(root.folder)

    def freeze(self, frozen: Path) -> None:
        """Copies the code into the snapshot, unless an identical copy is there already."""
        for root in self.roots:
            _copy_once({name: root.folder / name for name in root.digests}, root.snapshot_path(frozen))

    def moved_reference(self, reference: str, frozen: Path) -> str:
        """Returns a reference to a function or class, with its file replaced by the copy in the snapshot."""
        file, name = split_reference(reference)
        return join_reference(self.moved(file, frozen), name)


class Snapshotter:
    """Snapshots the code and data of runs. Each file is copied once, however many runs use it."""

    def __init__(self) -> None:
        self._freeze_data = functools.cache(_freeze_data)

    def freeze(self, config: Config, code: UserCode, frozen: Path) -> tuple[dict[str, Any], dict[str, str]]:
        """Copies a run's code and data into the snapshot folder `frozen`.

        Returns the config as a dict that points at the copies, and a mapping from each original reference to its copy.
        Downloaded data is copied too, because a cache may be cleared, or may not be visible from the nodes.
        """
        code.freeze(frozen)
        copies = {source: self._freeze_data(source, frozen) for _, source in list_sources(config, "data")}
        copies |= {source: code.moved_reference(source, frozen) for _, source in list_sources(config, "code")}
        return dump_replaced(config, lambda kind, key, reference: copies.get(reference, reference)), copies


def freeze_baton(root: JobRoot) -> None:
    """Copies Baton's packages, and the libraries that the supervisor needs, into the snapshot."""
    _copy(_package_files(BATON_PACKAGES), root.baton_code)
    _copy(_package_files(HOST_PACKAGES), root.host_libraries)
    # On Python 3.9, submitit fails unless it finds at least one plugin, so its `LocalExecutor` is declared as one.
    plugin = root.host_libraries / "baton_host-0.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: baton-host\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text("[submitit]\nexecutor = submitit:LocalExecutor\n")


def baton_digest() -> str:
    """Returns a hash of the source files of this installation of Baton."""
    return digest({name: file_digest(file) for name, file in _package_files(BATON_PACKAGES).items()})


def _freeze_data(reference: str, frozen: Path) -> str:
    """Copies a data file or a folder of shards into the snapshot, and returns the copy's path.

    A reference that is not an absolute path, or is already in the snapshot, is returned unchanged.
    """
    file = Path(reference)
    if not file.is_absolute() or file.is_relative_to(frozen):
        return reference
    folder = frozen / "data" / digest([file.name, file_digest(file)])
    shards = list(file.iterdir()) if file.is_dir() else [file]
    _copy_once({str(shard.relative_to(file.parent)): shard for shard in shards}, folder)
    return str(folder / file.name)


def _package_files(names: Sequence[str]) -> dict[str, Path]:
    """Returns the packages' source files, except tests, keyed by their path relative to the import root."""
    files: dict[str, Path] = {}
    for name in names:
        source = Path(str(importlib.import_module(name).__file__))
        top = source.parent if source.name == "__init__.py" else source
        found = top.rglob("*.py") if top.is_dir() else [top]
        files |= {str(file.relative_to(top.parent)): file for file in found if not file.name.startswith("test_")}
    return files


def _walk(folder: Path) -> Iterator[Path]:
    """Yields the files under a folder, skipping hidden files, bytecode caches, virtual environments and run folders."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        if {"pyvenv.cfg", "run.json"} & set(files) and Path(parent) != folder:
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__pycache__")
        paths = (Path(parent, name) for name in sorted(files) if not name.startswith("."))
        yield from filter(Path.is_file, paths)


def _copy_once(files: Mapping[str, Path], target: Path) -> None:
    if not target.exists():
        _copy(files, target)


def _copy(files: Mapping[str, Path], target: Path) -> None:
    """Replaces `target` with a folder of these files, which is renamed into place only once it is complete."""
    temporary = target.with_name(f".{uuid.uuid4().hex}")
    temporary.mkdir(parents=True)
    try:
        for name, file in files.items():
            (temporary / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, temporary / name)
            (temporary / name).chmod(file.stat().st_mode & 0o777 | 0o600)
        shutil.rmtree(target, ignore_errors=True)
        temporary.rename(target)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
