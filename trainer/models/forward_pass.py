"""Checks a model's `config.json` for anything that makes the model untrainable. This module needs no torch."""

from collections.abc import Iterator
from typing import Any

from trainer.models.architecture import PACKED_TYPES
from trainer.models.files import ModelFiles
from trainer.models.rope import rope_settings

_ENCODER_TYPES = frozenset(
    {
        *("bert", "bert-generation", "big_bird", "camembert", "data2vec-text", "electra", "ernie", "megatron-bert"),
        *("reformer", "rembert", "roberta", "roberta-prelayernorm", "roc_bert", "roformer", "xlm-roberta"),
        *("xlm-roberta-xl", "xmod"),
    }
)
"""The model types that are causal only if `is_decoder` is set. `AutoModelForCausalLM` loads them even if it isn't."""
_BIDIRECTIONAL_TYPES = frozenset({"cpmant", "prophetnet", "xlnet"})
"""The model types whose plain forward pass sees later tokens, although `AutoModelForCausalLM` loads them."""


def forward_pass_errors(files: ModelFiles, longest: int) -> Iterator[str]:
    """Yields each reason why the model can't be trained on sequences of up to `longest` tokens."""
    yield from _causality_errors(files, longest)
    hf_config = files.text_config
    if hf_config.get("model_type") == "rwkv" and hf_config.get("rescale_every"):
        yield (
            "Baton trains in PyTorch's eval mode to turn dropout off, and in that mode this model rescales its own "
            "weights; set rescale_every to 0 in its config.json"
        )
    if hf_config.get("model_type") == "xlstm" and hf_config.get("max_inference_chunksize", longest) < longest:
        yield (
            "Baton trains in PyTorch's eval mode to turn dropout off, and in that mode this model computes no gradient "
            f"for long sequences; set max_inference_chunksize to {longest} in its config.json"
        )


def _causality_errors(files: ModelFiles, longest: int) -> Iterator[str]:
    """Yields each reason why a token's log-prob would depend on later tokens, in sequences of up to `longest` tokens.

    The learner sees the later tokens and the sampler doesn't, so their log-probs would disagree.
    """
    hf_config = files.text_config
    if files.config.get("is_encoder_decoder") or hf_config.get("is_encoder_decoder"):
        yield "it is an encoder-decoder model, and not a causal one"
    elif setting := _bidirectional_setting(hf_config):
        yield f"it is not causal: its attention also sees later tokens ({setting})"
    elif _has_no_causal_class(files.config):
        yield "transformers has no causal language model of this type"
    rope = rope_settings(hf_config)
    limit = rope["original_max_position_embeddings"]
    if rope["rope_type"] in ("longrope", "dynamic") and isinstance(limit, int) and 0 < limit < longest:
        yield (
            f"its rotary embedding changes for all tokens once a sequence is longer than {limit}, so the sampler and "
            f"the learner would disagree. Prompt and response together may have {longest} tokens; lower "
            "data.max_prompt_tokens or rollout.max_response_tokens"
        )


def _bidirectional_setting(hf_config: dict[str, Any]) -> str | None:
    """Returns the setting that makes the model's attention bidirectional, or None if its config shows none."""
    model_type = hf_config.get("model_type")
    if model_type in _BIDIRECTIONAL_TYPES:
        return "as in every model of its type"
    if hf_config.get("use_bidirectional_attention") in (True, "all"):
        return "use_bidirectional_attention is set"
    if hf_config.get("is_causal") is False:
        return "is_causal is false"
    if model_type in _ENCODER_TYPES and not hf_config.get("is_decoder"):
        return "is_decoder is not set"
    if model_type == "xlm" and not hf_config.get("causal"):
        return "causal is not set"
    return None


def _has_no_causal_class(hf_config: dict[str, Any]) -> bool:
    """Returns whether transformers knows the model's type, but can't generate text with it."""
    model_type = hf_config.get("model_type")
    if model_type in PACKED_TYPES or "auto_map" in hf_config:
        return False
    # Without torch, these mappings can be imported only from their own modules.
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    )

    generating = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    return model_type in CONFIG_MAPPING and model_type not in generating
