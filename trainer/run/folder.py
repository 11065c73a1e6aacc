"""The layout of a run's folder, through which the runner and the trainer communicate.

The supervisor imports this on the host, so it needs only the standard library of Python 3.9.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.errors import CRASH, BadInput
from trainer.run.record import RunRecord, require_intact
from trainer.run.stored import NUMBER, DamagedFile, read_object, require_types
from trainer.system.disk import Reserve
from trainer.system.files import list_folder, read_json, write_json

FORMAT = 1
"""The format version of run folders and checkpoints."""
TOKEN_CACHE_VARIABLE = "BATON_TOKEN_CACHE"
"""The environment variable that names a folder of tokenized data to use in place of the run's `token_cache`."""
SUPERVISOR_FOLDER_VARIABLE = "BATON_SUPERVISOR_DIR"
"""The environment variable that names a node-local folder, shared by the supervisor and its node's processes."""

_CHECKPOINT_NAME = re.compile(r"step-(\d{6,})(?:-(\d+))?")
_SELECTION = re.compile(r"(\d+|best|last|all)(,(\d+|best|last|all))*")
_TAIL_BYTES = 2**18


def step_name(step: int, serial: int = 0) -> str:
    """Returns the name of a step's checkpoint, such as `step-000012` or `step-000012-1`.

    The `-1` is a serial number, which a checkpoint gets if it is saved mid-step or if its step already has a
    checkpoint. A checkpoint without a serial number holds exactly the weights at the end of the step.
    """
    return f"step-{step:06d}" + (f"-{serial}" if serial else "")


def is_checkpoint_name(name: str) -> bool:
    return _CHECKPOINT_NAME.fullmatch(name) is not None


def checkpoint_order(path: Path) -> tuple[int, int]:
    """Returns a checkpoint's step and serial number, by which checkpoints are ordered."""
    match = _CHECKPOINT_NAME.fullmatch(path.name)
    assert match is not None
    return int(match[1]), int(match[2] or 0)


def split_selection(reference: str) -> tuple[str, str]:
    """Splits `RUN[:STEPS]` into the run and the steps, which default to `last`. An existing path is never split."""
    run, _, steps = reference.rpartition(":")
    is_split = run and _SELECTION.fullmatch(steps) and not Path(reference).exists()
    return (run, steps) if is_split else (reference, "last")


@dataclass(frozen=True)
class AttemptFolder:
    """The logs of one attempt, and the files through which its processes communicate."""

    path: Path

    @property
    def on_this_node(self) -> AttemptFolder:
        """The node-local folder that holds this node's `stop`, `stalled` and `heartbeat` files.

        These files are accessed too often for shared storage. Without a supervisor, they are in the attempt's folder.
        """
        return AttemptFolder(Path(os.environ.get(SUPERVISOR_FOLDER_VARIABLE, self.path)))

    @property
    def stop_file(self) -> Path:
        return self.path / "stop"

    @property
    def heartbeat_file(self) -> Path:
        return self.path / "heartbeat"

    @property
    def stall_file(self) -> Path:
        """The file that the supervisor creates if the run stalls.

        The trainer answers by writing into the file what the run is waiting for.
        """
        return self.path / "stalled"

    @property
    def progress_file(self) -> Path:
        """The file that an evaluation touches to show progress. A training run shows progress by saving checkpoints."""
        return self.path / "progress"

    def node_heartbeat_file(self, rank: int) -> Path:
        return self.path / f"pulse-{rank}"

    def report_error(self, source: str, kind: str, message: str, reserve: Reserve | None = None) -> None:
        """Writes an error to a file in the attempt's folder.

        `reserve` is disk space that was set aside in case the disk fills up. If the disk is full and there is no
        reserve, only the exit code reports the failure.
        """
        file, error = self.path / f"error-{source}.json", {"time": time.time(), "kind": kind, "message": message}
        try:
            write_json(file, error)
        except OSError:
            if reserve:
                reserve.turn_into(file, json.dumps(error))

    def first_error(self) -> dict[str, Any] | None:
        """Returns the earliest error that a process reported. Later errors are usually its consequences."""
        errors = [_read_error(file) for file in list_folder(self.path) if file.name.startswith("error-")]
        return min(errors, key=lambda error: error["time"], default=None)


def _read_error(file: Path) -> dict[str, Any]:
    """Returns the error in a file. A damaged file counts as a crash, and sorts after all other errors."""
    try:
        error: dict[str, Any] = read_object(file)
        require_types(file, error, {"time": NUMBER, "kind": str, "message": str})
    except DamagedFile as damage:
        return {"time": math.inf, "kind": CRASH, "message": damage.problem}
    return error


