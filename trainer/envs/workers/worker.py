"""The main program of a worker, which runs the user's environment or tools when the controller asks."""

import asyncio
import contextlib
import faulthandler
import socket
import sys
from typing import Any

from trainer.config.episodes import EpisodeConfig
from trainer.envs.episode import EpisodeRunner, awaiting_line
from trainer.envs.tools.base import Result, Session, Tool
from trainer.envs.tools.executor import ToolExecutor
from trainer.envs.tools.python_tools import start_python_tools
from trainer.envs.workers.channel import Channel, WorkerLost
from trainer.images.store import ImageFolder
from trainer.system.processes import ignore_stop_signals, register_stack_dump
from trainer.types import Prompt

BEAT_SECONDS = 0.1
PRIVATE_BEAT_SECONDS = 2.0


class Worker:
    """The worker's side of the channel. The controller calls this class's public async methods remotely."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        names = ("start", "run_episode", "open_session", "call_tool", "session_reward", "close_session", "finish")
        self.channel = Channel(reader, writer, {name: getattr(self, name) for name in names})
        self._tools: dict[str, Tool] = {}
        self._sessions: dict[int, Session] = {}
        self._episodes: dict[int, asyncio.Task[Any] | None] = {}
        self._executor: ToolExecutor | None = None

    async def start(self, options: EpisodeConfig, is_private: bool, images: ImageFolder | None) -> bool:
        """Loads the user's code, and returns whether that code is an agent. Raises `BadInput` if loading fails."""
        is_agent, self._images = False, images
        if options.tools:
            self._executor = ToolExecutor()
            self._tools = await start_python_tools(options, self._executor)
        else:
            self._runner = EpisodeRunner(options, self.channel, is_private, images)
            is_agent = self._runner.is_agent
        if not is_private:
            register_stack_dump("the worker of tools and environments")
        # The user's imports may have installed signal handlers, so Baton's are installed again.
        ignore_stop_signals()
        self._beating = asyncio.create_task(self._beat(is_private))
        return is_agent

    async def run_episode(self, number: int, *arguments: Any) -> Any:
        self._episodes[number] = asyncio.current_task()
        try:
            return await self._runner.run(number, *arguments)
        finally:
            del self._episodes[number]

    async def open_session(self, number: int, name: str, prompt: Prompt) -> None:
        self._sessions[number] = self._tools[name].open(prompt)

    async def call_tool(self, number: int, arguments: dict[str, Any]) -> Result:
        result = await self._sessions[number].call(arguments)
        if result.images and self._images:
            return await asyncio.to_thread(result.with_stored_images, self._images)
        return result

    async def session_reward(self, number: int) -> float:
        return await self._sessions[number].reward()

    async def close_session(self, number: int) -> None:
        self._sessions.pop(number).close()

    async def finish(self) -> None:
        """Waits for cancelled episodes to clean up, and for the tools to release their state."""
        if cleaning := list(filter(None, self._episodes.values())):
            await asyncio.wait(cleaning)
        if self._executor:
            await self._executor.close()
        sys.stdout.flush()

    async def _beat(self, is_private: bool) -> None:
        """Sends heartbeats unless an event loop is blocked. They report the line at which each episode's code waits."""
        sent: dict[int, str | None] = {}
        with contextlib.suppress(WorkerLost):
            while True:
                await asyncio.sleep(PRIVATE_BEAT_SECONDS if is_private else BEAT_SECONDS)
                if self._executor:
                    # This no-op runs on the tools' event loop, so the heartbeat stops if that loop is blocked.
                    await self._executor.run(asyncio.sleep, {}, None, 0)
                lines = {number: awaiting_line(task) for number, task in self._episodes.items()}
                changed = {number: line for number, line in lines.items() if sent.get(number) != line}
                if changed or self._executor or not is_private:
                    await self.channel.call("beat", changed)
                sent = lines


def main(connection: socket.socket) -> None:
    async def serve() -> None:
        await Worker(*await asyncio.open_connection(sock=connection)).channel.listener

    faulthandler.enable()
    ignore_stop_signals()
    # After a fork, Python reseeds `random` but not numpy's global generator. Unless that generator is reseeded here,
    # all workers draw the same numbers from it.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    asyncio.new_event_loop().run_until_complete(serve())
