"""Runs a tool that is written as a class, with the same methods as a tool for verl.

One object of the class serves many episodes, and tells them apart by the instance id that each episode is given.
"""

from __future__ import annotations

import asyncio
import copy
import inspect
import logging
import math
import uuid
from collections.abc import Mapping
from typing import Any, Literal

import pydantic

from trainer.config.episodes import EpisodeConfig, ToolConfig
from trainer.data.tool_choice import METHODS, KwargsSpec, ToolSpec
from trainer.envs.tools.base import (
    EXCEPTION,
    MALFORMED,
    TIMEOUT,
    CallFailed,
    Result,
    kwargs_from_row,
    kwargs_spec,
)
from trainer.envs.tools.executor import ToolExecutor
from trainer.errors import BadInput, ErrorCollector, RewardError
from trainer.rewards.results import BadResult, require_finite
from trainer.system.episode_clock import UntimedSemaphore
from trainer.types import Prompt

log = logging.getLogger(__name__)


class _Parameters(pydantic.BaseModel, extra="allow"):
    type: Literal["object"] = "object"
    properties: dict[str, dict[str, Any]] = {}
    required: list[str] = []


class _Function(pydantic.BaseModel, extra="forbid"):
    name: str | None = None
    description: str
    parameters: _Parameters = _Parameters()
    strict: bool = False


class _Schema(pydantic.BaseModel, extra="forbid"):
    """An OpenAI function schema, with the attributes and the `model_dump` that a class written for verl expects."""

    type: Literal["function"] = "function"
    function: _Function


class ClassTool:
    """A tool that is a class with `execute`, and optionally `create`, `calc_reward` and `release`.

    The constructor validates the user's class. If the config gives no schema, the constructor also creates a temporary
    object of the class, to ask it for one. `start` creates the object that serves the episodes.
    """

    def __init__(self, name: str, cls: type, settings: ToolConfig) -> None:
        self._key, self._cls, self._settings = f"episode.tools.{name}", cls, settings
        errors, methods = ErrorCollector(), {}
        for method in METHODS:
            with errors.gather():
                if method == "execute" or hasattr(cls, method):
                    methods[method] = self._method_kwargs(method)
        self._constructor = kwargs_spec(inspect.signature(cls).parameters.values(), ("config", "tool_schema"))
        if self._constructor.required:
            errors.add(f"{self._key}: {settings.source} must not require arguments other than config and tool_schema")
        if set(settings.config) - {"type"} and not self._constructor.takes("config"):
            errors.add(f"{self._key}.config: does nothing, since {settings.source} takes no `config`")
        errors.raise_any()
        self._schema = self._validate_schema(settings.tool_schema or self._schema_from_class(), name)
        function = self._schema.function
        parameters = {"type": "object", "properties": {}} | function.parameters.model_dump(exclude_unset=True)
        self.spec = ToolSpec.of(name, function.description, parameters, methods, has_state=True)

    async def start(self, executor: ToolExecutor, options: EpisodeConfig) -> None:
        async def make() -> Any:
            return self._make(self._schema)

        self.executor, self._seconds = executor, options.timeout_seconds
        self.semaphore = UntimedSemaphore(options.max_concurrent_calls)
        try:
            # The object is created on the event loop that its async methods will run on. Its constructor may create a
            # client, such as an HTTP session, that works only on the loop where it was created.
            self._object = await executor.run(make, {}, None)
        except CallFailed as error:
            raise BadInput(f"{self._key}: making {self._settings.source} raised {error}\n{error.traceback}") from None

    def open(self, prompt: Prompt) -> _ClassSession:
        return _ClassSession(self, prompt)

    async def run(self, method: str, prompt: Prompt, *args: Any) -> Any:
        """Calls one of the object's methods with the row's arguments. Returns None if the class lacks the method."""
        if method not in self.spec.methods:
            return None
        kwargs = kwargs_from_row(prompt, self.spec, method)
        return await self.executor.run(getattr(self._object, method), kwargs, self._seconds, *args)

    def _method_kwargs(self, method: str) -> KwargsSpec:
        """Checks a method's signature, and describes the keyword arguments that it takes."""
        leading = ["instance_id", *["parameters"] * (method == "execute")]
        message = f"{self._key}: {self._settings.source} needs a method {method}(self, {', '.join(leading)})"
        if not callable(function := getattr(self._cls, method, None)):
            raise BadInput(message)
        if inspect.isfunction(inspect.getattr_static(self._cls, method)):
            leading.append("self")
        signature = inspect.signature(function)
        try:
            bound = signature.bind_partial(*leading).arguments
        except TypeError:
            raise BadInput(message) from None
        unbound = (param for param in signature.parameters.values() if param.name not in bound)
        return kwargs_spec(unbound, ["create_kwargs"])

    def _make(self, schema: _Schema | None) -> Any:
        given = {"config": copy.deepcopy(self._settings.config), "tool_schema": schema}
        return self._cls(**{name: value for name, value in given.items() if self._constructor.takes(name)})

    def _schema_from_class(self) -> Any:
        if not hasattr(self._cls, "get_openai_tool_schema"):
            raise BadInput(f"{self._key}.tool_schema: missing; give it, or add a method get_openai_tool_schema")
        try:
            schema = self._make(None).get_openai_tool_schema()
        except (Exception, SystemExit) as error:
            raise BadInput(f"{self._key}: asking {self._settings.source} for its schema raised {error!r}") from error
        return schema.model_dump(exclude_none=True) if isinstance(schema, pydantic.BaseModel) else schema

    def _validate_schema(self, written: Any, name: str) -> _Schema:
        key = f"{self._key}.tool_schema"
        try:
            schema = _Schema.model_validate(written)
        except pydantic.ValidationError as error:
            errors = (f"{'.'.join([key, *map(str, item['loc'])])}: {item['msg'].lower()}" for item in error.errors())
            raise BadInput(*errors) from None
        function = schema.function
        if function.name not in (None, name):
            raise BadInput(f"{key}.function.name: is {function.name!r}, but must equal the tool's key {name!r}")
        if absent := [param for param in function.parameters.required if param not in function.parameters.properties]:
            raise BadInput(f"{key}.function.parameters.required: {', '.join(absent)} is not among the properties")
        function.name = name
        return schema


