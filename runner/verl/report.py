"""Formats the report of what happened to each of a recipe's settings."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from runner.verl.conversion import Conversion
from runner.verl.recipe import Recipe
from runner.verl.unknowns import with_placeholders

WIDTH = 118


def describe_converted(conversion: Conversion, recipe: Recipe, values: Mapping[str, Any]) -> Iterator[str]:
    """Yields the report's sections on the settings that give the same training as in verl, followed by the notes."""
    exact = {key: targets for key, targets in conversion.carried.items() if key not in conversion.different}
    yield from _section(
        "Carried over", [f"{_display_name(key)} -> {', '.join(targets)}" for key, targets in exact.items()]
    )
    yield from _section(
        "Set explicitly, because verl's default differs from Baton's",
        [f"{key}: {str(values[key]).lower()}" for key in conversion.defaults],
    )
    yield from _section("Left out, with the same result", list(_by_reason(conversion.ignored)))
    yield from _section("Notes", list(dict.fromkeys([*conversion.notes, *recipe.notes])))


def describe_differences(conversion: Conversion, recipe: Recipe) -> Iterator[str]:
    """Yields the report's sections on the settings that Baton can't reproduce exactly, or that could not be read."""
    yield from _section("Not carried over exactly, which changes the result", list(_by_reason(conversion.different)))
    yield from _section("Not read, so settings may be missing", list(dict.fromkeys(recipe.unread)))


def describe_unresolved(conversion: Conversion, errors: Sequence[str] = ()) -> Iterator[str]:
    """Yields the report's section on what the user must fill in or fix before submitting."""
    entries = [f"{target}, from {reason}" for target, reason in conversion.unresolved.items()]
    yield from _section(
        "To fill in before you submit; a missing value is written as ${FILL_IN}, and an unset variable as ${NAME}",
        [*entries, *errors],
    )


def _by_reason(reasons: Mapping[str, str]) -> Iterator[str]:
    groups = defaultdict(list)
    for key, reason in reasons.items():
        groups[reason].append(_display_name(key))
    for reason, keys in groups.items():
        yield f"{', '.join(keys)}: {reason}"


def _display_name(key: str) -> str:
    """Returns a key in the form that the user knows.

    `#SBATCH` options and exported variables are stored as dotted keys, so `#SBATCH.time` is shown as `#SBATCH --time`,
    and `export.NAME` as `$NAME`.
    """
    return re.sub(r"^export\.", "$", key.replace("#SBATCH.", "#SBATCH --"))


def _section(title: str, entries: Sequence[str]) -> Iterator[str]:
    if entries:
        yield f"{title}:"
    for entry in entries:
        # Control characters from a recipe could act on the terminal, or break out of a YAML comment.
        line = "".join(character if character.isprintable() else "?" for character in with_placeholders(entry))
        yield from textwrap.wrap(
            line, WIDTH, initial_indent="  ", subsequent_indent="      ", break_long_words=False, break_on_hyphens=False
        )
