"""The learner and both samplers see images as stock transformers does."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from hardware import HOST
from hardware.ascend import Ascend
from hardware.cuda import Cuda
from tests.support.engines import (
    assert_same_gradient,
    gradient_of,
    objective_for,
    save_checkpoint,
    start_engines,
    train_once,
)
from tests.support.task import SMALL_KV_CACHE_BYTES
from tests.support.vision import GENERAL, PACKED, ROWS, Stock, prompts_of, samples_of, save_vlm, vision_config
from tests.support.vllm_engines import forking_engines, sender, vllm_replica
from trainer.backends.fsdp.export import export_model
from trainer.backends.native.sampler import TorchSampler
from trainer.backends.vllm.sampler import VllmSampler
from trainer.distributed.rpc import ThreadWorker, create, gather
from trainer.errors import BadInput
from trainer.image_refs import shifted
from trainer.images import processor
from trainer.learner.engine_group import EngineGroup
from trainer.models.engine_choice import engine_for
from trainer.models.files import ModelFiles
from trainer.rollout.load_balancer import Affinity
from trainer.rollout.sampler import Request, Sampler
from trainer.rollout.sampler_group import SamplerGroup
from trainer.rollout.weight_sync import HostTransport
from trainer.system.stop import Heartbeat
from trainer.types import Sample, Sampling, Trajectory

QUICK = ("qwen3_vl", "gemma3")
"""The families that are also tested on the oldest supported libraries."""


def marked(kinds):
    return [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in kinds]


@pytest.fixture(scope="module", params=marked(PACKED + GENERAL))
def vlm(request, tmp_path_factory):
    return save_vlm(tmp_path_factory.mktemp("vlm") / request.param, request.param)


def test_prompts_have_the_tokens_of_the_stock_processor(task, vlm):
    prompts, stock = prompts_of(vision_config(task, vlm)), Stock(vlm)
    for prompt, row in zip(prompts, ROWS, strict=True):
        assert Trajectory.of(prompt).token_ids.tolist() == stock.inputs(row)["input_ids"][0].tolist()
        assert prompt.length == len(Trajectory.of(prompt).token_ids)


@pytest.mark.parametrize("train_vision", [False, True])
def test_log_probs_and_gradients_are_those_of_stock_transformers(task, vlm, train_vision):
    settings = f"model.train_vision={train_vision}", f"trainer.gradient_checkpointing={train_vision}"
    config = vision_config(task, vlm, *settings)
    samples = samples_of(prompts_of(config))
    want, log_probs = Stock(vlm).gradient(samples, with_tower=train_vision)

    async def run():
        engines = await start_engines(config)
        # In one row, the first two samples share their prompt, and the third has the same tokens but another image.
        for budget in (2000, 1) if vlm.name in PACKED else (1,):
            got, result = await gradient_of(engines, samples, objective_for(config, samples), budget)
            np.testing.assert_allclose(np.concatenate(result.outputs), log_probs, atol=1e-4)
            assert_same_gradient(got, want)

    asyncio.run(run())


def requests_for(prompts, rows):
    starts = (Trajectory.of(prompts[row]) for row in rows)
    return [Request(start.token_ids, 5, Sampling(5, 1.0), seed, start.images) for seed, start in enumerate(starts)]


async def follow_an_update_of_the_tower(replicas, config):
    """Samples before and after an update that changes only the tower, and compares with stock transformers."""
    stock, prompts, rows = Stock(config.model.path), prompts_of(config), (0, 0, 1, 2, 3)
    stock.model.requires_grad_(False)
    before = None
    for version in range(2):
        for name, weight in stock.model.named_parameters():
            weight += version * ("vis" in name) * 0.05 * torch.randn_like(weight)
        await replicas.update_weights(version, sender(stock.model, checked="language|text"))
        requests = requests_for(prompts, rows)
        await replicas.generate(requests[0], Affinity(0))
        ends = await gather(replicas.generate(request, Affinity(0)) for request in requests)
        compared = 0
        for row, end in zip(rows, ends, strict=True):
            # Stock transformers would take a sampled placeholder for a part of an image.
            if min(end.token_ids) > 6:
                want = stock.log_probs(stock.inputs(ROWS[row]), end.token_ids)
                np.testing.assert_allclose(end.log_probs, want, atol=1e-4)
                compared += 1
        assert compared >= 3
        if before:
            assert abs(stock.log_probs(stock.inputs(ROWS[0]), before.token_ids[:1]).item() - before.log_probs[0]) > 1e-3
        before = ends[0]
        await replicas.sleep()


async def torch_replica(config):
    sampler = await create(ThreadWorker("sampler 0"), "sampler", TorchSampler, config, HOST, [0], frozenset())
    return SamplerGroup([sampler], {0: HostTransport([sampler], 200_000)}, True, Heartbeat(None))


def test_the_torch_sampler_follows_an_update_of_the_tower(task, vlm):
    async def run(*settings):
        config = vision_config(task, vlm, "model.train_vision=true", *settings)
        await follow_an_update_of_the_tower(await torch_replica(config), config)

    asyncio.run(run())
    if vlm.name == "qwen3_vl":
        asyncio.run(run("model.packing=false"))


async def after_a_sampled_placeholder(config, replicas):
    """Checks a second turn with an image, after a first in which the policy has sampled an image's token."""
    prompts = prompts_of(config)
    span = prompts[1].images[0]
    placeholders = [prompts[0].token_ids[prompts[0].images[0].start], np.bincount(span.token_ids).argmax()]
    first = Trajectory.of(prompts[0]).append_sampled(placeholders, [0.0] * 2, 0, "stop")
    context = first.append_observation(prompts[1].token_ids.tolist(), prompts[1].images)
    assert context.images[1].start == shifted(prompts[1].images, len(first.token_ids))[0].start
    await replicas.update_weights(0, sender(Stock(config.model.path).model, checked="language|text"))
    end = await replicas.generate(Request(context.token_ids, 4, Sampling(4, 1.0), 0, context.images), Affinity(0))
    sample = Sample.of(context.append_sampled(end.token_ids, end.log_probs, 0, "stop"))
    ranks = EngineGroup.of(await start_engines(config), config)
    seen, blind = await ranks.log_probs([sample, replace(sample, images=sample.images[:1])])
    np.testing.assert_allclose(seen[2:], end.log_probs, atol=1e-4)
    assert np.abs(blind - seen).max() > 1e-3


