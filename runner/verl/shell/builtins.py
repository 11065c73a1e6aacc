"""Stands in for simple commands: those that only handle text and variables are modelled, and the rest noted."""

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path

from runner.verl.gaps import as_bash_sees, drop_gaps, first_gap, gap
from runner.verl.shell import conditions, tree
from runner.verl.shell.conditions import Verdict
from runner.verl.shell.parser import DECLARATIONS, Parser
from runner.verl.shell.walk import Call, Leave, Walk
from runner.verl.text_file import read_cleaned

_PRINTERS: dict[str, Callable[[str], str]] = {
    "dirname": lambda path: os.path.dirname(path.rstrip("/")) or ".",  # noqa: PTH120 (Path would drop a leading ./)
    "basename": lambda path: Path(path).name,
}


def start(walk: Walk, command: tree.Simple) -> Verdict:
    words = walk.expand.fields(command.words)
    name, arguments = (words[0], words[1:]) if words else ("", [])
    if not words or name in DECLARATIONS:
        _declare(walk, name, arguments, command.assignments)
        return True
    before = dict(walk.variables.values)
    _declare(walk, "export", [], command.assignments)
    if name in walk.functions:
        verdict = walk.call(walk.functions[name], arguments)
    elif (known := _modelled(walk, name, arguments, command.place)) is not None:
        verdict = known
    else:
        verdict = _note_call(walk, words, command.place)
    for each in command.assignments:
        walk.variables.values.pop(each.name, None)
        walk.variables.values |= {each.name: before[each.name]} if each.name in before else {}
    return verdict


def _declare(walk: Walk, kind: str, arguments: list[str], assignments: list[tree.Assignment]) -> None:
    variables = walk.variables
    bare = [word for word in arguments if word.isidentifier()]
    names = [*bare, *(each.name for each in assignments)]
    if kind == "export":
        walk.exported |= dict.fromkeys(names)
    elif kind in ("local", "declare") and walk.hidden and "-g" not in arguments:
        walk.hidden[-1] = {name: variables.get(name) for name in names} | walk.hidden[-1]
        variables.values |= dict.fromkeys(bare)
    for each in assignments:
        old = (variables.get(each.name) or []) if each.appends else []
        if each.index is not None or {"-A", "-n"} & set(arguments):
            items = [gap(f"${each.name} is a table or a reference, which is not understood")]
        elif isinstance(each.value, list):
            items = old + walk.expand.fields(each.value)
        elif "-i" in arguments:
            items = [walk.expand.calculate(walk.expand.text(each.value))]
        else:
            items = ["".join(old[:1]) + walk.expand.text(each.value), *old[1:]]
        variables.set(each.name, items)


def _modelled(walk: Walk, name: str, arguments: list[str], place: str) -> Verdict | None:
    """None for a command that is not."""
    variables = walk.variables
    operands = [word for word in arguments if not word.startswith("-")]
    match name, operands:
        case "true" | "false" | ":", _:
            return name != "false"
        case "[" | "test", _:
            words = arguments[:-1] if name == "[" else arguments
            return conditions.decide(words, list(map(glob.escape, words)), place)
        case "exit", _ if not walk.side_paths and not any(map(is_launch, walk.calls)):
            walk.notes.append(f"{place}: the recipe would exit here, for want of an argument or a variable perhaps")
        case "exit" | "return" | "break" | "continue", _:
            raise Leave(name, operands == ["0"] if operands else gap(f"the status at {place} is not known"))
        case "echo", _:
            walk.write(" ".join(arguments[1:]) if arguments[:1] == ["-n"] else " ".join(arguments) + "\n")
        case "pwd", _:
            walk.write(variables.text("PWD"))
        case "dirname" | "basename", [path]:
            walk.write(first_gap(path) or _PRINTERS[name](path))
        case "realpath" | "readlink", [path]:
            walk.write(first_gap(path) or os.path.normpath(walk.folder / path))
        case "cd", [path]:
            variables.set("PWD", [first_gap(path) or os.path.normpath(walk.folder / os.path.expanduser(path))])  # noqa: PTH111
        case "expr", _:
            walk.write(walk.expand.calculate(" ".join(arguments)))
        case "let", _:
            for expression in arguments:
                walk.expand.calculate(expression)
        case "unset", _:
            variables.values |= dict.fromkeys(operands)
        case "shift", [] | [_] if re.fullmatch(r"[0-9]{0,9}", count := "".join(operands)):
            variables.set("@", (variables.get("@") or [])[int(count or 1) :])
        case "set", _:
            if arguments[:1] == ["--"]:
                variables.set("@", arguments[1:])
        case "read" | "mapfile" | "readarray" | "getopts" | "printf", _ if name != "printf" or "-v" in arguments:
            unknown = gap(f"`{name}` sets it at {place}")
            variables.values |= {word: [unknown] for word in operands if word.isidentifier()}
            return unknown if name != "getopts" or variables.get("@") else False
        case "eval", _:
            return walk.run_text(" ".join(arguments), *_split_place(place))
        case "source" | ".", [path, *_]:
            return _source(walk, path, place)
        case _:
            return None
    return True


def _source(walk: Walk, path: str, place: str) -> Verdict:
    """Only a file of the recipe's own is read. Others, such as conda's, set up the machine."""
    file = Path(os.path.normpath(walk.folder / path))
    homes = (Path(walk.variables.text("0")).parent, Path.cwd())
    if file.suffix in (".sh", ".env", ".bash") and any(map(file.is_relative_to, homes)) and os.path.isfile(file):  # noqa: PTH113 (raises for a long name)
        outer = walk.variables.get("BASH_SOURCE")
        walk.variables.set("BASH_SOURCE", [str(file)])
        verdict = walk.call(Parser(read_cleaned(file), file.name).block(), walk.variables.get("@") or [])
        walk.variables.set("BASH_SOURCE", outer)
        return verdict
    walk.notes.append(f"{place}: the file that is sourced here was not read, so what it sets counts as unset")
    return True


def _note_call(walk: Walk, words: list[str], place: str) -> Verdict:
    # `srun bash -c "python …"` holds a script of its own.
    for shell, flag, script in zip(words, words[1:], words[2:], strict=False):
        if re.fullmatch(r"(.*/)?(ba)?sh", shell) and re.fullmatch(r"-\w*c", flag):
            with walk.subshell():
                walk.run_text(script, *_split_place(place))
            return gap(f"it depends on the shell that {place} starts")
    call = Call(place, words, walk.folder)
    walk.calls.append(call)
    unknown = gap(f"it depends on running `{program_of(call)}` at {place}")
    walk.write(unknown)
    return unknown


def program_of(call: Call) -> str:
    return Path(drop_gaps(call.words[0])).name.partition("=")[0][:40]


def is_launch(call: Call) -> bool:
    """Whether the command hands settings to verl's trainer, through whatever launcher."""
    pattern = r"\+*(actor_rollout_ref|algorithm|data|trainer)\.[\w.]+=|[\w./]*\bmain_(ppo|dapo)(\.py)?$"
    return call.words[0] != "printf" and any(re.match(pattern, as_bash_sees(word)) for word in call.words[1:])


def _split_place(place: str) -> tuple[str, int]:
    source, _, line = place.rpartition(":")
    return source, int(line)
