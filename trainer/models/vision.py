"""Checks the settings for a model's vision tower (its image encoder), and estimates its size. It needs no torch."""

import math
from collections.abc import Iterator
from pathlib import Path

from trainer.config import Config
from trainer.config.engines import VLLM
from trainer.config.schema import ModelConfig
from trainer.errors import BadInput
from trainer.models.architecture import PACKED_VISION_TYPES
from trainer.models.files import ModelFiles
from trainer.models.tensor_names import is_skipped, is_vision

TOWER_RECORD = "tower.json"
"""A checkpoint has a file of this name if its vision tower was trained."""
CACHED_IMAGE_TOKENS = 8192
"""Each learner rank and each torch sampler caches the tower's outputs for up to this many image tokens.

The responses of a group have the same images, so they can reuse these outputs.
"""
_VLLM_OPTIONS = {"mm_processor_kwargs": "set data.processor_kwargs instead", "limit_mm_per_prompt": "remove it"}


def why_blind(files: ModelFiles) -> str | None:
    """Returns why a model can't be shown images, or None if it can."""
    if files.config.get("vision_config"):
        return None
    return (
        f"the run has images, and the model in {files.folder} has no vision tower. Choose a vision-language model, or "
        "rename the data's image column so that Baton ignores it"
    )


def has_two_way_images(files: ModelFiles) -> bool:
    """Returns whether the model's attention is bidirectional within each image."""
    return (
        files.config.get("model_type") == "gemma3" or files.text_config.get("use_bidirectional_attention") == "vision"
    )


def vision_errors(config: Config, files: ModelFiles) -> Iterator[str]:
    """Yields a message for each setting that doesn't work together with images."""
    model = config.model
    if model.train_vision and model.lora.rank:
        yield (
            "model.train_vision: with model.lora.rank only the adapter is trained, and the vision tower has no "
            "adapter; unset one of the two keys"
        )
    for option, advice in _VLLM_OPTIONS.items() if model.vision else ():
        if config.rollout.engine_option(VLLM, option) is not None:
            yield f"rollout.vllm.{option}: Baton sets this for a run with images; {advice}"
    if (
        model.vision
        and model.packing
        and not why_blind(files)
        and files.config["model_type"] not in PACKED_VISION_TYPES
    ):
        yield f"model.packing: Baton can't pack the images of a {files.config['model_type']} model; remove this key"


def record_trained_tower(model: ModelConfig, checkpoint: Path) -> list[Path]:
    """Writes `tower.json` into a checkpoint if the vision tower is trained, and returns the files that it wrote."""
    if not model.train_vision:
        return []
    (checkpoint / TOWER_RECORD).write_text('{"is_trained": true}\n')
    return [checkpoint / TOWER_RECORD]


def require_matching_tower(model: ModelConfig, checkpoint: Path) -> None:
    """Raises `BadInput` if `model.train_vision` differs from what it was when the checkpoint was saved."""
    if (is_trained := (checkpoint / TOWER_RECORD).is_file()) != model.train_vision:
        raise BadInput(
            f"model.train_vision: it was {str(is_trained).lower()} for {checkpoint}. Use the same value, or export "
            "that checkpoint and set model.path to the export"
        )


def tower_parameters(config: Config) -> int:
    """Returns the number of parameters of the tower that the run loads, or 0 if it loads none.

    Before the weights are downloaded, the tower is assumed to be a plain vision transformer.
    """
    if not config.model.vision:
        return 0
    files = ModelFiles(config.model.path)
    stored = files.tensors().items()
    counts = [
        math.prod(tensor.shape)
        for name, tensor in stored
        if is_vision(name) and not is_skipped(name, files.text_config)
    ]
    layers, width, mlp_width = _tower_sizes(files)
    return sum(counts) or layers * (4 * width * width + 2 * width * mlp_width)


def tower_activation_bytes(config: Config, tokens: int) -> int:
    """Returns the memory that the tower uses on a device for a micro-batch that is filled with images."""
    if not config.model.vision:
        return 0
    files = ModelFiles(config.model.path)
    (layers, width, mlp_width), vision = _tower_sizes(files), files.config.get("vision_config") or {}
    # Each image token is made of `merged` x `merged` patches. Below, `outputs` is the bytes of the tower's outputs for
    # one image token, and `layer` is the bytes of one layer's activations for that token.
    merged: int = files.config.get("scale_factor") or vision.get("spatial_merge_size") or 4
    outputs: int = 2 * files.text_config.get("hidden_size", 0) * (1 + len(vision.get("deepstack_visual_indexes") or ()))
    layer = merged**2 * (20 * width + 6 * mlp_width)
    one_image = min(config.data.max_image_tokens or tokens, config.max_sequence_tokens) * layer
    if not config.model.train_vision:
        return one_image + (tokens + CACHED_IMAGE_TOKENS) * outputs
    # `kept` is the bytes that each layer keeps for the backward pass. With checkpointing, it keeps only its bf16 input.
    kept = layer if config.trainer.gradient_checkpointing is False else 2 * merged**2 * width
    return one_image + tokens * (2 * outputs + layers * kept)


def _tower_sizes(files: ModelFiles) -> tuple[int, int, int]:
    """Returns the tower's number of layers, its width and the width of its MLPs. The defaults are SigLIP's."""
    vision = files.config.get("vision_config") or {}
    layers = vision.get("depth") or vision.get("num_hidden_layers") or 12
    return layers, vision.get("hidden_size") or 768, vision.get("intermediate_size") or 3072
