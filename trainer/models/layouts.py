"""Derives from `config.json` the names and shapes of the tensors that a model of a known family must have."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

Shapes = dict[str, tuple[int, ...]]
"""The shape of each tensor, by its name without the base model's prefix `model.`."""

_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")


@dataclass(frozen=True)
class Family:
    """How a model family's tensors differ from Llama's."""

    biases: Mapping[str, str | None] = field(default_factory=dict)
    """Maps each projection that can have a bias to the config key that turns it on.

    None in place of a key means that the projection always has a bias.
    """
    has_qk_norm: bool = False
    is_fused: bool = False
    """Whether the query, key and value projections are fused into one matrix, and the gate and up projections too."""
    has_experts: bool = False
    """Whether it is a mixture of experts whose tensors and config keys are named as in Qwen3-MoE."""
    default_head_dim: int | None = None
    default_kv_heads: int | None = None


_ATTENTION_BIASES = dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), "attention_bias")
FAMILIES = {
    "llama": Family(_ATTENTION_BIASES | dict.fromkeys(("gate_proj", "up_proj", "down_proj"), "mlp_bias")),
    "ministral3": Family(default_head_dim=128, default_kv_heads=8),
    "mistral": Family(default_kv_heads=8),
    "phi3": Family(is_fused=True),
    "qwen2": Family(dict.fromkeys(("q_proj", "k_proj", "v_proj")), default_kv_heads=32),
    "qwen3": Family(_ATTENTION_BIASES, has_qk_norm=True, default_head_dim=128, default_kv_heads=32),
    "qwen3_moe": Family(_ATTENTION_BIASES, has_qk_norm=True, has_experts=True, default_kv_heads=4),
}


def base_model_shapes(hf_config: Mapping[str, Any], stored: Collection[str]) -> Shapes | None:
    """Returns the shapes of a model's tensors without its head, or None if they can't be derived from the config.

    A layer's experts may be stored stacked, or as separate tensors for each expert. The result uses the same form as
    `stored`, the names of the tensors in the weight files.
    """
    family = FAMILIES.get(hf_config.get("model_type", ""))
    is_moe = family is not None and family.has_experts
    experts = hf_config.get("num_experts") or hf_config.get("num_local_experts")
    sizes = [hf_config.get(key) for key in (*_SIZES, "intermediate_size")]
    sizes += [experts, hf_config.get("moe_intermediate_size")] if is_moe else []
    if family is None or hf_config.get("per_layer_config") or not all(isinstance(size, int) and size for size in sizes):
        return None
    width = hf_config["hidden_size"]
    shapes: Shapes = {"embed_tokens.weight": (hf_config["vocab_size"], width), "norm.weight": (width,)}
    for index in range(hf_config["num_hidden_layers"]):
        layer = dict(_attention(family, hf_config))
        is_dense = index in (hf_config.get("mlp_only_layers") or ()) or (index + 1) % (
            hf_config.get("decoder_sparse_step") or 1
        )
        if is_moe and experts and not is_dense:
            is_stacked = f"layers.{index}.mlp.experts.gate_up_proj" in stored
            layer |= _experts(experts, width, hf_config["moe_intermediate_size"], is_stacked)
        else:
            layer |= _mlp("mlp", width, hf_config["intermediate_size"], family.is_fused)
        for name, shape in layer.items():
            shapes[f"layers.{index}.{name}"] = shape
            if _has_bias(family, hf_config, projection=name.split(".")[-2]):
                shapes[f"layers.{index}.{name.removesuffix('weight')}bias"] = shape[:1]
    return shapes


def _has_bias(family: Family, hf_config: Mapping[str, Any], projection: str) -> bool:
    if projection not in family.biases:
        return False
    key = family.biases[projection]
    return key is None or bool(hf_config.get(key))


def _attention(family: Family, hf_config: Mapping[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yields the name and shape of each weight of a layer's attention, and of the layer's two norms."""
    width, heads = hf_config["hidden_size"], hf_config["num_attention_heads"]
    head_dim = hf_config.get("head_dim") or family.default_head_dim or width // heads
    query, key = heads * head_dim, (hf_config.get("num_key_value_heads", family.default_kv_heads) or heads) * head_dim
    outputs = {"qkv_proj": query + 2 * key} if family.is_fused else {"q_proj": query, "k_proj": key, "v_proj": key}
    yield from ((f"self_attn.{name}.weight", (size, width)) for name, size in outputs.items())
    yield "self_attn.o_proj.weight", (width, query)
    if family.has_qk_norm:
        yield from ((f"self_attn.{name}.weight", (head_dim,)) for name in ("q_norm", "k_norm"))
    yield from ((f"{name}_layernorm.weight", (width,)) for name in ("input", "post_attention"))


def _mlp(prefix: str, width: int, inner: int, is_fused: bool = False) -> Shapes:
    outputs = {"gate_up_proj": 2 * inner} if is_fused else {"gate_proj": inner, "up_proj": inner}
    shapes: Shapes = {f"{prefix}.{name}.weight": (size, width) for name, size in outputs.items()}
    return shapes | {f"{prefix}.down_proj.weight": (width, inner)}


def _experts(experts: int, width: int, inner: int, is_stacked: bool) -> Shapes:
    shapes: Shapes = {"mlp.gate.weight": (experts, width)}
    if is_stacked:
        shapes["mlp.experts.gate_up_proj"] = (experts, 2 * inner, width)
        shapes["mlp.experts.down_proj"] = (experts, width, inner)
    else:
        for expert in range(experts):
            shapes |= _mlp(f"mlp.experts.{expert}", width, inner)
    return shapes
