"""Runs RL post-training as batch jobs on Slurm, or on this machine where there is none."""

import dataclasses
import json
import logging
import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from runner.examples import init
from runner.launch import Submission
from runner.logs import LogReader, plain
from runner.plan import Plan, find_site, has_slurm, load_site, make_plan, output_folder
from runner.registry import find_run, find_runs, known_runs
from runner.report.commands import COMMANDS as REPORT_COMMANDS
from runner.status import read_statuses
from runner.verl.command import import_verl
from trainer.errors import EXIT_BAD_INPUT, EXIT_FAILED, BadInput, Faults, RunError
from trainer.run_folder import RunFolder

# Commands import what reads models and data late, so that `status` and `--dry-run` answer at once.
if TYPE_CHECKING:
    from runner.submit import Intent

EXIT_INTERRUPTED = 130

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, help=__doc__)

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="A job file.", show_default=False)]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Job or config keys to set.")]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or name.", show_default=False)]
SiteFile = Annotated[
    Path | None, typer.Option(help="By default $BATON_SITE, ./site.yaml or ~/.config/baton/site.yaml.")
]
Local = Annotated[bool, typer.Option("--local", help="Run on this machine, although it has Slurm.")]
Wait = Annotated[bool, typer.Option("--wait", help="Follow the run, and exit 0 only if it finishes.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def submit(
    job: JobFile,
    overrides: Overrides = None,
    site: SiteFile = None,
    local: Local = False,
    wait: Wait = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the batch script and commands.")] = False,
    restart: Annotated[bool, typer.Option("--restart", help="Move a run of this name aside, and start anew.")] = False,
    parent: Annotated[
        str | None, typer.Option("--from", metavar="RUN[:STEP]", help="Branch off another run's checkpoint.")
    ] = None,
) -> None:
    """Check a job, fetch its model and data, freeze it and queue it. The same job again goes on with its run."""
    plan = make_plan(job, overrides or (), find_site(site), local or not (has_slurm() or dry_run))
    if dry_run:
        from runner.preview import preview

        print(*preview(plan), sep="\n")
        return
    from runner.branch import Branch
    from runner.submit import Intent

    _submit(plan, Intent(restart, branch=Branch.find(parent, plan.run.path.parent) if parent else None), wait)


@app.command()
def check(
    job: JobFile,
    overrides: Overrides = None,
    site: SiteFile = None,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Make every check of `submit`, and report on the data. It downloads no weights."""
    from runner.checks import check_plan
    from runner.submit import find_changes, refusal_of_changes

    plan = make_plan(job, overrides or (), find_site(site), local)
    checked = check_plan(plan, fetch_weights=False)
    if not plan.run.exists():
        plan.run.require_unused()
    elif changes := find_changes(plan.run.read_record(), checked):
        raise BadInput(refusal_of_changes(plan.run, changes))
    train, sets = (
        checked.inputs.train.report,
        {name: own.report for name, own in checked.inputs.validation.items()},
    )
    if as_json:
        entry = {
            "name": plan.job.name,
            "config": plan.config.model_dump(mode="json"),
            "data": dataclasses.asdict(train),
        }
        entry["validation"] = {name: dataclasses.asdict(report) for name, report in sets.items()}
        print(json.dumps({"runs": [entry]}, indent=2))
        return
    for title, report in {
        "data.train": train,
        **{f"validation.sets.{name}": sets[name] for name in sets},
    }.items():
        print(plain("\n  ".join([title, *report.lines()])))
    steps = plan.config.trainer.total_steps(train.used)
    passes = steps * plan.config.trainer.prompts_per_step / train.used
    print(f"{plan.job.name} is sound: {steps} steps, on {passes:.2g} times as many prompts as the data has.")


@app.command()
def fetch(job: JobFile, overrides: Overrides = None, site: SiteFile = None) -> None:
    """Download a job's model and data to the site's cache, for nodes that have no internet."""
    from trainer.model_files import ModelFiles
    from trainer.sources import list_sources, localize

    plan = make_plan(job, overrides or (), find_site(site), False)
    config, faults = localize(plan.config, plan.job.cache), Faults()
    faults.add(*ModelFiles(config.model.path).weight_faults())
    sources = [*list_sources(config, "model"), *list_sources(config, "data")]
    faults.add(*(f"{key}: no such file: {path}" for key, path in sources if path[0] == "/" and not Path(path).exists()))
    faults.raise_any()
    for key, path in sources:
        print(f"{key}: {path}")


@app.command()
def status(
    runs: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help="By default all of yours.")] = None,
    site: SiteFile = None,
    as_json: Json = False,
) -> None:
    """Show each run's state and step, and why it waits or failed."""
    output = _output(site)
    statuses = read_statuses([run for name in runs for run in find_runs(name, output)] if runs else known_runs(output))
    if as_json:
        print(json.dumps([entry.to_json() for entry in statuses], indent=2))
        return
    rows = [("NAME", "STATE", "STEP", "RESTARTS", "JOB", "REASON")]
    for entry in statuses:
        reason = plain(entry.reason).partition("\n")[0]
        rows.append(
            (
                entry.run.path.name,
                entry.state,
                str(entry.step),
                str(entry.restarts),
                entry.job_id or "",
                reason,
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows if statuses else [(f"No runs in {output}, and none submitted elsewhere.",)]:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


@app.command()
def logs(
    run: RunName,
    attempt: Annotated[int | None, typer.Option(min=1, help="Only this attempt; by default all.")] = None,
    node: Annotated[int, typer.Option(min=0, help="By its rank; the trainer runs on 0.")] = 0,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends, across requeues.")] = False,
    site: SiteFile = None,
) -> None:
    """Print a run's log."""
    folder = find_run(run, _output(site))
    reader = LogReader(folder, node, attempt or 1, attempt)
    if follow:
        _follow(folder, reader, stops_run=False)
    elif lines := list(reader.new_lines()):
        print(*lines, sep="\n")
    else:
        entry = read_statuses([folder])[0]
        print(
            plain(
                f"No such log. The run has had {len(folder.attempts())} attempts, and is {entry.state}. {entry.reason}"
            )
        )


@app.command()
def resume(
    run: RunName,
    overrides: Overrides = None,
    site: SiteFile = None,
    local: Local = False,
    wait: Wait = False,
    accept_changes: Annotated[
        bool,
        typer.Option("--accept-changes", help="Take changed settings, and your code and data as they are now."),
    ] = False,
) -> None:
    """Go on with a run: after an interruption, with more steps, or on other resources."""
    from runner.resume import resume_plan
    from runner.submit import Intent

    plan = resume_plan(find_run(run, _output(site)), overrides or (), local, accept_changes)
    _submit(plan, Intent(accept_changes=accept_changes), wait)


@app.command()
def cancel(runs: Annotated[list[str], typer.Argument(metavar="RUN...")], site: SiteFile = None) -> None:
    """End runs. Each saves first, and is not requeued."""
    from runner.cancel import cancel as cancel_run

    for entry in read_statuses([find_run(name, _output(site)) for name in runs]):
        if entry.is_live:
            cancel_run(entry)
        print(f"{entry.run.path.name} is {'cancelled' if entry.is_live else f'{entry.state} already'}.")


for command in REPORT_COMMANDS:
    app.command()(command)
app.command()(init)
app.command()(import_verl)


def _output(site: Path | None) -> Path:
    return output_folder(load_site(find_site(site)))


def _submit(plan: Plan, intent: "Intent", wait: bool) -> None:
    from runner.submit import submit as submit_plan

    run, job_id = plan.run, submit_plan(plan, intent)
    if job_id is None:
        print(f"{plan.job.name} is finished already; raise trainer.steps to go on. The model is in {run.model}")
        return
    print(f"{plan.job.name} {'runs here as process' if plan.is_local else 'is queued as job'} {job_id}, in {run.path}")
    submission = Submission.read(run)
    assert submission is not None
    if wait or plan.is_local:
        _follow(run, LogReader(run, 0, submission.first_attempt), stops_run=plan.is_local)
    else:
        print(f"To watch it: python -m runner logs -f {shlex.quote(str(run.path))}")


def _follow(run: RunFolder, reader: LogReader, stops_run: bool) -> None:
    from rich.console import Console

    from runner.follow import follow

    console = Console()
    try:
        end = follow(run, reader, console)
    except KeyboardInterrupt:
        if not stops_run:
            print("The run goes on.")
            raise typer.Exit(EXIT_INTERRUPTED) from None
        for attempt in run.attempts()[-1:]:
            attempt.stop_file.touch()
        end = follow(run, reader, console)
    if end.state != "finished":
        print(plain(f"{run.path.name}: {end.state}: {end.reason}"), file=sys.stderr)
        raise typer.Exit(EXIT_FAILED)
    print(f"{run.path.name} is finished. The model is in {run.model}")


def main() -> None:
    # Without torch, transformers says so on every start, and the login node needs none.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    for package in ("runner", "trainer"):
        logging.getLogger(package).addHandler(logging.StreamHandler())
        logging.getLogger(package).setLevel(logging.INFO)
        logging.getLogger(package).propagate = False
    try:
        app()
    except BadInput as error:
        print(*(plain(f"error: {fault}") for fault in error.faults), sep="\n", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
    except (RunError, OSError) as error:
        print(plain(f"error: {error}"), file=sys.stderr)
        sys.exit(EXIT_FAILED)
