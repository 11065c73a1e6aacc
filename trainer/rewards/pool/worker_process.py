"""Starts, calls and stops one grading worker from the controller. `slots.py` has a diagram of the processes."""

from __future__ import annotations

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path

from trainer.errors import BadInput
from trainer.rewards.evidence import NeedsNode
from trainer.rewards.pool import watchdog
from trainer.rewards.pool.protocol import (
    Call,
    Failure,
    FunctionSpec,
    Loaded,
    Outcome,
    OverLimit,
    Traits,
    UsesService,
    encode,
    finishes_within,
    receive,
)
from trainer.system.processes import STOP_SIGNALS
from trainer.system.user_code import MissingPackage

_PACKAGE_ROOT = str(Path(__file__).absolute().parents[3])
# Child processes import the same `trainer` package as this process, and nothing from the current folder.
_SET_PATH = "import sys; sys.path[:] = [sys.argv.pop(), *filter(None, sys.path)]"
_WORKER_PROGRAM = f"{_SET_PATH}; from trainer.rewards.worker import main; main(int(sys.argv.pop()))"
_WATCHDOG_PROGRAM = f"{_SET_PATH}; from trainer.rewards.pool.watchdog import main; main()"


class WorkerProcess:
    """The controller's handle on a worker that has loaded its functions. `running_worker` creates it."""

    def __init__(
        self,
        functions: Mapping[str, FunctionSpec],
        traits: Mapping[str, Traits],
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        watchdog_process: _WatchdogProcess,
    ) -> None:
        self.traits = traits
        self.on_service: Callable[[UsesService], None] = lambda message: None
        self.needs_restart = False
        """Whether the worker has died, or has failed to answer a call in time. It must then get no more calls."""
        self._functions = functions
        self._writer = writer
        self._pending: dict[int, asyncio.Future[Outcome | None]] = {}
        self._listener = asyncio.create_task(self._listen(reader, watchdog_process))

    @property
    def ran_out_of_memory(self) -> bool:
        return self._listener.done() and self._listener.result() == watchdog.OVER_MEMORY

    async def call(self, call: Call, limit_seconds: float) -> Outcome:
        """Sends a call to the worker and returns its outcome, which is `OverLimit` after `limit_seconds`."""
        function = self._functions[call.key].function
        try:
            message = encode(call)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            return Failure(call.failure(function, f"the row can't be sent to another process: {error}"))
        outcome: Outcome | None = None
        if not self._listener.done():
            self._writer.write(message)
            reply = self._pending[call.number] = asyncio.get_running_loop().create_future()
            outcome = reply.result() if await finishes_within(reply, limit_seconds) else OverLimit()
            del self._pending[call.number]
        self.needs_restart |= outcome is None or (isinstance(outcome, OverLimit) and not outcome.was_cancelled)
        if outcome is not None:
            return outcome
        if self.ran_out_of_memory:
            return OverLimit(is_memory=True)
        return Failure(call.failure(function, f"its process {_describe_exit(self._listener.result())}"))

    async def close(self) -> None:
        self._listener.cancel()
        await asyncio.wait([self._listener])

    async def _listen(self, reader: asyncio.StreamReader, watchdog_process: _WatchdogProcess) -> str:
        """Delivers replies until the worker disconnects, and returns the watchdog's report.

        Calls that are still unanswered at that point get None.
        """
        while reply := await receive(reader):
            if isinstance(reply, UsesService):
                self.on_service(reply)
            elif reply.number in self._pending:
                self._pending[reply.number].set_result(reply.outcome)
        report = await watchdog_process.stop()
        for unanswered in self._pending.values():
            if not unanswered.done():
                unanswered.set_result(None)
        return report


@contextlib.asynccontextmanager
async def running_worker(
    functions: Mapping[str, FunctionSpec], memory_gb: float, start_seconds: float, folder: Path | None = None
) -> AsyncIterator[WorkerProcess]:
    """Starts a worker, and yields its handle once the functions are loaded. Raises BadInput if loading fails.

    `folder` is the worker's current folder. Leaving the context kills the worker and every process that it started.
    """
    async with contextlib.AsyncExitStack() as stack:
        ours, theirs = socket.socketpair()
        stack.enter_context(ours)
        with theirs:
            watchdog_process = _WatchdogProcess(theirs.fileno(), memory_gb, folder)
        stack.push_async_callback(watchdog_process.stop)
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        stack.callback(writer.transport.abort)
        writer.write(encode(dict(functions)))
        loading = asyncio.create_task(receive(reader))
        stack.callback(loading.cancel)

        importing = f"importing {', '.join(dict.fromkeys(spec.function for spec in functions.values()))}"
        if not await finishes_within(loading, start_seconds):
            raise BadInput(f"reward: {importing} took over {start_seconds:g} s; do less work at import time")
        loaded: Loaded | None = loading.result()
        if loaded is None:
            report = await watchdog_process.stop()
            if report == watchdog.OVER_MEMORY:
                raise BadInput(f"reward.memory_gb: {importing} takes more than {memory_gb:g} GB; raise it")
            raise BadInput(f"reward: the process {_describe_exit(report)} while {importing}")
        if loaded.errors:
            kinds = {type(error) for error in loaded.errors}
            if kinds == {MissingPackage, NeedsNode}:
                # Neither error proves that loading will fail on a compute node. Both are raised as MissingPackage, so
                # that the caller still looks for the package in the job's environment.
                kinds = {MissingPackage}
            errors = dict.fromkeys(message for error in loaded.errors for message in error.errors)
            raise (kinds.pop() if len(kinds) == 1 else BadInput)(*errors)

        worker = WorkerProcess(functions, loaded.traits, reader, writer, watchdog_process)
        stack.push_async_callback(worker.close)
        yield worker


class _WatchdogProcess:
    """The controller's handle on a watchdog process, which in turn starts the worker."""

    def __init__(self, channel: int, memory_gb: float, folder: Path | None) -> None:
        worker = [sys.executable, "-u", "-c", _WORKER_PROGRAM, str(channel), _PACKAGE_ROOT]
        arguments = [str(os.getpid()), str(round(memory_gb * 2**30)), str(channel), *worker]
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        # The child inherits the blocked signals, so the stop signals can't kill it even while it starts.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-c", _WATCHDOG_PROGRAM, *arguments, _PACKAGE_ROOT],
                stdin=theirs.fileno(),
                stdout=2,  # What a reward function prints goes to our stderr.
                pass_fds=[channel],
                cwd=folder,
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()
        self._report: asyncio.Task[str] | None = None

    async def stop(self) -> str:
        """Tells the watchdog to kill the worker and its descendants, and returns its report of how the worker ended.

        A repeated call returns the same report.
        """
        if self._report is None:
            self._socket.shutdown(socket.SHUT_WR)
            self._report = asyncio.create_task(self._read_report())
        try:
            return await asyncio.shield(self._report)
        except asyncio.CancelledError:
            # The caller relies on the processes being gone even after a cancellation, and the wait is short.
            await asyncio.wait([self._report])
            raise

    async def _read_report(self) -> str:
        with self._socket:
            report = await asyncio.get_running_loop().sock_recv(self._socket, 64)
        return_code = self._process.wait()
        return report.decode() or str(return_code)


def _describe_exit(report: str) -> str:
    code = int(report)
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by signal {-code} ({signal.strsignal(-code)})"
