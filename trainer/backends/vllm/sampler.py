"""Implements `Sampler` with vLLM's `AsyncLLM`."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import os
import pickle
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hardware import Platform
from hardware.vllm_support import VLLM_SUPPORT
from trainer.backends.vllm.adapter_loading import AdapterUpdate, adapter_request
from trainer.backends.vllm.image_prompts import ImagePrompts, image_arguments
from trainer.backends.vllm.model_arguments import model_arguments
from trainer.backends.vllm.weight_loading import ModelUpdate, QuantizingUpdate
from trainer.config import Config
from trainer.distributed.weight_buckets import Bucket
from trainer.errors import BadInput, RunError, suggest
from trainer.images.processor import ImageProcessor
from trainer.models.files import ModelFiles
from trainer.models.lora import Adapter
from trainer.models.memory import default_memory_utilization
from trainer.models.parallelism import count_experts
from trainer.rollout.sampler import NO_VERSION, Completion, ReplicaNodes, Request, UpdateAck
from trainer.rollout.weight_sync import in_shared_memory
from trainer.seeds import derive_seed
from trainer.system.crashes import find_crash
from trainer.system.processes import block_stop_signals_for_children, set_env

_SPECULATION: dict[str, dict[str, Any]] = {
    "ngram": {"num_speculative_tokens": 3, "prompt_lookup_min": 2, "prompt_lookup_max": 5},
    "suffix": {"num_speculative_tokens": 3},
    # The learner has no multi-token prediction (MTP) layers to send, so vLLM's draft model reads them from the files.
    "mtp": {"num_speculative_tokens": 1, "draft_load_config": {"load_format": "hf"}},
}
_LOGGED_ERROR = re.compile(r" ERROR .*?\] ([\w.]*(?:Error|Exception): .*)")


def needs_full_runner(config: Config) -> bool:
    """Returns whether the run needs a vLLM model runner that supports speculative decoding and router replay.

    On some platforms the default model runner doesn't, and `VllmSupport` has the settings that select the full one.
    """
    return config.rollout.speculation is not None or config.algorithm.router_replay


def engine_arguments(config: Config, platform: Platform, is_frozen: bool = False) -> dict[str, Any]:
    """Returns vLLM's engine arguments.

    `rollout.vllm` overrides Baton's defaults, but not the arguments that Baton must control.
    """
    rollout, is_colocated = config.rollout, config.rollout.devices == "shared"
    support = VLLM_SUPPORT[platform.name]
    # `config_format` is set because Mistral's folders also hold a config in Mistral's own format. If vLLM read that
    # config, it would expect different weight names.
    defaults: dict[str, Any] = {"config_format": "hf", "enable_prefix_caching": True, "disable_log_stats": True}
    defaults |= support.options
    if platform.is_accelerator:
        defaults["gpu_memory_utilization"] = default_memory_utilization(config)
    if rollout.max_concurrent_responses:
        defaults["max_num_seqs"] = rollout.max_concurrent_responses
    if config.trainer.mode == "async":
        # Requests for the next training batch must not queue behind requests for later batches.
        defaults["scheduling_policy"] = "priority"
    if rollout.kv_cache_precision != "auto":
        defaults["kv_cache_dtype"] = rollout.kv_cache_precision
    if rollout.weight_precision != "auto":
        defaults["quantization"] = rollout.weight_precision
    if rollout.speculation:
        defaults["speculative_config"] = {"method": rollout.speculation} | _SPECULATION[rollout.speculation]
    if rollout.expert_parallel:
        defaults["enable_expert_parallel"] = True
    if config.algorithm.router_replay:
        defaults["enable_return_routed_experts"] = True
    if needs_full_runner(config):
        defaults |= support.full_runner_options
    if rollout.tensor_parallel > 1:
        defaults["distributed_executor_backend"] = "mp"
    for key, value in rollout.vllm.items():
        default = defaults.get(name := key.replace("-", "_"))
        defaults[name] = default | value if isinstance(default, dict) and isinstance(value, dict) else value
    return {
        **defaults,
        "model": config.model.path,
        "trust_remote_code": config.model.trust_remote_code,
        "dtype": platform.compute_dtype,
        **model_arguments(config.model, is_frozen),
        "skip_tokenizer_init": True,
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "max_model_len": config.max_sequence_tokens,
        "tensor_parallel_size": rollout.tensor_parallel,
        "enable_sleep_mode": is_colocated and support.sleep_level > 0 and not is_frozen,
        "worker_extension_cls": "trainer.backends.vllm.worker_extension.WeightReceiver",
    }


@contextlib.contextmanager
def _reporting_root_cause() -> Iterator[None]:
    """Replaces vLLM's "see root cause above" error with the error that its failed process logged.

    Ray redirects this worker's stdout and stderr to files, so the logged error can be read back from those files.
    """
    try:
        yield
    except Exception as error:
        if "root cause" in str(error):
            for stream in filter(Path.is_file, (Path("/proc/self/fd/1"), Path("/proc/self/fd/2"))):
                output = stream.read_text(errors="replace")
                if crash := find_crash(output):
                    raise RuntimeError(
                        f"vLLM crashed in native code ({crash[0]}); the stacks of all its threads are in the node's "
                        f"log\n{crash[1]}"
                    ) from error
                if cause := _LOGGED_ERROR.search(output):
                    raise RuntimeError(f"vLLM failed with {cause[1]}") from error
        raise


def _prepare_process(
    config: Config,
    platform: Platform,
    devices: Sequence[int],
    processor: ImageProcessor | None,
    nodes: ReplicaNodes | None,
    is_frozen: bool = False,
) -> Any:
    """Sets up this process for vLLM, imports it, and returns its `AsyncEngineArgs`."""
    support = VLLM_SUPPORT[platform.name]
    os.environ.update(support.full_runner_env if needs_full_runner(config) else {})
    set_env(os.environ, {**platform.sampler_env(devices, os.environ), **support.env(os.environ)})
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_WORKER_MULTIPROC_METHOD="spawn", PYTHONFAULTHANDLER="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    block_stop_signals_for_children()
    # vLLM is imported only now, because it reads the environment variables during the import.
    import vllm

    arguments = engine_arguments(config, platform, is_frozen) | (image_arguments(processor) if processor else {})
    if nodes:
        arguments |= {
            "nnodes": nodes.count,
            "node_rank": nodes.index,
            "master_addr": nodes.ip,
            "master_port": nodes.port,
        }
    known = [field.name for field in dataclasses.fields(vllm.AsyncEngineArgs)]
    if unknown := [key for key in arguments if key not in known]:
        raise BadInput(*(f"rollout.vllm.{key}: vLLM has no such option; {suggest(key, known)}" for key in unknown))
    return vllm.AsyncEngineArgs(**arguments)


class VllmFollower:
    """Runs vLLM's workers on one node of a replica that spans nodes. The engine on the first node drives them."""

    def __init__(self, config: Config, platform: Platform, devices: Sequence[int], nodes: ReplicaNodes) -> None:
        processor = ImageProcessor(config.model, config.data) if config.model.vision else None
        arguments = _prepare_process(config, platform, devices, processor, nodes)
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.executor.multiproc_executor import MultiprocExecutor

        with _reporting_root_cause():
            resolved = arguments.create_engine_config(UsageContext.LLM_CLASS, headless=True)
            self._executor = MultiprocExecutor(resolved, monitor_workers=False)


