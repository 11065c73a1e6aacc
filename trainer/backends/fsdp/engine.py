"""The `TrainEngine` on FSDP2, with fp32 master weights that are sharded over the ranks."""

import asyncio
import functools
import math
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from trainer.backends.fsdp.dcp import load_shards, save_shards
from trainer.backends.fsdp.general_check import general_path_error
from trainer.backends.fsdp.general_model import GeneralPolicy
from trainer.backends.fsdp.host_copies import HostCopies
from trainer.backends.fsdp.layered_model import LayeredModel
from trainer.backends.fsdp.offload import Offloader
from trainer.backends.fsdp.packed_model import PackedPolicy
from trainer.backends.fsdp.packing_check import packing_error
from trainer.backends.fsdp.rank_context import COLLECTIVE_TIMEOUT, RankContext
from trainer.backends.fsdp.routing import Routers, imbalance
from trainer.backends.fsdp.sequence_parallel import SequenceParallel
from trainer.backends.fsdp.sharding import average_copies, by_mesh, clip_gradient, full_tensor, own_experts, shard_model
from trainer.backends.hf.loading import cast_constants, frozen_weights, load_causal_lm, use_liger
from trainer.backends.hf.lora import adapter_off, add_adapter, changing_weights, requiring_adapter_use, sent_weights
from trainer.backends.hf.moe import ExpertLoad, routers_in
from trainer.backends.hf.qat import add_fake_quantization, rounded
from trainer.backends.hf.vision import add_vision, forget_images
from trainer.checkpoint.manifest import FROZEN, OPTIMIZER, WEIGHTS, FileRecords
from trainer.config import Config
from trainer.config.placement import weight_lanes
from trainer.distributed.weight_buckets import Transport, checksum, synchronize
from trainer.errors import BadInput, Stopped
from trainer.learner.engine import ForwardOutput, Loss, MicroBatch, TokenOutputs
from trainer.learner.objective import unflatten
from trainer.models.architecture import Architecture
from trainer.models.support import refusal
from trainer.system.stop import Heartbeat
from trainer.types import Sample

DUMMY_SAMPLE = Sample(np.zeros(2, np.int32), np.array([False, True]), np.zeros(1, np.float32))
"""The sample that a rank runs if its micro-batch is empty. Every rank must take part in each layer's collectives."""

P = ParamSpec("P")
R = TypeVar("R")


def _profiled(method: Callable[Concatenate["FsdpEngine", P], R]) -> Callable[Concatenate["FsdpEngine", P], R]:
    """Marks each call of a method as a named range, for PyTorch's profiler and the device vendor's profiler."""

    @functools.wraps(method)
    def profiled(self: "FsdpEngine", /, *args: P.args, **kwargs: P.kwargs) -> R:
        with (
            torch.profiler.record_function(method.__name__),
            self._rank_context.platform.profiler_range(method.__name__),
        ):
            return method(self, *args, **kwargs)

    return profiled


