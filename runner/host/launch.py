"""The files that a submission writes into the run's folder, for the nodes and for later commands to read."""

from __future__ import annotations

import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

from runner.host.container import PODMAN, PYXIS, Container
from trainer.run.folder import RunFolder
from trainer.run.stored import NUMBER, OPTIONAL_TEXT, DamagedFile, read_object, require_types
from trainer.system.files import write_json

SWEEP_RECORD = "sweep.json"
CACHE_FOLDER = "cache"
"""The subfolder of a node's scratch folder that holds the compile caches."""


def frozen_folder(run: RunFolder) -> Path:
    """Returns the folder of the run's snapshot: the copies of code, data and settings that its jobs run from."""
    return run.path / "frozen"


def job_file(run: RunFolder) -> Path:
    return run.path / "job.yaml"


def root_folder(run: RunFolder) -> Path:
    """Returns the sweep's folder if the run is a sweep point, and otherwise the run's folder."""
    return run.path.parent if os.path.isfile(run.path.parent / SWEEP_RECORD) else run.path  # noqa: PTH113


def batch_logs(root: Path) -> Path:
    """Returns submitit's folder. It holds the batch script, and what a job prints before its supervisor starts."""
    return root / "logs" / "batch"


@dataclass(frozen=True)
class JobRoot:
    """The folders that hold a job's batch logs and snapshot. All points of a sweep share them."""

    path: Path
    frozen: Path
    """The folder that holds the snapshot of the user's code and data."""
    release: Path
    """The folder that holds the snapshot of Baton."""

    @classmethod
    def at(cls, path: Path) -> JobRoot:
        return cls(path, path / "frozen", path / "frozen")

    @property
    def baton_code(self) -> Path:
        """The folder from which the job imports Baton's packages."""
        return self.release / "baton"

    @property
    def host_libraries(self) -> Path:
        """The folder with a copy of submitit and its dependencies, which only the supervisor uses."""
        return self.release / "host"


@dataclass(frozen=True)
class Command:
    """The command that an auxiliary job runs instead of training."""

    words: list[str]
    """The command's argv."""
    folder: str
    """The command's working directory."""
    output_file: str | None = None
    """Unused, but stored in the launch files of earlier releases."""
    replaces_train: bool = False
    """Whether `words` is a trainer subcommand that runs in place of `train`, with Ray and on all nodes."""
    is_resumable: bool = False
    """Whether the command saves its progress and sends heartbeats, so that it is retried like a training run."""
    follows_job: str | None = None
    """For a validation job, the id of the training run's Slurm job.

    The validation job has an `after` dependency on the training job. Each requeue sets that dependency again.
    """


