"""The controller's side of the workers: starts them on the job's nodes, and replaces those that die or hang."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import resource
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainer.config.episodes import EpisodeConfig
from trainer.endpoint.server import BACKLOG
from trainer.envs.tools.executor import CLOSING_SECONDS
from trainer.envs.workers.channel import TOKEN_BYTES, Channel, WorkerLost
from trainer.envs.workers.fork_server import FORK, KILL, PRELOAD, Caller, start_fork_server
from trainer.errors import RunError
from trainer.images.store import ImageFolder
from trainer.rewards.pool.protocol import encode, finishes_within, receive
from trainer.system.episode_clock import current_clock

LOOPBACK = "127.0.0.1"
START_SECONDS = 300.0
"""How long a fork server may take to connect. It may be importing Baton from a cold shared file system."""
GREETING_SECONDS = 60.0
"""How long a process that has connected may take to send the job's token and its own number."""
WATCH_SECONDS = 0.1
"""How often the pool checks that a worker is still sending messages."""
AGENT_CLOSING_SECONDS = 3.0
"""How long a cancelled agent has for its `finally` blocks."""

StartServer = Callable[[Caller, int], Awaitable[object]]
"""A function that runs `start_fork_server` on one of the job's nodes."""
Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Node:
    host: str
    """The address at which this node reaches the controller."""
    writer: asyncio.StreamWriter
    workers: dict[int, Worker] = field(default_factory=dict)
    has_preloaded: bool = False
    is_lost: bool = False

    def command(self, name: str, number: int, value: Any = None) -> None:
        if not self.writer.is_closing():
            self.writer.write(encode((name, number, value)))


class Worker:
    """A handle on one worker process."""

    channel: Channel
    is_agent: bool

    def __init__(self, node: Node, number: int, is_private: bool) -> None:
        self.node, self.number, self.is_private = node, number, is_private
        self.episodes: dict[int, Any] = {}
        """Maps each running episode's number to the controller's object that answers the episode's requests."""
        self.was_blocked = False
        self.ending: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def kill(self) -> None:
        self.node.command(KILL, self.number)

    async def describe_end(self) -> str:
        """Kills the process if it is still running, and returns a phrase that says how it ended.

        Raises RunError if the worker's whole node is lost, since that is no episode's fault.
        """
        self.kill()
        ending = await asyncio.shield(self.ending)
        if self.node.is_lost:
            raise RunError("the process that starts episode workers on a node has died, or that node was lost")
        return "blocked its event loop" if self.was_blocked else ending

    async def serve(self, number: int, name: str, *arguments: Any) -> Any:
        if number not in self.episodes:
            raise RuntimeError("this episode has ended")
        return await self.episodes[number].serve(name, *arguments)

    async def beat(self, lines: dict[int, str | None]) -> None:
        """Receives the worker's heartbeat, with the line of user code at which each episode is waiting."""
        for number in lines.keys() & self.episodes.keys():
            self.episodes[number].clock.line = lines[number]


