"""Builds the plan of a run from a job file, a site file and the command line. It reads no model or data."""

import functools
import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hardware import PLATFORMS, Platform
from runner.host.container import IMAGE_PYTHON
from runner.host.launch import Command, JobRoot
from runner.job.allocation import Allocation, current_allocation
from runner.job.images import cache_folder, image_argument, image_file
from runner.job.sbatch_options import cluster_of, partition_of
from runner.job.schema import Job, Resources, Site
from runner.job.secrets import refused_variables
from runner.job.units import NodeRange, most_nodes
from trainer.config import Config
from trainer.config.aliases import stored_key
from trainer.config.engines import EngineSpec
from trainer.config.fields import resolve_path
from trainer.config.loading import read_config, resolve_config
from trainer.config.overrides import (
    Override,
    assign,
    locate,
    merge,
    parse_override,
    read_settings,
    split_override,
    validate,
)
from trainer.config.placement import Placement, place
from trainer.config.yaml_io import Scalar, Tree
from trainer.errors import BadInput, ErrorCollector
from trainer.run.folder import RunFolder

DEFAULT_WARNING_SECONDS = 300
MAX_OVERRIDES = 1000


@dataclass(frozen=True)
class Plan:
    """Everything that is needed to submit one run: its validated settings, its folder and its devices."""

    job: Job
    config: Config
    run: RunFolder
    placement: Placement
    is_local: bool
    """Whether the run starts at once, on this machine or in `allocation`. Such a run is never requeued."""
    root: JobRoot
    """Where the snapshot and the batch logs are: in the run's folder or, for a sweep point, in the sweep's folder."""
    allocation: Allocation | None = None
    after: RunFolder | None = None
    """An unfinished run that this run waits for."""
    command: Command | None = None
    """The command of an auxiliary job, or None for a training run."""
    folders: tuple[Path, ...] = ()
    """Extra folders that an auxiliary job needs to have mounted."""

    def with_engine(self, engine: EngineSpec) -> "Plan":
        """Returns the plan with its placement recomputed for `engine`, the engine that was chosen for the model."""
        return replace(self, placement=_place_on_fewest(self.config, self.job.resources, engine))

    @property
    def may_need_ray(self) -> bool:
        return self.placement.needs_ray or (most_nodes(self.job.resources.nodes) > 1 and not self.is_local)

    @property
    def name(self) -> str:
        """The run's name, which is `SWEEP/POINT` for a sweep point."""
        folder, root = self.run.path, self.root.path
        return folder.name if folder == root else f"{root.name}/{folder.name}"

    @property
    def is_on_this_machine(self) -> bool:
        return self.is_local and self.allocation is None

    @property
    def platform(self) -> Platform:
        return PLATFORMS[self.job.resources.accelerator]

    @property
    def python(self) -> str:
        """The interpreter that runs the supervisor on the host."""
        return sys.executable if self.is_on_this_machine else self.job.slurm.python or sys.executable

    @property
    def image(self) -> Path | None:
        return None if self.job.container.runtime == "none" else image_file(self.job)

    @property
    def node_python(self) -> str:
        """The interpreter that runs the trainer: the container's Python, or `self.python` without a container."""
        return IMAGE_PYTHON if self.image else self.python

    @property
    def runs_this_python(self) -> bool:
        """Whether the nodes run the same Python as this process, and the job sets neither `setup` nor PYTHONPATH.

        If so, the nodes can import exactly the packages that this process can.
        """
        return self.node_python == sys.executable and not self.job.setup and "PYTHONPATH" not in self.job.env

    @property
    def environment_name(self) -> str:
        return image_argument(self.job) if self.image else self.python

    @property
    def cpus_per_node(self) -> int:
        resources = self.job.resources
        if self.is_local and resources.cpus_per_device is None:
            return self.allocation.cpus_per_node if self.allocation else len(os.sched_getaffinity(0))
        return resources.devices_per_node * (resources.cpus_per_device or self.platform.default_cpus_per_device)

    @property
    def megabytes_per_node(self) -> int:
        resources = self.job.resources
        return resources.devices_per_node * (resources.memory_per_device or self.platform.default_megabytes_per_device)

    @property
    def cluster(self) -> str | None:
        return None if self.is_local else cluster_of(self.job.slurm)

    @property
    def partition(self) -> str | None:
        return partition_of(self.job.slurm, self.platform)

    @property
    def warning_seconds(self) -> int:
        """How long before the time limit an attempt is told to stop. The default is at most a quarter of the limit."""
        # `time` is in minutes, so `time * 15` is a quarter of it in seconds.
        return self.job.slurm.warning_seconds or min(DEFAULT_WARNING_SECONDS, self.job.resources.time * 15)


