"""Calls the tools of an MCP server, through the official SDK. All episodes share one connection."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import json
import os
import re
import shutil
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainer.config.episodes import EpisodeConfig, McpServerConfig
from trainer.config.fields import expand_variables
from trainer.data.tool_choice import KwargsSpec, ToolSpec, row_arguments
from trainer.envs.tools.base import EXCEPTION, CallFailed, Result, StatelessSession, left_out
from trainer.envs.tools.executor import CLOSING_SECONDS, timed_out
from trainer.errors import BadInput, suggest
from trainer.system.episode_clock import UntimedSemaphore
from trainer.system.user_code import CODE_PATH_VARIABLE, MissingPackage
from trainer.types import Prompt

if TYPE_CHECKING:
    from mcp import Client

START_SECONDS = 300.0
"""How long a server that Baton starts (a local server) may take to start up and list its tools.

The limit is long because the server may import a large library from a cold shared file system.
"""
ANSWER_SECONDS = 30.0
"""How long a server at a `url` may take to list its tools, or to accept a connection."""
MIN_PROBE_SECONDS = 10.0
"""The minimum time that `McpServer.end_if_hung` waits for a local server to answer."""


class ServerUnreachable(BadInput):
    """Raised if a server can't be started or reached from this machine, though another machine might succeed."""

    def __init__(self, *errors: str, is_remote: bool) -> None:
        super().__init__(*errors)
        self.is_remote = is_remote


class McpServer:
    """A client of one MCP server.

    If the connection is lost, the next call reconnects. For a local server, that starts a new process.
    """

    def __init__(self, name: str, settings: McpServerConfig) -> None:
        self.key, self._settings = f"episode.mcp_servers.{name}", settings
        self._connections: list[_Connection] = []

    async def specs(self) -> list[ToolSpec]:
        """Lists the server's tools. If the config selects some of the tools, only those are listed."""
        try:
            import mcp  # noqa: F401 (late, since it takes a second)
        except ModuleNotFoundError as error:
            raise MissingPackage(f"{self.key}: needs the MCP SDK: {error}") from error
        is_remote = bool(self._settings.url)
        seconds = ANSWER_SECONDS if is_remote else START_SECONDS
        try:
            listed = {tool.name: tool for tool in await asyncio.wait_for(self._list(), seconds)}
        except Exception as error:  # The SDK raises its own errors, its HTTP library's and the system's.
            cause = f"no answer within {seconds:g} s" if isinstance(error, asyncio.TimeoutError) else _cause(error)
            advice = (
                "check its url, and that the server is running" if is_remote else "see what it printed, if anything"
            )
            raise ServerUnreachable(
                f"{self.key}: can't list its tools ({cause}); {advice}", is_remote=is_remote
            ) from error
        if not listed:
            raise BadInput(f"{self.key}: the server has no tools")
        if unknown := [name for name in self._settings.tools if name not in listed]:
            raise BadInput(*(f"{self.key}.tools: it has no {name!r}; {suggest(name, [*listed])}" for name in unknown))
        methods = {"execute": KwargsSpec((), (), takes_any=True)}
        tools = [listed[name] for name in dict.fromkeys(self._settings.tools or listed)]
        return [ToolSpec.of(tool.name, tool.description or "", tool.input_schema, methods) for tool in tools]

    async def call(self, name: str, arguments: dict[str, Any], may_repeat: bool = True) -> Result:
        connection = self._connection()
        try:
            reply = await (await connection.client()).call_tool(name, arguments)
        except Exception as error:  # The SDK raises its own errors, its HTTP library's and the system's.
            if _is_forgotten(error) or _is_closed(error):
                connection.end()
            # A server that has restarted refuses the old session without running the call. So it is safe to repeat the
            # call on a new connection.
            if _is_forgotten(error) and may_repeat:
                return await self.call(name, arguments, may_repeat=False)
            raise CallFailed(EXCEPTION, f"the tool's server failed: {_cause(error)}") from error
        text = "\n".join(map(_text_of, reply.content))
        if not reply.content and reply.structured_content is not None:
            text = json.dumps(reply.structured_content, ensure_ascii=False)
        if reply.is_error:
            raise CallFailed(EXCEPTION, text)
        images = tuple(base64.b64decode(block.data) for block in reply.content if block.type == "image")
        return Result(text, images=images)

    def end_if_hung(self, seconds: float) -> None:
        """Probes a local server after a call has timed out, and ends the server's process if it doesn't answer.

        A call that blocks the server's process would otherwise make all later calls time out too.
        """
        if not self._settings.url and self._connections:
            self._connections[-1].probe(max(seconds, MIN_PROBE_SECONDS))

    async def close(self) -> None:
        for connection in self._connections:
            connection.end()
        if self._connections:
            await asyncio.wait([connection.task for connection in self._connections], timeout=CLOSING_SECONDS)

    async def _list(self) -> list[Any]:
        client = await self._connection().client()
        pages = [await client.list_tools()]
        while pages[-1].next_cursor:
            pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
        return [tool for page in pages for tool in page.tools]

    def _connection(self) -> _Connection:
        if not self._connections or self._connections[-1].is_closed:
            self._connections = [
                *(old for old in self._connections if not old.task.done()),
                _Connection(self._settings),
            ]
        return self._connections[-1]


