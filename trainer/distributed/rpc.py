"""Typed remote calls to objects that live in a worker, which is a thread of this process or a Ray actor.

controller                                worker
create(worker, name, factory, ...)  ->    RpcServer builds the object, and keeps it under that name
Remote.call(Class.method, ...)      ->    RpcServer calls the method of that name on the object
"""

from __future__ import annotations

import asyncio
import inspect
import socket
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

from trainer.errors import BadInput, OutOfMemory, RunError, Stopped, WorkerDied
from trainer.models.memory import out_of_memory_advice

DEATH_NOTICE_SECONDS = 2.0
"""How long `gather` waits after an error, in case a dead worker turns out to be the cause."""

T = TypeVar("T", covariant=True)
R = TypeVar("R")
P = ParamSpec("P")


class RpcServer:
    """Holds a worker's objects and runs calls to them.

    Plain methods run one at a time on one thread. Async methods run concurrently on the event loop.
    """

    def __init__(self, role: str) -> None:
        self.label = f"{role} on {socket.gethostname()}"
        self._objects: dict[str, Any] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=role)

    async def run(self, name: str, method: str | Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method of the object called `name`, or creates that object.

        A string in `method` names the method to call. A callable is a factory, whose result is stored under `name`.
        """
        function = getattr(self._objects[name], method) if isinstance(method, str) else method
        try:
            if inspect.iscoroutinefunction(function):
                return await function(*arguments)
            result = await asyncio.wrap_future(self._thread.submit(function, *arguments))
        except (BadInput, RunError, Stopped):
            raise
        except Exception as error:
            is_memory = isinstance(error, MemoryError) or any(
                phrase in str(error) for phrase in ("out of memory", "can't allocate memory")
            )
            advice = out_of_memory_advice(function.__name__) if is_memory else None
            summary = f"{self.label}: {f'{advice}. ' if advice else ''}{type(error).__name__}: {error}"
            raise (OutOfMemory if is_memory else RunError)(f"{summary}\n{traceback.format_exc()}") from error
        if isinstance(method, str):
            return result
        self._objects[name] = result
        return None


class Worker(Protocol):
    """The controller's handle on an `RpcServer`."""

    label: str
    """The worker's role and node, for messages."""

    def submit(self, name: str, method: str | Callable[..., Any], *arguments: Any) -> Future[Any]:
        """Starts `RpcServer.run` in the worker. It may be called from any thread."""

    def submit_each(self, name: str, method: str, arguments: Sequence[Any]) -> Sequence[asyncio.Future[Any]]:
        """Starts one call of a method for each argument, in as few messages as possible.

        It must be called on the event loop.
        """

    def share(self, value: R) -> R:
        """Returns a reference to pass in place of a large argument, so that many workers share one copy of it."""


class ThreadWorker:
    """A `Worker` in this process."""

    def __init__(self, role: str) -> None:
        self.label = role
        self._server = RpcServer(role)
        self._loop = asyncio.get_running_loop()

    def submit(self, name: str, method: str | Callable[..., Any], *arguments: Any) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(self._server.run(name, method, *arguments), self._loop)

    def submit_each(self, name: str, method: str, arguments: Sequence[Any]) -> Sequence[asyncio.Future[Any]]:
        return [asyncio.ensure_future(self._server.run(name, method, argument)) for argument in arguments]

    def share(self, value: R) -> R:
        return value


@dataclass(frozen=True)
class Remote(Generic[T]):
    """A handle on an object of type T in a worker."""

    worker: Worker
    name: str

    @overload
    async def call(
        self,
        method: Callable[Concatenate[T, P], Coroutine[Any, Any, R]],
        /,
        *arguments: P.args,
        **_: P.kwargs,
    ) -> R: ...
    @overload
    async def call(self, method: Callable[Concatenate[T, P], R], /, *arguments: P.args, **_: P.kwargs) -> R: ...
    async def call(self, method: Callable[..., Any], /, *arguments: Any, **_: Any) -> Any:
        return await asyncio.wrap_future(self.submit(method, *arguments))

    def submit(self, method: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self.worker.submit(self.name, method.__name__, *arguments)

    def submit_each(self, method: Callable[..., Any], arguments: Sequence[Any]) -> Sequence[asyncio.Future[Any]]:
        return self.worker.submit_each(self.name, method.__name__, arguments)


async def create(worker: Worker, name: str, factory: Callable[..., R], *arguments: Any) -> Remote[R]:
    """Builds `factory(*arguments)` in the worker, and returns a handle on it."""
    await asyncio.wrap_future(worker.submit(name, factory, *arguments))
    return Remote(worker, name)


async def gather(calls: Iterable[Awaitable[R]]) -> list[R]:
    """Awaits all calls and returns their results, or raises the error that best explains a failure.

    After a `RunError`, this waits only briefly for the other calls, because they may hang in a collective with the
    failed rank. After `Stopped`, it waits for them all. If a worker has died, its `WorkerDied` is raised instead of the
    errors that the death caused in other workers.
    """
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    except (RunError, Stopped) as first:
        await asyncio.wait(tasks, timeout=None if isinstance(first, Stopped) else DEATH_NOTICE_SECONDS)
        errors = [task.exception() for task in tasks if task.done() and not task.cancelled()]
        raise next((error for error in errors if isinstance(error, WorkerDied)), first) from None
    finally:
        for task in tasks:
            task.cancel()
