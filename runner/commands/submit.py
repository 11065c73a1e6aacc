"""The commands that take a job file: `submit`, `check` and `fetch`."""

import dataclasses
import json
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from runner.commands.arguments import JobFile, Json, Local, Overrides, SiteFile, Wait, site_output
from runner.job.allocation import allocation_id
from runner.job.plan import JobFiles, Plan, find_site, has_slurm, override_key
from runner.runs.logs import strip_escapes
from runner.runs.registry import find_run
from runner.runs.tables import points_table
from runner.sweep.planning import Sweep, plan_sweep
from trainer.config.aliases import preferred_key
from trainer.errors import BadInput
from trainer.run.folder import RunFolder

# The modules that read models and data are imported inside the commands, so that `status` and `--dry-run` are fast.
if TYPE_CHECKING:
    from runner.checks.preflight import PreflightResult

Axes = Annotated[
    list[str] | None,
    typer.Option(
        "--sweep",
        metavar="KEY=[...]",
        help="Sweep a key over a list, or over a distribution such as {log_uniform: [1e-7, 1e-5]}. May be repeated.",
    ),
]

log = logging.getLogger(__name__)


def submit(
    job: JobFile,
    overrides: Overrides = None,
    axes: Axes = None,
    site: SiteFile = None,
    local: Local = False,
    wait: Wait = False,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Submit nothing. Print the batch script, the node commands and any sweep points."
        ),
    ] = False,
    restart: Annotated[
        bool,
        typer.Option("--restart", help="Move an existing run or sweep of this name aside, and start from scratch."),
    ] = False,
    source: Annotated[
        str | None, typer.Option("--from", metavar="RUN[:STEP]", help="Start a new run from another run's checkpoint.")
    ] = None,
    after: Annotated[
        str | None,
        typer.Option(metavar="RUN", help="Start the job once another run has finished, from that run's final model."),
    ] = None,
) -> None:
    """Check a job, download its model and data, snapshot its code and data, and queue it.

    Submitting the same job again resumes its run. For a sweep, only new and unfinished points run.
    """
    if source and after:
        raise BadInput("--from starts from a checkpoint and --after from a finished model; give one of them")
    arguments = overrides or []
    is_local = local or not (has_slurm() or dry_run)
    job_files = JobFiles(job, arguments, find_site(site), is_local)
    parent = find_run(after, job_files.output or site_output(site)) if after else None
    if parent:
        model = json.dumps(str(parent.model), ensure_ascii=False)
        job_files = JobFiles(job, [f"model.path={model}", *arguments], find_site(site), is_local)
    sweep, plans = _plan(job_files, arguments, axes, restart)
    if parent:
        from runner.submission.dependencies import depend_on_parent

        plans = depend_on_parent(parent, plans)
        sweep = sweep and dataclasses.replace(sweep, plans=plans)
    if dry_run:
        from runner.submission.dry_run import dry_run_lines, sweep_dry_run_lines

        print(*(sweep_dry_run_lines(sweep, restart) if sweep else dry_run_lines(plans[0])), sep="\n")
        return
    from runner.commands.submit_output import report_sweep, submit_and_report
    from runner.runs.branch import Branch
    from runner.submission.run import SubmitOptions
    from runner.submission.sweep import submit_sweep

    options = SubmitOptions(restart, branch=Branch.find(source, plans[0].root.path.parent) if source else None)
    if not is_local and (job_id := allocation_id()):
        log.info("This queues a separate job. To run inside job %s instead, add --local.", job_id)
    if sweep:
        report_sweep(sweep.folder, submit_sweep(sweep, options), wait)
    else:
        submit_and_report(plans[0], options, wait)