def has_slurm() -> bool:
    return shutil.which("sbatch") is not None


def find_site(given: Path | None) -> Path | None:
    """Returns the site file: `given`, or else `$BATON_SITE`, or else the first of the default paths that exists."""
    if named := given or os.environ.get("BATON_SITE"):
        return Path(named).expanduser()
    usual = (Path("site.yaml"), Path("~/.config/baton/site.yaml").expanduser())
    return next((file for file in usual if file.is_file()), None)


def output_folder(site: Site) -> Path:
    return site.output or Path("runs").absolute()


def load_site(file: Path | None) -> Site:
    return validate(read_settings(file), Site, file) if file else Site()


def is_job_key(key: str) -> bool:
    return key.partition(".")[0] in Job.model_fields


def override_key(argument: str) -> str:
    """Returns the key of a KEY=VALUE argument, without any `set.` prefix.

    If the key is an alias, the result is the name under which the key is stored.
    """
    return stored_key(argument.removeprefix("set.").partition("=")[0])


def make_plan(job_file: Path, arguments: Sequence[str], site_file: Path | None, is_local: bool) -> Plan:
    """Returns the plan of a job as a single run, ignoring any `sweep` section."""
    return JobFiles(job_file, arguments, site_file, is_local).plan()


class JobFiles:
    """A job's files and command line, read once so that many sweep points can be planned from them.

    Later layers override earlier ones, in this order: config, site, job, command line, sweep point.
    """

    def __init__(self, job_file: Path, arguments: Sequence[str], site_file: Path | None, is_local: bool) -> None:
        errors = ErrorCollector()
        site, job = read_settings(site_file) if site_file else {}, read_settings(job_file)
        if misplaced := [key for key in site if key in Job.model_fields and key not in Site.model_fields]:
            errors.add(*(f"{locate(site, key, job_file)}: belongs in a job file, not a site file" for key in misplaced))
        if "config" not in job and {"model", "data", "extends"} & set(job):
            raise BadInput(f"{job_file} is a config; give a job file that names it with `config: {job_file.name}`")
        overrides = [*_take_overrides(site, job_file, errors), *_take_overrides(job, job_file, errors)]
        tree = merge(merge({"name": re.sub(r"[^\w.,=+-]+", "-", job_file.stem)}, site), job)
        for argument in arguments:
            with errors.gather():
                argument = argument.removeprefix("set.")
                if is_job_key(split_override(argument)[0]):
                    tree = assign(tree, *parse_override(argument, Job), Job)
                else:
                    overrides.append(parse_override(argument, Config))
        self.file = job_file
        self.sweep: Any = tree.pop("sweep", None)
        self._overrides = overrides + _take_overrides(tree, job_file, errors)
        self._tree, self._errors = tree, errors
        self._is_local, self._allocation = is_local, current_allocation() if is_local else None
        self._read_config = functools.cache(read_config)

    @property
    def output(self) -> Path | None:
        """The job's `output`, or None if it is unset or invalid. The method `plan` reports an invalid value."""
        try:
            return resolve_path(self._tree.get("output"))
        except ValueError:
            return None

    @property
    def written_folder(self) -> Path:
        """The path of the run's folder according to the job file: `output`/`name`.

        The path is not resolved, so use this only with a run's stored `job.yaml`, whose `output` is absolute.
        """
        return Path(str(self._tree.get("output")), str(self._tree["name"]))

    @functools.cached_property
    def _base_job(self) -> Job:
        """The validated job. It is reused for every sweep point that overrides only config keys."""
        return validate(self._tree, Job, self.file, [Config])

    def plan(self, point: Sequence[Override] = ()) -> Plan:
        """Returns the plan with a sweep point's overrides applied, or raises `BadInput` with every error."""
        errors, tree, overrides = ErrorCollector(), self._tree, list(self._overrides)
        with errors.gather():
            self._errors.raise_any()
        for key, value in point:
            if is_job_key(key):
                tree = assign(tree, key, value, Job)
            else:
                overrides.append((key, value))
        job = config = None
        with errors.gather():
            job = self._base_job if tree is self._tree else validate(tree, Job, self.file, [Config])
        with errors.gather():
            if file := job.config if job and job.config.is_file() else _config_file(tree, self.file):
                config = resolve_config(self._read_config(file), file, overrides, [Job])
        if job and config:
            with errors.gather():
                placement = _place_on_fewest(config, job.resources)
            errors.add(*_job_errors(job, tree, self.file))
        errors.raise_any()
        assert job and config
        folder = output_folder(job) / job.name
        return Plan(job, config, RunFolder(folder), placement, self._is_local, JobRoot.at(folder), self._allocation)