class _Connection:
    """One connection to a server.

    It has a task of its own, because the SDK's client is a context manager that the same task must enter and exit.
    """

    def __init__(self, settings: McpServerConfig) -> None:
        self.is_closed = False
        self._ending = asyncio.Event()
        self._ready: asyncio.Future[Client | Exception] = asyncio.get_running_loop().create_future()
        self._probe: asyncio.Task[None] | None = None
        self.task = asyncio.create_task(self._keep_open(settings))

    async def client(self) -> Client:
        ready = await asyncio.shield(self._ready)
        if isinstance(ready, Exception):
            raise ConnectionError(_cause(ready))
        return ready

    def probe(self, seconds: float) -> None:
        if self._ready.done() and not self.is_closed and (self._probe is None or self._probe.done()):
            self._probe = asyncio.create_task(self._end_unless_answered(seconds))

    async def _end_unless_answered(self, seconds: float) -> None:
        try:
            await asyncio.wait_for((await self.client()).list_tools(), seconds)
        except Exception:  # noqa: BLE001 (whatever went wrong, the next call gets a new process)
            self.end()

    def end(self) -> None:
        if not (self.is_closed or self._ready.done()):
            self.task.cancel()
        self.is_closed = True
        self._ending.set()

    async def _keep_open(self, settings: McpServerConfig) -> None:
        from mcp import Client

        try:
            async with contextlib.AsyncExitStack() as stack:
                client = await stack.enter_async_context(Client(await _transport(settings, stack)))
                self._ready.set_result(client)
                await self._ending.wait()
        except Exception as error:  # noqa: BLE001 (callers get the error from `client()`, or from their own call)
            if not self._ready.done():
                self._ready.set_result(error)
        finally:
            self.is_closed = True


class McpTool:
    """One tool of an MCP server."""

    def __init__(self, server: McpServer, spec: ToolSpec, options: EpisodeConfig) -> None:
        self.spec, self._server, self._seconds = spec, server, options.timeout_seconds
        self._semaphore = UntimedSemaphore(options.max_concurrent_calls)

    def open(self, prompt: Prompt) -> _McpSession:
        return _McpSession(self, row_arguments(prompt.extra_info, self.spec.name, "execute"))

    async def call(self, arguments: dict[str, Any]) -> Result:
        async with self._semaphore:
            try:
                return await asyncio.wait_for(self._server.call(self.spec.name, arguments), self._seconds)
            except asyncio.TimeoutError:
                self._server.end_if_hung(self._seconds)
                raise timed_out(self._seconds) from None


@dataclass(frozen=True)
class _McpSession(StatelessSession):
    tool: McpTool
    from_row: dict[str, Any]

    async def call(self, arguments: dict[str, Any]) -> Result:
        return await self.tool.call(arguments | self.from_row)


async def _transport(settings: McpServerConfig, stack: contextlib.AsyncExitStack) -> Any:
    from mcp import StdioServerParameters, stdio_client

    if settings.url:
        import httpx2
        from mcp.client.streamable_http import streamable_http_client

        headers = {name: expand_variables(value) for name, value in settings.headers.items()}
        # There is no read timeout, because `McpTool.call` limits the time of each call.
        client = httpx2.AsyncClient(
            headers=headers, follow_redirects=True, timeout=httpx2.Timeout(ANSWER_SECONDS, read=None)
        )
        return streamable_http_client(
            expand_variables(settings.url), http_client=await stack.enter_async_context(client)
        )
    # By default, the SDK would pass only a few of the job's environment variables to the server.
    env, args = dict(os.environ), [expand_variables(arg) for arg in settings.args]
    if settings.script:
        command, args = sys.executable, [settings.script, *args]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, map(env.get, ("PYTHONPATH", CODE_PATH_VARIABLE))))
    elif not shutil.which(command := expand_variables(settings.command or "")):
        raise FileNotFoundError(f"there is no program {command!r}" + "; its arguments go in `args`" * (" " in command))
    return stdio_client(StdioServerParameters(command=command, args=args, env=env), sys.__stderr__ or sys.stderr)


def _is_forgotten(error: Exception) -> bool:
    """Returns whether the server no longer knows the session. Early SDK releases report this only in the message."""
    is_named = type(error).__name__ == "SessionNotFoundError"
    return is_named or re.search("session (terminated|not found)", _cause(error), re.IGNORECASE) is not None


def _is_closed(error: Exception) -> bool:
    from mcp import MCPError
    from mcp.types import CONNECTION_CLOSED

    return isinstance(error, MCPError) and error.code == CONNECTION_CLOSED


def _cause(error: BaseException) -> str:
    """Returns the first line of an error's message. For an exception group, it takes the first exception."""
    while inner := getattr(error, "exceptions", None):
        error = inner[0]
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _text_of(block: Any) -> str:
    content = block.resource if block.type == "resource" else block
    return str(content.text) if hasattr(content, "text") else left_out(block.type)
