"""Handles signals and process trees on Linux.

The supervisor imports this on the host, and each grading watchdog imports it without site-packages. It must therefore
need only the standard library of Python 3.9.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import signal
import time
from collections.abc import Mapping, MutableMapping
from multiprocessing import resource_tracker
from pathlib import Path

STOP_SIGNALS = frozenset({signal.SIGTERM, signal.SIGUSR2, signal.SIGINT})
STACKS_VARIABLE = "BATON_STACKS_DIR"

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# `prctl` is looked up at import time, because calling the dynamic loader between fork and exec can deadlock.
_libc_prctl = ctypes.CDLL(None, use_errno=True).prctl


def block_stop_signals_for_children() -> None:
    """Blocks the stop signals in this thread, so that its `multiprocessing` children start with them blocked."""
    # Starting the resource tracker unblocks SIGTERM, so the tracker is started before the signals are blocked.
    resource_tracker.ensure_running()
    block_stop_signals()


def block_stop_signals() -> None:
    """Blocks the stop signals in this thread, and in all threads and processes that it starts from now on.

    Slurm may signal every process of a job, but Ray and vLLM must survive until the run is saved. A blocked signal
    stays blocked even if a library installs a handler for it.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def ignore_stop_signals() -> None:
    """Makes the stop signals harmless to a worker, so that it keeps working while the run stops."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    # SIGTERM gets a no-op handler instead of SIG_IGN. Child processes would inherit SIG_IGN, and the user's code could
    # then not terminate() them.
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.siginterrupt(signal.SIGTERM, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def take_stop_signal(timeout_seconds: float = 0) -> signal.Signals | None:
    """Waits for one of the blocked stop signals and returns it, or returns None after the timeout."""
    received = signal.sigtimedwait(STOP_SIGNALS, timeout_seconds)
    # When another signal interrupts the wait at its very end, older Pythons return garbage instead of None.
    return signal.Signals(received.si_signo) if received and received.si_signo in STOP_SIGNALS else None


def import_and_tune_memory(module: str) -> None:
    """Imports a module that loads torch, and tunes memory allocation and garbage collection for this process.

    The import creates millions of long-lived objects. `gc.freeze` keeps the collector from ever scanning them.
    """
    # This variable makes torch use huge pages, and must be set early because torch reads it only once. Filling a large
    # new tensor on the host is then five times as fast as with normal pages.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    gc.disable()
    try:
        importlib.import_module(module)
    finally:
        gc.freeze()
        # Collections are made rarer. A large batch is many small objects that live for one step, and hardly any are in
        # a reference cycle.
        gc.set_threshold(50_000)
        gc.enable()


def die_with_parent() -> None:
    """Makes the kernel kill this process when the thread that started it exits. It is safe as a `preexec_fn`."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Makes this process a subreaper, so that orphaned descendants become its children and can still be killed."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prctl(option: int, value: int) -> None:
    if _libc_prctl(option, ctypes.c_ulong(value), 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def private_bytes(pid: int) -> int:
    """Returns a process's resident memory without shared memory and mapped files, or 0 if the process is gone."""
    try:
        _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_text().split()
    except OSError:
        return 0
    return (int(resident) - int(shared)) * os.sysconf("SC_PAGE_SIZE")


def children(pid: int) -> list[int]:
    """Returns the ids of a process's children. Unlike `descendants`, it doesn't read all of `/proc`."""
    found: list[int] = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):  # noqa: PTH208
            found += map(int, Path(f"/proc/{pid}/task/{thread}/children").read_text().split())
    return found


def descendants(ancestor: int | None = None) -> list[int]:
    """Returns the ids of a process's descendants, except zombies. `ancestor` defaults to this process."""
    children: dict[int, list[int]] = {}
    dead = set()
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208
        with contextlib.suppress(OSError, ValueError):
            state, parent = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()[:2]
            children.setdefault(int(parent), []).append(int(name))
            # A process whose first thread has ended shows as a zombie while its others still run.
            if state == b"Z" and len(list(Path("/proc", name, "task").iterdir())) <= 1:
                dead.add(int(name))
    found = list(children.get(ancestor or os.getpid(), ()))
    for pid in found:
        found.extend(children.get(pid, ()))
    return [pid for pid in found if pid not in dead]


def kill_descendants(timeout_seconds: float = 20) -> None:
    """Kills all descendants of this process and reaps its children. Gives up waiting for them after the timeout."""
    deadline = time.monotonic() + timeout_seconds
    # A walk of /proc can miss a process that is forked meanwhile, so the loop runs until `waitpid` finds no children.
    while _reap_children() and time.monotonic() < deadline:
        for pid in descendants():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.05)


def _reap_children() -> bool:
    """Reaps the children that have exited, and returns whether any child is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def register_stack_dump(label: str) -> None:
    """Lets the supervisor of a stalled run collect this process's stack traces with `collect_stacks`.

    On SIGUSR1, the process appends the traces to a file that is named after its process id.
    """
    if folder := os.environ.get(STACKS_VARIABLE):
        temporary = Path(folder, f".{os.getpid()}")
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.write(descriptor, f"== {label} (process {os.getpid()})\n".encode())
        faulthandler.register(signal.SIGUSR1, descriptor)
        # `collect_stacks` sends SIGUSR1 to the process that a file is named after, which would kill a process without a
        # handler. So the file gets that name only after the handler is registered.
        temporary.rename(temporary.with_name(str(os.getpid())))


def collect_stacks(folder: Path) -> str:
    """Returns the stack traces of the processes that called `register_stack_dump`.

    Only those processes get SIGUSR1, since the signal would kill any other process.
    """
    files = list(filter(_is_open_in_owner, sorted(folder.glob("[0-9]*"))))
    for file in files:
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(file.name), signal.SIGUSR1)
    time.sleep(1)
    return "\n".join(file.read_text(errors="replace") for file in files)


def _is_open_in_owner(file: Path) -> bool:
    """Returns whether a stack file is still open in the process whose id is the file's name.

    If not, the process that created the file has exited, and its id may now belong to an unrelated process.
    """
    descriptors = []
    with contextlib.suppress(OSError):
        descriptors = list(Path("/proc", file.name, "fd").iterdir())
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            if descriptor.samefile(file):
                return True
    return False


def set_env(environ: MutableMapping[str, str], variables: Mapping[str, str | None]) -> None:
    """Sets variables in `environ`, and removes those whose value is None."""
    for name, value in variables.items():
        if value is None:
            environ.pop(name, None)
        else:
            environ[name] = value
