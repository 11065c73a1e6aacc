"""Builds the command that runs a program in a job's container image, for each container runtime."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trainer.errors import BadInput

PYXIS, SHIFTER, PODMAN = "pyxis", "shifter", "podman-hpc"
WITH_IMAGE_STORE = (SHIFTER, PODMAN)
"""The runtimes that keep images in a store of their own, and take an image's name instead of a file."""
PODMAN_OPTIONS = (
    *("--rm", "--interactive", "--pull=never", "--log-driver=none", "--entrypoint="),
    # Ray, the collectives and the stack dumps need the node's own addresses, shared memory and process ids.
    *("--network=host", "--ipc=host", "--pid=host", "--uts=host", "--pids-limit=-1"),
    # The user keeps their supplementary groups, because access to shared storage often depends on one of those groups.
    "--group-add=keep-groups",
)
IMAGE_PYTHON = "python3"
HOST_VARIABLES = (
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "VIRTUAL_ENV", "CONDA_PREFIX"),
    *("CC", "CXX", "LD_PRELOAD", "BASH_ENV"),
)
"""The variables that point at the host's software, and so are kept out of the container."""
IMAGE_VARIABLES = ("PATH", "LD_LIBRARY_PATH")
"""The variables that are not passed to podman, so that the container uses the image's values instead of the host's."""
MAX_LINKS = 40
"""The longest chain of symlinks that is followed. Linux has the same limit."""


@dataclass(frozen=True)
class Mount:
    """A bind mount of a host path into the container."""

    source: str
    target: str
    is_read_only: bool = False

    @classmethod
    def parse(cls, text: str) -> Mount:
        """Parses `SOURCE[:TARGET][:ro]`."""
        source, _, target = text.removesuffix(":ro").partition(":")
        return cls(source, target or source, text.endswith(":ro"))

    def __str__(self) -> str:
        return f"{self.source}:{self.target}{':ro' if self.is_read_only else ''}"

    @property
    def is_plain(self) -> bool:
        """Whether both paths are safe without quoting.

        pyxis has no quoting: it splits its mounts at commas, colons and spaces, and passes them to a shell.
        Shifter drops special characters from a path.
        """
        return bool(re.fullmatch(r"[\w./+=@-]+", self.source + self.target))

    def covers(self, other: Mount) -> bool:
        """Returns whether this mount already makes `other` visible.

        This can only be true if each of the two mounts has the same path in the container as on the host.
        """
        is_in_place = self.source == self.target and other.source == other.target
        return is_in_place and Path(other.source).is_relative_to(self.source)


