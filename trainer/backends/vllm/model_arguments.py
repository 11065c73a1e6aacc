"""Chooses the engine arguments that make vLLM build the same model as the learner.

Quantized weights are dequantized, LoRA is enabled if the run has an adapter, and unused vision or audio towers are left
out.
"""

import functools
from typing import Any

from trainer.config.schema import ModelConfig
from trainer.models.architecture import Architecture
from trainer.models.files import ModelFiles
from trainer.models.lora import Adapter
from trainer.models.rope import yarn_positions
from trainer.models.shape import has_experts

ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM allows for `max_lora_rank`. vLLM pads an adapter of a smaller rank with zeros."""
DEQUANTIZING_FORMAT = "baton_mxfp4"
"""The `load_format` under which the worker extension registers `DequantizingLoader`."""


def model_arguments(model: ModelConfig, is_frozen: bool = False) -> dict[str, Any]:
    """Returns the engine arguments that depend on the model's files and on its adapter.

    A frozen model, such as a judge, is loaded as it is stored, even if that is quantized.
    """
    files = ModelFiles(model.path)
    arguments: dict[str, Any] = {"load_format": "hf"} if is_frozen else _weight_arguments(files, Adapter.of(model))
    if Architecture.of(files).has_towers and not model.vision:
        arguments["language_model_only"] = True
    # vLLM limits a context to `max_position_embeddings` even if YaRN extends it.
    positions = yarn_positions(files.text_config)
    changes = {"max_position_embeddings": positions} if positions else {}
    if "quantization_config" in files.text_config and not is_frozen:
        arguments["hf_overrides"] = functools.partial(_without_quantization, changes)
    elif changes:
        arguments["hf_overrides"] = {"text_config": changes} if files.config.get("text_config") else changes
    return arguments


def _weight_arguments(files: ModelFiles, adapter: Adapter | None) -> dict[str, Any]:
    if adapter is None:
        # "dummy" skips reading the files. They aren't needed, because the first update sends every weight.
        return {"load_format": "dummy"}
    return {
        # Mistral's folders have weights in both Mistral's format and Hugging Face's. With "auto" instead of "hf", vLLM
        # would prefer Mistral's format.
        "load_format": DEQUANTIZING_FORMAT if "quantization_config" in files.text_config else "hf",
        "enable_lora": True,
        "max_lora_rank": next(rank for rank in ADAPTER_RANKS if rank >= adapter.rank),
        # Without a list of targets, vLLM would allocate and run an adapter for every expert.
        "lora_target_modules": adapter.targets if has_experts(files.text_config) else None,
    }


def _without_quantization(text_changes: dict[str, Any], hf_config: Any) -> Any:
    """Applies `text_changes` to the model's config, and deletes its `quantization_config`.

    Setting that key to None is not enough, because vLLM's gpt-oss then fails.
    """
    text_config = hf_config.get_text_config()
    text_config.update(text_changes)
    for config in (hf_config, text_config):
        vars(config).pop("quantization_config", None)
    return hf_config
