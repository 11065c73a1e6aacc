"""Offloads tensors to host memory while their device is needed for something else."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


class Offloader:
    """Moves the storage of a fixed set of tensors between their device and pinned host memory.

    The storage is resized in place, so the views that FSDP and the optimizer hold stay valid. An offloaded tensor must
    not be read: it keeps its shape, but has no memory.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._host_copies: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        for tensor in tensors:
            if size := (storage := _storage(tensor)).nbytes():
                is_pinned = storage.device.type != "cpu"
                buffer = torch.empty(size, dtype=torch.uint8, pin_memory=is_pinned)
                self._host_copies[storage] = buffer.untyped_storage()

    def offload(self) -> None:
        """Copies the tensors to the host, and frees their device memory.

        No synchronization is needed: any later use of the freed memory is queued on the device after the copies.
        """
        for storage, copy in self._host_copies.items():
            if storage.nbytes():
                copy.copy_(storage, non_blocking=True)
                storage.resize_(0)

    def onload(self) -> None:
        """Copies the offloaded tensors back to the device."""
        for storage in self._host_copies:
            self._fetch(storage)

    @contextlib.contextmanager
    def onloaded(self, tensor: Tensor) -> Iterator[None]:
        """Brings one tensor back to the device, so that the `with` block can read it.

        Use this if there is no room for all the tensors. Changes to an offloaded tensor are lost when the block ends.
        """
        storage = _storage(tensor)
        was_offloaded = storage in self._host_copies and self._fetch(storage)
        try:
            yield
        finally:
            if was_offloaded:
                storage.resize_(0)

    def _fetch(self, storage: torch.UntypedStorage) -> bool:
        """Copies one storage back to the device. Returns False if it was already there."""
        if storage.nbytes():
            return False
        storage.resize_(self._host_copies[storage].nbytes())
        storage.copy_(self._host_copies[storage], non_blocking=True)
        return True


@torch.no_grad()
def _storage(tensor: Tensor) -> torch.UntypedStorage:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).untyped_storage()
