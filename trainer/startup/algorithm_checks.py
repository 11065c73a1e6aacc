"""Checks a custom loss, advantage estimator or filter.

Most checks only read the function's source code, because importing it needs torch, which a login node may lack.
"""

import ast
import dataclasses
import inspect
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer.config.algorithms import advantage_spec, loss_spec
from trainer.config.needs import imported_needs, needs_call, written_needs
from trainer.config.schema import AlgorithmConfig
from trainer.errors import BadInput, suggest
from trainer.system.user_code import load_function, names_a_file, split_reference, takes_keyword
from trainer.types import GroupResult

Function = ast.FunctionDef | ast.AsyncFunctionDef

_BRANCHES = (ast.If, ast.IfExp, ast.While, ast.For, ast.Match)
_SCOPES = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.Lambda, ast.FunctionDef)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Argument:
    """A value that Baton passes to the user's function."""

    kind: str
    fields: tuple[str, ...]
    unfilled: tuple[tuple[str, str], ...] = ()
    """The fields that are None in this run, each with the argument of `@needs` that would fill it."""


TOKENS = Argument(
    "Tokens",
    (
        *("log_probs", "old_log_probs", "advantages", "response", "entropy", "sampler_log_probs"),
        *("reference_log_probs", "token_ids", "staleness", "truncated", "step", "statistic", "selected", "singled_out"),
    ),
)
REWARDS = Argument(
    "Rewards",
    (
        *("per_token", "response", "per_response", "group", "greedy", "fields", "data_source", "row", "truncated"),
        *("step", "values", "reference_log_probs", "old_log_probs"),
    ),
)
GROUP = Argument("GroupResult", tuple(field.name for field in dataclasses.fields(GroupResult)))
OPTIONS = Argument("AlgorithmConfig", tuple(AlgorithmConfig.model_fields))
_ALLOWED_NEEDS = {
    "algorithm.advantage": ("critic", "greedy", "reference"),
    "algorithm.loss": ("reference", "statistic", "zero_advantages"),
    "algorithm.filter": (),
}


def check_algorithm_source(options: AlgorithmConfig) -> None:
    """Checks the source of the custom loss, estimator and filter, without importing them.

    Raises `BadInput` if a function can't accept the arguments that Baton passes, or if every call would read a field
    that these arguments lack. If only some calls would read the field, a warning is logged instead. A file that doesn't
    parse is skipped, since the error is reported when the file is imported.
    """
    errors: list[str] = []
    # For each function, the keywords that it accepts. None means that they are unknown, or that it takes `**kwargs`.
    takers: list[list[str] | None] = []
    for key, reference, first in _custom_functions(options):
        file, name = split_reference(reference)
        try:
            module = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError):
            takers.append(None)
            continue
        functions = _plain_functions(module)
        if name not in functions:
            takers.append(None)
            if not re.search(rf"\b{re.escape(name)}\b|import \*|globals\(", ast.unparse(module)):
                errors.append(f"{key}: {file} has no function {name!r}; it defines: {', '.join(functions) or 'none'}")
            continue
        declared = {item.arg: item.value for item in call.keywords} if (call := needs_call(functions[name])) else {}
        errors += _needs_errors(key, reference, map(str, declared))
        errors += _function_errors(key, file, functions, name, first, options.kwargs)
        takers.append(_keyword_names(functions[name].args))
        if "statistic" in declared:
            statistic = _variable(declared["statistic"])
            takers.append(_keyword_names(functions[statistic].args) if statistic in functions else None)
            if statistic in functions:
                errors += _function_errors(key, file, functions, statistic, first, [*options.kwargs, "seed"])
    if None not in takers:
        errors += _unused_kwargs_errors(options, [name for names in takers for name in names or ()])
    if errors:
        raise BadInput(*errors)


def import_algorithm(options: AlgorithmConfig) -> None:
    """Imports the custom functions, and checks their signatures.

    Raises `BadInput` if a function can't accept Baton's arguments, or if `algorithm.kwargs` has an entry that no
    function takes. Unlike `check_algorithm_source`, this also works for a function that is decorated, or that is
    imported from another file.
    """
    taken: list[str] = []
    for key, reference, first in _custom_functions(options):
        function = load_function(reference)
        if imported_needs(function) != written_needs(reference):
            raise BadInput(
                f"{key}: write `@needs(...)` directly on the `def` of {reference}, with True or False as its values. "
                "Baton reads it from the source, before torch can be imported"
            )
        parts = [(function, options.kwargs)]
        if imported_needs(function).statistic:
            parts.append((vars(function)["statistic"], {"seed": 0} | options.kwargs))
        for part, offered in parts:
            try:
                signature = inspect.signature(part, follow_wrapped=False)
            except ValueError:  # A compiled function may have no signature.
                continue
            kwargs = {name: value for name, value in offered.items() if takes_keyword(part, name)}
            taken += [*kwargs, *list(signature.parameters)[2:]]
            try:
                signature.bind(None, None, **kwargs)
            except TypeError:
                file, name = split_reference(reference)
                raise BadInput(
                    _signature_error(key, file, name if part is function else part.__name__, first)
                ) from None
    if errors := list(_unused_kwargs_errors(options, taken)):
        raise BadInput(*errors)


