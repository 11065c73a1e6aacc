"""The device, process group and device mesh of one learner rank."""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from hardware import Platform
from trainer.backends.fsdp.sequence_parallel import NoSequenceParallel, SequenceParallel, Ulysses
from trainer.config.trainer import TrainerConfig
from trainer.distributed.rendezvous import Rendezvous

COLLECTIVE_TIMEOUT = timedelta(hours=2)
"""The timeout of collectives.

It is long so that the supervisor detects a hang first. Unlike PyTorch's timeout, the supervisor saves stack dumps.
"""


@dataclass(frozen=True)
class Meshes:
    """The learner's device meshes, which group the same ranks once for dense weights and once for experts.

    With 8 ranks, `tensor_parallel: 2` and `expert_parallel: 4`, rank 0 is in these groups:

    tensor        0 1              one micro-batch; each rank has half of the heads
    dense         0   2   4   6    FSDP over the ranks that have the same heads
    expert        0 1 2 3          each rank has a quarter of the experts, and tokens travel between them
    expert_shard  0       4        FSDP over the ranks that have the same experts
    """

    dense: DeviceMesh
    tensor: DeviceMesh | None = None
    expert_shard: DeviceMesh | None = None
    expert: DeviceMesh | None = None


@dataclass(frozen=True)
class RankContext:
    """What a learner rank needs to join the other ranks. The defaults describe a single process."""

    platform: Platform
    device_index: int = 0
    rank: int = 0
    world_size: int = 1
    rendezvous: Rendezvous | None = None

    def join(self) -> torch.device:
        """Selects this rank's device, joins the default process group on the first call, and returns the device."""
        device = self.platform.set_device(self.device_index)
        if not dist.is_initialized():
            store = self.rendezvous.connect() if self.rendezvous else dist.HashStore()
            backend = self.platform.collective_backend
            dist.init_process_group(
                backend, store=store, rank=self.rank, world_size=self.world_size, timeout=COLLECTIVE_TIMEOUT
            )
        return device

    def meshes(self, options: TrainerConfig) -> Meshes:
        shards = options.shard_devices or self.world_size
        dense, tensor = self._split(shards, options.tensor_parallel)
        if options.expert_parallel == 1:
            return Meshes(dense, tensor)
        if tensor is None:
            # transformers' expert parallelism needs a tensor-parallel mesh even if there is no tensor parallelism, so
            # it gets a mesh of one rank.
            tensor = init_device_mesh(self.platform.name, (self.world_size, 1), mesh_dim_names=("dp", "tp"))["tp"]
        return Meshes(dense, tensor, *self._split(shards, options.expert_parallel))

    def _split(self, shards: int, inner: int) -> tuple[DeviceMesh, DeviceMesh | None]:
        """Returns an FSDP mesh, and a mesh of `inner` neighbouring ranks for tensor or expert parallelism.

        `shards` is the number of ranks that together hold one copy of the model. If that is fewer than all the ranks,
        the FSDP mesh is 2-D (HSDP). The second mesh is None if `inner` is 1.
        """
        sizes = {"dp_replicate": self.world_size // shards, "dp_shard": shards // inner, "inner": inner}
        names = tuple(name for name, size in sizes.items() if size > 1 or name == "dp_shard")
        mesh = init_device_mesh(self.platform.name, tuple(sizes[name] for name in names), mesh_dim_names=names)
        return (mesh, None) if inner == 1 else (mesh[names[:-1]], mesh["inner"])

    def sequence_parallel(self, size: int, tensor_parallel: int = 1) -> SequenceParallel:
        """Creates the sequence-parallel groups of `size` ranks, and returns this rank's `SequenceParallel`.

        `size * tensor_parallel` neighbouring ranks share a row. Among them, the ranks that have the same
        tensor-parallel rank form one sequence-parallel group.
        """
        device = self.join()
        if size == 1:
            return NoSequenceParallel(self.platform, device)
        groups = torch.arange(self.world_size).view(-1, size, tensor_parallel).mT.reshape(-1, size)
        group, _ = dist.new_subgroups_by_enumeration(groups.tolist(), timeout=COLLECTIVE_TIMEOUT)
        assert isinstance(group, dist.ProcessGroup)
        return Ulysses(self.platform, device, group)
