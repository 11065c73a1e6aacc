"""Finds the checkpoints that a selection names. A selection is the part after the colon in `RUN:10,20` or `RUN:all`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from trainer.checkpoint.manifest import WEIGHTS
from trainer.checkpoint.store import Checkpoint, checkpoint_at
from trainer.errors import BadInput
from trainer.run.best import find_best
from trainer.run.evaluations import RequestedSet, Result, result_folder
from trainer.run.folder import RunFolder, checkpoint_order, step_name
from trainer.run.identity import differences, digest

BEST, ALL, LAST = "best", "all", "last"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Weights:
    """The weights that an evaluation scores: those of a checkpoint, or else the starting model's."""

    checkpoint: Checkpoint | None = None

    @property
    def step(self) -> int:
        return self.checkpoint.manifest.step if self.checkpoint else 0

    @property
    def folder(self) -> Path | None:
        """The checkpoint folder that holds the weights, or None if they are the starting model's."""
        return self.checkpoint.weights_path if self.checkpoint else None

    @property
    def name(self) -> str:
        """The name of the folder in `evals/` that holds the results for these weights.

        The folder is named after the step. For weights that were saved in mid-step, it has their checkpoint's full
        name, which ends in a serial number.
        """
        is_mid_step = self.folder and self.folder.name.startswith(f"{step_name(self.step)}-")
        return self.folder.name if self.folder and is_mid_step else step_name(self.step)

    @property
    def digest(self) -> str:
        if self.folder is None:
            return ""
        files = Checkpoint.open(self.folder).manifest.files
        return digest({name: record for name, record in files.items() if name.startswith(f"{WEIGHTS}/")})

    def missing_sets(self, run: RunFolder, sets: Mapping[str, RequestedSet]) -> list[str]:
        """Returns the names of the sets that still have to be evaluated.

        A stored result counts only if it came from the same weights and the same settings.
        """
        results = {name: Result.read(result_folder(run, self.name, entry.label)) for name, entry in sets.items()}
        return [
            name
            for name, result in results.items()
            if result is None or result.weights != self.digest or differences(result.settings, sets[name].settings)
        ]


def select(run: RunFolder, selection: str) -> list[Weights]:
    """Returns the weights that a selection names, in the order of their steps. Their files are not verified.

    `all` means every checkpoint from the end of a step, or the newest checkpoint if all were saved in mid-step. Step 0
    means the starting model.
    """
    found: dict[str, Weights] = {}
    for word in selection.split(","):
        if word == ALL:
            steps: list[int | None] = [
                step for step, serial in map(checkpoint_order, run.checkpoint_paths()) if step and not serial
            ]
            chosen = [Weights(checkpoint_at(run, step, verify=False)) for step in steps or [None]]
        else:
            chosen = [Weights(None if word.isdecimal() and not int(word) else select_one(run, word, verify=False))]
        found |= {weights.name: weights for weights in chosen}
    return sorted(found.values(), key=lambda weights: (weights.step, weights.name))


def select_one(run: RunFolder, selection: str, verify: bool = True) -> Checkpoint:
    """Returns the checkpoint for a selection that is a step number, `best` or `last`."""
    if selection == ALL or "," in selection:
        raise BadInput(f"{run.path.name}:{selection}: only `eval` takes several checkpoints; name one step, or `best`")
    if selection != BEST:
        return checkpoint_at(run, None if selection == LAST else int(selection), verify)
    if not run.checkpoint_paths():
        return checkpoint_at(run, None)  # Raises the error for a run that has no checkpoint.
    if (best := find_best(run)) is None:
        raise BadInput(
            f"{run.path} has no checkpoint with a validation score, so none is the best. Name a step, or score the "
            "checkpoints first with `eval RUN:all validation.sets.NAME.data=FILE`"
        )
    log.info("The best checkpoint of %s is %s.", run.path.name, best)
    return checkpoint_at(run, best.step, verify)
