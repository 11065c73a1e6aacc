"""Decides from a model's `config.json` whether it takes the packed or the general path. This module needs no torch.

Every causal model that transformers loads can train on the general path, which runs one sequence at a time through the
model's own forward pass. The packed path puts many sequences in one row, and has further optimizations. By default, a
model takes the packed path only if that path is known to give the same outputs.
"""

from __future__ import annotations

from dataclasses import dataclass

from trainer.config.schema import ModelConfig
from trainer.models.files import ModelFiles

DELTA_NET_TYPES = frozenset({"qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"})
"""The model types that alternate attention with gated delta net layers."""
PACKED_TYPES = DELTA_NET_TYPES | {
    *("afmoe", "apertus", "apertus1p5_text", "arcee", "aria_text", "beam", "bert-generation", "biogpt", "bitnet"),
    *("codegen", "ctrl", "cwm", "dbrx", "dots1", "ergo", "ernie4_5", "ernie4_5_moe", "exaone", "exaone4", "exaone_moe"),
    *("flex_olmo", "flint", "gemma", "gemma2", "gemma3_text", "gemma3n_text", "gemma4_text", "gemma4_unified_text"),
    *("glm", "glm4", "glm4_moe", "gpt-sw3", "gpt2", "gpt_bigcode", "gpt_neox", "gpt_oss", "gptj", "granite"),
    *("granite_swa", "granitemoe", "granitemoe_swa", "granitemoeshared", "helium", "hunyuan_v1_dense"),
    *("hunyuan_v1_moe", "hy_v3", "hyperclovax", "internlm3", "iquestcoder", "jais2", "jetmoe", "kolibri1", "laguna"),
    *("llama", "mellum", "minicpm5_moe", "minimax_m2", "ministral", "ministral3", "mistral", "mixtral", "nanochat"),
    *("olmo", "olmo2", "olmo3", "olmoe", "opt", "param2moe", "persimmon", "phi", "phi3", "phimoe", "qwen2"),
    *("qwen2_moe", "qwen3", "qwen3_moe", "sarvam_moe", "seed_oss", "smollm3", "solar_open", "starcoder2", "vaultgemma"),
    *("qwen2_5_vl_text", "qwen3_vl_text"),
}
"""The model types that give the same outputs on packed rows as in their own forward pass.

A few settings in `config.json` make the outputs differ even for these types. `_why_not_packed` checks for them.
"""
PACKED_VISION_TYPES = frozenset({"idefics3", "qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "smolvlm"})
"""The vision-language model types whose sequences can be packed even if they have images.

Gemma 3 is not among them, because its attention is bidirectional within an image.
"""
_MASK_ONLY_WINDOW_TYPES = frozenset({"phimoe", "qwen2_moe"})
"""The types in `PACKED_TYPES` that apply a sliding window only through the attention mask.

The packed path has no such mask, and would ignore the window.
"""


@dataclass(frozen=True)
class Architecture:
    """The facts about a model that decide how Baton runs it."""

    model_type: str
    """The language model's type. With a vision tower, the whole model usually has a different type."""
    why_not_packed: str | None
    """Why the model takes the general path, or None if it takes the packed path."""
    is_packed_by_default: bool
    """Whether packing is known to be exact for this model on text. `model.packing` and images don't affect it."""
    has_towers: bool
    """Whether the model has a vision or audio tower beside its language model."""
    has_attention_cap: bool
    """Whether the attention scores have a soft cap. On the general path, only eager attention applies it."""

    @classmethod
    def of(cls, files: ModelFiles, model: ModelConfig | None = None) -> Architecture:
        """Describes the model in `files`. The path also depends on the settings in `model`, if that is given."""
        why_not_packed = why_not_by_default = _why_not_packed(files, bool(model and model.trust_remote_code))
        if model and model.packing is not None:
            why_not_packed = None if model.packing else "model.packing is false"
        if model and model.vision and files.config.get("model_type") not in PACKED_VISION_TYPES:
            why_not_packed = why_not_packed or "packing is not known to be exact for images in this type of model"
        return cls(
            files.text_config.get("model_type", "unknown"),
            why_not_packed,
            is_packed_by_default=why_not_by_default is None,
            has_towers=any(files.config.get(key) for key in ("vision_config", "audio_config")),
            has_attention_cap=bool(files.text_config.get("attn_logit_softcapping")),
        )

    @classmethod
    def of_model(cls, model: ModelConfig) -> Architecture:
        """Describes the model at `model.path`, which must be a local folder."""
        return cls.of(ModelFiles(model.path), model)

    @property
    def is_packed(self) -> bool:
        return self.why_not_packed is None

    def sequence_parallel(self, configured: int) -> int:
        """Returns the number of ranks that split a micro-batch, given `trainer.sequence_parallel`."""
        return configured if self.is_packed else 1


def _why_not_packed(files: ModelFiles, trust_remote_code: bool) -> str | None:
    if trust_remote_code and "AutoModelForCausalLM" in files.config.get("auto_map", {}):
        return "model.trust_remote_code makes the model run its own code"
    hf_config = files.text_config
    if (model_type := hf_config.get("model_type")) not in PACKED_TYPES:
        return "packing is not known to be exact for this type"
    if hf_config.get("logits_scaling") not in (None, 1):
        return "it scales its logits"
    window, positions = hf_config.get("sliding_window"), hf_config.get("max_position_embeddings")
    if model_type in _MASK_ONLY_WINDOW_TYPES and window and window < positions:
        return "its sliding window needs an attention mask, which the packed path lacks"
    return None
