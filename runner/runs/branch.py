"""Starts a new run from the checkpoint of another run (`submit --from`)."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from runner.runs.registry import find_run
from trainer.checkpoint.episode_images import named_images
from trainer.checkpoint.selection import select_one
from trainer.checkpoint.serialize import STRUCTURE
from trainer.checkpoint.store import Checkpoint
from trainer.errors import BadInput
from trainer.run.date import run_date
from trainer.run.folder import RunFolder, split_selection
from trainer.run.identity import Identity, differences
from trainer.run.record import RunRecord


@dataclass(frozen=True)
class Branch:
    """The parent run and the checkpoint that a new run starts from."""

    parent: RunFolder
    checkpoint: Checkpoint

    @classmethod
    def find(cls, reference: str, output: Path) -> "Branch":
        """Finds the run and the checkpoint that `RUN[:STEP]` names.

        Raises `BadInput` if the checkpoint has only weights, because training can't continue without optimizer state.
        """
        name, selection = split_selection(reference)
        parent = find_run(name, output)
        checkpoint = select_one(parent, selection)
        if not checkpoint.is_resumable():
            raise BadInput(
                f"--from: {checkpoint.path} has no optimizer state. Export it with `python -m trainer export` and set "
                "model.path, or keep the optimizer state in future with checkpoint.kept_contents=all"
            )
        return cls(parent, checkpoint)

    @property
    def label(self) -> str:
        return str(self.checkpoint.path)

    def require_compatible(self, identity: Identity) -> None:
        """Raises `BadInput` unless the new run has its parent's base model, LoRA settings and trainable parameters."""
        original = self.parent.read_record()["identity"]
        # A record from an older version of Baton may lack these two keys. Such a run trained with these values.
        original = {"model.train_vision": False, "model.train_routers": True} | original
        fixed = [key for key in identity if key.startswith(("model.lora.", "model.train_"))]
        if changed := [key for key in fixed if identity[key] != original.get(key)]:
            raise BadInput(
                f"--from: {changed[0]} must be the same as in {self.parent.path}. Use that run's value, or export that "
                "run and set model.path to the export"
            )
        if identity.get("model.path") != original["model.path"]:
            raise BadInput(f"--from: {self.parent.path} began with a different model; give the same model.path")

    def initialize(self, run: RunFolder, record: RunRecord) -> None:
        """Gives the new run the parent's checkpoint and metrics, so that it doesn't depend on the parent's folder.

        This also updates the new run's `record` with the checkpoint's path and the settings that differ from the
        parent's.
        """
        share_checkpoint(self.checkpoint, run.checkpoints)
        for name in named_images([self.checkpoint.path / STRUCTURE]) if self.parent.images.is_dir() else ():
            if (self.parent.images / name).is_file() and not (run.images / name).exists():
                run.images.mkdir(exist_ok=True)
                _link_or_copy(str(self.parent.images / name), str(run.images / name))
        if self.parent.metrics_file.exists():
            shutil.copyfile(self.parent.metrics_file, run.metrics_file)
        changes = differences(self.parent.read_record()["identity"], record["identity"])
        record["date"] = run_date(self.parent.read_record()).isoformat()
        record["branched_from"] = self.label
        if changes:
            record["changes"].append(
                {"step": self.checkpoint.manifest.step, "time": record["created"], "changes": changes}
            )


def share_checkpoint(checkpoint: Checkpoint, folder: Path) -> Path:
    """Links or copies a checkpoint into `folder`, and returns its path there.

    If the checkpoint's weights are stored in an earlier checkpoint, the earlier one is linked or copied too.
    """
    for path in {checkpoint.path, checkpoint.weights_path or checkpoint.path}:
        shutil.rmtree(folder / path.name, ignore_errors=True)
        shutil.copytree(path, folder / path.name, copy_function=_link_or_copy)
    return folder / checkpoint.path.name


def _link_or_copy(source: str, target: str) -> None:
    """Hard-links a file, or copies it if that fails. Sharing is safe because checkpoint files are never modified."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
