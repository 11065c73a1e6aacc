"""Changes to an environment.

The supervisor imports this on the host, so it needs only the standard library of Python 3.9.
"""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping


def set_variables(environ: MutableMapping[str, str], variables: Mapping[str, str | None]) -> None:
    """None removes one."""
    for name, value in variables.items():
        if value is None:
            environ.pop(name, None)
        else:
            environ[name] = value
