"""The sizes of a dense transformer, and the work and the memory that follow from them. It needs no torch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


def has_experts(settings: Mapping[str, Any]) -> bool:
    return any("experts" in key and value for key, value in settings.items())


@dataclass(frozen=True)
class ModelShape:
    layers: int
    width: int
    query_width: int
    key_width: int
    mlp_width: int
    vocabulary: int
    is_tied: bool

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> ModelShape | None:
        """From a `config.json`. None unless it has Llama's keys, and no experts."""
        keys = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "vocab_size")
        if not all(settings.get(key) for key in keys) or has_experts(settings):
            return None
        layers, width, heads, mlp_width, vocabulary = (settings[key] for key in keys)
        head_width = settings.get("head_dim") or width // heads
        key_width = (settings.get("num_key_value_heads") or heads) * head_width
        is_tied = bool(settings.get("tie_word_embeddings"))
        return cls(layers, width, heads * head_width, key_width, mlp_width, vocabulary, is_tied)

    @property
    def layer_parameters(self) -> int:
        return self.width * (2 * self.query_width + 2 * self.key_width + 3 * self.mlp_width)

    @property
    def head_parameters(self) -> int:
        return self.vocabulary * self.width

    @property
    def outer_parameters(self) -> int:
        return self.head_parameters * (1 if self.is_tied else 2)

    @property
    def parameters(self) -> int:
        return self.layers * self.layer_parameters + self.outer_parameters

    def training_flops(self, lengths: Iterable[int], sampled_tokens: int) -> int:
        """Of a forward and a backward pass, without what is computed twice, and with half of each attention square."""
        per_layer = sum(length * (self.layer_parameters + self.query_width * length) for length in lengths)
        return 6 * (self.layers * per_layer + sampled_tokens * self.head_parameters)
