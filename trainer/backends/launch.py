"""Starts the learner ranks and the sampler replicas, as threads of this process or as Ray actors."""

import asyncio
import contextlib
import copy
import functools
import importlib.util
import logging
import pkgutil
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hardware import Platform
from hardware.platform import NodeInfo
from trainer.backends.fsdp.engine import FsdpEngine
from trainer.backends.fsdp.rank_context import RankContext
from trainer.backends.fsdp.value_heads import CriticEngine, RewardModelEngine
from trainer.config import Config
from trainer.config.engines import NATIVE, EngineSpec
from trainer.config.packages import package_errors
from trainer.config.placement import DeviceId, Placement, devices_by_node, place, weight_lanes
from trainer.data import load_tokenizer
from trainer.data.end_tokens import find_end_tokens
from trainer.distributed.rendezvous import Ports, Rendezvous, open_rendezvous
from trainer.distributed.rpc import Remote, ThreadWorker, Worker, create, gather
from trainer.envs.workers.fork_server import start_fork_server
from trainer.envs.workers.pool import WorkerPool
from trainer.errors import BadInput
from trainer.learner.engine import TrainEngine
from trainer.learner.engine_group import EngineGroup
from trainer.learner.models import Models
from trainer.models.engine_choice import engine_for
from trainer.models.files import ModelFiles
from trainer.models.judge import judge_config
from trainer.models.memory import with_memory_utilization, with_recomputed_layers
from trainer.models.paths import describe_paths
from trainer.rollout.judge import ServedJudge
from trainer.rollout.sampler import ReplicaNodes, Sampler
from trainer.rollout.sampler_group import SamplerGroup
from trainer.rollout.weight_sync import plan_transports
from trainer.run.identity import package_versions
from trainer.startup.node_checks import require_engine_memory, require_usable_nodes, smallest_device_bytes
from trainer.system.stop import Heartbeat, StopRequest

