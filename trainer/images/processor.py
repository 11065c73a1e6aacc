"""Wraps a model's Hugging Face processor, which converts an image to tokens and pixel values."""

import copy
import functools
import math
from collections.abc import Hashable, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
from PIL import Image

from trainer.config.schema import DataConfig, ModelConfig
from trainer.errors import BadInput, suggest
from trainer.image_refs import ImageRef, Images, ImageSpan
from trainer.images.decoding import ImageError
from trainer.images.store import open_image
from trainer.types import Ints

Size = tuple[int, int]
"""A width and a height, in pixels."""

PROBE_SIZE = (320, 200)
"""The size of the blank image on which a processor is tried when it is loaded."""
SHRINK_STEP = 0.97
"""An image with too many tokens is shrunk until it fits. Each round multiplies its sides by at most this factor."""
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
"""The outputs of a processor that have a value for each token."""


class ImageProcessor:
    """Computes the tokens that replace an image's placeholder. A chat template writes one placeholder per image."""

    def __init__(self, model: ModelConfig, data: DataConfig) -> None:
        self._limit, self._hf = data.max_image_tokens, _load(model, data.processor_kwargs)
        self.settings = _tile_settings(self._hf, self._limit) | data.processor_kwargs
        """The arguments with which the processor is loaded. An engine's own processor needs them too."""
        if self.settings != data.processor_kwargs:
            self._hf = _load(model, self.settings)
        # In older versions of transformers, Gemma 3's `image_token` is not the placeholder that its chat template
        # writes.
        self._is_gemma3 = type(self._hf).__name__ == "Gemma3Processor"
        self.placeholder = str(self._hf.boi_token if self._is_gemma3 else self._hf.image_token)
        self.placeholder_id: int = self._hf.tokenizer.convert_tokens_to_ids(self.placeholder)
        self.embedding_id = _embedding_id(model)
        """The token whose embedding the model replaces by the vision tower's output."""
        try:
            probe = self.run([Image.new("RGB", PROBE_SIZE)])
        except (ValueError, TypeError, LookupError, ImportError) as error:
            where = "data.processor_kwargs" if data.processor_kwargs else "model.path"
            raise BadInput(f"{where}: the model's processor fails on a blank image: {error}") from error
        text = self._hf.tokenizer.decode(probe_ids := probe["input_ids"][0])
        self.margins = text[: len(text) - len(text.lstrip())], text[len(text.rstrip()) :]
        """The white space that the processor adds before and after an image, to be tokenized with the adjacent text."""
        if self.embedding_id not in probe_ids or "cross_attention_mask" in probe:
            raise BadInput(f"model.path: Baton can't show images to {model.path}, which doesn't read them as tokens")
        self._is_uniform = set(probe_ids) == {self.embedding_id} and hasattr(self._hf, "_get_num_multimodal_tokens")
        self._by_layout: dict[Hashable, Ints] = {}
        self._fitted = functools.cache(self._fit)
        try:
            self._fitted(PROBE_SIZE)
        except ImageError as error:
            raise BadInput(f"data.max_image_tokens: for this model, any image {error}") from None

    def tokens(self, size: Size) -> Ints:
        """Returns the tokens of an image of this size. Raises `ImageError` if the model can't take it."""
        return self._fitted(size)[1]

    def place(self, token_ids: Sequence[int] | Ints, images: Sequence[ImageRef]) -> Images:
        """Returns the position and the tokens of each image, as they will be once the placeholders are expanded.

        Raises ValueError unless `token_ids` has exactly one placeholder for each image.
        """
        if not images:
            return ()
        places = np.flatnonzero(np.asarray(token_ids) == self.placeholder_id).tolist()
        if len(places) != len(images):
            raise ValueError(
                f"the templated prompt has {len(places)} {self.placeholder} placeholders for {len(images)} images"
            )
        spans, added = [], 0
        for number, (place, image) in enumerate(zip(places, images, strict=True), 1):
            try:
                spans.append(ImageSpan(image, place + added, self.tokens((image.width, image.height))))
            except ImageError as error:
                raise ValueError(f"image {number} {error}") from None
            added += len(spans[-1].token_ids) - 1
        return tuple(spans)

    def picture(self, image: ImageRef) -> Image.Image:
        """Reads an image, and scales it down if it would take more than `data.max_image_tokens` tokens."""
        return open_image(image).resize(self._fitted((image.width, image.height))[0], Image.Resampling.BICUBIC)

    def run(self, pictures: Sequence[Image.Image], return_tensors: str | None = None) -> dict[str, Any]:
        """Returns the processor's outputs for a text that holds just these pictures."""
        text = self.placeholder * len(pictures)
        return dict(
            self._hf(text=[text], images=[list(pictures)], add_special_tokens=False, return_tensors=return_tensors)
        )

    def _fit(self, size: Size) -> tuple[Size, Ints]:
        """Returns the size to scale an image to, and its tokens at that size."""
        scale = 1.0
        while True:
            scaled = max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)
            tokens = self._tokens_at(scaled)
            count = int(np.count_nonzero(tokens == self.embedding_id))
            if self._limit is None or count <= self._limit:
                return scaled, tokens
            if min(scaled) == 1:
                raise ImageError(f"takes at least {count} tokens, and data.max_image_tokens is {self._limit}")
            scale *= min(math.sqrt(self._limit / count), SHRINK_STEP)

    def _tokens_at(self, size: Size) -> Ints:
        try:
            if (layout := self._layout(size)) not in self._by_layout:
                self._by_layout[layout] = (
                    np.full(layout, self.embedding_id, np.int32) if isinstance(layout, int) else self._measure(size)
                )
        except ValueError as error:
            raise ImageError(f"of {size[0]} x {size[1]} pixels is refused by the model's processor: {error}") from None
        return self._by_layout[layout]

    def _layout(self, size: Size) -> Hashable:
        """Returns a cache key that is equal for image sizes that get the same tokens.

        Running the processor for every size in the data would take hours. If the model writes an image as one repeated
        token, the key is the number of tokens. If the processor cuts images into tiles, the key is the grid of tiles.
        For Gemma 3 the key is a constant, and for other models it is the size itself.
        """
        if self._is_uniform:
            return int(self._hf._get_num_multimodal_tokens(image_sizes=[size[::-1]]).num_image_tokens[0])
        if _tile_edge(self._hf):
            return tuple(self._hf.image_processor.get_number_of_image_patches(*size[::-1], {}))
        return "fixed" if self._is_gemma3 else size

    def _measure(self, size: Size) -> Ints:
        """Returns the tokens of a blank image of this size, without the white space around them."""
        token_ids = list(self.run([Image.new("RGB", size)])["input_ids"][0])
        visible = [index for index, token in enumerate(token_ids) if self._hf.tokenizer.decode([token]).strip()]
        return np.array(token_ids[visible[0] : visible[-1] + 1], np.int32)