class _ClassSession:
    """One episode's instance of a class tool. If `create` succeeds, `release` runs even for a cancelled episode."""

    def __init__(self, tool: ClassTool, prompt: Prompt) -> None:
        self._tool, self._prompt = tool, prompt
        self._is_closed = False
        self._in_order = asyncio.Lock()
        self._creation = tool.executor.run_in_background(self._create())

    async def call(self, arguments: dict[str, Any]) -> Result:
        tool = self._tool
        if missing := [name for name in tool.spec.required if name not in arguments]:
            raise CallFailed(MALFORMED, f"bad arguments for {tool.spec.name}: missing {', '.join(missing)}")
        async with self._in_order:
            instance_id = await self._id()
            async with tool.semaphore:
                return _result(await tool.run("execute", self._prompt, instance_id, arguments))

    async def reward(self) -> float:
        tool, instance_id = self._tool, await self._id()
        if "calc_reward" not in tool.spec.methods:
            return 0.0
        subject = f"calc_reward of the tool {tool.spec.name} failed on row {self._prompt.row}"
        try:
            async with tool.semaphore:
                return require_finite(
                    await tool.run("calc_reward", self._prompt, instance_id), "it returned", "a number"
                )
        except CallFailed as error:
            if error.kind == TIMEOUT:
                raise
            raise RewardError(f"{subject}: {error}\n{error.traceback}") from None
        except BadResult as error:
            raise RewardError(f"{subject}: {error}") from None

    def close(self) -> None:
        self._is_closed = True
        self._tool.executor.run_in_background(self._release())

    async def _id(self) -> Any:
        created = await asyncio.shield(self._creation)
        if isinstance(created, CallFailed):
            raise CallFailed(created.kind, f"the tool could not be set up: {created}", created.traceback)
        return created

    async def _create(self) -> Any:
        """Calls `create`, and returns the instance id.

        If `create` fails, this method returns the CallFailed, so that the episode's later calls can report the error.
        """
        proposed_id = uuid.uuid4().hex
        async with self._tool.semaphore:
            if self._is_closed:
                return CallFailed(EXCEPTION, "the episode is over")
            try:
                returned = await self._tool.run("create", self._prompt, proposed_id)
            except CallFailed as error:
                return error
        chosen = returned[0] if isinstance(returned, tuple) and returned else returned
        return proposed_id if chosen is None else chosen

    async def _release(self) -> None:
        """Calls `release`, without acquiring the tool's semaphore.

        Acquiring it could deadlock, because the calls that hold it may be waiting for a resource that `release` frees.
        """
        if not isinstance(created := await self._creation, CallFailed):
            try:
                await self._tool.run("release", self._prompt, created)
            except CallFailed as error:
                log.warning("The tool %s failed to release an episode: %s", self._tool.spec.name, error)


def _result(returned: Any) -> Result:
    if not isinstance(returned, tuple):
        return Result.of(returned)
    try:
        response, reward, metrics = returned
        items = metrics.items() if isinstance(metrics, Mapping) else ()
        numbers = {str(name): float(value) for name, value in items if isinstance(value, int | float)}
        return Result.of(
            response,
            require_finite(0 if reward is None else reward, "the reward of execute is", "a finite number"),
            {name: value for name, value in numbers.items() if math.isfinite(value)},
        )
    except BadResult as error:
        raise CallFailed(EXCEPTION, str(error)) from None
    except ValueError:
        raise CallFailed(EXCEPTION, "execute must return a response, or (response, reward, metrics)") from None
