"""Finds the checkpoint that a run resumes from, and deletes the checkpoints that are no longer needed."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trainer.checkpoint.manifest import MANIFEST, OPTIMIZER, DamagedCheckpoint, Manifest
from trainer.checkpoint.serialize import STRUCTURE, read_position
from trainer.checkpoint.staging import Staging
from trainer.config.schema import CheckpointConfig, ValidationConfig
from trainer.errors import BadInput
from trainer.run.evaluations import read_results
from trainer.run.folder import RunFolder, checkpoint_order
from trainer.run.history import merit

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        return cls(path, Manifest.read(path))

    @classmethod
    def verified(cls, path: Path, all_files: bool = True) -> "Checkpoint":
        """Opens a checkpoint that the user named, and raises `BadInput` if its manifest or its files are damaged.

        If `all_files` is false, only the manifests are checked.
        """
        try:
            checkpoint = cls.open(path)
            if all_files:
                checkpoint.verify()
            elif checkpoint.weights_path:
                Manifest.read(checkpoint.weights_path)
        except DamagedCheckpoint as damage:
            raise BadInput(f"{path} is damaged: {damage}") from None
        return checkpoint

    @property
    def weights_path(self) -> Path | None:
        """The checkpoint folder that holds the weights, or None if they are still the starting model's."""
        return self.path.with_name(self.manifest.weights) if self.manifest.weights else None

    def verify(self) -> None:
        """Raises `DamagedCheckpoint` if a file has changed, or if the state and the weights don't belong together."""
        manifest, name = self.manifest, f"{self.path.name}/{MANIFEST}"
        manifest.verify(self.path)
        weights_updates = 0
        if self.weights_path:
            holder = Manifest.read(self.weights_path)
            if not holder.has_weights:
                raise DamagedCheckpoint(f"{name} takes its weights from {manifest.weights}, which has none")
            if self.weights_path != self.path:
                holder.verify(self.weights_path)
            weights_updates = holder.updates
        if STRUCTURE in manifest.files:
            step, updates = read_position(self.path)
            if (step, updates) != (manifest.step, manifest.updates):
                raise DamagedCheckpoint(f"{name} doesn't match its state, which is at step {step}, update {updates}")
            if updates != weights_updates:
                raise DamagedCheckpoint(f"{name} names weights that had {weights_updates} updates instead of {updates}")

    def require_intact_weights(self) -> None:
        """Raises `BadInput` if the weights are damaged. The optimizer's state, which is far larger, is not read."""
        try:
            if folder := self.weights_path:
                holder = Manifest.read(folder)
                files = {name: record for name, record in holder.files.items() if not name.startswith(OPTIMIZER)}
                replace(holder, files=files).verify(folder)
        except DamagedCheckpoint as damage:
            raise BadInput(f"{self.path} is damaged: {damage}") from None

    def is_resumable(self) -> bool:
        return self.weights_path is None or Manifest.read(self.weights_path).has_optimizer


def readable_checkpoints(run: RunFolder) -> list[Checkpoint]:
    """Returns the checkpoints whose manifest can be read, oldest first. Their files are not verified."""
    found = []
    for path in run.checkpoint_paths():
        with contextlib.suppress(DamagedCheckpoint):
            found.append(Checkpoint.open(path))
    return found


def checkpoint_at(run: RunFolder, step: int | None, verify: bool = True) -> Checkpoint:
    """Returns the checkpoint from the end of a step, or the newest one if `step` is None."""
    paths = run.checkpoint_paths()
    steps = [place[0] for place in map(checkpoint_order, paths) if place[1] == 0]
    if not paths or step not in (None, *steps):
        available = f"it has steps {', '.join(map(str, steps))}" if steps else "it has none"
        raise BadInput(f"{run.path} has no checkpoint{'' if step is None else f' of step {step}'}; {available}")
    path = paths[-1] if step is None else next(path for path in paths if checkpoint_order(path) == (step, 0))
    return Checkpoint.verified(path, verify)


def find_resumable(staging: Staging) -> Checkpoint | None:
    """Returns the newest valid checkpoint, or None if the run has never saved one.

    Newer checkpoints that are damaged are moved to `damaged/`. If the run has saved before but nothing can be resumed,
    this raises `BadInput`, so that a run never starts over by accident.
    """
    run, damaged, reasons = staging.run, [], []
    for path in reversed(run.checkpoint_paths()):
        try:
            checkpoint = Checkpoint.open(path)
            checkpoint.verify()
        except DamagedCheckpoint as damage:
            log.warning("Skipping the damaged checkpoint %s: %s.", path.name, damage)
            damaged.append(path)
            reasons.append(str(damage))
            continue
        if not checkpoint.is_resumable() or (checkpoint.weights_path is None and staging.has_saved):
            break
        for skipped in damaged:
            staging.keep_as_damaged(skipped)
        return checkpoint
    if run.checkpoint_paths() or staging.has_saved:
        raise BadInput(
            f"{run.checkpoints} holds no valid checkpoint to resume from ({'; '.join(reasons) or 'none is left'}). "
            "Restore one, or start over with `submit --restart` or in another folder"
        )
    return None


