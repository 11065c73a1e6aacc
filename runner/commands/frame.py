"""The arguments that several commands take, and how those that hand work over end."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from runner.plan import Plan, find_site, load_site, output_folder
from runner.registry import run_name
from runner.status import read_statuses
from trainer.errors import EXIT_FAILED
from trainer.run_folder import RunFolder

EXIT_INTERRUPTED = 130

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="A job file.", show_default=False)]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Job or config keys to set.")]
RunName = Annotated[
    str, typer.Argument(metavar="RUN", help="The folder or name of a run, a sweep or SWEEP/POINT.", show_default=False)
]
SiteFile = Annotated[
    Path | None, typer.Option(help="By default $BATON_SITE, ./site.yaml or ~/.config/baton/site.yaml.")
]
Local = Annotated[
    bool, typer.Option("--local", help="Don't queue: run in the allocation that you are in, or else on this machine.")
]
Wait = Annotated[bool, typer.Option("--wait", help="Follow the work, and exit 0 only if all of it finishes.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def site_output(site: Path | None) -> Path:
    return output_folder(load_site(find_site(site)))


def attend(plans: Sequence[Plan], wait: bool, runs: Sequence[RunFolder] = ()) -> None:
    """`plans` were just handed over. `runs` are all that must finish, where those are more."""
    from runner.attend import report_end, take_turns, wait_for

    runs, local = runs or [plan.run for plan in plans], [plan for plan in plans if plan.is_local]
    if not wait and not local:
        return
    try:
        take_turns(local)
        ends = read_statuses(runs) if local and (len(runs) == 1 or not wait) else wait_for(runs)
    except KeyboardInterrupt:
        print("Nothing more starts." if local else "The work goes on.")
        raise typer.Exit(EXIT_INTERRUPTED) from None
    if not report_end(ends):
        raise typer.Exit(EXIT_FAILED)


def announce(plans: Sequence[Plan], wait: bool) -> None:
    """Says which jobs carry these runs."""
    from runner.attend import read_submission

    queued = [plan for plan in plans if not plan.is_local]
    for plan in queued:
        print(f"{run_name(plan.run)} is queued as job {read_submission(plan.run).job_id}, in {plan.run.path}")
    if len(queued) == 1 and not wait:
        print(f"To watch it: python -m runner logs -f {shlex.quote(str(queued[0].run.path))}")
