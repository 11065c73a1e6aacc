"""Opens a run's folder for training, and restores the run's state if it is resuming."""

import datetime
import logging
from collections.abc import Callable
from pathlib import Path

from trainer.checkpoint.compatibility import lr_schedule_warning
from trainer.checkpoint.serialize import read_state
from trainer.checkpoint.store import Checkpoint
from trainer.config import Config
from trainer.config.yaml_io import dump_yaml
from trainer.errors import BadInput
from trainer.images.store import pack_in
from trainer.run.folder import RunFolder
from trainer.run.identity import differences, identify, new_record, record_changes, settings_digest, validation_digest
from trainer.run.record import RunRecord
from trainer.sources.references import list_sources
from trainer.state import CurriculumState, HealthState, PoolState, TrainState
from trainer.system.files import list_folder, write_file

BATCH_KEYS = ("rollout.temperature", "algorithm.loss")
"""If one of these keys changes, the responses or old log-probs of a half-trained batch are no longer valid."""
KL_KEYS = ("algorithm.kl.coefficient", "algorithm.kl.target")
"""The keys that reset an adaptive KL coefficient when they change."""
LAST_CHANGE = "last accepted change"
"""The entry of `TrainState.fingerprint` that holds the time of the newest entry under `changes` in `run.json`."""
IMAGES = "the data or the processing of images"
"""The entry of `TrainState.fingerprint` that holds a digest of the training data and the image settings.

Like a change to `BATCH_KEYS`, a change to it invalidates a half-trained batch, which only refers to its images.
"""

log = logging.getLogger(__name__)


def open_run(run: RunFolder, config: Config, accept_changes: bool, date: datetime.date | None = None) -> RunRecord:
    """Creates the run's record, or checks that the config still matches it, and returns the record.

    If the runner started the job, it has already created the record. Changed inputs raise `BadInput`, unless
    `accept_changes` is set.
    """
    identity = identify(config)
    if not run.exists():
        run.require_unused()
    record = run.read_record() if run.exists() else new_record(run, identity)
    if date and not run.exists():
        # The record gets the date with which the prompts were rendered, because midnight may have passed since then.
        record["date"] = date.isoformat()
    changes = differences(record["identity"], identity)
    if changes and not accept_changes:
        raise BadInput(
            f"{run.path} holds a run that began with other inputs:\n  " + "\n  ".join(changes) + "\n"
            "Use another folder, or pass --accept-changes to resume with the new ones."
        )
    run.path.mkdir(parents=True, exist_ok=True)
    if changes or not run.exists():
        record_changes(record, run, changes)
        run.write_record(record | {"identity": identity})
    text = dump_yaml(config.model_dump(mode="json"))
    if not run.config_file.exists() or run.config_file.read_text(encoding="utf-8") != text:
        write_file(run.config_file, text)
    return record | {"identity": identity}