def best_checkpoint(checkpoints: list[Checkpoint], metric: str | None) -> Checkpoint | None:
    """Returns the checkpoint with the best value of a validation metric, or None if none has that metric."""
    scored = (checkpoint for checkpoint in checkpoints if metric in checkpoint.manifest.scores)
    return max(
        scored, key=lambda checkpoint: merit(metric or "", checkpoint.manifest.scores[metric or ""]), default=None
    )


def prune(
    staging: Staging,
    options: CheckpointConfig,
    good_updates: Sequence[int] = (),
    validation: ValidationConfig | None = None,
) -> bool:
    """Deletes the checkpoints that are no longer needed.

    The newest `keep` checkpoints, the milestones (every `keep_every_steps` steps) and the best checkpoint are kept. Of
    several checkpoints that share the same weights, only the newest counts toward `keep`. A checkpoint may refer to the
    weights in an earlier checkpoint, and that earlier checkpoint is then kept too.

    A checkpoint that is kept only as a milestone, as the best or for validation loses its optimizer state, unless
    `kept_contents` is `all`. Pruning runs only after a checkpoint was committed, so it can assume that the newest
    checkpoint is valid. Checkpoints that can't be read are left alone.

    `good_updates` holds update counts at which the run was still healthy. For each count, the newest checkpoint with at
    most that many updates is kept too, so that the run can roll back to it. The function returns whether any such
    checkpoint was kept in addition to the newest `keep`.

    With `validation.job_devices`, a checkpoint that is due for validation is kept until it has its scores.
    """
    checkpoints = readable_checkpoints(staging.run)
    newest_by_weights = {checkpoint.manifest.weights: checkpoint for checkpoint in checkpoints}
    # A checkpoint from before the first update has `weights=None`. It is not needed once there are trained weights.
    if len(newest_by_weights) > 1:
        newest_by_weights.pop(None, None)
    resumable = list(newest_by_weights.values())[-options.keep :]
    newest_count = len(resumable)
    for updates in good_updates:
        good = [kept for kept in newest_by_weights.values() if kept.manifest.updates <= updates]
        resumable += [kept for kept in good[-1:] if kept not in resumable]
    retained = [checkpoint for checkpoint in checkpoints if _is_milestone(checkpoint, options.keep_every_steps)]
    scored = checkpoints
    if validation and validation.job_devices:
        scored = [_with_evaluation(staging.run, checkpoint) for checkpoint in checkpoints]
        retained += [checkpoint for checkpoint in scored if _awaits_validation(checkpoint, validation)]
    if best := best_checkpoint(scored, options.keep_best):
        retained.append(best)
    resumable_paths = {path for checkpoint in resumable for path in (checkpoint.path, checkpoint.weights_path)}
    retained_paths = {path for checkpoint in retained for path in (checkpoint.path, checkpoint.weights_path)}
    # Deletion goes from newest to oldest, so that no checkpoint outlives the weights that it refers to.
    for checkpoint in reversed(checkpoints):
        if checkpoint.path in resumable_paths:
            continue
        if checkpoint.path not in retained_paths:
            staging.discard(checkpoint.path)
        elif options.kept_contents == "weights" and checkpoint.manifest.has_optimizer:
            files = {
                name: record for name, record in checkpoint.manifest.files.items() if not name.startswith(OPTIMIZER)
            }
            staging.write(checkpoint.path / MANIFEST, replace(checkpoint.manifest, files=files).to_text())
            staging.discard(checkpoint.path / OPTIMIZER)
    return len(resumable) > newest_count


def _with_evaluation(run: RunFolder, checkpoint: Checkpoint) -> Checkpoint:
    """Returns the checkpoint with the scores from the run's `evals/` added to its manifest, in memory only."""
    step, serial = checkpoint_order(checkpoint.path)
    found = (
        {} if serial else {key: value for result in read_results(run, step) for key, value in result.metrics.items()}
    )
    return replace(checkpoint, manifest=replace(checkpoint.manifest, scores=found | checkpoint.manifest.scores))


def _awaits_validation(checkpoint: Checkpoint, validation: ValidationConfig) -> bool:
    step, serial = checkpoint_order(checkpoint.path)
    scored = {name.split("/")[1] for name in checkpoint.manifest.scores}
    return step > 0 and not serial and validation.is_due(step, None) and not scored >= validation.sets.keys()


def _is_milestone(checkpoint: Checkpoint, every_steps: int | None) -> bool:
    step, serial = checkpoint_order(checkpoint.path)
    return every_steps is not None and step > 0 and step % every_steps == 0 and serial == 0
