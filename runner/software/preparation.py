"""Prepares a job's container image and requirements on shared storage, and checks that they can run the job."""

import logging
import platform
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

from packaging.utils import canonicalize_name

from runner.host.container import PYXIS, SHIFTER, Mount, require_plain
from runner.job.images import cache_folder, pull_image
from runner.job.make_launch import make_launch
from runner.job.plan import Plan, has_slurm
from runner.software.inspection import cached_inventory, inspect_here, inspect_on_node
from runner.software.inventory import Inventory
from runner.software.requirements import install_requirements
from trainer.config.packages import package_errors
from trainer.errors import BadInput, ErrorCollector, suggest
from trainer.system.ray_cluster import require_tokens

TRAINER_PACKAGES = ("torch", "transformers", "safetensors", "pyarrow", "pydantic", "pyyaml", "psutil", "typer")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Software:
    """The packages that a job will find on its nodes."""

    inventory: Inventory | None = None
    """The packages of the nodes' Python, or None if it has not been inspected."""
    packages: Path | None = None
    """The folder in which the job's `requirements` are installed."""

    def has_module(self, name: str) -> bool:
        added = {entry.name.partition(".")[0] for entry in self.packages.iterdir()} if self.packages else ()
        return name in added or (self.inventory is not None and name in self.inventory.modules)

    def versions(self) -> dict[str, str]:
        """Returns the version of each package, by its normalized name."""
        added = distributions(path=[str(self.packages)]) if self.packages else ()
        found = {str(canonicalize_name(package.name)): package.version for package in added}
        return {**found, **(self.inventory.versions if self.inventory else {})}


def software_key(plan: Plan) -> str:
    """Returns a cache key that is equal for plans with the same software."""
    return plan.job.model_dump_json(include={"container", "requirements", "setup", "slurm", "env", "cache"})


def prepare_software(plan: Plan, may_wait: bool) -> Software:
    """Pulls the job's image, lists the packages of the nodes' Python, and installs the job's requirements.

    Nothing is done for a job that has neither an image nor requirements. If `may_wait` is false, the slow parts are
    skipped: no image is pulled, and no inspection job is queued.
    """
    job = plan.job
    if not (plan.image or job.requirements) or not _ensure_image(plan, may_wait):
        return Software()
    inventory = cached_inventory(plan) or inspect_here(plan)
    if inventory is None and may_wait and job.requirements:
        inventory = _inspect_with_slurm(plan)
    if inventory is None and not may_wait:
        log.info("%s can't run on this machine, so its packages are not checked here.", plan.environment_name)
    return _with_requirements(plan, inventory)


def fetch_software(plan: Plan) -> Software:
    """Prepares the job's software for the `fetch` command.

    This differs from `prepare_software` in two ways, both only where Slurm is available. If the nodes' Python fails to
    start on this machine, it is inspected on a compute node, since some sites allow containers only there. And if the
    job has no image, the cached inventory is ignored, because packages may have been installed or removed since.
    """
    if not (plan.image or plan.job.requirements):
        return Software()
    _ensure_image(plan, may_wait=True)
    try:
        inventory = (cached_inventory(plan) if plan.image or not has_slurm() else None) or inspect_here(plan)
    except BadInput:
        if not has_slurm():
            raise
        inventory = inspect_on_node(plan)
    return _with_requirements(plan, inventory or (_inspect_with_slurm(plan) if plan.job.requirements else None))


def check_site(plan: Plan) -> None:
    """Checks the site's container and architecture settings, as far as that is possible without the image."""
    job, errors = plan.job, ErrorCollector()
    if job.slurm.architecture not in (None, platform.machine()) and not (job.slurm.python or plan.is_on_this_machine):
        errors.add(
            f"slurm.python: the nodes are {job.slurm.architecture} and can't run this machine's Python; name a "
            "Python on the nodes, such as /usr/bin/python3"
        )
    if not plan.image and (job.container.image or job.container.mounts or job.container.setup):
        log.warning("container.runtime is none, so the other keys of `container` have no effect.")
    for source in (Mount.parse(text).source for text in job.container.mounts if plan.image):
        if not Path(source).exists() and plan.is_on_this_machine:
            errors.add(f"container.mounts: no such file or folder: {source}")
        elif not Path(source).exists():
            log.warning("container.mounts: this machine has no %s. Every compute node must have it.", source)
    if job.container.runtime == PYXIS:
        with errors.gather():
            _check_pyxis(plan)
    if job.container.runtime == SHIFTER:
        with errors.gather():
            require_plain([Mount.parse(text) for text in job.container.mounts], SHIFTER)
    errors.raise_any()


