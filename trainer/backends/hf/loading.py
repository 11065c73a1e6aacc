"""Loads a Hugging Face causal model, and finds its parts and its weights."""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES

from trainer.backends.hf.frozen import ignore_placeholders, read_skipped, take_towers, with_stored_names
from trainer.backends.hf.stored_experts import StoredExperts
from trainer.config.schema import ModelConfig
from trainer.errors import BadInput
from trainer.models.architecture import Architecture
from trainer.models.files import ModelFiles
from trainer.models.quantization import quantization_method
from trainer.models.support import refusal
from trainer.models.tensor_names import is_vision

ATTENTION = "baton"
"""The name of the attention implementation that `causal_lm.py` registers for the packed path."""


def attention_implementation(model: ModelConfig) -> str | None:
    """Returns the attention implementation to load the model with. With None, transformers takes SDPA if it can."""
    architecture = Architecture.of_model(model)
    if architecture.is_packed:
        return ATTENTION
    return "eager" if architecture.has_attention_cap else None


def load_causal_lm(
    model: ModelConfig, dtype: torch.dtype | str, needs_head: bool = True, reads_experts: bool = True
) -> Any:
    """Loads the model on the CPU, and dequantizes any quantized weights.

    The weights of untrained vision and audio towers are set aside, and `frozen_weights` returns them.

    The model stays in eval mode even in training, so dropout is always off.

    A critic passes `needs_head=False`. The files may then lack the output head, and no frozen weights are kept for an
    export. If `reads_experts` is false, an MoE model's experts may be left as zeros, and the caller must fill them from
    `unread_experts`.
    """
    transformers.logging.disable_progress_bar()
    files, config = ModelFiles(model.path), load_config(model.path, model.trust_remote_code)
    model_class = auto_class(config, model.trust_remote_code)
    source: dict[str, Any] = {"pretrained_model_name_or_path": model.path}
    if stored := StoredExperts(files) if not reads_experts and StoredExperts.are_in(files) else None:
        dtype = config.dtype or torch.bfloat16 if isinstance(dtype, str) else dtype
        model_class = model_class._model_mapping[type(config)]
        source = {"pretrained_model_name_or_path": None, "state_dict": stored.state_dict(dtype)}
    try:
        lm, report = model_class.from_pretrained(
            **source,
            config=config,
            dtype=dtype,
            attn_implementation=attention_implementation(model),
            trust_remote_code=model.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except (KeyError, ValueError) as error:
        reason = f"it doesn't load as a causal model: {str(error).splitlines()[0]}"
        if attention_implementation(model) == ATTENTION:
            reason += ". If the model doesn't support custom attention functions, set model.packing to false"
        raise BadInput(refusal(model.path, config.model_type, reason)) from error
    head = lm.get_output_embeddings()
    optional = tuple(f"{name}." for name, module in lm.named_modules() if module is head and not needs_head)
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith(optional)):
        reason = f"its files lack {', '.join(missing[:3])}, which would be initialized at random"
        raise BadInput(refusal(model.path, config.model_type, reason))
    if mismatch := misshapen_weights(report):
        raise BadInput(refusal(model.path, config.model_type, mismatch))
    if quantization_method(files.config):
        # Older versions of transformers dequantize to bf16, whatever the dtype of the other weights.
        for parameter in lm.parameters():
            parameter.data = parameter.data.to(lm.config.dtype)
    lm.baton_stored_experts, towers = stored, _set_towers_aside(lm, model)
    if needs_head:
        lm.baton_frozen_weights = with_stored_names(lm, towers, files) | read_skipped(files)
    return lm.eval()


def load_config(folder: str | Path, trust_remote_code: bool) -> Any:
    """Returns a model's transformers config, changed so that `from_pretrained` dequantizes any quantized weights."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if settings := getattr(config, "quantization_config", None):
        config.quantization_config = settings | {"dequantize": True}
    return config


def auto_class(config: Any, trust_remote_code: bool) -> Any:
    """Returns the auto class that builds the whole model. `AutoModelForCausalLM` leaves out some models' towers."""
    has_own_code = trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    is_multimodal = "text_config" in config.sub_configs and config.model_type in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    if is_multimodal and not has_own_code:
        return transformers.AutoModelForMultimodalLM
    return transformers.AutoModelForCausalLM


