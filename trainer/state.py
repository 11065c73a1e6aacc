"""The state that a run needs to resume, apart from its weights and optimizer. Every checkpoint holds all of it.

`trainer/checkpoint/serialize.py` lists the fields that are stored, so a new field must be added there too.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from trainer.types import Group, GroupResult, Sample

Metrics = dict[str, float]


@dataclass
class PoolState:
    """The position of a `RolloutPool` in the prompt stream, and the groups that it has not yet put in a batch."""

    next_group_id: int = 0
    """The id of the first group that has been neither accepted nor filtered out."""
    in_flight: list[Group] = field(default_factory=list)
    """The groups that have been started, whether finished or not, in order from `next_group_id`."""
    accepted: list[Group] = field(default_factory=list)
    """The groups that have been accepted for the next batch so far."""
    filtered: list[float] = field(default_factory=list)
    """The mean accuracy of each group that the filter dropped while the next batch was being filled."""
    pass_rate: float = 1.0
    """The share of groups that passed the filter in the previous batch."""
    filtered_groups: list[Group] = field(default_factory=list)
    """The dropped groups that are kept for the rollout file, if `logging.filtered_groups` is set."""
    results: list[GroupResult] = field(default_factory=list)
    """For a curriculum, the results of the accepted and the dropped groups, in order."""

    def restarted(self) -> PoolState:
        """Returns a state with no sampled tokens, which starts again at the first group of the next batch."""
        first = self.accepted[0].group_id if self.accepted else self.next_group_id
        return PoolState(next_group_id=first, pass_rate=self.pass_rate)


@dataclass
class CurriculumState:
    """A curriculum's saved state, and the prompts that it has chosen since the start of the last batch."""

    settings_digest: str = ""
    """A digest of the data and of the curriculum's name. A change starts the curriculum over."""
    step: int = 1
    """The step whose batch is being collected."""
    first_group_id: int = 0
    positions: list[int] = field(default_factory=list)
    """For each part of the data mixture, how many prompts the curriculum had read before group `first_group_id`."""
    choices: list[list[int]] = field(default_factory=list)
    """`[row, *positions]` for each group from `first_group_id` on: the chosen row, and the positions after it."""
    saved: str = ""
    """What the curriculum's `state_dict` returned after the last batch."""


@dataclass
class Batch:
    """A step's groups, and the learner's progress through them."""

    groups: list[Group]
    samples: list[Sample]
    """One sample for each trajectory.

    The samples' old log-probs are saved too. Recomputing them from updated weights after a resume would silently reset
    PPO's clipping.
    """
    pending_updates: list[list[int]]
    """The policy's mini-batches that are still to be trained on, as indices into `samples`."""
    update_metrics: list[Metrics] = field(default_factory=list)
    """The metrics of each finished update. While this list is empty, the step has not changed any weights."""
    pending_critic_updates: list[list[int]] = field(default_factory=list)
    filtered_groups: list[Group] = field(default_factory=list)
    """The dropped groups that are written to the step's rollout file."""


@dataclass
class HealthWarning:
    condition: str
    step: int
    message: str
    ended_step: int | None = None
    """The step at which the condition stopped holding, or None if it still holds."""


@dataclass
class HealthState:
    """The history that the health checks need. docs/health.md describes the checks."""

    streaks: dict[str, int] = field(default_factory=dict)
    """For each health condition that currently holds, the number of steps or updates in a row in which it has held."""
    warnings: list[HealthWarning] = field(default_factory=list)
    finite_updates: int | None = None
    """The value of `TrainState.updates` for the newest weights that are known to give finite gradients.

    This field and `healthy_updates` are None in a checkpoint from a release that didn't record them.
    """
    healthy_updates: int | None = None
    """The same value for the newest healthy weights. Weights are healthy if the step that used them failed no check."""
    skipping_since_step: int | None = None
    """The first step that skipped an update for a non-finite gradient. A step with a valid gradient resets it."""
    has_diverged: bool = False
    """Whether the run was stopped because its gradients or log-probs were not finite."""
    has_had_gradient: bool = False
    score_range: list[float] = field(default_factory=list)
    """The lowest and the highest score so far."""
    first_score: float = 0.0
    """The mean score of the first step."""
    peak_entropy: float = 0.0
    first_gap: float | None = None
    """The baseline for the gap between the sampler's and the learner's log-probs.

    It is the gap of the first step or, in an off-policy run, of the first step with stale tokens.
    """


@dataclass
class TrainState:
    """The progress of a run. The loop and the learner update it in place."""

    run_id: str
    """The id of the run, which the trackers use too."""
    settings_digest: str
    """A digest of the settings under which the tokens in `pool` were sampled."""
    lr_decay_steps: int
    """The step at which the learning-rate schedule ends. It is fixed when the run begins."""
    step: int = 0
    """The number of steps trained, which is also the version of the weights."""
    updates: int = 0
    """The number of optimizer steps, the critic's included. Checkpoints with equal counts have equal weights."""
    kl_scale: float = 1.0
    """The factor by which an adaptive KL coefficient has changed so far."""
    critic_init: str = ""
    """The model that the critic started from, if any. If it changes, `critic_steps` and `critic_updates` are reset."""
    critic_steps: int = 0
    critic_updates: int = 0
    pool: PoolState = field(default_factory=PoolState)
    batch: Batch | None = None
    """The batch that is being trained on, or None between steps."""
    metrics: Metrics = field(default_factory=dict)
    """The metrics collected so far for the current step's line in `metrics.jsonl`."""
    is_logged: bool = False
    """Whether `step` has been validated and logged. It becomes false when a step's training ends."""
    validation: PoolState = field(default_factory=PoolState)
    """The state of the validation in progress, if there is one."""
    validation_digest: str = ""
    """A digest of the validation sets that `validation` belongs to. The sets may change between attempts."""
    fingerprint: dict[str, Any] = field(default_factory=dict)
    """The settings that `pool`, `batch` and `kl_scale` depend on, as they were when the attempt started."""
    health: HealthState = field(default_factory=HealthState)
    prompt_digests: dict[str, str] = field(default_factory=dict)
    """A digest of the training prompts' tokens, keyed by `settings_digest`. It detects a change of tokenization."""
    curriculum: CurriculumState = field(default_factory=CurriculumState)

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Adds the block's duration to the metric `timing_s/PHASE`, which accumulates across a restart."""
        start, key = time.perf_counter(), f"timing_s/{phase}"
        try:
            yield
        finally:
            self.metrics[key] = self.metrics.get(key, 0.0) + time.perf_counter() - start