def check_packages(plan: Plan, software: Software) -> None:
    """Raises `BadInput` if the nodes' Python is known to lack a package or feature that the job needs."""
    if software.inventory is None:
        return
    versions = software.versions()
    if missing := [name for name in (*TRAINER_PACKAGES, *extra_packages(plan)) if name not in versions]:
        fix = "install what is missing, or set slurm.python"
        if plan.image:
            is_small = set(missing) <= {"aiohttp", "liger-kernel", "mcp", "peft"}
            fix = (
                "add what is missing to the job's `requirements`"
                if is_small
                else "build the image from a file in containers/"
            )
        raise BadInput(f"the job needs {' and '.join(missing)}, which {plan.environment_name} lacks; {fix}")
    if plan.may_need_ray and plan.job.network.ray_token and "ray" in software.inventory.versions:
        require_tokens(software.inventory.versions["ray"])
    if errors := list(package_errors(plan.config, plan.placement.engine, versions)):
        raise BadInput(*errors)
    require_engine_options(plan, software.inventory.engine_options)


def extra_packages(plan: Plan) -> list[str]:
    """Returns the optional packages that this job needs in addition to `TRAINER_PACKAGES`."""
    config, placement = plan.config, plan.placement
    uses: dict[str | None, object] = {
        "ray": placement.needs_ray,
        placement.engine.package: True,
        placement.judge_engine.package if placement.judge_engine else None: True,
        "aiohttp": config.reward.judge.path,
        "mcp": config.episode.mcp_servers,
        "peft": config.model.lora.rank,
        "liger-kernel": config.trainer.liger,
    }
    return [name for name, is_used in uses.items() if name and is_used]


def require_engine_options(plan: Plan, known_by_engine: Mapping[str, Sequence[str]]) -> None:
    """Raises `BadInput` if the config sets options that the installed engine doesn't have.

    The check is skipped for an engine whose options could not be listed.
    """
    engine, errors = plan.placement.engine, []
    for section, used, given in (
        (f"rollout.{engine.name}", engine, plan.config.rollout.engine_options(engine)),
        ("reward.judge.engine_options", plan.placement.judge_engine, plan.config.reward.judge.engine_options),
    ):
        if used and (known := known_by_engine.get(used.name, ())):
            unknown = (key for key in given if key.replace("-", "_") not in known)
            errors += [f"{section}.{key}: {used.title} has no such option; {suggest(key, known)}" for key in unknown]
    if errors:
        raise BadInput(*errors)


def _ensure_image(plan: Plan, may_wait: bool) -> bool:
    """Pulls the job's image if it is missing and `may_wait` is true. Returns False if the image is still missing."""
    if plan.image is None or plan.image.exists():
        return True
    if str(plan.image) == plan.job.container.image:
        raise BadInput(
            f"container.image: no such file: {plan.image}; make it with containers/build, or give an address such as "
            "docker://REGISTRY/IMAGE:TAG"
        )
    if may_wait:
        pull_image(plan.job)
    return may_wait


def _inspect_with_slurm(plan: Plan) -> Inventory:
    if not has_slurm():
        raise BadInput(
            f"requirements: {plan.environment_name} can't run on this machine, and there is no sbatch to list its "
            "packages on a node; run `python -m runner fetch JOB` on a login node first"
        )
    return inspect_on_node(plan)


def _with_requirements(plan: Plan, inventory: Inventory | None) -> Software:
    if inventory is None or not plan.job.requirements:
        return Software(inventory)
    return Software(inventory, install_requirements(plan.job.requirements, inventory, cache_folder(plan.job)))


def _check_pyxis(plan: Plan) -> None:
    if plan.is_on_this_machine:
        raise BadInput("container.runtime: pyxis runs only under Slurm; queue the job, or set container=null")
    usage = subprocess.run(["srun", "--help"], capture_output=True, text=True) if shutil.which("srun") else None
    if usage and "--container-image" not in usage.stdout:
        log.warning("container.runtime: this machine's srun has no pyxis plugin. The compute nodes must have it.")
    container = make_launch(plan, []).container
    assert container is not None
    require_plain(container.mounts("/tmp"), PYXIS)
