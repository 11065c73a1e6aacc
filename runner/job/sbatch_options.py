"""Turns the `slurm` section into the options that say where a job runs and which devices it gets."""

import os
from typing import Any

from hardware import Platform
from runner.job.schema import PLAIN_SBATCH_OPTIONS, Slurm, cluster_error
from trainer.errors import BadInput

_CLUSTER_OPTIONS = ("cluster", "clusters")


def cluster_of(slurm: Slurm) -> str | None:
    """Returns the name of the job's Slurm cluster, or None for the cluster that this machine belongs to."""
    names = (slurm.cluster, *map(slurm.extra.get, _CLUSTER_OPTIONS), os.environ.get("SLURM_CLUSTERS"))
    name = next(map(str, filter(None, names)), None)
    if error := cluster_error(name):
        raise BadInput(f"slurm.cluster: {error}")
    return name


def partition_of(slurm: Slurm, platform: Platform) -> str | None:
    return slurm.cpu_partition if _is_on_cpu_partition(slurm, platform) else slurm.partition


def device_request(slurm: Slurm, platform: Platform, count: int) -> dict[str, str]:
    """Returns the option of `sbatch` or `srun` that asks for `count` devices on each node."""
    if platform.slurm_gres is None:
        return {}
    gres = f"{slurm.gres or platform.slurm_gres}:{count}"
    return {slurm.request: gres if slurm.request == "gres" else gres.partition(":")[2]}


def sbatch_options(slurm: Slurm, platform: Platform, devices: int) -> dict[str, Any]:
    """Returns the `sbatch` options by their long names. The caller must skip any whose value is None or False."""
    options = slurm.model_dump(include=PLAIN_SBATCH_OPTIONS) | device_request(slurm, platform, devices)
    options |= {key: value for key, value in slurm.extra.items() if key not in _CLUSTER_OPTIONS}
    if _is_on_cpu_partition(slurm, platform):
        options = {key: value for key, value in options.items() if not ("gpu" in key or key in ("gres", "constraint"))}
    return options | {"partition": partition_of(slurm, platform), "clusters": cluster_of(slurm)}


def as_flags(options: dict[str, Any]) -> list[str]:
    return [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items() if value]


def _is_on_cpu_partition(slurm: Slurm, platform: Platform) -> bool:
    return bool(slurm.cpu_partition) and not platform.is_accelerator
