"""Uploads an exported model to the Hugging Face Hub, from the login node."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.utils import validate_repo_id

from trainer.checkpoint.exported import RECORD, export_damage
from trainer.errors import BadInput, RunError


def check_access(repository: str) -> None:
    """Raises `BadInput` unless the repository's name is valid and the user is logged in with write access.

    This runs before the export is queued, so that the user doesn't wait for a job only to see the upload fail.
    """
    with _explaining(BadInput, "check the name, and log in with `hf auth login` or export HF_TOKEN"):
        validate_repo_id(repository)
        user = HfApi().whoami()
    owners = [user["name"], *(organization["name"] for organization in user.get("orgs", ()))]
    if "/" in repository and (owner := repository.partition("/")[0]).lower() not in map(str.lower, owners):
        raise BadInput(f"--upload: you are not a member of {owner}; you can upload to {', '.join(owners)}")
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise BadInput("--upload: your Hugging Face token is read-only; log in with one that has write access")


def upload(folder: Path, repository: str) -> str:
    """Uploads the folder and returns the repository's address. A new repository is private."""
    if damage := export_damage(folder):
        raise BadInput(f"--upload: {damage}; export the checkpoint to a new folder")
    with _explaining(RunError, f"the model is still in {folder}, and the same command tries the upload again"):
        address = HfApi().create_repo(repository, private=True, exist_ok=True)
        HfApi().upload_folder(
            repo_id=address.repo_id,
            folder_path=folder,
            ignore_patterns=[RECORD],
            commit_message=f"Upload {folder.name}",
        )
    return str(address)


@contextlib.contextmanager
def _explaining(kind: type[BadInput] | type[RunError], advice: str) -> Iterator[None]:
    """Re-raises any exception from the block as `kind`, with `advice` added to its message."""
    try:
        yield
    except Exception as error:  # The Hub client raises its own exceptions, its HTTP library's and OSError.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise kind(f"--upload: {cause.rstrip('.')}; {advice}") from error
