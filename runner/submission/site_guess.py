"""Drafts a site file from what Slurm reports about the cluster's partitions."""

import re
import subprocess
from dataclasses import dataclass
from typing import Any

from hardware import HOST, PLATFORMS
from runner.checks.save_time import read_partitions
from runner.job.sbatch_options import cluster_of
from runner.job.schema import Slurm
from runner.runs.liveness import SQUEUE_SECONDS, run_unfiltered
from trainer.errors import BadInput

MEMORY_SHARE = 0.95
"""The fraction of a node's memory that is divided among its devices. Sites reserve some memory for the system."""

_ACCELERATORS = {platform.slurm_gres: name for name, platform in PLATFORMS.items() if platform.slurm_gres}


@dataclass(frozen=True)
class NodeKind:
    """A group of nodes that are in the same partition and have the same hardware."""

    partition: str
    is_default: bool
    time_limit: str
    nodes: int
    cpus: int
    megabytes: int
    gres: str | None
    """The GRES name of the accelerators, such as `gpu:a100`, or None if the nodes have none."""
    devices: int

    @classmethod
    def parse(cls, line: str) -> "NodeKind | None":
        """Parses a line of `sinfo`, such as `gpu*|up|1-00:00:00|16|64|512000|gpu:a100:4`.

        The columns are the partition (with `*` if it is the default), its state, its time limit, the number of nodes,
        and each node's CPUs, megabytes and GRES. Returns None for a header, and for a partition that is not up.
        """
        if not (match := re.fullmatch(r"([^|*]+)(\*?)\|up\|([^|]*)\|(\d+)\|(\d+)\+?\|(\d+)\+?\|(.*)", line.strip())):
            return None
        found = re.search(rf"(?:^|,)((?:{'|'.join(_ACCELERATORS)})(?::[^:,(]+)?):(\d+)(?:$|[,(])", match[7])
        nodes, cpus, megabytes = map(int, match.group(4, 5, 6))
        gres, devices = (found[1], int(found[2])) if found and int(found[2]) else (None, 0)
        return cls(match[1], bool(match[2]), match[3], nodes, cpus, megabytes, gres, devices)


def guess_site() -> tuple[dict[str, Any], list[str]]:
    """Returns the keys of a site file, and a sentence for each guess. Raises `BadInput` if Slurm doesn't answer."""
    cluster = cluster_of(Slurm())
    try:
        flags = ["--noheader", "--exact", "--format=%P|%a|%l|%D|%c|%m|%G"]
        reply = run_unfiltered(["sinfo", *flags], cluster, SQUEUE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BadInput(f"sinfo: {error}") from None
    if not (kinds := list(filter(None, map(NodeKind.parse, reply.stdout.splitlines())))):
        raise BadInput(reply.stderr.strip().rpartition("\n")[2] or "sinfo lists no partition that is up")
    chosen = max(kinds, key=lambda kind: (kind.devices > 0, kind.is_default, kind.nodes * max(kind.devices, 1)))
    return site_for(chosen, kinds, read_partitions(chosen.partition, cluster)[1][0], cluster)


def site_for(
    chosen: NodeKind, kinds: list[NodeKind], limits: dict[str, str], cluster: str | None
) -> tuple[dict[str, Any], list[str]]:
    """Returns the keys of a site file for the `chosen` kind of node, and a sentence for each guess.

    `kinds` lists every kind of node in the cluster. `limits` holds the fields that `scontrol show partition` prints for
    the chosen partition.
    """
    slurm = {"cluster": cluster} if cluster else {}
    slurm["partition"], resources = chosen.partition, dict[str, Any](accelerator=HOST.name)
    notes = [f"The partition is {chosen.partition}, whose time limit is {chosen.time_limit}."]
    if chosen.gres is None:
        return {"resources": resources, "slurm": slurm}, [*notes, "No partition has accelerators, so jobs use CPUs."]
    cpus, megabytes = max(chosen.cpus // chosen.devices, 1), MEMORY_SHARE * chosen.megabytes / chosen.devices
    for key, factor in (("MaxMemPerCPU", cpus), ("MaxMemPerNode", 1 / chosen.devices)):
        if limits.get(key, "").isdecimal():
            megabytes = min(megabytes, factor * int(limits[key]))
    resources = {
        "accelerator": _ACCELERATORS[chosen.gres.partition(":")[0]],
        "cpus_per_device": cpus,
        "memory_per_device": f"{int(megabytes)}M",
    }
    notes.append(
        f"Its nodes have {chosen.devices} x {chosen.gres}, {chosen.cpus} CPUs and {chosen.megabytes}M of memory. "
        "The CPUs and the memory are divided among the devices."
    )
    if any(kind.partition == chosen.partition and kind.gres not in (None, chosen.gres) for kind in kinds):
        slurm["gres"] = chosen.gres
        notes.append(f"The partition has several kinds of device, so jobs ask for {chosen.gres}.")
    with_devices = dict.fromkeys(kind.partition for kind in kinds if kind.gres)
    if plain := [kind for kind in kinds if kind.partition not in with_devices]:
        slurm["cpu_partition"] = max(plain, key=lambda kind: (kind.is_default, kind.nodes)).partition
        notes.append(f"Jobs without an accelerator, such as `export`, go to {slurm['cpu_partition']}.")
    if others := [name for name in with_devices if name != chosen.partition]:
        notes.append(f"Other partitions with accelerators: {', '.join(others)}.")
    if limits.get("AllowAccounts", "ALL") != "ALL":
        notes.append(f"The partition needs a slurm.account, one of {limits['AllowAccounts']}.")
    return {"resources": resources, "slurm": slurm}, notes
