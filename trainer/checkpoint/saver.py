"""Writes checkpoints in the background, when they are due.

When a run is asked to stop, there may be too little time to write new weights. So the saver keeps a fallback in memory:
the last `TrainState` that matched the weights on disk. That state is copied just before training changes the weights,
so it includes the batch that was about to be trained on, and a resumed run need not generate that batch again. At a
stop, the saver first commits the fallback, as a small checkpoint that refers to the weights on disk.
"""

import asyncio
import contextlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from trainer.checkpoint.episode_images import prune_images
from trainer.checkpoint.manifest import MANIFEST, MODEL_FILES, FileRecords, Manifest, record_files
from trainer.checkpoint.serialize import Encoded, encode_state
from trainer.checkpoint.staging import Staging
from trainer.checkpoint.store import Checkpoint, best_checkpoint, prune, readable_checkpoints
from trainer.config import Config
from trainer.errors import DiskFull, RunError, WorkerDied
from trainer.models.files import copy_side_files
from trainer.models.lora import record_adapter
from trainer.models.qat import record_qat
from trainer.models.vision import record_trained_tower
from trainer.run.folder import checkpoint_order, step_name
from trainer.run.history import merit
from trainer.state import Metrics, TrainState
from trainer.system.disk import no_space_reason

log = logging.getLogger(__name__)


class Saveable(Protocol):
    """The models whose weights and optimizer state go into a checkpoint."""

    async def begin_save(self, folder: Path) -> None:
        """Copies the tensors to host memory, and starts writing them in the background."""

    async def finish_save(self) -> FileRecords:
        """Waits for the write to end, and returns the size and checksum of each file."""


@dataclass(frozen=True)
class _Snapshot:
    """A copy of `TrainState` that does not change as training continues."""

    step: int
    updates: int
    is_mid_step: bool
    encoded: Encoded

    @classmethod
    def of(cls, state: TrainState) -> "_Snapshot":
        is_mid_step = state.batch is not None and bool(state.batch.update_metrics)
        return cls(state.step, state.updates, is_mid_step, encode_state(state))


