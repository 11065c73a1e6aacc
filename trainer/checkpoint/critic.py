"""Finds the config and tokenizer that an export of the critic needs. A checkpoint stores neither for the critic."""

from pathlib import Path

from trainer.checkpoint.manifest import CRITIC, MODEL_FILES
from trainer.checkpoint.store import Checkpoint
from trainer.config.yaml_io import read_yaml
from trainer.errors import BadInput
from trainer.run.folder import RunFolder


def critic_files(checkpoint: Checkpoint) -> Path:
    """Returns the folder with the critic's config and tokenizer, or raises `BadInput` if there is no critic.

    That folder is `critic.path` if it is set, and otherwise the checkpoint's copy of the policy's files.
    """
    weights = checkpoint.weights_path
    if weights is None or not (weights / CRITIC).is_dir():
        raise BadInput(f"--critic: {checkpoint.path} has no critic")
    configs = (run.config_file for run in map(RunFolder, checkpoint.path.parents) if run.exists())
    config = next((read_yaml(file) for file in configs if file.is_file()), {})
    if (path := config.get("critic", {}).get("path")) is None:
        return weights / MODEL_FILES
    if not Path(path, "config.json").is_file():
        raise BadInput(f"--critic: the critic started from {path}, whose config.json is gone; restore or fetch it")
    return Path(path)