def test_a_sampled_placeholder_is_an_ordinary_token(task, vlm):
    async def run(config):
        await after_a_sampled_placeholder(config, await torch_replica(config))

    asyncio.run(run(vision_config(task, vlm)))


VLLM = f"{{max_num_batched_tokens: 512, kv_cache_memory_bytes: {SMALL_KV_CACHE_BYTES}, skip_mm_profiling: true}}"
ROLLOUT = f"rollout={{max_response_tokens: 90, max_concurrent_responses: 4, vllm: {VLLM}}}"


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.parametrize("kind", PACKED)
def test_vllm_follows_an_update_of_the_tower(task, tmp_path, kind):
    config = vision_config(task, save_vlm(tmp_path / kind, kind), "model.train_vision=true", ROLLOUT)

    async def run():
        async with vllm_replica(config, HOST) as replicas:
            await follow_an_update_of_the_tower(replicas, config)
            await after_a_sampled_placeholder(config, replicas)

    asyncio.run(run())


@pytest.fixture
def causal_images(monkeypatch):
    """Gives Gemma 3's images the causal mask that they get in vLLM on a CPU, so that all the rest can be compared."""
    monkeypatch.setattr(
        "transformers.models.gemma3.modeling_gemma3.get_block_sequence_ids_for_mask",
        lambda token_type_ids, device=None: torch.full_like(token_type_ids, -1),
    )


def test_vllm_is_not_used_where_it_would_give_gemmas_images_a_causal_mask(task, tmp_path):
    model = save_vlm(tmp_path / "gemma3", "gemma3")
    auto, forced = (vision_config(task, model, f"rollout.engine={name}") for name in ("auto", "vllm"))
    assert [engine_for(auto, platform()).name for platform in (Cuda, Ascend)] == ["vllm", "torch"]
    with pytest.raises(BadInput, match="the tokens of an image see each other"):
        engine_for(forced, HOST)


