"""Lets a curriculum choose the prompt of each group, in such a way that a resumed run makes the same choices.

    RolloutPool --stream[group_id]--> SteeredStream --choose--> curriculum     as each group is admitted
    RolloutPool --end_batch---------> SteeredStream --observe-> curriculum     once a batch is complete

The curriculum sees results only between batches, and only `observe` may change its state. So a choice doesn't depend on
which response finished first, or on how many spare groups were started and then not needed. Every choice is recorded in
the run's state, so a group that is in flight keeps its prompt, even if the curriculum would now choose another.
"""

import contextlib
import inspect
import itertools
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from trainer.config.schema import DataConfig
from trainer.data.curricula.retire_solved import RetireSolved
from trainer.data.curricula.stored_state import dump_state, load_state
from trainer.data.stream import PromptStream
from trainer.errors import BadInput, UserCodeError
from trainer.seeds import derive_seed
from trainer.state import CurriculumState, Metrics
from trainer.system.user_code import load_function, names_a_file
from trainer.types import GroupResult, Prompt

BUILT_IN = {"retire_solved": RetireSolved}


class SteeredStream:
    """Maps each group id to the prompt that the curriculum chose for it."""

    def __init__(self, data: DataConfig, stream: PromptStream, seed: int, state: CurriculumState) -> None:
        self._name, self._stream, self._seed, self._state = data.curriculum, stream, seed, state
        self._by_row = {prompt.row: prompt for part in stream.parts for prompt in part.prompts}
        self._curriculum = _create(data, list(self._by_row.values()))
        if state.saved and hasattr(self._curriculum, "state_dict"):
            with self._calling("load_state_dict"):
                self._curriculum.load_state_dict(load_state(state.saved))
        state.saved = self._dump()
        # Tool schemas count toward a prompt's length. So if the config's tools have changed, a chosen prompt may now be
        # too long, and missing from the data. That choice and all later choices are dropped. This is safe, because a
        # change of tools restarts the groups in flight anyway.
        state.choices = list(itertools.takewhile(lambda choice: choice[0] in self._by_row, state.choices))
        state.positions = state.positions or _positions_at(stream, state.first_group_id)

    def __getitem__(self, group_id: int) -> Prompt:
        state = self._state
        # A change to the data resets the curriculum. If a batch was half-trained at that moment, its groups have no
        # recorded choices. They get the prompts that they would get without a curriculum.
        if group_id < state.first_group_id:
            return self._stream[group_id]
        while state.first_group_id + len(state.choices) <= group_id:
            state.choices.append(self._choose(state.first_group_id + len(state.choices)))
        return self._by_row[state.choices[group_id - state.first_group_id][0]]

    def end_batch(self, results: Sequence[GroupResult], end_group_id: int, in_flight: int) -> Metrics:
        """Passes a batch's results to the curriculum's `observe`, and returns the curriculum's metrics.

        `end_group_id` is the id of the first group after the batch. The first `in_flight` groups after the batch keep
        their prompts. Later choices are dropped, so that the curriculum can choose again with these results.
        """
        state = self._state
        if self._dump() != state.saved:
            raise BadInput(
                f"data.curriculum: {self._name} changed its state in `choose`, which is also called for groups that "
                "are never used. Change the state only in `observe`, and draw random numbers from `seed`"
            )
        # The run's state is changed only after `_observe` returns. So if the user's code raises, the state is still
        # consistent and can be saved.
        saved, metrics = self._observe(results)
        # `first` is the index in `state.choices` of this batch's first group. Earlier choices are dropped.
        first = end_group_id - len(results) - state.first_group_id
        state.positions = state.choices[first - 1][1:] if first > 0 else state.positions
        state.choices = state.choices[first : first + len(results) + in_flight]
        state.first_group_id, state.saved, state.step = state.first_group_id + first, saved, results[0].step + 1
        # The number of prompts that were offered for this batch, whether they were chosen or skipped.
        passed = sum(state.choices[len(results) - 1][1:]) - sum(state.positions)
        return {
            f"curriculum/{name}": value
            for name, value in ({"skipped": max(passed - len(results), 0)} | metrics).items()
        }

    def _observe(self, results: Sequence[GroupResult]) -> tuple[str, Metrics]:
        with self._calling("observe"):
            for result in results if hasattr(self._curriculum, "observe") else ():
                self._curriculum.observe(result)
        with self._calling("metrics"):
            metrics = self._curriculum.metrics() if hasattr(self._curriculum, "metrics") else {}
            numbers = {str(name): float(value) for name, value in metrics.items()}
        return self._dump(), numbers

    def _choose(self, group_id: int) -> list[int]:
        """Asks the curriculum for a group's prompt, and returns `[row, *positions]`.

        `positions` has one entry for each part of the data mixture: how many prompts that part has offered so far.
        """
        state = self._state
        positions = list(state.choices[-1][1:] if state.choices else state.positions)
        index = self._stream.locate(group_id)[0]
        part, start = self._stream.parts[index], positions[index]

        def upcoming() -> Iterator[Prompt]:
            # This yields the rest of the current epoch and all of the next, so every prompt of the part is offered.
            for position in range(start, (start // len(part.prompts) + 2) * len(part.prompts)):
                positions[index] = position + 1
                yield part[position]

        with self._calling("choose"):
            prompt = self._curriculum.choose(upcoming(), state.step, derive_seed(self._seed, "curriculum", group_id))
        if prompt is None:
            prompt, positions[index] = part[start], start + 1
        if not isinstance(prompt, Prompt) or prompt.row not in self._by_row:
            raise BadInput(
                f"data.curriculum: `choose` of {self._name} must return one of the prompts or None, not a "
                f"{type(prompt).__name__}"
            )
        return [prompt.row, *positions]

    def _dump(self) -> str:
        with self._calling("state_dict"):
            return dump_state(self._curriculum.state_dict() if hasattr(self._curriculum, "state_dict") else None)

    @contextlib.contextmanager
    def _calling(self, method: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            lines = traceback.format_exc()
            raise UserCodeError(f"data.curriculum: `{method}` of {self._name} failed: {error!r}\n{lines}") from error


def try_curriculum(data: DataConfig, stream: PromptStream) -> None:
    """Tests the curriculum on two batches of made-up results, and saves and restores its state between them.

    Raises `BadInput` if the curriculum fails.
    """
    state = CurriculumState()
    for step in (1, 2):
        steered, results = SteeredStream(data, stream, 0, state), []
        for group_id in range(2 * step - 2, 2 * step):
            scores, lengths = np.array([1.0, group_id % 2]), np.array([5, 9])
            prompt, fields = steered[group_id], _AnyFields(acc=scores)
            results.append(
                GroupResult(prompt.row, prompt.data_source, step, scores, scores, fields, lengths, lengths > 8)
            )
        steered.end_batch(results, 2 * step, 0)


class _AnyFields(dict[str, Any]):
    """The fields of a made-up result. Any name is accepted, since the reward's fields are unknown before the run."""

    def __missing__(self, name: str) -> Any:
        return self["acc"]


def _create(data: DataConfig, prompts: Sequence[Prompt]) -> Any:
    name = str(data.curriculum)
    kind: Callable[..., Any] = load_function(name, "class") if names_a_file(name) else BUILT_IN[name]
    missing = [] if hasattr(kind, "choose") else ["choose"]
    if any(hasattr(kind, method) for method in ("observe", "state_dict", "load_state_dict")):
        missing += [method for method in ("state_dict", "load_state_dict") if not hasattr(kind, method)]
    if missing:
        raise BadInput(f"data.curriculum: {name} lacks the method {' and '.join(missing)}; see docs/curricula.md")
    parameters = inspect.signature(kind).parameters
    try:
        return kind(**({"prompts": prompts} if "prompts" in parameters else {}), **data.curriculum_kwargs)
    except Exception as error:
        options = ", ".join(option for option in parameters if option != "prompts") or "none"
        raise BadInput(
            f"data.curriculum_kwargs: creating {name} raised {error!r}; its options are: {options}"
        ) from error


def _positions_at(stream: PromptStream, group_id: int) -> list[int]:
    """Returns how many prompts each part of the mixture supplies before `group_id` when there is no curriculum."""
    positions: dict[int, int] = {}
    while len(positions) < len(stream.parts):
        positions.setdefault(*stream.locate(group_id))
        group_id += 1
    return [positions[part] for part in range(len(stream.parts))]
