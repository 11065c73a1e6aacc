"""Copies the learner's state to host memory, so that training can go on while a checkpoint is being written."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

BLOCK_BYTES = 2**28
"""The minimum size of an allocated block of host memory.

PyTorch rounds each pinned allocation up to a power of two. To waste less, tensors share blocks whose size is already a
power of two.
"""
ALIGNMENT = 64


class HostCopies:
    """Holds a host buffer for the local shard of each given tensor.

    With `is_pinned`, the buffers are in pinned memory, to which a device copies at the full speed of its bus.
    """

    def __init__(self, tensors: Mapping[str, Tensor], is_pinned: bool) -> None:
        self._buffers: dict[str, Tensor] = {}
        free: list[Tensor] = []
        shards = {name: _local(tensor) for name, tensor in tensors.items()}
        # The shards are placed from the largest to the smallest, each in the first block that has room. `free` holds
        # the unused end of each block.
        for name, shard in sorted(shards.items(), key=lambda item: -item[1].nbytes):
            size = -(-shard.nbytes // ALIGNMENT) * ALIGNMENT
            if (index := next((n for n, rest in enumerate(free) if len(rest) >= size), len(free))) == len(free):
                block = max(BLOCK_BYTES, 1 << (size - 1).bit_length())
                free.append(torch.empty(block, dtype=torch.uint8, pin_memory=is_pinned))
            self._buffers[name] = free[index][: shard.nbytes].view(shard.dtype).view(shard.shape)
            free[index] = free[index][size:]

    def start_copy(self, name: str, tensor: Tensor) -> Tensor:
        """Starts copying the tensor to its host buffer, and returns the copy, which has the same sharding.

        The copy may be read only after the device has been synchronized.
        """
        copy = self._buffers[name].copy_(_local(tensor), non_blocking=True)
        # `DTensor.from_local` would move the copy back to the mesh's device.
        return DTensor(copy, tensor._spec, requires_grad=False) if isinstance(tensor, DTensor) else copy


@torch.no_grad()
def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
