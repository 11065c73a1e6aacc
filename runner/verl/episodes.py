"""Lists the mapping rules for verl's multi-turn keys."""

from collections.abc import Container, Iterator
from itertools import product
from typing import Any, Literal

from pydantic import NonNegativeInt

from runner.verl.rules import AnyExcept, Approximate, Rule, Unconvertible, WithNote
from runner.verl.unknowns import with_placeholders
from runner.verl.values import RecipePath
from trainer.config.episodes import CALL_FORMATS, HERMES

TURNS, AGENT = "actor_rollout_ref.rollout.multi_turn", "actor_rollout_ref.rollout.agent.default_agent_loop"
CLASSES, FUNCTIONS = f"{TURNS}.tool_config_path", f"{TURNS}.function_tool_path"
SWITCHES: list[dict[str, Container[Any]]] = [{f"{TURNS}.enable": (True,)}, {AGENT: ("tool_agent",)}]
"""The two ways in which a recipe turns on tool calling."""


def episode_rules(response_key: str) -> Iterator[Rule]:
    yield Rule("episode.environment", AGENT, convert=_agent_loop)
    for switch in SWITCHES:
        yield Rule("episode.tool_file", CLASSES, convert=_tool_file, on_unknown=with_placeholders, when=switch)
        yield Rule("episode.tools", FUNCTIONS, convert=_functions, on_unknown=with_placeholders, when=switch)
    for switch, path in product(SWITCHES, (CLASSES, FUNCTIONS)):
        when = switch | {path: AnyExcept(None, "", False)}
        limits = (f"{TURNS}.max_assistant_turns", f"{TURNS}.max_user_turns", response_key)
        yield Rule("episode.max_turns", *limits, convert=_turns, when=when)
        yield Rule("episode.call_format", f"{TURNS}.format", convert=_call_format, when=when)
        yield Rule("episode.max_parallel_calls", f"{TURNS}.max_parallel_calls", when=when)
        yield Rule("episode.max_result_characters", f"{TURNS}.max_tool_response_length", when=when)
        yield Rule(
            "episode.cut_results_at", f"{TURNS}.tool_response_truncate_side", convert=_truncation_side, when=when
        )
        yield Rule("episode.graded_text", convert=lambda: "transcript", when=when)


def _agent_loop(name: str | None) -> Approximate | None:
    if name in (None, "single_turn_agent", "tool_agent"):
        return None
    return Approximate(None, "a custom agent loop is not converted; rewrite it as episode.environment")


def _tool_file(path: str | None) -> WithNote | None:
    note = "the rewards that tools return are added to the answer's reward, and tool classes must not import verl"
    return WithNote(RecipePath(path), note) if path else None


def _functions(path: str | None) -> None:
    if path:
        raise Unconvertible(f"list each function as `NAME: {path}:FUNCTION`, and remove verl's decorator from each one")


def _turns(assistant_turns: NonNegativeInt | None, user_turns: NonNegativeInt | None, response_tokens: int) -> int:
    """Returns the limit on assistant turns.

    If the recipe sets no limit, the number of response tokens is used, since no episode can have more turns than
    tokens.
    """
    return min(assistant_turns or response_tokens, user_turns + 1 if user_turns else response_tokens)


def _call_format(name: str) -> str:
    if name in ("chatml", "qwen"):
        return HERMES
    if (built_in := name.replace("-", "_")) not in CALL_FORMATS:
        raise Unconvertible(f"Baton has no parser for {name}; give your own parser as FILE.py:FUNCTION")
    return built_in


def _truncation_side(side: Literal["left", "middle", "right"]) -> str | WithNote:
    """Converts the truncation side of tool results. verl names the side to keep, and Baton the side to cut."""
    if side == "middle":
        return side
    cut, kept = ("end", "start") if side == "left" else ("start", "end")
    return WithNote(cut, f"Baton assumes that verl's `{side}` means keeping the {kept} of a long tool result")
