"""The interface that a training backend implements for one rank of a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray
from torch import Tensor

from trainer.checkpoint.manifest import FileRecords
from trainer.distributed.weight_buckets import Transport
from trainer.types import Sample

MicroBatch = Sequence[Sample]
"""The samples of one forward pass, which are packed into one row without padding.

A micro-batch is empty if its rank has no samples left but must still take part in the other ranks' collectives.
"""


class TokenOutputs(NamedTuple):
    """A language model's outputs for the sampled tokens of a micro-batch. `log_probs` and `entropy` are [tokens]."""

    log_probs: Tensor
    entropy: Tensor
    at_teacher_ids: Tensor | None = None
    """[tokens, k] The log-probs of the teacher's top-k tokens, if the samples have `teacher_ids`."""
    imbalance: Tensor | None = None
    """[tokens] The load-balancing loss of a mixture of experts, if `algorithm.balance_coefficient` is set."""


class ValueOutput(NamedTuple):
    """A critic's value for each sampled token of a micro-batch, or a reward model's score for each sample."""

    values: Tensor


@dataclass(frozen=True)
class ForwardOutput:
    """The result of running a model over some micro-batches."""

    outputs: list[NDArray[Any]]
    """An array of log-probs or values for each sample, in the order in which the samples were given."""
    metrics: dict[str, float]
    """One rank's part of each metric. `EngineGroup` sums the parts over the data-parallel ranks."""


class Loss(Protocol):
    def __call__(self, outputs: Any, samples: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns a micro-batch's part of the update's loss, and its part of each metric.

        `outputs` is a `TokenOutputs` or a `ValueOutput`.
        """


class TrainEngine(Protocol):
    """One rank of a sharded model. Every rank gets every call, with the same number of micro-batches.

    Under sequence or tensor parallelism, the ranks that work together get the same micro-batches, and each of these
    ranks returns the complete results.
    """

    def forward(self, micro_batches: Sequence[MicroBatch]) -> ForwardOutput:
        """Computes the log-probs or values of the sampled tokens, without gradients."""

    def forward_with_entropy(self, micro_batches: Sequence[MicroBatch]) -> ForwardOutput:
        """Computes the log-prob and the entropy of each sampled token as [tokens, 2], without gradients."""

    def forward_without_adapter(self, micro_batches: Sequence[MicroBatch]) -> ForwardOutput:
        """Runs `forward` with the LoRA adapter disabled, which gives the log-probs of the starting model."""

    def topk_log_probs(self, micro_batches: Sequence[MicroBatch], count: int, vocabulary: int) -> ForwardOutput:
        """Returns the top `count` tokens at each sampled position, as records with an `id` and a `log_prob`.

        Only ids below `vocabulary` are considered.
        """

    def forward_backward(self, micro_batches: Sequence[MicroBatch], loss: Loss) -> ForwardOutput:
        """Accumulates the gradient of the loss, summed over all micro-batches and ranks."""

    def scale_gradient(self, factor: float) -> None:
        """Multiplies the gradient that has been accumulated so far."""

    def step(self, lr: float) -> float:
        """Clips the gradient, takes an optimizer step, and returns the gradient's norm before clipping.

        If the norm is not finite, the step is skipped and the weights stay as they are.
        """

    async def interrupt(self) -> None:
        """Aborts the current pass and all later passes.

        An aborted pass drops its gradient and raises `Stopped` when it reaches its next micro-batch.
        """

    def release_memory(self) -> int:
        """Frees cached device memory for a colocated sampler, and returns the peak number of bytes in use."""

    def send_weights(self, transport: Transport | None) -> dict[str, int]:
        """Gathers the weights, or only the LoRA adapter, and sends them under their Hugging Face names.

        A rank without a transport only takes part in the gathering. Every rank returns the checksums of a few tensors.
        """

    def peak_flops(self) -> float | None:
        """Returns the peak FLOPS of this rank's device, or None if that is unknown."""

    def profile(self, folder: Path | None) -> None:
        """Ends the current profiler trace. If `folder` is given, starts a new trace that will be written there."""

    def path_exists(self, path: Path) -> bool:
        """Returns whether the path exists on this rank's node."""

    def begin_save(self, folder: Path) -> None:
        """Copies the weights and the optimizer state to host memory, and starts writing them in the background."""

    async def finish_save(self) -> FileRecords:
        """Waits for the write to end, and returns the size and checksum of this rank's files."""

    def load(self, folder: Path) -> None: ...