def _place_on_fewest(config: Config, resources: Resources, engine: EngineSpec | None = None) -> Placement:
    """Returns the placement on the fewest nodes that the job may get.

    If `resources.nodes` is a range, every node count in it must have a valid placement, or this raises `BadInput`.
    """
    placements, platform = [], PLATFORMS[resources.accelerator]
    for count in range(resources.nodes, most_nodes(resources.nodes) + 1):
        try:
            placements.append(place(config, platform, count, resources.devices_per_node, engine))
        except BadInput as error:
            if isinstance(resources.nodes, NodeRange):
                note = f"if the job gets {count} nodes, which resources.nodes={resources.nodes} allows"
                raise BadInput(*(f"{message} ({note})" for message in error.errors)) from None
            raise
    return placements[0]


def _take_overrides(tree: Tree, file: Path, errors: ErrorCollector) -> list[Override]:
    """Removes the `set` section from one layer's tree, and returns its entries.

    The layers' `set` sections are applied in turn and not merged. One layer may write a key as `optim.lr`, and another
    as `optim: {lr: ...}`. A merge would keep both spellings, and lose track of which came later.
    """
    where = locate(tree, "set", file)
    entries: Any = tree.pop("set", None) or {}
    if not isinstance(entries, dict):
        errors.add(f"{where}: expected a mapping such as {{optim.lr: 1e-6}}")
        return []
    if len(entries) > MAX_OVERRIDES:
        errors.add(f"{where}: holds more than {MAX_OVERRIDES:,} keys; put them in a config file")
        return []
    return [(key, value) for key, value in entries.items() if isinstance(key, Scalar)]


def _config_file(tree: Tree, job_file: Path) -> Path | None:
    """Returns the config file that an unvalidated job names, or None if its `config` key is missing or invalid."""
    try:
        file = resolve_path(tree.get("config"))
    except ValueError:
        return None
    if not file.is_file():
        raise BadInput(f"{locate(tree, 'config', job_file)}: no such file: {file}")
    return file


def _job_errors(job: Job, tree: Tree, file: Path) -> list[str]:
    errors = [
        f"{locate(tree, f'env.{name}', file)}: looks like a secret, and would be written to the run's folder; "
        "export it before you submit instead"
        for name in refused_variables(job, output_folder(job) / job.name)
    ]
    # These folders become part of log paths, in which Slurm expands % and \, and of PYTHONPATH, which is split at
    # colons. The cache is used in that way only if the job has requirements.
    folders = {"output": output_folder(job), **({"cache": cache_folder(job)} if job.requirements else {})}
    for key, folder in folders.items():
        if invalid := next((char for char in str(folder) if char in "%\\:" or not char.isprintable()), None):
            character = invalid if invalid.isprintable() else "a control character"
            errors.append(
                f"{locate(tree, key, file)}: {str(folder)!r} holds {character}, which a batch job's paths can't "
                "contain; choose another folder"
            )
    if job.slurm.request != "gres" and (name := PLATFORMS[job.resources.accelerator].slurm_gres) not in (None, "gpu"):
        errors.append(f"{locate(tree, 'slurm.request', file)}: Slurm has no such option for {name} devices; use gres")
    if (job.slurm.warning_seconds or 0) >= job.resources.time * 60:
        errors.append(
            f"{locate(tree, 'slurm.warning_seconds', file)}: leaves no time to work in a limit of "
            f"{job.resources.time} minutes; lower it, or raise resources.time"
        )
    return errors
