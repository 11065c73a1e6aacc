"""Lets the controller use all the ranks of a model as one object."""

import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from trainer.checkpoint.manifest import FileRecords
from trainer.config import Config
from trainer.distributed.rpc import Remote, gather
from trainer.distributed.weight_buckets import Transport
from trainer.errors import BadInput
from trainer.learner.branches import join_branches, split_branches
from trainer.learner.engine import ForwardOutput, Loss, TrainEngine
from trainer.learner.packing import plan_samples
from trainer.models.architecture import Architecture
from trainer.types import Floats, Sample


class EngineGroup:
    """Calls a `TrainEngine` method on every rank of one model, and combines the results, like verl's worker group.

    The methods that take samples pack them into micro-batches, and return the outputs in the order of the samples.
    """

    _forward = staticmethod(TrainEngine.forward)

    def __init__(
        self,
        engines: Sequence[Remote[TrainEngine]],
        max_tokens_per_device: int,
        sequence_parallel: int = 1,
        tensor_parallel: int = 1,
    ) -> None:
        self._engines = engines
        self._max_tokens = max_tokens_per_device * sequence_parallel
        self._sizes = max_tokens_per_device, sequence_parallel, tensor_parallel
        self._row_ranks = sequence_parallel * tensor_parallel
        """The size of a sequence- and tensor-parallel group: consecutive ranks that get the same micro-batches."""

    @classmethod
    def of(cls, engines: Sequence[Remote[TrainEngine]], config: Config) -> "EngineGroup":
        """Returns an `EngineGroup` for `engines`, which must have been created with `config`."""
        architecture, options = Architecture.of_model(config.model), config.trainer
        # On the general path, a budget of one token gives each sequence a micro-batch of its own.
        max_tokens = options.max_tokens_per_device if architecture.is_packed else 1
        return cls(
            engines, max_tokens, architecture.sequence_parallel(options.sequence_parallel), options.tensor_parallel
        )

    async def log_probs(self, samples: Sequence[Sample]) -> list[Floats]:
        return (await self._run(samples, self._forward)).outputs

    async def log_probs_and_entropy(self, samples: Sequence[Sample]) -> list[Floats]:
        return (await self._run(samples, TrainEngine.forward_with_entropy)).outputs

    async def values(self, samples: Sequence[Sample]) -> list[Floats]:
        return (await self._run(samples, TrainEngine.forward)).outputs

    async def topk_log_probs(self, samples: Sequence[Sample], count: int, vocabulary: int) -> list[NDArray[Any]]:
        return (await self._run(samples, TrainEngine.topk_log_probs, count, vocabulary)).outputs

    def without_adapter(self) -> "EngineGroup":
        """Returns a view of the same engines with LoRA disabled, so `log_probs` uses the starting model."""
        return _WithoutAdapter(self._engines, *self._sizes)

    async def forward_backward(self, samples: Sequence[Sample], loss: Loss) -> ForwardOutput:
        return await self._run(samples, TrainEngine.forward_backward, loss)

    async def scale_gradient(self, factor: float) -> None:
        await gather(engine.call(TrainEngine.scale_gradient, factor) for engine in self._engines)

    async def step(self, lr: float) -> float:
        return (await gather(engine.call(TrainEngine.step, lr) for engine in self._engines))[0]

    async def interrupt(self) -> None:
        await gather(engine.call(TrainEngine.interrupt) for engine in self._engines)

    async def release_memory(self) -> int:
        return max(await gather(engine.call(TrainEngine.release_memory) for engine in self._engines))

    async def send_weights(self, transports: Mapping[int, Transport]) -> dict[str, int]:
        calls = (
            engine.call(TrainEngine.send_weights, transports.get(rank)) for rank, engine in enumerate(self._engines)
        )
        return (await gather(calls))[0]

    async def peak_flops(self) -> float | None:
        """Returns the peak FLOPS of all the ranks together, or None if that is unknown."""
        per_device = await self._engines[0].call(TrainEngine.peak_flops)
        return per_device and per_device * len(self._engines)

    @contextlib.asynccontextmanager
    async def profiling(self, folder: Path) -> AsyncIterator[None]:
        await gather(engine.call(TrainEngine.profile, folder) for engine in self._engines)
        yield
        await gather(engine.call(TrainEngine.profile, None) for engine in self._engines)

    async def require_shared(self, folder: Path) -> None:
        """Raises `BadInput` unless every rank can see the folder.

        Without this check, each node could save its shards to a local disk, and nobody would notice until a resume.
        """
        seen = await gather(engine.call(TrainEngine.path_exists, folder) for engine in self._engines)
        if missing := [
            engine.worker.label for engine, path_exists in zip(self._engines, seen, strict=True) if not path_exists
        ]:
            raise BadInput(f"{missing[0]} can't see {folder}; put the run on storage that all nodes share")

    async def begin_save(self, folder: Path) -> None:
        await gather(engine.call(TrainEngine.begin_save, folder) for engine in self._engines)

    async def finish_save(self) -> FileRecords:
        parts = await gather(engine.call(TrainEngine.finish_save) for engine in self._engines)
        return {name: record for part in parts for name, record in part.items()}

    async def load(self, folder: Path) -> None:
        await gather(engine.call(TrainEngine.load, folder) for engine in self._engines)

    async def _run(
        self, samples: Sequence[Sample], method: Callable[..., ForwardOutput], *arguments: Any
    ) -> ForwardOutput:
        """Packs the samples, runs `method` on each rank's micro-batches, and gathers the outputs and metrics."""
        wholes, samples = samples, split_branches(samples)
        plan = plan_samples(samples, len(self._engines) // self._row_ranks, self._max_tokens)
        # `plan` has a list of micro-batches for each data-parallel rank, and a micro-batch is a list of sample indices.
        micro_batches = [[[samples[index] for index in part] for part in parts] for parts in plan]
        results = await gather(
            engine.call(method, micro_batches[rank // self._row_ranks], *arguments)
            for rank, engine in enumerate(self._engines)
        )
        # The ranks of a sequence- or tensor-parallel group return the same results, so only the first rank's are used.
        results = results[:: self._row_ranks]
        order = (index for parts in plan for part in parts for index in part)
        by_index = dict(zip(order, (values for result in results for values in result.outputs), strict=True))
        metrics: dict[str, float] = defaultdict(float)
        for result in results:
            for name, value in result.metrics.items():
                metrics[name] += value
        return ForwardOutput(join_branches(wholes, (by_index[index] for index in range(len(samples)))), dict(metrics))


class _WithoutAdapter(EngineGroup):
    _forward = staticmethod(TrainEngine.forward_without_adapter)
