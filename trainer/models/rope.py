"""Reads the settings of a model's rotary embedding (RoPE) from its `config.json`, as transformers does."""

from collections.abc import Mapping
from typing import Any


def rope_settings(hf_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the RoPE settings under the names that transformers uses now.

    If a config has both `rope_parameters` and the older key `rope_scaling`, only `rope_scaling` is read.
    """
    rope = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
    original = hf_config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")
    return {"rope_type": rope.get("type"), **rope, "original_max_position_embeddings": original}


def yarn_positions(hf_config: Mapping[str, Any]) -> int | None:
    """Returns the context length with YaRN if it exceeds `max_position_embeddings`, and otherwise None.

    Qwen's documentation tells users to add YaRN to the config without raising `max_position_embeddings`.
    """
    rope = rope_settings(hf_config)
    factor, original = rope.get("factor"), rope["original_max_position_embeddings"]
    if rope["rope_type"] != "yarn" or not isinstance(factor, int | float) or not isinstance(original, int):
        return None
    positions = int(factor * original)
    return positions if positions > (hf_config.get("max_position_embeddings") or positions) else None


def context_length(hf_config: Mapping[str, Any]) -> int | None:
    """Returns the number of positions that a model has, or None if its config doesn't say."""
    return yarn_positions(hf_config) or hf_config.get("max_position_embeddings") or hf_config.get("n_positions")


def lost_theta(hf_config: Mapping[str, Any]) -> float | None:
    """Returns the model's RoPE base (`rope_theta`) if transformers would ignore it, or else None.

    The base is lost when `rope_scaling` is added to a config that has `rope_parameters`, because `rope_scaling` then
    replaces `rope_parameters` entirely. A base that equals the model type's default doesn't count as lost.
    """
    scaling = hf_config.get("rope_scaling")
    theta: float | None = (hf_config.get("rope_parameters") or {}).get("rope_theta")
    if not scaling or theta is None or "rope_theta" in scaling or "rope_theta" in hf_config:
        return None
    from transformers import CONFIG_MAPPING

    model_type = hf_config.get("model_type")
    is_default = model_type in CONFIG_MAPPING and getattr(CONFIG_MAPPING[model_type], "default_theta", None) == theta
    return None if is_default else theta
