"""Queues a Slurm job for a run that has already been submitted, either from a compute node or from the login node.

This is needed for successor jobs, and for runs that wait in a backlog. Three records make it possible:

    BatchJob    the settings of one batch script, which `submit` stores in a file
    Ticket      what is needed to queue a job for one run: the run's path, its submission and the `BatchJob` file
    LaterJobs   the ids of the jobs that were queued from a run's ticket
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import submitit

from runner.host.launch import Submission
from runner.host.scontrol import cluster_flags, run_client
from trainer.errors import BadInput
from trainer.run.folder import RunFolder
from trainer.run.stored import read_object
from trainer.system.files import write_json

CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
"""The variables that `sbatch` needs to reach the cluster.

The other SLURM_ variables are hidden from `sbatch`, because they describe the running job and not the new one.
"""
LIMIT_PHRASE = "SubmitJob"
"""A substring of the name of every Slurm limit on submitted jobs, such as QOSMaxSubmitJobPerUserLimit."""
FIRST_JOB_OPTIONS = ("dependency", "hold", "begin")
"""The `sbatch` options that delay a job's start. A job that is queued from a compute node doesn't get them, because a
job of the same submission, or of the `--after` run's parent, has already started by then."""

EntryPoint = Callable[[str, "dict[str, Any] | None"], None]
"""The type of `supervisor.supervise`. Callers pass that function in, because importing it here would be circular."""


class Refused(BadInput):
    """The error raised when `sbatch` rejects a job."""

    @classmethod
    def of(cls, error: Exception) -> Refused:
        lines = [line for line in str(error).splitlines() if line.startswith("sbatch:")]
        return cls(f"Slurm refused the job: {' '.join(lines) or str(error).strip()}")

    @property
    def is_limit(self) -> bool:
        """Whether the job was rejected because of a limit on the number of submitted jobs."""
        return LIMIT_PHRASE in str(self)


@dataclass(frozen=True)
class BatchJob:
    """The settings from which submitit writes a batch script."""

    folder: str
    python: str
    parameters: dict[str, Any]
    owner: str
    """The folder of the run or sweep that the job belongs to. The job uses the backlog in that folder."""
    max_parallel: int | None
    working_folder: str
    """The folder that the user submitted from. The `setup` commands run there."""

    @classmethod
    def read(cls, file: str) -> BatchJob:
        return cls(**read_object(Path(file)))

    @property
    def cluster(self) -> str | None:
        cluster: str | None = self.parameters["additional_parameters"].get("clusters")
        return cluster

    def parameters_with(self, dependencies: Sequence[str], is_on_node: bool = False) -> dict[str, Any]:
        options = self.parameters["additional_parameters"]
        options = {key: value for key, value in options.items() if not (is_on_node and key in FIRST_JOB_OPTIONS)}
        if dependencies:
            options["dependency"] = ",".join(map(str, filter(None, [options.get("dependency"), *dependencies])))
        return {**self.parameters, "additional_parameters": options}

    def cancel(self, job_id: str) -> None:
        run_client("scancel", *cluster_flags(self.cluster), job_id)

    def unlaned_jobs(self) -> list[str]:
        """Returns the ids of the jobs and arrays that `submit` queued for `owner`, and that are still in Slurm's queue.

        They are recognised by their names. This leaves out the jobs that were queued from tickets, because under
        `max_parallel` those are named `OWNER.lane-N` (see `Ticket.queue`).
        """
        names = {Path(self.owner).name, self.parameters["job_name"]}
        flags = ("--noheader", "--all", "--me", "--format=%F|%j|%o")
        lines = run_client("squeue", *cluster_flags(self.cluster), *flags)[1].splitlines()
        rows = (line.split("|", 2) for line in lines if line.count("|") >= 2)
        return sorted({job for job, name, script in rows if name in names and Path(script).is_relative_to(self.owner)})


@dataclass(frozen=True)
class LaterJobs:
    """The jobs that were queued with a run's ticket, oldest first. They are stored in `jobs.json`."""

    submitted: float
    """The time of the submission that these jobs belong to."""
    job_ids: list[str] = field(default_factory=list)
    waits_in: str | None = None
    """If the run is waiting in a backlog, the folder of the run or sweep that owns that backlog."""
    refusal: str = ""
    """The last error from `sbatch` for the waiting run, not counting errors about the limit on submitted jobs."""

    @classmethod
    def read(cls, run: RunFolder, submitted: float) -> LaterJobs:
        with contextlib.suppress(BadInput, TypeError):
            if (jobs := cls(**read_object(run.path / "jobs.json"))).submitted == submitted:
                return jobs
        return cls(submitted)

    def write(self, run: RunFolder) -> None:
        write_json(run.path / "jobs.json", asdict(self))

    def with_first_job(self, job_id: str | None) -> list[str]:
        """Returns the ids of all the submission's jobs, oldest first, given the id of its first job."""
        return [job_id, *self.job_ids] if job_id and job_id not in self.job_ids else self.job_ids


