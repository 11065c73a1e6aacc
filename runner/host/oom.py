"""Finds out whether the kernel killed one of the job's processes for lack of memory.

The kernel reports only the number of OOM kills. Unless each job has its own memory cgroup, that number includes other
users' processes. So a failure is attributed to an OOM kill only if the job reported no error, or if its error says that
a process was killed.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")

_PROCESS_KILLED = re.compile(
    r"killed by signal 9\b|died: it was killed|(ended|exited) with (-9|137)\b|Ray ended on|EngineDead"
)


def may_be_oom_kill(error: dict[str, Any] | None) -> bool:
    """Returns whether an attempt's first error suggests that a process was killed.

    It also returns True if there is no error, because a killed process can't report one.
    """
    return error is None or bool(_PROCESS_KILLED.search(error["message"]))


def count_oom_kills() -> int:
    """Returns the number of OOM kills so far in the job's memory cgroup, or on the whole node if there is no cgroup."""
    for files in (list(_cgroup_counters()), [PROC / "vmstat"]):
        if counts := [int(count) for file in files for count in re.findall(r"(?m)^oom_kill (\d+)", _read(file))]:
            return sum(counts)
    return 0


def _cgroup_counters() -> Iterator[Path]:
    """Yields the files that count the OOM kills in this process's cgroup.

    Inside a Slurm job, the files cover all steps of the job, and not only this process's step.
    """
    for controllers, path in re.findall(r"(?m)^\d+:([^:]*):/(.*)$", _read(PROC / "self" / "cgroup")):
        job = re.sub(r"/step_[^/]+(/.*)?$", "", path)
        if not controllers:  # cgroup v2
            yield CGROUPS / job / "memory.events"
        elif "memory" in controllers.split(","):
            # In cgroup v1, a cgroup's count excludes the kills in its child cgroups.
            folder = CGROUPS / "memory" / job
            yield folder / "memory.oom_control"
            with contextlib.suppress(OSError):
                yield from folder.glob("step_*/**/memory.oom_control")


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
