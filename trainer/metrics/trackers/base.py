"""Defines the interface of a tracker backend, and the description of a run that is passed to a backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from trainer.config import Config
from trainer.run.folder import RunFolder
from trainer.run.health_file import WarningEntry
from trainer.run.history import Response, field_text

ExitStatus = Literal["finished", "stopped", "failed"]

SAMPLE_COLUMNS = ("set", "row", "prompt", "response", "pred", "ground_truth", "score")


class TrackerDisabled(Exception):
    """The user has disabled the tracker through its library's own settings, such as `WANDB_MODE`."""


@dataclass(frozen=True)
class TrackedRun:
    folder: RunFolder
    config: Config
    id: str
    sweep: str | None
    next_step: int
    """The first step that this attempt will log."""
    name: str | None = None
    """The run's name in the tracker. It defaults to the name of the run's folder."""


class TrackerBackend(Protocol):
    first_missing_step: int
    """The first step that the backend lacks.

    The backend is sent the run's history from this step on, so it gets the whole curve even if the run was branched
    from another, or if the tracker was enabled partway through the run.
    """

    def log(self, step: int, metrics: Mapping[str, float], samples: Sequence[Response]) -> None:
        """Logs one step. `samples` are the step's validation responses, if it has any."""

    def warn(self, warning: WarningEntry) -> None:
        """Shows the text of a warning about the run's health."""

    def close(self, status: ExitStatus) -> None: ...


def sample_row(sample: Response) -> list[str | float]:
    """Returns a response as a table row under `SAMPLE_COLUMNS`.

    Each column always has the same type, whatever the reward function returned.
    """
    cells = {name: "" if sample.get(name) is None else field_text(sample[name]) for name in SAMPLE_COLUMNS}
    return list({**cells, "row": sample["row"], "score": sample["score"]}.values())
