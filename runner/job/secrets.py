"""Keeps the secrets in a job's `env` out of run folders, which other users can often read."""

import contextlib
import functools
import itertools
import logging
import re
from pathlib import Path

from runner.job.schema import Job
from trainer.config.yaml_io import read_yaml
from trainer.errors import BadInput
from trainer.system.secrets import is_secret

_ASSIGNMENT = re.compile(r"""\b([A-Za-z_]\w*)=["']?([^\s"'$`;]+)""")

log = logging.getLogger(__name__)


def refused_variables(job: Job, folder: Path) -> list[str]:
    """Returns the names of the variables in the job's `env` that are refused because they look like secrets.

    A secret that the run or sweep in `folder` already stores gets a warning instead, since refusing it would keep the
    run from resuming. A secret that a `setup` command assigns also gets only a warning.
    """
    for name, value in _ASSIGNMENT.findall("\n".join([*job.setup, *job.container.setup])):
        if is_secret(name, value):
            _warn_once(f"setup: {name} looks like a secret, and is written to the run's folder. Export it instead.")
    refused = []
    for name, value in job.env.items():
        if is_secret(name, value):
            if _is_stored(folder, name, value):
                _warn_once(f"env: {name} looks like a secret, and the run's job.yaml holds it. Consider revoking it.")
            else:
                refused.append(name)
    return refused


def _is_stored(folder: Path, name: str, value: str) -> bool:
    for run in itertools.chain([folder], (file.parent for file in folder.glob("*/run.json"))):
        with contextlib.suppress(BadInput, OSError):
            variables = read_yaml(run / "job.yaml").get("env") if (run / "run.json").exists() else None
            if isinstance(variables, dict) and variables.get(name) == value:
                return True
    return False


@functools.cache
def _warn_once(text: str) -> None:
    """Logs a warning only once, so that it isn't repeated for every point of a sweep."""
    log.warning("%s", text)