def _custom_functions(options: AlgorithmConfig) -> Iterator[tuple[str, str, Argument]]:
    """Yields each custom function's config key, its `FILE.py:FUNCTION` reference, and the first argument it gets."""
    estimator, loss = advantage_spec(options.advantage), loss_spec(options.loss)
    has_reference = options.kl.coefficient > 0 or estimator.needs_reference or loss.needs_reference

    def unfilled(*fields: tuple[str, str, bool]) -> tuple[tuple[str, str], ...]:
        return tuple((field, argument) for field, argument, is_filled in fields if not is_filled)

    if names_a_file(options.advantage):
        log_probs = (
            (name, "reference=True", estimator.needs_reference) for name in ("reference_log_probs", "old_log_probs")
        )
        lacking = unfilled(("values", "critic=True", estimator.needs_critic), *log_probs)
        yield "algorithm.advantage", options.advantage, dataclasses.replace(REWARDS, unfilled=lacking)
    if names_a_file(options.loss):
        lacking = unfilled(
            ("reference_log_probs", "reference=True", has_reference),
            ("statistic", "statistic=FUNCTION", loss.needs_statistic),
        )
        yield "algorithm.loss", options.loss, dataclasses.replace(TOKENS, unfilled=lacking)
    if options.filter:
        yield "algorithm.filter", options.filter, GROUP


def _function_errors(
    key: str, file: Path, functions: Mapping[str, Function], name: str, first: Argument, offered: Collection[str]
) -> Iterator[str]:
    if isinstance(functions[name], ast.AsyncFunctionDef):
        yield f"{key}: {file}:{functions[name].lineno}: {name} must be a plain function; remove `async`"
    elif not _can_be_called(functions[name].args, offered):
        yield _signature_error(key, file, name, first)
    else:
        for message, is_certain in dict.fromkeys(
            _FieldReader(file, functions).read(name, {0: first, 1: OPTIONS}, True)
        ):
            if is_certain:
                yield f"{key}: {message}"
            else:
                log.warning("%s: %s. The run fails if it reaches that line.", key, message.rstrip("?"))


def _needs_errors(key: str, reference: str, declared: Iterable[str]) -> Iterator[str]:
    for name in declared:
        if name not in (allowed := _ALLOWED_NEEDS[key]):
            hint = suggest(name, allowed) if allowed else "remove it"
            yield f"{key}: {reference} can't ask for `{name}` with @needs; {hint}"


def _unused_kwargs_errors(options: AlgorithmConfig, taken: Sequence[str]) -> Iterator[str]:
    for name in options.kwargs:
        if name not in taken:
            hint = suggest(name, list(dict.fromkeys(taken))) if taken else "add it to a function's parameters"
            yield f"algorithm.kwargs.{name}: the estimator, the loss and the filter take no such argument; {hint}"


def _signature_error(key: str, file: Path, name: str, first: Argument) -> str:
    return (
        f"{key}: Baton calls {name}({first.kind.removesuffix('Result').lower()}, options), which its definition in "
        f"{file} doesn't allow; give it those two parameters, and give each further parameter a default or a value "
        "in algorithm.kwargs"
    )


def _plain_functions(module: ast.Module) -> dict[str, Function]:
    """Returns the top-level functions that can be checked from their source.

    A function qualifies if nothing else in the file binds its name, and its only decorators are torch's and `@needs`.
    """
    nodes = list(ast.walk(module))
    bound = [node.name for node in nodes if isinstance(node, Function | ast.ClassDef)]
    bound += [node.asname or node.name for node in nodes if isinstance(node, ast.alias)]
    for statement in module.body:
        bound += [] if isinstance(statement, Function | ast.ClassDef) else _assigned(statement)
    return {
        node.name: node
        for node in module.body
        if isinstance(node, Function)
        and bound.count(node.name) == 1
        and all(ast.unparse(item).startswith("torch.") or item is needs_call(node) for item in node.decorator_list)
    }


