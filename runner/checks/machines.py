"""Whether the machines would take a job: its folder, its request for resources, and this very Python."""

import ast
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from runner.job.plan import Plan, has_slurm
from runner.queueing.executors import try_sbatch, try_step
from runner.software.preparation import check_site
from trainer.config.layers import suggest
from trainer.errors import BadInput, Faults
from trainer.ray_cluster import require_tokens


def check_request(plan: Plan) -> None:
    """Whether this machine, the user's allocation or Slurm would take it."""
    faults = Faults()
    with faults.gather():
        require_writable(plan.home.path, "output")
    with faults.gather():
        check_site(plan)
    with faults.gather():
        if plan.allocation:
            try_step(plan)
        elif plan.is_local:
            _check_fit(plan)
        elif has_slurm():
            try_sbatch(plan)
    faults.raise_any()


def require_writable(folder: Path, key: str) -> None:
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not os.access(existing, os.W_OK | os.X_OK) or not existing.is_dir():
        raise BadInput(f"{key}: can't make {folder}: {existing} is no folder that you may write in")


def _check_fit(plan: Plan) -> None:
    resources, platform, lacks = plan.job.resources, plan.platform, []
    if resources.nodes > 1:
        lacks.append(f"{resources.nodes} nodes")
    if platform.is_accelerator and (found := platform.count_without_torch()) < resources.devices_per_node:
        lacks.append(f"{resources.devices_per_node} {platform.name} devices, of which there are {found}")
    total = psutil.virtual_memory().total // 2**20
    if resources.memory_per_device and plan.megabytes_per_node > total:
        lacks.append(f"{plan.megabytes_per_node}M of memory, of which there are {total}M")
    if lacks:
        reason = "--local runs it here" if has_slurm() else "there is no sbatch here"
        raise BadInput(
            f"resources: the job doesn't fit this machine ({reason}): it asks for {' and '.join(lacks)}. Submit it on "
            "a cluster's login node, see its script with --dry-run, lower `resources`, or try jobs/quickstart.yaml"
        )


def check_this_python(plan: Plan) -> None:
    """Only for a plan that `runs_this_python`."""
    needed = {"torch": True, "ray": plan.placement.needs_ray, "vllm": plan.placement.engine == "vllm"}
    if missing := [name for name, is_needed in needed.items() if is_needed and not importlib.util.find_spec(name)]:
        raise BadInput(
            f"the job needs {' and '.join(missing)}, which {plan.python} lacks; install that, or set slurm.python"
        )
    if needed["ray"] and plan.job.network.ray_token:
        require_tokens()
    if needed["vllm"] and plan.config.rollout.vllm and (known := list(_vllm_options())):
        unknown = [key for key in plan.config.rollout.vllm if key.replace("-", "_") not in known]
        if unknown:
            raise BadInput(*(f"rollout.vllm.{key}: vLLM has no such option; {suggest(key, known)}" for key in unknown))


def _vllm_options() -> Iterator[str]:
    """From its source: importing vLLM takes long, and may need a device."""
    spec = importlib.util.find_spec("vllm")
    source = Path(spec.origin).parent / "engine" / "arg_utils.py" if spec and spec.origin else None
    for node in ast.parse(source.read_bytes()).body if source and source.is_file() else ():
        if isinstance(node, ast.ClassDef) and node.name in ("EngineArgs", "AsyncEngineArgs"):
            yield from (ast.unparse(line.target) for line in node.body if isinstance(line, ast.AnnAssign))
