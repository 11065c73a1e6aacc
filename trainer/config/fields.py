"""The field types that config, job and site files share: sections, paths, references and free-form options."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, model_validator

from trainer.config.data_addresses import GENERATED_DATA, HUB_DATA, GeneratorCall, HubData
from trainer.config.yaml_io import Scalar

_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_INTEGER = re.compile(r"[-+]?(0|[1-9]\d{0,17})")
_DECIMAL = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")

T = TypeVar("T")


class Section(BaseModel):
    """The base class of every section of a settings file. It is immutable and rejects unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, value: Any) -> Any:
        """Resets a key that is null to its default, so that an override can undo an earlier setting.

        The exception is a key whose type allows None. That key stays null, and its docstring says what null means.
        """
        if not isinstance(value, dict):
            return {} if value is None else value
        never_null = {name for name, field in cls.model_fields.items() if type(None) not in get_args(field.annotation)}
        return {key: item for key, item in value.items() if item is not None or key not in never_null}


def expand_variables(text: str) -> str:
    """Expands `$NAME` and `${NAME}` from the environment. A variable that is unset or empty is an error."""

    def value_of(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if not os.environ.get(name):
            raise ValueError(f"${name} is not set; export it, or write its value here")
        return os.environ[name]

    return _VARIABLE.sub(value_of, text)


def resolve_path(value: Any) -> Path:
    """Returns an absolute path, with `~` and variables expanded.

    A relative path in a settings file is relative to that file's folder. Any other relative path is relative to the
    current folder.
    """
    if not isinstance(value, str | Path) or not str(value) or "\0" in str(value):
        raise ValueError("expected a path")
    folder = value.folder if isinstance(value, Scalar) else Path.cwd()
    path = Path(str(value))
    # An absolute path that exists is not expanded. It may have been resolved before, and may contain a literal `$`.
    if not (path.is_absolute() and os.path.lexists(path)):
        path = Path(os.path.expanduser(expand_variables(str(value))))  # noqa: PTH111 (raises for an unknown user)
    path = folder / path
    # Symlinks are kept, because a site's /scratch may point to a different place on each node. The exception is a path
    # with a `..` after a symlink. Its symlinks are resolved, because removing the `..` as text would lead to a
    # different file.
    normalized = Path(os.path.normpath(path))
    return normalized if os.path.realpath(normalized) == os.path.realpath(path) else path.resolve()


def colocated_or_count(value: Any) -> Any:
    """Validates a key that says where an engine runs. `colocated` is stored under its older name, `shared`."""
    if value in ("colocated", "shared"):
        return "shared"
    if not str(value).isdecimal() or int(value) == 0:
        raise ValueError("expected `colocated`, or a number of devices that is at least 1")
    return int(value)


def _model_reference(value: Any) -> str:
    """Returns a Hub name unchanged, and anything else as an absolute path.

    If a local folder has the same name as a model on the Hub, the folder is used.
    """
    path = resolve_path(value)
    return str(value) if _HUB_NAME.fullmatch(str(value)) and not path.is_dir() else str(path)


def data_reference(value: Any) -> str:
    """Validates a data file, Hub address or generator, and makes any local path in it absolute."""
    if isinstance(value, str) and (call := GeneratorCall.parse(value)):
        file = resolve_path(value.part(call.file) if isinstance(value, Scalar) else call.file)
        return str(GeneratorCall(str(file), call.function, call.query))
    if isinstance(value, str) and "://" in value:
        if value.startswith(HUB_DATA):
            HubData.parse(value)
        elif not value.startswith(GENERATED_DATA):
            raise ValueError(f"expected a file, or an address that starts with {HUB_DATA}")
        return str(value)
    return str(resolve_path(value))


def _function_reference(value: Any) -> Any:
    if not isinstance(value, str) or value.isidentifier():
        return value
    return _code_reference(value, "a built-in's name, or FILE.py:FUNCTION")


def _code_reference(value: Any, expected: str = "FILE.py:NAME") -> str:
    file, _, name = str(value).rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ValueError(f"expected {expected}")
    return f"{resolve_path(value.part(file) if isinstance(value, Scalar) else file)}:{name}"


def _script(value: Any) -> str:
    if not str(value).endswith(".py"):
        raise ValueError("expected FILE.py")
    return str(resolve_path(value))


def text_as(key: str) -> BeforeValidator:
    """Returns a validator that lets a section be written as a plain string, which becomes the value of `key`."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


def _one_or_many(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _without_nulls(value: Any) -> Any:
    """Drops the null entries of a mapping, so that an override can remove an entry that was set earlier."""
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def _typed(value: Any) -> Any:
    """Infers the types of free-form values. Only unquoted decimal numbers, `true` and `false` are converted."""
    if isinstance(value, dict):
        return {str(key): _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if not isinstance(value, Scalar):
        return value
    if not value.quoted:
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        if _INTEGER.fullmatch(value):
            return int(value)
        if _DECIMAL.fullmatch(value):
            return float(value)
    return str(value)


LocalPath = Annotated[Path, BeforeValidator(resolve_path)]
ModelReference = Annotated[str, BeforeValidator(_model_reference)]
DataReference = Annotated[str, BeforeValidator(data_reference)]
FunctionReference = Annotated[str, BeforeValidator(_function_reference)]
CodeReference = Annotated[str, BeforeValidator(lambda value: _code_reference(value))]
Script = Annotated[str, BeforeValidator(_script)]
Many = Annotated[list[T], BeforeValidator(_one_or_many)]
"""A list. A list of one item may be written as just that item."""
Named = Annotated[dict[str, T], BeforeValidator(_without_nulls)]
"""A mapping whose keys the user chooses."""
Options = Annotated[dict[str, Any], BeforeValidator(_typed)]
"""Free-form keyword arguments, which no schema describes."""
