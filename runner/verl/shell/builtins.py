"""Interprets bash's simple commands: assignments, and calls of functions, builtins and programs.

The common builtins, and a few utilities such as `dirname`, are simulated. Any other program is recorded as a `Call`.
"""

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path

from runner.verl.recipe import read_recipe_text
from runner.verl.shell import conditions, tree
from runner.verl.shell.conditions import Status
from runner.verl.shell.interpreter import Call, ControlFlowExit, Interpreter
from runner.verl.shell.parser import DECLARATIONS, Parser
from runner.verl.unknowns import drop_unknowns, drop_unset, first_unknown, unknown

_PATH_COMMANDS: dict[str, Callable[[str], str]] = {
    "dirname": lambda path: os.path.dirname(path.rstrip("/")) or ".",  # noqa: PTH120 (Path would drop a leading ./)
    "basename": lambda path: Path(path).name,
}


def run_simple_command(interpreter: Interpreter, command: tree.Simple) -> Status:
    """Interprets an assignment, a function call, a builtin or a program call, and returns its exit status."""
    argv = interpreter.expand.fields(command.words)
    name, arguments = (argv[0], argv[1:]) if argv else ("", [])
    if not argv or name in DECLARATIONS:
        _declare(interpreter, name, arguments, command.assignments)
        return True
    before = dict(interpreter.variables.values)
    _declare(interpreter, "export", [], command.assignments)
    if name in interpreter.functions:
        status = interpreter.call(interpreter.functions[name], arguments)
    elif (builtin_status := _run_builtin(interpreter, name, arguments, command.location)) is not None:
        status = builtin_status
    else:
        status = _record_call(interpreter, argv, command.location)
    # In `NAME=VALUE command`, the assignment lasts only for that command.
    for assignment in command.assignments:
        interpreter.variables.values.pop(assignment.name, None)
        interpreter.variables.values |= {assignment.name: before[assignment.name]} if assignment.name in before else {}
    return status


def _declare(interpreter: Interpreter, kind: str, arguments: list[str], assignments: list[tree.Assignment]) -> None:
    """Performs the assignments. `kind` is the declaration command, such as `export`, or empty if there is none."""
    variables = interpreter.variables
    bare_names = [word for word in arguments if word.isidentifier()]
    names = [*bare_names, *(assignment.name for assignment in assignments)]
    if kind == "export":
        interpreter.exported |= dict.fromkeys(names)
    elif kind in ("local", "declare") and interpreter.shadowed and "-g" not in arguments:
        interpreter.shadowed[-1] = {name: variables.get(name) for name in names} | interpreter.shadowed[-1]
        variables.values |= dict.fromkeys(bare_names)
    for assignment in assignments:
        old = (variables.get(assignment.name) or []) if assignment.appends else []
        if assignment.index is not None or {"-A", "-n"} & set(arguments):
            items = [unknown(f"${assignment.name} is set by index or is a nameref, which is not understood")]
        elif isinstance(assignment.value, list):
            items = old + interpreter.expand.fields(assignment.value)
        elif "-i" in arguments:
            items = [interpreter.expand.calculate(interpreter.expand.text(assignment.value))]
        else:
            items = ["".join(old[:1]) + interpreter.expand.text(assignment.value), *old[1:]]
        variables.set(assignment.name, items)


