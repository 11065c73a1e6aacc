"""The checks that `runner doctor` runs on each learner rank before any model is loaded."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import torch
import torch.distributed as dist

from hardware import HOST
from hardware.platform import AttentionOptions, Segments
from trainer.backends.fsdp.dcp import WRITERS
from trainer.backends.fsdp.rank_context import RankContext

REDUCED_BYTES = 2**26
WRITTEN_CHUNK_BYTES, MAX_WRITTEN_CHUNKS, WRITING_SECONDS = 2**24, 16, 2.0


class DeviceChecks:
    """Tests the storage, device, collectives and attention kernel of one rank."""

    def __init__(self, rank_context: RankContext) -> None:
        self._rank_context = rank_context

    def echo(self, file: Path) -> None:
        """Copies the file to `FILE.RANK`, to show that this rank can read and write in the file's folder."""
        file.with_suffix(f".{self._rank_context.rank}").write_text(file.read_text())

    def write(self, folder: Path) -> tuple[int, float]:
        """Measures the speed of writing to the folder. Returns the bytes written and the seconds taken.

        It uses as many threads as saving a checkpoint does. Each thread writes and syncs its own file.
        """
        # The bytes are random, since a file system that compresses data would otherwise seem too fast.
        chunk, start = os.urandom(WRITTEN_CHUNK_BYTES), time.perf_counter()

        def write_one_file(_: int) -> tuple[int, float]:
            with tempfile.NamedTemporaryFile(dir=folder) as file:
                for _ in range(MAX_WRITTEN_CHUNKS):
                    file.write(chunk)
                    file.flush()
                    os.fsync(file.fileno())
                    if (seconds := time.perf_counter() - start) > WRITING_SECONDS:
                        break
                return file.tell(), seconds

        with ThreadPoolExecutor(WRITERS) as threads:
            sizes, seconds = zip(*threads.map(write_one_file, range(WRITERS)), strict=True)
        return sum(sizes), max(seconds)

    def compute(self) -> str:
        """Checks a matrix product on the device, and returns the device's description."""
        platform = self._rank_context.platform
        ones = torch.ones(
            64,
            64,
            dtype=getattr(torch, platform.compute_dtype),
            device=platform.set_device(self._rank_context.device_index),
        )
        if not (ones @ ones).eq(64).all():
            raise ArithmeticError("a matrix product came out wrong")
        return platform.describe()

    def reduce(self) -> float:
        """Checks an all-reduce, and returns its speed in bytes per second. The first of two rounds is a warm-up."""
        device, ranks = self._rank_context.join(), self._rank_context.world_size
        for _ in range(2):
            values = torch.full([REDUCED_BYTES // 4], self._rank_context.rank + 1.0, device=device)
            dist.barrier()
            start = time.perf_counter()
            dist.all_reduce(values)
            if not values.eq(ranks * (ranks + 1) / 2).all():
                raise ArithmeticError("a sum over the ranks came out wrong")
        return REDUCED_BYTES / (time.perf_counter() - start)

    def attend(self) -> float:
        """Returns the largest relative error of packed attention and its gradients, against padded fp32 attention."""
        return max(self._attention_error(window, has_sinks) for window in (None, 50) for has_sinks in (False, True))

    def _attention_error(self, window: int | None, has_sinks: bool) -> float:
        platform, lengths = self._rank_context.platform, [300, 1, 77]
        device, dtype = platform.set_device(self._rank_context.device_index), getattr(torch, platform.compute_dtype)
        rng = torch.Generator().manual_seed(0)
        *inputs, output_grad = (
            torch.randn(sum(lengths), heads, 128, generator=rng).to(dtype) for heads in (4, 2, 2, 4)
        )
        inputs += [torch.arange(4, dtype=dtype)] if has_sinks else []
        segments = Segments(lengths, torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device))
        on_device = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]
        options = AttentionOptions(0.1, window, on_device[3] if has_sinks else None)
        packed = platform.attend(on_device[0], on_device[1], on_device[2], segments, options)
        plain = [tensor.to(HOST.name, torch.float32, copy=True).requires_grad_() for tensor in inputs]
        padded = _padded_attention(plain[:3], lengths, replace(options, sinks=plain[3] if has_sinks else None))
        got = [packed, *torch.autograd.grad(packed, on_device, output_grad.to(device))]
        want = [padded, *torch.autograd.grad(padded, plain, output_grad.float())]
        errors = [(a.cpu().float() - b).norm() / b.norm() for a, b in zip(got, want, strict=True)]
        return torch.stack(errors).max().item()


def _padded_attention(inputs: list[torch.Tensor], lengths: list[int], options: AttentionOptions) -> torch.Tensor:
    """Computes causal attention in plain PyTorch. The inputs and the output are packed: [tokens, heads, head size]."""
    pad, heads = torch.nn.utils.rnn.pad_sequence, inputs[0].shape[1]
    query, key, value = (
        pad(list(tensor.repeat_interleave(heads // tensor.shape[1], 1).split(lengths)), batch_first=True)
        for tensor in inputs
    )
    longest = max(lengths)
    is_visible = torch.ones(longest, longest, dtype=torch.bool).tril().triu(1 - (options.window or longest))
    scores = (options.scale * torch.einsum("bqhd,bkhd->bhqk", query, key)).masked_fill(~is_visible, -torch.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks[:, None, None].expand(len(lengths), -1, longest, 1)], 3)
    weights = scores.softmax(-1)[..., :longest]
    rows = torch.einsum("bhqk,bkhd->bqhd", weights, value)
    return torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)])
