"""Queries and requeues the running job through `scontrol`. On a node without `scontrol`, queries use `squeue`."""

from __future__ import annotations

import os
import re
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

PREEMPTED, TIME_LIMIT, NODE_FAILURE, REQUEUE, CANCEL = (
    "preempted",
    "time limit",
    "node failure",
    "requeued",
    "cancelled",
)
"""The reasons for which Slurm ends an attempt."""

SCONTROL_SECONDS = 20
REQUEUE_TRIES = 3
DEFAULT_KILL_WAIT_SECONDS = 30
ACTIVE_STATES = ("RUNNING", "SUSPENDED", "SIGNALING", "STOPPED", "RESIZING")
"""The states in which a job has started and Slurm has not begun to end it.

A job is SIGNALING while Slurm sends it a preemption warning.
"""

_CANCEL_NOTICE = re.compile(r"\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT \S+(.*)\*\*\*")
_NOTICE_CAUSES = {
    "PREEMPTION": PREEMPTED,
    "TIME LIMIT": TIME_LIMIT,
    "NODE FAILURE": NODE_FAILURE,
    "REQUEUE": REQUEUE,
}
_QUEUE_COLUMNS = {
    "JobState": "State",
    "Restarts": "RestartCnt",
    "PreemptTime": "PreemptTime",
    "TimeLimit": "TimeLimit",
    "RunTime": "TimeUsed",
    "Reason": "Reason",
}
_STATE_CAUSES = {"PREEMPTED": PREEMPTED, "TIMEOUT": TIME_LIMIT, "NODE_FAIL": NODE_FAILURE}


@dataclass(frozen=True)
class SlurmState:
    """What Slurm is doing to the job."""

    cause: str | None = None
    is_killing: bool = False
    """Whether Slurm is ending the job, so that KILL follows within KillWait."""
    is_requeued: bool = False
    """Whether Slurm has already requeued the job."""


def read_slurm_state(job: dict[str, str], restarts: int, notice: str | None, previous: SlurmState) -> SlurmState:
    """Returns what Slurm is doing to the job, judging by its fields and by slurmstepd's cancellation notice.

    `job` holds the fields of `scontrol show job`, and is empty if that command failed. `restarts` is the job's restart
    count when this attempt began. `notice` is the end of the "CANCELLED AT" line that slurmstepd logs with its TERM,
    such as " DUE TO PREEMPTION ". The notice is needed because the job's fields look the same in three cases: after a
    preemption without grace time, after a node failure, and after `scontrol requeue`. `previous` is the result of the
    previous call.
    """
    notice_cause = next((cause for phrase, cause in _NOTICE_CAUSES.items() if phrase in (notice or "")), None)
    was_preempted = job.get("PreemptTime", "None") != "None"
    if int(job.get("Restarts", restarts)) > restarts:
        return SlurmState(notice_cause or REQUEUE, is_killing=True, is_requeued=True)
    if job.get("JobState") in ACTIVE_STATES:
        return SlurmState(PREEMPTED if was_preempted else None)
    if not job and not notice_cause:
        # Slurm logs the same notice for `scancel` and for the start of a preemption's grace time. Without the job's
        # fields the cause is only a guess, so `is_killing` stays False and the caller asks again.
        return SlurmState(previous.cause or (None if notice is None else CANCEL))
    state_cause = TIME_LIMIT if job.get("Reason") == "TimeLimit" else _STATE_CAUSES.get(job.get("JobState", ""))
    default_cause = PREEMPTED if was_preempted and notice is None else CANCEL
    return SlurmState(notice_cause or state_cause or default_cause, is_killing=True)


