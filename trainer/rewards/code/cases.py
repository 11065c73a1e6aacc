"""Reads the tests in a row's ground truth, in the forms that verl's code data sets have."""

import ast
import contextlib
import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

FORMS = (
    'a mapping with "inputs" and "outputs", a list of mappings with "input" and "output", a list of assert '
    "statements, or Python code with assertions"
)


@dataclass(frozen=True)
class StdinCase:
    stdin: str
    expected: str


@dataclass(frozen=True)
class CallCase:
    function: str
    arguments: list[Any]
    expected: Any


@dataclass(frozen=True)
class ScriptCase:
    """Test code that runs after the response's program. The test passes if the code runs to its end."""

    code: str


Case = StdinCase | CallCase | ScriptCase


def read_cases(truth: Any, extra_info: Mapping[str, Any]) -> list[Case]:
    """Returns a row's tests. Raises ValueError if there are none, since every program would then pass.

    An error's message, such as "holds no tests", continues a sentence that the caller starts with "the ground truth".
    """
    cases = _read(_from_json(truth), extra_info)
    if not cases:
        raise ValueError("holds no tests")
    return cases


def _read(tests: Any, extra_info: Mapping[str, Any]) -> list[Case]:
    if isinstance(tests, str):
        return [_script(tests, extra_info)]
    if isinstance(tests, list):
        return [case for item in tests for case in _read(item, extra_info)]
    if not isinstance(tests, Mapping):
        raise ValueError(f"is not {FORMS}")
    # Parquet gives every row the same fields, and fills the missing ones with null.
    tests = {name: value for name, value in tests.items() if value is not None}
    if scripts := tests.get("assert_case") or tests.get("functional"):
        return _read(scripts, extra_info)
    function = tests.get("fn_name") or (tests.get("metadata") or {}).get("func_name")
    if {"input", "output"} <= tests.keys():
        tests = {"inputs": [tests["input"]], "outputs": [tests["output"]]}
    inputs, outputs = tests.get("inputs"), tests.get("outputs")
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        raise ValueError(f"has the keys {', '.join(map(str, tests)) or 'none'}, and is not {FORMS}")
    if len(inputs) != len(outputs):
        raise ValueError(f"has {len(inputs)} inputs and {len(outputs)} outputs")
    pairs = zip(inputs, outputs, strict=True)
    return [_call(function, *pair) if function else StdinCase(*map(_as_text, pair)) for pair in pairs]


def _call(function: str, given: Any, expected: Any) -> CallCase:
    """Builds the test of a function call.

    `given` is a list of arguments, or a string with one JSON argument on each line. If `given` is a string, `expected`
    is parsed as JSON too.
    """
    if isinstance(given, list):
        return CallCase(function, given, expected)
    return CallCase(function, [_from_json(line) for line in str(given).splitlines()], _from_json(expected))


def _script(code: str, extra_info: Mapping[str, Any]) -> ScriptCase:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(code)
    except (SyntaxError, ValueError):
        raise ValueError(f"is not {FORMS}") from None
    if not any(isinstance(node, ast.Assert | ast.Call | ast.Raise) for node in ast.walk(tree)):
        raise ValueError(f"tests nothing; it must be {FORMS}")
    if all(
        isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom | ast.Assign)
        for node in tree.body
    ):
        # HumanEval's tests only define `check`, which must be called with the function under test.
        if not ("def check(" in code and extra_info.get("entry_point")):
            raise ValueError("only defines tests, and never runs them; call them, or give the row an `entry_point`")
        code += f"\ncheck({extra_info['entry_point']})"
    return ScriptCase(code)


def _as_text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _from_json(value: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError):
        return json.loads(value)
    return value
