"""Estimates whether a job can save a full checkpoint in the time that Slurm gives it before killing it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from runner.host.scontrol import DEFAULT_KILL_WAIT_SECONDS, cluster_flags, scontrol
from runner.job.plan import Plan, has_slurm, output_folder
from runner.runs.registry import AUX_JOBS_FOLDER
from trainer.errors import BadInput
from trainer.run.doctor_findings import WriteSpeed
from trainer.run.folder import RunFolder
from trainer.system.files import list_folder

DOCTOR_RUN = "doctor"
ASSUMED_BYTES_PER_SECOND = 1e9
"""The write speed that is assumed for the storage until `doctor` has measured it."""
RANK_BYTES_PER_SECOND = 1e9
"""The approximate speed at which one rank copies its shard to the host. It also caps one rank's write speed."""
OVERHEAD_SECONDS = 4
"""The time to finish the current micro-batch and to record the attempt."""

SlurmKeys = dict[str, str]
"""Slurm settings by name, as `scontrol show` prints them."""


@dataclass(frozen=True)
class SaveEstimate:
    """How long a checkpoint takes to save, and how much time the job has for that when it is stopped."""

    bytes: int
    seconds: float
    storage: str
    """A phrase that gives the storage's write speed, and whether it was measured or assumed."""
    time_limit_seconds: int
    """The time between the warning signal and the time limit."""
    preemption_seconds: int | None
    """The time from a preemption until Slurm kills the job. None if jobs aren't preempted, or Slurm can't be asked."""

    def __str__(self) -> str:
        return f"a checkpoint of {self.bytes / 1e9:.3g} GB takes about {self.seconds:.0f} s to save, {self.storage}"

    def describe_windows(self) -> str:
        """Returns a phrase that says how long the job has to save before the time limit and after a preemption."""
        preemption = "" if self.preemption_seconds is None else f", and a preemption leaves {self.preemption_seconds} s"
        return f"the time limit leaves {self.time_limit_seconds} s{preemption}"


def estimate_save(plan: Plan, checkpoint_bytes: int) -> SaveEstimate:
    """Estimates the time to copy a checkpoint to the host and write it.

    The write runs at the ranks' combined speed or at the storage's speed, whichever is lower.
    """
    ranks, nodes = len(plan.placement.learner), len({device.node for device in plan.placement.learner})
    rate, source = ASSUMED_BYTES_PER_SECOND, "that Baton assumes until `doctor` has run"
    if measured := _last_write_speed(RunFolder(output_folder(plan.job) / DOCTOR_RUN)):
        # The measured speed is scaled down if this job has fewer nodes than `doctor` used. It is never scaled up, since
        # all nodes share the same storage servers.
        rate, source = measured.bytes_per_second * min(nodes / measured.nodes, 1), "that `doctor` measured"
    rank_seconds = checkpoint_bytes / ranks / RANK_BYTES_PER_SECOND
    seconds = OVERHEAD_SECONDS + rank_seconds + max(rank_seconds, checkpoint_bytes / rate)
    window = _shortest_preemption(plan.partition, plan.cluster) if has_slurm() else None
    return SaveEstimate(
        checkpoint_bytes, seconds, f"at the {rate / 1e9:.2g} GB/s {source}", plan.warning_seconds, window
    )


def save_warnings(plan: Plan, save: SaveEstimate) -> Iterator[str]:
    """Yields a warning if the time limit leaves too little time to save, and another if a preemption does."""
    if save.seconds > save.time_limit_seconds:
        yield (
            f"warning: {save}, but the job stops only {save.time_limit_seconds} s before its time limit. Raise "
            f"slurm.warning_seconds to {round(1.5 * save.seconds)}."
        )
    is_saved_each_step = plan.config.checkpoint.every_steps == 1
    if save.preemption_seconds is not None and save.seconds > save.preemption_seconds and not is_saved_each_step:
        yield (
            f"warning: {save}, but a preemption may leave only {save.preemption_seconds} s. The run then goes back to "
            "its last checkpoint. To lose less, lower checkpoint.every_minutes or set checkpoint.every_steps=1; or "
            f"ask the administrators for a GraceTime of {round(1.5 * save.seconds)}."
        )


def read_partitions(names: str | None, cluster: str | None) -> tuple[SlurmKeys, list[SlurmKeys]]:
    """Returns the cluster-wide Slurm settings, and the settings of each named partition or of the default one."""
    succeeded, output = scontrol(*cluster_flags(cluster), "show", "config")
    if not succeeded:
        raise BadInput(f"scontrol says: {output.strip()}")
    lines = scontrol(*cluster_flags(cluster), "show", "partition", "--oneliner")[1].splitlines()
    partitions = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]
    wanted = names.split(",") if names else None
    chosen = [p for p in partitions if (p.get("PartitionName") in wanted if wanted else p.get("Default") == "YES")]
    return dict(re.findall(r"^(\w+)\s*= (.*)$", output, re.MULTILINE)), chosen or [{}]


@dataclass(frozen=True)
class Preemption:
    """What Slurm does to a preempted job of one partition."""

    modes: list[str]
    grace_seconds: int
    kill_wait_seconds: int
    is_by_qos: bool
    """Whether the QOS sets the preemption mode and the grace time. `scontrol` can't show a QOS's settings."""

    @classmethod
    def read(cls, settings: SlurmKeys, partition: SlurmKeys) -> "Preemption | None":
        """Returns the partition's preemption settings, or None if preemption never ends a job there."""
        kill_wait = int(settings.get("KillWait", str(DEFAULT_KILL_WAIT_SECONDS)).split()[0])
        modes = partition.get("PreemptMode", settings.get("PreemptMode", "OFF")).split(",")
        if settings.get("PreemptType") == "preempt/qos":
            return cls(modes, 0, kill_wait, is_by_qos=True)
        if settings.get("PreemptType") != "preempt/partition_prio" or not {"REQUEUE", "CANCEL"} & set(modes):
            return None
        return cls(modes, int(partition.get("GraceTime", 0)), kill_wait, is_by_qos=False)

    @property
    def seconds_to_save(self) -> int:
        return self.grace_seconds + self.kill_wait_seconds


def _shortest_preemption(partitions: str | None, cluster: str | None) -> int | None:
    """Returns how many seconds a preempted job has for saving, in the partition where that time is shortest.

    Returns None if none of the partitions preempts jobs, or if Slurm can't be asked.
    """
    try:
        settings, chosen = read_partitions(partitions, cluster)
    except BadInput:
        return None
    found = (Preemption.read(settings, partition) for partition in chosen)
    return min((preemption.seconds_to_save for preemption in found if preemption), default=None)


def _last_write_speed(doctor: RunFolder) -> WriteSpeed | None:
    speeds = (WriteSpeed.read(RunFolder(folder)) for folder in list_folder(doctor.path / AUX_JOBS_FOLDER))
    return max(filter(None, speeds), key=lambda speed: speed.time, default=None)
