"""Finds runs by name, wherever their jobs put them."""

import logging
import os
from pathlib import Path

from trainer.config.layers import suggest
from trainer.errors import BadInput
from trainer.run_folder import RunFolder, list_folder

log = logging.getLogger(__name__)


def register(run: RunFolder) -> None:
    if run.path in _registered():
        return
    try:
        _registry_file().parent.mkdir(parents=True, exist_ok=True)
        with _registry_file().open("ab") as stream:
            stream.write(bytes(run.path) + b"\n")
    except OSError as error:
        log.warning("Could not note the run in %s (%s); name it by its folder.", _registry_file(), error.strerror)


def known_runs(output: Path) -> list[RunFolder]:
    """Those in the site's output folder, and those that this user has submitted anywhere."""
    runs = (RunFolder(path) for path in (*list_folder(output), *_registered()))
    return list({run.path.resolve(): run for run in runs if run.exists()}.values())


def find_runs(reference: str, output: Path) -> list[RunFolder]:
    """A run, or all the runs in a folder."""
    folder = Path(reference).expanduser().absolute()
    inside = [run for run in map(RunFolder, list_folder(folder)) if run.exists()]
    return inside if inside and not RunFolder(folder).exists() else [find_run(reference, output)]


def find_run(reference: str, output: Path) -> RunFolder:
    for path in (Path(os.path.abspath(Path(reference).expanduser())), output / reference):  # noqa: PTH100
        if RunFolder(path).exists():
            return RunFolder(path)
    runs = known_runs(output)
    named = [run for run in runs if run.path.name == reference]
    if len(named) > 1:
        raise BadInput(
            f"several runs are named {reference}; give its folder: {', '.join(str(run.path) for run in named)}"
        )
    if not named:
        names = sorted({run.path.name for run in runs})
        raise BadInput(
            f"{reference} is no run's folder or name; {suggest(reference, names) if names else 'there are no runs'}"
        )
    return named[0]


def _registry_file() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "baton", "runs")


def _registered() -> list[Path]:
    try:
        return [Path(os.fsdecode(line)) for line in _registry_file().read_bytes().splitlines()]
    except OSError:
        return []
