"""Reads and writes the results of evaluations, in a run's `evals/STEP/SET/`, and the request for an evaluation job.

The field names of these classes are the keys in the stored files, so they must not be renamed.
"""

import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from trainer.run.folder import RunFolder, checkpoint_order, is_checkpoint_name, step_name
from trainer.run.stored import DamagedFile, read_object, require_types
from trainer.system.files import list_folder, write_file, write_json

SCORES, RESPONSES = "scores.json", "responses.jsonl"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromptScores:
    """The `val-core/` metrics of each prompt of a validation set. They are used for paired confidence intervals."""

    data: str
    """A digest of the prompts' rows and ground truths. Results with equal digests can be compared prompt by prompt."""
    values: dict[str, list[float]]
    """Each metric's values, in the order of the rows. A key is the part of the metric's name after `val-core/SET/`."""


@dataclass(frozen=True)
class Result:
    """The scores of one checkpoint on one set."""

    step: int
    set: str
    weights: str
    """A digest of the weights. For the starting model, it is an empty string."""
    settings: dict[str, Any]
    """Everything else that the scores depend on, by dotted key."""
    metrics: dict[str, float]
    prompts: PromptScores | None = None

    @classmethod
    def read(cls, folder: Path) -> "Result | None":
        """Returns the result in a set's folder, or None if it is missing or damaged. Damage also logs a warning."""
        if not (folder / SCORES).is_file():
            return None
        try:
            stored = read_object(folder / SCORES)
            types = {"step": int, "set": str, "weights": str, "settings": dict, "metrics": dict}
            require_types(folder / SCORES, stored, types)
            prompts = stored.get("prompts") and _prompt_scores(folder / SCORES, stored["prompts"])
        except DamagedFile as damage:
            log.warning("%s, and is left out. `eval` writes it again.", damage.problem)
            return None
        return cls(**{key: stored[key] for key in types}, prompts=prompts)

    def write(self, folder: Path) -> None:
        """Writes `scores.json`, which marks the set as done. It must therefore be written after the responses."""
        write_file(folder / SCORES, json.dumps(asdict(self)) + "\n")


def result_folder(run: RunFolder, weights_name: str, set_name: str) -> Path:
    return run.evals / weights_name / set_name


def read_results(run: RunFolder, step: int | None = None) -> Iterator[Result]:
    """Yields the run's results by step. It skips checkpoints with a serial number, which may be from mid-step."""
    for folder in list_folder(run.evals) if step is None else [run.evals / step_name(step)]:
        if is_checkpoint_name(folder.name) and checkpoint_order(folder)[1] == 0:
            yield from filter(None, map(Result.read, list_folder(folder)))


def rename_set(metrics: Mapping[str, float], old: str, new: str) -> dict[str, float]:
    """Returns the metrics of the set `old`, under the names that they have for a set called `new`."""
    parts = ((name.split("/", 2), value) for name, value in metrics.items())
    return {f"{prefix}/{new}/{rest}": value for (prefix, name, rest), value in parts if name == old}


def prompt_scores_file(run: RunFolder, step: int) -> Path:
    """Returns the file in which validation during training stores the `PromptScores` of each set."""
    return run.path / "validation" / f"{step_name(step)}.prompts.json"


def read_prompt_scores(run: RunFolder, step: int, set_name: str) -> PromptScores | None:
    """Returns a set's scores for each prompt, from the step's validation or else from an evaluation."""
    if (file := prompt_scores_file(run, step)).is_file():
        try:
            if stored := read_object(file).get(set_name):
                return _prompt_scores(file, stored)
        except DamagedFile as damage:
            log.warning("%s, and is left out.", damage.problem)
    result = Result.read(result_folder(run, step_name(step), set_name))
    return result.prompts if result else None


def _prompt_scores(file: Path, stored: Any) -> PromptScores:
    require_types(file, stored, {"data": str, "values": dict})
    return PromptScores(stored["data"], stored["values"])


@dataclass(frozen=True)
class RequestedSet:
    label: str
    """The name under which the results are stored.

    It is the set's name, with a number appended if the run already uses that name for a set with other settings.
    """
    settings: dict[str, Any]


@dataclass(frozen=True)
class Request:
    """What an evaluation job is to do. It is stored in the job's folder."""

    run: str
    """The folder of the run that gets the results."""
    sets: dict[str, RequestedSet]
    checkpoints: list[str | None] = field(default_factory=list)
    """The folders of the checkpoints to evaluate, in the order of their steps. None stands for the starting model."""
    selection: str | None = None
    """The user's choice of steps, such as `best`, if the job waits for the run to finish. None for other jobs.

    The job looks up the matching checkpoints once the run has finished.
    """
    follows_attempt: int | None = None
    """For a validation job, the number of the first training attempt that the job watches. None for other jobs.

    A validation job runs beside the training job, and evaluates checkpoints as they are saved.
    """

    @staticmethod
    def file(job: RunFolder) -> Path:
        return job.path / "frozen" / "evaluation.json"

    @classmethod
    def read(cls, job: RunFolder) -> "Request":
        stored = read_object(cls.file(job))
        require_types(cls.file(job), stored, {"run": str, "sets": dict, "checkpoints": list})
        request = cls(**{entry.name: stored[entry.name] for entry in fields(cls) if entry.name in stored})
        return replace(request, sets={name: RequestedSet(**entry) for name, entry in stored["sets"].items()})

    def write(self, job: RunFolder) -> None:
        self.file(job).parent.mkdir(exist_ok=True)
        write_json(self.file(job), asdict(self))