class FsdpEngine:
    """Runs one rank's shard of a causal model, which is the policy, a reference model or a teacher.

    `TrainEngine` documents the public methods.
    """

    def __init__(self, config: Config, rank_context: RankContext, trainable: bool, heartbeat: Heartbeat) -> None:
        self._config, self._rank_context, self._heartbeat = config, rank_context, heartbeat
        self._device = rank_context.join()
        self._dtype: torch.dtype = getattr(torch, rank_context.platform.compute_dtype)
        self._architecture = Architecture.of_model(config.model)
        self._policy = self._shard(trainable)
        with requiring_adapter_use(self._policy.lm, config.model):
            if reason := self._startup_error():
                raise BadInput(refusal(config.model.path, self._policy.lm.config.model_type, reason))
        self._reshard()
        if isinstance(self._policy, PackedPolicy) and self._should_compile():
            self._policy.compile_parts()
        recomputed = config.trainer.count_recomputed(len(self._policy.layers()), rank_context.platform.is_accelerator)
        if trainable and recomputed:
            self._policy.recompute_activations(recomputed)
            if config.model.train_vision:
                self._policy.recompute_tower_activations()
        self._weights, self._sent_weights = changing_weights(self._policy.lm), sent_weights(self._policy.lm)
        self._expert_load = ExpertLoad(self._policy)
        is_routed = trainable and (config.algorithm.router_replay or config.algorithm.balance_coefficient)
        self._routers = Routers(self._policy.layers(), config.algorithm, self._device) if is_routed else None
        self._optimizer = self._make_optimizer() if trainable else None
        self._interrupted = threading.Event()
        self._profiler: Any = None
        # A save runs concurrently with training, so it needs its own process group.
        self._save_group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        self._writer = ThreadPoolExecutor(1, "save", rank_context.platform.set_device, (rank_context.device_index,))
        self._saving: Future[FileRecords] | None = None
        # Allocating pinned host memory for saves takes seconds, so it is done once, in the background. On a CPU nothing
        # is pinned, and each save allocates its own buffers, so that no memory is held between saves.
        is_pinned = trainable and rank_context.platform.is_accelerator
        self._pinned = self._writer.submit(HostCopies, self._flat_state(), True) if is_pinned else None
        moments = [tensor for tensor in self._state().get(OPTIMIZER, {}).values() if tensor.ndim]
        self._moment_offloader = Offloader(moments if config.trainer.offload != "none" else ())
        self._weight_offloader = Offloader(self._policy.parameters() if config.trainer.offload == "all" else ())
        self._moment_offloader.offload()
        self._offload_weights()

    def _startup_error(self) -> str | None:
        """Tests the loaded model. Returns why Baton can't train it correctly, or None if the tests pass."""
        if isinstance(self._policy, GeneralPolicy):
            return general_path_error(self._policy)
        if not isinstance(self._policy, PackedPolicy):
            return None
        reason = packing_error(self._policy, self._config.max_sequence_tokens)
        return reason and f"{reason}. Set model.packing to false, to run it one sequence at a time"

    def _should_compile(self) -> bool:
        """Returns `trainer.compile` if it is set, or else the platform's default.

        With Liger, tensor parallelism or quantization-aware training, the default is not to compile.
        """
        options = self._config.trainer
        if options.compile is not None or options.liger or options.tensor_parallel > 1 or self._config.model.qat:
            return bool(options.compile)
        if (reason := self._rank_context.platform.why_cannot_compile()) and self._rank_context.rank == 0:
            warnings.warn(f"The learner is not compiled, so it is slower: {reason}.", stacklevel=1)
        return self._rank_context.platform.compiles_by_default and not reason

    def _load_model(self, sequence_parallel: SequenceParallel) -> LayeredModel:
        # Loading in the stored dtype ("auto") saves memory: the files are only memory-mapped, and `shard_model` copies
        # the weights from them. But a learner that computes in fp32 must load the model in fp32, or else buffers such
        # as Gemma's embedding scale would be rounded.
        dtype = self._dtype if self._dtype == torch.float32 else "auto"
        lm = load_causal_lm(self._config.model, dtype, reads_experts=not self._architecture.is_packed)
        policy_class = PackedPolicy if self._architecture.is_packed else GeneralPolicy
        return policy_class(lm, self._rank_context.platform, self._device, sequence_parallel)

    def _shard(self, trainable: bool) -> LayeredModel:
        """Loads the model, adds what the config asks for, and shards it."""
        options = self._config.trainer
        split = self._architecture.sequence_parallel(options.sequence_parallel)
        policy = self._load_model(self._rank_context.sequence_parallel(split, options.tensor_parallel))
        if isinstance(policy, GeneralPolicy) and policy.lm.dtype != self._dtype:
            cast_constants(policy.lm, self._dtype)
        if self._config.trainer.liger:
            use_liger(policy.lm)
        if self._config.model.qat:
            add_fake_quantization(policy.lm, self._dtype)
        add_adapter(policy.lm, self._config)
        add_vision(policy.lm, self._config, self._device)
        if not trainable:
            policy.requires_grad_(False)
        if not self._config.model.train_routers:
            torch.nn.ModuleList(routers_in(policy)).requires_grad_(False)
        self._meshes = self._rank_context.meshes(options)
        shard_model(policy, self._meshes, self._device, self._dtype, self._config.model.train_vision)
        return policy

    def _make_optimizer(self) -> torch.optim.AdamW:
        options, parameters = self._config.optim, [param for param in self._policy.parameters() if param.requires_grad]
        fused = self._rank_context.platform.fuses_optimizer
        optimizer = torch.optim.AdamW(
            [{"params": group} for group in by_mesh(parameters)],
            betas=options.betas,
            weight_decay=options.weight_decay,
            fused=fused,
            foreach=not fused,
        )
        # AdamW would create its state only at the first step. It is created now, so that every checkpoint has the same
        # set of tensors, and so that the memory is allocated before vLLM starts.
        for parameter in parameters:
            optimizer.state[parameter] = {
                "step": torch.zeros((), device=self._device if fused else "cpu"),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        return optimizer

    @_profiled
    @torch.no_grad()
    def forward(self, micro_batches: Sequence[MicroBatch]) -> ForwardOutput:
        per_sample = []
        for samples, outputs in self._forward_passes(micro_batches, self._outputs):
            per_sample += unflatten(outputs[0], samples) if samples else []
        if self._optimizer is None:
            self._offload_weights()
        return ForwardOutput(per_sample, {})

    @_profiled
    @torch.no_grad()
    def forward_with_entropy(self, micro_batches: Sequence[MicroBatch]) -> ForwardOutput:
        per_sample = []
        for samples, outputs in self._forward_passes(micro_batches, self._outputs):
            per_sample += unflatten(torch.stack([outputs.log_probs, outputs.entropy], 1), samples) if samples else []
        return ForwardOutput(per_sample, {})

    @_profiled
    @torch.no_grad()
    def topk_log_probs(self, micro_batches: Sequence[MicroBatch], count: int, vocabulary: int) -> ForwardOutput:
        def run(samples: MicroBatch) -> Any:
            sequences, masks = [sample.token_ids for sample in samples], [sample.loss_mask for sample in samples]
            assert isinstance(self._policy, PackedPolicy | GeneralPolicy)
            temperature, images = self._config.rollout.temperature, [sample.images for sample in samples]
            return self._policy.topk_log_probs(sequences, masks, temperature, count, vocabulary, images)

        per_sample: list[Any] = []
        for samples, outputs in self._forward_passes(micro_batches, run):
            parts = zip(*(unflatten(output, samples) for output in outputs), strict=True) if samples else ()
            per_sample += [
                np.rec.fromarrays(part, dtype=[("id", np.int32), ("log_prob", np.float32)]) for part in parts
            ]
        self._offload_weights()
        return ForwardOutput(per_sample, {})

    def forward_without_adapter(self, micro_batches: Sequence[MicroBatch]) -> ForwardOutput:
        # `adapter_off` makes peft turn `requires_grad` off and later on again. Resharding first ensures that peft
        # changes the sharded parameters, and not FSDP's gathered copies.
        self._reshard()
        with adapter_off(self._policy):
            # Without the adapter, this is the reference model. Its routers must choose their own experts, so the
            # sampler's recorded choices are dropped.
            return self.forward([[replace(sample, experts=None) for sample in part] for part in micro_batches])

    @_profiled
    def forward_backward(self, micro_batches: Sequence[MicroBatch], loss: Loss) -> ForwardOutput:
        per_sample = []
        metrics: dict[str, float] = defaultdict(float)
        for samples, outputs in self._forward_passes(micro_batches, self._outputs):
            if not samples:
                (outputs[0].sum() * 0).backward()
                continue
            value, parts = loss(outputs, samples)
            # FSDP averages gradients over its ranks, but the ranks' losses are meant to be summed. This factor undoes
            # the averaging.
            (value * (self._rank_context.world_size // self._config.trainer.tensor_parallel)).backward()
            per_sample += unflatten(outputs[0], samples)
            for name, part in parts.items():
                metrics[name] += float(part)
        return ForwardOutput(per_sample, dict(metrics) | self._expert_load.metrics())

    def _outputs(self, samples: MicroBatch) -> Any:
        """Runs one micro-batch, and returns the input for a `Loss`. Engines with a scalar head override this."""
        sequences, masks = [sample.token_ids for sample in samples], [sample.loss_mask for sample in samples]
        teacher_ids = [sample.teacher_ids for sample in samples if sample.teacher_ids is not None]
        extra_ids = np.concatenate(teacher_ids) if teacher_ids else None
        images = [sample.images for sample in samples]
        arguments = (sequences, masks, self._config.rollout.temperature, extra_ids, images)
        if self._routers is None:
            return TokenOutputs(*self._policy(*arguments))
        outputs = self._policy(*arguments, self._routers.prepare(samples))
        if not self._routers.measures_balance:
            return TokenOutputs(*outputs)
        *outputs, probabilities, choices = outputs
        return TokenOutputs(*outputs)._replace(imbalance=imbalance(probabilities, choices, samples))

    def _forward_passes(
        self, micro_batches: Sequence[MicroBatch], run: Callable[[MicroBatch], R]
    ) -> Iterator[tuple[MicroBatch, R]]:
        """Yields each micro-batch with the result of `run` on it. Raises Stopped after an interrupt."""
        self._weight_offloader.onload()
        self._expert_load.clear()
        for samples in micro_batches:
            # The ranks are interrupted at different moments. The all-reduce makes them stop at the same micro-batch.
            stopping = torch.tensor(int(self._interrupted.is_set()))
            dist.all_reduce(stopping)
            if stopping:
                self._policy.zero_grad()
                raise Stopped
            tokens = sum(len(sample.token_ids) for sample in samples)
            with self._expert_load.counting(self._policy.sequence_parallel.local_tokens(tokens)):
                outputs = run(samples or [DUMMY_SAMPLE])
            yield samples, outputs
            self._heartbeat.beat()

    def scale_gradient(self, factor: float) -> None:
        for parameter in self._sharded_parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(factor)

    @_profiled
    def step(self, lr: float) -> float:
        assert self._optimizer is not None
        average_copies(self._sharded_parameters(), self._meshes)
        grad_norm = clip_gradient(self._sharded_parameters(), self._config.optim.max_grad_norm)
        if math.isfinite(grad_norm):
            for group in self._optimizer.param_groups:
                group["lr"] = lr
            self._moment_offloader.onload()
            self._optimizer.step()
            forget_images(self._policy.lm)
            self._moment_offloader.offload()
        self._optimizer.zero_grad()
        return grad_norm

    def _sharded_parameters(self) -> list[Tensor]:
        self._reshard()
        return list(self._policy.parameters())

    def _reshard(self) -> None:
        """Reshards the root module's parameters.

        After a forward pass without a backward pass, FSDP keeps the gathered copies of those parameters. The copies
        would go stale when the shards are updated.
        """
        assert isinstance(self._policy, FSDPModule)
        self._policy.reshard()

    def _offload_weights(self) -> None:
        """Moves the weights to the host if `trainer.offload` is `all`."""
        self._reshard()
        self._weight_offloader.offload()

    def _copy(self, tensor: Tensor, **to_kwargs: Any) -> Tensor:
        """Returns a copy of a weight or of an optimizer moment, even if the tensor is offloaded."""
        with self._weight_offloader.onloaded(tensor), self._moment_offloader.onloaded(tensor):
            return tensor.to(**to_kwargs, copy=True)

    async def interrupt(self) -> None:
        self._interrupted.set()

    def release_memory(self) -> int:
        self._reshard()
        self._rank_context.platform.release_memory()
        return self._rank_context.platform.take_peak_bytes()

    @_profiled
    @torch.no_grad()
    def send_weights(self, transport: Transport | None) -> dict[str, int]:
        # The matrices of the first, middle and last layer are checksummed. The norms' weights are not: at a small
        # learning rate they never change in bf16, so their checksums would not reveal a missed update.
        layers = self._policy.layers()
        names = {id(module): name for name, module in self._policy.lm.named_modules()}
        checked_names = tuple(f"{names[id(layers[index])]}." for index in (0, len(layers) // 2, -1) if layers)
        rank, options = self._rank_context.rank, self._config.trainer
        lanes, checksums = weight_lanes(self._config, self._rank_context.world_size), {}

        def gathered() -> Iterator[tuple[str, Tensor]]:
            for name, shard in self._sent_weights.items():
                # `lanes` is the number of ranks that send at once. If there are several, each sends to one device of a
                # sampler replica, and leaves out the experts that this device doesn't hold.
                is_divided = lanes > 1 and ".experts." in name
                tensor = self._copy(shard, dtype=self._dtype) if isinstance(shard, DTensor) else shard
                tensor = (
                    own_experts(tensor, rank, lanes, options.expert_parallel) if is_divided else full_tensor(tensor)
                )
                tensor = rounded(name, tensor) if self._config.model.qat else tensor
                if tensor.ndim > 1 and name.startswith(checked_names):
                    checksums[name] = checksum(tensor) if rank < (lanes if is_divided else 1) else 0
                yield name, tensor

        if transport:
            transport.send(gathered(), self._device)
        else:
            # A rank that sends nothing must still take part in each all-gather.
            for _ in gathered():
                pass
        self._offload_weights()
        self._rank_context.platform.release_memory()
        # Each sending rank has checksummed only the experts that it sent, and rank 0 alone has checksummed the other
        # weights. So the sum over the ranks is the checksum of each whole tensor.
        dist.all_reduce(sums := torch.tensor(list(checksums.values()), dtype=torch.int64))
        return dict(zip(checksums, sums.tolist(), strict=True))

    def peak_flops(self) -> float | None:
        return self._rank_context.platform.peak_flops()

    def profile(self, folder: Path | None) -> None:
        if self._profiler:
            self._profiler.stop()
        self._profiler = folder and self._rank_context.platform.profiler(folder, f"rank-{self._rank_context.rank}")
        if self._profiler:
            self._profiler.start()

    def path_exists(self, path: Path) -> bool:
        return path.exists()

    def _state(self) -> dict[str, dict[str, Tensor]]:
        """Returns this rank's shards as `state[part][tensor name]`, where the part is `WEIGHTS` or `OPTIMIZER`."""
        state = {WEIGHTS: {name: tensor.detach() for name, tensor in self._weights.items()}}
        if self._optimizer is not None:
            state[OPTIMIZER] = {
                f"{name}.{key}": tensor
                for name, parameter in self._weights.items()
                for key, tensor in self._optimizer.state.get(parameter, {}).items()
            }
        return state

    def _flat_state(self) -> dict[str, Tensor]:
        return {f"{part}/{name}": tensor for part, tensors in self._state().items() for name, tensor in tensors.items()}

    def begin_save(self, folder: Path) -> None:
        host = self._pinned.result() if self._pinned else HostCopies(self._flat_state(), False)
        copy: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for part, tensors in self._state().items():
            for name, tensor in tensors.items():
                with self._weight_offloader.onloaded(tensor), self._moment_offloader.onloaded(tensor):
                    copy[part][name] = host.start_copy(f"{part}/{name}", tensor)
        synchronize(self._device)
        # A LoRA checkpoint leaves out the frozen weights, because its export reads them from the base model.
        if not self._config.model.lora.rank and (frozen := frozen_weights(self._policy.lm)):
            copy[FROZEN] = frozen
        self._saving = self._writer.submit(save_shards, copy, folder, self._save_group)

    async def finish_save(self) -> FileRecords:
        assert self._saving is not None
        return await asyncio.wrap_future(self._saving)

    def load(self, folder: Path) -> None:
        self._reshard()
        forget_images(self._policy.lm)
        for part, tensors in self._state().items():
            # Pruning may have deleted the checkpoint's optimizer state. Only `replay` gets here with such a checkpoint,
            # since a run never resumes from one.
            if part == OPTIMIZER and not (folder / part).is_dir():
                continue
            offloader = self._weight_offloader if part == WEIGHTS else self._moment_offloader
            offloader.onload()
            load_shards(tensors, folder / part, self._save_group)
            offloader.offload()
