"""Starts real vLLM samplers cheaply, and compares them with stock transformers."""

import asyncio
import contextlib
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import torch

from hardware import HOST, PLATFORMS, detect_platform
from hardware.vllm_support import VLLM_SUPPORT
from tests.support.containers import VLLM_CACHE
from tests.support.task import SMALL_KV_CACHE_BYTES
from trainer.backends.hf.lora import changing_weights
from trainer.backends.vllm.sampler import VllmSampler
from trainer.distributed.rpc import ThreadWorker, create, gather
from trainer.distributed.weight_buckets import checksum
from trainer.rollout.load_balancer import Affinity
from trainer.rollout.sampler import Request, Sampler
from trainer.rollout.sampler_group import SamplerGroup
from trainer.rollout.weight_sync import HostTransport
from trainer.system.processes import set_env
from trainer.system.stop import Heartbeat
from trainer.types import Sampling

START_METHOD = "forkserver"


@contextlib.contextmanager
def full_runner_process():
    """Yields a function that runs an async function in a process whose engines have vLLM's full model runner.

    On a CPU that runner needs Triton's interpreter, which is chosen once, as Triton is imported.
    """
    variables = VLLM_SUPPORT[detect_platform().name].full_runner_env
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, variables):
            pool.submit(int).result()
        yield lambda function, platform, *rest: pool.submit(_run_on, function, platform.name, *rest).result()


def _run_on(function, platform_name, *arguments):
    return asyncio.run(function(PLATFORMS[platform_name], *arguments))


@contextlib.contextmanager
def forking_engines(platform):
    """On a CPU, forks each engine from one process that has imported vLLM, which saves most of an engine's start."""
    with mock.patch.dict(
        os.environ, VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_CACHE_ROOT=str(VLLM_CACHE)
    ):
        if platform.is_accelerator:
            yield
            return
        set_env(os.environ, VLLM_SUPPORT[platform.name].env(os.environ))
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        context = multiprocessing.get_context(START_METHOD)
        multiprocessing.set_forkserver_preload(["tests.support.vllm_preload"])
        with (
            mock.patch("vllm.v1.engine.utils.get_mp_context", lambda: context),
            mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect()),
        ):
            yield


@contextlib.asynccontextmanager
async def vllm_replica(config, platform, is_frozen=False):
    """Yields a group of one colocated replica. Its buckets are so small that a layer's weights arrive in several."""
    small_cache = mock.patch.dict(VLLM_SUPPORT[HOST.name].options, kv_cache_memory_bytes=SMALL_KV_CACHE_BYTES)
    with forking_engines(platform), small_cache:
        arguments = (config, platform, [0], frozenset(), is_frozen)
        sampler = await create(ThreadWorker("sampler 0"), "sampler", VllmSampler, *arguments)
        group = SamplerGroup([sampler], {0: HostTransport([sampler], 200_000)}, True, Heartbeat(None))
        if is_frozen:
            group.version = sampler.worker._server._objects["sampler"]._version = 0
        try:
            yield group
        finally:
            await sampler.call(Sampler.close)


def sender(model, change=lambda name, tensor: tensor, checked=""):
    """Returns a `SendWeights` for a stock model. `change` may damage a weight on its way, or drop it with None."""
    weights = {name: weight.detach() for name, weight in changing_weights(model).items()}

    async def send_weights(transports):
        changed = ((name, change(name, tensor)) for name, tensor in weights.items())
        sent = [(name, tensor) for name, tensor in changed if tensor is not None]
        await asyncio.to_thread(transports[0].send, sent, torch.device("cpu"))
        matrices = (name for name, tensor in weights.items() if tensor.ndim > 1 and ".layers." in name)
        return {name: checksum(weights[name]) for name in matrices if re.search(checked, name)}

    return send_weights


def perturb(model, scale=0.03):
    """Changes every weight that an update sends, including norms, biases, sinks and buffers."""
    for weight in changing_weights(model).values():
        weight.data += scale * torch.randn_like(weight)


async def sample(replicas, prompts, new_tokens=6, temperature=1.0):
    """Returns each prompt with its response, and the log-probs of all the responses' tokens."""
    requests = [
        Request(prompt, new_tokens, Sampling(new_tokens, temperature), seed) for seed, prompt in enumerate(prompts)
    ]
    ends = await gather(replicas.generate(request, Affinity(0)) for request in requests)
    sequences = [(prompt, end.token_ids) for prompt, end in zip(prompts, ends, strict=True)]
    return sequences, np.concatenate([end.log_probs for end in ends])


@torch.no_grad()
def stock_log_probs(model, sequences, temperature=1.0):
    rows = []
    for prompt, response in sequences:
        ids = torch.tensor([*prompt.tolist(), *response])
        log_probs = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float().div(temperature).log_softmax(-1)
        rows.append(log_probs.gather(1, ids[1:, None])[-len(response) :, 0])
    return torch.cat(rows).numpy()