def _load(model: ModelConfig, settings: dict[str, Any]) -> Any:
    try:
        # The settings are copied, because Qwen's processor modifies the `size` that it is given.
        processor = _processor_class(model).from_pretrained(
            model.path, trust_remote_code=model.trust_remote_code, local_files_only=True, **copy.deepcopy(settings)
        )
        images = processor.image_processor
        known = {*vars(processor), *vars(images), *getattr(images.valid_kwargs, "__annotations__", ())}
    except ImportError as error:
        raise BadInput(
            f"model.path: transformers {version('transformers')} can't load this model's processor here; upgrade it, "
            f"or install the package that it asks for ({' '.join(str(error).split())[:200]})"
        ) from error
    except Exception as error:  # A processor is made of several classes, which fail in many ways.
        reason = " ".join(str(error).split())[:300]
        raise BadInput(
            f"model.path: {model.path}: its image processor can't be loaded; check preprocessor_config.json and "
            f"processor_config.json ({reason})"
        ) from error
    if not getattr(processor, "image_token", None):
        raise BadInput(f"model.path: Baton can't show images to {model.path}, whose processor has no image_token")
    # With pan and scan, Gemma 3's processor adds crops of an image, along with text that depends on the image's size.
    if getattr(images, "do_pan_and_scan", False):
        raise BadInput("data.processor_kwargs.do_pan_and_scan: Baton doesn't support it; set it to false")
    if unknown := [name for name in settings if name not in known]:
        hints = ((name, suggest(name, sorted(known))) for name in unknown)
        raise BadInput(
            *(f"data.processor_kwargs.{name}: the processor has no such setting; {hint}" for name, hint in hints)
        )
    if isinstance(size := settings.get("size"), dict) and any(images.size.get(key) != size[key] for key in size):
        raise BadInput(
            "data.processor_kwargs.size: the model's own min_pixels and max_pixels override it; set those instead"
        )
    return processor


def _processor_class(model: ModelConfig) -> Any:
    """Returns the model's processor class without its video processor, which would need torch."""
    import transformers
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

    whole = PROCESSOR_MAPPING.get(type(_config(model)), None)
    if whole is None:
        return transformers.AutoProcessor
    attributes = [name for name in whole.get_attributes() if name != "video_processor"]
    if attributes == whole.get_attributes():
        return whole
    return type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda cls: list(attributes))})


def _config(model: ModelConfig) -> Any:
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(model.path, trust_remote_code=model.trust_remote_code)


def _embedding_id(model: ModelConfig) -> int:
    return int(getattr(_config(model), "image_token_id", None) or -1)


def _tile_edge(processor: Any) -> int | None:
    """Returns a tile's side in pixels if the processor cuts images into tiles, as SmolVLM's does, or else None."""
    return (getattr(processor.image_processor, "max_image_size", None) or {}).get("longest_edge")


def _tile_settings(processor: Any, limit: int | None) -> dict[str, Any]:
    """Returns the processor settings that limit the number of tiles, so that an image takes at most `limit` tokens.

    Scaling the image down would not help, because a processor that cuts tiles enlarges the image again.
    """
    if limit is None or (edge := _tile_edge(processor)) is None:
        return {}
    # The processor adds one tile that shows the whole image, hence the `- 1`.
    tiles_per_side = math.isqrt(max(limit // processor.image_seq_len - 1, 0))
    if tiles_per_side < 2:
        return {"do_image_splitting": False, "size": {"longest_edge": edge}}
    return {"size": {"longest_edge": min(tiles_per_side * edge, processor.image_processor.size["longest_edge"])}}
