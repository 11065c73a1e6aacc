"""Loads a reward function, and adapts verl's calling convention to its signature."""

import difflib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainer.errors import BadInput
from trainer.rewards.math.options import MathOptions
from trainer.rewards.pool.protocol import Call, FunctionSpec, Traits
from trainer.score import CODE, MATH, NO_REWARD
from trainer.system.user_code import MissingPackage, load_function, names_a_file

if TYPE_CHECKING:
    from trainer.rewards.code.options import CodeOptions

ROW_KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")
GROUP_KEYWORDS = ("solution_strs", "data_sources", "ground_truths", "extra_infos")
"""The list arguments of a function that scores a whole group, as under verl's batch reward manager.

A function scores a group if it has a parameter named `solution_strs` that neither `kwargs` nor a default sets.
"""
NAMED_KEYWORDS = ("prompt", "messages", "images", "judge")
"""A function gets each of these arguments only if its signature names it. They are never passed to `**kwargs`."""


@dataclass(frozen=True)
class BoundFunction:
    """A loaded reward function, together with the arguments that it is called with."""

    name: str
    function: Callable[..., Any]
    row_keywords: tuple[str, ...]
    """The names of the arguments whose values come from the `Call`. The other arguments are the fixed `kwargs`."""
    kwargs: Mapping[str, Any]

    @property
    def traits(self) -> Traits:
        is_async = any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))
        return Traits(is_async, "solution_strs" in self.row_keywords, "judge" in self.row_keywords)

    def __call__(self, call: Call) -> Any:
        row = dict(
            zip(ROW_KEYWORDS, (call.data_source, call.response, call.ground_truth, call.extra_info), strict=True)
        )
        if not isinstance(call.response, str):
            row |= {f"{name}s": [value] * len(call.response) for name, value in row.items()}
            row["solution_strs"] = list(call.response)
        questions = [message["content"] for message in call.messages if message["role"] == "user"]
        row |= {"prompt": questions[-1] if questions else "", "messages": list(call.messages), "judge": call.judge}
        if "images" in self.row_keywords:
            # Pillow and pydantic are slow to import, and most workers never need them.
            from trainer.images.store import open_image

            row["images"] = list(map(open_image, call.images))
        return self.function(**{name: row[name] for name in self.row_keywords}, **self.kwargs)


def built_in_options(spec: FunctionSpec, key: str) -> "MathOptions | CodeOptions | None":
    """Validates a built-in function's name and kwargs. Returns its options, or None for the function `none`."""
    if spec.function == NO_REWARD:
        if spec.kwargs:
            raise BadInput(f"{key}.kwargs: {NO_REWARD} takes no options; remove them")
        return None
    if spec.function == CODE:
        # pydantic is slow to import, and most workers never need it.
        from trainer.rewards.code.options import CodeOptions

        return CodeOptions.from_kwargs(spec.kwargs, key)
    if spec.function != MATH:
        raise BadInput(
            f"{key}.function: there is no built-in {spec.function!r}; use {MATH}, {CODE}, or FILE.py:FUNCTION"
        )
    return MathOptions.from_kwargs(spec.kwargs, key)


def bind(spec: FunctionSpec, key: str) -> BoundFunction:
    """Loads a reward function and checks its signature. `key` is the function's config key, for error messages.

    This imports user code or sympy, so only a worker process should call it.
    """
    if not names_a_file(spec.function):
        options = built_in_options(spec, key)
        if options is None:
            return BoundFunction(NO_REWARD, lambda: 0.0, (), {})
        return _bind_math(options, key) if isinstance(options, MathOptions) else _bind_code(options, key)
    function = load_function(spec.function)
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError as error:
        raise BadInput(f"{key}.function: {spec.function} has no signature; wrap it in a def") from error
    supplied = _supplied_keywords(parameters, spec)
    if errors := list(_signature_errors(parameters, supplied, spec, key)):
        raise BadInput(*errors)
    return BoundFunction(
        spec.function, function, tuple(name for name in supplied if _takes(parameters, name)), spec.kwargs
    )


