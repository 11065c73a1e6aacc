"""Finds runs and sweeps by name, in the site's output folder and in a per-user registry of submitted runs."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

from runner.host.launch import root_folder
from runner.host.tickets import job_ids_of
from runner.runs.current_job import read_submission
from runner.runs.sweep_folder import SweepFolder
from trainer.errors import BadInput, suggest
from trainer.run.folder import RunFolder
from trainer.system.files import list_folder

AUX_JOBS_FOLDER = "errands"
"""The subfolder of a run that holds its auxiliary jobs: `eval`, `export`, `exec` and validation jobs."""
MAX_NAMES_SHOWN = 20

log = logging.getLogger(__name__)


def register(folders: Iterable[Path]) -> None:
    """Adds the folders of runs or sweeps to the user's registry, so that commands can find them by name."""
    known = set(_registered())
    try:
        if lines := [bytes(folder) + b"\n" for folder in folders if folder not in known]:
            _registry_file().parent.mkdir(parents=True, exist_ok=True)
            with _registry_file().open("a+b") as stream:
                # An interrupted write leaves a last line without a newline.
                is_torn = stream.tell() and os.pread(stream.fileno(), 1, stream.tell() - 1) != b"\n"
                stream.write((b"\n" if is_torn else b"") + b"".join(lines))
    except OSError as error:
        log.warning("Could not register the run in %s (%s); refer to it by its path.", _registry_file(), error.strerror)


def run_name(run: RunFolder) -> str:
    """Returns the name by which commands refer to a run: NAME, SWEEP/POINT or RUN/errands/JOB."""
    if run.path.parent.name == AUX_JOBS_FOLDER:
        return f"{run_name(RunFolder(run.path.parent.parent))}/{AUX_JOBS_FOLDER}/{run.path.name}"
    root = root_folder(run)
    return run.path.name if root == run.path else f"{root.name}/{run.path.name}"


def known_runs(output: Path) -> list[RunFolder]:
    """Returns the runs in the site's output folder, and the runs that this user has submitted anywhere else."""
    return _runs_in(_known_folders(output))


def find_runs(reference: str, output: Path) -> list[RunFolder]:
    """Returns the runs that a path, name or job id refers to: one run, a sweep's points, or all runs in a folder."""
    given = Path(os.path.abspath(Path(reference).expanduser()))  # noqa: PTH100
    if runs := _runs_at(given) or _runs_at(output / reference):
        return runs
    if runs := _runs_in(_subfolders(given)):
        return runs
    name, _, rest = reference.partition("/")
    folders = _known_folders(output)
    matches = [folder / rest for folder in folders if folder.name == name and _runs_at(folder / rest)]
    if not matches:
        runs = _runs_in(folders)
        matches = [run.path for run in runs if reference in (run.path.name, run_name(run))]
    if len(matches) > 1:
        raise BadInput(f"several runs are named {reference}; use a full path: {_format_names(list(map(str, matches)))}")
    if not matches and re.fullmatch(r"\d+(_\d+)?", reference):
        return _runs_of_job(reference, runs)
    if not matches:
        names = sorted({folder.name for folder in folders if folder.parent.name != AUX_JOBS_FOLDER})
        hint = suggest(reference, [*names, *map(run_name, runs)]) if runs else "there are no runs"
        raise BadInput(
            f"{reference} is not the folder or name of a run; "
            + (f"choose from {_format_names(names)}" if hint.startswith("choose") else hint)
        )
    return _runs_at(matches[0])


def find_run(reference: str, output: Path) -> RunFolder:
    """Returns the one run that a path or name refers to. Raises `BadInput` if it refers to several."""
    runs = find_runs(reference, output)
    if len(runs) > 1:
        raise BadInput(
            f"{reference} holds {len(runs):,} runs; name one of them: {_format_names(list(map(run_name, runs)))}"
        )
    return runs[0]


def _runs_of_job(job_id: str, runs: Iterable[RunFolder]) -> list[RunFolder]:
    """Returns the runs whose latest submission has this Slurm job, or a task of this job array.

    Earlier submissions don't count. Otherwise, cancelling an old job id would stop the job that replaced it.
    """
    found, origins = [], set()
    for run in runs:
        if not (submission := read_submission(run)) or submission.is_local:
            continue
        if any(job_id in (each, each.partition("_")[0]) for each in job_ids_of(run, submission)):
            found.append(run)
            origins.add((submission.cluster, root_folder(run)))
    if not found:
        raise BadInput(f"no run's latest submission has the Slurm job {job_id}; give a name that `baton status` shows")
    # The tasks of one array all have the same cluster and sweep. Unrelated runs can share an id if two clusters use
    # one file system, or after a cluster's ids wrap around.
    if len(origins) > 1:
        raise BadInput(f"several runs have had job {job_id}; name one: {_format_names(list(map(run_name, found)))}")
    return found


def _runs_at(folder: Path) -> list[RunFolder]:
    """Returns the run in this folder, or all the points if the folder holds a sweep. Otherwise the list is empty."""
    if RunFolder(folder).exists():
        return [RunFolder(folder)]
    return SweepFolder(folder).points() if SweepFolder(folder).exists() else []


def _runs_in(folders: Iterable[Path]) -> list[RunFolder]:
    """Returns the runs and sweep points in the folders. A sweep that can't be read is skipped with a warning."""
    runs = []
    for folder in folders:
        try:
            runs += _runs_at(folder)
        except (BadInput, OSError) as error:
            log.warning("Skipped %s: %s", folder, error)
    return runs


def _subfolders(folder: Path) -> list[Path]:
    """Returns a folder's entries. An inaccessible one is skipped with a warning, unless the registry lists it."""
    try:
        entries = list_folder(folder)
    except OSError as error:
        log.warning("Skipped %s, because it can't be read (%s).", folder, error.strerror)
        return []
    inaccessible = {entry for entry in entries if RunFolder(entry).is_inaccessible()}
    skipped = inaccessible and inaccessible - set(_registered())
    for entry in sorted(skipped):
        log.warning("Skipped %s, because you have no permission to read it.", entry)
    return [entry for entry in entries if entry not in skipped]


def _known_folders(output: Path) -> list[Path]:
    folders = (*_subfolders(output), *_registered())
    existing = (folder for folder in folders if RunFolder(folder).exists() or SweepFolder(folder).exists())
    return list({folder.resolve(): folder for folder in existing}.values())


def _format_names(names: list[str]) -> str:
    hidden = len(names) - MAX_NAMES_SHOWN
    return ", ".join(names[:MAX_NAMES_SHOWN]) + (f" and {hidden:,} more" if hidden > 0 else "")


def _registry_file() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "baton", "runs")


def _registered() -> list[Path]:
    try:
        lines = _registry_file().read_bytes().splitlines()
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        log.warning("Could not read %s (%s); refer to runs outside `output` by path.", _registry_file(), error.strerror)
        return []
    return [Path(os.fsdecode(line)) for line in lines if line.startswith(b"/")]
