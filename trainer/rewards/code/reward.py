"""Extracts the program from a response, and runs it against each test in a new sandbox.

A test's expected output stays outside the sandbox, where the program can't read it. Tests that are written as
assertions are the exception, because they must run in the same process as the program.
"""

import json
import math
import re
import secrets
import textwrap
from collections.abc import Mapping
from typing import Any

from trainer.rewards.code.cases import CallCase, Case, StdinCase, read_cases
from trainer.rewards.code.options import CodeOptions
from trainer.system.sandbox import Execution, Limits, Sandbox

TOLERANCE = 1e-6
"""The absolute and relative tolerance for comparing a result with an expected floating-point number."""

_BLOCK = re.compile(r"^[ \t]*```[ \t]*([\w+#]*)[^\n]*\n(.*?)```", re.DOTALL | re.MULTILINE)
_DECIMAL = re.compile(r"[-+]?\d*\.\d+(e[-+]?\d+)?", re.IGNORECASE)
_HARNESS = """
import json, sys
_case = json.load(sys.stdin)
_names = {"__name__": "solution"}
exec("import bisect, collections, functools, heapq, itertools, math, re, string, sys", _names)
for _module in ("bisect", "collections", "functools", "heapq", "itertools", "typing"):
    exec("from %s import *" % _module, _names)
exec("from math import ceil, floor, gcd, inf, sqrt", _names)
exec(compile(_case["program"], "solution.py", "exec"), _names)
if "function" in _case:
    _function = _names.get(_case["function"]) or getattr(_names["Solution"](), _case["function"])
    _result = _function(*_case["arguments"])
else:
    _names["__name__"] = "__main__"
    _result = exec(compile(_case["code"], "tests.py", "exec"), _names)
sys.__stdout__.write("\\n" + _case["mark"] + json.dumps(_result, default=list) + "\\n")
"""
"""The script that runs one function-call or assertion test in the sandbox.

It loads the program as a module, with the imports that LeetCode provides. At the end it prints a random mark, followed
by the result. A test passes only if the mark is printed, so a program can't pass by exiting early.
"""


def compute_score(
    solution_str: str, ground_truth: Any, extra_info: Mapping[str, Any], options: CodeOptions, sandbox: Sandbox
) -> dict[str, Any]:
    """Scores 1 if all tests pass. With `partial_credit`, the score is the share of the tests that pass."""
    try:
        cases = read_cases(ground_truth, extra_info)[: options.max_tests]
    except ValueError as error:
        raise ValueError(f"the ground truth {error}") from None
    program, passed = extract_program(solution_str), 0
    outcome = "passed" if program else "no_code"
    for case in cases if program else ():
        result = _run_case(program, case, sandbox, options.limits)
        passed += result == "passed"
        outcome = result if outcome == "passed" else outcome
        # After a timeout the remaining tests count as failed, since a program that hangs would time out on each one.
        if result == "time_limit" or (result != "passed" and not options.partial_credit):
            break
    is_right = passed == len(cases)
    flags = {name: float(outcome == name) for name in ("no_code", "runtime_error", "time_limit", "memory_limit")}
    score = passed / len(cases) if options.partial_credit else float(is_right)
    return {"score": score, "acc": float(is_right), "outcome": outcome, **flags}


def extract_program(response: str) -> str:
    """Returns the program that a response gives after its thinking, or "" if there is none.

    The program is the last Python code block, or else the last block without a language. An answer that has no code
    fence at all is taken whole.
    """
    answer = response.rpartition("</think>")[2]
    if "<think>" in answer:
        return ""
    blocks = _BLOCK.findall(answer)
    for languages in (("python", "python3", "py"), ("",)):
        if found := [code for language, code in blocks if language.lower() in languages]:
            return textwrap.dedent(found[-1])
    return "" if "```" in answer else answer.strip()


def _run_case(program: str, case: Case, sandbox: Sandbox, limits: Limits) -> str:
    """Returns `passed`, or the way in which the test failed."""
    if isinstance(case, StdinCase):
        execution = sandbox.run(program, case.stdin, limits)
        return _failure(execution) or ("passed" if same_output(execution.stdout, case.expected) else "wrong_answer")
    given = {name: value for name, value in vars(case).items() if name != "expected"}
    mark = secrets.token_hex(8)
    execution = sandbox.run(_HARNESS, json.dumps({"program": program, "mark": mark, **given}), limits)
    _, has_ended, rest = execution.stdout.rpartition(mark)
    if execution.exceeded or not has_ended:
        is_assertion = execution.stderr.strip().rpartition("\n")[2].startswith("AssertionError")
        return "wrong_answer" if is_assertion else _failure(execution) or "runtime_error"
    if not isinstance(case, CallCase):
        return "passed"
    try:
        result = json.loads(rest.partition("\n")[0])
    except (ValueError, RecursionError):
        return "runtime_error"
    # APPS and TACO wrap many expected results in a list.
    return "passed" if same_value(result, case.expected) or same_value([result], case.expected) else "wrong_answer"


def _failure(execution: Execution) -> str | None:
    names = {"time": "time_limit", "memory": "memory_limit", "processes": "process_limit"}
    return names[execution.exceeded] if execution.exceeded else "runtime_error" if execution.exit_code else None


def same_output(printed: str, expected: str) -> bool:
    """Compares two outputs word by word, as contest judges do. An expected decimal may be off by `TOLERANCE`."""
    words, wanted = printed.split(), expected.split()
    return len(words) == len(wanted) and all(map(_same_word, words, wanted))


def _same_word(word: str, wanted: str) -> bool:
    is_number = _DECIMAL.fullmatch(wanted) and re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", word)
    return word == wanted or bool(is_number and same_value(float(word), float(wanted)))


def same_value(value: Any, expected: Any) -> bool:
    if isinstance(value, list) and isinstance(expected, list):
        return len(value) == len(expected) and all(map(same_value, value, expected))
    # The bound keeps out integers that are too large to convert to a float.
    if isinstance(expected, float) and isinstance(value, int | float) and abs(value) < 1e300:
        return math.isclose(value, expected, rel_tol=TOLERANCE, abs_tol=TOLERANCE)
    return bool(value == expected)
