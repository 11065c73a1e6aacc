"""Writes the converted values as a job file and a config file, and checks them as `submit` would."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.job.plan import make_plan
from runner.job.schema import Job
from runner.verl.values import RecipePath
from trainer.config.overrides import merge
from trainer.config.yaml_io import Tree, dump_yaml
from trainer.errors import BadInput


def file_texts(
    values: Mapping[str, Any], folder: Path, job: Path, config: Path, header: Sequence[str]
) -> dict[Path, str]:
    """Returns the text of the job file and of the config file, by path.

    The recipe's paths are relative to `folder`. The lines of `header` become a comment at the top of the config.
    """
    job_tree: Tree = {"name": values["name"], "config": os.path.relpath(config, job.parent)}
    config_tree: Tree = {}
    for key, value in values.items():
        tree = _rebase_paths(value, folder, config.parent)
        for part in reversed(key.split(".")):
            tree = {part: tree}
        if key.partition(".")[0] in Job.model_fields:
            job_tree = merge(job_tree, tree) if key != "name" else job_tree
        else:
            config_tree = merge(config_tree, tree)
    comment = "".join(f"# {line}\n" for line in ["Converted from a verl recipe.", *header])
    return {job: dump_yaml(job_tree), config: comment + dump_yaml(config_tree)}


def write_new(texts: Mapping[Path, str]) -> None:
    """Writes all the files or none of them. Refuses if a file exists already with different content."""
    new = {file: text for file, text in texts.items() if not (file.is_file() and file.read_bytes() == text.encode())}
    if existing := [file for file in new if os.path.lexists(file)]:
        raise BadInput(*(f"{file} exists, and is left as it is; move it away, or give --name" for file in existing))
    written = []
    try:
        for file, text in new.items():
            file.parent.mkdir(exist_ok=True)
            with file.open("x", encoding="utf-8") as stream:
                written.append(file)
                stream.write(text)
    except OSError as error:
        for file in written:
            file.unlink()
        raise BadInput(f"{error.filename}: {error.strerror}; run import-verl in a writable folder") from error


def submit_errors(job: Path, unresolved: Sequence[str]) -> list[str]:
    """Returns the errors that `submit --dry-run` would give, except those about the `unresolved` keys."""
    try:
        make_plan(job, (), None, False)
    except BadInput as error:
        errors = [message.replace(f"{Path.cwd()}{os.sep}", "") for message in error.errors]
        return [
            message
            for message in errors
            if not any(re.search(rf": {re.escape(key)}[.:]", message) for key in unresolved)
        ]
    return []


def _rebase_paths(value: Any, folder: Path, config_folder: Path) -> Any:
    """Replaces each `RecipePath` in the value by a string that names the same file from the config's folder."""
    if isinstance(value, dict):
        return {key: _rebase_paths(item, folder, config_folder) for key, item in value.items()}
    if isinstance(value, list):
        return [_rebase_paths(item, folder, config_folder) for item in value]
    if not isinstance(value, RecipePath):
        return value
    path = folder / value.path
    is_folder = os.path.isdir(path)  # noqa: PTH112 (Path raises for a long name)
    is_hub_name = value.may_be_hub_name and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", value.path) and not is_folder
    if is_hub_name or not value.path or value.path.startswith(("/", "~", "$")) or "://" in value.path:
        return value.path + value.suffix
    # If the config's folder is a symlink, `..` would lead to the parent of the link's target.
    can_be_relative = path.is_relative_to(Path.cwd()) and not config_folder.is_symlink()
    return (os.path.relpath(path, config_folder) if can_be_relative else str(path)) + value.suffix
