"""Defines the `Episode` that a user's function gets, and runs that function or an agent's command in a worker."""

from __future__ import annotations

import asyncio
import copy
import functools
import inspect
import json
import os
import re
import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

import trainer
from trainer.config.episodes import EpisodeConfig
from trainer.config.fields import expand_variables
from trainer.endpoint.server import Access
from trainer.envs.shown_images import NEEDS_VISION, image_bytes, with_image_urls
from trainer.errors import BadInput
from trainer.image_refs import ImageRef
from trainer.images.store import ImageFolder, open_image
from trainer.rewards.results import BadResult, json_safe, to_score
from trainer.score import Score
from trainer.system.user_code import CODE_PATH_VARIABLE, load_function, split_reference
from trainer.types import Prompt

if TYPE_CHECKING:
    from trainer.envs.workers.channel import Channel

TAIL_BYTES = 2000
"""How much of the end of a failed command's output is quoted in the error."""
_LIBRARIES = (Path(trainer.__file__).parent, Path(asyncio.__file__).parents[1])
"""The folders of Baton's trainer and of the standard library. Code in them is not the user's."""


@dataclass(frozen=True)
class Outcome:
    """How a user's function or command ended.

    If `score`, `answer` and `error` are all None, the reward function grades the model's last turn.
    """

    score: Score | None = None
    answer: str | None = None
    """A text for the reward function to grade."""
    error: str | None = None
    is_bad_result: bool = False
    """Whether `error` is about an invalid result, as opposed to an exception or a failed command."""
    needs_endpoint: bool = False
    """Whether the function asked for the endpoint in a shared worker, and so must run again in a private worker."""


class _NeedsEndpoint(BaseException):
    """Raised if a function in a shared worker asks for the endpoint.

    It derives from BaseException, so that the user's `except Exception` can't catch it.
    """


class Episode:
    """The argument of a custom environment or agent: one row of data, and access to the model.

    Talk to the model either with `ask`, or with an OpenAI client at `base_url`. An episode can't use both.
    """

    def __init__(
        self,
        channel: Channel,
        number: int,
        prompt: Prompt,
        access: Access | None,
        image_folder: ImageFolder | None = None,
    ) -> None:
        self._channel, self._number, self._access = channel, number, access
        self._image_refs, self._image_folder = prompt.image_refs, image_folder
        self._loop, self._is_over = asyncio.get_running_loop(), False
        self.messages: list[dict[str, Any]] = with_image_urls(prompt.messages, prompt.image_refs)
        """A copy of the prompt's messages in OpenAI's format. Changing the copy doesn't change what `ask` sends."""
        self.ground_truth: Any = prompt.ground_truth
        self.data_source: str = prompt.data_source
        self.extra_info: dict[str, Any] = dict(prompt.extra_info)
        self.is_validation: bool = prompt.is_validation

    @property
    def images(self) -> list[Image.Image]:
        """The prompt's images, at their full size."""
        return list(map(open_image, self._image_refs))

    @property
    def base_url(self) -> str:
        """The address of an OpenAI-compatible endpoint. The address ends in `/v1`."""
        return self._endpoint.base_url

    @property
    def api_key(self) -> str:
        """The API key that identifies this episode to the endpoint. It expires when the episode ends."""
        return self._endpoint.api_key

    @property
    def model(self) -> str:
        return self._endpoint.model

    @property
    def is_over(self) -> bool:
        """Whether the conversation through `ask` has reached the turn limit or the token limit."""
        return self._is_over

    async def ask(self, message: str | None = None, images: Sequence[Any] = ()) -> str:
        """Returns the model's next turn, or an empty string once the episode is over.

        The first call takes no message, since the model answers the prompt. Each later call sends a user message,
        with any `images`: Pillow images, paths or the bytes of files.
        """
        if not isinstance(message, str | None):
            raise TypeError("the first ask takes no message, since the model answers the prompt; later ones take text")
        if images and message is None:
            raise TypeError("images go with a message, and the first ask takes none")
        stored = await asyncio.to_thread(self._store, images) if images else []
        text, self._is_over = await self._request("ask", (message and str(message), stored))
        return str(text)

    def _store(self, images: Sequence[Any]) -> list[ImageRef]:
        if self._image_folder is None:
            raise TypeError(NEEDS_VISION)
        return [
            self._image_folder.add(image_bytes(image))
            for image in (images if isinstance(images, list | tuple) else [images])
        ]

    async def grade(self, text: str) -> dict[str, Any]:
        """Grades a text with the config's reward function. An environment can return the result as its score."""
        score: Score = await self._request("grade", str(text) if isinstance(text, str) else text)
        return {"score": score.value, **score.fields}

    @property
    def _endpoint(self) -> Access:
        if self._access is None:
            raise _NeedsEndpoint
        return self._access

    async def _request(self, name: str, value: Any) -> Any:
        work = self._channel.call("serve", self._number, name, value)
        if asyncio.get_running_loop() is self._loop:
            return await work
        # A synchronous function runs on a thread, and may call this from an event loop of its own.
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))


def load_environment(options: EpisodeConfig) -> Callable[..., Any]:
    """Imports the function in `episode.environment`, and checks that it can be called with `episode.kwargs`."""
    assert options.environment is not None
    function, subject = load_function(options.environment), f"episode.environment: {options.environment}"
    try:
        inspect.signature(function).bind("episode", **options.kwargs)
    except TypeError as error:
        raise BadInput(f"{subject} can't be called with the episode and episode.kwargs: {error}") from None
    return function


