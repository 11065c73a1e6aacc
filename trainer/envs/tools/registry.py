"""Turns the config's tools into schemas for the prompts, and into tools that can be called."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from trainer.config.episodes import EpisodeConfig
from trainer.data.tool_choice import ToolSpec
from trainer.envs.tools.base import Tool
from trainer.envs.tools.mcp_tool import McpServer, McpTool, ServerUnreachable
from trainer.envs.tools.python_tools import python_tool
from trainer.errors import BadInput
from trainer.system.user_code import MissingPackage, load_function, names_a_file


def describe_tools(episode: EpisodeConfig) -> dict[str, ToolSpec]:
    """Returns the spec of each tool, sorted by name.

    It imports the user's files, and asks each MCP server for its list of tools, but calls no tool.

    All errors are raised together as one BadInput. A missing package or an unreachable server might be specific to this
    machine. If all the errors are of these two kinds, the BadInput is a MissingPackage or a ServerUnreachable.
    """
    errors: list[BadInput] = []
    specs: dict[str, ToolSpec] = {}
    for name, settings in episode.tools.items():
        with _collecting(errors):
            specs[name] = python_tool(name, settings).spec
    if names_a_file(episode.call_format):
        with _collecting(errors):
            _check_parser(episode.call_format)
    for name, server_settings in episode.mcp_servers.items():
        server = McpServer(name, server_settings)
        # `asyncio.run` gets a thread of its own, because the caller's thread may already run an event loop.
        with _collecting(errors), ThreadPoolExecutor(1) as thread:
            for spec in thread.submit(asyncio.run, _list_and_close(server)).result():
                if specs.setdefault(spec.name, spec) is not spec:
                    errors.append(BadInput(f"{server.key}: another tool is named {spec.name} too; leave one out"))
    if errors:
        raise _combine_errors(errors)
    return dict(sorted(specs.items()))


@contextlib.asynccontextmanager
async def open_tools(
    episode: EpisodeConfig, shown: Mapping[str, ToolSpec], python_tools: Mapping[str, Tool]
) -> AsyncIterator[dict[str, Tool]]:
    """Connects to the MCP servers, and yields their tools together with `python_tools`.

    `shown` is the result of `describe_tools`. Raises BadInput if one of the tools in `shown` no longer exists.
    """
    async with contextlib.AsyncExitStack() as stack:
        tools = dict(python_tools)
        for name, server_settings in episode.mcp_servers.items():
            server = McpServer(name, server_settings)
            stack.push_async_callback(server.close)
            tools |= {spec.name: McpTool(server, spec, episode) for spec in await server.specs()}
        if gone := [name for name in shown if name not in tools]:
            raise BadInput(f"episode.mcp_servers: {', '.join(gone)} was listed at start-up, but is now missing")
        yield tools


def _check_parser(reference: str) -> None:
    function = load_function(reference)
    try:
        inspect.signature(function).bind("text")
    except TypeError as error:
        raise BadInput(f"episode.call_format: {reference} must be callable with a turn's text alone: {error}") from None
    if inspect.iscoroutinefunction(function):
        raise BadInput(f"episode.call_format: {reference} must be a plain function, not an async one")


async def _list_and_close(server: McpServer) -> list[ToolSpec]:
    try:
        return await server.specs()
    finally:
        await server.close()


@contextlib.contextmanager
def _collecting(errors: list[BadInput]) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        errors.append(error)


def _combine_errors(errors: list[BadInput]) -> BadInput:
    messages = [message for error in errors for message in error.errors]
    if not all(isinstance(error, MissingPackage | ServerUnreachable) for error in errors):
        return BadInput(*messages)
    if any(isinstance(error, MissingPackage) for error in errors):
        return MissingPackage(*messages)
    return ServerUnreachable(
        *messages, is_remote=all(isinstance(error, ServerUnreachable) and error.is_remote for error in errors)
    )
