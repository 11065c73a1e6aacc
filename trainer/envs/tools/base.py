"""The interface that function tools, class tools and MCP tools share."""

from __future__ import annotations

import copy
import inspect
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from trainer.data.tool_choice import ROW_KEYWORDS, KwargsSpec, ToolSpec, row_arguments
from trainer.envs.shown_images import split_images
from trainer.image_refs import ImageRef
from trainer.images.decoding import ImageError
from trainer.images.store import ImageFolder
from trainer.rewards.results import json_safe
from trainer.types import Prompt

UNKNOWN, MALFORMED, EXCEPTION, TIMEOUT, TOO_MANY = "unknown_tool", "malformed", "exception", "timeout", "too_many"
ERROR_KINDS = (MALFORMED, UNKNOWN, TOO_MANY, EXCEPTION, TIMEOUT)
IS_VALIDATION = "is_validation"
"""The parameter through which a tool learns whether its episode is part of validation."""


class CallFailed(Exception):
    """A failed tool call. Its message goes back to the model, and its `kind` is one of `ERROR_KINDS`."""

    def __init__(self, kind: str, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.kind, self.traceback = kind, traceback

    def __reduce__(self) -> tuple[Any, ...]:
        return CallFailed, (self.kind, str(self), self.traceback)


@dataclass(frozen=True)
class Result:
    text: str
    reward: float = 0.0
    metrics: Mapping[str, float] = field(default_factory=dict)
    images: tuple[bytes | ImageRef, ...] = ()
    """The result's images: at first the bytes of image files, and references once the images are stored.

    If the model sees images, a worker stores them before it sends the result to the controller.
    """

    @classmethod
    def of(cls, value: Any, reward: float = 0.0, metrics: Mapping[str, float] | None = None) -> Result:
        """Converts the return value of a user's tool to a `Result`."""
        value, images = split_images(value)
        return cls(as_text(value), reward, metrics or {}, images)

    def with_stored_images(self, folder: ImageFolder) -> Result:
        try:
            stored = tuple(folder.add(image) if isinstance(image, bytes) else image for image in self.images)
        except ImageError as error:
            raise CallFailed(EXCEPTION, f"the tool's image {error}") from None
        return replace(self, images=stored)


class Session(Protocol):
    """One episode's use of a tool."""

    async def call(self, arguments: dict[str, Any]) -> Result:
        """Calls the tool with the model's arguments. Raises CallFailed."""

    async def reward(self) -> float:
        """Returns the tool's reward when the episode ends. Raises CallFailed after a timeout or a failed `create`."""

    def close(self) -> None:
        """Starts to release the session, without waiting. It isn't async, because a cancelled episode calls it too."""


class Tool(Protocol):
    """A tool of the run, which opens a `Session` for each episode."""

    spec: ToolSpec

    def open(self, prompt: Prompt) -> Session: ...


class StatelessSession:
    """The base of sessions that give no reward and have nothing to release."""

    async def reward(self) -> float:
        return 0.0

    def close(self) -> None:
        pass


def kwargs_spec(parameters: Iterable[inspect.Parameter], given: Iterable[str] = ()) -> KwargsSpec:
    """Describes which of `parameters` can be passed by keyword, and which of these a data row must supply.

    `given` names the parameters that get their values from elsewhere, so that a row need not supply them.
    """
    parameters, supplied = list(parameters), {*ROW_KEYWORDS, IS_VALIDATION, *given}
    named = [param for param in parameters if param.kind in (param.POSITIONAL_OR_KEYWORD, param.KEYWORD_ONLY)]
    return KwargsSpec(
        tuple(param.name for param in named),
        tuple(param.name for param in named if param.default is param.empty and param.name not in supplied),
        any(param.kind is param.VAR_KEYWORD for param in parameters),
    )


def kwargs_from_row(prompt: Prompt, spec: ToolSpec, method: str) -> dict[str, Any]:
    """Returns the keyword arguments that a data row supplies to a tool's method.

    They are the row's `tools_kwargs`, plus any field such as `ground_truth` for which the method has a parameter.

    The values are deep copies, because the episodes of a group share one row, and a tool may modify its arguments.
    """
    row = dict(zip(ROW_KEYWORDS, (prompt.ground_truth, prompt.data_source, prompt.extra_info), strict=True))
    row[IS_VALIDATION] = prompt.is_validation
    named = {name: value for name, value in row.items() if name in spec.methods[method].names}
    row_kwargs = row_arguments(prompt.extra_info, spec.name, method)
    # Older releases of verl pass the row's kwargs to `create` as separate keywords. Later releases pass them together,
    # as the argument `create_kwargs`. Baton does both.
    is_passed_whole = method == "create" and spec.methods[method].takes("create_kwargs")
    return copy.deepcopy(named | row_kwargs | ({"create_kwargs": row_kwargs} if is_passed_whole else {}))


def left_out(kind: str) -> str:
    """Returns the placeholder that stands for an image or other non-text content in a result's text."""
    return f"[{kind}, left out]"


def as_text(value: Any) -> str:
    """Converts a tool's result to text.

    A string is used as it is. An object with a `text` attribute, such as verl's `ToolResponse`, is replaced by that
    attribute. Anything else becomes JSON.
    """
    if hasattr(value, "text") and isinstance(value.text, str | None):
        return value.text or ""
    plain = json_safe(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