class VllmSampler:
    """One vLLM replica on `devices`. `Sampler` documents the public methods."""

    def __init__(
        self,
        config: Config,
        platform: Platform,
        devices: Sequence[int],
        end_tokens: frozenset[int],
        is_frozen: bool = False,
        nodes: ReplicaNodes | None = None,
    ) -> None:
        support = VLLM_SUPPORT[platform.name]
        processor = ImageProcessor(config.model, config.data) if config.model.vision else None
        arguments = _prepare_process(config, platform, devices, processor, nodes, is_frozen)
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        with _reporting_root_cause():
            # `usage_context` selects the batch limits that vLLM has tuned for offline generation on this device.
            self._engine = AsyncLLM.from_engine_args(arguments, usage_context=UsageContext.LLM_CLASS)
        self._image_prompts = ImagePrompts(processor, self._engine.renderer) if processor else None
        self._returns_experts = config.algorithm.router_replay
        self._expert_dtype = np.min_scalar_type(max(count_experts(ModelFiles(config.model.path).text_config) - 1, 0))
        self._end_tokens = sorted(end_tokens)
        adapter = Adapter.of(config.model)
        whole_update = ModelUpdate if config.rollout.weight_precision == "auto" else QuantizingUpdate
        self._update = functools.partial(AdapterUpdate, adapter) if adapter else whole_update
        self._adapter_request = adapter_request() if adapter else None
        # Sleep level 2 discards the weights. An update would not restore LoRA's base model or the MTP layers, so with
        # either of those vLLM sleeps at level 1, which keeps the weights on the host.
        keeps_weights = adapter or config.rollout.speculation == "mtp"
        self._sleep_level = min(support.sleep_level, 1) if keeps_weights else support.sleep_level
        self._is_asleep = False
        self._version = NO_VERSION
        self._request_ids = map(str, itertools.count())
        self._running: set[str] = set()
        self._arrived: dict[int, tuple[Bucket, asyncio.Future[None]]] = {}

    async def generate(self, request: Request) -> Completion:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        sampling = request.sampling
        parameters = SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k or 0,
            max_tokens=request.max_new_tokens,
            seed=derive_seed(request.seed, len(request.token_ids)),
            stop_token_ids=self._end_tokens,
            logprobs=0,
            detokenize=False,
            routed_experts_prompt_start=request.recorded_experts if self._returns_experts else 0,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        request_id, prompt = next(self._request_ids), {"prompt_token_ids": request.token_ids.tolist()}
        if request.images:
            assert self._image_prompts is not None
            prompt = await self._image_prompts.engine_input(request)
        self._running.add(request_id)
        try:
            with _reporting_root_cause():
                stream = self._engine.generate(
                    prompt, parameters, request_id, lora_request=self._adapter_request, priority=request.priority
                )
                outputs = [output async for output in stream]
        finally:
            self._running.discard(request_id)
        result = outputs[-1].outputs[0]
        if result.finish_reason not in ("stop", "length", "abort"):
            raise RuntimeError(f"vLLM ended a request with {result.finish_reason!r}")
        token_ids = list(result.token_ids)
        log_probs = [top[token].logprob for token, top in zip(token_ids, result.logprobs or (), strict=True)]
        finish = None if result.finish_reason == "abort" else result.finish_reason
        experts = None
        if self._returns_experts and token_ids:
            # The last token was routed to no experts, because it never went through the model. The caller already has
            # the routing of the first `recorded_experts` tokens.
            count = len(request.token_ids) + len(token_ids) - 1 - request.recorded_experts
            if result.routed_experts is None or len(result.routed_experts) < count:
                raise RuntimeError("vLLM did not return the experts of every token")
            experts = result.routed_experts[:count].astype(self._expert_dtype, copy=False)
        return Completion(token_ids, log_probs, self._version, finish, experts)

    async def describe_limits(self) -> str:
        resolved = self._engine.vllm_config
        scheduler, cache = resolved.scheduler_config, resolved.cache_config
        longest = resolved.model_config.max_model_len
        tokens = cache.num_gpu_blocks * cache.block_size
        return (
            f"Each vLLM replica has max_num_seqs={scheduler.max_num_seqs}, "
            f"max_num_batched_tokens={scheduler.max_num_batched_tokens} and a KV cache of {tokens:,} tokens, "
            f"which is {tokens // longest:,} sequences at the maximum length ({longest:,} tokens)."
        )

    async def interrupt(self) -> None:
        await self._engine.abort(list(self._running))

    async def sleep(self) -> None:
        self._version = NO_VERSION
        if self._sleep_level and not self._is_asleep:
            await self._engine.sleep(level=self._sleep_level)
            self._is_asleep = True

    async def begin_update(self) -> None:
        self._version = NO_VERSION
        if self._is_asleep:
            await self._engine.wake_up(tags=["weights"])
        await self._engine.collective_rpc("baton_begin_update", args=(pickle.dumps(self._update),))

    async def load_bucket(self, bucket: Bucket) -> None:
        # Several learner ranks (lanes) may send at once, each with a bucket for one of vLLM's workers. A
        # `collective_rpc` goes to all workers together, so each call waits until the buckets of all lanes have arrived.
        self._arrived[bucket.lane] = in_shared_memory(bucket), asyncio.get_running_loop().create_future()
        if len(self._arrived) < bucket.lanes:
            await self._arrived[bucket.lane][1]
            return
        buckets, waiting = zip(*(self._arrived.pop(lane) for lane in range(bucket.lanes)), strict=True)
        try:
            await self._engine.collective_rpc("baton_load_bucket", args=(pickle.dumps(list(buckets)),))
        finally:
            for lane in waiting:
                lane.set_result(None)

    async def finish_update(self, version: int, checked_names: Sequence[str]) -> UpdateAck:
        if self._is_asleep:
            await self._engine.wake_up(tags=["kv_cache"])
            self._is_asleep = False
        shards = await self._engine.collective_rpc("baton_finish_update", args=(list(checked_names),))
        if missing := sorted({name for shard in shards for name in shard["missing"]}):
            raise RunError(f"the update left {len(missing)} of vLLM's weights unset, such as {missing[0]}")
        if await self._engine.reset_prefix_cache() is False:
            raise RunError("vLLM kept its prefix cache, which was computed with older weights")
        if self._image_prompts:
            # vLLM caches the vision tower's outputs separately from the prefix cache.
            await self._engine.reset_encoder_cache()
        self._version = version
        return UpdateAck(
            version, {name: [shard["checksums"][name] for shard in shards] for name in shards[0]["checksums"]}
        )

    async def close(self) -> None:
        # vLLM's processes have SIGTERM blocked, so they are killed at once, without a grace period.
        self._engine.shutdown(timeout=0)
