"""Runs a Python program that a model wrote, under resource limits and with no access to the network or user files.

Each execution gets a new sandbox. The program can write only to empty scratch space, which is removed afterwards. The
limits on memory and on the number of processes are enforced twice: by the kernel where possible, and by polling the
process tree. With `sandbox: none`, the limits still apply, but the program is not isolated.
"""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from trainer.errors import BadInput
from trainer.system.processes import descendants, private_bytes

AUTO, BUBBLEWRAP, APPTAINER, NO_SANDBOX = ("auto", "bubblewrap", "apptainer", "none")
MAX_FILE_BYTES = 64 * 2**20
"""The limit on each file that a program writes, which includes its output."""
POLL_SECONDS = 0.05

_HELPER_PROCESSES = 4
"""The allowance for the sandbox's own processes, which are counted in the program's process tree."""
_VARIABLES = {"LANG": "C.UTF-8", "HOME": "/tmp", "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
_SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_LAUNCHER = """
import os, resource, signal, sys
memory, size, processes, start = map(int, sys.argv[1:])
signal.pthread_sigmask(signal.SIG_SETMASK, ())
for kind, limit in (("AS", memory), ("FSIZE", size), ("NPROC", processes), ("CORE", 0)):
    if limit >= 0:
        resource.setrlimit(getattr(resource, "RLIMIT_" + kind), (limit, limit))
source = b""
while len(source) < start:
    source += os.read(0, start - len(source))
with open("main.py", "wb") as stream:
    stream.write(source)
sys.argv[:] = ["main.py"]
del os, resource, signal, sys, memory, size, processes, start, kind, limit, stream
exec(compile(globals().pop("source"), "main.py", "exec"))
"""
"""The script that sets the limits inside the sandbox, and then runs the program.

The first `start` bytes of standard input are the program's source, and the rest is the program's input. A negative
limit is not set.
"""


@dataclass(frozen=True)
class Limits:
    seconds: float = 6.0
    memory_mb: int = 1024
    processes: int = 16


@dataclass(frozen=True)
class Execution:
    stdout: str
    stderr: str
    exit_code: int
    exceeded: Literal["time", "memory", "processes"] | None = None


@dataclass(frozen=True)
class Sandbox:
    """A command that starts Python in a sandbox. `open_sandbox` creates it, and tests that it works on this machine."""

    kind: str
    command: Sequence[str]
    start_seconds: float = 0.0
    """The time that the sandbox took to run a trivial program. It is added to each program's time limit."""
    limits_processes: bool = False
    """Whether the kernel counts only the sandbox's processes toward RLIMIT_NPROC, as Linux does from 5.14."""

    def run(self, program: str, stdin: str, limits: Limits) -> Execution:
        source = program.encode(errors="replace")
        processes = limits.processes + _HELPER_PROCESSES
        numbers = (limits.memory_mb * 2**20, MAX_FILE_BYTES, processes if self.limits_processes else -1, len(source))
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(3)]
            files[0].write(source + stdin.encode(errors="replace"))
            files[0].seek(0)
            process = subprocess.Popen(
                [*self.command, "-c", _LAUNCHER, *map(str, numbers)],
                stdin=files[0],
                stdout=files[1],
                stderr=files[2],
                cwd=folder,
                env=_VARIABLES | {"PATH": os.environ.get("PATH", os.defpath)} | _library_path(),
                start_new_session=True,
            )
            try:
                exceeded = _watch(process, limits.seconds + self.start_seconds, numbers[0], processes)
            finally:
                _kill_tree(process)
            stdout, stderr = (os.pread(file.fileno(), MAX_FILE_BYTES, 0).decode(errors="replace") for file in files[1:])
        is_memory = process.returncode and stderr.rstrip().endswith("MemoryError")
        return Execution(stdout, stderr, process.returncode, exceeded or ("memory" if is_memory else None))


