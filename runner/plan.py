"""From a job file, a site file and the command line to one run, without touching model, data or Slurm."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hardware import PLATFORMS, Platform
from runner.job import Job, Site
from trainer.config import Config
from trainer.config.fields import resolve_path
from trainer.config.layers import Override, assign, locate, merge, parse_override, split_override, validate
from trainer.config.loading import resolve_config
from trainer.config.yaml_text import Scalar, Tree, read_yaml
from trainer.errors import BadInput, Faults
from trainer.placement import Placement, place
from trainer.run_folder import RunFolder

DEFAULT_WARNING_SECONDS = 300


@dataclass(frozen=True)
class Plan:
    job: Job
    config: Config
    run: RunFolder
    placement: Placement
    is_local: bool

    @property
    def platform(self) -> Platform:
        return PLATFORMS[self.job.resources.accelerator]

    @property
    def python(self) -> str:
        return sys.executable if self.is_local else self.job.slurm.python or sys.executable

    @property
    def cpus_per_node(self) -> int:
        resources = self.job.resources
        if self.is_local and resources.cpus_per_device is None:
            return len(os.sched_getaffinity(0))
        return resources.devices_per_node * (resources.cpus_per_device or self.platform.default_cpus_per_device)

    @property
    def megabytes_per_node(self) -> int:
        resources = self.job.resources
        return resources.devices_per_node * (resources.memory_per_device or self.platform.default_megabytes_per_device)

    @property
    def warning_seconds(self) -> int:
        return self.job.slurm.warning_seconds or min(DEFAULT_WARNING_SECONDS, self.job.resources.time * 15)


def has_slurm() -> bool:
    return shutil.which("sbatch") is not None


def find_site(given: Path | None) -> Path | None:
    if named := given or os.environ.get("BATON_SITE"):
        return Path(named).expanduser()
    usual = (Path("site.yaml"), Path("~/.config/baton/site.yaml").expanduser())
    return next((file for file in usual if file.is_file()), None)


def output_folder(site: Site) -> Path:
    return site.output or Path("runs").absolute()


def load_site(file: Path | None) -> Site:
    return validate(read_yaml(file), Site, file) if file else Site()


def make_plan(job_file: Path, arguments: Sequence[str], site_file: Path | None, is_local: bool) -> Plan:
    """Later wins: config, site, job, command line."""
    faults = Faults()
    site, own = read_yaml(site_file) if site_file else {}, read_yaml(job_file)
    if misplaced := [key for key in site if key in Job.model_fields and key not in Site.model_fields]:
        faults.add(*(f"{locate(site, key, job_file)}: belongs in a job file, not in a site's" for key in misplaced))
    if "config" not in own and {"model", "data", "extends"} & set(own):
        raise BadInput(f"{job_file} is a config; give a job file that names it with `config: {job_file.name}`")
    overrides = [*_take_overrides(site, job_file, faults), *_take_overrides(own, job_file, faults)]
    tree = merge(merge({"name": re.sub(r"[^\w.,=+-]+", "-", job_file.stem)}, site), own)
    for argument in arguments:
        with faults.gather():
            argument = argument.removeprefix("set.")
            if split_override(argument)[0].partition(".")[0] in Job.model_fields:
                tree = assign(tree, *parse_override(argument, Job), Job)
            else:
                overrides.append(parse_override(argument, Config))
    overrides += _take_overrides(tree, job_file, faults)
    job = config = None
    with faults.gather():
        job = validate(tree, Job, job_file, [Config])
    with faults.gather():
        if file := _config_file(tree, job_file):
            config = resolve_config(file, overrides, [Job])
    if job and config:
        with faults.gather():
            resources = job.resources
            placement = place(config, PLATFORMS[resources.accelerator], resources.nodes, resources.devices_per_node)
        faults.add(*_job_faults(job, tree, job_file))
    faults.raise_any()
    assert job and config
    return Plan(job, config, RunFolder(output_folder(job) / job.name), placement, is_local)


def _take_overrides(tree: Tree, file: Path, faults: Faults) -> list[Override]:
    """Each layer's are applied in turn: merged, a dotted key and a nested one would lose their order."""
    where = locate(tree, "set", file)
    entries: Any = tree.pop("set", None) or {}
    if not isinstance(entries, dict):
        faults.add(f"{where}: expected a mapping such as {{optim.lr: 1e-6}}")
        return []
    return [(key, value) for key, value in entries.items() if isinstance(key, Scalar)]


def _config_file(tree: Tree, job_file: Path) -> Path | None:
    """None where the job's own check reports the fault."""
    try:
        file = resolve_path(tree.get("config"))
    except ValueError:
        return None
    if not file.is_file():
        raise BadInput(f"{locate(tree, 'config', job_file)}: no such file: {file}")
    return file


def _job_faults(job: Job, tree: Tree, file: Path) -> list[str]:
    faults = []
    output = str(output_folder(job))
    # Slurm reads % and \ in a log's path, and PYTHONPATH is split at colons.
    if odd := re.search(r"[%\\:]", output) or not output.isprintable():
        character = odd[0] if isinstance(odd, re.Match) else "a control character"
        faults.append(f"{locate(tree, 'output', file)}: {output!r} holds {character}, which a batch job can't bear")
    if (job.slurm.warning_seconds or 0) >= job.resources.time * 60:
        faults.append(
            f"{locate(tree, 'slurm.warning_seconds', file)}: leaves no time to work in a limit of "
            f"{job.resources.time} minutes; lower it, or raise resources.time"
        )
    return faults
