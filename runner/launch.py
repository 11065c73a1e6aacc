"""What a submission leaves in the run's folder for the nodes, and for later commands.

The supervisor imports this on the host, so it needs only the standard library of Python 3.9.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path

from trainer.run_folder import RunFolder, read_json, write_json


def frozen_folder(run: RunFolder) -> Path:
    return run.path / "frozen"


def own_code(run: RunFolder) -> Path:
    return frozen_folder(run) / "baton"


def host_libraries(run: RunFolder) -> Path:
    """submitit and what it imports, for the supervisor alone."""
    return frozen_folder(run) / "host"


def job_file(run: RunFolder) -> Path:
    return run.path / "job.yaml"


def batch_logs(run: RunFolder) -> Path:
    """submitit's folder: the batch script, and what was printed before a supervisor took over."""
    return run.logs / "batch"


@dataclass(frozen=True)
class Launch:
    """What every attempt of a submission does."""

    is_local: bool
    python: str
    accelerator: str
    nodes: int
    devices_per_node: int
    cpus_per_node: int
    megabytes_per_node: int
    needs_ray: bool
    interface: str | None
    join_seconds: float
    ray_token: bool
    variables: dict[str, str | None]
    cache_variables: list[str]
    """Each gets a private, node-local folder, unless the user has set it."""
    limit_seconds: int
    warning_seconds: int
    stall_seconds: float
    max_fruitless_attempts: int
    max_device_hours: float | None

    @classmethod
    def read(cls, run: RunFolder) -> Launch:
        return cls(**read_json(frozen_folder(run) / "launch.json"))

    def write(self, run: RunFolder) -> None:
        write_json(frozen_folder(run) / "launch.json", asdict(self))

    def node_command(self, run: RunFolder, attempt: str, rank: str, names: str) -> list[str]:
        return [self.python, "-u", "-m", "runner.node", str(run.path), attempt, rank, names]

    def trainer_command(self, run: RunFolder, attempt_folder: str, ray_address: str | None) -> list[str]:
        return [
            *(self.python, "-u", "-m", "trainer", "train", str(run.config_file), f"--run-dir={run.path}"),
            *(
                f"--accelerator={self.accelerator}",
                f"--nodes={self.nodes}",
                f"--devices={self.devices_per_node}",
            ),
            f"--attempt-dir={attempt_folder}",
            *([f"--ray-address={ray_address}"] if ray_address else []),
        ]

    def scratch_variables(self, scratch: str) -> dict[str, str]:
        return {name: f"{scratch}/cache/{name.lower()}" for name in self.cache_variables}


@dataclass(frozen=True)
class Submission:
    """The job that carries the run now. Only the login node writes this."""

    is_local: bool
    host: str
    time: float
    first_attempt: int
    job_id: str | None = None
    """None while `sbatch` runs, and if it failed. Without Slurm, the id of a process."""
    is_cancelled: bool = False

    @classmethod
    def read(cls, run: RunFolder) -> Submission | None:
        file = run.path / "submission.json"
        return cls(**read_json(file)) if file.is_file() else None

    def write(self, run: RunFolder) -> None:
        write_json(run.path / "submission.json", asdict(self))
