"""Weights on their way from the learner to the samplers: buckets of a fixed size, and checksums."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

BUCKET_BYTES = 64 * 2**20


class Piece(NamedTuple):
    """Some bytes of a tensor. A tensor may span buckets, so that no embedding is too large for the route."""

    name: str
    shape: Sequence[int]
    dtype: str
    offset: int
    size: int


@dataclass(frozen=True)
class Bucket:
    pieces: list[Piece]
    data: NDArray[np.uint8]


class Route(Protocol):
    def send(self, buckets: Iterable[Bucket]) -> None:
        """Returns when every sampler has loaded every bucket, in order."""


def fill_buckets(weights: Iterable[tuple[str, Tensor]], bucket_bytes: int = BUCKET_BYTES) -> Iterator[Bucket]:
    pieces: list[Piece] = []
    buffer, used = torch.empty(bucket_bytes, dtype=torch.uint8), 0
    for name, tensor in weights:
        raw, offset = _bytes_of(tensor.contiguous()), 0
        while offset < len(raw):
            size = min(len(raw) - offset, bucket_bytes - used)
            buffer[used : used + size] = raw[offset : offset + size]
            pieces.append(Piece(name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), offset, size))
            offset, used = offset + size, used + size
            if used == bucket_bytes:
                yield Bucket(pieces, buffer.numpy())
                pieces, buffer, used = [], torch.empty_like(buffer), 0
    if pieces:
        yield Bucket(pieces, buffer[:used].numpy())


class Assembler:
    """Puts tensors together again, on the device that will hold them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._partial: dict[str, Tensor] = {}

    def add(self, bucket: Bucket) -> list[tuple[str, Tensor]]:
        """The tensors that this bucket completes."""
        complete, start = [], 0
        # Memory that is shared with other processes is read-only, which torch can't wrap.
        data = torch.from_numpy(np.require(bucket.data, requirements="W"))
        for name, shape, dtype, offset, size in bucket.pieces:
            if offset == 0:
                self._partial[name] = torch.empty(tuple(shape), dtype=getattr(torch, dtype), device=self._device)
            raw = _bytes_of(self._partial[name])
            raw[offset : offset + size] = data[start : start + size]
            start += size
            if offset + size == len(raw):
                complete.append((name, self._partial.pop(name)))
        return complete


def checksum(tensor: Tensor) -> int:
    """The sum of the bit patterns. It is exact, ignores layout, and adds up over shards."""
    bits = tensor.detach().view({2: torch.int16, 4: torch.int32}[tensor.element_size()])
    return int(bits.sum(dtype=torch.int64))


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
