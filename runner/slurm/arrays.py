"""Splits runs into Slurm job arrays, and limits how many jobs run at once across all the arrays."""

import re
from collections.abc import Iterable, Sequence

from runner.host.scontrol import cluster_flags, scontrol
from runner.job.plan import Plan, has_slurm
from runner.slurm.executors import script_key

DEFAULT_MAX_ARRAY_SIZE = 1001


def split_into_arrays(plans: Sequence[Plan]) -> list[list[Plan]]:
    """Groups the plans into arrays. An array's plans share one batch script, and no array exceeds the size limit."""
    size = _max_array_size(plans[0].cluster) if len(plans) > 1 else 1
    by_script: dict[str, list[Plan]] = {}
    for plan in plans:
        by_script.setdefault(script_key(plan), []).append(plan)
    return [group[start : start + size] for group in by_script.values() for start in range(0, len(group), size)]


def array_id(job_id: str) -> str:
    """Returns the id of the array that a job belongs to, or the job's id if it is not in an array."""
    return job_id.partition("_")[0]


class ArrayThrottle:
    """Enforces `max_parallel` across several arrays, since Slurm only throttles each array separately.

    There are `max_parallel` slots. The job or array that last took a slot is the slot's holder. A new array takes one
    slot for each of its tasks: unused slots first, and then the slots that were taken longest ago. The new array gets a
    Slurm dependency on the previous holders of its slots, so it starts only after they have ended.
    """

    def __init__(self, max_parallel: int | None, live_job_ids: Iterable[str]) -> None:
        self._slots = max_parallel or 0
        self._holders: list[str] = []
        """The holder of each slot that has been taken, oldest first."""
        self.take(sorted(live_job_ids, key=lambda job_id: int(array_id(job_id))))

    def holders(self, tasks: int) -> list[str]:
        """Returns the ids of the jobs and arrays that a new array of `tasks` tasks must wait for."""
        unused = self._slots - len(self._holders)
        return list(dict.fromkeys(self._holders[: max(tasks - unused, 0)]))

    def take(self, job_ids: Iterable[str]) -> None:
        """Gives each of these jobs a slot: an unused slot if one is left, or else the slot taken longest ago."""
        self._holders += map(array_id, job_ids)
        del self._holders[: max(len(self._holders) - self._slots, 0)]


def _max_array_size(cluster: str | None) -> int:
    settings = scontrol(*cluster_flags(cluster), "show", "config")[1] if has_slurm() else ""
    limits = re.findall(r"(?:^MaxArraySize\s*= |\bmax_array_tasks=)(\d+)", settings, re.MULTILINE)
    # A limit of 0 disables arrays, so each run is then a job of its own.
    return max(min(map(int, limits), default=DEFAULT_MAX_ARRAY_SIZE), 1)
