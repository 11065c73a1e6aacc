"""Describes what a `RolloutPool` samples, and the rules by which it forms batches."""

from collections.abc import Callable
from dataclasses import dataclass

from trainer.config import Config
from trainer.data.curricula.steered_stream import SteeredStream
from trainer.envs.base import Environment
from trainer.envs.grading import GroupScoring
from trainer.health.episodes import EpisodeWatch
from trainer.rollout.filters import GroupFilter, accuracy_varies
from trainer.types import Group, Prompt, Sampling, Trajectory


@dataclass(frozen=True)
class GroupRequest:
    """The prompt and the sampling settings of one group."""

    prompt: Prompt
    sampling: Sampling
    samples: int
    seed: int
    with_greedy: bool = False
    """Whether the group also gets a greedy response, as the baseline for ReMax."""
    place: str = ""
    """The prompt's row and data file, for messages."""

    def empty_group(self, group_id: int) -> Group:
        start = Trajectory.of(self.prompt)
        return Group(group_id, self.prompt.row, (start,) * self.samples, start if self.with_greedy else None)


@dataclass(frozen=True)
class StalenessPolicy:
    """How far generation may run ahead of training. The pool knows nothing else about `trainer.mode`."""

    max_staleness: int = 0
    """The number of steps by which the weights that sample a token may lag behind the weights that train on it."""
    drain_before_sync: bool = False
    """Whether the next batch is finished before the samplers sleep or get new weights."""

    @classmethod
    def of(cls, config: Config) -> "StalenessPolicy":
        by_mode = {"sync": cls(), "one_step_off": cls(1, drain_before_sync=True), "async": cls(config.trainer.max_lag)}
        return by_mode[config.trainer.mode]


@dataclass(frozen=True)
class RolloutSpec:
    """The settings of one `RolloutPool`."""

    request_at: Callable[[int], GroupRequest]
    """Returns the request for a group id."""
    environment: Environment
    batch_groups: int
    """The number of groups in a batch."""
    steps: int | None = None
    """The number of steps in the run, if known. Nothing is sampled for a later step."""
    staleness: StalenessPolicy = StalenessPolicy()
    max_filtered_batches: int | None = None
    """How many batches' worth of groups the filter may drop in one step. None turns filtering off."""
    watch: EpisodeWatch | None = None
    """Times the episodes and enforces `episode.max_seconds`. Without a watch, episodes have no time limit."""
    keep: GroupFilter = accuracy_varies
    """Decides whether a scored group is trained on, unless `max_filtered_batches` is None."""
    logged_filtered_groups: float = 0
    """How many of a batch's dropped groups are kept for the rollout file."""
    group_scoring: GroupScoring | None = None
    """Runs the reward functions that score a whole group, if there are any."""
    curriculum: SteeredStream | None = None
