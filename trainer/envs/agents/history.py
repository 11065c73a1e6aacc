"""Finds the earlier conversation that a request continues, even if the client has reformatted the messages."""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from typing import Any

from trainer.data.messages import Messages
from trainer.endpoint.chat import ApiError, ChatRequest
from trainer.image_refs import ImageRef
from trainer.images.decoding import ImageError, from_data_url
from trainer.images.store import ImageFolder, digest_of


def template_messages(request: ChatRequest, with_images: bool = False) -> Messages:
    """Returns the request's messages in the form that chat templates expect, without the fields they don't read."""
    messages = []
    for message in request.text_messages(with_images):
        kept = {
            key: message[key] for key in ("role", "content", "name", "tool_call_id") if message.get(key) is not None
        }
        if message["image_urls"]:
            kept["image_urls"] = message["image_urls"]
        if isinstance(thinking := message.get("reasoning_content") or message.get("reasoning"), str):
            kept |= {"reasoning_content": thinking}
        try:
            if calls := message.get("tool_calls"):
                kept["tool_calls"] = [_template_call(call) for call in calls]
        except (KeyError, TypeError, AttributeError):
            raise ApiError("Each of `tool_calls` needs a function with a name and arguments.", "messages") from None
        messages.append(kept)
    return messages


def _template_call(call: dict[str, Any]) -> dict[str, Any]:
    name, arguments = str(call["function"]["name"]), call["function"].get("arguments") or {}
    with contextlib.suppress(ValueError, RecursionError):
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    return {"id": str(call.get("id", "")), "type": "function", "function": {"name": name, "arguments": arguments}}


def images_in(messages: Iterable[dict[str, Any]]) -> list[ImageRef]:
    return [image for message in messages for image in message.get("images", ())]


class ImageUploads:
    """Stores the images in an episode's requests. An image that later requests repeat is stored only once."""

    def __init__(self, folder: ImageFolder) -> None:
        self._folder = folder
        self._by_url_digest: dict[str, ImageRef] = {}

    def store(self, messages: Messages) -> None:
        """Stores the images of each message, and replaces its `image_urls` with `images`, a list of `ImageRef`."""
        for message in messages:
            if urls := message.pop("image_urls", None):
                message["images"] = list(map(self._stored, urls))

    def _stored(self, url: str) -> ImageRef:
        if (key := digest_of(url.encode(errors="replace"))) not in self._by_url_digest:
            try:
                self._by_url_digest[key] = self._folder.add(from_data_url(url))
            except ImageError as error:
                raise ApiError(f"An image {error}.", "messages", "invalid_image") from None
        return self._by_url_digest[key]


def prefix_digests(tools: Any, messages: Iterable[dict[str, Any]]) -> list[bytes]:
    """Returns the digests of a conversation's prefixes. Item `n` covers the tools and the first `n` messages."""
    digests = [_digest(b"", tools)]
    for message in messages:
        digests.append(extend_digest(digests[-1], message))
    return digests


def extend_digest(digest: bytes, message: dict[str, Any]) -> bytes:
    """Returns the digest of a conversation after one more message.

    When a client sends an answer back, it may have trimmed the text, dropped the thinking, reformatted the arguments of
    tool calls or changed their ids. The digest ignores these changes, so that the answer is still recognized.
    """
    if message["role"] != "assistant":
        return _digest(digest, [message["role"], message["content"], *(image.digest for image in images_in([message]))])
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return _digest(digest, ["assistant", message["content"].strip(), calls])


def _digest(before: bytes, value: Any) -> bytes:
    return hashlib.blake2b(before + json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()
