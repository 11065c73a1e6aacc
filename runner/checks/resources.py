"""Checks that a job can start: its output folder, its resource request, and the packages of this Python."""

import importlib.util
import logging
import os
from pathlib import Path

import psutil

from runner.job.plan import Plan, has_slurm
from runner.slurm.executors import try_sbatch, try_step
from runner.software.inventory import engine_options
from runner.software.preparation import check_site, extra_packages, require_engine_options
from trainer.config.packages import package_errors
from trainer.errors import BadInput, ErrorCollector
from trainer.run.folder import RunFolder
from trainer.run.identity import package_versions
from trainer.system.ray_cluster import require_tokens

log = logging.getLogger(__name__)


def check_request(plan: Plan) -> None:
    """Checks that this machine, the user's allocation or Slurm would accept the job."""
    errors = ErrorCollector()
    with errors.gather():
        # If the run's folder is inaccessible, the job can be submitted only with `--restart`, which creates a new
        # folder in the same parent. So in that case, the parent is the folder that must be writable.
        root = plan.root.path
        require_writable(root.parent if RunFolder(root).is_inaccessible() else root, "output")
    with errors.gather():
        check_site(plan)
    with errors.gather():
        if plan.allocation:
            try_step(plan)
        elif plan.is_local:
            _check_fit(plan)
        elif has_slurm():
            try_sbatch(plan)
    errors.raise_any()


def require_writable(folder: Path, key: str) -> None:
    """Raises `BadInput` unless the user can create `folder` or write to it. The message names the config key `key`."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not os.access(existing, os.W_OK | os.X_OK) or not existing.is_dir():
        raise BadInput(f"{key}: can't create {folder}: {existing} is not a writable folder")


def _check_fit(plan: Plan) -> None:
    """Checks that this machine has the nodes, devices and memory that the job asks for."""
    resources, platform, shortages = plan.job.resources, plan.platform, []
    if resources.nodes > 1:
        shortages.append(f"{resources.nodes} nodes")
    if platform.is_accelerator and (found := platform.count_without_torch()) < resources.devices_per_node:
        shortages.append(f"{resources.devices_per_node} {platform.name} devices (found {found})")
    total = psutil.virtual_memory().total // 2**20
    if resources.memory_per_device and plan.megabytes_per_node > total:
        shortages.append(f"{plan.megabytes_per_node}M of memory (found {total}M)")
    if shortages:
        reason = "it would run here, " + ("because of --local" if has_slurm() else "because there is no sbatch")
        raise BadInput(
            f"resources: the job doesn't fit this machine ({reason}): it asks for {' and '.join(shortages)}. Submit it "
            "on a cluster's login node, see its script with --dry-run, lower `resources`, or try jobs/quickstart.yaml"
        )


def check_this_python(plan: Plan) -> None:
    """Checks the packages of the current interpreter, for a job whose nodes run the same interpreter.

    If `setup` or PYTHONPATH may give the nodes other packages, the errors are only logged as warnings.
    """
    try:
        _require_packages(plan)
    except BadInput as error:
        if plan.runs_this_python:
            raise
        for message in error.errors:
            log.warning("The job will fail, unless its `setup` or `env` changes the software: %s", message)


def _require_packages(plan: Plan) -> None:
    needed = ("torch", *extra_packages(plan))
    if missing := [name for name in needed if not importlib.util.find_spec(name.replace("-", "_"))]:
        raise BadInput(
            f"the job needs {' and '.join(missing)}, which {plan.python} lacks; install that, or set slurm.python"
        )
    if errors := list(package_errors(plan.config, plan.placement.engine, package_versions())):
        raise BadInput(*errors)
    if "ray" in needed and plan.job.network.ray_token:
        require_tokens()
    if plan.config.rollout.engine_options(plan.placement.engine) or plan.config.reward.judge.engine_options:
        require_engine_options(plan, engine_options())
