"""Checks a job, makes sure that it is the run that its folder holds, freezes it and queues it."""

import contextlib
import errno
import fcntl
import logging
import shlex
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner.attempts import device_hours, read_attempts
from runner.branch import Branch
from runner.checks import Checked, check_plan
from runner.executors import make_launch, queue
from runner.freeze import freeze_data, freeze_own_code
from runner.launch import Submission, frozen_folder, job_file
from runner.plan import Plan
from runner.registry import register
from runner.status import read_statuses
from trainer.config import Config
from trainer.config.yaml_text import dump_yaml
from trainer.errors import BadInput
from trainer.identity import differences, identify, new_record, package_versions, record_changes
from trainer.run_folder import RunFolder, write_file, write_json
from trainer.sources import list_sources

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Intent:
    """What the user wants done about a run that exists."""

    restart: bool = False
    accept_changes: bool = False
    branch: Branch | None = None


def submit(plan: Plan, intent: Intent) -> str | None:
    """Returns the job's id, or None if the run is finished already."""
    run = plan.run
    require_free(run)
    checked = check_plan(plan, fetch_weights=True)
    with _locked(run):
        require_free(run)
        identity, code = identify(checked.config), checked.code.identity()
        record = new_record(run, identity)
        if run.exists() and not intent.restart:
            record = run.read_record()
            changes = find_changes(record, checked)
            if changes and not intent.accept_changes:
                raise BadInput(refusal_of_changes(run, changes))
            if intent.branch and record.get("branched_from") != intent.branch.label:
                raise BadInput(f"--from: {run.path} exists already; give the branch another name with name=NAME")
            if _is_finished(run, checked):
                return None
            _require_budget(plan)
            record_changes(record, run, changes)
        else:
            _make_new(run, intent, record, identity)
        record |= {"identity": identity, "code": code, "versions": package_versions()}
        _freeze(plan, checked, record)
        submission = Submission(plan.is_local, socket.gethostname(), time.time(), len(run.attempts()) + 1)
        submission.write(run)
        register(run)
        job_id = queue(plan)
        replace(submission, job_id=job_id).write(run)
        return job_id


def require_free(run: RunFolder) -> None:
    if not run.exists():
        run.require_unused()
    elif (status := read_statuses([run])[0]).state in ("pending", "running"):
        raise BadInput(
            f"{run.path} is {status.state} as job {status.job_id}, and a run has one writer. Wait for it, give this "
            f"one another name with name=NAME, or end it with `python -m runner cancel {shlex.quote(str(run.path))}`"
        )


def find_changes(record: dict[str, Any], checked: Checked) -> list[str]:
    old, new = record["identity"], identify(checked.config, checked.has_weights)
    changes = differences({key: old.get(key) for key in new}, new)
    # A file that is new beside the user's code changes nothing, unless one that was there changes too.
    frozen, current = record.get("code", {}), checked.code.identity()
    edits = differences(frozen, {name: current.get(name) for name in frozen})
    return changes + [edit for edit in edits if not any(edit.rpartition(" ")[2] in change for change in changes)]


def refusal_of_changes(run: RunFolder, changes: list[str]) -> str:
    return (
        f"{run.path} holds a run that began with other inputs:\n  " + "\n  ".join(changes) + "\n"
        "Give this one another name with name=NAME, move the old run aside with `submit --restart`, or go on "
        f"with the changes: `python -m runner resume {shlex.quote(str(run.path))} --accept-changes [KEY=VALUE...]`"
    )


def _is_finished(run: RunFolder, checked: Checked) -> bool:
    steps = checked.config.trainer.total_steps(len(checked.inputs.train.prompts))
    return (run.exported_step() or 0) >= max(steps, run.saved_step())


def _require_budget(plan: Plan) -> None:
    spent, budget = device_hours(read_attempts(plan.run)), plan.job.max_device_hours
    if budget is not None and spent >= budget:
        raise BadInput(f"max_device_hours: the run has used {spent:.3g} of {budget:g}; raise it to go on")


def _make_new(run: RunFolder, intent: Intent, record: dict[str, Any], identity: dict[str, Any]) -> None:
    if intent.branch:
        intent.branch.require_fit(run, identity)
    if run.exists():
        aside = run.path.with_name(f"{run.path.name}.old-{time.strftime('%Y%m%d-%H%M%S')}")
        run.path.rename(aside)
        log.info("The old run is now in %s", aside)
    run.path.mkdir(exist_ok=True)
    if intent.branch:
        intent.branch.plant(run, record)


def _freeze(plan: Plan, checked: Checked, record: dict[str, Any]) -> None:
    run, frozen = plan.run, frozen_folder(plan.run)
    config = freeze_data(checked.code.freeze(checked.config, frozen), frozen)
    code = [checked.code.moved(entry, frozen) for entry in plan.job.code]
    freeze_own_code(run)
    make_launch(plan, checked.code.import_path(frozen)).write(run)
    # `resume --accept-changes` reads the user's own files again.
    pairs = [
        *zip(_references(config), _references(plan.config), strict=True),
        *zip(code, plan.job.code, strict=True),
    ]
    origins = record.get("origins", {})
    record["origins"] = {str(copy): origins.get(str(origin), str(origin)) for copy, origin in pairs}
    write_json(run.record_file, record)
    job = plan.job.model_copy(update={"config": run.config_file, "code": code, "output": run.path.parent})
    write_file(job_file(run), dump_yaml(job.model_dump(mode="json", exclude={"set"})))
    write_file(run.config_file, dump_yaml(config.model_dump(mode="json")))


def _references(config: Config) -> list[str]:
    return [reference for _, reference in (*list_sources(config, "data"), *list_sources(config, "code"))]


@contextlib.contextmanager
def _locked(run: RunFolder) -> Iterator[None]:
    """Against a second submit at the same moment. The lock lies beside the folder, which may be moved."""
    run.path.parent.mkdir(parents=True, exist_ok=True)
    with Path(run.path.parent, ".baton.lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError as error:
            # Lustre is often mounted without locks. The attempts' own fencing still leaves one writer.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        yield
