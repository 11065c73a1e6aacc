"""The mapping's lines for verl's trainers that sample while they train."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from runner.verl.derived import HYBRID, TRAINER, V1_ASYNC, V1_MODE
from runner.verl.lines import AnyBut, Line, Near, Noted, Unusable

USUAL_NODE_DEVICES = 8

STALENESS, PARTIAL = "async_training.staleness_threshold", "async_training.partial_rollout"
TOTAL_PROMPTS, MINI_BATCH = "rollout.total_rollout_steps", "actor_rollout_ref.actor.ppo_mini_batch_size"
SYNC_SIZES = ("async_training.trigger_parameter_sync_step", "async_training.require_batches", MINI_BATCH)
SAMPLER_POOL = ("actor_rollout_ref.rollout.nnodes", "actor_rollout_ref.rollout.n_gpus_per_node")
POOLS = (*SAMPLER_POOL, "trainer.nnodes", "trainer.n_gpus_per_node")

SHARES_DEVICES = {TRAINER: ("sync", "colocate_async")}
SPLITS_DEVICES = {TRAINER: AnyBut(*SHARES_DEVICES[TRAINER])}
STREAMS, TAKES_BATCHES = {TRAINER: ("fully_async",)}, {TRAINER: AnyBut("fully_async")}

Batches = Annotated[FiniteFloat, Field(ge=0)]


def mode_lines() -> Iterator[Line]:
    yield Line("trainer.mode", V1_MODE, HYBRID, TRAINER, by=_mode, when=TAKES_BATCHES)
    for name in V1_ASYNC:
        yield Line("trainer.max_lag", f"trainer.v1.{name}.num_warmup_batches", by=_lead, when={TRAINER: (name,)})
    yield Line("trainer.mode", STALENESS, PARTIAL, HYBRID, by=_streamed_mode, when=STREAMS)
    yield Line("trainer.max_lag", STALENESS, PARTIAL, by=_streamed_lag, when=STREAMS)
    yield Line("trainer.prompts_per_step", *SYNC_SIZES, by=_prompts_per_sync, when=STREAMS)
    yield Line("trainer.prompts_per_update", MINI_BATCH, when=STREAMS)
    yield Line("trainer.steps", TOTAL_PROMPTS, *SYNC_SIZES, by=_syncs, when=STREAMS)
    yield Line("trainer.data_epochs", "trainer.total_epochs", when=STREAMS | {TOTAL_PROMPTS: (None,)})
    yield Line("resources.nodes", *POOLS, by=_nodes, when=SPLITS_DEVICES)
    yield Line("resources.devices_per_node", *POOLS, by=_node_devices, when=SPLITS_DEVICES)
    yield Line("rollout.devices", *SAMPLER_POOL, by=_pool_devices, when=SPLITS_DEVICES)


def _mode(_stated: Literal["sync", "colocate_async", "separate_async"], _is_hybrid: bool, trainer: str) -> str:
    """The first two are taken so that they are checked, and reported as carried."""
    return "async" if trainer in V1_ASYNC else trainer


def _lead(batches: Batches) -> Near:
    return Near(
        max(math.ceil(batches), 1),
        "verl samples this far ahead, and trains on the groups that finish first. Baton keeps the prompts' order, and "
        "waits for a response that would pass trainer.max_lag; raise that to wait less",
    )


def _streamed_mode(staleness: Batches, resumes: bool, _is_hybrid: bool = False) -> str:
    return "sync" if not staleness else "async" if resumes or staleness > 1 else "one_step_off"


def _streamed_lag(staleness: Batches, resumes: bool) -> Near | None:
    if not staleness:
        return None
    return Near(
        math.ceil(staleness) if _streamed_mode(staleness, resumes) == "async" else None,
        "verl bounds the share of stale samples, and trains on the groups that finish first. Baton keeps the prompts' "
        "order, and bounds each token's lag in whole steps; see trainer.mode and trainer.max_lag",
    )


def _prompts_per_sync(fetches: PositiveInt, mini_batches: PositiveInt, prompts: PositiveInt) -> Noted:
    note = "a step of Baton's is all that verl trains on between two weight syncs; check the keys that count steps"
    return Noted(fetches * mini_batches * prompts, note)


def _syncs(total: int | None, fetches: PositiveInt, mini_batches: PositiveInt, prompts: PositiveInt) -> int | None:
    if total is None:
        return None
    if total < (step := fetches * mini_batches * prompts):
        raise Unusable(f"{total} prompts don't fill one step of {step}")
    return total // step


def _pool_devices(nodes: NonNegativeInt, devices: PositiveInt) -> int:
    """The experimental trainers give the samplers one node by default."""
    return (nodes or 1) * devices


def _node_devices(sampler_nodes: NonNegativeInt, samplers: PositiveInt, nodes: PositiveInt, own: PositiveInt) -> int:
    """verl's two pools may lie on the same nodes, and a recipe doesn't say whether they do."""
    if (sampler_nodes or 1) == nodes and samplers + own <= USUAL_NODE_DEVICES:
        return samplers + own
    return math.gcd(_pool_devices(sampler_nodes, samplers) + nodes * own, max(samplers, own))


def _nodes(sampler_nodes: NonNegativeInt, samplers: PositiveInt, nodes: PositiveInt, own: PositiveInt) -> Noted:
    total = _pool_devices(sampler_nodes, samplers) + nodes * own
    size = _node_devices(sampler_nodes, samplers, nodes, own)
    return Noted(total // size, f"the learner's and the samplers' {total} devices are asked for as nodes of {size}")