@dataclass(frozen=True)
class Launch:
    """The settings that every attempt of a submission starts from. They are stored in `frozen/launch.json`."""

    is_local: bool
    python: str
    """The Python that runs the trainer. If the job has a container, this is the image's Python."""
    accelerator: str
    nodes: int
    """The fewest nodes that the job may get."""
    devices_per_node: int
    cpus_per_node: int
    megabytes_per_node: int
    needs_ray: bool
    interface: str | None
    join_seconds: float
    """How long the nodes have to join the Ray cluster."""
    ray_token: bool
    """Whether Ray's token authentication is on."""
    variables: dict[str, str | None]
    """The environment variables to set on each node, where None means unset."""
    cache_variables: list[str]
    """The names of the variables that locate compile caches. Each defaults to a private, node-local folder."""
    limit_seconds: int
    """The time limit of one attempt."""
    warning_seconds: int
    """How long before the time limit the trainer is asked to stop."""
    stall_seconds: float
    """How long the trainer may make no progress before the attempt is ended."""
    max_fruitless_attempts: int
    """The number of attempts in a row without progress after which the run fails."""
    max_device_hours: float | None
    host_libraries: str
    """The folder with the supervisor's copy of submitit and its dependencies."""
    step_nodes: list[str] | None = None
    """The nodes that the run uses, if it runs inside the user's `salloc` allocation."""
    after: str | None = None
    """The folder of the run that must finish before this one starts."""
    command: Command | None = None
    """The command of an auxiliary job, or None for training."""
    container: Container | None = None
    setup_scripts: list[str] = field(default_factory=list)
    """The accelerator vendor's scripts that are sourced on each node."""
    python_path: list[str] = field(default_factory=list)
    """The folders to put on `PYTHONPATH`: the snapshot of Baton, and the job's installed requirements."""
    mask_variable: str | None = None
    """The name of the environment variable that lists the visible devices. Its value comes from the node."""
    is_exclusive: bool = False
    """Whether the job asked for whole nodes."""

    @property
    def is_resumable(self) -> bool:
        return self.command is None or self.command.is_resumable

    @property
    def is_detached(self) -> bool:
        """Whether the container's processes run outside the supervisor's process tree.

        Under pyxis they belong to a nested job step, and under podman to podman's monitor process.
        """
        return self.container is not None and self.container.runtime in (PYXIS, PODMAN)

    @classmethod
    def read(cls, run: RunFolder) -> Launch:
        file = frozen_folder(run) / "launch.json"
        fields, parts = read_object(file), {"command": Command, "container": Container}
        try:
            return cls(**fields | {key: kind(**fields[key]) for key, kind in parts.items() if fields.get(key)})
        except TypeError:
            raise DamagedFile(file, "is damaged (it has the wrong keys)") from None

    def write(self, run: RunFolder) -> None:
        frozen_folder(run).mkdir(exist_ok=True)
        write_json(frozen_folder(run) / "launch.json", asdict(self))

    def user_python_path(self) -> str | None:
        """Returns the supervisor's `PYTHONPATH` without the folders that the batch script has added."""
        added = (self.host_libraries, *self.python_path)
        entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        return os.pathsep.join(entry for entry in entries if entry not in added) or None

    def node_command(self, run: RunFolder, attempt: str, rank: str, node_names: str) -> list[str]:
        return [self.python, "-u", "-m", "runner.node", str(run.path), attempt, rank, node_names]

    def trainer_command(self, run: RunFolder, attempt_folder: str, ray_address: str | None) -> list[str]:
        subcommand = self.command.words if self.command else ["train"]
        return [
            *(self.python, "-u", "-m", "trainer", *subcommand, str(run.config_file), f"--run-dir={run.path}"),
            *(f"--accelerator={self.accelerator}", f"--nodes={self.nodes}", f"--devices={self.devices_per_node}"),
            f"--attempt-dir={attempt_folder}",
            *([f"--ray-address={ray_address}"] if ray_address else []),
        ]

    def scratch_variables(self, scratch: str) -> dict[str, str]:
        """Returns the default value of each cache variable: a folder inside the node's scratch folder."""
        return {name: f"{scratch}/{CACHE_FOLDER}/{name.lower()}" for name in self.cache_variables}


@dataclass(frozen=True)
class Submission:
    """The record of a run's latest submission, as a Slurm job or a local process. Only the login node writes it."""

    is_local: bool
    host: str
    """The machine from which the run was submitted."""
    time: float
    first_attempt: int
    """The number of this submission's first attempt. Lower numbers belong to earlier submissions."""
    job_id: str | None = None
    """The Slurm job id, or the process id of a local run. It stays None until the job has been queued or started."""
    is_cancelled: bool = False
    submitter: int | None = None
    """The id of the submitting process. It is reset to None once that process has queued or started the job."""
    allocation: str | None = None
    """The job id of the user's `salloc` allocation, if the run is inside one."""
    cluster: str | None = None
    """The Slurm cluster that the job id belongs to. None means the default cluster of the submitting machine."""

    @classmethod
    def read(cls, run: RunFolder) -> Submission | None:
        """Returns the run's submission, or None if it has none. Raises `DamagedFile` if the file is unusable."""
        file = run.path / "submission.json"
        # Unlike `Path.is_file`, `os.path.isfile` doesn't raise if the user lacks permission to enter the folder.
        if not os.path.isfile(file) and not run.is_inaccessible():  # noqa: PTH113
            return None
        fields = read_object(file)
        types = {"time": NUMBER, "first_attempt": int, "job_id": OPTIONAL_TEXT, "submitter": (int, type(None))}
        require_types(file, fields, types)
        if not re.fullmatch(r"\d+(_\d+)?", fields.get("job_id") or "0"):
            raise DamagedFile(file, "is damaged (`job_id` is invalid)")
        try:
            return cls(**fields)
        except TypeError:
            raise DamagedFile(file, "is damaged (it has the wrong keys)") from None

    @classmethod
    def of(cls, run: RunFolder) -> Submission:
        """Returns the submission of a run that is known to have one."""
        submission = cls.read(run)
        assert submission is not None
        return submission

    def write(self, run: RunFolder) -> None:
        # An unset `cluster` is left out, because a running job may use Baton 0.1.0, which rejects unknown keys.
        fields = {key: value for key, value in asdict(self).items() if key != "cluster" or value}
        write_json(run.path / "submission.json", fields)
