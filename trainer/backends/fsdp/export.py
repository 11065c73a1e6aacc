"""Exports a checkpoint's weights as a Hugging Face folder, on a CPU."""

import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from trainer.backends.fsdp.dcp import load_shards, read_shards, saved_names
from trainer.backends.hf.frozen import take_towers
from trainer.backends.hf.loading import (
    auto_class,
    frozen_weights,
    has_towers,
    language_model,
    load_causal_lm,
    load_config,
    named_weights,
)
from trainer.backends.hf.lora import write_adapter
from trainer.backends.hf.qat import pack_int4, rounded
from trainer.backends.hf.saving import save_model, take_trained_tower
from trainer.backends.hf.value_head import replace_head
from trainer.checkpoint.manifest import CRITIC, FROZEN, MODEL_FILES, WEIGHTS, Manifest
from trainer.config.schema import ModelConfig
from trainer.errors import BadInput
from trainer.models.files import copy_side_files
from trainer.models.lora import AdapterRecord
from trainer.models.qat import is_quantization_aware
from trainer.models.vision import TOWER_RECORD
from trainer.system.files import read_json, write_json


def export_model(
    checkpoint: Path, target: Path, dtype: str, trust_remote_code: bool, base: str | None = None, as_int4: bool = False
) -> None:
    """Writes the model in `checkpoint` to `target`.

    A checkpoint may refer to an earlier one for its weights, so pass `Checkpoint.weights_path` as `checkpoint`.

    A LoRA adapter is merged into the base model at `base`, which defaults to the path that the checkpoint records.
    After quantization-aware training, the matrices are rounded as they were in training, and with `as_int4` they are
    also stored as int4.
    """
    transformers.logging.disable_progress_bar()
    if record := AdapterRecord.read(checkpoint):
        merged = _load_merged(checkpoint, record, base or record.base, dtype, trust_remote_code)
        weights, frozen = named_weights(merged), frozen_weights(merged)
        lm = _empty_model(checkpoint, set(weights), dtype, trust_remote_code)
        for name, tensor in named_weights(lm).items():
            tensor.data = weights[name].data
    else:
        lm = _empty_model(checkpoint, saved_names(checkpoint / WEIGHTS), dtype, trust_remote_code)
        weights = {name: tensor.detach() for name, tensor in named_weights(lm).items()}
        if is_quantization_aware(checkpoint) and not as_int4:
            _load_rounded(weights, checkpoint)
        else:
            load_shards(weights, checkpoint / WEIGHTS)
        frozen = read_shards(checkpoint / FROZEN) if (checkpoint / FROZEN).is_dir() else {}
        if (checkpoint / TOWER_RECORD).is_file():
            frozen |= take_trained_tower(lm)
    save_model(lm, {name: _in_dtype(tensor, dtype) for name, tensor in frozen.items()}, target)
    if as_int4:
        pack_int4(target)
    # The tokenizer, chat template, processors and generation config are copied unchanged.
    copy_side_files(checkpoint / MODEL_FILES, target, exclude="config.json")


def _load_rounded(weights: dict[str, Tensor], checkpoint: Path) -> None:
    """Loads the checkpoint into `weights`, rounded to their int4 levels as they were in training.

    The rounding is done in the learner's compute dtype. In another dtype, some weights would round differently.
    """
    dtype = getattr(torch, Manifest.read(checkpoint).compute_dtype)
    computed = {name: tensor.to(dtype) for name, tensor in weights.items()}
    load_shards(computed, checkpoint / WEIGHTS)
    for name, tensor in weights.items():
        tensor.copy_(rounded(name, computed[name]))


def export_adapter(checkpoint: Path, target: Path, dtype: str) -> None:
    """Writes a checkpoint's LoRA adapter to `target` in PEFT's format, without merging it."""
    if (record := AdapterRecord.read(checkpoint)) is None:
        raise BadInput(f"--adapter: {checkpoint} has no adapter, because the run trained all weights")
    target.mkdir(exist_ok=True)
    write_adapter(target, record.adapter, read_shards(checkpoint / WEIGHTS, getattr(torch, dtype)), record.base)


