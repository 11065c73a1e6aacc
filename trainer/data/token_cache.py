"""Keeps tokenized data on disk, so that neither `check` nor a later attempt tokenizes it again.

An entry is named by a digest of the inputs that determine its tokens: the chats, the tokenizer's files, the chat
template (including any date that it writes), the libraries' versions and the code in `trainer/data`. So changing any of
these gives a new entry, but moving a file does not.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import logging
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.models.files import side_files
from trainer.types import Ints

MIN_TOKENS = 50_000
"""Data with fewer tokens than this is not cached, because tokenizing it again is fast."""
KEEP_UNUSED_DAYS = 30
LIBRARIES = ("transformers", "tokenizers", "jinja2")
SUFFIX = ".tokens"
_CHECKSUM_BYTES = 32

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tokenized:
    """The result of tokenizing a list of rows."""

    arrays: list[Ints]
    changes: list[tuple[int, str]]
    """The index of each row whose tokens decode to a different text, with a description of the difference."""


class TokenCache:
    """One tokenizer's cache entries in a folder. If an entry can't be read or written, the data is tokenized again."""

    def __init__(self, folder: Path, model: Path, tokenizer: Any) -> None:
        self._folder, self._model, self._template = folder, model, tokenizer.chat_template
        self._class_name = type(tokenizer).__name__
        """Part of the cache key, because `model.trust_remote_code` can make the same files load as another class."""
        self.used: list[Path] = []
        """The entries that were read or written."""

    def fetch(self, inputs: Iterable[object], tokenize: Callable[[], Tokenized]) -> Tokenized:
        """Returns the result of `tokenize` from the cache. On a cache miss, calls `tokenize` and stores the result.

        `inputs` must hold everything that the result depends on, apart from the tokenizer.
        """
        digest = hashlib.sha256(self._tokenizer_digest)
        for item in inputs:
            digest.update(f"{item!r}\n".encode())
        file = self._folder / f"{digest.hexdigest()[:32]}{SUFFIX}"
        if (result := _read(file)) is None:
            result = tokenize()
            if sum(map(len, result.arrays)) < MIN_TOKENS:
                return result
            try:
                _write(file, result)
            except OSError as error:
                log.warning(
                    "The tokens can't be kept in %s (%s), so the data will be tokenized again.", file.parent, error
                )
                return result
            _remove_unused(self._folder)
        self.used.append(file)
        return result

    @functools.cached_property
    def _tokenizer_digest(self) -> bytes:
        versions = map(importlib.metadata.version, LIBRARIES)
        digest = hashlib.sha256(repr((self._template, self._class_name, *versions)).encode())
        for file in (*side_files(self._model), *sorted(Path(__file__).parent.glob("*.py"))):
            digest.update(file.name.encode() + hashlib.sha256(file.read_bytes()).digest())
        return digest.digest()


def _checksum(file: Path, content: bytes) -> bytes:
    """Returns a digest that also covers the entry's name, so that a renamed entry fails the check."""
    digest = hashlib.sha256(file.name.encode())
    digest.update(content)
    return digest.digest()


def _read(file: Path) -> Tokenized | None:
    """Returns a cache entry, or None if it is absent or damaged.

    The file holds a checksum, then a JSON line with the arrays' lengths and the `changes`, and then all the tokens.
    """
    try:
        with file.open("rb") as stream:
            checksum, content = stream.read(_CHECKSUM_BYTES), stream.read()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        log.warning("%s can't be read (%s), so the data is tokenized again.", file, error.strerror)
        return None
    if checksum != _checksum(file, content):
        log.warning("%s is damaged, so the data is tokenized again.", file)
        return None
    with contextlib.suppress(OSError):  # Another user's entry can be read, but not marked as used.
        file.touch()
    header, _, body = content.partition(b"\n")
    lengths, changes = json.loads(header)
    tokens, ends = np.frombuffer(body, "<i4").astype(np.int32), np.cumsum(lengths).tolist()
    arrays = [tokens[end - length : end] for length, end in zip(lengths, ends, strict=True)]
    return Tokenized(arrays, [(index, change) for index, change in changes])


def _write(file: Path, result: Tokenized) -> None:
    header = json.dumps([list(map(len, result.arrays)), result.changes])
    content = f"{header}\n".encode() + np.concatenate(result.arrays, dtype="<i4").tobytes()
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{uuid.uuid4().hex[:8]}{SUFFIX}")
    try:
        with draft.open("wb") as stream:
            stream.writelines([_checksum(file, content), content])
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _remove_unused(folder: Path) -> None:
    for file in folder.glob(f"*{SUFFIX}"):
        with contextlib.suppress(OSError):  # Another process may remove it first.
            if time.time() - file.stat().st_mtime > KEEP_UNUSED_DAYS * 86_400:
                file.unlink()