def cast_constants(lm: Any, dtype: torch.dtype) -> None:
    """Casts each non-persistent buffer to the dtype that it would have if the model had been loaded in `dtype`.

    That is not always `dtype` itself. For example, a table of position embeddings gets `dtype`, but rotary frequencies
    stay in fp32.
    """
    with torch.device("meta"):
        twin = dict(type(lm)._from_config(copy.deepcopy(lm.config), dtype=dtype).named_buffers())
    stored = lm.state_dict().keys()
    for name, buffer in lm.named_buffers():
        if name in twin and name not in stored:
            buffer.data = buffer.data.to(twin[name].dtype)


def _set_towers_aside(lm: Any, model: ModelConfig) -> dict[str, Tensor]:
    """Takes the unused towers out of the model, and returns the weights of every tower that is not trained."""
    if not has_towers(lm):
        return {}
    ignore_placeholders(lm.config)
    towers = take_towers(lm, language_model(lm), keep_vision=model.vision)
    if not model.vision:
        return towers
    use_own_tower_attention(lm)
    if model.train_vision:
        return {name: tensor for name, tensor in towers.items() if not is_vision(name)}
    lm.baton_frozen_names = set(towers)
    for name, parameter in lm.named_parameters():
        parameter.requires_grad &= name not in towers
    return towers


def use_own_tower_attention(lm: Any) -> None:
    """Switches the vision tower from the packed path's attention to SDPA.

    The packed path's attention is causal, and a vision tower's attention must not be.
    """
    if (tower := getattr(lm.config, "vision_config", None)) and tower._attn_implementation == ATTENTION:
        tower._attn_implementation = "sdpa"


def frozen_tower_names(lm: Any) -> Collection[str]:
    """Returns the names of the vision tower's weights if the model uses the tower without training it."""
    return getattr(lm, "baton_frozen_names", ())


def frozen_weights(lm: Any) -> dict[str, Tensor]:
    """Returns the weights that `load_causal_lm` set aside, by their names in the model's files."""
    return getattr(lm, "baton_frozen_weights", {})


def misshapen_weights(loading_report: dict[str, Any]) -> str | None:
    """Returns a message if transformers found a weight whose shape doesn't match the config, or else None."""
    for name, stored, expected in sorted(loading_report["mismatched_keys"]):
        return f"its {name} has the shape {list(stored)}, and its config.json needs {list(expected)}"
    return None


def use_liger(lm: Any) -> None:
    """Replaces the model's norms, rotary embedding and gated MLP with Liger's kernels. The loss is not replaced."""
    from liger_kernel.transformers import monkey_patch

    if has_towers(lm):
        lm = language_model(lm)
    if lm.config.model_type not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise BadInput(f"trainer.liger: Liger has no kernels for {lm.config.model_type} models; set it to false")
    monkey_patch._apply_liger_kernel_to_instance(lm, fused_linear_cross_entropy=False)


def named_weights(lm: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and persistent buffers. A tied weight appears once, under its first name."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in lm.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor))
    return dict(first_names.values())


def language_model(lm: Any) -> Any:
    """Returns the module that maps token ids to final hidden states: the model without its head and its towers."""
    for owner in (lm, lm.base_model):
        for name in ("language_model", "text_model"):
            if hasattr(owner, name):
                return _without_head(getattr(owner, name))
    return _without_head(lm)


def has_towers(lm: Any) -> bool:
    """Returns whether the model has a vision or audio tower (an encoder) besides its language model."""
    return language_model(lm) is not _without_head(lm)


def _without_head(lm: Any) -> Any:
    # Some classes, such as Llama 4's, have a wrong `base_model_prefix`. Their `base_model` then includes the head.
    return getattr(lm, "model", lm) if lm.base_model is lm and hasattr(lm, "lm_head") else lm.base_model