class SlurmJob:
    """The Slurm job that this attempt runs in. `output` is the file to which slurmstepd logs."""

    def __init__(self, job_id: str, restarts: int, output: Path) -> None:
        self.job_id, self._restarts, self._output = job_id, restarts, output
        # Earlier attempts wrote to the same file, and their "CANCELLED AT" lines must be skipped.
        self._output_start = output.stat().st_size if output.exists() else 0
        self.last_state = SlurmState()

    def slurm_state(self) -> SlurmState:
        job = self._fields()
        try:
            notices = _CANCEL_NOTICE.findall(self._output.read_bytes()[self._output_start :].decode(errors="replace"))
        except OSError:
            notices = []
        self.last_state = read_slurm_state(job, self._restarts, notices[-1] if notices else None, self.last_state)
        return self.last_state

    def seconds_left(self) -> float | None:
        return seconds_left(self._fields())

    def can_requeue(self) -> bool:
        return job_fields(self.job_id).get("Requeue") == "1"

    def _fields(self) -> dict[str, str]:
        return job_fields(self.job_id) or _queue_fields(self.job_id)

    def kill_wait_seconds(self) -> int:
        """Returns the cluster's KillWait: the time between Slurm's TERM and its KILL."""
        match = re.search(r"^KillWait\s*= (\d+)", scontrol("show", "config")[1], re.MULTILINE)
        return int(match[1]) if match else DEFAULT_KILL_WAIT_SECONDS

    def requeue(self) -> str | None:
        """Requeues the job. Returns None on success, and otherwise scontrol's error message."""
        for _ in range(REQUEUE_TRIES):
            succeeded, output = scontrol("requeue", self.job_id)
            # scontrol fails if Slurm has already requeued the job in the meantime. That case counts as a success.
            if succeeded or self.slurm_state().is_requeued:
                return None
            time.sleep(1)
        return output.strip()


def update_job(job_id: str, setting: str) -> str | None:
    """Changes a setting of a pending job. Returns None on success, and otherwise scontrol's message."""
    succeeded, output = scontrol("update", f"JobId={job_id}", setting)
    return None if succeeded else output.strip()


def is_in_queue(job_id: str) -> bool:
    """Returns whether the job is still in the queue. If Slurm doesn't answer, the job is assumed to be there."""
    succeeded, output = run_client("squeue", "--noheader", "--all", "--format=%i", f"--jobs={job_id}")
    return bool(output.strip()) if succeeded else "Invalid job id" not in output


def _queue_fields(job_id: str) -> dict[str, str]:
    """Reads the job's fields with `squeue`, and returns them under the names that `scontrol show job` uses."""
    columns = ",".join(f"{column}:|" for column in _QUEUE_COLUMNS.values())
    succeeded, output = run_client("squeue", "--noheader", "--states=all", f"--Format={columns}", f"--jobs={job_id}")
    values = [value.strip().replace("N/A", "None") for value in output.split("|")[:-1]]
    return dict(zip(_QUEUE_COLUMNS, values)) if succeeded else {}  # noqa: B905


def job_fields(job_id: str) -> dict[str, str]:
    """Returns the fields of `scontrol show job`. They are empty if Slurm doesn't answer or doesn't know the job."""
    succeeded, output = scontrol("show", "job", "--oneliner", job_id)
    return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", output))) if succeeded else {}


def seconds_left(job: dict[str, str]) -> int | None:
    """Returns the time until the job's limit, or None if its fields give no limit."""
    limit, used = parse_seconds(job.get("TimeLimit", "")), parse_seconds(job.get("RunTime", ""))
    return None if limit is None or used is None else limit - used


def scontrol(*arguments: str) -> tuple[bool, str]:
    return run_client("scontrol", *arguments)


def run_client(program: str, *arguments: str) -> tuple[bool, str]:
    """Runs one of Slurm's commands, and returns whether it succeeded, and its output or error message."""
    try:
        reply = subprocess.run(
            [program, *arguments], capture_output=True, env=unfiltered_environment(program), timeout=SCONTROL_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return False, str(error)
    return reply.returncode == 0, (reply.stderr if reply.returncode else reply.stdout).decode(errors="replace")


def unfiltered_environment(program: str) -> dict[str, str]:
    """Returns the environment without the variables that set default options for the Slurm command `program`.

    Variables such as SQUEUE_PARTITION act as filters, and could hide jobs.
    """
    hidden = (f"{program.upper()}_", "SLURM_CLUSTERS")
    return {name: value for name, value in os.environ.items() if not name.startswith(hidden)}


def cluster_flags(cluster: str | None) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def parse_seconds(text: str) -> int | None:
    """Parses a Slurm duration, `[[DAYS-]HOURS:]MINUTES:SECONDS`. Returns None for anything else, such as UNLIMITED."""
    match = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text)
    if not match:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