InspectNodes = Callable[[], dict[str, NodeInfo]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClusterSpec:
    """The devices that a run has. Without `ray_address`, a run that needs Ray starts its own local cluster."""

    platform: Platform
    nodes: int
    devices_per_node: int
    ray_address: str | None = None


@dataclass(frozen=True)
class OtherNodes:
    """One worker on each node except the controller's, so that more processes can be started on those nodes."""

    workers: Sequence[Worker] = ()
    controller_ip: str = ""

    async def add_to(self, pool: WorkerPool | None) -> None:
        """Lets the pool of processes for tools and agents run episodes on these nodes too."""
        if pool and self.workers:
            starts = [functools.partial(create, worker, "fork server", start_fork_server) for worker in self.workers]
            await pool.add_nodes(self.controller_ip, starts)


@dataclass(frozen=True)
class Engines:
    """The running models and samplers."""

    models: Models
    replicas: SamplerGroup
    judge: ServedJudge | None = None
    other_nodes: OtherNodes = OtherNodes()

    async def load(self, checkpoint: Path, with_critic: bool = False) -> None:
        """Loads a checkpoint into the models.

        Colocated samplers sleep first, because loading moves offloaded state back to the device and needs the memory
        that the samplers hold.
        """
        await self.replicas.sleep()
        await self.models.load(checkpoint, with_critic)


@dataclass(frozen=True)
class WorkerGroup:
    """The workers of a run, one for each learner rank and each sampler replica, before any model is loaded."""

    placement: Placement
    ranks: list[Worker]
    rank_contexts: list[RankContext]
    replicas: list[Worker]
    rendezvous: Rendezvous | None
    inspect_nodes: InspectNodes
    judges: list[Worker]
    followers: list[list[Worker]]
    """For each replica that spans nodes, one worker on each node but the first. Other replicas have an empty list."""
    other_nodes: OtherNodes = OtherNodes()
    node_ips: Sequence[str] = ()


@dataclass(frozen=True)
class WorkerLauncher:
    """Starts the workers, and loads the models and samplers into them."""

    config: Config
    cluster: ClusterSpec
    end_tokens: frozenset[int]
    heartbeat: Heartbeat
    stop: StopRequest
    for_training: bool = True
    with_samplers: bool = True
    with_learner: bool = True

    @contextlib.asynccontextmanager
    async def engines(self) -> AsyncIterator[Engines]:
        """Starts all the models and samplers that the config needs. A stop request cancels the start-up."""
        with self.worker_group(engine_for(self.config, self.cluster.platform)) as worker_group:
            engines = await self.stop.cancel_on_stop(self._start(worker_group))
            yield replace(engines, other_nodes=worker_group.other_nodes)

    @contextlib.asynccontextmanager
    async def samplers(self) -> AsyncIterator[tuple[SamplerGroup, ServedJudge | None, OtherNodes]]:
        """Starts only the samplers and any judge. The samplers get their weights from the controller."""
        with replace(self, with_learner=False).worker_group(engine_for(self.config, self.cluster.platform)) as workers:
            yield (*await self.stop.cancel_on_stop(self._start_without_learner(workers)), workers.other_nodes)

    @contextlib.contextmanager
    def worker_group(self, engine: EngineSpec | None = None) -> Iterator[WorkerGroup]:
        """Starts workers that hold no model yet, and connects to Ray if the placement needs it.

        The placement of workers on devices depends on the generation engine. If `engine` is None, the engine is taken
        from `rollout.engine`, without considering the model.
        """
        cluster = self.cluster
        placement = place(self.config, cluster.platform, cluster.nodes, cluster.devices_per_node, engine)
        if not self.with_samplers:
            placement = Placement(NATIVE, placement.learner, [])
        engine = placement.engine
        for key, used in (("rollout.engine", engine), ("reward.judge.engine", placement.judge_engine)):
            if used and used.package and importlib.util.find_spec(used.package) is None:
                raise BadInput(f"{key}: {sys.executable} has no {used.title}; install it, or set {key}=torch")
        if errors := list(package_errors(self.config, engine, package_versions())):
            raise BadInput(*errors)
        samplers = f"{engine.name} samplers (replicas: {len(placement.replicas)})"
        if self.with_learner:
            where = "shared" if placement.is_colocated else "separate"
            learner = f"the learner (ranks: {len(placement.learner)})"
            log.info("Starting %s and %s on %s %s devices.", learner, samplers, where, cluster.platform.name)
        else:
            log.info("Starting %s on %s devices.", samplers, cluster.platform.name)
        if not placement.needs_ray:
            yield self._spawn_workers(
                placement,
                lambda role, device_id: ThreadWorker(role),
                None,
                lambda: {socket.gethostname(): cluster.platform.inspect_node()},
            )
            return
        from trainer.backends import ray_workers

        devices = cluster.nodes * cluster.devices_per_node
        with contextlib.ExitStack() as stack:
            address = cluster.ray_address or stack.enter_context(
                ray_workers.private_cluster(cluster.platform, devices, self.stop)
            )
            nodes = stack.enter_context(ray_workers.connect(address, cluster.platform, devices))
            rendezvous = stack.enter_context(open_rendezvous(nodes[0].ip if len(nodes) > 1 else None))
            by_node: dict[int, Worker] = {}

            def spawn(role: str, device_id: DeviceId) -> Worker:
                worker = ray_workers.RayWorker(role, nodes[device_id.node])
                by_node.setdefault(device_id.node, worker)
                return worker

            inspect_nodes = functools.partial(ray_workers.inspect_nodes, cluster.platform, nodes)
            workers = self._spawn_workers(placement, spawn, rendezvous, inspect_nodes)
            others = OtherNodes([worker for node, worker in by_node.items() if node], nodes[0].ip)
            yield replace(workers, other_nodes=others, node_ips=[node.ip for node in nodes])

    async def check_nodes(self, worker_group: WorkerGroup) -> dict[str, NodeInfo]:
        """Returns each node's `NodeInfo`, and raises if a node can't run this job. CPU nodes are not checked."""
        nodes = await asyncio.to_thread(worker_group.inspect_nodes) if self.cluster.platform.is_accelerator else {}
        require_usable_nodes(self.config, worker_group.placement, nodes)
        return nodes

    async def start_model(
        self,
        worker_group: WorkerGroup,
        name: str,
        engine_class: type[FsdpEngine] = FsdpEngine,
        config: Config | None = None,
    ) -> EngineGroup:
        """Loads one model on all learner ranks, under a `name` that is unique among the models."""
        config, trainable = config or self.config, self.for_training and name in ("policy", "critic")
        engines: list[Remote[TrainEngine]] = await gather(
            create(worker, name, engine_class, config, rank_context, trainable, self.heartbeat)
            for worker, rank_context in zip(worker_group.ranks, worker_group.rank_contexts, strict=True)
        )
        model = EngineGroup.of(engines, config)
        await model.release_memory()
        self.heartbeat.beat()
        return model

    async def _start_models(self, worker_group: WorkerGroup) -> Models:
        """Loads the policy and the auxiliary models: reward model, reference, critic and teachers."""
        log.info("%s", "\n".join(describe_paths(self.config, worker_group.placement.engine)))
        config, policy = self.config, await self.start_model(worker_group, "policy")
        models = Models(policy)
        if config.reward.model.path:
            scorer = config.for_aux_model(config.reward.model, sequence_parallel=1, compile=False, liger=False)
            models = replace(
                models, reward_model=await self.start_model(worker_group, "reward", RewardModelEngine, scorer)
            )
        if not self.for_training:
            return models
        if config.has_reference:
            reference = (
                policy.without_adapter() if config.model.lora.rank else await self.start_model(worker_group, "start")
            )
            models = replace(models, reference=reference)
        if config.has_critic:
            critic = await self.start_model(worker_group, "critic", CriticEngine, config.for_aux_model(config.critic))
            models = replace(models, critic=critic)
        teachers = {
            str(teacher.path): config.for_aux_model(teacher) for teacher in config.distillation.teachers.values()
        }
        started = {
            folder: await self.start_model(worker_group, folder, config=teacher) for folder, teacher in teachers.items()
        }
        return replace(models, teachers=started)

    async def start_samplers(self, worker_group: WorkerGroup) -> SamplerGroup:
        """Starts the sampler replicas, and plans how weights will reach them."""
        config, placement = self.config, worker_group.placement
        if not placement.replicas:
            return SamplerGroup.none()
        samplers = await gather(self._start_replica(worker_group, index) for index in range(len(placement.replicas)))
        for limits in dict.fromkeys(await gather(sampler.call(Sampler.describe_limits) for sampler in samplers)):
            log.info("%s", limits)
        self.heartbeat.beat()
        through_host, lanes = config.rollout.weight_transfer == "host", weight_lanes(config, len(placement.learner))
        transports = plan_transports(samplers, placement, worker_group.rendezvous, through_host, lanes)
        return SamplerGroup(samplers, transports, placement.is_colocated, self.heartbeat)

    async def _start_replica(self, worker_group: WorkerGroup, index: int) -> Remote[Sampler]:
        """Starts one sampler replica.

        If the replica spans nodes, each node but the first gets a follower: a process that runs the engine's workers on
        that node.
        """
        engine, worker = worker_group.placement.engine, worker_group.replicas[index]
        parts, factory = devices_by_node(worker_group.placement.replicas[index]), pkgutil.resolve_name(engine.sampler)
        first, *others = ((self.config, self.cluster.platform, [slot.device for slot in part]) for part in parts)
        if not others:
            return await create(worker, "sampler", factory, *first, self.end_tokens)
        port = await (await create(worker, "ports", Ports)).call(Ports.find_free)
        nodes = ReplicaNodes(len(parts), 0, worker_group.node_ips[parts[0][0].node], port)
        follower = pkgutil.resolve_name(str(engine.follower))
        starts = [create(worker, "sampler", factory, *first, self.end_tokens, False, nodes)] + [
            create(other, "follower", follower, *arguments, replace(nodes, index=number))
            for number, (other, arguments) in enumerate(zip(worker_group.followers[index], others, strict=True), 1)
        ]
        return (await gather(starts))[0]

    async def _start_judge(self, worker_group: WorkerGroup) -> ServedJudge | None:
        placement, platform = worker_group.placement, self.cluster.platform
        if placement.judge_engine is None:
            return None
        config, factory = (
            judge_config(self.config, platform.is_accelerator),
            pkgutil.resolve_name(placement.judge_engine.sampler),
        )
        log.info("Starting the judge on %s (replicas: %d).", placement.judge_engine.title, len(placement.judges))
        tokenizer = load_tokenizer(config.model)
        end_tokens = find_end_tokens(ModelFiles(config.model.path), tokenizer)
        replicas = await gather(
            create(worker, "judge", factory, config, platform, [slot.device for slot in slots], end_tokens, True)
            for worker, slots in zip(worker_group.judges, placement.judges, strict=True)
        )
        self.heartbeat.beat()
        return ServedJudge(config, tokenizer, end_tokens, replicas, self.heartbeat)

    def _spawn_workers(
        self,
        placement: Placement,
        spawn: Callable[[str, DeviceId], Worker],
        rendezvous: Rendezvous | None,
        inspect_nodes: InspectNodes,
    ) -> WorkerGroup:
        learner_devices = list(enumerate(placement.learner if self.with_learner or placement.shares_workers else ()))
        ranks = [spawn(f"learner rank {rank}", device_id) for rank, device_id in learner_devices]
        rank_contexts = [
            RankContext(self.cluster.platform, device_id.device, rank, len(learner_devices), rendezvous)
            for rank, device_id in learner_devices
        ]
        replicas = [
            _as_sampler(ranks[index]) if placement.shares_workers else spawn(f"sampler {index}", device_ids[0])
            for index, device_ids in enumerate(placement.replicas)
        ]
        judges = [spawn(f"judge {index}", device_ids[0]) for index, device_ids in enumerate(placement.judges)]
        followers = [
            [spawn(f"sampler {index}, part {part}", ids[0]) for part, ids in enumerate(devices_by_node(slots)) if part]
            for index, slots in enumerate(placement.replicas)
        ]
        return WorkerGroup(placement, ranks, rank_contexts, replicas, rendezvous, inspect_nodes, judges, followers)

    async def _start_without_learner(self, workers: WorkerGroup) -> tuple[SamplerGroup, ServedJudge | None]:
        placement = replace(workers.placement, learner=[])
        workers = replace(workers, placement=placement)
        require_engine_memory(self.config, placement, await self.check_nodes(workers), is_training=False)
        # Without a learner, `rollout.devices` is overridden so that the samplers take most of the memory and never
        # sleep, as on dedicated devices. With a judge, it is set to colocated, which leaves memory for the judge.
        devices = "shared" if placement.judges else sum(map(len, placement.replicas))
        rollout = self.config.rollout.model_copy(update={"devices": devices, "weight_transfer": "host"})
        judge = await self._start_judge(workers)
        launcher = replace(self, config=self.config.model_copy(update={"rollout": rollout}))
        return await launcher.start_samplers(workers), judge

    async def _start(self, worker_group: WorkerGroup) -> Engines:
        placement, nodes = worker_group.placement, await self.check_nodes(worker_group)
        require_engine_memory(self.config, placement, nodes, self.for_training)
        capacity = smallest_device_bytes(nodes)
        return await (self.fitted_to(placement, capacity) if capacity else self)._start_all(worker_group)

    def fitted_to(self, placement: Placement, capacity: int) -> "WorkerLauncher":
        """Returns a launcher whose memory settings are filled in for devices of `capacity` bytes.

        Those settings are the engine's memory utilization and the number of layers that the learner recomputes.
        """
        config = with_memory_utilization(self.config, placement, capacity)
        config = with_recomputed_layers(config, placement, capacity) if self.for_training else config
        if config.trainer.recomputed_layers != self.config.trainer.recomputed_layers:
            log.info(
                "The learner has enough memory for trainer.recomputed_layers=%d.", config.trainer.recomputed_layers
            )
        return replace(self, config=config)

    async def _start_all(self, worker_group: WorkerGroup) -> Engines:
        placement = worker_group.placement
        # Models and samplers that share a process or an accelerator start one after the other: loading a model changes
        # the state of its whole process, and vLLM measures the device's free memory as it starts.
        judge = await self._start_judge(worker_group)
        if placement.shares_workers or (placement.is_colocated and self.cluster.platform.is_accelerator):
            return Engines(await self._start_models(worker_group), await self.start_samplers(worker_group), judge)
        starts: list[Awaitable[Any]] = [self._start_models(worker_group), self.start_samplers(worker_group)]
        models, samplers = await gather(starts)
        return Engines(models, samplers, judge)


def _as_sampler(rank: Worker) -> Worker:
    """Returns a learner rank's worker with a sampler's label, for a replica that runs in the rank's process.

    The replica's errors then name the sampler instead of the rank.
    """
    worker = copy.copy(rank)
    worker.label = rank.label.replace("learner rank", "sampler", 1)
    return worker
