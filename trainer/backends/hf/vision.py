"""Runs a model's vision tower, and builds the inputs through which its language model sees the images.

transformers finds a sequence's images by their placeholder token, but a policy may sample that token too. So this
module finds each image by its `ImageSpan`, which records the image's position in the sequence.
"""

import contextlib
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from trainer.backends.hf.frozen import IMAGE_PLACEHOLDER
from trainer.config import Config
from trainer.errors import RunError
from trainer.image_refs import ImageRef, Images
from trainer.images.processor import TOKEN_TYPES, ImageProcessor
from trainer.models.vision import CACHED_IMAGE_TOKENS
from trainer.types import Ints


class RowInputs(NamedTuple):
    """The language model's inputs for the tokens of a packed row."""

    token_ids: Tensor
    positions: Tensor
    """[tokens], or [tokens, 3] for multimodal RoPE (M-RoPE), whose positions have a time, a row and a column."""
    feature_index: Tensor | None = None
    """[tokens] For each token of an image, its index in `features`. Other tokens have -1."""
    features: Tensor | None = None
    """[tokens of distinct images, 1 + DeepStack levels, hidden size] The tower's outputs.

    DeepStack levels are the extra features that Qwen3-VL takes from inside its tower. Other models have none.
    """

    def select(self, pick: Callable[[Tensor], Tensor]) -> "RowInputs":
        """Returns the inputs of the tokens that `pick` takes from a tensor [tokens, ...]."""
        index = None if self.feature_index is None else pick(self.feature_index)
        return RowInputs(pick(self.token_ids), pick(self.positions), index, self.features)

    def arguments(self, language_model: Any) -> dict[str, Any]:
        """Returns the keyword arguments for the language model."""
        positions = self.positions[None] if self.positions.ndim == 1 else self.positions.T[:, None]
        if self.feature_index is None or self.features is None:
            return {"input_ids": self.token_ids[None], "position_ids": positions}
        is_image = self.feature_index >= 0
        # `embedding` is used instead of indexing, because its gradient is summed in a fixed order.
        features = embedding(self.feature_index[is_image], self.features.flatten(1)).unflatten(
            1, self.features.shape[1:]
        )
        text = language_model.get_input_embeddings()(self.token_ids.masked_fill(is_image, 0))
        first, *deep_stack = features.to(text.dtype).unbind(1)
        arguments = {"inputs_embeds": text.index_put((is_image,), first)[None], "position_ids": positions}
        # Qwen3-VL adds features from inside its tower to the outputs of its first layers.
        return arguments | (
            {"visual_pos_masks": is_image[None], "deepstack_visual_embeds": deep_stack} if deep_stack else {}
        )


class _Encoded:
    """The processor's outputs for some images, and the tower's output once it has run on them."""

    def __init__(self, inputs: dict[str, Any], token_types: list[str], tokens: int) -> None:
        self.inputs, self.token_types, self.tokens = inputs, token_types, tokens
        self.output: Any = None


