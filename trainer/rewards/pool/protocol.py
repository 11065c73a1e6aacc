"""Defines the messages between the controller and a grading worker, which travel as length-prefixed pickles.

The controller first sends the specs of the reward functions, and the worker answers with `Loaded`. After that, each
`Call` gets one `Reply`. Replies may arrive in any order. The worker also sends `UsesService` when a function first
opens a network connection.
"""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trainer.errors import BadInput
from trainer.rewards.evidence import Evidence
from trainer.rewards.judge_client import Judge
from trainer.score import Score

if TYPE_CHECKING:
    from trainer.config.schema import RewardConfig
    from trainer.image_refs import ImageRef

TERM_PREFIX = "reward.terms."

_LENGTH_BYTES = 8
_TIMEOUT_SLICES = 20
_EXCERPT_CHARACTERS = 300


def config_key(config: RewardConfig, data_source: str) -> str:
    """Returns the config key of the reward function that grades this data source."""
    return f"reward.by_source.{data_source}" if data_source in config.by_source else "reward"


def grading_keys(config: RewardConfig, data_source: str) -> list[str]:
    """Returns the config keys of the functions that grade a data source: the reward function, then `reward.terms`."""
    terms = (name for name, term in config.terms.items() if not term.sources or data_source in term.sources)
    return [config_key(config, data_source), *(TERM_PREFIX + name for name in terms)]


def with_num_turns(extra_info: Mapping[str, Any], model_turns: int) -> dict[str, Any]:
    """Returns a row's `extra_info` with verl's `num_turns` added. A row that already has `num_turns` keeps its value.

    verl's count is `2 * model_turns`: the prompt, the model's turns, and the tool or user turns between them.
    """
    own = extra_info.get("num_turns")
    return {**extra_info, "num_turns": 2 * model_turns if own is None else own}


def functions_by_key(config: RewardConfig) -> dict[str, FunctionSpec]:
    """Returns every configured reward function by its config key, such as `reward` or `reward.by_source.code`."""
    named = {"reward": config, **{config_key(config, source): entry for source, entry in config.by_source.items()}}
    named |= {TERM_PREFIX + name: term for name, term in config.terms.items()}
    return {
        key: FunctionSpec(entry.function, entry.kwargs, config.judge.path is not None) for key, entry in named.items()
    }


@dataclass(frozen=True)
class FunctionSpec:
    """A reward function's name and kwargs. Workers get this instead of the config, whose classes are slow to import."""

    function: str
    kwargs: dict[str, Any]
    has_judge: bool = False


@dataclass(frozen=True)
class Traits:
    """How a loaded function must be called."""

    is_async: bool
    scores_group: bool
    takes_judge: bool


@dataclass(frozen=True)
class Loaded:
    """A worker's first message: the traits of its functions by config key, and the errors from loading."""

    traits: Mapping[str, Traits]
    errors: tuple[BadInput, ...]


@dataclass(frozen=True)
class UsesService:
    """A worker's report that the function at `key` has opened a network connection, with the worker's memory use."""

    key: str
    memory_bytes: int


@dataclass(frozen=True)
class Call:
    """A request to grade one response, or all the responses of a group."""

    number: int
    """The id that matches a `Reply` to this call."""
    key: str
    """The config key of the function to call."""
    row: int
    response: str | tuple[str, ...]
    ground_truth: Any
    data_source: str
    extra_info: dict[str, Any]
    is_trial: bool = False
    """Whether this is a trial call, made before the job is queued. If so, a failure includes its `Evidence`."""
    messages: Sequence[Mapping[str, Any]] = ()
    judge: Judge = Judge()  # noqa: RUF009 (it is frozen)
    cancel_seconds: float | None = None
    """The time after which the worker itself cancels an async call."""
    images: Sequence[ImageRef] = ()

    def failure(self, function: str, summary: str, traceback: str = "") -> str:
        """Returns the message of the RewardError for this call."""
        first = self.response if isinstance(self.response, str) else self.response[0]
        excerpt = f"The response starts: {first[:_EXCERPT_CHARACTERS]!r}"
        return f"reward {function} failed on row {self.row}: {summary}\n{traceback}{excerpt}"


@dataclass(frozen=True)
class Failure:
    """The outcome of a call that raised, returned no valid score, or crashed its worker."""

    message: str
    evidence: Evidence | None = None
    is_exception: bool = False


@dataclass(frozen=True)
class OverLimit:
    """The outcome of a call that exceeded the time limit or the memory limit."""

    is_memory: bool = False
    was_cancelled: bool = False
    """Whether the worker cancelled the call. If so, the worker is still responsive and needs no restart."""


Outcome = Score | tuple[Score, ...] | Failure | OverLimit


@dataclass(frozen=True)
class Reply:
    number: int
    outcome: Outcome


def encode(message: object) -> bytes:
    body = pickle.dumps(message)
    return len(body).to_bytes(_LENGTH_BYTES, "big") + body


async def receive(reader: asyncio.StreamReader) -> Any:
    """Returns the next message, or None once the other side has disconnected."""
    try:
        length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES), "big")
        return pickle.loads(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None


async def finishes_within(future: asyncio.Future[Any], limit_seconds: float) -> bool:
    """Returns whether the future finishes within the limit.

    The limit is split into several short waits. If the event loop stalls or the Slurm job is suspended, the pause uses
    up only one of them, so it doesn't cause a false timeout.
    """
    for _slice in range(_TIMEOUT_SLICES):
        done, _ = await asyncio.wait([future], timeout=limit_seconds / _TIMEOUT_SLICES)
        if done:
            return True
    return False