def job_ids_of(run: RunFolder, submission: Submission) -> list[str]:
    """Returns the ids of all jobs of a submission, oldest first."""
    return LaterJobs.read(run, submission.time).with_first_job(submission.job_id)


@dataclass(frozen=True)
class Ticket:
    """The information that is needed to queue a job for a run. It is valid for one submission of that run."""

    run_path: str
    submitted: float
    """The time of the submission, which serves as the submission's id."""
    batch_file: str
    """The path of the JSON file that holds the `BatchJob`."""
    position: int
    """The run's index among the runs that were submitted together."""
    after_job: str | None = None
    """With `--after`, the id of the parent run's job. This run's first job has a Slurm dependency on that id."""

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.run_path))

    @property
    def later_jobs(self) -> LaterJobs:
        return LaterJobs.read(self.run, self.submitted)

    def is_valid(self) -> bool:
        """Returns False once the run has been cancelled, submitted again or removed."""
        with contextlib.suppress(BadInput):
            submission = Submission.read(self.run)
            return bool(submission and submission.time == self.submitted and not submission.is_cancelled)
        return False

    def queue(self, entry: EntryPoint, dependencies: Sequence[str] = (), is_on_node: bool = True) -> str:
        """Queues a job for the run and returns its id, or raises `Refused`.

        Slurm can throttle only the tasks of one array, and this job is in no array. To enforce `max_parallel`, the job
        gets one of `max_parallel` job names, called lanes, and `--dependency=singleton`. Slurm then runs only one job
        of each name at a time. The job also waits until the arrays that `submit` queued have ended.
        """
        batch = BatchJob.read(self.batch_file)
        if batch.max_parallel:
            dependencies = [*dependencies, "singleton", *(f"afterany:{job}" for job in batch.unlaned_jobs())]
        parameters = batch.parameters_with(dependencies, is_on_node)
        if batch.max_parallel:
            parameters["job_name"] = f"{Path(batch.owner).name}.lane-{self.position % batch.max_parallel + 1}"
        try:
            executor = submitit.SlurmExecutor(batch.folder, python=batch.python)
            executor.update_parameters(**parameters)
            with _as_on_login_node(batch.working_folder):
                job_id = str(executor.submit(entry, self.run_path, asdict(self)).job_id)
        except (OSError, RuntimeError) as error:
            raise Refused.of(error) from None
        try:
            LaterJobs(self.submitted, [*self.later_jobs.job_ids, job_id]).write(self.run)
        except OSError as error:
            batch.cancel(job_id)
            raise Refused(f"the id of job {job_id} could not be recorded: {error}") from None
        # `baton cancel` first marks the submission as cancelled, and then reads the job ids. This code first writes the
        # job id, and then reads the mark. So if the two race, at least one of them cancels the new job.
        if not self.is_valid():
            batch.cancel(job_id)
        return job_id

    def mark_waiting(self, owner: str | None, refusal: str = "") -> None:
        """Records that the run waits in the backlog of `owner`, or in no backlog if `owner` is None."""
        replace(self.later_jobs, waits_in=owner, refusal=refusal).write(self.run)


def ticket_name(run: RunFolder) -> str:
    """Returns the file name for the run's ticket, which is a hash of the run's path."""
    return hashlib.sha256(os.fsencode(run.path.resolve())).hexdigest()[:16]


@contextlib.contextmanager
def _as_on_login_node(working_folder: str) -> Iterator[None]:
    """Hides the variables of the running job from `sbatch`, and goes to the folder that the user submitted from."""
    names = (*CLUSTER_VARIABLES, "SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS")
    kept, folder = {name: os.environ[name] for name in names if name in os.environ}, Path.cwd()
    with submitit.helpers.clean_env():
        os.environ.update(kept)
        with contextlib.suppress(OSError):
            os.chdir(working_folder)
        try:
            yield
        finally:
            os.chdir(folder)
