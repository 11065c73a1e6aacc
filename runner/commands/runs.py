"""The commands that take runs or sweeps: `status`, `logs`, `resume` and `cancel`."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from runner.commands.after_submit import EXIT_INTERRUPTED
from runner.commands.arguments import Json, Local, Overrides, RunName, SiteFile, Wait, site_output
from runner.host.launch import root_folder
from runner.job.plan import override_key
from runner.job.sweep_errors import SweepErrors
from runner.runs.logs import LogReader, strip_escapes
from runner.runs.registry import find_runs, known_runs, run_name
from runner.runs.status import PENDING, RUNNING, read_statuses
from runner.runs.sweep_folder import SweepFolder
from runner.runs.tables import count_states, status_table
from trainer.errors import EXIT_FAILED, BadInput
from trainer.run.folder import RunFolder

log = logging.getLogger(__name__)


def status(
    runs: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="Runs or sweeps. By default all of your runs.")
    ] = None,
    site: SiteFile = None,
    as_json: Json = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Refresh the table until no run is pending or running.")
    ] = False,
) -> None:
    """Show the state and progress of each run, and why it is pending or has failed.

    The columns with times are:
    SAVED: the age of the newest checkpoint.
    TO GO: the estimated time to finish, at the speed of the last step.
    TIME LEFT: the time until the current attempt reaches its time limit.

    To see the full error of a failed run, name only that run.
    """
    if watch and as_json:
        raise BadInput("--watch shows a table, so it can't be combined with --json")
    output = site_output(site)
    folders = _find_all(runs, output) if runs else known_runs(output)
    if as_json:
        print(json.dumps([entry.to_json() for entry in read_statuses(folders)], indent=2))
    elif not folders:
        print(f"No runs in {output}, and none submitted elsewhere.")
    elif watch:
        from rich.console import Console

        from runner.runs import follow

        try:
            follow.watch(folders, Console())
        except KeyboardInterrupt:
            raise typer.Exit(EXIT_INTERRUPTED) from None
    else:
        statuses = read_statuses(folders)
        print(*status_table(statuses), sep="\n")
        if len(statuses) == 1 and "\n" in statuses[0].reason:
            print(strip_escapes(f"\n{statuses[0].reason}"))


def logs(
    run: RunName,
    attempt: Annotated[
        int | None, typer.Option(min=1, help="Print only this attempt. By default all attempts.")
    ] = None,
    node: Annotated[
        int, typer.Option(min=0, help="The rank of the node whose log to print. The trainer runs on node 0.")
    ] = 0,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the run ends, even across requeues.")
    ] = False,
    site: SiteFile = None,
) -> None:
    """Print a run's log. For a sweep, print every point's log, with the point's name before each line."""
    folders = find_runs(run, site_output(site))
    readers = [LogReader(folder, node, attempt or 1, attempt) for folder in folders]
    if follow:
        _follow(readers)
        return
    prefixes = [f"{strip_escapes(folder.path.name)} | " if len(folders) > 1 else "" for folder in folders]
    has_printed = False
    for prefix, reader in zip(prefixes, readers, strict=True):
        for line in reader.new_lines(is_last_call=True):
            has_printed = True
            print(prefix + line)
    if not has_printed:
        first, *others = read_statuses(folders)
        detail = f"The run has had {len(first.run.attempts())} attempts, and is {first.state}. {first.reason}"
        print(
            strip_escapes(
                f"No such log. {count_states(entry.state for entry in (first, *others)) if others else detail}"
            )
        )


