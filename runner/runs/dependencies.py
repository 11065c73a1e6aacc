"""Supports `submit --after`, where a run starts from the final model of a parent run that may not have finished."""

from pathlib import Path

from runner.host.attempts import FINISHED, read_attempts
from runner.host.launch import Submission
from runner.runs.recovery import recover_submission
from trainer.config.yaml_io import read_yaml
from trainer.errors import BadInput
from trainer.run.folder import RunFolder
from trainer.run.identity import Identity, describe_model
from trainer.run.stored import DamagedFile

_AWAITED = "whatever will be in "


def awaited_model(folder: str) -> str:
    """Returns a placeholder for the fingerprint of a model that doesn't exist yet, to store in a run's identity."""
    return _AWAITED + folder


def awaits_model(identity: Identity) -> bool:
    """Returns whether the identity still holds the placeholder instead of a model's fingerprint."""
    return str(identity.get("model.path")).startswith(_AWAITED)


def model_for_checks(folder: str) -> str:
    """Returns the model to run checks on while the model in `folder` does not exist yet.

    This follows the chain of parent runs back to the first model that exists. That model can stand in for the missing
    one, because training changes neither the architecture nor the tokenizer.
    """
    seen = set()
    while not Path(folder, "config.json").is_file() and RunFolder(Path(folder).parent).exists() and folder not in seen:
        seen.add(folder)
        folder = str(read_yaml(RunFolder(Path(folder).parent).config_file)["model"]["path"])
    return folder


def has_finished(run: RunFolder) -> bool:
    """Returns whether the run's latest submission has finished.

    It is not enough to check for the model folder: a run that finished and was then resumed still has its old model.
    """
    attempts = read_attempts(run) if run.exists() else []
    try:
        submission = Submission.read(run)
    except DamagedFile:
        submission = recover_submission(run)
    current = [attempt for attempt in attempts if submission and attempt.number >= submission.first_attempt]
    return any(attempt.outcome == FINISHED for attempt in current)


def adopt_parent_model(run: RunFolder, parent: RunFolder) -> None:
    """Checks that the parent has finished, and records the fingerprint of the parent's model in the run's identity.

    This is called on the node. Slurm's `afterok` dependency doesn't prove that the parent has finished, because the job
    of a cancelled or interrupted run also exits with 0. The check is skipped once this run has a checkpoint.
    """
    if not run.checkpoint_paths() and not has_finished(parent):
        raise BadInput(unfinished_parent(parent))
    record = run.read_record()
    if awaits_model(record["identity"]):
        record["identity"]["model.path"] = describe_model(str(parent.model))
        run.write_record(record)


def unfinished_parent(parent: RunFolder) -> str:
    """Returns the error message for a run whose parent ended without finishing."""
    return f"it was to start after {parent.path}, which did not finish; resume that run, and then submit this one again"
