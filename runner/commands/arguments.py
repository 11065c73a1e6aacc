"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from runner.job.plan import find_site, load_site, output_folder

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
