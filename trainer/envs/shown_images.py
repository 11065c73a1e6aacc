"""Converts images between Baton's own form and the forms that tools, environments and agents use."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from trainer.image_refs import IMAGE, ImageRef
from trainer.images.decoding import to_data_url, to_png
from trainer.images.store import read_bytes

NEEDS_VISION = "the model can't see images unless model.vision is true"


def image_bytes(image: Any) -> bytes:
    """Returns the bytes of an image file, given a Pillow image, a path, or the bytes themselves."""
    if isinstance(image, Image.Image):
        return to_png(image)
    if isinstance(image, str | os.PathLike):
        return Path(image).read_bytes()
    if not isinstance(image, bytes):
        raise TypeError(f"an image must be a Pillow image, a file's bytes or a path, not a {type(image).__name__}")
    return image


def with_image_urls(messages: Sequence[dict[str, Any]], images: Sequence[ImageRef]) -> list[dict[str, Any]]:
    """Returns a row's messages in OpenAI's format, with an `image_url` part in place of each `<image>`."""
    urls, converted = (to_data_url(read_bytes(image)) for image in images), []
    for message in messages:
        first, *rest = message["content"].split(IMAGE) if images and message["role"] != "assistant" else [""]
        parts: list[dict[str, Any]] = [{"type": "text", "text": first}]
        for text in rest:
            parts += [{"type": "image_url", "image_url": {"url": next(urls)}}, {"type": "text", "text": text}]
        converted.append(message | {"content": [part for part in parts if part.get("text") != ""]} if rest else message)
    return converted


def split_images(result: Any) -> tuple[Any, tuple[bytes, ...]]:
    """Separates the images from a tool's result. Returns the text part, and each image as the bytes of an image file.

    The result may be a Pillow image, or a list of Pillow images and texts. It may also hold images in an `image`
    attribute, as verl's `ToolResponse` does. Such an object is returned whole as the text part. A string in the `image`
    attribute is not read as an image, since the string may be the name of a container image or a web address.
    """
    if hasattr(result, "text") and (images := getattr(result, "image", None)) and not isinstance(images, str):
        return result, tuple(map(image_bytes, images if isinstance(images, list | tuple) else [images]))
    parts = result if isinstance(result, list | tuple) else [result]
    if not (images := [part for part in parts if isinstance(part, Image.Image)]):
        return result, ()
    return "\n".join(str(part) for part in parts if not isinstance(part, Image.Image)), tuple(map(to_png, images))