class WorkerPool:
    """Starts and tracks the job's workers. It is an async context manager, and ends all its processes on exit."""

    def __init__(self, options: EpisodeConfig, images: ImageFolder | None = None) -> None:
        self.numbers, self._images = itertools.count(), images
        self._options, self._token = options, secrets.token_bytes(TOKEN_BYTES)
        self._nodes: list[Node] = []
        self._expected: dict[int, asyncio.Future[Connection]] = {}
        self._shared: dict[int, asyncio.Task[Worker]] = {}
        self._turns = itertools.count()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._closing: set[asyncio.Task[Any]] = set()
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> WorkerPool:
        # Each episode holds a socket or two, and the usual soft limit on open files is only 1,024.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

        async def start_here(caller: Caller, number: int) -> None:
            self._stack.push_async_callback(asyncio.to_thread, start_fork_server(caller, number).wait)

        await self.add_nodes(LOOPBACK, [start_here])
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._shared.values():
            if worker := _running(task):
                self.in_background(self._retire(worker))
        if self._closing:
            await asyncio.wait(self._closing, timeout=CLOSING_SECONDS)
        for node in self._nodes:
            node.writer.close()
            for worker in node.workers.values():
                if hasattr(worker, "channel"):
                    worker.channel.close()
        for task in (*self._tasks, *self._closing):
            task.cancel()
        await self._stack.aclose()

    async def add_nodes(self, host: str, starts: Sequence[StartServer]) -> None:
        """Starts a fork server with each function in `starts`. The servers connect to the controller at `host`."""
        server = await asyncio.start_server(self._accept, host, 0, backlog=BACKLOG)
        self._stack.callback(server.close)
        caller = Caller(host, server.sockets[0].getsockname()[1], self._token)

        async def add(start: StartServer) -> None:
            connected = self._expect(number := next(self.numbers))
            await start(caller, number)
            if not await finishes_within(connected, START_SECONDS):
                raise RunError(f"the process that starts the episodes' workers did not connect to {host}; see the logs")
            reader, writer = connected.result()
            self._nodes.append(node := Node(host, writer))
            self._spawn(self._read_endings(node, reader))

        await asyncio.gather(*map(add, starts))

    async def shared(self) -> Worker:
        """Returns one of the `episode.workers` shared workers, in round-robin order. Starts the worker if needed."""
        slot = next(self._turns) % self._options.workers
        task = self._shared.get(slot)
        if task is None or (task.done() and not _running(task)):
            task = self._shared[slot] = self._spawn(self._start(self._nodes[slot % len(self._nodes)], is_private=False))
        with current_clock().paused():
            return await asyncio.shield(task)

    @contextlib.asynccontextmanager
    async def private(self) -> AsyncIterator[Worker]:
        """Yields a new worker on the node with the fewest workers. On exit, the worker is ended in the background."""
        node = min(self._nodes, key=lambda node: len(node.workers))
        if self._options.environment and not node.has_preloaded:
            node.has_preloaded = True
            node.command(PRELOAD, 0, self._options.environment)
        with current_clock().paused():
            worker = await self._start(node, is_private=True)
        try:
            yield worker
        finally:
            self.in_background(self._retire(worker))

    def end_shared(self) -> None:
        """Ends the shared workers. Call it if the user's code is an agent, since agents use only private workers."""
        for worker in filter(None, map(_running, self._shared.values())):
            worker.kill()

    def in_background(self, work: Coroutine[Any, Any, Any]) -> None:
        """Runs clean-up work that outlives its episode. When the pool closes, it waits for this work."""
        self._closing.add(task := asyncio.create_task(work))
        task.add_done_callback(self._closing.discard)

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _start(self, node: Node, is_private: bool) -> Worker:
        options, number = self._options, next(self.numbers)
        worker = node.workers[number] = Worker(node, number, is_private)
        connected = self._expect(number)
        node.command(FORK, number, round(options.memory_gb * 2**30) if is_private and not options.tools else None)
        try:
            if node.is_lost:
                worker.ending.set_result("")
            either: list[asyncio.Future[Any]] = [connected, worker.ending]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not connected.done():
                raise WorkerLost(was_running=False)
            worker.channel = Channel(*connected.result(), {"serve": worker.serve, "beat": worker.beat})
            worker.is_agent = await worker.channel.call("start", options, is_private, self._images)
        except WorkerLost:
            raise RunError(f"a worker {await worker.describe_end()} while it loaded the episode's code") from None
        except BaseException:
            worker.kill()
            raise
        finally:
            self._expected.pop(number, None)
        if (limit := self._silence_limit(is_private)) is not None:
            self._spawn(self._end_if_blocked(worker, limit))
        return worker

    def _silence_limit(self, is_private: bool) -> float | None:
        """Returns how long a worker's event loop may be blocked before the worker is killed, or None for no limit."""
        options = self._options
        if options.tools:
            return options.timeout_seconds + 5
        return None if is_private or options.max_seconds is None else max(options.max_seconds / 2, 3 * WATCH_SECONDS)

    async def _end_if_blocked(self, worker: Worker, limit: float) -> None:
        # The time since the worker's last message is measured by counting polls. If wall-clock time were used, a
        # suspended job or a busy controller would look like a blocked worker.
        silent, heard_at = 0.0, worker.channel.heard_at
        while not worker.channel.listener.done() and silent < limit:
            await asyncio.sleep(WATCH_SECONDS)
            silent = silent + WATCH_SECONDS if worker.channel.heard_at == heard_at else 0.0
            heard_at = worker.channel.heard_at
        worker.was_blocked = not worker.channel.listener.done()
        worker.kill()
        worker.channel.close()

    async def _retire(self, worker: Worker) -> None:
        """Gives a worker time to run the user's clean-up code, and then kills the worker and its descendants."""
        try:
            with contextlib.suppress(WorkerLost, asyncio.TimeoutError):
                await asyncio.wait_for(
                    worker.channel.call("finish"), AGENT_CLOSING_SECONDS if worker.is_agent else CLOSING_SECONDS
                )
        finally:
            worker.kill()
            worker.channel.close()

    def _expect(self, number: int) -> asyncio.Future[Connection]:
        self._expected[number] = asyncio.get_running_loop().create_future()
        return self._expected[number]

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Passes a new connection to the task that expects it. Nothing is unpickled until the token has matched."""
        with contextlib.suppress(asyncio.IncompleteReadError, asyncio.TimeoutError, ConnectionError):
            greeting = await asyncio.wait_for(reader.readexactly(TOKEN_BYTES + 8), GREETING_SECONDS)
            number = int.from_bytes(greeting[TOKEN_BYTES:], "big")
            if secrets.compare_digest(greeting[:TOKEN_BYTES], self._token) and number in self._expected:
                self._expected.pop(number).set_result((reader, writer))
                return
        writer.close()

    async def _read_endings(self, node: Node, reader: asyncio.StreamReader) -> None:
        """Receives the fork server's reports of how each worker ended. If the server disconnects, the node is lost."""

        def end(worker: Worker, ending: str) -> None:
            worker.ending.set_result(ending)
            # The channel may not close by itself, because a process that the worker forked may still hold the socket.
            if hasattr(worker, "channel"):
                worker.channel.close()

        while message := await receive(reader):
            end(node.workers.pop(message[0]), message[1])
        node.is_lost = True
        while node.workers:
            end(node.workers.popitem()[1], "")


def _running(task: asyncio.Task[Worker]) -> Worker | None:
    """Returns the worker that a task has started, if it is still alive."""
    if not task.done() or task.cancelled() or task.exception():
        return None
    return None if task.result().channel.listener.done() else task.result()
