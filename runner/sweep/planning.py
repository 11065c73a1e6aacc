"""Plans the points of a sweep, and assigns each point a folder. A point that was submitted before keeps its folder.

A point is recognized by a fingerprint of its resolved settings, not by its name. This matters when a later submission
sweeps one more key. New points then have that key in their names, while the old points keep their folders.
"""

import functools
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from runner.job.plan import JobFiles, Plan, is_job_key
from runner.job.schema import MAX_NAME_BYTES
from runner.job.sweep_errors import SweepErrors
from runner.runs.sweep_folder import SweepFolder, SweepRecord
from runner.sweep.points import Point, expand, leaves
from trainer.config import Config
from trainer.run.folder import RunFolder
from trainer.run.identity import MUTABLE_KEYS, digest, result_settings, settings_digest

MAX_INVALID_POINTS = 200
"""Planning stops after this many invalid points. A misspelt key makes every point invalid, and finding a "did you mean"
suggestion for each point is slow."""
MAX_VALUE_CHARACTERS = 48

Settings = dict[str, Any]
"""A point's stored settings, as a dict with two entries. `deciding` is a digest of the keys that affect the result.
`free` holds the values of the other keys: the job's keys, and the config's `MUTABLE_KEYS`."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    """The planned points of one submission of a sweep."""

    folder: SweepFolder
    plans: list[Plan]
    keys: list[str]
    """The dotted keys that this submission sweeps."""
    max_parallel: int | None
    settings: dict[str, Settings]
    """The settings of each point, by the name of its folder."""
    known: frozenset[str]
    """The names of the existing folders whose stored settings match one of these points. A folder is not listed if it
    has a point's name but different settings."""

    def write(self) -> None:
        """Adds this submission's keys and points to the record in the sweep's folder."""
        old = self.folder.read_record()
        keys = list(dict.fromkeys([*old.keys, *self.keys]))
        names = list(dict.fromkeys([*old.points, *self.settings]))
        self.folder.write_notes("points", self.folder.read_notes("points") | self.settings)
        self.folder.write_record(SweepRecord(keys=keys, points=names, max_parallel=self.max_parallel))


def plan_sweep(job_files: JobFiles, arguments: Sequence[str], is_fresh: bool = False) -> Sweep:
    """Plans every distinct point of a sweep.

    `arguments` are the values of `--sweep`. With `is_fresh`, the points already in the sweep's folder are ignored.
    """
    options, points = expand(job_files.sweep, arguments, job_files.file)
    plans = _plan_points(job_files, points)
    folder = SweepFolder(plans[0].root.path)
    keys = list(dict.fromkeys(str(key) for point in points for key, _ in leaves(point.overrides)))
    all_keys = keys if is_fresh else list(dict.fromkeys([*folder.read_record().keys, *keys]))
    recorded = {} if is_fresh else folder.read_notes("points")
    folders = {
        _fingerprint(stored, all_keys): name
        for name, stored in recorded.items()
        if RunFolder(folder.path / name).exists()
    }

    short_keys = _short_keys({str(key) for point in points for key, _ in leaves(point.axis_values)})
    distinct: dict[str, tuple[str, Plan, Settings]] = {}
    duplicates = []
    for point, plan in zip(points, plans, strict=True):
        values = plan.config.model_dump(mode="json") | plan.job.model_dump(mode="json")
        free = {key: value_at(values, key) for key in (*MUTABLE_KEYS, *filter(is_job_key, values))}
        settings = {"deciding": settings_digest(result_settings(plan.config)), "free": free}
        if (fingerprint := _fingerprint(settings, all_keys)) in distinct:
            duplicates.append(f"{point.written} is the same as {distinct[fingerprint][0]}")
        else:
            distinct[fingerprint] = (_name(point, values, short_keys, fingerprint), plan, settings)
    if duplicates:
        more = f", and {len(duplicates) - 1} more" if len(duplicates) > 1 else ""
        log.warning("Equal points run once: %s%s.", duplicates[0], more)

    known = frozenset(folders[fingerprint] for fingerprint in distinct if fingerprint in folders)
    placed: dict[str, Plan] = {}
    notes = {}
    for fingerprint, (name, plan, settings) in distinct.items():
        if fingerprint in folders:
            name = folders[fingerprint]
        elif name in known or name in placed:
            name = _with_suffix(name, fingerprint)
        placed[name], notes[name] = replace(plan, run=RunFolder(folder.path / name)), settings
    return Sweep(folder, list(placed.values()), keys, options.max_parallel, notes, known)