@dataclass(frozen=True)
class Container:
    """The image that a job runs in, and the mounts and devices that the container needs from the host."""

    runtime: str
    image: str
    site_mounts: list[str]
    """The entries of `container.mounts`, each as `SOURCE[:TARGET][:ro]`."""
    paths: list[str]
    """The paths that the job reads and writes. They and their symlinks' targets keep their host paths when mounted."""
    driver_paths: list[str]
    """The host paths of the accelerator's driver, which are mounted read-only."""
    device_flags: list[str]
    """The flags that make the runtime expose the accelerators."""
    device_variables: dict[str, str]
    """The variables that expose the accelerators under pyxis. They are read by the hooks of enroot, its runtime."""
    setup: list[str]
    """The shell commands of `container.setup`."""
    options: list[str] = field(default_factory=list)
    """The entries of `container.options`."""

    def mounts(self, scratch: str) -> list[Mount]:
        """Returns all the mounts that the job needs.

        Symlinks are resolved on the machine that calls this, because they may point elsewhere on each node.
        """
        mounts = [Mount.parse(text) for text in self.site_mounts]
        # Shifter mounts the site's file systems by itself, and restricts the mounts that a user may add.
        if self.runtime == SHIFTER:
            return mounts
        paths = {path for root in (*self.paths, scratch) for path in _paths_to_mount(Path(root))}
        # Paths that go through a symlink come last, because the link's target must be mounted first.
        for path in sorted(paths, key=lambda path: (path != path.resolve(), path.parts)):
            needed = Mount(str(path), str(path))
            if path.parent != path and not any(mount.covers(needed) and not mount.is_read_only for mount in mounts):
                mounts.append(needed)
        return mounts + [Mount(path, path, is_read_only=True) for path in self.driver_paths]

    def command(self, mounts: Sequence[Mount], step_options: Sequence[str], variables: Sequence[str] = ()) -> list[str]:
        """Returns the argv prefix that runs a program in the container.

        Under pyxis the program runs as a nested step of the job, and `step_options` are passed to `srun`.

        `variables` names the environment variables to pass into the container. Only podman needs this list, because its
        option to pass all of them, `--env-host`, would replace the image's PATH.
        """
        if self.runtime == PODMAN:
            volumes = [f"--volume={mount}" for mount in mounts]
            passed = [f"--env={name}" for name in variables if name.isidentifier() and name not in IMAGE_VARIABLES]
            return [PODMAN, "run", *PODMAN_OPTIONS, *self.device_flags, *volumes, *passed, *self.options, self.image]
        if self.runtime == SHIFTER:
            require_plain(mounts, SHIFTER)
            return [SHIFTER, f"--image={self.image}", *(f"--volume={mount}" for mount in mounts), *self.options]
        if self.runtime != PYXIS:
            binds = [arg for mount in mounts for arg in _bind_flags(mount)]
            # Without --no-eval, Apptainer runs any $(...) in the environment variables that it passes on.
            return [self.runtime, "exec", "--no-eval", *self.device_flags, *binds, *self.options, self.image]
        require_plain(mounts, PYXIS)
        return [
            *("srun", "--overlap", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", *step_options),
            *("--mpi=none", "--export=ALL", "--unbuffered", "--quiet"),
            f"--container-image={self.image}",
            f"--container-mounts={','.join(map(str, mounts))}",
            *([f"--container-env={','.join(self.device_variables)}"] if self.device_variables else []),
            *("--container-mount-home", "--no-container-remap-root", "--no-container-entrypoint"),
            *self.options,
        ]

    def present(self, mounts: Sequence[Mount]) -> list[Mount]:
        """Returns the mounts whose source exists on this machine.

        The entries of `container.mounts` are always kept, so that the runtime reports an error if one is missing.
        """
        site_mounts = [Mount.parse(text) for text in self.site_mounts]
        return [mount for mount in mounts if mount in site_mounts or Path(mount.source).exists()]


def require_plain(mounts: Sequence[Mount], runtime: str) -> None:
    """Raises `BadInput` if a mount has a path that needs quoting. Call this for a `runtime` that has no quoting."""
    if unsupported := [f"{mount.source!r}" for mount in mounts if not mount.is_plain]:
        raise BadInput(
            f"container.runtime: {runtime} can't mount {' or '.join(unsupported)}; use only letters, digits and "
            "`_.+=@-` in paths, or add to container.mounts a parent folder whose own path has only those characters"
        )


def _bind_flags(mount: Mount) -> list[str]:
    """Returns Apptainer's flags for one mount. Only `--mount` supports quoting, which follows the rules of CSV."""
    if mount.is_plain:
        return ["--bind", str(mount)]
    fields = ["type=bind", f"src={mount.source}", f"dst={mount.target}", *(["ro"] if mount.is_read_only else [])]
    return ["--mount", ",".join('"{}"'.format(part.replace('"', '""')) for part in fields)]


def _paths_to_mount(path: Path) -> Iterator[Path]:
    """Yields the path and its resolved form. For a model, also yields the folders that hold its symlinks' targets.

    A model in the Hugging Face cache is a folder of symlinks to files that are stored elsewhere.
    """
    yield from (path, path.resolve()) if path.is_absolute() else (path,)
    for link in path.iterdir() if (path / "config.json").exists() else ():
        for _ in range(MAX_LINKS):
            if not link.is_symlink():
                break
            link = Path(os.path.normpath(link.parent / link.readlink()))
            yield from (link.parent, link.parent.resolve())
