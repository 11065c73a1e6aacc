"""Writes the bash lines that set up a job's environment, in a container or on the host.

The script sets the job's environment variables from inside the container. That way the image's values can't override
them under any runtime, and no value appears on an attempt's command line.
"""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence

from trainer.errors import EXIT_BAD_INPUT

SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
"""For these variables, a job's value is prepended to the existing value instead of replacing it.

That way, the image's Python and libraries are still found.
"""


def entry_lines(
    variables: Mapping[str, str | None], scripts: Sequence[str], setup: Sequence[str], python_path: Sequence[str]
) -> Iterator[str]:
    """Yields the lines that source `scripts`, export `variables`, run `setup` and extend `PYTHONPATH`, in that order.

    `scripts` are the accelerator vendor's setup scripts. A missing one is skipped, because the site may load a module
    instead. The lines don't turn on `set -u`, because it makes these scripts fail.
    """
    for script in map(shlex.quote, scripts):
        yield f"[ ! -f {script} ] || source {script}"
    yield "set -a"
    for name, value in variables.items():
        if value is None:
            yield f"unset {name}"
        else:
            yield _prepend(name, value) if name in SEARCH_PATHS else f"{name}={shlex.quote(value)}"
    yield "set +a"
    yield from setup_lines("container.setup", setup)
    if python_path:
        yield f"export {_prepend('PYTHONPATH', ':'.join(python_path))}"


def setup_lines(key: str, commands: Sequence[str]) -> list[str]:
    """Returns bash lines that run each command, and exit with `EXIT_BAD_INPUT` if one fails.

    `key` says where the commands are in the job file, such as `container.setup`. The error message names that key.
    """
    return [
        f"{{ {command.strip()}\n}} || {{ echo 'error: {key} command {number} failed' >&2; exit {EXIT_BAD_INPUT}; }}"
        for number, command in enumerate(commands, 1)
        if command.strip()
    ]


def _prepend(name: str, value: str) -> str:
    """Returns a bash assignment that puts `value` at the front of a colon-separated variable."""
    return f'{name}={shlex.quote(value)}"${{{name}:+:${name}}}"'
