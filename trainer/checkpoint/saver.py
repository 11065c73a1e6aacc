"""Writes checkpoints in the background, when they are due."""

import asyncio
import os
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from trainer.adapter import record_adapter
from trainer.checkpoint.manifest import MANIFEST, MODEL_FILES, FileRecords, Manifest, record_files
from trainer.checkpoint.shelf import Checkpoint, best_checkpoint, prune, readable_checkpoints
from trainer.checkpoint.staging import Staging
from trainer.checkpoint.state import encode_progress
from trainer.config import Config
from trainer.errors import RunError, WorkerDied
from trainer.learner.models import Models
from trainer.model_files import copy_side_files
from trainer.progress import Metrics, Progress
from trainer.run_folder import checkpoint_place, step_name


class Saver:
    def __init__(
        self,
        config: Config,
        staging: Staging,
        models: Models,
        dtype: str,
        start: Progress,
        newest: Checkpoint | None,
    ) -> None:
        self.newest = newest
        self._config, self._staging, self._models, self._dtype = config, staging, models, dtype
        self._saved_state = encode_progress(start).digest
        self._saved_at = time.monotonic()
        self._writing: asyncio.Task[None] | None = None

    async def save_if_due(self, progress: Progress, scores: Metrics) -> None:
        """At the end of a step. `scores` are its validation's."""
        options = self._config.checkpoint
        is_scored = options.keep_best in scores
        if is_scored or (self._writing and self._writing.done()):
            await self.flush()
        by_steps = any(
            every and progress.step % every == 0 for every in (options.every_steps, options.keep_every_steps)
        )
        by_time = options.every_minutes and time.monotonic() - self._saved_at >= options.every_minutes * 60
        if progress.step and (by_steps or by_time or (is_scored and self._is_best(scores))):
            await self.save(progress, scores)

    async def save(self, progress: Progress, scores: Metrics | None = None) -> None:
        """Returns once everything is copied. Where a checkpoint has these weights, the new one only names it."""
        await self.flush()
        if (state := encode_progress(progress)).digest == self._saved_state:
            return
        name, known = self._next_name(progress), self.newest.manifest if self.newest else None
        is_known = progress.updates == (known.updates if known else 0)
        weights = name if not is_known else known.weights if known else None
        manifest = Manifest(progress.step, progress.updates, weights, self._dtype, {}, scores or {})
        draft = self._staging.path / name
        self._staging.require_ownership()
        if not is_known:
            await self._models.begin_save(draft)
        self._saved_state, self._saved_at = state.digest, time.monotonic()
        self._writing = asyncio.create_task(self._write(draft, manifest, state.files))

    async def flush(self) -> None:
        """Waits for the checkpoint under way, and raises its failure."""
        writing, self._writing = self._writing, None
        if writing:
            await writing

    def _is_best(self, scores: Metrics) -> bool:
        metric = self._config.checkpoint.keep_best or ""
        best = best_checkpoint(readable_checkpoints(self._staging.run), metric)
        return best is None or scores[metric] > best.manifest.scores[metric]

    def _next_name(self, progress: Progress) -> str:
        places = map(checkpoint_place, self._staging.run.checkpoint_paths())
        serials = [serial + 1 for step, serial in places if step == progress.step]
        is_mid_step = progress.batch is not None and bool(progress.batch.update_metrics)
        return step_name(progress.step, max(serials, default=int(is_mid_step)))

    async def _write(self, draft: Path, manifest: Manifest, state: dict[str, bytes]) -> None:
        try:
            shards = await self._models.finish_save() if manifest.weights == draft.name else {}
            self.newest = await asyncio.to_thread(self._commit, draft, manifest, shards, state)
        except WorkerDied:
            raise
        except (OSError, RunError) as error:
            self._staging.require_ownership()
            cause = _disk_fault(self._staging.path) or error
            shutil.rmtree(draft, ignore_errors=True)
            raise RunError(
                f"could not write the checkpoint {draft.name} in {self._staging.run.path} ({cause}). "
                "The earlier ones are unharmed: see to disk space and quota, then resume"
            ) from error

    def _commit(self, draft: Path, manifest: Manifest, shards: FileRecords, state: dict[str, bytes]) -> Checkpoint:
        draft.mkdir(exist_ok=True)
        files = [draft / name for name in state]
        for file in files:
            file.write_bytes(state[file.name])
        if shards:
            files += copy_side_files(Path(self._config.model.path), draft / MODEL_FILES)
            files += record_adapter(self._config.model, draft)
        manifest = replace(manifest, files=shards | record_files(draft, files))
        (draft / MANIFEST).write_text(manifest.to_text())
        target = self._staging.run.checkpoints / draft.name
        self._staging.commit(draft, target)
        if manifest.weights:
            self._staging.note_saved()
        prune(self._staging, self._config.checkpoint)
        return Checkpoint(target, manifest)


def _disk_fault(folder: Path) -> str | None:
    """The system's own word, which torch's writer hides behind one about its position in a file."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            for _ in range(2):
                probe.write(bytes(2**20))
            os.fsync(probe.fileno())
    except OSError as error:
        return error.strerror
    return None