def export_critic(checkpoint: Path, model_files: Path, target: Path, dtype: str, trust_remote_code: bool) -> None:
    """Writes a checkpoint's critic as a token classifier with one label.

    `model_files` is the folder with the critic's config and tokenizer.
    """
    transformers.logging.disable_progress_bar()
    config, folder = _unquantized_config(model_files, trust_remote_code), checkpoint / CRITIC / WEIGHTS
    config.num_labels, config.token_classification_bias = 1, "score.bias" in saved_names(folder)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    lm = _meta_model(config, dtype, trust_remote_code)
    replace_head(lm, str(model_files))
    lm.to_empty(device="cpu")
    load_shards({name: tensor.detach() for name, tensor in named_weights(lm).items()}, folder)
    save_model(lm, {}, target)
    written = read_json(target / "config.json")
    name = re.sub(r"(ForCausalLM|LMHeadModel|ForConditionalGeneration)$", "ForTokenClassification", type(lm).__name__)
    write_json(target / "config.json", written | {"architectures": [name]})
    copy_side_files(model_files, target, exclude="config.json")


def buffer_names(checkpoint: Path, trust_remote_code: bool) -> set[str]:
    """Returns the names of the buffers of a checkpoint's model.

    Unlike parameters, buffers keep their dtype when they are sent to the samplers.
    """
    config = _unquantized_config(checkpoint / MODEL_FILES, trust_remote_code)
    return {name for name, _ in _meta_model(config, "float32", trust_remote_code, True).named_buffers()}


def _load_merged(checkpoint: Path, record: AdapterRecord, base: str, dtype: str, trust_remote_code: bool) -> Any:
    import peft

    record.require_base(base)
    lm = load_causal_lm(ModelConfig(path=base, trust_remote_code=trust_remote_code, packing=False), dtype)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        export_adapter(checkpoint, Path(folder), "float32")
        return peft.PeftModel.from_pretrained(lm, folder, torch_device="cpu").merge_and_unload()


def _empty_model(checkpoint: Path, names: set[str], dtype: str, trust_remote_code: bool) -> Any:
    """Returns the checkpoint's model, unquantized and uninitialized, ready to load the weights that `names` lists."""
    config = _unquantized_config(checkpoint / MODEL_FILES, trust_remote_code)
    has_tower = (checkpoint / TOWER_RECORD).is_file()
    lm = _meta_model(config, dtype, trust_remote_code, has_tower)
    # The checkpoint may have a separate LM head even though the config ties the head to the embedding. That happens
    # because transformers unties the two when it loads files in which they differ.
    if names - named_weights(lm).keys():
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        lm = _meta_model(config, dtype, trust_remote_code, has_tower)
    # The weights in `_keep_in_fp32_modules_strict` stay in fp32, as they do in `from_pretrained`. A router whose bias
    # was rounded to bf16, for example, would choose other experts.
    for name, tensor in named_weights(lm).items():
        if any(re.search(pattern, name) for pattern in lm._keep_in_fp32_modules_strict or ()):
            tensor.data = tensor.data.float()
    lm.to_empty(device="cpu")
    lm.tie_weights()
    return lm


def _unquantized_config(folder: Path, trust_remote_code: bool) -> Any:
    config = load_config(folder, trust_remote_code)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def _meta_model(config: Any, dtype: str, trust_remote_code: bool, with_vision: bool = False) -> Any:
    with torch.device("meta"):
        lm = auto_class(config, trust_remote_code).from_config(
            config, dtype=getattr(torch, dtype), trust_remote_code=trust_remote_code
        )
    if has_towers(lm):
        take_towers(lm, language_model(lm), keep_vision=with_vision)
    return lm


def _in_dtype(tensor: Tensor, dtype: str) -> Tensor:
    return tensor.to(getattr(torch, dtype)) if tensor.is_floating_point() else tensor
