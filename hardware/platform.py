"""What the runner and the trainer need to know about a kind of device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import torch

# Environment variables to set; None removes one.
EnvChanges = dict[str, "str | None"]


@dataclass(frozen=True)
class Segments:
    """The boundaries of the sequences in a packed row."""

    lengths: Sequence[int]
    cu_seqlens: torch.Tensor
    """[sequences + 1] The cumulative lengths, starting at 0, as int32 on the device."""


@dataclass(frozen=True)
class AttentionOptions:
    """The options of one layer's causal attention."""

    scale: float
    """The softmax scale: an attention score is scale * dot(query, key)."""
    window: int | None = None
    """How many tokens a query sees, counting itself."""
    sinks: torch.Tensor | None = None
    """[heads] Attention sinks: an extra, trained score in each softmax, with a value vector of zeros."""
    soft_cap: float | None = None
    """Each score becomes soft_cap * tanh(score / soft_cap)."""

    @property
    def is_plain(self) -> bool:
        return self.window is None and self.sinks is None and not self.soft_cap

    def within(self, segments: Segments) -> AttentionOptions:
        """Returns these options, with the window removed if every sequence fits inside it."""
        return replace(self, window=None) if self.window and self.window >= max(segments.lengths) else self


class DeltaRuleInputs(NamedTuple):
    """The inputs of the gated delta rule.

    `query`, `key` and `value` are [tokens, heads, size]. `log_decay` and `beta` are [tokens, heads].
    """

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    log_decay: torch.Tensor
    """The logarithm of the factor by which the state shrinks at each token, in fp32."""
    beta: torch.Tensor
    """The strength with which each token updates the state, from 0 (no update) to 1 (overwrite the key's old value)."""


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    memory_bytes: int
    is_exclusive: bool = False
    """Whether only one process at a time can use the device."""


@dataclass(frozen=True)
class NodeInfo:
    """What can be learned about a node's devices and problems without initializing a device."""

    devices: Sequence[DeviceInfo] = ()
    problem: str | None = None
    """Why no job can run on the node, and what to do about it."""
    why_cannot_compile: str | None = None


def torch_profiler(folder: Path, name: str, *activities: str) -> Any:
    from torch import profiler

    return profiler.profile(
        activities=[getattr(profiler.ProfilerActivity, activity) for activity in activities],
        on_trace_ready=profiler.tensorboard_trace_handler(str(folder), name, use_gzip=True),
    )


class Platform(Protocol):
    """One kind of device: how to ask Slurm for it, set up its processes and compute on it."""

    name: str
    """The value of `resources.accelerator`, which is also torch's device type."""
    is_accelerator: bool
    collective_backend: str
    compute_dtype: str
    visibility_variable: str | None
    """The environment variable that lists the devices that a process may see."""
    ray_resource: str
    slurm_gres: str | None
    slurm_sets_mask: bool
    """Whether Slurm sets `visibility_variable` to the devices that it granted."""
    default_cpus_per_device: int
    default_megabytes_per_device: int
    usual_device_megabytes: int | None
    """The device memory that memory estimates assume if `resources.device_memory` is not set."""
    cache_variables: Sequence[str]
    """The variables that locate the vendor's compile caches, which must be private to a job and a node."""
    compiles_by_default: bool
    """Whether the learner may use `torch.compile` when `trainer.compile` is not set."""
    fuses_optimizer: bool
    """Whether the learner uses PyTorch's fused optimizer."""
    apptainer_flags: Sequence[str]
    podman_flags: Sequence[str]
    enroot_variables: Mapping[str, str]
    driver_paths: Sequence[str]
    """The driver's paths on the host. If a path exists, it is mounted at the same path in the container."""
    setup_scripts: Sequence[str]
    """The vendor's scripts, which bash sources before Python starts. A missing script is skipped.

    The scripts may read unset variables, so they can't run under `set -u`.
    """

    def ray_start_flags(self, devices: int) -> list[str]:
        """Returns the `ray start` flags that set the node's number of devices, so that Ray doesn't autodetect them."""

    def job_env(self) -> EnvChanges:
        """Returns the changes to the environment for every process of a job."""

    def interface_env(self, interface: str) -> dict[str, str]:
        """Returns the variables that restrict the devices' collective library to that network interface."""

    def sampler_env(self, devices: Sequence[int], environ: Mapping[str, str]) -> EnvChanges:
        """Returns the changes that restrict a sampler's process to `devices`.

        `devices` are indices into the job's devices on that node.
        """

    def inspect_node(self) -> NodeInfo:
        """Describes this node without initializing its devices, so the caller takes none of their memory."""

    def count_without_torch(self) -> int:
        """Returns the number of devices that a job on this machine could use, without importing torch."""

    def device_count(self) -> int:
        """Returns the number of devices that torch sees."""

    def set_device(self, index: int) -> torch.device:
        """Makes a device the current one of the calling thread, and returns it."""

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, options: AttentionOptions
    ) -> torch.Tensor:
        """Computes causal attention within each sequence of a packed row.

        The query and the result are [tokens, heads, head size]. The key and value are [tokens, KV heads, head size].
        """

    def delta_rule(
        self, inputs: DeltaRuleInputs, segments: Segments, keep_states: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Computes the gated delta rule within each sequence of a packed row, with L2-normalized queries and keys.

        Returns the output [tokens, heads, value size]. With `keep_states`, it also returns each sequence's last state
        as [sequences, heads, key size, value size] in fp32.
        """

    def why_cannot_compile(self) -> str | None:
        """Returns what this machine lacks for `torch.compile`, or None.

        A platform whose `compiles_by_default` is false checks nothing, and always returns None.
        """

    def describe(self) -> str:
        """Returns a description of the current device, for messages."""

    def peak_flops(self) -> float | None:
        """Returns the vendor's peak FLOP/s for the current device in `compute_dtype`, or None if it is unknown."""

    def release_memory(self) -> None:
        """Frees cached device memory, so that another process can use it."""

    def take_peak_bytes(self) -> int:
        """Returns the peak memory use.

        On an accelerator, this is the peak since the previous call. On a CPU, it is the peak since the process started.
        """

    def make_shared(self, size: int, device: torch.device) -> tuple[torch.Tensor, bytes]:
        """Returns a buffer of `size` bytes, and an IPC handle with which one other process on this node can open it."""

    def open_shared(self, handle: bytes, device: torch.device) -> torch.Tensor:
        """Opens the buffer behind a handle from `make_shared`."""

    def make_group(self, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
        """Creates a standalone process group, which can join processes that share no default process group."""

    def profiler(self, folder: Path, name: str) -> Any:
        """Returns a profiler with `start` and `stop`, which writes its trace into the folder when it stops."""

    def profiler_range(self, name: str) -> AbstractContextManager[Any]:
        """Returns a context manager that marks a named range for the vendor's profiler."""
