"""Runs a typed Python function as a tool.

The model supplies the function's ordinary parameters. It never sees the keyword-only parameters.
"""

import inspect
import re
import textwrap
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pydantic

from trainer.config.episodes import EpisodeConfig, ToolConfig
from trainer.data.tool_choice import ToolSpec
from trainer.envs.tools.base import (
    MALFORMED,
    CallFailed,
    Result,
    StatelessSession,
    kwargs_from_row,
    kwargs_spec,
)
from trainer.envs.tools.executor import ToolExecutor
from trainer.errors import BadInput, suggest
from trainer.system.episode_clock import UntimedSemaphore
from trainer.types import Prompt

_HEADING = re.compile(r"^(?:(?:Args|Arguments|Parameters|Returns|Yields|Raises|Examples?):\s*$|:param |:return)", re.M)
_ARGS = re.compile(r"^(?:Args|Arguments|Parameters):\s*\n((?:(?:[ \t].*)?\n)+)", re.M)
_ENTRY = re.compile(r"^(\w+)(?: *\(.*?\))?:(.*(?:\n[ \t].*)*)", re.M)
_SPHINX_ENTRY = re.compile(r"^:param (?:[^:\n]* )?(\w+):(.*(?:\n[ \t].*)*)", re.M)


class FunctionTool:
    """A tool whose schema comes from a function's signature and docstring. The constructor calls no user code."""

    def __init__(self, name: str, function: Callable[..., Any], settings: ToolConfig) -> None:
        key, self._function, self._config = f"episode.tools.{name}", function, settings.config
        try:
            parameters = list(inspect.signature(function).parameters.values())
            hints = typing.get_type_hints(function, include_extras=True)
        except (NameError, TypeError, ValueError) as error:
            raise BadInput(f"{key}: the signature of {settings.source} can't be read: {error}") from error
        visible = [param for param in parameters if param.kind is param.POSITIONAL_OR_KEYWORD]
        hidden = kwargs_spec((param for param in parameters if param not in visible), settings.config)
        description, descriptions = read_docstring(inspect.getdoc(function) or "")
        errors = list(_signature_errors(parameters, hints, f"{key}: {settings.source}"))
        if not description:
            errors.append(f"{key}: {settings.source} has no docstring; add one to tell the model what the tool does")
        if settings.tool_schema:
            errors.append(f"{key}.tool_schema: a function's schema comes from its signature and docstring; remove it")
        for option in settings.config:
            if not hidden.takes(option):
                hint = suggest(option, hidden.names) if hidden.names else "add it as a keyword-only parameter"
                errors.append(f"{key}.config.{option}: {settings.source} has no such keyword-only parameter; {hint}")
        if errors:
            raise BadInput(*errors)
        self._names = [param.name for param in visible]
        # A parameter whose default is a pydantic `Field` is passed even if the model omits it. Otherwise the function
        # would get the `Field` object instead of the field's default value.
        self._with_fields = {param.name for param in visible if isinstance(param.default, pydantic.fields.FieldInfo)}
        try:
            self._arguments = _arguments_model(visible, hints)
            schema = _without_titles(self._arguments.model_json_schema())
        except pydantic.PydanticUserError as error:
            reason = error.message.split(". ")[0]
            raise BadInput(f"{key}: {settings.source} takes a type that JSON can't express ({reason})") from error
        for parameter, described in schema["properties"].items():
            described |= {"description": descriptions[parameter]} if parameter in descriptions else {}
        ordered = {field: schema[field] for field in ("type", "properties", "required", "$defs") if field in schema}
        self.spec = ToolSpec.of(name, description, ordered, {"execute": hidden})

    async def start(self, executor: ToolExecutor, options: EpisodeConfig) -> None:
        self._executor, self._seconds = executor, options.timeout_seconds
        self._semaphore = UntimedSemaphore(options.max_concurrent_calls)

    def open(self, prompt: Prompt) -> "_FunctionSession":
        return _FunctionSession(self, self._config | kwargs_from_row(prompt, self.spec, "execute"))

    async def call(self, arguments: dict[str, Any], hidden: dict[str, Any]) -> Result:
        """Validates the model's `arguments`, and calls the function. `hidden` has its keyword-only arguments."""
        try:
            checked = self._arguments.model_validate(arguments)
        except pydantic.ValidationError as error:
            errors = (f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
            raise CallFailed(MALFORMED, f"bad arguments for {self.spec.name}: {'; '.join(errors)}") from None
        passed = {*arguments, *self._with_fields}
        given = {name: value for name, (_, value) in zip(self._names, checked, strict=True) if name in passed}
        async with self._semaphore:
            return Result.of(await self._executor.run(self._function, hidden | given, self._seconds))


@dataclass(frozen=True)
class _FunctionSession(StatelessSession):
    tool: FunctionTool
    hidden: dict[str, Any]

    async def call(self, arguments: dict[str, Any]) -> Result:
        return await self.tool.call(arguments, self.hidden)


def read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """Returns the descriptions of a function and of its parameters, from a Google-style or Sphinx-style docstring."""
    section = _ARGS.search(text + "\n")
    entries = _ENTRY.findall(textwrap.dedent(section[1])) if section else _SPHINX_ENTRY.findall(text)
    return _HEADING.split(text)[0].strip(), {name: " ".join(description.split()) for name, description in entries}


def _signature_errors(parameters: list[inspect.Parameter], hints: dict[str, Any], subject: str) -> Iterator[str]:
    for param in parameters:
        if param.kind in (param.POSITIONAL_ONLY, param.VAR_POSITIONAL):
            yield f"{subject} takes {param.name!r} by position, but is called with keywords"
        elif param.kind is param.POSITIONAL_OR_KEYWORD and param.name in ("ground_truth", "extra_info"):
            yield f"{subject} would ask the model for {param.name!r}; make it keyword-only to get the row's value"
        elif param.kind is param.POSITIONAL_OR_KEYWORD and param.name not in hints:
            yield f"{subject} gives no type for {param.name!r}; annotate it, as in `{param.name}: str`"


def _arguments_model(parameters: list[inspect.Parameter], hints: dict[str, Any]) -> type[pydantic.BaseModel]:
    """Returns a pydantic model of the parameters.

    Its fields use aliases, since a parameter's name, such as `schema`, may clash with an attribute of `BaseModel`.
    """
    fields: dict[str, Any] = {
        f"field_{index}": (
            typing.Annotated[hints[param.name], pydantic.Field(alias=param.name)],
            ... if param.default is param.empty else param.default,
        )
        for index, param in enumerate(parameters)
    }
    model_config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return pydantic.create_model("Arguments", __config__=model_config, **fields)


def _without_titles(schema: Any) -> Any:
    """Removes pydantic's titles, which would repeat each name in the prompt. A property named `title` is kept."""
    if isinstance(schema, list):
        return [_without_titles(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_titles(value) for key, value in schema.items() if key != "title" or not isinstance(value, str)
    }
