"""The CPU platform, on which a "device" is one worker process."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import resource
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hardware.platform import AttentionOptions, DeltaRuleInputs, EnvChanges, NodeInfo, Segments, torch_profiler

if TYPE_CHECKING:
    import torch

OMP_PAUSE_SOFT = 1
MFD_CLOEXEC = 1


class Cpu:
    name = "cpu"
    is_accelerator = False
    collective_backend = "gloo"
    compute_dtype = "float32"
    visibility_variable: str | None = None
    ray_resource = "cpu_worker"
    slurm_gres: str | None = None
    slurm_sets_mask = False
    default_cpus_per_device = 2
    default_megabytes_per_device = 4 * 1024
    usual_device_megabytes: int | None = None
    cache_variables: Sequence[str] = ()
    compiles_by_default = False
    fuses_optimizer = True
    apptainer_flags: Sequence[str] = ()
    podman_flags: Sequence[str] = ()
    enroot_variables: Mapping[str, str] = {}
    driver_paths: Sequence[str] = ()
    setup_scripts: Sequence[str] = ()

    def ray_start_flags(self, devices: int) -> list[str]:
        return ["--num-gpus=0", f"--resources={json.dumps({self.ray_resource: devices})}"]

    def job_env(self) -> EnvChanges:
        # Hides any GPUs in the machine. The job did not ask for a GPU, but torch would still open one.
        return {"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": None}

    def interface_env(self, interface: str) -> dict[str, str]:
        """Returns no variables, because the trainer's `ray_variables` sets Gloo's interface on every platform."""
        return {}

    def sampler_env(self, devices: Sequence[int], environ: Mapping[str, str]) -> EnvChanges:
        return {}

    def inspect_node(self) -> NodeInfo:
        return NodeInfo()

    def count_without_torch(self) -> int:
        return len(os.sched_getaffinity(0))

    def device_count(self) -> int:
        return 1

    def set_device(self, index: int) -> torch.device:
        import torch

        return torch.device("cpu")

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, options: AttentionOptions
    ) -> torch.Tensor:
        import torch
        from torch.nn.functional import scaled_dot_product_attention

        from hardware.attention import attend_in_blocks

        if not options.within(segments).is_plain:
            return attend_in_blocks(query, key, value, segments, options)
        # Each sequence gets its own call. A single call with a block-diagonal mask would be quadratic in the length of
        # the whole row.
        parts = (tensor.transpose(0, 1)[None].split(segments.lengths, 2) for tensor in (query, key, value))
        outputs = [
            scaled_dot_product_attention(q, k, v, is_causal=True, scale=options.scale, enable_gqa=True)
            for q, k, v in zip(*parts, strict=True)
        ]
        return torch.cat([output[0].transpose(0, 1) for output in outputs])

    def delta_rule(
        self, inputs: DeltaRuleInputs, segments: Segments, keep_states: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        from hardware.delta_rule import plain_delta_rule

        return plain_delta_rule(inputs, segments, keep_states)

    def why_cannot_compile(self) -> str | None:
        return None

    def describe(self) -> str:
        return f"worker on {os.uname().machine}"

    def peak_flops(self) -> float | None:
        return None

    def release_memory(self) -> None:
        """Releases the calling thread's OpenMP threads. A CPU has no memory cache to empty.

        Left idle, those threads would slow down the busy ones: once a process has more OpenMP threads than cores,
        OpenMP puts every thread to sleep after each operation.
        """
        if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
            pause(OMP_PAUSE_SOFT)

    def take_peak_bytes(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def make_shared(self, size: int, device: torch.device) -> tuple[torch.Tensor, bytes]:
        # The buffer is a memfd, which the kernel frees even if the process is killed. It is created through libc,
        # because conda's builds of Python lack `os.memfd_create`.
        descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"baton", MFD_CLOEXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        os.ftruncate(descriptor, size)
        handle = f"/proc/{os.getpid()}/fd/{descriptor}".encode()
        return self.open_shared(handle, device), handle

    def open_shared(self, handle: bytes, device: torch.device) -> torch.Tensor:
        import numpy as np
        import torch

        return torch.from_numpy(np.memmap(handle.decode(), np.uint8, "r+"))

    def make_group(self, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
        from torch.distributed import ProcessGroupGloo

        return ProcessGroupGloo(store, rank, size, timeout)

    def profiler(self, folder: Path, name: str) -> Any:
        return torch_profiler(folder, name, "CPU")

    def profiler_range(self, name: str) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()