def check(
    job: JobFile,
    overrides: Overrides = None,
    axes: Axes = None,
    site: SiteFile = None,
    local: Local = False,
    as_json: Json = False,
) -> None:
    """Run all the checks of `submit` without submitting, and report on the data and any sweep points.

    Model weights are not downloaded.
    """
    from runner.checks.device_memory import describe_need
    from runner.checks.preflight import check_plan
    from runner.submission.resume_checks import check_resume
    from runner.submission.run import is_finished, require_same, require_unused
    from runner.submission.sweep import check_sweep

    sweep, plans = _plan(JobFiles(job, overrides or (), find_site(site), local), overrides or (), axes)
    if sweep:
        entries = check_sweep(sweep)
        results = [entry.preflight for entry in entries]
        table = points_table(
            plans, [entry.state for entry in entries], [entry.plan for entry in entries if entry.is_due]
        )
        summary = [*table, f"{sweep.folder.path.name} passed all checks."]
    else:
        plan, preflight = plans[0], check_plan(plans[0], fetch_weights=False)
        if plan.run.exists():
            require_same(plan.run, preflight)
            check_resume([] if is_finished(plan.run, preflight) else [(plan, preflight)])
        else:
            require_unused(plan.run)
        results = [preflight]
        epochs = preflight.steps * plan.config.trainer.prompts_per_step / preflight.train.used
        needs, save = [f"  {describe_need(need)}" for need in preflight.needs], preflight.save
        summary = [
            *(["estimated memory per device", *needs] if needs else []),
            *(["estimated time to save when stopped", f"  {save}", f"  {save.describe_windows()}"] if save else []),
            f"{plan.name} passed all checks: {preflight.steps} steps, or {epochs:.2g} epochs of the data.",
        ]
    if as_json:
        print(json.dumps({"runs": [_to_json(*pair) for pair in zip(plans, results, strict=True)]}, indent=2))
    else:
        print(*_data_reports(plans, results), *summary, sep="\n")


def fetch(job: JobFile, overrides: Overrides = None, axes: Axes = None, site: SiteFile = None) -> None:
    """Download the models, data, container image and requirements of a job or sweep, for nodes without internet."""
    from runner.software.fetch import fetch_plans

    _, plans = _plan(JobFiles(job, overrides or (), find_site(site), False), overrides or (), axes)
    for key, path in fetch_plans(plans):
        print(f"{key}: {path}")


def _plan(
    job_files: JobFiles, arguments: Sequence[str], axes: Sequence[str] | None, is_fresh: bool = False
) -> tuple[Sweep | None, list[Plan]]:
    """Returns the sweep and the plans of its points. If the job is not a sweep, returns `(None, [plan])`."""
    if job_files.sweep is None and not axes:
        return None, [job_files.plan()]
    sweep = plan_sweep(job_files, axes or (), is_fresh)
    for argument in arguments:
        if (key := override_key(argument)) in sweep.keys:
            log.warning("%s is swept, so each point's value overrides %s.", preferred_key(key), strip_escapes(argument))
    return sweep, sweep.plans


def _to_json(plan: Plan, preflight: "PreflightResult") -> dict[str, object]:
    return {
        "name": plan.name,
        "config": plan.config.model_dump(mode="json"),
        "data": dataclasses.asdict(preflight.train),
        "validation": {name: dataclasses.asdict(report) for name, report in preflight.validation.items()},
        "rewards": preflight.rewards.lines,
        "models": preflight.paths,
    }


def _data_reports(plans: Sequence[Plan], results: Sequence["PreflightResult"]) -> list[str]:
    """Returns the reports on data, rewards and models, without duplicates.

    If a report applies to only some of a sweep's points, its title names the first of those points.
    """
    runs_by_report: dict[tuple[str, ...], list[RunFolder]] = {}
    for plan, preflight in zip(plans, results, strict=True):
        sets = {f"validation.sets.{name}": report for name, report in preflight.validation.items()}
        for title, report in {"data.train": preflight.train, **sets}.items():
            runs_by_report.setdefault((title, *report.lines()), []).append(plan.run)
        if preflight.rewards.lines:
            runs_by_report.setdefault(("rewards", *preflight.rewards.lines), []).append(plan.run)
        runs_by_report.setdefault(("models", *preflight.paths), []).append(plan.run)
    return [
        strip_escapes(
            "\n  ".join([title if len(runs) == len(plans) else f"{title}, as in {runs[0].path.name}", *lines])
        )
        for (title, *lines), runs in runs_by_report.items()
    ]
