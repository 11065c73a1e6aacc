"""Submits a sweep: checks every point, and enqueues the points that are new or unfinished."""

import logging
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from runner.checks.preflight import PreflightResult, check_plans
from runner.host.attempts import FINISHED
from runner.job.plan import Plan
from runner.job.sweep_errors import SweepErrors
from runner.runs.parallel_io import for_each
from runner.runs.status import Status, read_statuses
from runner.runs.sweep_folder import SweepFolder
from runner.slurm.enqueue import enqueue
from runner.slurm.snapshot import Snapshotter, freeze_baton
from runner.submission.resume_checks import check_resume
from runner.submission.run import (
    SubmitOptions,
    budget_error,
    build_record,
    find_changes,
    is_finished,
    locked,
    move_aside,
    require_idle,
    require_valid_branch,
)
from runner.submission.run_files import RunFiles
from runner.sweep.planning import Sweep
from runner.sweep.snapshot import SweepSources
from trainer.errors import BadInput
from trainer.run.folder import RunFolder

NEW = "new"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepEntry:
    """One point of a sweep, and whether this submission runs it."""

    original: Plan
    """The plan with the user's original paths."""
    plan: Plan
    """The plan with those paths replaced by the sweep's snapshots."""
    preflight: PreflightResult
    state: str = NEW
    is_due: bool = True
    """Whether this submission runs the point."""
    skip_reason: str = ""
    """Why the point is skipped. This is empty for a point that is already pending, running or finished."""


def check_sweep(sweep: Sweep) -> list[SweepEntry]:
    """Returns what `submit_sweep` would do with each point, without downloading weights or changing the sweep."""
    _require_folder(sweep.folder, SubmitOptions())
    entries = _check_points(sweep.folder, sweep.plans, SweepSources.read(sweep.folder), fetch_weights=False)
    return _select_points(entries, read_statuses(sweep.folder.points()), SubmitOptions(), sweep.known)


def submit_sweep(sweep: Sweep, options: SubmitOptions) -> list[SweepEntry]:
    """Enqueues the points that are new or unfinished, and returns an entry for every point."""
    folder = sweep.folder
    _require_folder(folder, options)
    sources = SweepSources.fresh() if options.restart else SweepSources.read(folder)
    entries = _check_points(folder, sweep.plans, sources, fetch_weights=True, restart=options.restart)
    with locked(folder.path.parent):
        _require_folder(folder, options)
        statuses = [] if options.restart else read_statuses(folder.points())
        entries = _select_points(entries, statuses, options, sweep.known)
        _warn_if_start_differs(entries, statuses, options)
        if options.restart:
            move_aside(folder.path)
        sweep.write()
        _snapshot_points(folder, entries, options, sources)
        sources.write(folder)
        _enqueue(entries, sweep.max_parallel, statuses)
    return entries


def resume_points(
    folder: SweepFolder, plans: Sequence[Plan], options: SubmitOptions, is_whole: bool
) -> list[SweepEntry]:
    """Enqueues the unfinished points among `plans`, and returns an entry for each plan.

    `is_whole` is true if `plans` are all of the sweep's points. In that case, `--accept-changes` also updates the
    record of the sweep's snapshot, so points that are added later use the changed code, data and models too.
    """
    # These plans were read from run folders, so they already have the right paths. `sources` must record no paths,
    # or `_check_points` would replace the plans' paths with the recorded ones.
    sources = SweepSources.fresh() if options.accept_changes else SweepSources.read(folder).without_pins()
    entries = _check_points(folder, plans, sources, fetch_weights=True)
    with locked(folder.path.parent):
        statuses = read_statuses(folder.points())
        entries = _select_points(entries, statuses, options, None)
        _snapshot_points(folder, entries, options, sources)
        if is_whole and options.accept_changes and any(entry.is_due for entry in entries):
            old = folder.read_notes("sources")
            copies, models = old.get("copies", {}) | sources.copies, old.get("models", {}) | sources.models
            replace(sources, copies=copies, models=models).write(folder)
        _enqueue(entries, folder.read_record().max_parallel, statuses)
    return entries


def _require_folder(folder: SweepFolder, options: SubmitOptions) -> None:
    """Raises `BadInput` if the folder can't be used for the sweep, or can't be moved aside for `--restart`."""
    if options.restart and (folder.exists() or RunFolder(folder.path).exists()):
        require_idle(folder.path)
    elif not folder.exists():
        folder.require_unused()