def _bind_math(options: MathOptions, key: str) -> BoundFunction:
    try:
        from trainer.rewards.math import reward as math_reward
    except ModuleNotFoundError as error:
        raise MissingPackage(f"{key}.function: {MATH} needs the package math-verify: {error}") from error
    math_reward.warm_up()
    return BoundFunction(MATH, math_reward.compute_score, ("solution_str", "ground_truth"), {"options": options})


def _bind_code(options: "CodeOptions", key: str) -> BoundFunction:
    from trainer.rewards.code.reward import compute_score

    kwargs = {"options": options, "sandbox": options.open_sandbox(key)}
    return BoundFunction(CODE, compute_score, ("solution_str", "ground_truth", "extra_info"), kwargs)


def _supplied_keywords(parameters: Collection[inspect.Parameter], spec: FunctionSpec) -> list[str]:
    """Returns the names of the arguments that Baton can pass to this function on each call.

    A parameter in `NAMED_KEYWORDS` or `GROUP_KEYWORDS` is left out if the config's `kwargs` sets it, or if it has a
    non-empty default.
    """
    unset = [item.name for item in parameters if _is_unset(item)]
    free = [name for name in unset if name not in spec.kwargs]
    named = [name for name in NAMED_KEYWORDS if name in free and (name != "judge" or spec.has_judge)]
    if "solution_strs" not in free:
        return [*ROW_KEYWORDS, *named]
    return [
        *(name for name in GROUP_KEYWORDS if name in free),
        *(name for name in ROW_KEYWORDS if name != "solution_str"),
        *named,
    ]


def _is_unset(parameter: inspect.Parameter) -> bool:
    default = parameter.default
    return default is parameter.empty or default is None or (isinstance(default, str | tuple | list) and not default)


def _keyword_names(parameters: Collection[inspect.Parameter]) -> list[str]:
    return [param.name for param in parameters if param.kind in (param.POSITIONAL_OR_KEYWORD, param.KEYWORD_ONLY)]


def _takes(parameters: Collection[inspect.Parameter], name: str) -> bool:
    return name in _keyword_names(parameters) or any(param.kind is param.VAR_KEYWORD for param in parameters)


def _signature_errors(
    parameters: Collection[inspect.Parameter], supplied: Sequence[str], spec: FunctionSpec, key: str
) -> Iterator[str]:
    """Yields an error for each configured kwarg that can't be passed, and for each required argument that is absent."""
    options = [name for name in _keyword_names(parameters) if name not in ROW_KEYWORDS]
    for name in spec.kwargs:
        if name in ROW_KEYWORDS:
            yield f"{key}.kwargs.{name}: each row supplies this argument; remove it"
        elif not _takes(parameters, name):
            hint = _suggestion(name, options) or f"its options are: {', '.join(options) or 'none'}"
            yield f"{key}.kwargs.{name}: {spec.function} has no such parameter; {hint}"
    for param in parameters:
        if param.default is not param.empty or param.kind in (param.VAR_POSITIONAL, param.VAR_KEYWORD):
            continue
        needs = f"{key}.function: {spec.function} needs {param.name!r}"
        if param.kind is param.POSITIONAL_ONLY:
            yield f"{needs} by position, but is called with keywords; remove the / from its signature"
        elif param.name == "judge" and param.name not in (*supplied, *spec.kwargs):
            yield f"{needs}, and there is none; set reward.judge.path"
        elif param.name not in (*supplied, *spec.kwargs):
            hint = (
                _suggestion(param.name, (*supplied, *NAMED_KEYWORDS)) or f"rename it, or set {key}.kwargs.{param.name}"
            )
            yield f"{needs}, but is called with {', '.join((*supplied, *spec.kwargs))}; {hint}"


def _suggestion(name: str, known: Collection[str]) -> str | None:
    close = difflib.get_close_matches(name, known, n=1)
    return f"did you mean {close[0]}?" if close else None
