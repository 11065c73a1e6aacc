"""All the samplers as one: balances requests over them, and proves that they hold the newest weights."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence

from trainer.errors import RunError
from trainer.rollout.sampler import NO_VERSION, Completion, Receipt, Request, Sampler
from trainer.stop import Heartbeat
from trainer.weights import Route
from trainer.workers import Remote, gather

SendWeights = Callable[[Mapping[int, Route]], Awaitable[dict[str, int]]]

log = logging.getLogger(__name__)


class Replicas:
    def __init__(
        self,
        samplers: Sequence[Remote[Sampler]],
        routes: Mapping[int, Route],
        share_devices: bool,
        heartbeat: Heartbeat,
    ) -> None:
        self.version = NO_VERSION
        self.tokens_generated = 0
        self._samplers = samplers
        self._routes = routes
        self._share_devices = share_devices
        self._heartbeat = heartbeat
        self._requests = [0] * len(samplers)

    async def generate(self, request: Request) -> Completion:
        assert self.version != NO_VERSION
        index = min(range(len(self._samplers)), key=self._requests.__getitem__)
        self._requests[index] += 1
        try:
            completion = await self._samplers[index].call(Sampler.generate, request)
        finally:
            self._requests[index] -= 1
        self._require_version(self._samplers[index], completion.version, self.version)
        if completion.token_ids and not self.tokens_generated:
            log.info("The first tokens are back.")
        self.tokens_generated += len(completion.token_ids)
        self._heartbeat.beat()
        return completion

    async def drain(self) -> None:
        """Interrupts until no request is out; one that is still on its way misses the first interrupt."""
        while any(self._requests):
            await gather(sampler.call(Sampler.interrupt) for sampler in self._samplers)
            await asyncio.sleep(0.01)

    async def make_room(self) -> None:
        """For the learner, where it shares their devices."""
        if self._share_devices:
            self.version = NO_VERSION
            await gather(sampler.call(Sampler.sleep) for sampler in self._samplers)

    async def publish(self, version: int, send_weights: SendWeights) -> None:
        await gather(sampler.call(Sampler.begin_update) for sampler in self._samplers)
        checksums = await send_weights(self._routes)
        names = list(checksums)
        receipts = await gather(sampler.call(Sampler.finish_update, version, names) for sampler in self._samplers)
        for sampler, receipt in zip(self._samplers, receipts, strict=True):
            self._require_version(sampler, receipt.version, version)
            self._require_checksums(sampler, receipt, checksums)
        self.version = version

    @staticmethod
    def _require_version(sampler: Remote[Sampler], found: int, wanted: int) -> None:
        if found != wanted:
            raise RunError(f"{sampler.worker.label} has version {found} of the weights instead of version {wanted}")

    @staticmethod
    def _require_checksums(sampler: Remote[Sampler], receipt: Receipt, wanted: dict[str, int]) -> None:
        label = sampler.worker.label
        if not receipt.checksums:
            raise RunError(f"{label} knows none of {', '.join(wanted)}, so its weights can't be verified")
        for name, shards in receipt.checksums.items():
            # Under tensor parallelism a tensor is either split or repeated.
            if sum(shards) != wanted[name] and set(shards) != {wanted[name]}:
                raise RunError(
                    f"{label} holds stale or damaged weights: after the update to version {receipt.version}, "
                    f"the checksum of {name} is not the learner's"
                )