def _run_builtin(interpreter: Interpreter, name: str, arguments: list[str], location: str) -> Status | None:
    """Simulates a builtin or a simple utility, and returns its exit status. Returns None for any other command."""
    variables = interpreter.variables
    operands = [word for word in arguments if not word.startswith("-")]
    match name, operands:
        case "true" | "false" | ":", _:
            return name != "false"
        case "[" | "test", _:
            words = arguments[:-1] if name == "[" else arguments
            return conditions.evaluate_test(words, list(map(glob.escape, words)), location)
        case "exit", _ if not interpreter.side_path_depth and not any(map(is_launch, interpreter.calls)):
            # An `exit` before verl is launched usually comes from a check of the script's arguments. The exit is
            # ignored, so that the settings further down can still be read.
            interpreter.notes.append(
                f"{location}: the recipe would exit here, perhaps because an argument or a variable is missing"
            )
        case "exit" | "return" | "break" | "continue", _:
            raise ControlFlowExit(
                name, operands == ["0"] if operands else unknown(f"the status at {location} is not known")
            )
        case "echo", _:
            interpreter.write(" ".join(arguments[1:]) if arguments[:1] == ["-n"] else " ".join(arguments) + "\n")
        case "pwd", _:
            interpreter.write(variables.text("PWD"))
        case "dirname" | "basename", [path]:
            interpreter.write(first_unknown(path) or _PATH_COMMANDS[name](path))
        case "realpath" | "readlink", [path]:
            interpreter.write(first_unknown(path) or os.path.normpath(interpreter.folder / path))
        case "cd", [path]:
            folder = first_unknown(path) or os.path.normpath(interpreter.folder / os.path.expanduser(path))  # noqa: PTH111
            variables.set("PWD", [folder])
        case "expr", _:
            interpreter.write(interpreter.expand.calculate(" ".join(arguments)))
        case "let", _:
            for expression in arguments:
                interpreter.expand.calculate(expression)
        case "unset", _:
            variables.values |= dict.fromkeys(operands)
        case "shift", [] | [_] if re.fullmatch(r"[0-9]{0,9}", count := "".join(operands)):
            variables.set("@", (variables.get("@") or [])[int(count or 1) :])
        case "set", _:
            if arguments[:1] == ["--"]:
                variables.set("@", arguments[1:])
        case "read" | "mapfile" | "readarray" | "getopts" | "printf", _ if name != "printf" or "-v" in arguments:
            marker = unknown(f"`{name}` sets it at {location}")
            variables.values |= {word: [marker] for word in operands if word.isidentifier()}
            return marker if name != "getopts" or variables.get("@") else False
        case "eval", _:
            return interpreter.run_text(" ".join(arguments), *_split_location(location))
        case "source" | ".", [path, *_]:
            return _source(interpreter, path, location)
        case _:
            return None
    return True


def _source(interpreter: Interpreter, path: str, location: str) -> Status:
    """Interprets a sourced `.sh`, `.bash` or `.env` file if it lies under the script's folder or the current folder.

    Other files, such as conda's activation script, only set up the machine, so they are skipped with a note.
    """
    file = Path(os.path.normpath(interpreter.folder / path))
    recipe_folders = (Path(interpreter.variables.text("0")).parent, Path.cwd())
    is_recipe_file = file.suffix in (".sh", ".env", ".bash") and any(map(file.is_relative_to, recipe_folders))
    if is_recipe_file and os.path.isfile(file):  # noqa: PTH113 (Path raises for a long name)
        outer = interpreter.variables.get("BASH_SOURCE")
        interpreter.variables.set("BASH_SOURCE", [str(file)])
        body = Parser(read_recipe_text(file), file.name).block()
        status = interpreter.call(body, interpreter.variables.get("@") or [])
        interpreter.variables.set("BASH_SOURCE", outer)
        return status
    interpreter.notes.append(f"{location}: the file that is sourced here was not read, so its variables count as unset")
    return True


def _record_call(interpreter: Interpreter, argv: list[str], location: str) -> Status:
    """Records a call of a program. The program is not run, so its output and exit status are marked as unknown."""
    # A command such as `srun bash -c "python …"` contains a script, which may be where verl is launched.
    for shell, flag, script in zip(argv, argv[1:], argv[2:], strict=False):
        if re.fullmatch(r"(.*/)?(ba)?sh", shell) and re.fullmatch(r"-\w*c", flag):
            with interpreter.subshell():
                interpreter.run_text(script, *_split_location(location))
            return unknown(f"it depends on the shell that {location} starts")
    call = Call(location, argv, interpreter.folder)
    interpreter.calls.append(call)
    marker = unknown(f"it depends on running `{program_name(call)}` at {location}")
    interpreter.write(marker)
    return marker


def program_name(call: Call) -> str:
    """Returns a short name of the called program, for the report. Any text from a `=` onwards is cut off."""
    return Path(drop_unknowns(call.argv[0])).name.partition("=")[0][:40]


def is_launch(call: Call) -> bool:
    """Returns whether the call seems to start verl: an argument is a verl override, `main_ppo` or `main_dapo`."""
    pattern = r"\+*(actor_rollout_ref|algorithm|data|trainer)\.[\w.]+=|[\w./]*\bmain_(ppo|dapo)(\.py)?$"
    return call.argv[0] != "printf" and any(re.match(pattern, drop_unset(word)) for word in call.argv[1:])


def _split_location(location: str) -> tuple[str, int]:
    source, _, line = location.rpartition(":")
    return source, int(line)
