"""Calls Python tools in their worker processes, and recovers when a worker dies."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from trainer.config.episodes import EpisodeConfig
from trainer.data.tool_choice import ToolSpec
from trainer.envs.tools.base import EXCEPTION, CallFailed, Result, Session, StatelessSession, Tool
from trainer.envs.workers.channel import WorkerLost
from trainer.envs.workers.pool import Worker, WorkerPool
from trainer.system.episode_clock import UntimedSemaphore
from trainer.types import Prompt


class StateLost(BaseException):
    """Raised when a shared worker dies while it holds an episode's tool state. The episode must then start again.

    This class doesn't derive from `Exception`, because any `Exception` is shown to the model as a tool's error.
    """

    def __init__(self, is_suspect: bool) -> None:
        super().__init__()
        self.is_suspect = is_suspect
        """Whether the worker died during one of this episode's calls, so that this episode may be the cause."""


@dataclass
class RemoteTool:
    spec: ToolSpec
    pool: WorkerPool
    semaphore: UntimedSemaphore
    worker: Worker | None = None
    """The worker that holds the episode's tool state. `ToolCalling` sets it if the episode has a stateful tool."""

    def open(self, prompt: Prompt) -> Session:
        row = replace(prompt, token_ids=prompt.token_ids[:0], messages=())
        return _StatefulSession(self, row) if self.spec.has_state else _FunctionSession(self, row)


async def start_remote_tools(
    pool: WorkerPool, options: EpisodeConfig, shown: Mapping[str, ToolSpec]
) -> dict[str, Tool]:
    """Returns the config's Python tools. It first starts a shared worker, so that a broken tool fails at once."""
    await pool.shared()
    return {
        name: RemoteTool(shown[name], pool, UntimedSemaphore(options.max_concurrent_calls)) for name in options.tools
    }


class _FunctionSession(StatelessSession):
    """One episode's use of a function tool.

    The first call sends the episode's data row to a shared worker, and the later calls go to that same worker.
    """

    def __init__(self, tool: RemoteTool, row: Prompt) -> None:
        self._tool, self._row, self._number = tool, row, next(tool.pool.numbers)
        self._worker: Worker | None = None
        self._opening = asyncio.Lock()

    async def call(self, arguments: dict[str, Any]) -> Result:
        """Calls the function. If the shared worker dies meanwhile, the call is repeated in a private worker."""
        tool, request = self._tool, ("call_tool", self._number, arguments)
        async with tool.semaphore:
            async with self._opening:
                if self._worker is None or self._worker.channel.listener.done():
                    self._worker = self._open(await tool.pool.shared())
                worker = self._worker
            try:
                result: Result = await worker.channel.call(*request)
            except WorkerLost:
                await worker.describe_end()
                async with tool.pool.private() as worker:
                    result = await _call_alone(self._open(worker), *request)
        return result

    def close(self) -> None:
        if self._worker:
            self._worker.channel.notify("close_session", self._number)

    def _open(self, worker: Worker) -> Worker:
        worker.channel.notify("open_session", self._number, self._tool.spec.name, self._row)
        return worker


class _StatefulSession:
    def __init__(self, tool: RemoteTool, row: Prompt) -> None:
        assert tool.worker is not None
        self._tool, self._worker, self._number = tool, tool.worker, next(tool.pool.numbers)
        # A channel delivers in order, so later calls find the session open.
        self._worker.channel.notify("open_session", self._number, tool.spec.name, row)

    async def call(self, arguments: dict[str, Any]) -> Result:
        result: Result = await self._call("call_tool", arguments)
        return result

    async def reward(self) -> float:
        reward: float = await self._call("session_reward")
        return reward

    def close(self) -> None:
        self._worker.channel.notify("close_session", self._number)

    async def _call(self, name: str, *arguments: Any) -> Any:
        async with self._tool.semaphore:
            if self._worker.is_private:
                return await _call_alone(self._worker, name, self._number, *arguments)
            try:
                return await self._worker.channel.call(name, self._number, *arguments)
            except WorkerLost as lost:
                await self._worker.describe_end()
                raise StateLost(lost.was_running) from None


async def _call_alone(worker: Worker, *request: Any) -> Any:
    """Makes a call in a private worker. If the worker dies, only this episode can be the cause, so the call fails."""
    try:
        return await worker.channel.call(*request)
    except WorkerLost:
        raise CallFailed(EXCEPTION, f"the tool's process {await worker.describe_end()}") from None
