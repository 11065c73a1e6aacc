"""Submits one run: checks the job, compares it with any run already in its folder, snapshots it and enqueues it."""

import contextlib
import errno
import fcntl
import itertools
import logging
import os
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from runner.checks.preflight import PreflightResult, check_plan
from runner.host.attempts import device_hours, read_attempts
from runner.job.plan import Plan
from runner.runs.branch import Branch
from runner.runs.dependencies import awaits_model
from runner.runs.registry import AUX_JOBS_FOLDER
from runner.runs.status import read_statuses
from runner.runs.sweep_folder import SweepFolder
from runner.slurm.enqueue import enqueue
from runner.slurm.interrupts import raise_if_interrupted
from runner.slurm.snapshot import Snapshotter, freeze_baton
from runner.submission.resume_checks import check_resume, require_unused_models
from runner.submission.run_files import RunFiles
from trainer.checkpoint.exported import export_damage
from trainer.errors import BadInput
from trainer.run.folder import RunFolder
from trainer.run.identity import differences, new_record, package_versions, record_changes
from trainer.run.record import RunRecord

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SubmitOptions:
    """The command-line options that say how to treat an existing run, or which checkpoint to branch from."""

    restart: bool = False
    accept_changes: bool = False
    branch: Branch | None = None


def submit(plan: Plan, options: SubmitOptions) -> bool:
    """Enqueues the run and returns True, or returns False if the run has already finished."""
    # The slow checks run outside the lock, and the folder may change meanwhile. So `_should_run` checks the folder
    # again once the lock is held.
    _require_free(plan.run, options)
    preflight = check_plan(plan, fetch_weights=True, restart=options.restart)
    with locked(plan.run.path.parent):
        if not _should_run(plan, preflight, options):
            return False
        if options.restart:
            move_aside(plan.run.path)
        freeze_baton(plan.root)
        RunFiles.freeze(plan, plan, preflight, build_record(plan, preflight, options), Snapshotter()).write()
        enqueue([plan])
    return True


def _should_run(plan: Plan, preflight: PreflightResult, options: SubmitOptions) -> bool:
    """Returns whether the run has work to do, or raises `BadInput` if it can't be submitted. Writes nothing."""
    run = plan.run
    _require_free(run, options)
    require_valid_branch(plan, preflight, options)
    if options.restart or not run.exists():
        return True
    if not options.accept_changes:
        require_same(run, preflight)
    if is_finished(run, preflight):
        return False
    if message := budget_error(plan):
        raise BadInput(message)
    check_resume([(plan, preflight)])
    return True


def require_same(run: RunFolder, preflight: PreflightResult) -> None:
    """Raises `BadInput` if the job differs from the existing run in anything that affects the result."""
    if changes := find_changes(run.read_record(), preflight):
        raise BadInput(
            f"{run.path} holds a run that began with other inputs:\n  " + "\n  ".join(changes) + "\n"
            "Give the new run another name with name=NAME, move the old run aside with `submit --restart`, or resume "
            f"with the changes: `python -m runner resume {shlex.quote(str(run.path))} --accept-changes [KEY=VALUE...]`"
        )


def require_unused(run: RunFolder) -> None:
    """Raises `BadInput` if a new run can't be created in the folder, because it holds a sweep or other files."""
    if SweepFolder(run.path).exists():
        raise BadInput(
            f"{run.path} holds a sweep. Give this run another name with name=NAME, or move the sweep aside with "
            "`submit --restart`"
        )
    run.require_unused()


def require_idle(folder: Path) -> None:
    """Raises `BadInput` if the run in `folder`, or any point of the sweep in it, is pending or running."""
    runs = [RunFolder(folder)] if RunFolder(folder).exists() else SweepFolder(folder).points()
    if status := next((status for status in read_statuses(runs) if status.is_live), None):
        job = f" as job {status.job_id}" if status.job_id else ""
        raise BadInput(
            f"{status.run.path} is {status.state}{job}, and a run has one writer. Wait for it, give the new run "
            f"another name with name=NAME, or end the old one with `python -m runner cancel {shlex.quote(str(folder))}`"
        )


def require_valid_branch(plan: Plan, preflight: PreflightResult, options: SubmitOptions) -> None:
    """Raises `BadInput` if `--from` was given and this run can't start from that checkpoint."""
    if options.branch is None:
        return
    if options.restart and options.branch.parent.path.resolve().is_relative_to(plan.root.path.resolve()):
        raise BadInput(
            f"--from: --restart would move {options.branch.parent.path} aside; a branch needs a name of its own, "
            "so give one with name=NAME"
        )
    if options.restart or not plan.run.exists():
        options.branch.require_compatible(preflight.identity)
    elif plan.run.read_record().get("branched_from") != options.branch.label:
        raise BadInput(f"--from: {plan.root.path} exists already; give the branch another name with name=NAME")


