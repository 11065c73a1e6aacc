import json
import os
import shutil

import pytest
from transformers import AutoConfig

from trainer.errors import BadInput
from trainer.inputs import load_inputs
from trainer.model_checks import model_faults
from trainer.model_files import ModelFiles


def faults(task, folder, model_type, *overrides, **settings):
    AutoConfig.for_model(model_type, **settings).save_pretrained(folder)
    config = task.config("rollout.max_response_tokens=5000", "trainer.max_tokens_per_device=9000", *overrides)
    return " ".join(model_faults(config, ModelFiles(folder)))


@pytest.mark.parametrize(
    ("model_type", "settings", "feature"),
    [
        ("mistral", {"sliding_window": 4096}, "sliding window of 4096"),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 2}, "sliding window"),
        ("gemma3_text", {}, "sliding window"),
        ("gemma2", {}, "soft cap"),
        ("qwen3_next", {}, "recurrent"),
        ("jamba", {}, "recurrent"),
        ("mamba2", {}, "recurrent"),
        ("cohere", {}, "scales its logits"),
        ("qwen3_moe", {}, "vLLM rearranges its experts' weights"),
        ("t5", {}, "no text-only causal model"),
    ],
)
def test_what_packing_would_get_wrong_is_refused_by_name(task, tmp_path, model_type, settings, feature):
    found = faults(task, tmp_path, model_type, **settings)
    assert f"the {model_type} model" in found and feature in found


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("qwen3", {}), ("qwen2", {}), ("llama", {"max_position_embeddings": 8192}), ("mistral", {"sliding_window": 5032})],
)
def test_ordinary_models_and_windows_that_never_slide_pass(task, tmp_path, model_type, settings):
    assert faults(task, tmp_path, model_type, **settings) == ""


def test_sizes_that_the_model_cannot_take_are_refused(task, tmp_path):
    found = faults(task, tmp_path, "llama", "rollout.tensor_parallel=3", max_position_embeddings=2048)
    assert "the model has 2048 positions" in found and "3 does not divide the model's 32 attention heads" in found


def test_a_missing_or_cut_shard_is_found(task, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": "model.safetensors", "b": "two"}})
    )
    os.truncate(folder / "model.safetensors", 100_000)
    with pytest.raises(BadInput, match=r"(?s)model\.safetensors is cut short.*two is missing"):
        load_inputs(task.config(f"model.path={folder}"))


def test_a_reward_for_a_source_that_no_row_has_is_refused(task):
    with pytest.raises(BadInput, match=r"by_source\.trian: no row .* did you mean train"):
        load_inputs(task.config("reward.by_source={trian: math}"))
