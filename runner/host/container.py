"""The command that starts a program in a job's image, under each runtime."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer.errors import BadInput

PYXIS = "pyxis"
IMAGE_PYTHON = "python3"
HOST_VARIABLES = (
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "VIRTUAL_ENV", "CONDA_PREFIX"),
    *("CC", "CXX", "LD_PRELOAD", "BASH_ENV"),
)
"""These name the host's software, and are kept out of the container."""
MAX_LINKS = 40


@dataclass(frozen=True)
class Mount:
    source: str
    target: str
    is_read_only: bool = False

    @classmethod
    def parse(cls, text: str) -> Mount:
        """Of `SOURCE[:TARGET][:ro]`."""
        source, _, target = text.removesuffix(":ro").partition(":")
        return cls(source, target or source, text.endswith(":ro"))

    def __str__(self) -> str:
        return f"{self.source}:{self.target}{':ro' if self.is_read_only else ''}"

    @property
    def is_plain(self) -> bool:
        """pyxis knows no quoting: it splits its mounts at commas, colons and spaces, and gives them to a shell."""
        return bool(re.fullmatch(r"[\w./+=@-]+", self.source + self.target))

    def covers(self, other: Mount) -> bool:
        is_in_place = self.source == self.target and other.source == other.target
        return is_in_place and Path(other.source).is_relative_to(self.source)


@dataclass(frozen=True)
class Container:
    runtime: str
    image: str
    site_mounts: list[str]
    paths: list[str]
    """What the job reads and writes. Each is mounted in its own place, with whatever its links lead to."""
    driver_paths: list[str]
    device_flags: list[str]
    """Apptainer's."""
    device_variables: dict[str, str]
    """enroot's hooks read these."""
    setup: list[str]

    def mounts(self, scratch: str) -> list[Mount]:
        """Links are followed where this runs, since they may lead elsewhere on each node."""
        mounts = [Mount.parse(text) for text in self.site_mounts]
        places = {place for path in (*self.paths, scratch) for place in _places(Path(path))}
        # A place that is behind a link can be mounted only once the link's end is there.
        for place in sorted(places, key=lambda place: (place != place.resolve(), place.parts)):
            own = Mount(str(place), str(place))
            if place.parent != place and not any(mount.covers(own) and not mount.is_read_only for mount in mounts):
                mounts.append(own)
        return mounts + [Mount(path, path, is_read_only=True) for path in self.driver_paths]

    def command(self, mounts: Sequence[Mount], step_options: Sequence[str]) -> list[str]:
        """The program's words follow. Under pyxis it is a step of the job, with `step_options`."""
        if self.runtime != PYXIS:
            binds = [word for mount in mounts for word in _bind(mount)]
            # Without --no-eval, Apptainer runs any $(...) in the values that it passes on.
            return [self.runtime, "exec", "--no-eval", *self.device_flags, *binds, self.image]
        require_plain(mounts)
        return [
            *("srun", "--overlap", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", *step_options),
            *("--mpi=none", "--export=ALL", "--unbuffered", "--quiet"),
            f"--container-image={self.image}",
            f"--container-mounts={','.join(map(str, mounts))}",
            *([f"--container-env={','.join(self.device_variables)}"] if self.device_variables else []),
            *("--container-mount-home", "--no-container-remap-root", "--no-container-entrypoint"),
        ]

    def present(self, mounts: Sequence[Mount]) -> list[Mount]:
        """The site's own are kept, so that the runtime names one that is missing."""
        named = [Mount.parse(text) for text in self.site_mounts]
        return [mount for mount in mounts if mount in named or Path(mount.source).exists()]


def require_plain(mounts: Sequence[Mount]) -> None:
    if odd := [f"{mount.source!r}" for mount in mounts if not mount.is_plain]:
        raise BadInput(
            f"container.runtime: pyxis can't mount {' or '.join(odd)}; use paths of letters, digits and `_.+=@-`, or "
            "name a folder higher up that has such a path in container.mounts"
        )


def _bind(mount: Mount) -> list[str]:
    if mount.is_plain:
        return ["--bind", str(mount)]
    fields = ["type=bind", f"src={mount.source}", f"dst={mount.target}", *(["ro"] if mount.is_read_only else [])]
    return ["--mount", ",".join('"{}"'.format(field.replace('"', '""')) for field in fields)]


def _places(path: Path) -> Iterator[Path]:
    """A model in the hub's cache is a folder of links to files that lie elsewhere."""
    yield from (path, path.resolve()) if path.is_absolute() else (path,)
    for link in path.iterdir() if (path / "config.json").exists() else ():
        for _ in range(MAX_LINKS):
            if not link.is_symlink():
                break
            link = Path(os.path.normpath(link.parent / link.readlink()))
            yield from (link.parent, link.parent.resolve())
