"""Assigns a job's devices to the learner's ranks and the sampler replicas."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from hardware import Platform
from trainer.config import Config
from trainer.config.engines import ENGINES, NATIVE, EngineSpec, choose_engine
from trainer.config.trainer import TrainerConfig
from trainer.errors import BadInput, ErrorCollector


class DeviceId(NamedTuple):
    node: int
    device: int
    """The device's index among the devices that the job has on its node."""


@dataclass(frozen=True)
class Placement:
    engine: EngineSpec
    learner: list[DeviceId]
    """The device of each learner rank."""
    replicas: list[list[DeviceId]]
    """The devices of each sampler replica. The list is empty if the run has no samplers."""
    judge_engine: EngineSpec | None = None
    judges: Sequence[list[DeviceId]] = ()
    """The devices of each replica of `reward.judge`."""

    @property
    def is_colocated(self) -> bool:
        """Whether the samplers are colocated with the learner. This is also true if the run has no samplers."""
        return not self.replicas or self.replicas[0][0] in self.learner

    @property
    def shares_workers(self) -> bool:
        """Whether each replica runs in its learner rank's process, which saves a process and a device context."""
        return self.is_colocated and not self.engine.needs_own_process

    @property
    def needs_ray(self) -> bool:
        has_judge_process = self.judge_engine is not None and (
            self.judge_engine.needs_own_process or self.judges[0][0] not in self.learner
        )
        return not self.shares_workers or len(self.learner) > 1 or has_judge_process


def place(
    config: Config, platform: Platform, nodes: int, devices_per_node: int, engine: EngineSpec | None = None
) -> Placement:
    """Assigns the devices, or raises `BadInput` if the parallel sizes don't fit them.

    The learner gets the first devices. Samplers that are not colocated get the next ones, and a judge that is not
    colocated gets the last ones. A caller that doesn't know the model yet passes no `engine`. The engine is then chosen
    from `rollout.engine` and the platform.
    """
    engine = engine or choose_engine(config.rollout.engine, platform.is_accelerator)
    devices = [DeviceId(node, device) for node in range(nodes) for device in range(devices_per_node)]
    if (judge := config.reward.judge).path is None:
        return _place_policy(config, platform, devices, devices_per_node, engine)
    if (count := 0 if judge.devices == "shared" else judge.devices) >= len(devices):
        raise BadInput(f"reward.judge.devices: {count} of the job's {len(devices)} devices leaves none for the policy")
    placement = _place_policy(config, platform, devices[: len(devices) - count], devices_per_node, engine)
    sampling = [device for replica in placement.replicas for device in replica]
    judging, size = devices[-count:] if count else sampling or placement.learner, judge.tensor_parallel
    judge_engine = choose_engine(config.judge_engine, platform.is_accelerator)
    replicas = [judging[first : first + size] for first in range(0, len(judging), size)]
    if size > 1 and not judge_engine.supports_tensor_parallel:
        raise BadInput(f"reward.judge.tensor_parallel: {judge_engine.title} can't be split; set it to 1")
    if any(len(replica) < size or replica[0].node != replica[-1].node for replica in replicas):
        raise BadInput(f"reward.judge.tensor_parallel: {size} does not divide the judge's devices on each node")
    return replace(placement, judge_engine=judge_engine, judges=replicas)


def layout_errors(options: TrainerConfig, ranks: int) -> Iterator[str]:
    """Yields a message for each parallel size that doesn't fit a learner with `ranks` devices."""
    shards, tensor, experts = options.shard_devices or ranks, options.tensor_parallel, options.expert_parallel
    for key, size in (("shard_devices", shards), ("sequence_parallel", options.sequence_parallel)):
        if ranks % size:
            yield f"trainer.{key}: {size} does not divide the learner's {ranks} devices"
    for key, size in (("tensor_parallel", tensor), ("expert_parallel", experts)):
        if shards % size:
            yield f"trainer.{key}: {size} does not divide the {shards} devices that the learner is sharded over"
    if min(tensor, options.sequence_parallel) > 1 and ranks % (tensor * options.sequence_parallel):
        yield f"trainer.tensor_parallel: its product with trainer.sequence_parallel must divide {ranks} learner ranks"
    if experts > 1 and experts % tensor:
        yield f"trainer.expert_parallel: {experts} is not a multiple of trainer.tensor_parallel, {tensor}"


