"""Lists the mapping rules for verl's asynchronous trainers, which generate while they train."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from runner.verl.derived import HYBRID, TRAINER, V1_ASYNC, V1_MODE
from runner.verl.rules import AnyExcept, Approximate, Rule, Unconvertible, WithNote

USUAL_NODE_DEVICES = 8

STALENESS, PARTIAL = "async_training.staleness_threshold", "async_training.partial_rollout"
TOTAL_PROMPTS, MINI_BATCH = "rollout.total_rollout_steps", "actor_rollout_ref.actor.ppo_mini_batch_size"
SYNC_SIZES = ("async_training.trigger_parameter_sync_step", "async_training.require_batches", MINI_BATCH)
SAMPLER_POOL = ("actor_rollout_ref.rollout.nnodes", "actor_rollout_ref.rollout.n_gpus_per_node")
POOLS = (*SAMPLER_POOL, "trainer.nnodes", "trainer.n_gpus_per_node")

COLOCATED = {TRAINER: ("sync", "colocate_async")}
DISAGGREGATED = {TRAINER: AnyExcept(*COLOCATED[TRAINER])}
STREAMING, BATCHED = {TRAINER: ("fully_async",)}, {TRAINER: AnyExcept("fully_async")}

Batches = Annotated[FiniteFloat, Field(ge=0)]


def mode_rules() -> Iterator[Rule]:
    yield Rule("trainer.mode", V1_MODE, HYBRID, TRAINER, convert=_mode, when=BATCHED)
    for name in V1_ASYNC:
        yield Rule(
            "trainer.max_staleness",
            f"trainer.v1.{name}.num_warmup_batches",
            convert=_warmup_staleness,
            when={TRAINER: (name,)},
        )
    yield Rule("trainer.mode", STALENESS, PARTIAL, HYBRID, convert=_fully_async_mode, when=STREAMING)
    yield Rule("trainer.max_staleness", STALENESS, PARTIAL, convert=_fully_async_staleness, when=STREAMING)
    yield Rule("trainer.prompts_per_step", *SYNC_SIZES, convert=_prompts_per_sync, when=STREAMING)
    yield Rule("trainer.prompts_per_update", MINI_BATCH, when=STREAMING)
    yield Rule("trainer.steps", TOTAL_PROMPTS, *SYNC_SIZES, convert=_sync_count, when=STREAMING)
    yield Rule("trainer.data_epochs", "trainer.total_epochs", when=STREAMING | {TOTAL_PROMPTS: (None,)})
    yield Rule("resources.nodes", *POOLS, convert=_nodes, when=DISAGGREGATED)
    yield Rule("resources.devices_per_node", *POOLS, convert=_node_devices, when=DISAGGREGATED)
    yield Rule("rollout.devices", *SAMPLER_POOL, convert=_pool_devices, when=DISAGGREGATED)


def _mode(_v1_mode: Literal["sync", "colocate_async", "separate_async"], _is_hybrid: bool, trainer: str) -> str:
    """Returns `trainer.mode`.

    The first two arguments are unused. The rule lists their keys as sources only so that the values get validated, and
    the report shows the keys as converted.
    """
    return "async" if trainer in V1_ASYNC else trainer


def _warmup_staleness(batches: Batches) -> Approximate:
    return Approximate(
        max(math.ceil(batches), 1),
        "verl samples this many batches ahead, and trains on the groups that finish first. Baton keeps the prompts' "
        "order, and waits for a response that would exceed trainer.max_staleness; raise that limit to wait less",
    )


def _fully_async_mode(staleness: Batches, partial_rollout: bool, _is_hybrid: bool = False) -> str:
    return "sync" if not staleness else "async" if partial_rollout or staleness > 1 else "one_step_off"


def _fully_async_staleness(staleness: Batches, partial_rollout: bool) -> Approximate | None:
    if not staleness:
        return None
    return Approximate(
        math.ceil(staleness) if _fully_async_mode(staleness, partial_rollout) == "async" else None,
        "verl bounds the share of stale samples, and trains on the groups that finish first. Baton keeps the prompts' "
        "order, and bounds each token's staleness in whole steps; see trainer.mode and trainer.max_staleness",
    )


def _prompts_per_sync(fetches: PositiveInt, mini_batches: PositiveInt, prompts: PositiveInt) -> WithNote:
    """Returns how many prompts the fully async trainer consumes between two weight syncs."""
    note = "one step in Baton covers what verl trains on between two weight syncs; check the keys that count steps"
    return WithNote(fetches * mini_batches * prompts, note)


def _sync_count(total: int | None, fetches: PositiveInt, mini_batches: PositiveInt, prompts: PositiveInt) -> int | None:
    """Returns the number of weight syncs that verl makes over `total` prompts. Each sync is one step in Baton."""
    if total is None:
        return None
    if total < (step := fetches * mini_batches * prompts):
        raise Unconvertible(f"{total} prompts don't fill one step of {step}")
    return total // step


def _pool_devices(nodes: NonNegativeInt, devices: PositiveInt) -> int:
    """Returns the number of sampler devices. verl's experimental trainers give the samplers one node by default."""
    return (nodes or 1) * devices


def _node_devices(
    sampler_nodes: NonNegativeInt, samplers: PositiveInt, nodes: PositiveInt, learners: PositiveInt
) -> int:
    """Returns the number of devices to request per node.

    verl has one pool of devices for the samplers and one for the learner. `samplers` and `learners` are the devices per
    node in each pool. A recipe doesn't say whether the pools share nodes. They are put on the same nodes if both have
    the same number of nodes, and together need at most `USUAL_NODE_DEVICES` devices per node. Otherwise the
    result is a node size that divides the total number of devices, so that no requested device is idle.
    """
    if (sampler_nodes or 1) == nodes and samplers + learners <= USUAL_NODE_DEVICES:
        return samplers + learners
    return math.gcd(_pool_devices(sampler_nodes, samplers) + nodes * learners, max(samplers, learners))


def _nodes(sampler_nodes: NonNegativeInt, samplers: PositiveInt, nodes: PositiveInt, learners: PositiveInt) -> WithNote:
    total = _pool_devices(sampler_nodes, samplers) + nodes * learners
    size = _node_devices(sampler_nodes, samplers, nodes, learners)
    return WithNote(total // size, f"the learner and the samplers need {total} devices in all, {size} per node")
