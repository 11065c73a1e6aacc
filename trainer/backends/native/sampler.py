"""The built-in `Sampler`: continuous batching in plain PyTorch, for a CPU or a single device."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from hardware import Platform
from trainer.backends.hf.loading import load_causal_lm
from trainer.backends.hf.lora import add_adapter, sent_weights
from trainer.backends.hf.vision import add_vision, forget_images
from trainer.backends.native.kv_cache import Decoder
from trainer.backends.native.own_cache import OwnCacheDecoder
from trainer.backends.native.rows import Row, RowDecoder
from trainer.config import Config
from trainer.distributed.weight_buckets import Assembler, Bucket, checksum
from trainer.models.architecture import Architecture
from trainer.rollout.sampler import NO_VERSION, Completion, Request, UpdateAck
from trainer.types import Finish

DEFAULT_CONCURRENT_RESPONSES = 64
PREFILL_TOKENS = 2048
"""The token budget of one prefill. It is small because an interrupt has to wait for the prefill to end."""

R = TypeVar("R")


class TorchSampler:
    """Generates on one device. Requests queue on the event loop, and one thread runs the model.

    `Sampler` documents the public methods.
    """

    def __init__(
        self,
        config: Config,
        platform: Platform,
        devices: Sequence[int],
        end_tokens: frozenset[int],
        is_frozen: bool = False,
    ) -> None:
        device, dtype = platform.set_device(devices[0]), getattr(torch, platform.compute_dtype)
        # The sampler uses the packed path only for the model types that use it by default. `model.packing=true` doesn't
        # force other types onto that path here, because only the learner checks that packing gives the right outputs.
        architecture = Architecture.of_model(config.model)
        is_packed = architecture.is_packed and architecture.is_packed_by_default
        lm = load_causal_lm(config.model.model_copy(update={"packing": is_packed}), dtype)
        add_adapter(lm, config, dtype)
        lm.to(device)
        add_vision(lm, config, device)
        platform.release_memory()
        self._lm, self._platform = lm, platform
        self._weights = sent_weights(lm)
        self._sent_dtypes: dict[str, torch.dtype] = {}
        self._decoder: RowDecoder = (
            Decoder(lm, platform, device)
            if is_packed
            else OwnCacheDecoder(lm, platform, device, config.max_sequence_tokens)
        )
        self._assembler = Assembler(device)
        self._end_tokens = end_tokens
        self._max_rows = config.rollout.max_concurrent_responses or DEFAULT_CONCURRENT_RESPONSES
        self._thread = ThreadPoolExecutor(1, "decode", initializer=platform.set_device, initargs=(devices[0],))
        self._version = NO_VERSION
        self._waiting: deque[Row] = deque()
        self._replies: dict[Row, asyncio.Future[Completion]] = {}
        self._serving: asyncio.Task[None] | None = None
        self._interrupted = False

    async def generate(self, request: Request) -> Completion:
        row = Row(request)
        self._replies[row] = asyncio.get_running_loop().create_future()
        self._waiting.append(row)
        if self._serving is None:
            self._serving = asyncio.create_task(self._serve())
        return await asyncio.shield(self._replies[row])

    async def describe_limits(self) -> str:
        if isinstance(self._decoder, OwnCacheDecoder):
            return f"Each torch sampler holds up to {self._max_rows} responses. {self._decoder.describe()}"
        return f"Each torch sampler decodes up to {self._max_rows} responses together."

    async def interrupt(self) -> None:
        if self._serving is not None:
            self._interrupted = True
            await asyncio.shield(self._serving)

    async def sleep(self) -> None:
        self._version = NO_VERSION
        await self._on_thread(self._platform.release_memory)

    async def begin_update(self) -> None:
        self._version = NO_VERSION
        forget_images(self._lm)

    async def load_bucket(self, bucket: Bucket) -> None:
        await self._on_thread(self._load, bucket)

    async def finish_update(self, version: int, checked_names: Sequence[str]) -> UpdateAck:
        self._version = version
        return UpdateAck(version, await self._on_thread(self._checksums, checked_names))

    async def close(self) -> None:
        await self.interrupt()
        self._thread.shutdown(wait=False)

    @torch.no_grad()
    def _load(self, bucket: Bucket) -> None:
        data = bucket.payload.receive(bucket.size, self._assembler.device)
        for name, tensor in self._assembler.add(bucket.chunks, data):
            self._weights[name].copy_(tensor)
            self._sent_dtypes[name] = tensor.dtype

    def _checksums(self, names: Sequence[str]) -> dict[str, list[int]]:
        """Returns the checksums of the named weights.

        Each weight is first cast back to the dtype in which it was sent, since transformers keeps some routers in
        float32.
        """
        held = {name: self._weights[name] for name in names}
        return {name: [checksum(weight.to(self._sent_dtypes.get(name, weight.dtype)))] for name, weight in held.items()}

    async def _serve(self) -> None:
        """Runs steps until all requests are answered. After an interrupt, each request gets its partial response."""
        try:
            while self._replies and not self._interrupted:
                new_rows = self._take_new_rows()
                for row, finish in await self._on_thread(self._step, new_rows):
                    self._reply(row, finish)
            for row in list(self._replies):
                self._reply(row, None)
        except Exception as error:  # noqa: BLE001 (every waiting request raises it)
            for reply in self._replies.values():
                reply.set_exception(error)
        finally:
            self._replies.clear()
            self._waiting.clear()
            self._decoder.clear()
            self._serving, self._interrupted = None, False

    def _take_new_rows(self) -> list[Row]:
        """Takes as many waiting rows as fit in the batch and in one prefill.

        Equal prompts are prefilled once, so they count only once toward `PREFILL_TOKENS`.
        """
        rows: list[Row] = []
        prompt_lengths: dict[bytes, int] = {}
        while self._waiting and len(self._decoder.rows) + len(rows) < self._max_rows:
            prompt_lengths[self._waiting[0].request.key] = self._waiting[0].length
            if rows and len(prompt_lengths) > 1 and sum(prompt_lengths.values()) > PREFILL_TOKENS:
                break
            rows.append(self._waiting.popleft())
        return rows

    def _step(self, new_rows: Sequence[Row]) -> list[tuple[Row, Finish]]:
        """Prefills the new rows, or runs a decoding step if there are none. Returns the rows that finished."""
        if new_rows:
            self._decoder.admit(new_rows)
        else:
            self._decoder.advance()
        finished: list[tuple[Row, Finish]] = []
        for row in reversed(self._decoder.rows):
            if row.token_ids[-1] in self._end_tokens:
                finished.append((row, "stop"))
            elif len(row.token_ids) == row.request.max_new_tokens:
                finished.append((row, "length"))
        for row, _ in finished:
            self._decoder.remove(row)
        return finished

    def _reply(self, row: Row, finish: Finish | None) -> None:
        self._replies.pop(row).set_result(Completion(row.token_ids, row.log_probs, self._version, finish))

    async def _on_thread(self, function: Callable[..., R], *arguments: Any) -> R:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))