def resume(
    run: RunName,
    overrides: Overrides = None,
    site: SiteFile = None,
    local: Local = False,
    wait: Wait = False,
    accept_changes: Annotated[
        bool,
        typer.Option(
            "--accept-changes", help="Accept changed settings, and use the current versions of your code and data."
        ),
    ] = False,
) -> None:
    """Resume a run, or the unfinished points of a sweep.

    Use this after an interruption, to train for more steps, or to move to other resources.
    """
    from runner.commands.submit_output import report_sweep, submit_and_report
    from runner.job.resume import find_damage, recorded_plan, with_original_files
    from runner.submission.dependencies import restore_dependencies
    from runner.submission.run import SubmitOptions, require_idle
    from runner.submission.sweep import resume_points

    folders, arguments = find_runs(run, site_output(site)), overrides or []
    sweep = SweepFolder(root_folder(folders[0]))
    errors, plans = SweepErrors(), []
    if len(folders) == 1:
        require_idle(folders[0].path)
    elif any(root_folder(folder) != sweep.path for folder in folders):
        raise BadInput(f"{run} holds several runs; resume one of them, or a sweep")
    elif swept := [argument for argument in arguments if override_key(argument) in sweep.read_record().keys]:
        raise BadInput(
            f"command line: {swept[0]}: the points differ in this key; resume one point, or submit the job again"
        )
    damaged = {}
    for folder in folders:
        with errors.gather(folder.path.name):
            try:
                plan = recorded_plan(folder, arguments, local)
                plans.append(with_original_files(plan) if accept_changes else plan)
            except BadInput:
                if not (damage := find_damage(folder)):
                    raise
                damaged[run_name(folder)] = damage
    errors.raise_any()
    if not plans:
        raise BadInput(*damaged.values())
    for name, damage in damaged.items():
        log.warning("%s is skipped: %s", name, strip_escapes(damage))
    plans, options = restore_dependencies(plans), SubmitOptions(accept_changes=accept_changes)
    # The user may have named the sweep through a symlink, so use the path that is recorded in the sweep's points.
    if (sweep := SweepFolder(root_folder(plans[0].run))).exists():
        report_sweep(sweep, resume_points(sweep, plans, options, len(folders) == len(sweep.points())), wait)
    else:
        submit_and_report(plans[0], options, wait)


def cancel(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs, sweeps or SWEEP/POINT.")],
    site: SiteFile = None,
) -> None:
    """Cancel runs, sweeps or single sweep points. A run that is training saves a checkpoint first. None is requeued."""
    from runner.runs.cancel import cancel as cancel_runs
    from runner.runs.current_job import is_in_backlog
    from runner.runs.evaluation_jobs import live_validation_jobs

    output = site_output(site)
    for name in runs:
        if len({root_folder(folder) for folder in find_runs(name, output)}) > 1:
            raise BadInput(f"{name} holds several runs or sweeps; name each one that you want to cancel")
    statuses = read_statuses(_find_all(runs, output))
    statuses += live_validation_jobs([entry.run for entry in statuses if entry.is_live])
    # A run in the backlog waits for another job of its sweep to queue it. If the sweep has no job left, the run doesn't
    # count as live. It must be cancelled anyway, because a job that is submitted later could still queue it.
    statuses = [
        replace(entry, state=PENDING) if not entry.is_live and is_in_backlog(entry.run) else entry for entry in statuses
    ]
    cancel_runs([entry for entry in statuses if entry.is_live])
    for entry in statuses:
        outcomes = {PENDING: "is cancelled", RUNNING: "is cancelled, and ends once it has saved"}
        ended = f"has no job to cancel: {entry.reason}" if entry.is_damaged else f"is {entry.state} already"
        print(strip_escapes(f"{entry.name} {outcomes.get(entry.state, ended)}."))


def _find_all(names: Sequence[str], output: Path) -> list[RunFolder]:
    return list(dict.fromkeys(run for name in names for run in find_runs(name, output)))


def _follow(readers: Sequence[LogReader]) -> None:
    from rich.console import Console

    from runner.runs.follow import follow, follow_many
    from runner.submission.wait import report_outcome

    try:
        runs = [reader.run for reader in readers]
        statuses = follow_many(runs, readers) if len(runs) > 1 else [follow(readers[0], Console())]
    except KeyboardInterrupt:
        print("Stopped following the log. The run continues.")
        raise typer.Exit(EXIT_INTERRUPTED) from None
    if not report_outcome(statuses):
        raise typer.Exit(EXIT_FAILED)
