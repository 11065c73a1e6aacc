"""References to the images in a token sequence. The run's state and the requests to workers never hold pixels."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

IMAGE = "<image>"
"""Marks the place of an image in a message's text."""


@dataclass(frozen=True, slots=True)
class ImageRef:
    """Refers to a stored image. A process that needs the pixels reads them with `trainer.images.store`."""

    file: str
    digest: str
    width: int
    height: int


@dataclass(frozen=True, eq=False, slots=True)
class ImageSpan:
    """An image, and the tokens that stand for it in a sequence."""

    image: ImageRef
    start: int
    token_ids: NDArray[np.int32]
    """The image's tokens, which begin at index `start` of the sequence. Images of the same size share this array."""

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


Images = tuple[ImageSpan, ...]


def with_placeholders(text: str, images: int) -> str:
    """Returns the text with exactly one `<image>` marker for each image.

    If the text has the wrong number of markers, those markers are escaped, and a new marker for each image is put in
    front of the text.
    """
    return text if text.count(IMAGE) == images else IMAGE * images + text.replace(IMAGE, "< image>")


def shifted(images: Images, tokens: int) -> Images:
    """Returns the images with their start positions moved by `tokens`."""
    return tuple(replace(span, start=span.start + tokens) for span in images)


def with_image_tokens(token_ids: NDArray[np.int32], images: Images) -> NDArray[np.int32]:
    """Expands each image's placeholder to all of that image's tokens. A chat template writes only the placeholder."""
    for span in images:
        token_ids = np.concatenate([token_ids[: span.start], span.token_ids, token_ids[span.start + 1 :]])
    return token_ids


def without_image_tokens(token_ids: NDArray[np.int32], images: Images) -> NDArray[np.int32]:
    """Shortens each image in the sequence to its first token, for logs."""
    is_kept = np.ones(len(token_ids), bool)
    for span in images:
        # If `token_ids` is a slice of a longer sequence, the images before the slice have a negative start.
        if span.start >= 0:
            is_kept[span.start + 1 : span.end] = False
    return np.compress(is_kept, token_ids)


def content_key(token_ids: NDArray[np.int32], images: Images) -> bytes:
    """Returns a key that is equal for two sequences if they have the same tokens and the same images.

    The key includes the images' digests, because all the images of one size have the same tokens.
    """
    shown = (f"{span.start}:{span.image.digest}" for span in images if span.start < len(token_ids))
    return token_ids.tobytes() + ",".join(shown).encode()