@pytest.mark.vllm
@pytest.mark.slow
@pytest.mark.usefixtures("causal_images")
@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        ("qwen3_vl", "model.train_vision=true"),
        ("gemma3", "model.train_vision=true"),
        ("idefics3", "model.train_vision=false"),
        ("qwen2_5_vl", "model.lora.rank=4"),
    ],
)
def test_vllm_samples_from_a_learners_weights_and_loads_their_export(task, tmp_path, kind, setting):
    config = vision_config(task, save_vlm(tmp_path / kind, kind), setting, ROLLOUT, "data.max_image_tokens=16")
    prompts = prompts_of(config)
    request = requests_for(prompts, [3])[0]

    async def assert_as_learner(end, ranks):
        trajectory = Trajectory.of(prompts[3]).append_sampled(end.token_ids, end.log_probs, 0, "stop")
        np.testing.assert_allclose(end.log_probs, (await ranks.log_probs([Sample.of(trajectory)]))[0], atol=1e-4)

    async def run():
        ranks = EngineGroup.of(await start_engines(config), config)
        await train_once(ranks, config, samples_of(prompts))
        async with vllm_replica(config, HOST) as replicas:
            await replicas.update_weights(0, ranks.send_weights)
            await assert_as_learner(await replicas.generate(request, Affinity(0)), ranks)
        checkpoint = await save_checkpoint(ranks, config, tmp_path / "checkpoint")
        export_model(checkpoint, tmp_path / "export", "float32", False)
        exported = vision_config(task, tmp_path / "export", ROLLOUT, "data.max_image_tokens=16")
        with forking_engines(HOST):
            frozen = await create(
                ThreadWorker("sampler 0"), "sampler", VllmSampler, exported, HOST, [0], frozenset(), True
            )
            try:
                await assert_as_learner(await frozen.call(Sampler.generate, request), ranks)
            finally:
                await frozen.call(Sampler.close)

    asyncio.run(run())


@pytest.mark.parametrize("train_vision", [False, True])
def test_an_export_has_the_published_names_and_the_processor(task, vlm, tmp_path, train_vision):
    config = vision_config(task, vlm, f"model.train_vision={train_vision}")
    samples = samples_of(prompts_of(config))

    async def run():
        ranks = EngineGroup.of(await start_engines(config), config)
        await train_once(ranks, config, samples)
        export_model(await save_checkpoint(ranks, config, tmp_path / "saved"), tmp_path / "export", "float32", False)
        return np.concatenate(await ranks.log_probs(samples))

    np.testing.assert_allclose(asyncio.run(run()), Stock(tmp_path / "export").gradient(samples)[1], atol=1e-4)
    before, after = (
        {name.removeprefix("model.") for name in ModelFiles(folder).tensors() if "vis" in name}
        for folder in (vlm, tmp_path / "export")
    )
    assert before == after


def test_a_groups_image_is_decoded_and_encoded_once(task, vlm, monkeypatch):
    config, opened, encoded = vision_config(task, vlm), [], []
    prompts, open_image = prompts_of(config), processor.open_image
    monkeypatch.setattr(processor, "open_image", lambda image: opened.append(image) or open_image(image))

    def count(module, inputs, output):
        if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d):
            encoded.append(module)

    async def run():
        replicas, ranks = await torch_replica(config), EngineGroup.of(await start_engines(config), config)
        await replicas.update_weights(0, ranks.send_weights)
        with torch.nn.modules.module.register_module_forward_hook(count):
            await gather(replicas.generate(request, Affinity(0)) for request in requests_for(prompts, [0] * 4))
            assert len(opened) == len(encoded) == 1
            samples = samples_of(prompts, [0] * 4)
            await ranks.log_probs(samples)
            await ranks.forward_backward(samples, objective_for(config, samples))
            assert len(opened) == len(encoded) == 2

    asyncio.run(run())