def restore_state(
    checkpoint: Checkpoint | None,
    record: RunRecord,
    config: Config,
    steps: int,
    find_images: Callable[[str], str] = str,
) -> TrainState:
    """Returns the `TrainState` to start from. Without a checkpoint, it is a new state.

    Otherwise it is the checkpoint's state, minus any part that is invalid because a setting or an input has changed.
    """
    settings, sets = settings_digest(record["identity"]), validation_digest(config)
    critic = (record["identity"].get("critic.path") or "the starting model") if config.has_critic else ""
    fingerprint = {key: record["identity"][key] for key in (*BATCH_KEYS, *KL_KEYS)}
    # Some changes alter no setting, such as an edit to a module that the reward imports. They can be detected only by
    # the entry that `--accept-changes` adds to the run's record.
    fingerprint[LAST_CHANGE] = _last_change(record)
    if config.model.vision:
        keys = ("data.train", "data.max_image_tokens", "data.processor_kwargs")
        fingerprint[IMAGES] = settings_digest({key: record["identity"][key] for key in keys})
    curriculum = _curriculum_digest(record, config)
    if checkpoint is None:
        state = TrainState(
            record["id"], settings, steps, critic_init=critic, validation_digest=sets, fingerprint=fingerprint
        )
        state.health.finite_updates = state.health.healthy_updates = 0
        state.curriculum.settings_digest = curriculum
        return state
    log.info("Resuming from %s.", checkpoint.path.name)
    state = read_state(checkpoint.path, find_images)
    changed = {key for key, value in state.fingerprint.items() if fingerprint.get(key) != value}
    if state.run_id != record["id"] or state.health.finite_updates is None:
        # A branch starts without its parent's warnings, and has no earlier checkpoint to roll back to. A checkpoint of
        # release 0.1.0 has no health record, so it is treated the same way.
        updates = state.updates
        state.health = HealthState(finite_updates=updates, healthy_updates=updates, has_had_gradient=updates > 0)
    if state.run_id != record["id"]:
        if "branched_from" not in record:
            log.warning("%s was saved by another run. This run continues from it, as a branch would.", checkpoint.path)
        # A branch is a new run, so its learning-rate schedule ends at its own last step.
        state.run_id, state.lr_decay_steps = record["id"], steps
    if state.critic_init != critic:
        state.critic_init, state.critic_steps, state.critic_updates = critic, 0, 0
    if state.validation_digest != sets:
        state.validation = PoolState()
    if state.settings_digest != settings or changed:
        _drop_outdated(state, changed)
        # The range of scores seen so far is forgotten, because the reward may now have another scale.
        state.health.score_range = []
    elif len(state.pool.filtered) >= config.algorithm.max_filtered_batches * config.trainer.prompts_per_step:
        # Dynamic sampling gave up on this step. The cause may have been temporary, such as a judge's outage, so the
        # step is sampled again from its start.
        state.pool = state.pool.restarted()
    if state.curriculum.settings_digest != curriculum:
        step = state.step + 1 + (state.batch is not None)
        state.curriculum = CurriculumState(curriculum, step, state.pool.next_group_id)
    state.settings_digest, state.validation_digest, state.fingerprint = settings, sets, fingerprint
    if warning := lr_schedule_warning(config.optim, state.lr_decay_steps, steps):
        log.warning("%s", warning)
    return state


def image_finder(config: Config, run: RunFolder) -> Callable[[str], str]:
    """Returns a function that maps an image file's path in a checkpoint to the file's current path.

    The two paths differ in a branch, and in a run that has been moved.
    """
    packs = filter(None, (pack_in(data) for _, data in list_sources(config, "data")))
    by_name = {file.name: str(file) for file in (*packs, *list_folder(run.images))}
    return lambda file: by_name.get(Path(file).name, file)


def has_changed_since(state: TrainState, record: RunRecord) -> bool:
    """Returns whether the run's settings, code or data have changed since the attempt that saved `state`."""
    is_edited = state.fingerprint.get(LAST_CHANGE) != _last_change(record)
    return is_edited or state.settings_digest != settings_digest(record["identity"])


def _curriculum_digest(record: RunRecord, config: Config) -> str:
    """Returns a digest of the data settings, the model and the curriculum's class name.

    If the digest changes, the curriculum starts over. The curriculum's options and code are left out, so that editing
    them doesn't reset its state.
    """
    if config.data.curriculum is None:
        return ""
    data = {key: value for key, value in record["identity"].items() if key.startswith(("data.", "model.path"))}
    kept = {key: value for key, value in data.items() if not key.startswith("data.curriculum")}
    return settings_digest(kept | {"class": config.data.curriculum.rpartition(":")[2]})


def _last_change(record: RunRecord) -> float | None:
    return record["changes"][-1]["time"] if record["changes"] else None


def _drop_outdated(state: TrainState, changed: set[str]) -> None:
    """Drops the responses that were sampled or graded under the old settings.

    A batch is kept if some of its updates are already done. Its remaining updates are skipped if `changed` includes
    `IMAGES` or one of `BATCH_KEYS`.
    """
    state.pool, state.validation = state.pool.restarted(), PoolState()
    if state.batch and not state.batch.update_metrics:
        state.pool, state.batch = PoolState(state.batch.groups[0].group_id), None
    if state.batch and state.batch.pending_updates and (keys := sorted(changed & {*BATCH_KEYS, IMAGES})):
        log.warning("Skipping the rest of this step's updates, because %s has changed since it began.", keys[0])
        state.batch.pending_updates.clear()
    if changed & set(KL_KEYS):
        state.kl_scale = 1.0
