"""Checks a data set's images, and copies them into a pack: one SQLite file that holds all the images.

The pack goes into a new folder, together with links to the data files. The config is then changed to name this folder
as its data set. Like any other data, the folder is hashed for the run's identity and copied into the run. So a job
doesn't depend on the user's image files, and changing an image changes the run's identity.
"""

import contextlib
import hashlib
import sqlite3
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from trainer.config import Config
from trainer.config.data_addresses import SHARDS_SUFFIX
from trainer.config.schema import DataConfig
from trainer.data.columns import ColumnSpec
from trainer.data.image_cells import ImageCell, take_images
from trainer.data.readers.formats import file_stem, mentions, read_table, shards_of
from trainer.data.records import Record, raise_any, row_location
from trainer.errors import BadInput
from trainer.images.decoding import ImageError, decode
from trainer.images.store import PackWriter, pack_in
from trainer.sources.references import list_sources

THREADS, BATCH_IMAGES = 4, 32
_PARQUET_PARTS = "content.list"
"""How a Parquet schema names a message's `content` if it is a list of parts, any of which may be an image."""


class _Found(NamedTuple):
    """An image in the data. `shard` is its data file, and `where` locates it in error messages."""

    cell: ImageCell
    shard: Path
    where: str


def pack_images(reference: str, data: DataConfig, key: str, cache: Path) -> str:
    """Returns the folder that holds a local data set and its pack, or `reference` itself if the data has no images."""
    words = {"image", (data.image_column or "image").lower(), _PARQUET_PARTS}
    if pack_in(reference) or not any(mentions(shard, words) for shard in shards_of(reference)):
        return reference
    version, count = hashlib.sha256(reference.encode()), 0

    def add_to_version(found: _Found) -> None:
        nonlocal count
        count += 1
        version.update(repr((found.cell.name, _file_version(found.cell.path(found.shard)))).encode())

    if not _visit_images(reference, data, key, add_to_version) or not count:
        return reference
    folder = cache / version.hexdigest()[:16] / (file_stem(reference) + SHARDS_SUFFIX)
    if not folder.exists():
        try:
            _write_folder(reference, data, key, folder)
        except (OSError, sqlite3.Error) as error:
            raise BadInput(
                f"{key}: its images can't be copied to {cache} ({error}); free some disk space, or set cache"
            ) from error
    return str(folder)


def with_vision(config: Config) -> Config:
    """Returns the config with `model.vision` set if its data has images. The data must already be local."""
    if config.model.vision or not any(pack_in(data) for _, data in list_sources(config, "data")):
        return config
    return config.model_copy(update={"model": config.model.model_copy(update={"vision": True})})


def _file_version(path: Path | None) -> tuple[int, int] | None:
    with contextlib.suppress(OSError, ValueError):
        return ((status := path.stat()).st_size, status.st_ctime_ns) if path else None
    return None


def _visit_images(reference: str, data: DataConfig, key: str, visit: Callable[[_Found], None]) -> bool:
    """Calls `visit` with each image of the data, and returns whether the data could be read.

    A read error is not raised here, because it is reported later, when the data is loaded.
    """
    spec, errors = ColumnSpec(data.prompt_column, data.answer_column, must_exist=False, has_responses=True), []
    for shard in shards_of(reference):

        def make_record(values: dict[str, Any], row: int, line: int | None, shard: str = shard) -> Record:
            where = f"{key}: {shard}: {row_location(row, line)}"
            try:
                cells = take_images(values, spec, data.image_column)[1]
            except ValueError as error:
                errors.append(f"{where}: {error}")
            else:
                for number, cell in enumerate(cells, 1):
                    visit(_Found(cell, Path(shard), f"{where}: image {number}"))
            return Record({}, row, line)

        try:
            read_table(shard, spec, False, make_record)
        except BadInput:
            return False
    raise_any(errors)
    return True


def _write_folder(reference: str, data: DataConfig, key: str, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder.parent) as scratch:
        (draft := Path(scratch, folder.name)).mkdir()
        with contextlib.closing(PackWriter(draft)) as pack, ThreadPoolExecutor(THREADS) as threads:
            copier = _Copier(pack, threads)
            _visit_images(reference, data, key, copier.add)
            copier.flush()
            raise_any(copier.errors)
            pack.finish()
        for shard in map(Path, shards_of(reference)):
            (draft / shard.name).symlink_to(shard)
        # Another process may have written the same folder meanwhile.
        with contextlib.suppress(OSError):
            draft.rename(folder)


class _Copier:
    """Adds images to a pack. It decodes each image first, on several threads, and collects errors for broken images."""

    def __init__(self, pack: PackWriter, threads: ThreadPoolExecutor) -> None:
        self.errors: list[str] = []
        self._pack, self._threads = pack, threads
        self._names: set[str] = set()
        self._waiting: list[_Found] = []

    def add(self, found: _Found) -> None:
        if (name := found.cell.name) not in self._names:
            self._names.add(name)
            self._waiting.append(found)
        if len(self._waiting) == BATCH_IMAGES:
            self.flush()

    def flush(self) -> None:
        batch, self._waiting = self._waiting, []
        for found, result in zip(batch, self._threads.map(_read, batch), strict=True):
            if isinstance(result, str):
                self.errors.append(result)
            else:
                self._pack.add(found.cell.name, *result)


def _read(found: _Found) -> tuple[bytes, tuple[int, int]] | str:
    """Returns an image's bytes and its size in pixels, or a message that says why the image can't be used."""
    try:
        data = found.cell.read(found.shard)
        return data, decode(data).size
    except ImageError as error:
        path = found.cell.path(found.shard)
        return f"{found.where}, {path}, {error}" if path else f"{found.where} {error}"