def weight_lanes(config: Config, ranks: int) -> int:
    """Returns how many of the learner's `ranks` send weights to a replica at once.

    Each sending rank is called a lane. With several lanes, each rank sends to just one of the replica's devices. It
    leaves out the experts that belong to the replica's other devices.
    """
    rollout = config.rollout
    is_plain = rollout.weight_transfer == "direct" and rollout.weight_precision == "auto" and not config.model.lora.rank
    return rollout.tensor_parallel if rollout.expert_parallel and is_plain and ranks >= rollout.tensor_parallel else 1


def devices_by_node(replica: Sequence[DeviceId]) -> list[list[DeviceId]]:
    return [list(devices) for _, devices in groupby(replica, key=lambda device_id: device_id.node)]


def _place_policy(
    config: Config, platform: Platform, devices: list[DeviceId], devices_per_node: int, engine: EngineSpec
) -> Placement:
    """Divides `devices` between the learner and the samplers. The judge's own devices are not in `devices`."""
    rollout = config.rollout
    sampler_count = len(devices) if rollout.devices == "shared" else rollout.devices
    tp_size, errors = rollout.tensor_parallel, ErrorCollector()
    if rollout.devices != "shared" and sampler_count >= len(devices):
        errors.add(f"rollout.devices: {sampler_count} of the job's {len(devices)} devices leaves none for the learner")
    if platform.name not in engine.platforms:
        errors.add(f"rollout.engine: Baton doesn't run {engine.title} on {platform.name}; set it to auto")
    if tp_size > 1 and not engine.supports_tensor_parallel:
        others = " or ".join(other.name for other in ENGINES.values() if other.supports_tensor_parallel)
        errors.add(f"rollout.tensor_parallel: {engine.title} can't be split; set it to 1, or rollout.engine={others}")
    elif devices_per_node % tp_size and (engine.follower is None or tp_size % devices_per_node):
        whole = ", and is not a multiple of that number" if engine.follower else ""
        errors.add(
            f"rollout.tensor_parallel: {tp_size} does not divide the {devices_per_node} devices of a node{whole}"
        )
    elif len(devices) % min(tp_size, devices_per_node):
        errors.add(f"rollout.tensor_parallel: {tp_size} does not divide reward.judge.devices")
    elif sampler_count % tp_size:
        whose = (
            f"the job's {len(devices)} devices" if rollout.devices == "shared" else f"rollout.devices, {sampler_count}"
        )
        errors.add(f"rollout.tensor_parallel: {tp_size} does not divide {whose}")
    for other in ENGINES.values():
        if choose_engine(rollout.engine) is not other and rollout.engine_options(other):
            errors.add(
                f"rollout.{other.name}: does nothing with rollout.engine={engine.name}; remove it, or set it to null"
            )
    sampling = devices[-sampler_count:]
    learner = devices if rollout.devices == "shared" else devices[:-sampler_count]
    errors.add(*layout_errors(config.trainer, len(learner)) if learner else ())
    if config.trainer.liger and not platform.is_accelerator:
        errors.add("trainer.liger: Liger's kernels need an accelerator; set it to false")
    needs_samplers = not config.is_supervised or config.validation.has_inline_sets
    if not needs_samplers and rollout.devices != "shared":
        errors.add("rollout.devices: supervised training without validation.sets has no samplers; set it to colocated")
    errors.raise_any()
    if not needs_samplers:
        return Placement(NATIVE, learner, [])
    return Placement(engine, learner, [sampling[first : first + tp_size] for first in range(0, sampler_count, tp_size)])
