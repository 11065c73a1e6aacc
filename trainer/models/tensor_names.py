"""Tells from a tensor's name which part of a model it belongs to. It needs no torch.

A tower is a model's vision or audio encoder, which sits beside its language model.
"""

import re
from collections.abc import Mapping
from typing import Any

MTP_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
"""The config keys that count a model's layers for multi-token prediction (MTP)."""

_LAYER_INDEX = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_LANGUAGE_MODEL = re.compile(r"(?:model\.)?(?:(?:language|text)_model\.(?:model\.)?|(?=layers\.|embed_tokens|norm\.))")
_KEY_OR_VALUE = re.compile(r"\.self_attn\.[kv]_(?:proj|norm)\.")


def language_model_name(name: str) -> str | None:
    """Returns a tensor's name relative to the language model, or None if the tensor belongs to a tower.

    `name` must come from a model with towers. The output heads count as parts of the language model.
    """
    if match := _LANGUAGE_MODEL.match(name):
        return name[match.end() :]
    return name if name.startswith(("lm_head.", "score.")) else None


def is_vision(name: str) -> bool:
    """Returns whether a tensor of a model with towers is in the vision tower or its projector."""
    return language_model_name(name) is None and "audio" not in name


def in_nested_tower(name: str) -> str:
    """Inserts `vision_model.` after `vision_tower.` in a tensor's name.

    Published weight files and vLLM use this longer name for the tensors of SigLIP and CLIP towers.
    """
    return re.sub(r"\bvision_tower\.(?!vision_model\.)", "vision_tower.vision_model.", name)


def is_mtp(name: str, hf_config: Mapping[str, Any]) -> bool:
    """Returns whether a tensor is for multi-token prediction. Some families store MTP as extra last layers."""
    if ".mtp." in f".{name}":
        return True
    return any(hf_config.get(key) for key in MTP_KEYS) and _is_in_last_layers(name, hf_config, count=0)


def is_skipped(name: str, hf_config: Mapping[str, Any]) -> bool:
    """Returns whether transformers skips a published tensor on purpose, although other engines read it.

    Two kinds of tensors are skipped: those of the MTP layers, and the key and value weights of any layer that reuses an
    earlier layer's keys and values, as some of Gemma 4's layers do.
    """
    shared_layers = hf_config.get("num_kv_shared_layers")
    if shared_layers and _KEY_OR_VALUE.search(name):
        return _is_in_last_layers(name, hf_config, shared_layers)
    return is_mtp(name, hf_config)


def _is_in_last_layers(name: str, hf_config: Mapping[str, Any], count: int) -> bool:
    """Returns whether a tensor is in one of the language model's last `count` layers, or in a layer after them."""
    match = _LAYER_INDEX.search(language_model_name(name) or "")
    return bool(match and int(match[1]) >= hf_config["num_hidden_layers"] - count)
