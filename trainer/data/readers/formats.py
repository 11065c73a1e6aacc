"""Detects a data file's format, and reads the file with the matching reader."""

import functools
import gzip
import io
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from trainer.config.data_addresses import GENERATED_DATA, PACK_SUFFIX, SHARDS_SUFFIX
from trainer.data.columns import ColumnSpec
from trainer.data.readers.csv_file import read_csv
from trainer.data.readers.json_file import read_json
from trainer.data.readers.parquet_file import parquet_schema, read_parquet
from trainer.data.readers.synthetic import generate
from trainer.data.records import MakeRecord, Record, Table
from trainer.errors import BadInput
from trainer.system.text import decode_lines

FORMATS = "Parquet, JSON Lines, JSON, CSV or TSV"
JSON_SUFFIXES, CSV_SUFFIXES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
DATA_SUFFIXES = (".parquet", *JSON_SUFFIXES, *CSV_SUFFIXES)
HEAD_BYTES = 4096
PARQUET_MAGIC = b"PAR1"
GZIP_MAGIC = b"\x1f\x8b"
UNSUPPORTED_MAGIC = {
    b"PK\x03\x04": "an Excel workbook or a zip archive; save the sheet as CSV UTF-8, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV UTF-8",
    b"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
    b"<!doctype html": "a web page, not the data; download the raw file",
    b"<html": "a web page, not the data; download the raw file",
    b"ARROW1": "an Arrow file; write it again as Parquet",
    b"\xff\xff\xff\xff": "an Arrow file; write it again as Parquet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it",
}
"""Maps the first bytes of each kind of unsupported file to a message that says what the file is and what to do."""


def read_table(file: str, spec: ColumnSpec, keep_labels: bool, make_record: MakeRecord = Record) -> Table:
    """Reads a local file or a `generated://` data set.

    Rows that differ only in a row label (an index or id column) share one `Record`, unless `keep_labels` is set.
    """
    if file.startswith(GENERATED_DATA):
        return generate(file)
    try:
        table = _read(Path(file), spec, keep_labels, make_record)
    except FileNotFoundError as error:
        raise BadInput("no such file") from error
    except IsADirectoryError as error:
        raise BadInput(f"a folder; name the {FORMATS} files in it") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadInput(f"not readable as gzip; copy or download it again ({error})") from error
    except OSError as error:
        raise BadInput(error.strerror or str(error)) from error
    if not table.rows:
        raise BadInput("holds no rows")
    return table


def shards_of(file: str) -> list[str]:
    """Returns the data files inside `file` if it is a `.shards` folder, and otherwise `[file]`."""
    is_folder = file.endswith(SHARDS_SUFFIX) and Path(file).is_dir()
    return sorted(str(shard) for shard in Path(file).iterdir() if shard.suffix != PACK_SUFFIX) if is_folder else [file]


def mentions(file: str, words: Collection[str]) -> bool:
    """Returns whether any of the words is in a text file, or in a Parquet file's column names.

    This is quicker than parsing the file. An unreadable file gives False, and `read_table` reports the error later.
    """
    try:
        with _open(path := Path(file)) as stream:
            is_parquet = stream.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC
        texts = map(str.lower, [parquet_schema(path)] if is_parquet else _lines(path))
        return any(word in text for text in texts for word in words)
    except (BadInput, OSError, EOFError, ValueError, zlib.error):
        return False


def file_stem(file: str) -> str:
    """Returns a file's name without its suffixes: `train` for `data/train.jsonl.gz`."""
    return Path(_without_gz(file)).stem


def has_data_suffix(name: str) -> bool:
    """Returns whether a file's name, without any `.gz`, ends in the suffix of a supported format."""
    return _without_gz(name).lower().endswith(DATA_SUFFIXES)


def _read(path: Path, spec: ColumnSpec, keep_labels: bool, make_record: MakeRecord) -> Table:
    suffix = Path(_without_gz(path.name)).suffix.lower()
    with _open(path) as stream:
        head = stream.read(HEAD_BYTES)
    if not head:
        raise BadInput("the file is empty")
    for magic, meaning in UNSUPPORTED_MAGIC.items():
        if head.lower().startswith(magic.lower()):
            raise BadInput(f"this is {meaning}")
    ignored = functools.cache(lambda column: not keep_labels and spec.is_row_label(column))
    if head.startswith(PARQUET_MAGIC) or suffix == ".parquet":
        return read_parquet(path, ignored, make_record)
    if _is_json(path, suffix):
        return read_json(_lines(path), spec, ignored, make_record)
    return read_csv(lambda: _lines(path), spec, ignored, make_record)


def _is_json(path: Path, suffix: str) -> bool:
    """Returns whether a text file is JSON rather than CSV. Without a known suffix, its first character decides."""
    if suffix in JSON_SUFFIXES + CSV_SUFFIXES:
        return suffix in JSON_SUFFIXES
    return next(filter(None, map(str.lstrip, _lines(path))), "").startswith(("{", "["))


def _without_gz(name: str) -> str:
    return re.sub(r"(?i)\.gz$", "", name)


def _open(path: Path) -> gzip.GzipFile | io.BufferedReader:
    """Opens a file for reading, and decompresses it if its first bytes are gzip's."""
    with path.open("rb") as stream:
        is_gzip = stream.read(len(GZIP_MAGIC)) == GZIP_MAGIC
    return gzip.open(path) if is_gzip else path.open("rb")


def _lines(path: Path) -> Iterator[str]:
    """Yields a text file's lines, with normalized line endings.

    This also applies to line breaks inside a cell, so a prompt has the same tokens with Windows or Unix line endings.
    """
    advice = f"save the file as UTF-8 (in Excel, as CSV UTF-8). Data must be {FORMATS}"
    with _open(path) as stream:
        for line in decode_lines(stream, "line ", advice):
            # Concatenating files leaves their byte-order marks inside, and DOS ends a file with Ctrl-Z.
            yield line.lstrip("\ufeff").rstrip("\x1a")
