"""Follows a script's control flow, and records each program that the script would start.

A condition may depend on a value that only running the script would reveal (see `runner.verl.unknowns`). Such a branch
is called "undecided". Both of its sides are interpreted, and a variable becomes unknown if they leave it with different
values.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.verl.limits import MAX_STEPS, TooLarge
from runner.verl.shell import conditions, tree
from runner.verl.shell.conditions import Status
from runner.verl.shell.expansion import Expander
from runner.verl.shell.parser import Parser
from runner.verl.shell.variables import Values, Variables
from runner.verl.unknowns import drop_unset, first_unknown, unknown

Branch = Callable[[], Status]


@dataclass(frozen=True)
class Call:
    """A program that the script would start, with its expanded arguments."""

    location: str
    argv: list[str]
    folder: Path
    """The working directory of the call."""


class ControlFlowExit(Exception):
    """Raised by `exit`, `return`, `break` and `continue`. `kind` is the name of the command."""

    def __init__(self, kind: str, status: Status) -> None:
        self.kind, self.status = kind, status


class Interpreter:
    """Interprets a syntax tree, and collects the script's program calls in `calls`."""

    def __init__(
        self, environment: Mapping[str, str], values: Values, run_simple: Callable[["Interpreter", tree.Simple], Status]
    ) -> None:
        """Creates an interpreter whose initial variables are `environment`, overridden by `values`.

        `run_simple` is the function that interprets each simple command.
        """
        self.variables = Variables(environment, values)
        self.expand = Expander(self.variables, self._output_of)
        self.functions: dict[str, tree.Command] = {}
        self.calls: list[Call] = []
        self.exported: dict[str, None] = {}
        """The names of the exported variables, as an ordered set."""
        self.notes: list[str] = []
        self.shadowed: list[Values] = []
        """For each running function, the outer values that its `local` variables shadow."""
        self.side_path_depth = 0
        """The number of subshells and undecided branches around the current command."""
        self._run_simple, self._steps = run_simple, 0
        self._early_exits: list[tuple[str, Values, str]] = []
        """The undecided branches that jumped out of a loop, function or subshell, with `break`, `return` or the like.

        Each entry is (kind of exit, the branch's variables, its condition). When the loop, function or subshell ends,
        those variables are merged into the current variables.
        """

    @property
    def folder(self) -> Path:
        """The script's working directory. If it is unknown, this is the directory that the script started in."""
        folder = self.variables.text("PWD")
        return Path.cwd() if first_unknown(folder) else Path(folder)

    def run_text(self, text: str, source: str, first_line: int = 1) -> Status:
        """Parses and interprets a text. `source` and `first_line` say where the text is from, for messages."""
        return self.run(Parser(text, source, first_line).block())

    def run(self, command: tree.Command) -> Status:
        """Interprets a command, and returns its exit status."""
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise TooLarge
        match command:
            case tree.Simple():
                return self._run_simple(self, command)
            case tree.Test(location, words):
                texts, patterns = list(map(self.expand.text, words)), list(map(self.expand.pattern, words))
                return conditions.evaluate_test(texts, patterns, location)
            case tree.Arithmetic(expression):
                number = self.expand.calculate(self.expand.text(expression))
                return first_unknown(number) or number != "0"
            case tree.Not(inner):
                return conditions.negated(self.run(inner))
            case tree.Chain():
                return self._chain(command)
            case tree.Block(commands, is_subshell):
                with self.subshell() if is_subshell else contextlib.nullcontext():
                    return [True, *map(self.run, commands)][-1]
                # This is reached only if the subshell was left early, for example by `exit`.
                return unknown("it depends on how a subshell exits")
            case tree.If(condition, then, otherwise):
                return self._branch(self.run(condition), lambda: self.run(then), lambda: self.run(otherwise))
            case tree.Case(subject, arms):
                return self._case(self.expand.text(subject), arms)
            case tree.For():
                self._for(command)
            case tree.While():
                self._while(command)
            case tree.Function(name, body):
                self.functions[name] = body
        return True

    def call(self, body: tree.Command, arguments: list[str]) -> Status:
        """Interprets the body of a function or a sourced file, with its own arguments and local variables."""
        self.shadowed.append({"@": self.variables.get("@")})
        self.variables.set("@", arguments)
        try:
            return self._catch("return", lambda: self.run(body))
        finally:
            self.variables.values.update(self.shadowed.pop())

    def write(self, text: str) -> None:
        """Appends to the standard output, if a command substitution or pipe is capturing it.

        The output is stored as a variable, so that it is merged like other variables after an undecided branch.
        """
        if (written := self.variables.values.get("<output>")) is not None:
            self.variables.set("<output>", ["".join(written) + text])

    @contextlib.contextmanager
    def subshell(self) -> Iterator[None]:
        """Makes a `with` block a subshell: `exit` ends only the block, and its changes to variables are undone."""
        before, first_exit = dict(self.variables.values), len(self._early_exits)
        self.side_path_depth += 1
        with contextlib.suppress(ControlFlowExit):
            yield
        self.side_path_depth -= 1
        for _, values, cause in self._early_exits[first_exit:]:
            self.variables.merge([self.variables.values, values], cause)
        del self._early_exits[first_exit:]
        self.variables.values = before | {"<output>": self.variables.values.get("<output>")}

    def _output_of(self, body: tree.Block) -> str:
        outer = self.variables.values.get("<output>")
        self.variables.set("<output>", [""])
        with self.subshell():
            self.run(body)
        output = "".join(self.variables.values["<output>"] or [])
        self.variables.set("<output>", outer)
        return output

    def _chain(self, chain: tree.Chain) -> Status:
        if chain.operator == "|":
            self._output_of(tree.Block([chain.left]))
            return self.run(tree.Block([chain.right], is_subshell=True))
        left = self.run(chain.left)
        if chain.operator == "&&":
            return self._branch(left, lambda: self.run(chain.right), lambda: False)
        return self._branch(left, lambda: True, lambda: self.run(chain.right))

    def _branch(self, condition: Status, then: Branch, otherwise: Branch) -> Status:
        """Runs `then` or `otherwise`. If the condition is unknown, runs both and merges their variables."""
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        before, outcomes, statuses, jumps = self.variables.values, [], set(), []
        self.side_path_depth += 1
        for branch in (then, otherwise):
            self.variables.values = dict(before)
            try:
                statuses.add(branch())
                outcomes.append(self.variables.values)
            except ControlFlowExit as jump:
                jumps.append(jump)
                self._early_exits.append((jump.kind, self.variables.values, condition))
        self.side_path_depth -= 1
        if not outcomes:
            raise ControlFlowExit(jumps[-1].kind, condition)
        self.variables.merge(outcomes, condition)
        return statuses.pop() if len(statuses) == 1 else condition

    def _catch(self, kind: str, branch: Branch) -> Status:
        """Runs the branch until it ends or raises a `ControlFlowExit` of this kind.

        Undecided branches inside it may have left early with the same kind of exit. Their variables are merged into
        the current variables at the end.
        """
        first = len(self._early_exits)
        try:
            status = branch()
        except ControlFlowExit as jump:
            if jump.kind != kind:
                raise
            status = jump.status
        early_exits = self._early_exits[first:]
        self._early_exits[first:] = [entry for entry in early_exits if entry[0] != kind]
        for _, values, cause in (entry for entry in early_exits if entry[0] == kind):
            self.variables.merge([self.variables.values, values], cause)
            status = cause
        return status

    def _case(self, subject: str, arms: Sequence[tuple[list[tree.Word], tree.Block]]) -> Status:
        if not arms:
            return True
        status: Status = False
        for pattern in arms[0][0]:
            status = conditions.either(status, conditions.matches(subject, self.expand.pattern(pattern)))
        return self._branch(status, lambda: self.run(arms[0][1]), lambda: self._case(subject, arms[1:]))

    def _for(self, loop: tree.For) -> None:
        def all_iterations() -> Status:
            for item in filter(drop_unset, self.expand.fields(loop.words)):
                is_literal = not re.search(r"\{.*(\.\.|,).*\}|\*", item)
                self.variables.set(loop.name, [item if is_literal else unknown(f"${loop.name} loops over a pattern")])
                self._catch("continue", lambda: self.run(loop.body))
            return True

        self._catch("break", all_iterations)

    def _while(self, loop: tree.While) -> None:
        """Interprets a loop without counting its iterations: each iteration is treated as an undecided branch.

        So after the first iteration, every variable that the body changes is unknown. Later iterations spread this to
        the variables that are computed from those. The loop ends when an iteration affects no further variable.
        """

        def one_iteration() -> Status:
            return self._catch("break", lambda: self._catch("continue", lambda: self.run(loop.body)))

        changed: set[str] = set()
        while self.run(loop.condition) is not False:
            before, count = dict(self.variables.values), len(changed)
            self._branch(unknown(f"it depends on the loop at {loop.location}"), one_iteration, lambda: True)
            changed |= {name for name, items in self.variables.values.items() if items != before.get(name)}
            if len(changed) == count:
                break