def _check_points(
    folder: SweepFolder, original: Sequence[Plan], sources: SweepSources, fetch_weights: bool, restart: bool = False
) -> list[SweepEntry]:
    """Makes the plans use the sweep's snapshots, runs the preflight checks, and returns an entry for each plan."""
    plans, errors = [sources.pin(plan, folder) for plan in original], SweepErrors()
    results = check_plans(plans, fetch_weights, restart=restart)
    entries = [SweepEntry(*fields) for fields in zip(original, plans, results, strict=True)]
    for entry in entries:
        with errors.gather(entry.plan.name):
            sources.require_models(entry.original.config, entry.preflight.identity)
    errors.raise_any()
    return entries


def _select_points(
    entries: Sequence[SweepEntry], statuses: Sequence[Status], options: SubmitOptions, known: Collection[str] | None
) -> list[SweepEntry]:
    """Compares each entry with its folder, and returns the entries with `state` and `is_due` filled in.

    `known` has the names of the existing folders whose stored settings match a point. For `resume`, `known` is None.
    """
    by_run, errors, reviewed = {status.run: status for status in statuses}, SweepErrors(), []
    for entry in entries:
        with errors.gather(entry.plan.name):
            status = by_run.get(entry.plan.run)
            if not (status and status.is_damaged):
                require_valid_branch(entry.plan, entry.preflight, options)
            if status:
                entry = _select_existing_point(entry, status, options, known)
            elif not options.restart:
                entry.plan.run.require_unused()
            reviewed.append(entry)
    errors.raise_any()
    check_resume([(entry.plan, entry.preflight) for entry in reviewed if entry.is_due and entry.state != NEW])
    return reviewed


def _select_existing_point(
    entry: SweepEntry, status: Status, options: SubmitOptions, known: Collection[str] | None
) -> SweepEntry:
    """Decides whether a point whose folder already exists runs again."""
    plan = entry.plan
    skipped = replace(entry, state=status.state, is_due=False)
    if status.is_damaged:
        return replace(skipped, skip_reason=status.reason)
    changes = [] if options.accept_changes else find_changes(plan.run.read_record(), entry.preflight)
    if changes and plan.run.path.name not in (known or ()):
        advice = (
            "Add --accept-changes to resume with these changes"
            if known is None
            else "Sweep a changed key over its old and new values, give this sweep another name with name=NAME, "
            "or move the old one aside with `submit --restart`"
        )
        raise BadInput(
            f"{plan.root.path} holds points that began with other inputs:\n  " + "\n  ".join(changes) + f"\n{advice}"
        )
    if status.is_live:
        return skipped
    if is_finished(plan.run, entry.preflight):
        return replace(skipped, state=FINISHED)
    if changes:
        resume = f"python -m runner resume {shlex.quote(str(plan.run.path))}"
        return replace(skipped, skip_reason=f"it was changed with --accept-changes. To continue it: {resume}")
    message = budget_error(plan)
    return replace(skipped, is_due=not message, skip_reason=message or "")


def _warn_if_start_differs(entries: Sequence[SweepEntry], statuses: Sequence[Status], options: SubmitOptions) -> None:
    """Warns if the new points start from a different checkpoint than the existing points did.

    The mistake is easy to make, because a sweep doesn't remember `--from`. It is also hard to notice, because a report
    on the points doesn't show where they started.
    """
    earlier = next((status for status in statuses if not status.is_damaged), None)
    if earlier and any(entry.state == NEW for entry in entries):
        earlier_start = earlier.run.read_record().get("branched_from")
        if earlier_start != (options.branch.label if options.branch else None):
            log.warning(
                "The new points start from %s, but %s began from %s. Repeat --from with each submission.",
                options.branch.label if options.branch else "model.path",
                earlier.name,
                earlier_start or "model.path",
            )


def _snapshot_points(
    folder: SweepFolder, entries: Sequence[SweepEntry], options: SubmitOptions, sources: SweepSources
) -> None:
    """Snapshots the code and data of the points that will run, and writes their run files.

    New snapshots are added to `sources`.
    """
    root, snapshotter = sources.root(folder), Snapshotter()
    seen, files = set(), []
    if not root.host_libraries.exists():
        freeze_baton(root)
    for entry in (entry for entry in entries if entry.is_due):
        plan, preflight = entry.plan, entry.preflight
        record = build_record(plan, preflight, options) | {"sweep": folder.path.name}
        files.append(RunFiles.freeze(plan, entry.original, preflight, record, snapshotter))
        origins = files[-1].record["origins"]
        if (key := (id(preflight.code), *origins)) not in seen:
            seen.add(key)
            sources.add_copies(origins, preflight.code, root.frozen)
        sources.add_models(entry.original.config, preflight.config, preflight.identity)
    for_each(RunFiles.write, files)


def _enqueue(entries: Sequence[SweepEntry], max_parallel: int | None, statuses: Sequence[Status]) -> None:
    due = [entry.plan for entry in entries if entry.is_due]
    enqueue(due, max_parallel, [status for status in statuses if status.is_live])
