"""Starts the learner's ranks and the samplers' replicas, as threads here or as Ray actors."""

import contextlib
import importlib.util
import logging
import sys
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from hardware import Platform
from trainer.backends.fsdp import FsdpEngine
from trainer.backends.seat import Seat
from trainer.backends.torch_sampler import TorchSampler
from trainer.backends.vllm_sampler import VllmSampler
from trainer.config import Config
from trainer.errors import BadInput
from trainer.learner.engine import TrainEngine
from trainer.learner.ranks import Ranks
from trainer.placement import Placement, Slot, place
from trainer.rendezvous import Rendezvous, open_rendezvous
from trainer.rollout.replicas import Replicas
from trainer.rollout.routes import plan_routes
from trainer.rollout.sampler import Sampler
from trainer.stop import Heartbeat, StopRequest
from trainer.workers import Remote, ThreadWorker, Worker, create, gather

SAMPLERS: dict[str, Callable[..., Sampler]] = {"torch": TorchSampler, "vllm": VllmSampler}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Machines:
    platform: Platform
    nodes: int
    devices_per_node: int
    ray_address: str | None = None


@dataclass(frozen=True)
class Team:
    policy: Ranks
    reference: Ranks | None
    replicas: Replicas


@dataclass(frozen=True)
class Hiring:
    """What every worker is started with."""

    config: Config
    machines: Machines
    end_tokens: frozenset[int]
    heartbeat: Heartbeat
    stop: StopRequest
    for_training: bool = True

    @contextlib.asynccontextmanager
    async def team(self) -> AsyncIterator[Team]:
        machines = self.machines
        placement = place(self.config.rollout, machines.platform, machines.nodes, machines.devices_per_node)
        if placement.engine == "vllm" and importlib.util.find_spec("vllm") is None:
            raise BadInput(f"rollout.engine: {sys.executable} has no vLLM; install it, or set rollout.engine=torch")
        log.info(
            "Starting the learner (ranks: %d) and %s samplers (replicas: %d) on %s %s devices.",
            *(len(placement.learner), placement.engine, len(placement.replicas)),
            *("shared" if placement.is_shared else "separate", machines.platform.name),
        )
        if not placement.needs_ray:
            yield await self.stop.abandoning(self._start(placement, lambda role, slot: ThreadWorker(role), None))
            return
        from trainer.backends import ray_workers

        devices = machines.nodes * machines.devices_per_node
        with contextlib.ExitStack() as stack:
            address = machines.ray_address or stack.enter_context(
                ray_workers.private_cluster(machines.platform, devices, self.stop)
            )
            nodes = stack.enter_context(ray_workers.connect(address, machines.platform, devices))
            rendezvous = stack.enter_context(open_rendezvous(nodes[0].ip if len(nodes) > 1 else None))
            yield await self.stop.abandoning(
                self._start(placement, lambda role, slot: ray_workers.RayWorker(role, nodes[slot.node]), rendezvous)
            )

    async def _start(
        self, placement: Placement, hire: Callable[[str, Slot], Worker], rendezvous: Rendezvous | None
    ) -> Team:
        config, platform = self.config, self.machines.platform
        ranks = [hire(f"learner rank {rank}", slot) for rank, slot in enumerate(placement.learner)]
        replicas = [hire(f"sampler {index}", slots[0]) for index, slots in enumerate(placement.replicas)]
        seats = [
            Seat(platform, slot.device, rank, len(ranks), rendezvous) for rank, slot in enumerate(placement.learner)
        ]
        models: dict[str, Ranks] = {}
        samplers: list[Remote[Sampler]] = []

        async def start_learner() -> None:
            has_reference = self.for_training and config.algorithm.kl.coefficient > 0
            for name in ["policy", *["reference"] * has_reference]:
                trainable = self.for_training and name == "policy"
                engines: list[Remote[TrainEngine]] = await gather(
                    create(worker, name, FsdpEngine, config, seat, trainable, self.heartbeat)
                    for worker, seat in zip(ranks, seats, strict=True)
                )
                models[name] = Ranks(engines, config.trainer.max_tokens_per_device)
                await models[name].release_memory()
                self.heartbeat.beat()

        async def start_samplers() -> None:
            factory = SAMPLERS[placement.engine]
            samplers[:] = await gather(
                create(
                    worker,
                    "sampler",
                    factory,
                    config,
                    platform,
                    [slot.device for slot in slots],
                    self.end_tokens,
                )
                for worker, slots in zip(replicas, placement.replicas, strict=True)
            )
            self.heartbeat.beat()

        # Loading a model changes the state of its whole process, and vLLM measures its device as it starts.
        if not placement.needs_ray or (placement.is_shared and platform.is_accelerator):
            await start_learner()
            await start_samplers()
        else:
            await gather([start_learner(), start_samplers()])
        routes = plan_routes(samplers, placement, rendezvous, config.rollout.weight_transfer == "host")
        return Team(
            models["policy"], models.get("reference"), Replicas(samplers, routes, placement.is_shared, self.heartbeat)
        )
