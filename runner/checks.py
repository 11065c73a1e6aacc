"""Everything that can be known about a job before it waits in the queue."""

import ast
import importlib.util
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil

from runner.executors import try_sbatch
from runner.freeze import UserCode
from runner.plan import Plan, has_slurm
from trainer.config import Config
from trainer.config.layers import suggest
from trainer.errors import BadInput, Faults
from trainer.inputs import Inputs, load_inputs
from trainer.model_files import ModelFiles
from trainer.ray_cluster import require_tokens
from trainer.rollout.rewards import check_rewards
from trainer.sources import hub_is_off, localize
from trainer.user_code import CODE_PATH_VARIABLE, MissingPackage, load_function, names_a_file

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checked:
    config: Config
    """With local sources."""
    code: UserCode
    inputs: Inputs
    has_weights: bool


def check_plan(plan: Plan, fetch_weights: bool) -> Checked:
    """What needs no download comes first."""
    faults = Faults()
    with faults.gather():
        _check_output(plan.run.path)
    with faults.gather():
        if plan.is_local:
            _check_fit(plan)
            _check_packages(plan)
        elif has_slurm():
            try_sbatch(plan)
            _check_packages(plan)
    may_download = not faults
    with faults.gather():
        code = UserCode.find(plan.job.code, plan.config)
        _check_code(plan, code)
    if not may_download:
        faults.raise_any()
    # `check` leaves the weights of a hub model for later, where they can still be fetched.
    is_fetchable = not Path(plan.config.model.path).is_absolute() and not hub_is_off()
    needs_weights = not is_fetchable or (fetch_weights and not faults)
    with faults.gather():
        config = localize(plan.config, plan.job.cache, with_weights=needs_weights and not is_fetchable)
        inputs = load_inputs(config, with_weights=not is_fetchable)
    faults.raise_any()
    if needs_weights and is_fetchable:
        config = localize(plan.config, plan.job.cache)
        faults.add(*ModelFiles(config.model.path).weight_faults())
        faults.raise_any()
    if plan.placement.engine == "torch" and plan.config.rollout.vllm:
        log.warning("rollout.vllm has no effect here: on a CPU, rollout.engine=auto is the torch sampler.")
    return Checked(config, code, inputs, not any(ModelFiles(config.model.path).weight_faults()))


def _check_output(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise BadInput(f"output: can't make {folder}: {existing} is no folder that you may write in")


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


def _check_packages(plan: Plan) -> None:
    """Only where the nodes will run this very Python, as it is."""
    if not _is_same_python(plan):
        return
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


def _is_same_python(plan: Plan) -> bool:
    return plan.python == sys.executable and not plan.job.setup and "PYTHONPATH" not in plan.job.env


def _check_code(plan: Plan, code: UserCode) -> None:
    """Imports a frozen copy, so that a module that freezing leaves behind is missed here and not on the node."""
    with tempfile.TemporaryDirectory() as folder:
        frozen = Path(folder)
        config = code.freeze(plan.config, frozen)
        variables = {**plan.job.env, CODE_PATH_VARIABLE: os.pathsep.join(map(str, code.import_path(frozen)))}
        try:
            with mock.patch.dict(os.environ, variables):
                check_rewards(config.reward)
                for reference in filter(names_a_file, (config.algorithm.advantage, config.algorithm.loss)):
                    load_function(reference)
        except BadInput as error:
            faults = list(error.faults)
            for root in code.roots:
                faults = [fault.replace(str(root.copy_in(frozen)), str(root.folder)) for fault in faults]
            if not isinstance(error, MissingPackage):
                raise BadInput(*faults) from None
            if _is_same_python(plan):
                raise BadInput(
                    *(f"{fault}; install it, or add its folder to the job's `code`" for fault in faults)
                ) from None
            log.warning("%s. The nodes' Python must have it.", "; ".join(faults))
