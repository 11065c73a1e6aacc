"""Selects the tools that a row of data offers, and reads the arguments that the row passes to them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainer.data.records import as_fields, excerpt
from trainer.errors import suggest

METHODS = ("create", "execute", "calc_reward", "release")
"""The methods of a verl tool class. Function tools and MCP tools have only `execute`."""
ROW_KEYWORDS = ("ground_truth", "data_source", "extra_info")
"""The fields of a row that are passed to a tool if its signature names them."""

TOOL_SELECTION, TOOLS_KWARGS, NEED_TOOLS_KWARGS = "tool_selection", "tools_kwargs", "need_tools_kwargs"
"""The fields of `extra_info` that control tools, as in verl."""


@dataclass(frozen=True)
class KwargsSpec:
    """The keyword parameters of a tool's method, apart from those that the model fills in."""

    names: tuple[str, ...]
    required: tuple[str, ...]
    """The parameters that each row must supply."""
    takes_any: bool
    """Whether the method has a `**kwargs` parameter."""

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.names


@dataclass(frozen=True)
class ToolSpec:
    """Describes a tool in enough detail that prompts can be built and validated without running the tool."""

    name: str
    schema: dict[str, Any]
    """The OpenAI function schema that the model is shown."""
    methods: Mapping[str, KwargsSpec]
    has_state: bool
    """Whether the tool is a verl tool class, which keeps state for each episode."""

    @classmethod
    def of(
        cls,
        name: str,
        text: str,
        parameters: dict[str, Any],
        methods: Mapping[str, KwargsSpec],
        has_state: bool = False,
    ) -> ToolSpec:
        """Builds a spec from a tool's name, its description (`text`) and the JSON Schema of its parameters."""
        function = {"name": name, "description": text, "parameters": parameters}
        return cls(name, {"type": "function", "function": function}, methods, has_state)

    @property
    def required(self) -> list[str]:
        """The arguments that the model must give in a call."""
        return list(self.schema["function"]["parameters"].get("required", ()))


def choose_tools(extra_info: Mapping[str, Any], tools: Mapping[str, ToolSpec]) -> tuple[str, ...]:
    """Returns the names of the tools that a row offers, in the order of `tools`.

    Raises ValueError if the row names an unknown tool, or if its arguments don't match a tool's parameters.
    """
    given, selection = _mapping(extra_info.get(TOOLS_KWARGS), TOOLS_KWARGS), extra_info.get(TOOL_SELECTION)
    if selection in (None, ""):
        selection = list(given if given and str(extra_info.get(NEED_TOOLS_KWARGS)).lower() in ("true", "1") else tools)
    elif isinstance(selection, str):
        # A CSV cell holds a list only as text.
        selection = [name for word in selection.strip("[] ").split(",") if (name := word.strip("'\" "))]
    if not isinstance(selection, list) or not all(isinstance(name, str) for name in selection):
        raise ValueError(f"`{TOOL_SELECTION}` must be a list of tools' names, not {excerpt(selection)}")
    for name in (*selection, *given):
        if name not in tools:
            raise ValueError(f"names the tool {name!r}, which is not in the config; {suggest(name, list(tools))}")
    for name in selection:
        _check_arguments(extra_info, tools[name], _mapping(given.get(name), f"{TOOLS_KWARGS}.{name}"))
    return tuple(name for name in tools if name in selection)


def row_arguments(extra_info: Mapping[str, Any], tool: str, method: str) -> dict[str, Any]:
    """Returns the arguments that a row passes to a tool's method: `tools_kwargs[tool][f"{method}_kwargs"]`."""
    found, path = extra_info, []
    for name in (TOOLS_KWARGS, tool, f"{method}_kwargs"):
        path.append(name)
        found = _mapping(found.get(name), ".".join(path))
    return dict(found)


def _check_arguments(extra_info: Mapping[str, Any], tool: ToolSpec, given: Mapping[str, Any]) -> None:
    known = [f"{method}_kwargs" for method in tool.methods]
    for key, value in given.items():
        if key not in known and _mapping(value, f"{TOOLS_KWARGS}.{tool.name}.{key}"):
            raise ValueError(f"`{TOOLS_KWARGS}.{tool.name}.{key}` matches no method; the tool takes {', '.join(known)}")
    for method, keywords in tool.methods.items():
        key, arguments = f"{TOOLS_KWARGS}.{tool.name}.{method}_kwargs", row_arguments(extra_info, tool.name, method)
        # If `create` has a `create_kwargs` parameter, it gets all the row's arguments in that one dict, whatever their
        # names.
        is_passed_whole = method == "create" and "create_kwargs" in keywords.names
        for name in arguments:
            if not keywords.takes(name) and not is_passed_whole:
                hint = suggest(name, keywords.names) if keywords.names else "add it as a keyword parameter"
                raise ValueError(f"`{key}` has {name!r}, and the tool has no such parameter; {hint}")
        if missing := [name for name in keywords.required if name not in arguments]:
            raise ValueError(f"`{key}` lacks {', '.join(missing)}, which the tool needs; add it, or give it a default")


def _mapping(value: Any, key: str) -> dict[str, Any]:
    """Returns a nested field as a dict, without its nulls. Parquet stores a null for each key that a row lacks."""
    return {name: item for name, item in as_fields(value, key).items() if item is not None}
