"""Rolls a diverged run back to its last checkpoint with finite gradients, if its settings, code or data changed."""

import logging
import time

from trainer.checkpoint.serialize import read_state
from trainer.checkpoint.staging import Staging
from trainer.checkpoint.store import Checkpoint, find_resumable, readable_checkpoints
from trainer.run.record import RunRecord
from trainer.startup.resume import has_changed_since

log = logging.getLogger(__name__)


def find_start(staging: Staging, record: RunRecord) -> Checkpoint | None:
    """Returns the checkpoint to resume from, which is the newest valid one unless the run is rolled back.

    A lower learning rate can't repair diverged weights. So a rollback keeps the checkpoints up to the last one that is
    known to give finite gradients, and moves the later ones to `diverged/`. The run resumes from the newest checkpoint
    that is left, or else from its starting model.
    """
    newest = find_resumable(staging)
    if newest is None:
        return None
    state = read_state(newest.path)
    if not (state.health.has_diverged and state.run_id == record["id"] and has_changed_since(state, record)):
        return newest
    checkpoints = readable_checkpoints(staging.run)
    healthy = [
        checkpoint
        for checkpoint in checkpoints
        if checkpoint.weights_path
        and checkpoint.manifest.updates <= (state.health.finite_updates or 0)
        and checkpoint.is_resumable()
    ]
    suspect = checkpoints[checkpoints.index(healthy[-1]) + 1 :] if healthy else checkpoints
    if not healthy:
        staging.unmark_saved()
    folder = staging.run.path / "diverged" / str(int(time.time()))
    folder.mkdir(parents=True, exist_ok=True)
    # The newest checkpoint records the divergence, so it is moved last. If the rollback is interrupted, the next
    # attempt still finds that checkpoint, and completes the rollback.
    for checkpoint in suspect:
        staging.move_aside(checkpoint.path).rename(folder / checkpoint.path.name)
    if suspect:
        start = healthy[-1].path.name if healthy else "its starting model"
        log.warning("The run had diverged, so it goes back to %s. The later checkpoints are now in %s.", start, folder)
    return find_resumable(staging)
