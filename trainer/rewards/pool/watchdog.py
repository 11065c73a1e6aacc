"""The watchdog process, which runs one grading worker, enforces its memory limit, and cleans up all its processes.

A worker that hangs in C code can't watch itself, so this small process watches it. The watchdog's standard input is a
socket to the controller. At end-of-file on that socket, the watchdog kills all its descendants and writes back how the
worker ended. The watchdog starts with `STOP_SIGNALS` blocked and never unblocks them, so they can't kill it.

Python runs this module with `-S` so that it starts quickly. Its imports must therefore need only the standard library.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys

from trainer.system.processes import adopt_orphans, die_with_parent, kill_descendants, private_bytes

OVER_MEMORY = "memory"
"""The report for a worker that exceeded its memory limit. Any other report is the worker's return code."""

_POLL_SECONDS = 0.05


def main() -> None:
    controller, memory_bytes, channel, *command = sys.argv[1:]
    report = watch(int(controller), int(memory_bytes), int(channel), command)
    with contextlib.suppress(ConnectionError):
        os.write(sys.stdin.fileno(), report.encode())


def watch(controller: int, memory_bytes: int, channel: int, command: list[str]) -> str:
    """Runs the worker until it exits, exceeds `memory_bytes` or loses its controller, and returns the report.

    `controller` is a process id, and `channel` is the file descriptor of the worker's socket to the controller.
    """
    # Orphans become our children, so we can find and kill even a process that left the worker's session.
    adopt_orphans()
    worker = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        pass_fds=[channel],
        start_new_session=True,
        preexec_fn=die_with_parent,
    )
    os.close(channel)
    over_memory = False
    # A fork of the controller may keep the socket open after the controller dies, so the parent's id is checked too.
    while os.getppid() == controller and not _has_exited(worker.pid) and not over_memory:
        if select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            break
        over_memory = private_bytes(worker.pid) > memory_bytes
    with contextlib.suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)
    return_code = worker.wait()
    kill_descendants()
    return OVER_MEMORY if over_memory else str(return_code)


def _has_exited(worker: int) -> bool:
    """Returns whether the worker has exited. It also reaps any adopted orphans that have exited.

    The worker itself is not reaped, so that its id can't be reused before its process group is killed.
    """
    while exited := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if exited.si_pid == worker:
            return True
        os.waitpid(exited.si_pid, 0)
    return False
