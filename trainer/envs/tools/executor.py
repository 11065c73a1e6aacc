"""Runs users' tools inside a worker, on threads, so that a slow call doesn't block the others."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import ctypes
import inspect
import threading
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any

from trainer.envs.tools.base import EXCEPTION, TIMEOUT, CallFailed

CLOSING_SECONDS = 10.0
"""How long Baton waits, at the end of a run, for the tools to release their state."""


class _CallTimeout(BaseException):
    """Raised inside a thread whose call has timed out. A tool's `except Exception` must not catch it."""


class ToolExecutor:
    """Runs each call of a plain function on a new thread, and all async functions on one separate event loop.

    All async tools run on the same loop because they may share a client that works on only one loop.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._background_tasks: set[asyncio.Task[Any]] = set()
        threading.Thread(target=self._serve, name="tools", daemon=True).start()

    async def run(self, function: Callable[..., Any], kwargs: dict[str, Any], seconds: float | None, *args: Any) -> Any:
        """Calls the function with a timeout of `seconds`. A timeout or any exception is raised as CallFailed."""
        if inspect.iscoroutinefunction(function):
            return await self._on_loop(lambda: function(*args, **kwargs), seconds)
        result = await _on_thread(lambda: function(*args, **kwargs), seconds)
        # A decorator may hide an async function behind a plain one.
        return await self._on_loop(lambda: result, seconds) if inspect.isawaitable(result) else result

    def run_in_background(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Starts a task that must outlive the episode that started it. `close` waits for such tasks."""
        task = asyncio.create_task(work)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        return task

    async def close(self) -> None:
        if self._background_tasks:
            await asyncio.wait(self._background_tasks, timeout=CLOSING_SECONDS)
        for task in self._background_tasks:
            task.cancel()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _serve(self) -> None:
        with contextlib.closing(self._loop) as loop:
            loop.run_forever()
            if pending := asyncio.all_tasks(loop):
                for task in pending:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(pending, timeout=CLOSING_SECONDS))

    async def _on_loop(self, start: Callable[[], Awaitable[Any]], seconds: float | None) -> Any:
        async def guarded() -> Any:
            try:
                return await start()
            except BaseException as error:  # noqa: BLE001 (sys.exit would end the loop)
                return _failure(error)

        return await _await_result(asyncio.run_coroutine_threadsafe(guarded(), self._loop), seconds)


def timed_out(seconds: float | None) -> CallFailed:
    return CallFailed(TIMEOUT, f"the tool gave no result within {seconds:g} seconds")


async def _on_thread(call: Callable[[], Any], seconds: float | None) -> Any:
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        with contextlib.suppress(_CallTimeout):
            try:
                result = call()
            except BaseException as error:  # noqa: BLE001 (reported, also for sys.exit)
                result = timed_out(seconds) if isinstance(error, _CallTimeout) else _failure(error)
            future.set_result(result)

    def interrupt() -> None:
        """Raises `_CallTimeout` in the thread, so that an endless Python loop doesn't keep slowing the worker."""
        if thread.is_alive() and thread.ident and not future.done():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(_CallTimeout))

    thread = threading.Thread(target=work, name="tool call", daemon=True)
    thread.start()
    # An interrupt is risky, because it may leave an import half done. So cancelling the episode doesn't interrupt the
    # thread. Only the timeout does.
    timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, interrupt)
    result = await _await_result(future, seconds)
    if timer:
        timer.cancel()
    return result


async def _await_result(future: concurrent.futures.Future[Any], seconds: float | None) -> Any:
    waited = asyncio.wrap_future(future)
    try:
        await asyncio.wait([waited], timeout=seconds)
        result = future.result() if future.done() else timed_out(seconds)
    finally:
        waited.cancel()
    if isinstance(result, CallFailed):
        raise result
    return result


def _failure(error: BaseException) -> CallFailed:
    """Converts a tool's exception to CallFailed, with a traceback that leaves out this package's frames."""
    frames = error.__traceback__
    while frames and Path(frames.tb_frame.f_code.co_filename).parent == Path(__file__).parent:
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames)
    return CallFailed(EXCEPTION, f"{type(error).__name__}: {error}".removesuffix(": "), "".join(lines))