def value_at(tree: dict[str, Any], key: str) -> Any:
    """Returns the value of a dotted key in a tree whose own keys may be dotted too, or None if it is absent."""
    parts = key.split(".")
    for count in range(len(parts), 0, -1):
        if (head := ".".join(parts[:count])) in tree:
            value, rest = tree[head], ".".join(parts[count:])
            return value if not rest else value_at(value, rest) if isinstance(value, dict) else None
    return None


def _plan_points(job_files: JobFiles, points: Sequence[Point]) -> list[Plan]:
    errors, plans = SweepErrors(), list[Plan]()
    for number, point in enumerate(points):
        if number - len(plans) == MAX_INVALID_POINTS:
            break
        with errors.gather(point.written):
            plans.append(job_files.plan(point.overrides))
    errors.raise_any()
    return plans


def _fingerprint(settings: Settings, keys: Iterable[str]) -> str:
    """Returns the digest that identifies a point. `keys` are the keys that any submission of the sweep has swept.

    The digest covers every key that affects the result. It covers any other key, such as `trainer.steps`, only if that
    key is swept. So a new submission that just asks for more steps or more time resumes the same points.
    """
    # A point stored by an older version of Baton may lack newer keys. Those keys take their defaults.
    free = _default_free_settings() | settings["free"]
    # If a swept key is a whole section, such as `rollout`, the digest covers each of the `MUTABLE_KEYS` in it. If the
    # job's `config` key is swept, the digest covers the file's path.
    swept = [[inner for inner in MUTABLE_KEYS if inner.startswith(f"{key}.")] or [key] for key in sorted(keys)]
    return digest([settings["deciding"], [value_at(free, key) for group in swept for key in group]])


@functools.cache
def _default_free_settings() -> Settings:
    values = Config.model_validate({"model": {"path": "/"}, "data": {"train": "/"}}).model_dump(mode="json")
    return {key: value_at(values, key) for key in MUTABLE_KEYS}


def _short_keys(keys: set[str]) -> dict[str, str]:
    """Maps each dotted key to its shortest unambiguous suffix, such as `optim.lr` to `lr`."""

    def shortest(key: str) -> str:
        parts = key.split(".")
        suffixes = (".".join(parts[start:]) for start in reversed(range(len(parts))))
        others = [f".{other}" for other in keys - {key}]
        return next((suffix for suffix in suffixes if not any(other.endswith(f".{suffix}") for other in others)), key)

    return {key: shortest(key) for key in keys}


def _name(point: Point, values: dict[str, Any], short_keys: dict[str, str], fingerprint: str) -> str:
    """Returns the folder name for a new point, such as `wide,lr=1e-06,seed=2`."""
    parts = [f"{short_keys[key]}={_format_value(value_at(values, key))}" for key, _ in leaves(point.axis_values)]
    name = re.sub(r"[^\w.,=+-]+", "_", ",".join(filter(None, [point.variant, *parts]))).lstrip(".,=+-")
    return name if len(name.encode()) <= MAX_NAME_BYTES else _with_suffix(name, fingerprint)


def _with_suffix(name: str, fingerprint: str) -> str:
    """Appends part of a point's fingerprint to a name that is too long or already taken."""
    # The suffix takes 9 bytes: a hyphen and 8 characters of the fingerprint.
    return f"{name.encode()[: MAX_NAME_BYTES - 9].decode(errors='ignore')}-{fingerprint[:8]}"


def _format_value(value: Any) -> str:
    """Formats a value for a folder name."""
    if isinstance(value, dict | list):
        return "+".join(map(_format_value, value))[:MAX_VALUE_CHARACTERS] or "none"
    if isinstance(value, str):
        return (Path(value).name if "/" in value else value)[:MAX_VALUE_CHARACTERS]
    return "null" if value is None else str(value).lower()
