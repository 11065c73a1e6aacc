"""The parts of `Platform` that all accelerators share. They call torch's device module, such as `torch.cuda`."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

DEVICE_ARGUMENT = 6
"""The position of the device index in the arguments that torch uses to rebuild a tensor from an IPC handle."""


class Accelerator:
    """The base class of the accelerators. `Platform` documents its members."""

    name: str
    is_accelerator = True
    compute_dtype = "bfloat16"
    default_cpus_per_device = 8
    default_megabytes_per_device = 60 * 1024
    teraflops: Mapping[str, float]
    """Maps a substring of a device's name to that device's peak dense bf16 TFLOP/s."""

    @property
    def module(self) -> Any:
        import torch

        return torch.get_device_module(self.name)

    def device_count(self) -> int:
        return int(self.module.device_count())

    def set_device(self, index: int) -> torch.device:
        import torch

        self.module.set_device(index)
        return torch.device(self.name, index)

    def describe(self) -> str:
        return f"{self.module.get_device_name()} with {self.module.mem_get_info()[1] / 2**30:.0f} GiB"

    def peak_flops(self) -> float | None:
        return peak_by_name(self.module.get_device_name(), self.teraflops)

    def release_memory(self) -> None:
        self.module.synchronize()
        self.module.empty_cache()

    def take_peak_bytes(self) -> int:
        peak = int(self.module.max_memory_allocated())
        self.module.reset_peak_memory_stats()
        return peak

    def make_shared(self, size: int, device: torch.device) -> tuple[torch.Tensor, bytes]:
        import torch
        from torch.multiprocessing import reductions

        buffer = torch.empty(size, dtype=torch.uint8, device=device)
        return buffer, pickle.dumps(reductions.reduce_tensor(buffer))

    def open_shared(self, handle: bytes, device: torch.device) -> torch.Tensor:
        rebuild, arguments = pickle.loads(handle)
        # The two processes may have different visible devices, and so different indices for the same device.
        buffer: torch.Tensor = rebuild(*arguments[:DEVICE_ARGUMENT], device.index, *arguments[DEVICE_ARGUMENT + 1 :])
        return buffer


def peak_by_name(device_name: str, teraflops: Mapping[str, float]) -> float | None:
    """Returns the device's peak FLOP/s, or None if it is unknown.

    If several keys of `teraflops` occur in the device's name, the longest key is used: "H200" also contains "H20".
    """
    known = max((name for name in teraflops if name in device_name), key=len, default=None)
    return None if known is None else teraflops[known] * 1e12


def visible_ids(devices: Sequence[int], visible: str | None) -> list[str]:
    """Converts indices into the job's devices to the ids that a variable such as CUDA_VISIBLE_DEVICES takes.

    `visible` is the current value of that variable, which lists the job's devices. The ids stay strings, since they may
    be UUIDs.
    """
    return [visible.split(",")[index] if visible else str(index) for index in devices]


def count_within(present: int, visible: str | None) -> int:
    """Returns how many of the `present` devices are visible, given the value of the visible-devices variable."""
    return present if visible is None else min(present, len([id_ for id_ in visible.split(",") if id_]))
