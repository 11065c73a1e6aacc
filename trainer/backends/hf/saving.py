"""Writes a model as a Hugging Face folder, together with the weights that were set aside when it was loaded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from trainer.backends.hf.frozen import take_towers
from trainer.backends.hf.loading import has_towers, language_model
from trainer.models.files import ModelFiles
from trainer.models.headers import read_header
from trainer.models.tensor_names import MTP_KEYS, in_nested_tower, is_mtp
from trainer.system.files import read_json, write_json

_INDEX = "model.safetensors.index.json"
_PUBLISHED_PREFIXES = ("model", "model.language_model", "model.text_model", "language_model.model")
"""The prefixes of the language model's weight names, in the published files of models with vision or audio towers."""


def save_model(lm: Any, frozen: Mapping[str, Tensor], folder: Path) -> None:
    """Writes the model's config and weights. `frozen` has the set-aside weights, under their published names."""
    lm.save_pretrained(folder, save_original_format=_restores_published_names(lm))
    written = ModelFiles(str(folder)).tensors()
    if added := {name: tensor.contiguous() for name, tensor in frozen.items() if name not in written}:
        _add_shard(added, folder)
    files = ModelFiles(str(folder))
    if not any(is_mtp(name, files.text_config) for name in files.tensors()):
        _remove_mtp_from_config(files)


def take_trained_tower(lm: Any) -> dict[str, Tensor]:
    """Takes the vision tower out of a model, and returns the tower's weights, named as in the published files."""
    tower = take_towers(lm, language_model(lm))
    if _restores_published_names(lm):
        tower = revert_weight_conversion(lm, tower)
    is_nested = lm.config.vision_config.model_type in ("siglip_vision_model", "clip_vision_model")
    return {in_nested_tower(name) if is_nested else name: tensor for name, tensor in tower.items()}


def _restores_published_names(lm: Any) -> bool:
    """Returns whether transformers would save the weights under the names that the model was published with.

    Older versions of transformers garble the names of a model with towers, and other versions can't read the result. In
    that case the caller saves the weights under their in-memory names, which every version can load.
    """
    if not has_towers(lm):
        return True
    name, embedding = next(item for item in lm.named_parameters() if item[1] is lm.get_input_embeddings().weight)
    (saved,) = revert_weight_conversion(lm, {name: embedding})
    return saved.rsplit(".", 2)[0] in _PUBLISHED_PREFIXES


def _add_shard(tensors: dict[str, Tensor], folder: Path) -> None:
    """Adds a last shard to a saved model, renumbers the others, and writes their index."""
    shards = ModelFiles(str(folder)).weight_files()
    paths = [folder / f"model-{index + 1:05}-of-{len(shards) + 1:05}.safetensors" for index in range(len(shards) + 1)]
    for shard, path in zip(shards, paths[:-1], strict=True):
        shard.rename(path)
    safetensors.torch.save_file(tensors, paths[-1], {"format": "pt"})
    weight_map = {name: path.name for path in paths for name in read_header(path) or ()}
    total_size = sum(path.stat().st_size for path in paths)
    write_json(folder / _INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})


def _remove_mtp_from_config(files: ModelFiles) -> None:
    """Sets the config's number of multi-token prediction layers to 0, so that no engine looks for their weights."""
    config = read_json(files.folder / "config.json")
    for section in (config, config.get("text_config") or {}):
        section.update({key: 0 for key in MTP_KEYS if section.get(key)})
    if config != files.config:
        write_json(files.folder / "config.json", config)