def find_changes(record: RunRecord, preflight: PreflightResult) -> list[str]:
    """Returns a line for each setting, model, data file or code file that differs from the run's record."""
    old = record["identity"]
    new = {key: value for key, value in preflight.identity.items() if key != "model.path" or not awaits_model(old)}
    changes = differences({key: old[key] for key in new if key in old}, new)
    # New code files don't count as changes. A new file has no effect unless a recorded file is edited to use it.
    recorded, current = record.get("code", {}), preflight.code.identity()
    edits = differences(recorded, {name: current.get(name) for name in recorded})
    # A code file that the config names is also part of the identity, so `changes` may already report its edit. To avoid
    # a duplicate, an edit is left out if its new hash appears in `changes`.
    return changes + [edit for edit in edits if not any(edit.rpartition(" ")[2] in change for change in changes)]


def is_finished(run: RunFolder, preflight: PreflightResult) -> bool:
    """Returns whether the run has an intact final model that needs no further training.

    The step at which the model was exported must be at least the requested number of steps, and at least the step of
    the newest checkpoint.
    """
    if (run.exported_step() or 0) < max(preflight.steps, run.saved_step()):
        return False
    if damage := export_damage(run.model):
        log.warning("The model is damaged, so the run is resumed to export it again: %s.", damage)
    return damage is None


def budget_error(plan: Plan) -> str | None:
    """Returns an error message if the run has used up its `max_device_hours`, and None otherwise."""
    budget = plan.job.max_device_hours
    if budget is not None and (spent := device_hours(read_attempts(plan.run))) >= budget:
        return f"max_device_hours: the run has used {spent:.3g} of {budget:g}; raise it to continue"
    return None


def move_aside(folder: Path) -> None:
    """Renames the run or sweep in `folder` to `NAME.old-TIMESTAMP`.

    Raises `BadInput` if a pending or running job still needs the folder's files.
    """
    if RunFolder(folder).is_inaccessible() and folder.stat().st_uid != os.geteuid():
        raise BadInput(f"{folder} belongs to another user; give this run another name with name=NAME")
    if RunFolder(folder).exists() or SweepFolder(folder).exists():
        records = (*folder.glob(f"{AUX_JOBS_FOLDER}/*/run.json"), *folder.glob(f"*/{AUX_JOBS_FOLDER}/*/run.json"))
        for record in records:
            require_idle(record.parent)
        require_unused_models([RunFolder(folder)] if RunFolder(folder).exists() else SweepFolder(folder).points())
        name = f"{folder.name}.old-{time.strftime('%Y%m%d-%H%M%S')}"
        candidates = (folder.with_name(f"{name}-{number}" if number > 1 else name) for number in itertools.count(1))
        aside = next(path for path in candidates if not path.exists())
        folder.rename(aside)
        log.info("Moved the existing folder to %s", aside)


def build_record(plan: Plan, preflight: PreflightResult, options: SubmitOptions) -> RunRecord:
    """Returns the new contents of `run.json`. A new branch also gets a copy of its parent's checkpoint."""
    run = plan.run
    if run.exists():
        record = run.read_record()
        record_changes(record, run, find_changes(record, preflight))
    else:
        record = new_record(run, preflight.identity)
        if options.branch:
            options.branch.initialize(run, record)
    if plan.after:
        record["after"] = str(plan.after.path)
    code, versions = preflight.code.identity(), package_versions()
    return record | {"identity": preflight.identity, "code": code, "versions": versions, "steps": preflight.steps}


@contextlib.contextmanager
def locked(output: Path) -> Iterator[None]:
    """Locks `output`, the folder that holds the runs, against concurrent submissions.

    The lock file is outside the run's folder, because `--restart` may move that folder. If the user has pressed Ctrl-C,
    this raises `KeyboardInterrupt` instead of entering the block.
    """
    output.mkdir(parents=True, exist_ok=True)
    with Path(output, ".baton.lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError as error:
            # Lustre is often mounted without locks. Even then a run has a single writer, because a newer attempt
            # blocks the writes of an older one (see `trainer/checkpoint/staging.py`).
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        raise_if_interrupted()
        yield


def _require_free(run: RunFolder, options: SubmitOptions) -> None:
    """Raises `BadInput` if the folder is in use by an active job, or holds something that this run can't replace."""
    if run.exists() or (options.restart and SweepFolder(run.path).exists()):
        require_idle(run.path)
        # As a side effect, `read_record` reports a damaged `run.json` before the slow checks start.
        if not options.restart and run.read_record().get("is_baseline"):
            raise BadInput(f"{run.path} holds evaluations of a model; give this run another name with name=NAME")
    else:
        require_unused(run)
