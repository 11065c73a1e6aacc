"""The `init` command: copies the jobs, configs and sites that come with Baton into the current folder."""

import importlib.util
import os
from pathlib import Path

from trainer.errors import BadInput

FOLDERS = ("jobs", "configs")
SITE = Path("site.yaml")


def init() -> None:
    """Copy the example jobs, configs and sites into the current folder. Existing files are never overwritten.

    On a Slurm cluster, if you have no site file yet, this also writes a draft site.yaml from Slurm's partitions.
    """
    root = _examples_folder()
    names = [file.relative_to(root) for folder in FOLDERS for file in sorted((root / folder).rglob("*"))]
    names = [name for name in names if (root / name).is_file() and "__pycache__" not in name.parts]
    folders = dict.fromkeys(folder for name in names for folder in name.parents)
    if blocked := [folder for folder in folders if os.path.lexists(folder) and not folder.is_dir()]:
        raise BadInput(*(f"{folder} is not a folder; move it away, or go to another folder" for folder in blocked))
    for name in names:
        print(f"{_copy(root / name, name):<10} {name}")
    if _write_site():
        print("Check site.yaml, and add your account or image if needed; see configs/sites. Then run: baton doctor")
    elif importlib.util.find_spec("torch"):
        print("For a first run, on this machine's CPU: baton submit jobs/quickstart.yaml --local")
    else:
        print("Next, copy a file from configs/sites to site.yaml, describe your cluster in it, and run: baton doctor")


def _write_site() -> bool:
    """Writes a first site.yaml from Slurm's partitions, and returns whether it did."""
    from runner.job.plan import find_site, has_slurm
    from runner.submission.site_guess import guess_site
    from trainer.config.yaml_io import dump_yaml

    if not has_slurm() or find_site(None) or os.path.lexists(SITE):
        return False
    try:
        site, guesses = guess_site()
    except BadInput as error:
        print(f"{SITE} was not written, because Baton couldn't guess it from Slurm: {error}")
        return False
    SITE.write_text("".join(f"# {guess}\n" for guess in guesses) + dump_yaml(site), encoding="utf-8")
    print(f"{'wrote':<10} {SITE}", *(f"  {guess}" for guess in guesses), sep="\n")
    return True


def _examples_folder() -> Path:
    """Returns the folder that holds the examples.

    In an installed wheel, they are inside the `runner` package. In a git checkout, they are beside that package.
    """
    package = Path(__file__).parents[1]
    for root in (package / "shipped", package.parent):
        if (root / "jobs" / "quickstart.yaml").is_file():
            return root
    raise BadInput(f"{package} has no examples, so it may be a run's code snapshot; use an installed Baton")


def _copy(source: Path, target: Path) -> str:
    """Copies a file unless the target exists, and returns a label that says what happened."""
    content = source.read_bytes()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as stream:
            stream.write(content)
    except FileExistsError:
        return "same" if target.is_file() and target.read_bytes() == content else "kept yours"
    except PermissionError as error:
        raise BadInput(f"{error.filename}: {error.strerror}; go to a folder that you can write in") from error
    return "wrote"