@dataclass(frozen=True)
class RunFolder:
    """The paths in a run's folder, and the state that can be read from them."""

    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def health_file(self) -> Path:
        return self.path / "health.json"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def evals(self) -> Path:
        return self.path / "evals"

    @property
    def held_checkpoints(self) -> Path:
        """The folder in which an auxiliary job keeps hard links to the checkpoints that it reads.

        The links keep the files alive if the run deletes its checkpoints in the meantime.
        """
        return self.path / "frozen" / "checkpoints"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def export_file(self) -> Path:
        return self.model / "baton.json"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def compile_cache(self) -> Path:
        return self.path / "compile-cache"

    @property
    def images(self) -> Path:
        """The images that tools, environments and agents have shown the model."""
        return self.path / "images"

    @property
    def token_cache(self) -> Path:
        return self.path / "token-cache"

    def exists(self) -> bool:
        """Returns whether the folder holds a run. If the user can't enter the folder, it is assumed to hold a run."""
        return os.path.isfile(self.record_file) or self.is_inaccessible()  # noqa: PTH113

    def is_inaccessible(self) -> bool:
        """Returns whether the folder exists, but the user may not enter it."""
        # Unlike `Path`'s methods, the functions of `os.path` never raise.
        return os.path.isdir(self.path) and not os.path.exists(f"{self.path}/.")  # noqa: PTH110, PTH112

    def require_unused(self) -> None:
        """Raises `BadInput` if a new run in this folder would overwrite any of the user's files."""
        if self.path.exists() and not self.path.is_dir():
            raise BadInput(f"{self.path} is a file, so it can't be a run's folder")
        for path in (
            self.config_file,
            self.path / "job.yaml",
            self.metrics_file,
            self.checkpoints,
            self.model,
        ):
            if path.exists():
                raise BadInput(f"{self.path} is not a run's folder, but holds a {path.name}; choose another")

    def read_record(self) -> RunRecord:
        record: RunRecord = read_object(self.record_file)
        require_types(self.record_file, record, {"format": int})
        if record.get("format") != FORMAT:
            raise BadInput(f"{self.record_file} has format {record.get('format')}, not {FORMAT}; upgrade Baton")
        require_intact(self.record_file, record)
        return record

    def write_record(self, record: RunRecord) -> None:
        write_json(self.record_file, record)

    def attempt(self, number: int) -> AttemptFolder:
        return AttemptFolder(self.logs / f"attempt-{number:03d}")

    def attempts(self) -> list[AttemptFolder]:
        """Returns each attempt's folder, oldest first. A folder is listed even if the user has deleted it."""
        names = (re.fullmatch(r"attempt-(\d+)", path.name) for path in list_folder(self.logs))
        count = max([self.last_recorded_attempt(), *(int(name[1]) for name in names if name)])
        return [self.attempt(number + 1) for number in range(count)]

    def last_recorded_attempt(self) -> int:
        """Returns the number of the last attempt in `run.json`, or 0 if there is none or the file is unusable."""
        try:
            recorded = self.read_record()["attempts"]
        except BadInput:
            return 0
        return recorded[-1]["number"] if recorded else 0

    def checkpoint_paths(self) -> list[Path]:
        """Returns the folders of all checkpoints, oldest first."""
        paths = (path for path in list_folder(self.checkpoints) if _CHECKPOINT_NAME.fullmatch(path.name))
        return sorted(paths, key=checkpoint_order)

    def saved_step(self) -> int:
        """Returns the step of the newest checkpoint, or 0 if there is none."""
        paths = self.checkpoint_paths()
        return checkpoint_order(paths[-1])[0] if paths else 0

    def exported_step(self) -> int | None:
        """Returns the step at which the run last finished and exported its model, or None if it is unknown."""
        try:
            return int(read_json(self.export_file)["step"])
        except (BadInput, KeyError, TypeError, ValueError):
            return None

    def last_metrics(self) -> dict[str, Any]:
        """Returns the last intact line of `metrics.jsonl`, or an empty dict if there is none."""
        try:
            with self.metrics_file.open("rb") as stream:
                stream.seek(max(stream.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
                *lines, _ = stream.read().split(b"\n")
        except OSError:
            return {}
        for text in reversed(lines):
            with contextlib.suppress(ValueError):
                if isinstance(line := json.loads(text), dict) and isinstance(line.get("step"), int):
                    return line
        return {}


def owning_run(checkpoint: Path) -> RunFolder | None:
    """Returns the run that saved a checkpoint. The path may also be in an auxiliary job's `held_checkpoints`."""
    runs = (run for run in map(RunFolder, checkpoint.parents) if run.exists())
    # An auxiliary job's folder has a `run.json` too. It is recognized by its `command` key, and skipped.
    return next((run for run in runs if "command" not in run.read_record()), None)
