"""Expands a job's `sweep` section into points, each of which is a list of overrides.

An axis is a swept key with its list of values (`sweep.grid`) or its distribution (`sweep.random`). A variant is a named
set of overrides (`sweep.variants`). A point combines one variant, one value of each grid axis, and one random draw.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.job.plan import is_job_key
from runner.job.schema import NAME_RULE, Job, SweepOptions, is_name
from trainer.config import Config
from trainer.config.aliases import preferred_key, stored_key
from trainer.config.fields import Section
from trainer.config.overrides import Override, locate, split_override, takes_integer, validate
from trainer.config.yaml_io import Scalar, Tree, parse_yaml
from trainer.errors import BadInput, ErrorCollector, suggest
from trainer.seeds import derive_seed

MAX_POINTS = 10_000
MAX_SETTINGS = 1_000_000
"""The limit on a sweep's size, measured as (number of points) x (number of keys that each point sets)."""
DISTRIBUTIONS = ("uniform", "log_uniform", "choice")
DRAWN_DIGITS = 4
"""A random float is rounded to this many significant digits (more if its range is narrow), so that a folder's name
can show the exact value."""

SHARED_KEYS = ("name", "output", "cache", "sweep")
"""The job keys that can't be swept."""
RESERVED_LABELS = ("frozen", "logs", "errands", "sweep.json", "run.json")
"""The names that a variant can't have, because the sweep's folder uses them for other things."""


@dataclass(frozen=True)
class Point:
    """The overrides of one sweep point: its variant's overrides, and one value for each axis."""

    variant: str | None
    variant_values: Sequence[Override]
    axis_values: Sequence[Override]
    """The overrides from the grid and the random draw."""

    @property
    def overrides(self) -> list[Override]:
        return [*self.variant_values, *self.axis_values]

    @property
    def written(self) -> str:
        """A label for the point, made from its values as the user wrote them.

        Error messages use this label, because they can arise before the point has a folder name.
        """
        values = (f"{preferred_key(key)}={value}" for key, value in leaves(self.axis_values))
        return ",".join(filter(None, [self.variant, *values]))


class _SweepOnly(Section):
    sweep: SweepOptions = SweepOptions()


def expand(section: Any, arguments: Sequence[str], file: Path) -> tuple[SweepOptions, list[Point]]:
    """Returns a sweep's options and its points, or raises `BadInput` with every error.

    `section` is the job's unvalidated `sweep` section, and `arguments` are the values of `--sweep`.
    """
    options, errors = validate({"sweep": section}, _SweepOnly, file).sweep, ErrorCollector()
    written: Tree = {name: (section or {}).get(name) or {} for name in ("variants", "grid", "random")}
    grid, random = dict(_axes(written["grid"])), dict(_axes(written["random"]))
    for argument in arguments:
        with errors.gather():
            key, values = _parse_axis(argument)
            target, other = (grid, random) if isinstance(values, list) else (random, grid)
            target[key] = values
            other.pop(key, None)
    # A null value removes an axis or a variant, as `sweep.grid.seed=null` does on the command line.
    grid, random, variants = (
        {key: value for key, value in part.items() if value is not None} for part in (grid, random, written["variants"])
    )
    where = locate({"sweep": section}, "sweep", file)
    errors.add(*_grid_errors(grid), *_random_errors(random), *_variant_errors(variants))
    if random and options.random_draws is None:
        errors.add(f"{where}.random_draws: missing; say how many times to draw, such as sweep.random_draws=20")
    if not random and (options.random_draws or options.random_seed):
        errors.add(f"{where}: random_draws and random_seed do nothing without sweep.random; set them to null")
    if not (grid or random or variants or errors):
        errors.add(f"{where}: has no grid, variants or random keys; add some, or set sweep=null for a single run")
    errors.raise_any()

    count = math.prod([len(variants) or 1, *map(len, grid.values()), options.random_draws or 1])
    if count > MAX_POINTS:
        size = f"{count:,}" if count < 10**15 else f"about 1e{math.log10(count):.0f}"
        raise BadInput(f"{where}: {size} points, and a sweep may have {MAX_POINTS:,}; split it, or use sweep.random")
    choices = [list(variants.values()), *grid.values(), *(axis.get("choice", [None]) for axis in random.values())]
    keys = sum(max(map(_count_keys, values), default=0) for values in choices)
    if count * keys > MAX_SETTINGS:
        raise BadInput(
            f"{where}: {count:,} points set {keys:,} keys each, and a sweep may set {MAX_SETTINGS:,} in all; "
            "move the keys that don't vary to `set`"
        )
    labelled: list[tuple[str | None, list[Override]]]
    labelled = [
        (str(label), [(_without_set_prefix(key), variant[key]) for key in variant])
        for label, variant in variants.items()
    ]
    axes = [[(key, value) for value in values] for key, values in grid.items()]
    draws = [
        [(key, _draw(key, random[key], options.random_seed, number)) for key in random]
        for number in range(options.random_draws or 1)
    ]
    points = [
        Point(label, values, [*combination, *draw])
        for label, values in labelled or [(None, [])]
        for draw in draws
        for combination in itertools.product(*axes)
    ]
    for point in points:
        errors.add(*_key_errors(point))
    errors.raise_any()
    return options, points


def leaves(overrides: Sequence[Override]) -> Iterator[Override]:
    """Yields the overrides with nested mappings flattened into dotted keys."""
    for key, value in overrides:
        if isinstance(value, dict) and value:
            yield from leaves([(name.part(stored_key(f"{key}.{name}")), inner) for name, inner in value.items()])
        else:
            yield key, value