def _assigned(tree: ast.AST) -> list[str]:
    """Returns the variables that the code assigns to."""
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _keyword_names(parameters: ast.arguments) -> list[str] | None:
    """Returns the names of the parameters after the first two, or None if the function takes `**kwargs`."""
    named = [*[*parameters.posonlyargs, *parameters.args][2:], *parameters.kwonlyargs]
    return None if parameters.kwarg else [parameter.arg for parameter in named]


def _can_be_called(parameters: ast.arguments, offered: Collection[str]) -> bool:
    """Returns whether a function can be called with two positional arguments and the keywords in `offered`."""
    positional = [*parameters.posonlyargs, *parameters.args]
    required = positional[2 : len(positional) - len(parameters.defaults)]
    required += [
        item for item, default in zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True) if not default
    ]
    has_room = len(positional) >= 2 or parameters.vararg is not None
    return has_room and all(parameter.arg in offered for parameter in required)


class _FieldReader:
    """Finds the places where a function reads a field that its argument lacks. It follows calls within the same file.

    Each finding is `(message, is_certain)`, where `is_certain` says that every call of the function reaches the read.
    """

    def __init__(self, file: Path, functions: Mapping[str, Function]) -> None:
        self._file, self._functions = file, functions
        self._visited: set[object] = set()

    def read(self, name: str, passed: Mapping[int, Argument], is_certain: bool) -> Iterator[tuple[str, bool]]:
        """Yields the findings in one function. `passed` maps an argument's position to its `Argument`, where known."""
        if (call := (name, *passed.items(), is_certain)) in self._visited:
            return
        self._visited.add(call)
        function = self._functions[name]
        parameters = enumerate((*function.args.posonlyargs, *function.args.args))
        variables = {parameter.arg: passed[index] for index, parameter in parameters if index in passed}
        for statement in function.body:
            # A variable is no longer tracked once it is assigned to, since it may then hold anything. A plain
            # assignment evaluates its right side first, so the variable is still tracked within that statement.
            remaining = {key: value for key, value in variables.items() if key not in _assigned(statement)}
            yield from self._visit(statement, variables if isinstance(statement, ast.Assign) else remaining, is_certain)
            variables = remaining
            is_certain &= not any(isinstance(node, ast.Return) for node in ast.walk(statement))

    def _visit(self, node: ast.AST, variables: Mapping[str, Argument], is_certain: bool) -> Iterator[tuple[str, bool]]:
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
            # Testing a field with `is None` is fine even if the field is unfilled.
            variables = {key: dataclasses.replace(value, unfilled=()) for key, value in variables.items()}
        if isinstance(node, _SCOPES):
            hidden = {*_assigned(node), *(child.arg for child in ast.walk(node) if isinstance(child, ast.arg))}
            variables = {key: value for key, value in variables.items() if key not in hidden}
        if isinstance(node, ast.Attribute | ast.Subscript) and (argument := variables.get(_variable(node.value))):
            where = f"{self._file}:{node.lineno}: {argument.kind}"
            if isinstance(node, ast.Subscript):
                yield (
                    f"{where} can't be indexed; read a field as .{argument.fields[0]}",
                    is_certain,
                )
            elif not _has_field(argument, node.attr):
                yield f"{where} has no field `{node.attr}`; {suggest(node.attr, argument.fields)}", is_certain
            elif asked := dict(argument.unfilled).get(node.attr):
                yield f"{where}.{node.attr} is None unless the function has `@needs({asked})`", is_certain
        if isinstance(node, ast.Call) and (name := _variable(node.func)) in self._functions:
            names = enumerate(map(_variable, node.args))
            if not any(isinstance(value, ast.Starred) for value in node.args):
                yield from self.read(name, {i: variables[key] for i, key in names if key in variables}, is_certain)
        for index, child in enumerate(ast.iter_child_nodes(node)):
            yield from self._visit(child, variables, is_certain and _always_runs(node, index))


def _variable(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else ""


def _has_field(argument: Argument, name: str) -> bool:
    is_method = argument == OPTIONS and name in dir(AlgorithmConfig)
    return name in argument.fields or name.startswith("__") or is_method


def _always_runs(parent: ast.AST, child_index: int) -> bool:
    """Returns whether a child node runs whenever its parent does, and nothing catches its error."""
    if isinstance(parent, (*_BRANCHES, ast.BoolOp)):
        # In a branch or a loop, only child 0 counts: the condition, or a `for` loop's target. In `a and b`, only `a`
        # counts, and it is child 1 because child 0 is the operator.
        return child_index <= isinstance(parent, ast.BoolOp)
    if isinstance(parent, ast.With):
        return not any("suppress" in ast.unparse(item) for item in parent.items)
    return not isinstance(parent, (ast.Try, *_SCOPES))