class VisionTower:
    """Loads images and runs the tower on them. It caches recent results, which the responses of a group share."""

    def __init__(self, lm: Any, config: Config, device: torch.device) -> None:
        self._processor, self._device = ImageProcessor(config.model, config.data), device
        self._owner = lm.base_model if hasattr(lm.base_model, "get_image_features") else lm
        self._encode = self._owner.get_image_features
        self._is_trained = config.model.train_vision
        self._recent: OrderedDict[tuple[ImageRef, ...], _Encoded] = OrderedDict()
        self._embedding = lm.get_input_embeddings()

    def forget(self) -> None:
        """Drops the cached outputs if the tower is being trained. Call this whenever the weights change."""
        if self._is_trained:
            self._recent.clear()

    def row_inputs(self, text: RowInputs, sequences: Sequence[Ints], images: Sequence[Images]) -> RowInputs:
        """Adds the sequences' images to the inputs of their packed row. Each distinct image is encoded once."""
        starts: dict[ImageRef, int] = {}
        features: list[Tensor] = []
        grids = {}
        for span in (span for spans in images for span in spans if span.image not in starts):
            encoded = self._prepared((span,))
            known = inspect.signature(self._encode).parameters
            output = self._output(
                encoded, **{name: value for name, value in encoded.inputs.items() if name in known}, return_dict=True
            )
            levels = (output.pooler_output, *(getattr(output, "deepstack_features", None) or ()))
            starts[span.image] = sum(map(len, features))
            features.append(torch.stack([_flat(level) for level in levels], 1))
            grids[span.image] = encoded.inputs.get("image_grid_thw")
        indices, positions = [], []
        for sequence, spans in zip(sequences, images, strict=True):
            is_image, index = self._is_image(len(sequence), spans), np.full(len(sequence), -1)
            for span in spans:
                places = span.start + np.flatnonzero(is_image[span.start : span.end])
                index[places] = starts[span.image] + np.arange(len(places))
            indices.append(torch.from_numpy(index))
            positions.append(self._positions(is_image, [grids[span.image] for span in spans]))
        return RowInputs(
            text.token_ids,
            torch.cat(positions).to(self._device),
            torch.cat(indices).to(self._device),
            torch.cat(features),
        )

    def position_shift(self, length: int, images: Images) -> int:
        """Returns a token's position id minus its index in the sequence, for any token after the images.

        The result is 0 unless the model uses M-RoPE, in which an image takes up fewer positions than tokens.
        """
        if not (images and hasattr(self._owner, "get_rope_index")):
            return 0
        grids = [self._prepared(images).inputs["image_grid_thw"]]
        return int(self._positions(self._is_image(length + 1, images), grids)[-1].max()) - length

    @contextlib.contextmanager
    def own_forward(self, token_ids: Tensor, images: Images) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        """Yields the token ids [1, tokens] and the other arguments for the whole model's own forward pass."""
        # In `rope_deltas`, the model remembers the position shift of the last sequence that had images. It must not be
        # applied to this sequence.
        if hasattr(self._owner, "rope_deltas"):
            self._owner.rope_deltas = None
        if not images:
            yield token_ids, {}
            return
        encoded = self._prepared(images)
        is_image = torch.from_numpy(self._is_image(token_ids.shape[1], images)).to(self._device)[None]
        types = {name: is_image.long() for name in encoded.token_types}
        # Inside the block, `get_image_features` is replaced so that it reuses the tower's cached output. The images'
        # tokens get the negative id `IMAGE_PLACEHOLDER`, which the hook clamps to 0 for the embedding lookup.
        self._owner.get_image_features = lambda *args, **kwargs: self._output(encoded, *args, **kwargs)
        try:
            with self._embedding.register_forward_pre_hook(lambda _, inputs: (inputs[0].clamp(min=0),)):
                yield token_ids.masked_fill(is_image, IMAGE_PLACEHOLDER), encoded.inputs | types
        finally:
            del self._owner.get_image_features

    def _is_image(self, length: int, images: Images) -> Any:
        """Returns the mask [length] of the tokens whose embedding is the tower's output."""
        mask = np.zeros(length, bool)
        for span in images:
            mask[span.start : span.end] = span.token_ids == self._processor.embedding_id
        return mask

    def _positions(self, is_image: Any, grids: Sequence[Any]) -> Tensor:
        """Returns the position ids of one sequence, in the format of `RowInputs.positions`."""
        plain = torch.arange(len(is_image))
        if not hasattr(self._owner, "get_rope_index"):
            return plain
        if not grids:
            return plain[:, None].expand(-1, 3)
        types = torch.from_numpy(is_image).long()[None]
        positions: Tensor = self._owner.get_rope_index(
            types, mm_token_type_ids=types, image_grid_thw=torch.cat(list(grids)).cpu()
        )[0]
        return positions[:, 0].T

    def _prepared(self, images: Images) -> _Encoded:
        """Returns the processor's outputs for the images, from the cache if they are there."""
        key = tuple(span.image for span in images)
        if key not in self._recent:
            outputs = self._processor.run(list(map(self._processor.picture, key)), "pt")
            found = int((outputs.pop("input_ids") == self._processor.embedding_id).sum())
            if found != (
                expected := sum(np.count_nonzero(span.token_ids == self._processor.embedding_id) for span in images)
            ):
                raise RunError(
                    f"the processor gives {found} tokens for images of {key[0].width} x {key[0].height} pixels, which "
                    f"were expected to have {expected}; check that the model's files have not changed"
                )
            types = [name for name in TOKEN_TYPES if outputs.pop(name, None) is not None]
            outputs.pop("attention_mask", None)
            inputs = {
                name: value.to(self._device) if isinstance(value, Tensor) else value for name, value in outputs.items()
            }
            self._recent[key] = _Encoded(inputs, types, found)
            while len(self._recent) > 1 and sum(kept.tokens for kept in self._recent.values()) > CACHED_IMAGE_TOKENS:
                self._recent.popitem(last=False)
        self._recent.move_to_end(key)
        return self._recent[key]

    def _output(self, encoded: _Encoded, *args: Any, **kwargs: Any) -> Any:
        """Returns the tower's output for the images. The output is cached unless it needs a gradient."""
        if self._is_trained and torch.is_grad_enabled():
            return self._encode(*args, **kwargs)
        if encoded.output is None:
            encoded.output = self._encode(*args, **kwargs)
        return encoded.output


def add_vision(lm: Any, config: Config, device: torch.device) -> None:
    """Attaches a `VisionTower` to the model if `model.vision` is set. `vision_of` then returns it."""
    if config.model.vision:
        lm.baton_vision = VisionTower(lm, config, device)


def vision_of(lm: nn.Module) -> VisionTower | None:
    return getattr(lm, "baton_vision", None)


def forget_images(lm: nn.Module) -> None:
    if tower := vision_of(lm):
        tower.forget()


def row_inputs(lm: Any, sequences: Sequence[Ints], images: Sequence[Images], positions: Tensor) -> RowInputs:
    """Returns the inputs of a packed row. `positions` [tokens] are its position ids as if all tokens were text."""
    text = RowInputs(torch.from_numpy(np.concatenate(sequences)).to(positions.device, torch.int64), positions)
    if not any(images):
        return text
    return _required(lm).row_inputs(text, sequences, images)


def own_inputs(
    lm: Any, token_ids: Tensor, images: Images
) -> contextlib.AbstractContextManager[tuple[Tensor, dict[str, Any]]]:
    """Returns a context manager that yields the inputs for the model's own forward pass.

    This is `VisionTower.own_forward`, except that it also works for a model without a vision tower.
    """
    if images or vision_of(lm):
        return _required(lm).own_forward(token_ids, images)
    return contextlib.nullcontext((token_ids, {}))


def _required(lm: Any) -> VisionTower:
    if (tower := vision_of(lm)) is None:
        raise RunError("a sequence has images, and the model was loaded without its tower; set model.vision=true")
    return tower


def _flat(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Returns one image's features as [tokens, hidden size].

    The nesting and shape of `features` vary with the model and with the version of transformers.
    """
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.flatten(0, -2) for part in parts])
