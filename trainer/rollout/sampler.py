"""The interface that a generation backend implements for one replica."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from trainer.distributed.weight_buckets import Bucket
from trainer.image_refs import Images, content_key
from trainer.types import Experts, Finish, Ints, Sampling

NO_VERSION = -1
"""A sampler's version before it gets its first weights, and while it sleeps or loads new ones."""


@dataclass(frozen=True)
class Request:
    token_ids: Ints
    """The prompt, followed by the response so far."""
    max_new_tokens: int
    sampling: Sampling
    seed: int
    """The episode's seed. Together with a token's position, it determines the random draw for that token."""
    images: Images = ()
    priority: int = 0
    """If requests have to queue, the engine may serve the requests with lower values first."""
    recorded_experts: int = 0
    """For MoE router replay: the number of leading tokens whose expert choices the caller already has."""

    @property
    def key(self) -> bytes:
        """A key that is equal for requests with the same tokens and images."""
        return content_key(self.token_ids, self.images)


@dataclass(frozen=True)
class Completion:
    """The tokens that a sampler generated for one request, all with the same version of the weights."""

    token_ids: Sequence[int]
    """The new tokens, including the end token if one was sampled."""
    log_probs: Sequence[float]
    version: int
    finish: Finish | None
    """Why generation ended, or None if it was interrupted."""
    experts: Experts | None = None
    """For MoE router replay: each token's expert choices, from index `Request.recorded_experts` on.

    The last token has no entry, because the model has not read it yet.
    """

    def __post_init__(self) -> None:
        """Packs the lists into arrays in the sampler's process, so that the controller does no work per token."""
        object.__setattr__(self, "token_ids", array("i", self.token_ids))
        object.__setattr__(self, "log_probs", array("f", self.log_probs))


@dataclass(frozen=True)
class UpdateAck:
    """A replica's report of the weights that it holds after an update."""

    version: int
    checksums: dict[str, list[int]]
    """The checksum of each shard, for each requested tensor that the replica holds."""


@dataclass(frozen=True)
class ReplicaNodes:
    """Describes a multi-node replica to one of its nodes.

    `count` is the number of nodes, and `index` is this node's index. Node 0 listens at `ip` and `port`.
    """

    count: int
    index: int
    ip: str
    port: int


class Sampler(Protocol):
    """One replica of a generation engine.

    It is created as `CLASS(config, platform, devices, end_tokens, is_frozen=False)`, in `trainer/backends/launch.py`. A
    frozen replica reads its weights from the model's files, and never sleeps or gets new weights. A replica that spans
    several nodes also gets a `ReplicaNodes` argument. An engine can span nodes only if its `EngineSpec` sets
    `follower`.

    A weight update calls `begin_update`, then `load_bucket` for each bucket, and then `finish_update`.
    """

    async def generate(self, request: Request) -> Completion: ...

    async def describe_limits(self) -> str:
        """Returns a sentence for the log about how much the replica can generate at once."""

    async def interrupt(self) -> None:
        """Ends every running or queued request at once. Each request returns the tokens that it has so far."""

    async def sleep(self) -> None:
        """Frees the device's memory for the learner. The weights may be lost. The next update wakes the replica."""

    async def begin_update(self) -> None:
        """Prepares to load weights. After `sleep`, it reallocates their memory, but not yet the KV cache.

        No request may be running.
        """

    async def load_bucket(self, bucket: Bucket) -> None: ...

    async def finish_update(self, version: int, checked_names: Sequence[str]) -> UpdateAck:
        """Drops whatever was cached under the old weights, and makes the replica ready to generate."""

    async def close(self) -> None: ...
