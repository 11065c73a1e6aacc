"""What a Python has installed. This source is also run by the nodes' Python, so it imports nothing of ours."""

from __future__ import annotations

import importlib.metadata
import json
import pkgutil
import platform
import re
import sys
from dataclasses import asdict, dataclass

MARK = "inventory: "


@dataclass(frozen=True)
class Inventory:
    python_version: str
    architecture: str
    glibc_version: str
    versions: dict[str, str]
    """By the package's normalized name."""
    extras: dict[str, list[str]]
    """What each package requires only for its extras."""
    modules: list[str]
    """The top-level ones."""

    @classmethod
    def take(cls) -> Inventory:
        versions: dict[str, str] = {}
        extras = {}
        for package in importlib.metadata.distributions():
            name = re.sub(r"[-_.]+", "-", package.name or "").lower()
            if name and name not in versions:
                versions[name] = package.version
                extras[name] = [line for line in package.requires or () if re.search(r";.*\bextra\b", line)]
        modules = {module.name for module in pkgutil.iter_modules([entry for entry in sys.path if entry])}
        python = ".".join(map(str, sys.version_info[:2]))
        return cls(python, platform.machine(), platform.libc_ver()[1], versions, extras, sorted(modules))

    @classmethod
    def find(cls, printed: str) -> Inventory | None:
        lines = [line for line in printed.splitlines() if line.startswith(MARK)]
        return cls(**json.loads(lines[-1][len(MARK) :])) if lines else None

    def __str__(self) -> str:
        return MARK + json.dumps(asdict(self))


if __name__ == "__main__":
    print(f"\n{Inventory.take()}")
