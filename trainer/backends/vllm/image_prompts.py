"""Builds vLLM's input for a request that has images."""

import asyncio
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from trainer.errors import RunError
from trainer.image_refs import ImageSpan
from trainer.images.processor import ImageProcessor
from trainer.rollout.sampler import Request

CACHED_PICTURES = 64


def image_arguments(processor: ImageProcessor) -> dict[str, Any]:
    """Returns the engine arguments for a model that sees images."""
    # vLLM's processor needs a tokenizer. A limit of 0 keeps vLLM from loading a video or audio encoder, and from
    # reserving memory for one.
    limits = {"video": 0, "audio": 0}
    return {"skip_tokenizer_init": False, "limit_mm_per_prompt": limits, "mm_processor_kwargs": processor.settings}


class ImagePrompts:
    """Lets vLLM preprocess a request's images, while Baton decides where in the prompt each image goes.

    vLLM would match the images to the prompt's placeholder tokens in order. But the policy can sample a placeholder
    token too, and vLLM would mistake that token for an image's place.
    """

    def __init__(self, processor: ImageProcessor, renderer: Any) -> None:
        self._processor, self._renderer = processor, renderer
        # Images are decoded on a single thread. So a group's first request puts its images in the cache before the
        # group's other requests look for them.
        self._thread = ThreadPoolExecutor(1, "images")
        self._picture = functools.lru_cache(CACHED_PICTURES)(processor.picture)

    async def engine_input(self, request: Request) -> dict[str, Any]:
        images = [span.image for span in request.images]
        pictures = await asyncio.wrap_future(self._thread.submit(lambda: list(map(self._picture, images))))
        prompt = {
            "prompt_token_ids": [self._processor.placeholder_id] * len(images),
            "multi_modal_data": {"image": pictures},
            "multi_modal_uuids": {"image": [image.digest for image in images]},
        }
        (rendered,) = await self._renderer.render_cmpl_async([prompt])
        places = list(map(self._placed, request.images, rendered["mm_placeholders"]["image"]))
        return {**rendered, "prompt_token_ids": request.token_ids.tolist(), "mm_placeholders": {"image": places}}

    def _placed(self, span: ImageSpan, own: Any) -> Any:
        """Returns vLLM's `PlaceholderRange` for a span. `own` is the range that vLLM made for the same image."""
        is_embedded = torch.from_numpy(span.token_ids == self._processor.embedding_id)
        if (count := own.length if own.is_embed is None else int(own.is_embed.sum())) != is_embedded.sum():
            raise RunError(
                f"vLLM turns an image of {span.image.width} x {span.image.height} pixels into {count} tokens, but the "
                f"learner expects {int(is_embedded.sum())}; remove data.processor_kwargs, or set rollout.engine=torch"
            )
        return type(own)(span.start, len(span.token_ids), None if is_embedded.all() else is_embedded)