def agent_command(options: EpisodeConfig) -> list[str]:
    """Returns the command line of `episode.script` or `episode.command`. Raises `BadInput` if it can't start."""
    try:
        words = [expand_variables(word) for word in options.command]
    except ValueError as error:
        raise BadInput(f"episode.command: {error}") from None
    if options.script:
        return [sys.executable, options.script, *words]
    if not (program := shutil.which(words[0])):
        hint = "; give each argument as an item of a list" * (" " in words[0])
        raise BadInput(f"episode.command: there is no program {words[0]!r}{hint}")
    return [os.path.abspath(program), *words[1:]]  # noqa: PTH100


class EpisodeRunner:
    """Runs episodes in a worker."""

    def __init__(
        self, options: EpisodeConfig, channel: Channel, is_private: bool, images: ImageFolder | None = None
    ) -> None:
        self._options, self._channel, self._images = options, channel, images
        self._function = load_environment(options) if options.environment else None
        self._command = [] if self._function else agent_command(options)
        self.is_agent = is_private or self._function is None or _looks_like_agent(self._function, options)

    async def run(self, number: int, prompt: Prompt, access: Access | None) -> Outcome:
        episode = Episode(self._channel, number, prompt, access, self._images)
        try:
            result = await (self._call(self._function, episode) if self._function else self._run_command(episode))
            if isinstance(result, Outcome):
                return result
            return Outcome(answer=str(result)) if isinstance(result, str) else Outcome(to_score(result))
        except BadResult as error:
            return Outcome(error=str(error), is_bad_result=True)
        except BaseException as error:  # noqa: BLE001 (the outcome reports the error with its traceback)
            # A cancellation is caught here too. The controller then ignores the outcome.
            if _holds(error, _NeedsEndpoint):
                return Outcome(needs_endpoint=True)
            return Outcome(error=f"{error!r}\n{traceback.format_exc()}")

    async def _call(self, function: Callable[..., Any], episode: Episode) -> Any:
        kwargs = copy.deepcopy(self._options.kwargs)
        if inspect.iscoroutinefunction(function):
            return await function(episode, **kwargs)
        result = await asyncio.to_thread(function, episode, **kwargs)
        return await result if inspect.isawaitable(result) else result

    async def _run_command(self, episode: Episode) -> Any:
        """Runs the agent's command in an empty folder.

        The command is not given the ground truth, because a model with a shell could then read it.
        """
        with tempfile.TemporaryDirectory(prefix="episode-", ignore_cleanup_errors=True) as name:
            row, result, output, folder = (Path(name, part) for part in ("row.json", "result.json", "output", "work"))
            fields = ("messages", "data_source", "extra_info", "is_validation")
            row.write_text(json.dumps(json_safe({field: getattr(episode, field) for field in fields})))
            folder.mkdir()
            paths = [os.environ.get(variable) for variable in ("PYTHONPATH", CODE_PATH_VARIABLE)]
            variables = {
                **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), episode.base_url),
                **{"OPENAI_API_KEY": episode.api_key, "OPENAI_MODEL": episode.model},
                **{"BATON_ROW_FILE": str(row), "BATON_RESULT_FILE": str(result)},
                "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            }
            asked = [_text_of(message["content"]) for message in episode.messages if message["role"] == "user"]
            with output.open("wb") as stream:
                process = await asyncio.create_subprocess_exec(
                    *self._command, stdin=-1, stdout=stream, stderr=stream, cwd=folder, env=os.environ | variables
                )
            try:
                await process.communicate("".join(asked[-1:]).encode(errors="replace"))
            finally:
                if process.returncode is None:
                    process.kill()
            if process.returncode:
                with output.open("rb") as printed:
                    printed.seek(max(output.stat().st_size - TAIL_BYTES, 0))
                    tail = printed.read().decode(errors="replace")
                return Outcome(error=f"the command ended with code {process.returncode}\n{tail}")
            try:
                return json.loads(result.read_bytes()) if result.exists() else Outcome()
            except ValueError as error:
                raise BadResult(f"$BATON_RESULT_FILE is not valid JSON: {error}") from None


def _text_of(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _looks_like_agent(function: Callable[..., Any], options: EpisodeConfig) -> bool:
    """Returns whether a function is clearly an agent, and so needs a private worker.

    A function counts as an agent if it is synchronous, or if its file uses the episode's `base_url`. Any other agent is
    detected later, when it asks for the endpoint.
    """
    if not inspect.iscoroutinefunction(function):
        return True
    name = next(iter(inspect.signature(function).parameters))
    source = split_reference(options.environment or "")[0].read_bytes()
    return re.search(rf"\b{name}\.base_url\b".encode(), source) is not None


def _holds(error: BaseException, kind: type[BaseException]) -> bool:
    """Returns whether an error is of this kind, or is an exception group that contains such an error."""
    return isinstance(error, kind) or any(_holds(inner, kind) for inner in getattr(error, "exceptions", ()))


def awaiting_line(task: asyncio.Task[Any] | None) -> str | None:
    """Returns the innermost line of the user's code at which a task waits, as FILE:LINE."""
    line, coroutine = None, task and task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        if _is_users(frame.f_code.co_filename):
            line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        coroutine = getattr(coroutine, "cr_await", None)
    return line


@functools.cache
def _is_users(file: str) -> bool:
    return "site-packages" not in Path(file).parts and not any(map(Path(file).is_relative_to, _LIBRARIES))
