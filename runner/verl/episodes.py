"""The mapping's lines for verl's multi-turn keys."""

from collections.abc import Container, Iterator
from itertools import product
from typing import Any, Literal

from pydantic import NonNegativeInt

from runner.verl.gaps import spell_gaps
from runner.verl.lines import AnyBut, Line, Near, Noted, Unusable
from runner.verl.values import Location

TURNS, AGENT = "actor_rollout_ref.rollout.multi_turn", "actor_rollout_ref.rollout.agent.default_agent_loop"
CLASSES, FUNCTIONS = f"{TURNS}.tool_config_path", f"{TURNS}.function_tool_path"
SWITCHES: list[dict[str, Container[Any]]] = [{f"{TURNS}.enable": (True,)}, {AGENT: ("tool_agent",)}]


def episode_lines(response_key: str) -> Iterator[Line]:
    yield Line("episode.environment", AGENT, by=_agent_loop)
    for switch in SWITCHES:
        yield Line("episode.tool_file", CLASSES, by=_tool_file, gaps=spell_gaps, when=switch)
        yield Line("episode.tools", FUNCTIONS, by=_functions, gaps=spell_gaps, when=switch)
    for switch, path in product(SWITCHES, (CLASSES, FUNCTIONS)):
        when = switch | {path: AnyBut(None, "", False)}
        limits = (f"{TURNS}.max_assistant_turns", f"{TURNS}.max_user_turns", response_key)
        yield Line("episode.max_turns", *limits, by=_turns, when=when)
        yield Line("episode.call_format", f"{TURNS}.format", by=_call_format, when=when)
        yield Line("episode.max_parallel_calls", f"{TURNS}.max_parallel_calls", when=when)
        yield Line("episode.max_result_characters", f"{TURNS}.max_tool_response_length", when=when)
        yield Line("episode.cut_results_at", f"{TURNS}.tool_response_truncate_side", by=_cut, when=when)
        yield Line("episode.graded_text", by=lambda: "transcript", when=when)


def _agent_loop(name: str | None) -> Near | None:
    if name in (None, "single_turn_agent", "tool_agent"):
        return None
    return Near(None, "an agent loop of your own is not carried; write it as episode.environment")


def _tool_file(path: str | None) -> Noted | None:
    note = "the rewards that tools return are added to the answer's, and their classes must not import verl"
    return Noted(Location(path), note) if path else None


def _functions(path: str | None) -> None:
    if path:
        raise Unusable(f"give each function as NAME: {path}:FUNCTION, and remove verl's decorator from it")


def _turns(own: NonNegativeInt | None, others: NonNegativeInt | None, response_tokens: int) -> int:
    """Without a limit, only the tokens run out."""
    return min(own or response_tokens, others + 1 if others else response_tokens)


def _call_format(name: str) -> str:
    if name not in ("hermes", "chatml", "qwen"):
        raise Unusable(f"Baton has no parser for {name}; give FILE.py:FUNCTION")
    return "hermes"


def _cut(side: Literal["left", "middle", "right"]) -> str | Noted:
    if side == "middle":
        return side
    return Noted("end" if side == "left" else "start", f"taken to mean that a result keeps its {side} side")
