"""Reads Parquet. Duplicate rows are found in Arrow, so that each distinct row is converted to Python only once."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from trainer.data.columns import Column, ColumnFilter, columns_found
from trainer.data.records import MakeRecord, Record, Table
from trainer.errors import BadInput

BATCH_BYTES = 2**24
MAX_BATCH_ROWS = 2**15


def read_parquet(path: Path, ignored: ColumnFilter, make_record: MakeRecord) -> Table:
    """Reads a Parquet file. Rows that differ only in the ignored columns share one Record, that of the first."""
    rows: list[Record] = []
    seen: dict[bytes, Record] = {}
    try:
        for batch in _batches(path):
            # Dictionary encoding gives each distinct row of the batch one key. A row is converted to Python only the
            # first time that its key occurs in the file.
            encoded = _serialize(batch.to_struct_array(), (), ignored).dictionary_encode()
            digests = [hashlib.sha256(key).digest() for key in encoded.dictionary.to_pylist()]
            key_indices = encoded.indices.to_numpy()
            _, firsts = np.unique(key_indices, return_index=True)
            new = [int(first) for first, digest in zip(firsts, digests, strict=True) if digest not in seen]
            for index, values in zip(new, batch.take(pa.array(new, pa.int64())).to_pylist(), strict=True):
                seen[digests[key_indices[index]]] = make_record(values, len(rows) + index, None)
            records = [seen[digest] for digest in digests]
            rows.extend(records[index] for index in key_indices.tolist())
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise BadInput(f"not readable as Parquet; copy or download it again ({reason})") from error
    return Table(rows, fills_structs=True)


def parquet_schema(path: Path) -> str:
    """Returns a text with the names of all the file's columns, including nested ones."""
    with path.open("rb") as stream, pq.ParquetFile(stream) as file:
        return " ".join(column.path for column in file.schema)


def _batches(path: Path) -> Iterator[Any]:
    """Yields the file's rows in record batches of about `BATCH_BYTES`."""
    # With a buffer and no reading ahead, a file of one huge row group is still read incrementally.
    with path.open("rb") as stream, pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False) as file:
        names, metadata = file.schema_arrow.names, file.metadata
        if len(set(names)) < len(names):
            raise BadInput(f"two columns have the same name; rename one; {columns_found(names)}")
        size = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
        count = min(max(BATCH_BYTES * metadata.num_rows // max(size, 1), 1), MAX_BATCH_ROWS)
        for batch in file.iter_batches(count, use_threads=False):
            yield pa.record_batch([_for_python(column) for column in batch.columns], names=names)


def _for_python(array: Any) -> Any:
    """Casts a column whose values would convert badly to Python.

    A float32 0.1 would become 0.10000000149011612, and nanosecond timestamps convert only if pandas is installed.
    """
    if pa.types.is_float32(array.type):
        return array.cast(pa.string()).cast(pa.float64())
    if pa.types.is_timestamp(array.type) and array.type.unit == "ns":
        return array.cast(pa.timestamp("us", array.type.tz), safe=False)
    return array


def _serialize(array: Any, column: Column, ignored: ColumnFilter) -> Any:
    """Serializes each value of `array` to bytes. Two values match only if they are equal outside the ignored columns.

    Arrow can't hash lists and structs, so rows are compared by these bytes. Each part is prefixed with its length, so
    that no text can be mistaken for the boundary between two parts.
    """
    dtype = array.type
    if pa.types.is_dictionary(dtype):
        return _serialize(array.dictionary_decode(), column, ignored)
    if pa.types.is_struct(dtype):
        fields = (((*column, field.name), values) for field, values in zip(dtype, array.flatten(), strict=True))
        parts = [_serialize(values, inner, ignored) for inner, values in fields if not ignored(inner)]
        body = _join(_bytes(array.is_valid()), *parts)
    elif pa.types.is_list(dtype) or pa.types.is_large_list(dtype):
        lengths = array.value_lengths().fill_null(0).to_numpy()
        offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int64())
        items = pa.LargeListArray.from_arrays(offsets, _serialize(array.flatten(), (*column, "[]"), ignored))
        body = _join(_bytes(array.is_valid()), pc.binary_join(items, _constant(b"")))
    elif dtype in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        body = array.cast(pa.large_binary())
    elif pa.types.is_integer(dtype) or dtype in (pa.float32(), pa.float64(), pa.bool_(), pa.null()):
        body = _bytes(array)
    else:
        body = pa.array([repr(value).encode() for value in array.to_pylist()], pa.large_binary())
    return _join(_bytes(pc.binary_length(body)), _constant(b":"), body).fill_null(_constant(b"-"))


def _bytes(array: Any) -> Any:
    return array.cast(pa.large_string()).cast(pa.large_binary())


def _constant(value: bytes) -> Any:
    return pa.scalar(value, pa.large_binary())


def _join(*parts: Any) -> Any:
    return pc.binary_join_element_wise(*parts, _constant(b""))