class Saver:
    """Decides when to save, and writes one checkpoint at a time. `newest` is the last committed checkpoint."""

    def __init__(
        self,
        config: Config,
        staging: Staging,
        models: Saveable,
        dtype: str,
        start: TrainState,
        newest: Checkpoint | None,
    ) -> None:
        self.newest = newest
        self._config, self._staging, self._models, self._dtype = config, staging, models, dtype
        self._saved_digest = encode_state(start).digest
        self._saved_at = time.monotonic()
        self._saved_updates = start.updates
        """The number of optimizer updates in the newest weights that are on disk or being written."""
        self._writing: asyncio.Task[None] | None = None
        self._fallbacks: dict[int, _Snapshot] = {}
        """The fallback states, keyed by the update count of the weights that each state matches."""
        self._committing = asyncio.Lock()
        self._health = start.health
        self._has_extra = False
        """Whether pruning kept an extra, older checkpoint, because no newer one is yet known to be healthy."""

    async def save_if_due(self, state: TrainState, scores: Metrics) -> None:
        """Starts a checkpoint at the end of a step, if one is due. `scores` are the step's validation metrics."""
        options = self._config.checkpoint
        is_scored = options.keep_best in scores
        if is_scored or (self._writing and self._writing.done()):
            await self.flush()
        if self._has_extra:
            async with self._committing:
                await asyncio.to_thread(self._prune)
        by_steps = any(every and state.step % every == 0 for every in (options.every_steps, options.keep_every_steps))
        by_time = options.every_minutes and time.monotonic() - self._saved_at >= options.every_minutes * 60
        for_validation = self._config.validation.job_devices and self._config.validation.is_due(state.step, None)
        if state.step and (by_steps or by_time or for_validation or (is_scored and self._is_best(scores))):
            await self.save(state, scores)

    async def save(self, state: TrainState, scores: Metrics | None = None) -> None:
        """Starts a checkpoint, and returns once the state and the tensors are copied. `flush` waits for the write.

        If the weights on disk are the current ones, the new checkpoint refers to them instead of copying them. If the
        state has not changed either, nothing is saved.
        """
        await self.flush()
        async with self._committing:
            if (snapshot := _Snapshot.of(state)).encoded.digest == self._saved_digest:
                return
            self._staging.require_ownership()
            self._saved_digest, self._saved_at = snapshot.encoded.digest, time.monotonic()
            if snapshot.updates == self._updates_on_disk:
                await self._save_without_weights(snapshot, scores or {})
                return
            temp_dir = self._staging.path / self._next_name(snapshot)
        await self._models.begin_save(temp_dir)
        self._saved_at, self._saved_updates = time.monotonic(), snapshot.updates
        self._writing = asyncio.create_task(self._save_with_weights(temp_dir, snapshot, scores or {}))

    def remember_fallback(self, state: TrainState) -> None:
        """Keeps the state as a fallback, if the current weights have been saved. Call it before training on a batch."""
        self._fallbacks = {key: kept for key, kept in self._fallbacks.items() if key >= self._updates_on_disk}
        if state.updates == self._saved_updates:
            snapshot = _Snapshot.of(state)
            if snapshot.encoded.digest != self._saved_digest:
                self._fallbacks[state.updates] = snapshot

    async def save_fallback(self, state: TrainState) -> None:
        """Commits the last state that matched the weights on disk, if training has changed the weights since then."""
        async with self._committing:
            on_disk = self._updates_on_disk
            if state.updates == on_disk or not (snapshot := self._fallbacks.pop(on_disk, None)):
                return
            try:
                await self._save_without_weights(snapshot, {})
            except RunError as error:
                log.warning("There is no fallback checkpoint: %s.", error)
            else:
                log.info("Saved a fallback. If the full save is cut short, the run repeats step %d.", snapshot.step + 1)

    async def save_before_exit(self, state: TrainState) -> None:
        """Saves the fallback and then the full state, so that a kill at any moment loses as little as possible."""
        await self.save_fallback(state)
        await self.flush()
        # The flush may have put newer weights on disk. If so, this commits the fallback that matches those weights.
        await self.save_fallback(state)
        await self.save(state)
        await self.flush()

    async def flush(self) -> None:
        """Waits for the checkpoint that is being written, and raises its error if it failed."""
        writing, self._writing = self._writing, None
        if writing:
            await writing

    def _is_best(self, scores: Metrics) -> bool:
        metric = self._config.checkpoint.keep_best or ""
        best = best_checkpoint(readable_checkpoints(self._staging.run), metric)
        return best is None or merit(metric, scores[metric]) > merit(metric, best.manifest.scores[metric])

    @property
    def _updates_on_disk(self) -> int:
        return self.newest.manifest.updates if self.newest else 0

    def _next_name(self, snapshot: _Snapshot) -> str:
        """Returns the next checkpoint's name.

        The name gets a serial number if the step already has a checkpoint, or if the snapshot is from mid-step.
        """
        positions = map(checkpoint_order, self._staging.run.checkpoint_paths())
        serials = [serial + 1 for step, serial in positions if step == snapshot.step]
        return step_name(snapshot.step, max(serials, default=int(snapshot.is_mid_step)))

    async def _save_without_weights(self, snapshot: _Snapshot, scores: Metrics) -> None:
        temp_dir = self._staging.path / self._next_name(snapshot)
        weights = self.newest.manifest.weights if self.newest else None
        manifest = Manifest(snapshot.step, snapshot.updates, weights, self._dtype, {}, scores)
        with self._explaining_failure(temp_dir):
            self.newest = await asyncio.to_thread(self._commit, temp_dir, manifest, {}, snapshot.encoded.files)

    async def _save_with_weights(self, temp_dir: Path, snapshot: _Snapshot, scores: Metrics) -> None:
        manifest = Manifest(snapshot.step, snapshot.updates, temp_dir.name, self._dtype, {}, scores)
        with self._explaining_failure(temp_dir):
            shards = await self._models.finish_save()
            async with self._committing:
                self.newest = await asyncio.to_thread(self._commit, temp_dir, manifest, shards, snapshot.encoded.files)

    @contextlib.contextmanager
    def _explaining_failure(self, temp_dir: Path) -> Iterator[None]:
        try:
            yield
        except WorkerDied:
            raise
        except (OSError, RunError) as error:
            self._staging.require_ownership()
            cause = _disk_error(self._staging.path) or error
            shutil.rmtree(temp_dir, ignore_errors=True)
            raise (DiskFull if no_space_reason(cause) else RunError)(
                f"could not write the checkpoint {temp_dir.name} in {self._staging.run.path} ({cause}). "
                "The earlier ones are unharmed. Check the disk space and quota, then resume"
            ) from error

    def _commit(
        self, temp_dir: Path, manifest: Manifest, shards: FileRecords, state_files: dict[str, bytes]
    ) -> Checkpoint:
        """Adds the state and the manifest to the folder, renames it into place, and prunes older checkpoints."""
        temp_dir.mkdir(exist_ok=True)
        files = [temp_dir / name for name in state_files]
        for file in files:
            file.write_bytes(state_files[file.name])
        if shards:
            files += copy_side_files(Path(self._config.model.path), temp_dir / MODEL_FILES)
            files += record_adapter(self._config.model, temp_dir) + record_trained_tower(self._config.model, temp_dir)
            files += record_qat(self._config.model, temp_dir)
        manifest = replace(manifest, files=shards | record_files(temp_dir, files))
        (temp_dir / MANIFEST).write_text(manifest.to_text())
        target = self._staging.run.checkpoints / temp_dir.name
        self._staging.commit(temp_dir, target)
        if manifest.weights:
            self._staging.mark_saved()
        self._prune()
        return Checkpoint(target, manifest)

    def _prune(self) -> None:
        counts = (self._health.finite_updates, self._health.healthy_updates)
        good_updates = [count for count in counts if count]
        self._has_extra = prune(self._staging, self._config.checkpoint, good_updates, self._config.validation)
        prune_images(self._staging.run)


def _disk_error(folder: Path) -> str | None:
    """Tries a small write. If it fails, returns the operating system's error, such as "No space left on device".

    This is needed because torch's checkpoint writer hides that error, and reports only an unexpected position in the
    file.
    """
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            for _ in range(2):
                probe.write(bytes(2**20))
            os.fsync(probe.fileno())
    except OSError as error:
        return error.strerror
    return None
