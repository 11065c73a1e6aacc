"""Real vLLM follows weight updates for each family, and gives the log-probs of stock transformers."""

import asyncio

import numpy as np
import pytest
import torch

from hardware import HOST
from tests.support.engines import stock_model
from tests.support.families import FAMILIES, TOWERS, quantize_experts, save_family
from tests.support.task import SMALL_KV_CACHE_BYTES
from tests.support.vllm_engines import perturb, sample, sender, stock_log_probs, vllm_replica
from trainer.backends.hf.frozen import ignore_placeholders
from trainer.backends.hf.loading import has_towers
from trainer.errors import RunError
from trainer.models.lora import Adapter

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

_TOKENS = np.random.default_rng(0).integers(3, 46, 200, dtype=np.int32)
PROMPTS = [_TOKENS[:150], _TOKENS[:170], _TOKENS[180:]]
"""Longer than the window. The first two share more than a block of vLLM's prefix cache."""

_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
VARIANTS = {
    "gemma4_moe": (
        "gemma4_text",
        {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0},
    ),
    "gemma2": (
        "gemma2",
        {
            "sliding_window": 16,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
            "tie_word_embeddings": True,
        },
    ),
    "mixtral": ("mixtral", {"num_local_experts": 8}),
    "qwen2_moe": ("qwen2_moe", _EXPERTS | {"shared_expert_intermediate_size": 64}),
    "olmoe": ("olmoe", {"num_experts": 8, "num_experts_per_tok": 2, "head_dim": 32, "hidden_size": 128}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS),
    "yarn": ("qwen3", {"max_position_embeddings": 64, "rope_parameters": _YARN}),
}
"""The model type and the settings of each model that is not one of `FAMILIES` or `TOWERS`."""
MODELS = [*FAMILIES, *TOWERS, *VARIANTS, "mxfp4"]


def save(folder, name):
    if name == "mxfp4":
        return quantize_experts(save_family(folder, "gpt_oss"))
    model_type, changes = VARIANTS.get(name, (name, {}))
    return save_family(folder, model_type, **changes)


def configure(task, folder, *overrides):
    options = f"{{max_num_batched_tokens: 128, kv_cache_memory_bytes: {SMALL_KV_CACHE_BYTES}}}"
    rollout = f"rollout={{max_response_tokens: 200, max_concurrent_responses: 4, vllm: {options}}}"
    return task.config(f"model.path={folder}", rollout, *overrides)


def policy_of(config):
    """Returns the stock model, with an adapter from peft if the config has one."""
    import peft

    model = stock_model(config.model.path).float()
    ignore_placeholders(model.config)
    if adapter := Adapter.of(config.model):
        peft.inject_adapter_in_model(peft.LoraConfig(**adapter.peft_settings(has_towers(model))), model)
    return model


async def follow_two_updates(replicas, model, assert_close):
    torch.manual_seed(0)
    sequences = sampled = None
    for version in range(2):
        perturb(model)
        if sequences:
            assert np.abs(sampled - stock_log_probs(model, sequences)).max() > 0.05
        await replicas.update_weights(version, sender(model))
        # The first request fills the prefix cache for the others.
        await sample(replicas, PROMPTS[:1])
        sequences, sampled = await sample(replicas, PROMPTS)
        assert_close(sampled, stock_log_probs(model, sequences))
        await replicas.sleep()


def assert_exact(sampled, expected):
    np.testing.assert_allclose(sampled, expected, atol=1e-4)


def follow_and_notice_damage(config, part):
    """Checks two updates, and then that damage to a weight whose name has `part` is noticed, and so is its loss."""
    model = policy_of(config)

    async def run():
        async with vllm_replica(config, HOST) as replicas:
            await follow_two_updates(replicas, model, assert_exact)
            for message, change in {
                "stale or damaged": lambda name, tensor: tensor * 2 if part in name else tensor,
                "weights unset": lambda name, tensor: None if part in name else tensor,
            }.items():
                with pytest.raises(RunError, match=message):
                    await replicas.update_weights(2, sender(model, change))

    asyncio.run(run())


@pytest.mark.parametrize("name", MODELS)
def test_vllm_follows_two_updates_of_all_weights(task, tmp_path, name):
    follow_and_notice_damage(configure(task, save(tmp_path / "model", name)), "1.self_attn.o_proj.weight")


@pytest.mark.parametrize("name", MODELS)
def test_vllm_follows_two_updates_of_an_adapter(task, tmp_path, name):
    config = configure(task, save(tmp_path / "model", name), "model.lora={rank: 3, alpha: 12}")
    follow_and_notice_damage(config, "1.self_attn.q_proj.lora_A")