@functools.cache
def open_sandbox(kind: str, image: str | None, key: str) -> Sandbox:
    """Returns a sandbox after testing it with a small program. Raises `BadInput`, with the reason, if the test fails.

    `key` is the config section that holds the `sandbox` and `image` options. The error message names it.
    """
    if kind == AUTO:
        kind = APPTAINER if image else BUBBLEWRAP
    command, started = _command(kind, image), time.monotonic()
    try:
        result = Sandbox(kind, command).run("print(input())", "ready", Limits(seconds=120))
        problem = None if result.stdout == "ready\n" else " ".join(result.stderr.split())[-300:]
    except OSError as error:
        problem = f"{command[0]}: {error.strerror}"
    if problem is not None:
        raise BadInput(
            f"{key}.sandbox: a model's code needs a sandbox, and {kind} doesn't work ({problem}). Install bubblewrap, "
            f"or name an Apptainer image as {key}.image. To run the code with all your rights and files instead, set "
            f"{key}.sandbox=none"
        )
    sandbox = Sandbox(kind, command, time.monotonic() - started, limits_processes=kind == BUBBLEWRAP)
    # An older kernel counts all of the user's processes toward RLIMIT_NPROC, so every fork would fail. In that case,
    # only polling limits the number of processes.
    can_fork = sandbox.run("import os; os.fork()", "", Limits(seconds=120, processes=2)).exit_code == 0
    return sandbox if can_fork else replace(sandbox, limits_processes=False)


def _command(kind: str, image: str | None) -> list[str]:
    if kind == NO_SANDBOX:
        return [sys.executable, "-s"]
    if kind == APPTAINER:
        program = shutil.which("apptainer") or shutil.which("singularity") or "apptainer"
        isolation = [
            "--containall",
            "--no-privs",
            "--no-mount=hostfs,bind-paths,cwd,home",
            "--net",
            "--network=none",
            "--pwd=/tmp",
        ]
        variables = [f"--env={name}={value}" for name, value in _VARIABLES.items() if name != "HOME"]
        return [program, "--silent", "exec", *isolation, *variables, str(image), "python3", "-s"]
    # Only Python's own subfolders of each install prefix are mounted, since a prefix may also hold the user's files.
    prefixes = {
        sys.prefix,
        sys.base_prefix,
        os.path.realpath(sys.base_prefix),
        str(Path(sys.executable).resolve().parents[1]),
    }
    python = [f"{prefix}/{name}" for prefix in sorted(prefixes) for name in ("bin", "lib", "lib64", "pyvenv.cfg")]
    libraries = [
        path for path in _library_path().get("LD_LIBRARY_PATH", "").split(os.pathsep) if "lib" in Path(path).name
    ]
    shown = [path for path in (*python, *libraries) if Path(path).is_absolute() and not path.startswith("/usr/")]
    mounts = [word for path in dict.fromkeys((*_SYSTEM_FOLDERS, *shown)) for word in ("--ro-bind-try", path, path)]
    isolation = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    # Files in /tmp take memory, so `--size` limits their total size. Bubblewrap before 0.7 lacks this option, and then
    # only the limit on each file applies.
    has_size = shutil.which("bwrap") and b"--size" in subprocess.run(["bwrap", "--help"], capture_output=True).stdout
    size = ["--size", str(4 * MAX_FILE_BYTES)] if has_size else []
    scratch = [
        "--dev",
        "/dev",
        *size,
        "--tmpfs",
        "/dev/shm",
        "--remount-ro",
        "/dev",
        *size,
        "--tmpfs",
        "/tmp",
        "--chdir",
        "/tmp",
    ]
    return ["bwrap", *isolation, *scratch, *mounts, "--remount-ro", "/", sys.executable, "-s"]


def _library_path() -> dict[str, str]:
    """Returns LD_LIBRARY_PATH if it is set. A Python from an environment module may not start without it."""
    return {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}


def _watch(
    process: "subprocess.Popen[bytes]", seconds: float, memory_bytes: int, processes: int
) -> Literal["time", "memory", "processes"] | None:
    """Waits for the program to end, and returns the limit that it exceeded, if any."""
    # The time is measured by counting polls, so that a program doesn't time out while the Slurm job is suspended.
    for _ in range(max(round(seconds / POLL_SECONDS), 1)):
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(POLL_SECONDS)
            return None
        tree = [process.pid, *descendants(process.pid)]
        if len(tree) > processes:
            return "processes"
        if sum(map(private_bytes, tree)) > memory_bytes:
            return "memory"
    return "time"


def _kill_tree(process: "subprocess.Popen[bytes]") -> None:
    """Kills any remaining processes of a program. In a sandbox, they all die when the first process does."""
    for pid in descendants(process.pid) if process.returncode is None else ():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
