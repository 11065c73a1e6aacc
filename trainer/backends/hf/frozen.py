"""Sets aside the weights that training never changes, so that an export can include them.

These weights are a model's vision and audio towers (its encoders), and any stored tensors that transformers skips when
it loads the model. The weights stay in host memory under the names that they have in the model's files.
"""

from typing import Any

import safetensors
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from trainer.models.files import ModelFiles
from trainer.models.tensor_names import is_skipped, is_vision, language_model_name

IMAGE_PLACEHOLDER = -1
"""The `image_token_id` that a loaded model gets in place of its own. It is negative, so no policy can sample it."""
_PLACEHOLDERS = {"image_token_id": IMAGE_PLACEHOLDER, "video_token_id": -2, "audio_token_id": -3}


def take_towers(lm: Any, language_model: nn.Module, keep_vision: bool = False) -> dict[str, Tensor]:
    """Takes the weights out of every module but the language model and the head, and returns them.

    The towers' modules stay in the model without their weights, and raise an error if they are run. FSDP, the optimizer
    and the samplers therefore see only the text model's weights, under the names that those weights have in the whole
    model. With `keep_vision`, the vision tower's weights are returned too, but are not taken out of the model.
    """
    heads = (lm.get_output_embeddings(), getattr(lm, "score", None))
    kept = {module for part in (language_model, *heads) if part is not None for module in part.modules()}
    stored, weights = lm.state_dict(), {}
    for prefix, module in lm.named_modules():
        if module not in kept:
            for name, _ in (*module.named_parameters(prefix, False), *module.named_buffers(prefix, False)):
                if not (keep_vision and is_vision(name)):
                    setattr(module, name.rpartition(".")[2], None)
                if name in stored:
                    weights[name] = stored[name]
    return weights


def with_stored_names(lm: Any, weights: dict[str, Tensor], files: ModelFiles) -> dict[str, Tensor]:
    """Renames a model's weights to the names in its files.

    If transformers can't restore those names, the weights are returned unchanged.
    """
    stored = files.tensors().keys()
    if weights.keys() <= stored:
        return weights
    renamed: dict[str, Tensor] = revert_weight_conversion(lm, weights)
    # Older versions of transformers rename a tower's weights as if the tower were inside the language model. Such names
    # are rejected here, because newer versions can't load them.
    return renamed if renamed.keys() <= stored and not any(map(language_model_name, renamed)) else weights


def ignore_placeholders(config: Any) -> None:
    """Turns the placeholder tokens of images, video and audio into ordinary tokens, since a policy may sample them.

    This is done by setting the config's placeholder ids to negative numbers. Otherwise Gemma 4's own forward pass would
    replace a sampled placeholder by padding.
    """
    for key, token_id in _PLACEHOLDERS.items():
        if getattr(config, key, None) is not None:
            setattr(config, key, token_id)


def read_skipped(files: ModelFiles) -> dict[str, Tensor]:
    """Returns the tensors that transformers skips when it loads the model. If any is quantized, returns no tensors."""
    headers = {name: header for name, header in files.tensors().items() if is_skipped(name, files.text_config)}
    if not headers or not all(header.is_float for header in headers.values()):
        return {}
    tensors: dict[str, Tensor] = {}
    for file in files.loaded_files():
        if file.suffix == ".safetensors":
            with safetensors.safe_open(file, "pt") as stream:
                tensors |= {name: stream.get_tensor(name) for name in headers.keys() & stream.keys()}
    return tensors
