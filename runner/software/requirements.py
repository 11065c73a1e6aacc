"""Installs a job's `requirements` into a separate folder, for use by the compute nodes' Python.

That Python may be unable to run on this machine, so the installer works from an `Inventory` of it.
"""

import logging
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from runner.software.inventory import Inventory
from trainer.errors import BadInput
from trainer.run.identity import digest

MANYLINUX_MINORS = (17, 28, *range(31, 41))
"""The values of N for which uv supports the platform `manylinux_2_N`, which means glibc 2.N."""

log = logging.getLogger(__name__)


def install_requirements(requirements: Sequence[str], inventory: Inventory, cache: Path) -> Path:
    """Installs the requirements under `cache`, and returns the folder to add to the nodes' import path.

    A list of requirements is installed only once for each Python environment, so every attempt and sweep point gets the
    same versions. Packages that the environment already has are never replaced.
    """
    key = digest([sorted(requirements), inventory.glibc_version, inventory.versions])
    folder = cache / "requirements" / f"python{inventory.python_version}-{inventory.architecture}-{key}"
    if folder.is_dir():
        return folder
    log.info("Installing %s in %s", ", ".join(requirements), folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=folder.parent) as work_dir:
        staging, constraints = Path(work_dir, "packages"), Path(work_dir, "constraints.txt")
        staging.mkdir()
        constraints.write_text("".join(f"{name}=={version}\n" for name, version in inventory.versions.items()))
        stubs = [_write_stub(name, inventory, staging) for name in inventory.versions]
        _install(requirements, inventory, staging, constraints)
        for stub in stubs:
            shutil.rmtree(stub, ignore_errors=True)
        _remove_shadowing_modules(staging, inventory)
        try:
            staging.rename(folder)
        except OSError:
            # A concurrent submission may have installed the same folder first.
            if not folder.is_dir():
                raise
    return folder


def _write_stub(name: str, inventory: Inventory, folder: Path) -> Path:
    """Writes a stub `.dist-info` folder for a package that the nodes already have, and returns its path.

    uv then treats the package as installed and doesn't search for it. The search would fail for a vendor's own builds,
    which are on no package index.
    """
    version = inventory.versions[name]
    dist_info = folder / f"{name.replace('-', '_')}-{version.replace('-', '_')}.dist-info"
    dist_info.mkdir()
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    (dist_info / "METADATA").write_text(
        "\n".join([*lines, *(f"Requires-Dist: {line}" for line in inventory.extras[name])])
    )
    (dist_info / "RECORD").touch()
    return dist_info


def _install(requirements: Sequence[str], inventory: Inventory, target: Path, constraints: Path) -> None:
    minor = int(inventory.glibc_version.split(".")[1]) if inventory.glibc_version else 0
    libc_tag = next(
        (f"manylinux_2_{known}" for known in reversed(MANYLINUX_MINORS) if known <= minor), "unknown-linux-musl"
    )
    command = [
        *(sys.executable, "-m", "uv", "pip", "install", "--quiet", "--color=never", "--link-mode=copy"),
        *(f"--python={sys.executable}", f"--python-version={inventory.python_version}"),
        *(f"--python-platform={inventory.architecture}-{libc_tag}", f"--target={target}"),
        # uv splits this option's value at spaces, so the file is named relative to the working directory.
        *(f"--constraints={constraints.name}", "--", *requirements),
    ]
    result = subprocess.run(command, cwd=constraints.parent, capture_output=True, text=True)
    if result.returncode:
        raise BadInput(
            f"requirements: can't be added to the nodes' Python {inventory.python_version} ({inventory.architecture}), "
            f"whose own packages stay at their versions. uv says: {' '.join(result.stderr.split())} "
            "Change the requirement or the image. If this machine can't reach a package index, set UV_DEFAULT_INDEX to "
            "a mirror, or run `python -m runner fetch JOB` on a machine that can"
        )


def _remove_shadowing_modules(folder: Path, inventory: Inventory) -> None:
    """Deletes from `folder` the modules that the nodes' Python already has, so that they don't shadow the originals.

    Two differently named packages may provide the same module, and `folder` comes first on the import path.
    """
    for entry in folder.iterdir():
        name = entry.name.partition(".")[0]
        is_module = entry.suffix in (".py", ".so") or (entry / "__init__.py").exists()
        if is_module and name in inventory.modules:
            log.warning("requirements: the nodes' Python has a module %s already, so the job uses that one.", name)
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
