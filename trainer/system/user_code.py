"""Loads the user's function or class that a `file.py:name` reference names."""

import hashlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from trainer.errors import BadInput

CODE_PATH_VARIABLE = "BATON_CODE_PATH"
"""The variable that lists folders of user code. They go at the end of `sys.path`, so they shadow no library."""


class MissingPackage(BadInput):
    """User code imports a package that this Python lacks, but that the job's environment may have."""


def names_a_file(reference: str) -> bool:
    """Returns whether a reference has the form `file.py:name`, as opposed to naming a built-in."""
    return ":" in reference


def split_reference(reference: str) -> tuple[Path, str]:
    """Splits a reference into its file and name. The name is empty for a reference to a whole script."""
    if reference.endswith(".py"):
        return Path(reference), ""
    file, _, name = reference.rpartition(":")
    return Path(file), name


def join_reference(file: Path | str, name: str) -> str:
    return f"{file}:{name}" if name else str(file)


def load_function(reference: str, kind: str = "function") -> Callable[..., Any]:
    """Imports the referenced file and returns the callable. `kind` is what error messages call it."""
    file, name = split_reference(reference)
    module = _import_file(file)
    function: Callable[..., Any] | None = vars(module).get(name)
    if not callable(function):
        defined = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise BadInput(f"{file} has no {kind} {name!r}; it defines: {', '.join(defined) or 'none'}")
    return function


def takes_keyword(function: Callable[..., Any], name: str) -> bool:
    """Returns whether a function accepts the keyword argument `name`, as a named parameter or through `**kwargs`."""
    parameters = inspect.signature(function).parameters.values()
    is_named = any(
        item.name == name and item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY) for item in parameters
    )
    return is_named or any(item.kind is item.VAR_KEYWORD for item in parameters)


def _import_file(file: Path) -> ModuleType:
    """Imports a file once per process, under a module name derived from its path. Its folder is added to `sys.path`."""
    name = f"baton_user_{hashlib.sha256(bytes(file)).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    if not file.is_file():
        raise BadInput(f"{file}: no such file")
    folders = [str(file.parent), *os.environ.get(CODE_PATH_VARIABLE, "").split(os.pathsep)]
    sys.path.extend(folder for folder in dict.fromkeys(folders) if folder and folder not in sys.path)
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        where = f"{file}:{lines[-1]}" if lines else file
        kind = MissingPackage if isinstance(error, ModuleNotFoundError | MissingPackage) else BadInput
        raise kind(f"{where}: importing it raised {type(error).__name__}: {error}") from error
    return module
