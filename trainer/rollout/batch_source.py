"""Supplies the training loop with batches: from the `RolloutPool` in RL, and from the data in supervised training."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from trainer.data import PromptStream
from trainer.state import Metrics, PoolState
from trainer.types import Group, Trajectory


class BatchSource(ABC):
    """A source of batches. Only `next_batch` is required; the other methods are for background generation."""

    uses_samplers = False
    """Whether the samplers must hold the current weights before a batch is requested."""
    filtered_groups: Sequence[Group] = ()
    """The groups that the filter dropped from the last batch and that are to be written to the rollout file."""

    @abstractmethod
    async def next_batch(self) -> tuple[list[Group], Metrics]:
        """Returns the groups of the next step, and metrics about how they were collected."""

    def finished_groups(self) -> list[tuple[Group, int]]:
        """Returns the scored groups that are certain to be in the next batch, each with an upper bound on its index.

        The index turns out lower if the filter drops an earlier group that is still unfinished.
        """
        return []

    def resume(self) -> None:  # noqa: B027
        """Starts generating with the samplers' current weights, without waiting for a batch."""

    async def drain(self) -> None:  # noqa: B027
        """Waits for any responses that must be complete before the samplers sleep or get new weights."""

    async def halt(self) -> None:  # noqa: B027
        """Stops generating, and keeps the unfinished responses in the state so that they can be saved."""

    async def abandon(self) -> None:  # noqa: B027
        """Stops generating at once, and drops the tokens that are still in the samplers."""


class SftBatches(BatchSource):
    """Reads the responses from the data, in the order of the prompt stream. Nothing is sampled or scored."""

    def __init__(self, stream: PromptStream, batch_groups: int, state: PoolState) -> None:
        self._stream, self._batch_groups, self._state = stream, batch_groups, state
        # A checkpoint from Baton 0.1.0 may hold part of the next batch, which is simply read again.
        state.next_group_id, state.accepted, state.in_flight = state.restarted().next_group_id, [], []

    async def next_batch(self) -> tuple[list[Group], Metrics]:
        first = self._state.next_group_id
        self._state.next_group_id += self._batch_groups
        return [self._group(group_id) for group_id in range(first, self._state.next_group_id)], {}

    def _group(self, group_id: int) -> Group:
        prompt = self._stream[group_id]
        return Group(group_id, prompt.row, (Trajectory.from_sft_target(prompt),))
