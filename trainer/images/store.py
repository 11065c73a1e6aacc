"""Stores images under a digest of their bytes, so that any process of a job can read the ones that it needs.

A data set's images are stored together in a pack, which is an SQLite file that never changes. One file per image would
exceed a cluster's quota on the number of files. But an image that an episode produces does get a file of its own,
because many processes add such images at once.
"""

import contextlib
import hashlib
import os
import sqlite3
import uuid
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from trainer.config.data_addresses import PACK_SUFFIX, SHARDS_SUFFIX
from trainer.errors import RunError
from trainer.image_refs import ImageRef
from trainer.images.decoding import decode


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def open_image(image: ImageRef) -> Image.Image:
    return decode(read_bytes(image))


def read_bytes(image: ImageRef) -> bytes:
    """Returns the bytes of the image's original file. Raises `RunError` if the stored copy is gone or has changed."""
    try:
        if image.file.endswith(PACK_SUFFIX):
            with contextlib.closing(_connect(Path(image.file))) as pack:
                (data,) = pack.execute("SELECT data FROM files WHERE digest = ?", [image.digest]).fetchone() or [b""]
        else:
            data = Path(image.file).read_bytes()
    except (OSError, sqlite3.Error) as error:
        raise RunError(f"the image {image.digest} can't be read from {image.file}: {error}") from error
    if digest_of(data) != image.digest:
        raise RunError(f"the image {image.digest} in {image.file} is damaged")
    return bytes(data)


def pack_in(data: str) -> Path | None:
    """Returns the pack in a data set's folder of shards, or None if the data has no images."""
    return next(Path(data).glob(f"*{PACK_SUFFIX}"), None) if data.endswith(SHARDS_SUFFIX) else None


def _connect(pack: Path) -> sqlite3.Connection:
    # An immutable database needs no locks, which many cluster file systems lack.
    return sqlite3.connect(f"{pack.absolute().as_uri()}?immutable=1&mode=ro", uri=True)


class PackIndex:
    """Looks up the images of a pack by the names that the data's rows use for them. It reads no pixels."""

    def __init__(self, pack: Path) -> None:
        self._file, self._database = str(pack), _connect(pack)

    def find(self, name: str) -> ImageRef | None:
        found = self._database.execute("SELECT digest, width, height FROM names WHERE name = ?", [name]).fetchone()
        return ImageRef(self._file, *found) if found else None

    def close(self) -> None:
        self._database.close()


class PackWriter:
    """Writes a pack into an empty folder."""

    def __init__(self, folder: Path) -> None:
        self._draft = folder / "draft"
        self._database = sqlite3.connect(f"{self._draft.absolute().as_uri()}?nolock=1", uri=True)
        self._database.executescript(
            "PRAGMA journal_mode = OFF;"
            "CREATE TABLE files (digest TEXT PRIMARY KEY, data BLOB);"
            "CREATE TABLE names (name TEXT PRIMARY KEY, digest TEXT, width INTEGER, height INTEGER) WITHOUT ROWID;"
        )

    def add(self, name: str, data: bytes, size: tuple[int, int]) -> None:
        digest = digest_of(data)
        self._database.execute("INSERT OR IGNORE INTO files VALUES (?, ?)", [digest, data])
        self._database.execute("INSERT INTO names VALUES (?, ?, ?, ?)", [name, digest, *size])

    def finish(self) -> None:
        """Closes the pack, and names it by a digest of its images and their names.

        A hash of the file itself would depend on the version of SQLite.
        """
        hasher = hashlib.sha256()
        for row in self._database.execute("SELECT name, digest FROM names ORDER BY name"):
            hasher.update(repr(row).encode())
        self._database.commit()
        self.close()
        self._draft.rename(self._draft.with_name(hasher.hexdigest()[:32] + PACK_SUFFIX))

    def close(self) -> None:
        self._database.close()


@dataclass(frozen=True)
class ImageFolder:
    """The folder for the images that episodes show the model."""

    path: Path

    def add(self, data: bytes) -> ImageRef:
        """Stores an image. An image that can't be decoded raises `ImageError` here, before it can crash a sampler."""
        size, digest = decode(data).size, digest_of(data)
        try:
            # An existing file is only touched, so that `prune_images` sees it as recently used. Replacing the file
            # would give a stale file handle to a process that is reading it over NFS.
            os.utime(self.path / digest)
        except FileNotFoundError:
            self.path.mkdir(parents=True, exist_ok=True)
            draft = self.path / f".{uuid.uuid4().hex}"
            draft.write_bytes(data)
            draft.replace(self.path / digest)
        return ImageRef(str(self.path / digest), digest, *size)
