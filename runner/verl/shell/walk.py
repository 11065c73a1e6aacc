"""Follows a script's control flow, and notes each program that it would start.

Where a condition can't be decided, every branch is followed, and what they disagree on becomes a gap.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.verl.gaps import as_bash_sees, first_gap, gap
from runner.verl.limits import MAX_STEPS, TooLarge
from runner.verl.shell import conditions, tree
from runner.verl.shell.conditions import Verdict
from runner.verl.shell.expansion import Expander
from runner.verl.shell.parser import Parser
from runner.verl.shell.variables import Values, Variables

Branch = Callable[[], Verdict]


@dataclass(frozen=True)
class Call:
    place: str
    words: list[str]
    folder: Path
    """The current one."""


class Leave(Exception):
    """Holds `exit`, `return`, `break` or `continue`."""

    def __init__(self, kind: str, verdict: Verdict) -> None:
        self.kind, self.verdict = kind, verdict


class Walk:
    def __init__(
        self, environment: Mapping[str, str], values: Values, start: Callable[["Walk", tree.Simple], Verdict]
    ) -> None:
        """`start` stands in for every simple command."""
        self.variables = Variables(environment, values)
        self.expand = Expander(self.variables, self._output_of)
        self.functions: dict[str, tree.Command] = {}
        self.calls: list[Call] = []
        self.exported: dict[str, None] = {}
        self.notes: list[str] = []
        self.hidden: list[Values] = []
        """For each running function, the values that its `local` variables hide."""
        self.side_paths = 0
        """How many subshells and undecided branches enclose this command."""
        self._start, self._steps = start, 0
        self._early: list[tuple[str, Values, str]] = []
        """Undecided branches that left a loop or function, which join the others at its end."""

    @property
    def folder(self) -> Path:
        """The current one, or the one that the script started in where that is not known."""
        folder = self.variables.text("PWD")
        return Path.cwd() if first_gap(folder) else Path(folder)

    def run_text(self, text: str, source: str, first_line: int = 1) -> Verdict:
        return self.run(Parser(text, source, first_line).block())

    def run(self, command: tree.Command) -> Verdict:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise TooLarge
        match command:
            case tree.Simple():
                return self._start(self, command)
            case tree.Test(place, words):
                texts, patterns = list(map(self.expand.text, words)), list(map(self.expand.pattern, words))
                return conditions.decide(texts, patterns, place)
            case tree.Arithmetic(expression):
                number = self.expand.calculate(self.expand.text(expression))
                return first_gap(number) or number != "0"
            case tree.Not(inner):
                return conditions.negated(self.run(inner))
            case tree.Chain():
                return self._chain(command)
            case tree.Block(commands, is_subshell):
                with self.subshell() if is_subshell else contextlib.nullcontext():
                    return [True, *map(self.run, commands)][-1]
                return gap("it depends on how a subshell exits")
            case tree.If(condition, then, otherwise):
                return self._choose(self.run(condition), lambda: self.run(then), lambda: self.run(otherwise))
            case tree.Case(subject, arms):
                return self._case(self.expand.text(subject), arms)
            case tree.For():
                self._for(command)
            case tree.While():
                self._while(command)
            case tree.Function(name, body):
                self.functions[name] = body
        return True

    def call(self, body: tree.Command, arguments: list[str]) -> Verdict:
        self.hidden.append({"@": self.variables.get("@")})
        self.variables.set("@", arguments)
        try:
            return self._until("return", lambda: self.run(body))
        finally:
            self.variables.values.update(self.hidden.pop())

    def write(self, text: str) -> None:
        """Output is kept as a variable, so that undecided branches merge it like any other."""
        if (written := self.variables.values.get("<output>")) is not None:
            self.variables.set("<output>", ["".join(written) + text])

    @contextlib.contextmanager
    def subshell(self) -> Iterator[None]:
        before, early = dict(self.variables.values), len(self._early)
        self.side_paths += 1
        with contextlib.suppress(Leave):
            yield
        self.side_paths -= 1
        for _, values, cause in self._early[early:]:
            self.variables.merge([self.variables.values, values], cause)
        del self._early[early:]
        self.variables.values = before | {"<output>": self.variables.values.get("<output>")}

    def _output_of(self, body: tree.Block) -> str:
        outer = self.variables.values.get("<output>")
        self.variables.set("<output>", [""])
        with self.subshell():
            self.run(body)
        output = "".join(self.variables.values["<output>"] or [])
        self.variables.set("<output>", outer)
        return output

    def _chain(self, chain: tree.Chain) -> Verdict:
        if chain.operator == "|":
            self._output_of(tree.Block([chain.left]))
            return self.run(tree.Block([chain.right], is_subshell=True))
        left = self.run(chain.left)
        if chain.operator == "&&":
            return self._choose(left, lambda: self.run(chain.right), lambda: False)
        return self._choose(left, lambda: True, lambda: self.run(chain.right))

    def _choose(self, condition: Verdict, then: Branch, otherwise: Branch) -> Verdict:
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        before, outcomes, verdicts, leaves = self.variables.values, [], set(), []
        self.side_paths += 1
        for branch in (then, otherwise):
            self.variables.values = dict(before)
            try:
                verdicts.add(branch())
                outcomes.append(self.variables.values)
            except Leave as leave:
                leaves.append(leave)
                self._early.append((leave.kind, self.variables.values, condition))
        self.side_paths -= 1
        if not outcomes:
            raise Leave(leaves[-1].kind, condition)
        self.variables.merge(outcomes, condition)
        return verdicts.pop() if len(verdicts) == 1 else condition

    def _until(self, kind: str, branch: Branch) -> Verdict:
        """Runs the branch to its end, or to where it leaves in this way."""
        first = len(self._early)
        try:
            verdict = branch()
        except Leave as leave:
            if leave.kind != kind:
                raise
            verdict = leave.verdict
        early, self._early[first:] = self._early[first:], [entry for entry in self._early[first:] if entry[0] != kind]
        for _, values, cause in (entry for entry in early if entry[0] == kind):
            self.variables.merge([self.variables.values, values], cause)
            verdict = cause
        return verdict

    def _case(self, subject: str, arms: Sequence[tuple[list[tree.Word], tree.Block]]) -> Verdict:
        if not arms:
            return True
        verdict: Verdict = False
        for pattern in arms[0][0]:
            verdict = conditions.either(verdict, conditions.matches(subject, self.expand.pattern(pattern)))
        return self._choose(verdict, lambda: self.run(arms[0][1]), lambda: self._case(subject, arms[1:]))

    def _for(self, loop: tree.For) -> None:
        def rounds() -> Verdict:
            for item in filter(as_bash_sees, self.expand.fields(loop.words)):
                is_literal = not re.search(r"\{.*(\.\.|,).*\}|\*", item)
                self.variables.set(loop.name, [item if is_literal else gap(f"${loop.name} runs over a pattern")])
                self._until("continue", lambda: self.run(loop.body))
            return True

        self._until("break", rounds)

    def _while(self, loop: tree.While) -> None:
        """Whatever one round changes is unknown in the next, which then finds all that later rounds could change."""

        def one_round() -> Verdict:
            return self._until("break", lambda: self._until("continue", lambda: self.run(loop.body)))

        for _ in range(2):
            if self.run(loop.condition) is not False:
                self._choose(gap(f"it depends on the loop at {loop.place}"), one_round, lambda: True)