def _count_keys(value: Any) -> int:
    return sum(map(_count_keys, value.values())) if isinstance(value, dict) and value else 1


def _without_set_prefix(key: Scalar) -> Scalar:
    return key.part(key.removeprefix("set."))


def _axes(tree: Tree, prefix: str = "") -> Iterator[tuple[Scalar, Any]]:
    """Yields each axis as a dotted key and its values or its distribution. The keys may be written dotted or nested."""
    for name, value in tree.items():
        assert isinstance(name, Scalar)
        if isinstance(value, dict) and value and not (len(value) == 1 and next(iter(value)) in DISTRIBUTIONS):
            yield from _axes(value, f"{prefix}{name}.")
        else:
            yield _without_set_prefix(name.part(prefix + name)), value


def _parse_axis(argument: str) -> tuple[Scalar, Any]:
    """Parses a `--sweep KEY=VALUES` argument."""
    key, text = split_override(argument)
    if not text.lstrip().startswith(("[", "{")):
        example = f"{preferred_key(key)}=[{text or '1, 2'}]"
        raise BadInput(f"--sweep {argument}: expected a list, as in '{example}', or a distribution")
    return _without_set_prefix(key), parse_yaml(text)


def _grid_errors(grid: dict[Scalar, Any]) -> Iterator[str]:
    for key, values in grid.items():
        where = f"{key.origin}: sweep.grid: {preferred_key(key)}"
        if isinstance(values, dict) and values:
            yield f"{where}: a distribution belongs under sweep.random"
        elif not isinstance(values, list) or not values:
            yield f"{where}: expected a list of values, such as [1, 2]"


def _random_errors(random: dict[Scalar, Any]) -> Iterator[str]:
    for key, distribution in random.items():
        where = f"{key.origin}: sweep.random: {preferred_key(key)}"
        if not isinstance(distribution, dict) or len(distribution) != 1:
            hint = suggest(key.rpartition(".")[2], DISTRIBUTIONS)
            yield f"{where}: expected a distribution, such as {{log_uniform: [1e-7, 1e-5]}}; {hint}"
            continue
        ((kind, values),) = distribution.items()
        if kind not in DISTRIBUTIONS:
            yield f"{where}: {kind} is not a distribution; {suggest(kind, DISTRIBUTIONS)}"
        elif kind == "choice":
            if not isinstance(values, list) or not values:
                yield f"{where}: choice takes a list of values"
        elif not (bounds := _bounds(values)):
            yield f"{where}: {kind} takes [LOW, HIGH]: two numbers, the lower first"
        elif kind == "log_uniform" and bounds[0] <= 0:
            yield f"{where}: log_uniform takes bounds above 0"
        elif _is_integer(key) and not all(bound.is_integer() for bound in bounds):
            yield f"{where}: the key takes whole numbers, so its bounds must be whole"


def _variant_errors(variants: dict[Scalar, Any]) -> Iterator[str]:
    for label, values in variants.items():
        where = f"{label.origin}: sweep.variants.{label}"
        if not is_name(label):
            yield f"{where}: a label names a folder, and {NAME_RULE}"
        elif label in RESERVED_LABELS:
            yield f"{where}: this name is reserved in the sweep's folder; choose another label"
        if not isinstance(values, dict):
            yield f"{where}: expected the keys that it sets, such as {{optim.lr: 1e-6}}, or {{}}"


def _key_errors(point: Point) -> Iterator[str]:
    seen: dict[str, Scalar] = {}
    for key, _ in leaves(point.overrides):
        if key.partition(".")[0] in SHARED_KEYS:
            yield f"{key.origin}: sweep: {key} is the same for all points of a sweep; set it outside `sweep`"
        elif key.partition(".")[0] == "set" or not all(key.split(".")):
            yield f"{key.origin}: sweep: {key}: expected a dotted key of the config or the job, such as optim.lr"
        elif key in seen:
            yield f"{key.origin}: sweep: {preferred_key(key)} is swept twice, also at {seen[key].origin}; keep one"
        seen[key] = key


def _bounds(values: Any) -> tuple[float, float] | None:
    """Returns the two bounds of a distribution, or None unless they are finite numbers in increasing order."""
    try:
        low, high = map(float, values if isinstance(values, list) else ())
    except (ValueError, TypeError):
        return None
    return (low, high) if low < high and math.isfinite(high - low) else None


def _is_integer(key: str) -> bool:
    return takes_integer(Job if is_job_key(key) else Config, key)


def _draw(key: Scalar, distribution: Tree, seed: int, number: int) -> Any:
    """Draws a random value for `key`. `number` is the index of the draw.

    The value depends only on the seed, the key and the index, so adding draws or keys leaves earlier values unchanged.
    """
    ((kind, values),) = distribution.items()
    # The derived seed has 63 bits. A float holds 53 bits exactly, so the top 53 are scaled to a number in [0, 1).
    fraction = (derive_seed(seed, key, number) >> 10) / 2**53
    if kind == "choice":
        return values[int(fraction * len(values))]
    low, high = map(float, values)
    # Integers are rounded down, so the range is extended by 1 to include the upper bound.
    top = high + 1 if _is_integer(key) else high
    value = low + fraction * (top - low) if kind == "uniform" else low ** (1 - fraction) * top**fraction
    if _is_integer(key):
        return key.part(str(int(min(max(math.floor(value), low), high))))
    # A range that is narrow relative to its bounds needs more digits, or different draws would round to the same value.
    digits = DRAWN_DIGITS + max(int(math.log10(max(abs(low), abs(high)) / (high - low))), 0)
    return Scalar(repr(min(max(float(f"{value:.{digits}g}"), low), high)), key.origin, key.folder)
