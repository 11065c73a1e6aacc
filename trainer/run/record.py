"""The schema of `run.json`. Its key names are the stored format, so they must not be renamed.

The supervisor imports this on the host, so it needs only the standard library of Python 3.9.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, TypedDict

from trainer.run.stored import NUMBER, OPTIONAL_TEXT, DamagedFile, require_types


class ChangeEntry(TypedDict):
    """The settings or inputs that were changed in the middle of a run, with `--accept-changes` or `--from`."""

    step: int
    time: float
    changes: list[str]


class AttemptEntry(TypedDict):
    """One start of the run on its nodes."""

    number: int
    job_id: str
    nodes: list[str]
    devices: int
    started: float
    start_checkpoint: str | None
    start_step: int
    ended: float | None
    cause: str | None
    outcome: str | None
    message: str
    is_fruitful: bool
    """Whether the attempt made progress."""


class _RequiredKeys(TypedDict):
    format: int
    id: str
    name: str
    created: float
    versions: dict[str, str]
    """The versions of the main packages on the machine from which the run was last submitted."""
    identity: dict[str, Any]
    """The settings that affect the result, by dotted key, with each file described by a hash of its contents."""
    changes: list[ChangeEntry]
    attempts: list[AttemptEntry]


class RunRecord(_RequiredKeys, total=False):
    """The contents of `run.json`. The keys below are optional. Except for `date`, only the runner writes them."""

    date: str
    """The date that chat templates use as today's, as YYYY-MM-DD. Only the runs of release 0.1.0 lack it."""
    steps: int
    code: dict[str, str]
    """A digest of each file of the user's code."""
    origins: dict[str, str]
    """Maps the path of each user file in the run's snapshot to the path that it was copied from."""
    sweep: str
    """The name of the sweep that the run belongs to."""
    after: str
    """The folder of the run that must finish first."""
    successors: list[str]
    """The Slurm jobs that continued the run, at a site where a job can't be requeued."""
    branched_from: str
    """The checkpoint that `--from` named."""
    is_baseline: bool
    """Whether the folder holds only evaluations of a model, from `eval --model`, and no training."""
    command: list[str]
    """The job's command. This key and the two below exist only for an `eval`, `export`, `exec` or `doctor` job."""
    result: str | None
    """The path that is shown to the user when the job has finished."""
    checkpoint: str | None
    """The checkpoint that the job reads. If the job reads several, this is the last."""


_RECORD_TYPES = {
    **{"id": str, "identity": dict, "changes": list, "attempts": list},
    **{"steps": (int, type(None)), "after": OPTIONAL_TEXT, "successors": (list, type(None))},
    **dict.fromkeys(("code", "origins"), (dict, type(None))),
}
_ATTEMPT_TYPES = {
    **{"number": int, "job_id": str, "nodes": list, "devices": int, "started": NUMBER, "start_step": int},
    **{"ended": (*NUMBER, type(None)), "cause": OPTIONAL_TEXT, "outcome": OPTIONAL_TEXT, "message": str},
}


def require_intact(file: Path, record: Any) -> None:
    """Raises `DamagedFile` if the record lacks a key that commands rely on, or has a value of the wrong type."""
    require_types(file, record, _RECORD_TYPES)
    for change in record["changes"]:
        require_types(file, change, {"step": int, "changes": list})
    for attempt in record["attempts"]:
        require_types(file, attempt, _ATTEMPT_TYPES)
        if not {"start_checkpoint"} <= attempt.keys() <= AttemptEntry.__annotations__.keys():
            raise DamagedFile(file, f"is damaged (attempt {attempt['number']} has the wrong keys)")
