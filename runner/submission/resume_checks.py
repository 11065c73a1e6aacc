"""Checks that resuming a run is safe, both for the run itself and for other runs that use its model."""

import contextlib
import logging
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import ValidationError

from runner.checks.preflight import PreflightResult
from runner.host.attempts import FINISHED
from runner.host.launch import root_folder
from runner.job.plan import Plan
from runner.runs.dependencies import awaits_model, has_finished
from runner.runs.registry import known_runs
from runner.runs.status import read_statuses
from trainer.checkpoint.compatibility import lr_schedule_warning, require_compatible_model
from trainer.checkpoint.serialize import read_schedule
from trainer.checkpoint.store import readable_checkpoints
from trainer.config import Config
from trainer.config.yaml_io import read_yaml
from trainer.errors import BadInput
from trainer.run.folder import RunFolder

log = logging.getLogger(__name__)


def check_resume(runs: Sequence[tuple[Plan, PreflightResult]]) -> None:
    """Checks that the given runs can be resumed. Raises `BadInput` if not, and logs warnings about risky changes.

    Pass only runs that exist and still have work to do. That includes a finished run that is given more steps.
    """
    require_unused_models([plan.run for plan, _ in runs])
    for text in dict.fromkeys(text for plan, preflight in runs for text in _checkpoint_warnings(plan.run, preflight)):
        log.warning("%s", text)


def require_unused_models(runs: Sequence[RunFolder]) -> None:
    """Raises `BadInput` if a pending or running run uses the final model of one of `runs`.

    Resuming or restarting a run replaces its final model. A dependent run keeps no copy of that model, so its next
    attempt would fail. If the dependent run has stopped without finishing, this function only logs a warning.
    """
    owners = {run.model.resolve(): run for run in runs if os.path.exists(run.export_file)}  # noqa: PTH110
    others = set(known_runs(root_folder(runs[0]).parent)) - set(runs) if owners else ()
    owner_by_dependent = {
        run: owners[folder] for run in others for folder in _model_paths_used(run) if folder in owners
    }
    for status in read_statuses(list(owner_by_dependent)):
        owner = owner_by_dependent[status.run]
        if status.state == FINISHED or _awaits_unfinished(status.run, owner):
            continue
        conflict = f"{status.name} is {status.state} and needs {owner.model} as it is"
        branch = f"branch off instead: `submit JOB name=NAME --from {shlex.quote(str(owner.path))}`"
        if status.is_live:
            raise BadInput(f"{conflict}. Wait for that run, cancel it, or {branch}")
        advice = f"If you plan to resume {status.name}, copy that folder now, or cancel this submission and {branch}"
        log.warning("%s. %s", conflict, advice)


def _awaits_unfinished(run: RunFolder, parent: RunFolder) -> bool:
    """Returns whether the run is known to be waiting for its parent, and so has not read the parent's model yet."""
    with contextlib.suppress(BadInput):
        return awaits_model(run.read_record()["identity"]) and not has_finished(parent)
    return False


def _model_paths_used(run: RunFolder) -> list[Path]:
    """Returns the model paths in the run's config.

    Parsing is slow, so the result is empty unless the config's text contains `/model`, the folder that holds a run's
    final model. Errors are ignored, so that one broken run can't block the submission of other runs.
    """
    with contextlib.suppress(OSError, BadInput, ValidationError):
        if re.search(rb"/model\b", run.config_file.read_bytes()):
            paths = Config.model_validate(read_yaml(run.config_file)).model_paths
            return [Path(path).resolve() for path in paths.values()]
    return []


def _checkpoint_warnings(run: RunFolder, preflight: PreflightResult) -> Iterator[str]:
    """Checks the new config against the run's newest checkpoint, and yields warnings about changes."""
    config, record = preflight.config, run.read_record()
    for newest in readable_checkpoints(run)[-1:]:
        recorded, current = (
            {key: value for key, value in identity.items() if key.startswith("model.")}
            for identity in (record["identity"], preflight.identity)
        )
        if newest.weights_path and preflight.has_weights and recorded != current:
            require_compatible_model(config.model, newest.weights_path)
            if recorded["model.path"] != current["model.path"]:
                yield (
                    "Training continues from the checkpoint's weights. The new model.path supplies only the tokenizer, "
                    "the chat template and any KL reference; to train that model, start a new run."
                )
        if config.optim.schedule != "constant" and (schedule := read_schedule(newest.path)):
            run_id, lr_decay_steps = schedule
            if run_id == record["id"] and (text := lr_schedule_warning(config.optim, lr_decay_steps, preflight.steps)):
                yield text
