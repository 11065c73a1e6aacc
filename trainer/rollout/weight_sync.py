"""Sends the learner's weights to the samplers in buckets: by IPC, by broadcast, or through host memory.

A transport runs on a rank of the learner. Each bucket carries a payload, whose `receive` runs in the sampler and
returns the bucket's bytes. The weights never pass through the controller or a disk.
"""

import functools
import os
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from hardware import HOST, PLATFORMS
from trainer.config.placement import Placement
from trainer.distributed.rendezvous import RENDEZVOUS_TIMEOUT, Rendezvous
from trainer.distributed.rpc import Remote
from trainer.distributed.weight_buckets import BUCKET_BYTES, Bucket, Transport, Weights, fill_buckets, synchronize
from trainer.rollout.sampler import Sampler


def plan_transports(
    samplers: Sequence[Remote[Sampler]],
    placement: Placement,
    rendezvous: Rendezvous | None,
    through_host: bool,
    lanes: int = 1,
) -> dict[int, Transport]:
    """Returns a transport for each learner rank that sends weights, by rank. Rank 0 always has one.

    `lanes` comes from `weight_lanes`, and is the number of learner ranks that send to one replica at the same time. It
    is above 1 only under expert parallelism, where each lane feeds one of the replica's devices.
    """
    if through_host:
        return {0: HostTransport(samplers)}
    if placement.is_colocated:
        return {
            placement.learner.index(slots[lane]): IpcTransport(sampler, lane=lane, lanes=lanes)
            for slots, sampler in zip(placement.replicas, samplers, strict=True)
            for lane in range(lanes)
        }
    assert rendezvous is not None
    return {lane: BroadcastTransport(samplers, rendezvous, lane=lane, lanes=lanes) for lane in range(lanes)}


@dataclass(frozen=True)
class HostPayload:
    data: NDArray[np.uint8]

    def receive(self, size: int, device: torch.device) -> Tensor:
        # torch needs a writable array, so `np.require` copies one that is shared between processes and so read-only.
        return torch.from_numpy(np.require(self.data, requirements="W"))


@dataclass(frozen=True)
class HostTransport:
    """Sends the weights through host memory. It is slower, but needs no support from drivers or the interconnect."""

    samplers: Sequence[Remote[Sampler]]
    bucket_bytes: int = BUCKET_BYTES

    def send(self, weights: Weights, device: torch.device) -> None:
        # The next bucket is filled while the samplers load the previous one.
        loading: list[Future[None]] = []
        for chunks, data in fill_buckets(torch.empty(self.bucket_bytes, dtype=torch.uint8), weights):
            bucket = self.samplers[0].worker.share(Bucket(chunks, HostPayload(data.numpy().copy())))
            _wait_all(loading)
            loading = [sampler.submit(Sampler.load_bucket, bucket) for sampler in self.samplers]
        _wait_all(loading)


@dataclass(frozen=True)
class IpcPayload:
    """A handle to a device buffer that the learner shares with a sampler.

    The learner creates the buffer once, and the sampler opens it once. Both keep it until they exit, so it is never
    freed while the other process still uses it. `owner` is the id of the process that created it.
    """

    owner: int
    platform: str
    handle: bytes
    capacity: int

    def receive(self, size: int, device: torch.device) -> Tensor:
        return _open_buffer(self, device if device.type == self.platform else torch.device(self.platform))[:size]


@functools.cache
def shared_buffer(device: torch.device, capacity: int) -> tuple[Tensor, IpcPayload]:
    """Returns this process's IPC buffer on a device, and the payload with which a sampler opens it."""
    buffer, handle = PLATFORMS[device.type].make_shared(capacity, device)
    return buffer, IpcPayload(os.getpid(), device.type, handle, capacity)


def in_shared_memory(bucket: Bucket) -> Bucket:
    """Moves the bytes of a bucket from `HostTransport` into shared memory. Any other bucket is returned unchanged.

    The engine's workers can then all read one copy. Passing the bytes in a call would copy them for each worker.
    """
    if not isinstance(bucket.payload, HostPayload):
        return bucket
    buffer, payload = shared_buffer(HOST.set_device(0), BUCKET_BYTES)
    buffer.numpy()[: bucket.size] = bucket.payload.data
    return replace(bucket, payload=payload)


@functools.cache
def _open_buffer(shared: IpcPayload, device: torch.device) -> Tensor:
    if shared.owner == os.getpid():
        return shared_buffer(device, shared.capacity)[0]
    return PLATFORMS[shared.platform].open_shared(shared.handle, device)


@dataclass(frozen=True)
class IpcTransport:
    """Sends the weights through a shared device buffer to the replica that is colocated with the sending rank."""

    sampler: Remote[Sampler]
    bucket_bytes: int = BUCKET_BYTES
    lane: int = 0
    lanes: int = 1

    def send(self, weights: Weights, device: torch.device) -> None:
        buffer, payload = shared_buffer(device, self.bucket_bytes)
        for chunks, _ in fill_buckets(buffer, weights):
            synchronize(device)
            self.sampler.submit(Sampler.load_bucket, Bucket(chunks, payload, self.lane, self.lanes)).result()


@dataclass(frozen=True)
class BroadcastPayload:
    """Identifies one member of the broadcast group.

    Member 0 is the sending rank. The other members are one device from each replica: the device with index `lane`.
    """

    rendezvous: Rendezvous
    members: int
    lane: int = 0
    member: int = 0

    def receive(self, size: int, device: torch.device) -> Tensor:
        return self.broadcast(torch.empty(size, dtype=torch.uint8, device=device))

    def broadcast(self, data: Tensor) -> Tensor:
        """Sends `data` if this is member 0, and otherwise receives into it."""
        PLATFORMS[data.device.type].set_device(data.device.index)
        _join_group(self, data.device.type).broadcast([data]).wait()
        synchronize(data.device)
        return data


@functools.cache
def _join_group(payload: BroadcastPayload, platform: str) -> Any:
    store = dist.PrefixStore(f"weights-{payload.lane}", payload.rendezvous.connect())
    return PLATFORMS[platform].make_group(store, payload.member, payload.members, RENDEZVOUS_TIMEOUT)


@dataclass(frozen=True)
class BroadcastTransport:
    """Broadcasts the weights to replicas that are not colocated with the learner."""

    samplers: Sequence[Remote[Sampler]]
    rendezvous: Rendezvous
    bucket_bytes: int = BUCKET_BYTES
    lane: int = 0
    lanes: int = 1

    def send(self, weights: Weights, device: torch.device) -> None:
        sender = BroadcastPayload(self.rendezvous, len(self.samplers) + 1, self.lane)
        # The broadcast would hang if a replica failed. So it runs on a second thread, which leaves the calling thread
        # free to raise the replica's error.
        thread = ThreadPoolExecutor(1, "broadcast")
        for chunks, data in fill_buckets(torch.empty(self.bucket_bytes, dtype=torch.uint8, device=device), weights):
            synchronize(device)
            loading = [
                sampler.submit(
                    Sampler.load_bucket, Bucket(chunks, replace(sender, member=member), self.lane, self.lanes)
                )
                for member, sampler in enumerate(self.samplers, 1)
            ]
            _wait_all([*loading, thread.submit(sender.broadcast, data)])
        thread.shutdown()


def _wait_all(calls: Sequence[Future[Any]]) -> None:
    """Waits for all the calls, but raises as soon as one of them fails."""
    done = wait(calls, return_when=FIRST_EXCEPTION).done
    for call in calls:
        if call in done:
            call.result()
