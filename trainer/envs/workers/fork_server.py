"""The fork server, which forks a node's workers, enforces their memory limit, and cleans up all their processes.

The server has one thread and no event loop, so forking is safe. It imports an agent's module once, before forking. Each
episode's worker then starts in milliseconds, and all the workers share the memory of the agent's libraries. The server
exits when its connection to the controller closes.
"""

import concurrent.futures.thread  # noqa: F401 (imported before forking, so that all the workers share its memory)
import contextlib
import gc
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from trainer.envs.workers import worker
from trainer.errors import BadInput
from trainer.rewards.pool.protocol import encode
from trainer.system.processes import (
    STOP_SIGNALS,
    adopt_orphans,
    children,
    die_with_parent,
    kill_descendants,
    private_bytes,
)
from trainer.system.user_code import load_function

FORK, KILL, PRELOAD = "fork", "kill", "preload"
POLL_SECONDS, MEMORY_SECONDS = 0.05, 0.5
"""How often the server looks for workers that have exited, and how often it measures the workers' memory."""
_PROGRAM = (
    "import sys; sys.path[:] = [sys.argv.pop(), *filter(None, sys.path)]; "
    "from trainer.envs.workers.fork_server import main; main()"
)


@dataclass(frozen=True)
class Caller:
    """The controller's address, and the secret token that a process presents to prove that it belongs to the job."""

    host: str
    port: int
    token: bytes

    def connect(self, number: int) -> socket.socket:
        connection = socket.create_connection((self.host, self.port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(self.token + number.to_bytes(8, "big"))
        return connection


def start_fork_server(caller: Caller, number: int) -> "subprocess.Popen[bytes]":
    """Starts a fork server on this node, which connects to the controller as process `number`."""
    # The stop signals are blocked while the server starts, and the server inherits that block. So a signal to the whole
    # job can't kill the server before the run has saved a checkpoint.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        command = [sys.executable, "-u", "-c", _PROGRAM, str(Path(__file__).absolute().parents[3])]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, start_new_session=True)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    # Other users can read a command line, so the token travels through a pipe.
    assert process.stdin is not None
    with process.stdin:
        process.stdin.write(pickle.dumps((caller, number)))
    return process


class ForkServer:
    def __init__(self, caller: Caller, number: int) -> None:
        self._caller, self._socket = caller, caller.connect(number)
        self._numbers: dict[int, int] = {}
        """The number of each live worker, by its process id."""
        self._pids: dict[int, int] = {}
        self._memory_limits: dict[int, int] = {}
        self._over_memory: set[int] = set()
        self._own_children: set[int] = set()
        """The processes that the user's module started during its import. `_reap` must not kill them as orphans."""

    def serve(self) -> None:
        measured_at = time.monotonic()
        while True:
            if select.select([self._socket], [], [], POLL_SECONDS)[0]:
                if (command := self._receive()) is None:
                    return
                self._obey(*command)
            self._reap()
            if time.monotonic() - measured_at > MEMORY_SECONDS:
                self._enforce_memory_limits()
                measured_at = time.monotonic()

    def _receive(self) -> Any:
        header = self._socket.recv(8, socket.MSG_WAITALL)
        return pickle.loads(self._socket.recv(int.from_bytes(header, "big"), socket.MSG_WAITALL)) if header else None

    def _obey(self, command: str, number: int, value: Any) -> None:
        if command == PRELOAD:
            # An error is ignored here, because a worker will then import the file itself and report the error.
            with contextlib.suppress(BadInput):
                load_function(value)
            # Without this, a worker's garbage collector would write to the imported objects, and so copy their pages.
            gc.freeze()
            self._own_children = set(children(os.getpid())) - self._numbers.keys()
        elif command == KILL and number in self._pids:
            _kill(self._pids[number])
        elif command == FORK:
            if (pid := os.fork()) == 0:
                self._become_worker(number)
            self._numbers[pid], self._pids[number] = number, pid
            # `value` is how many bytes the worker may use on top of the memory that it inherits from this server.
            if value is not None:
                self._memory_limits[pid] = private_bytes(os.getpid()) + value

    def _become_worker(self, number: int) -> NoReturn:
        try:
            self._socket.close()
            os.setsid()
            die_with_parent()
            adopt_orphans()
            worker.main(self._caller.connect(number))
        except BaseException:  # noqa: BLE001 (a child must never return into the server's loop)
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        """Reaps exited workers, tells the controller how each one ended, and kills their leftover processes."""
        has_reaped = False
        with contextlib.suppress(ChildProcessError):
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                pid, code = exited[0], os.waitstatus_to_exitcode(exited[1])
                has_reaped = True
                if pid in self._numbers:
                    ending = f"exited with code {code}" if code >= 0 else f"was killed by signal {-code}"
                    ending = "exceeded episode.memory_gb" if pid in self._over_memory else ending
                    del self._pids[number := self._numbers.pop(pid)]
                    self._memory_limits.pop(pid, None)
                    self._over_memory.discard(pid)
                    self._socket.sendall(encode((number, ending)))
        if has_reaped:
            # A live worker adopts its own orphans, so any orphan that reaches this process came from a dead worker.
            for orphan in set(children(os.getpid())) - self._numbers.keys() - self._own_children:
                _kill(orphan)

    def _enforce_memory_limits(self) -> None:
        for pid, limit in self._memory_limits.items():
            tree = [pid]
            for member in tree:
                tree += children(member)
            if max(map(private_bytes, tree)) > limit:
                self._over_memory.add(pid)
                _kill(pid)


def _kill(pid: int) -> None:
    for send in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            send(pid, signal.SIGKILL)


def main() -> None:
    caller, number = pickle.load(sys.stdin.buffer)
    # Agents' requests to the controller's endpoint must bypass any HTTP proxy that the site has set.
    for name in ("no_proxy", "NO_PROXY"):
        os.environ[name] = ",".join(filter(None, (os.environ.get(name, os.environ.get(name.swapcase())), caller.host)))
    adopt_orphans()
    try:
        with contextlib.suppress(ConnectionError):
            ForkServer(caller, number).serve()
    finally:
        kill_descendants()
    os._exit(0)
