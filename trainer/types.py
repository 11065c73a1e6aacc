"""The types that carry data from the data set to the learner: `Prompt`, `Trajectory`, `Group` and `Sample`."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trainer.image_refs import ImageRef, Images, shifted, with_image_tokens
from trainer.score import Score, numeric_fields

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]
Experts = NDArray[np.unsignedinteger[Any]]
"""The MoE experts that a sampler routed each token of a sequence to, as [tokens, layers, experts per token].

The array covers only the tokens that the model has read, so it has no entry for the last sampled token. With router
replay, the learner routes each token to these same experts.
"""

Finish = Literal["stop", "length"]


def _joined(first: Experts | None, second: Experts | None) -> Experts | None:
    return second if first is None else first if second is None else np.concatenate([first, second])


@dataclass(frozen=True)
class Sampling:
    max_response_tokens: int
    temperature: float
    """The sampling temperature. 0 means greedy decoding."""
    top_p: float = 1.0
    top_k: int | None = None
    max_turn_tokens: int | None = None


@dataclass(frozen=True, eq=False)
class SftTarget:
    """The tokens that follow the prompt in a row of supervised data, with a mask of those to train on."""

    token_ids: Ints
    loss_mask: Flags
    images: Images = ()


@dataclass(frozen=True, eq=False)
class Prompt:
    """One usable row of a data set, after the chat template."""

    row: int
    """The row's index in the data, from 0. With several files, the count continues from one file to the next."""
    token_ids: Ints
    """The prompt's tokens. To save memory, each image is a single placeholder token, which `Trajectory.of` expands."""
    ground_truth: Any
    data_source: str
    extra_info: Mapping[str, Any]
    messages: Sequence[dict[str, Any]] = ()
    tools: tuple[str, ...] = ()
    """The names of the tools that the prompt offers to the model."""
    sft_target: SftTarget | None = None
    is_validation: bool = False
    """Whether the prompt is being run for validation or an evaluation. The `Validating` environment sets it."""
    images: Images = ()

    @property
    def length(self) -> int:
        """The number of tokens that the model reads, including the tokens of the images."""
        return len(self.token_ids) + sum(len(span.token_ids) - 1 for span in self.images)

    @property
    def image_refs(self) -> tuple[ImageRef, ...]:
        return tuple(span.image for span in self.images)


@dataclass(frozen=True, eq=False)
class ModelCall:
    """One request of an agent to the model, and the tokens that have been sampled for it so far."""

    request: str
    """A digest of the request. A retry or a resumed episode uses it to find this call."""
    repeat: int
    """How many earlier calls of the episode had the same request."""
    parent: int | None
    """The index of the call that this one continues, if any. The parent's tokens come before this call's `context`."""
    context: Ints
    """The tokens between the parent's answer and this call's answer. Without a parent, they are the whole prompt."""
    token_ids: Ints
    log_probs: Floats
    versions: Ints
    finish: Finish | None = None
    is_trained: bool = False
    """Whether this answer is trained on: the agent received it, and did not discard it by repeating the request."""
    images: Images = ()
    """The images in `context`."""
    experts: Experts | None = None
    """For router replay, the experts of the parent's last token and of this call's context and answer."""

    @classmethod
    def start(
        cls, request: str, repeat: int, parent: int | None, context: Sequence[int], images: Images = ()
    ) -> ModelCall:
        tokens, empty = with_image_tokens(np.asarray(context, np.int32), images), np.zeros(0, np.int32)
        return cls(request, repeat, parent, tokens, empty, np.zeros(0, np.float32), empty, images=images)

    @property
    def seed_key(self) -> str:
        """The part of the seed that is specific to this call. It doesn't depend on the order in which calls arrive."""
        return f"{self.request}/{self.repeat}"

    def extended(
        self, token_ids: Sequence[int], log_probs: Sequence[float], version: int, experts: Experts | None = None
    ) -> ModelCall:
        return replace(
            self,
            token_ids=np.concatenate([self.token_ids, np.asarray(token_ids, np.int32)]),
            log_probs=np.concatenate([self.log_probs, np.asarray(log_probs, np.float32)]),
            versions=np.concatenate([self.versions, np.full(len(token_ids), version, np.int32)]),
            experts=_joined(self.experts, experts),
        )

    def prefix(self, length: int) -> ModelCall:
        arrays = {name: getattr(self, name)[:length] for name in ("token_ids", "log_probs", "versions")}
        # The last token has no experts yet. A call with a parent has one extra entry, for the parent's last token.
        kept = len(self.context) + length - (self.parent is None)
        return replace(self, **arrays, experts=None if self.experts is None else self.experts[:kept])


@dataclass(frozen=True, eq=False)
class Branch:
    """One token sequence of an agent's episode. An episode has several if the agent rewrites its history."""

    token_ids: Ints
    loss_mask: Flags
    positions: Ints
    """For each token that this branch trains on, its index in `Trajectory.sampled("token_ids")`."""
    images: Images = ()
    experts: Experts | None = None


def context_images(calls: Sequence[ModelCall], index: int) -> Images:
    """Returns the images in the context of a call and of all its ancestors, with positions in the whole sequence."""
    call, images = calls[index], calls[index].images
    while call.parent is not None:
        call = calls[call.parent]
        images = call.images + shifted(images, len(call.context) + len(call.token_ids))
    return images


def branch_paths(calls: Sequence[ModelCall]) -> list[list[int]]:
    """Returns the indices of the trained calls in each branch.

    The first child of a call extends that call's branch. Any further child starts a new branch.
    """
    paths: list[list[int]] = []
    by_last: dict[int | None, list[int]] = {}
    for index, call in enumerate(calls):
        if call.is_trained:
            if (path := by_last.pop(call.parent, None)) is None:
                paths.append(path := [])
            path.append(index)
            by_last[index] = path
    return paths


def _branches(calls: Sequence[ModelCall]) -> tuple[Branch, ...]:
    """Builds the token sequence of each branch.

    Every answer follows the same context that it was sampled with. A trained answer may appear in several branches as
    context, but its `loss_mask` is true in only one of them.
    """
    starts, branches = np.cumsum([0, *(len(call.token_ids) * call.is_trained for call in calls)]), []
    for path in branch_paths(calls):
        parts, own = list[tuple[Ints, bool]](), set(path)
        index: int | None = path[-1]
        experts = None
        while index is not None:
            # Experts are matched to tokens by position, so if a call has none, the later calls' experts are dropped.
            experts = None if calls[index].experts is None else _joined(calls[index].experts, experts)
            parts += [(calls[index].token_ids, index in own), (calls[index].context, False)]
            index = calls[index].parent
        ids, flags = zip(*reversed(parts), strict=True)
        positions = np.concatenate([np.arange(starts[index], starts[index + 1], dtype=np.int32) for index in path])
        mask = np.repeat(flags, list(map(len, ids)))
        branches.append(Branch(np.concatenate(ids), mask, positions, context_images(calls, path[-1]), experts))
    return tuple(branches)


@dataclass(frozen=True, eq=False)
class Trajectory:
    """A prompt and the tokens that have followed it so far. Each of the four arrays has one entry for each token.

    In supervised training, `log_probs` and `versions` are empty. In an agent's episode, the arrays hold only the row's
    prompt, and the tokens are in `calls`. The properties below cover both forms.
    """

    token_ids: Ints
    loss_mask: Flags
    """True for the tokens that the policy sampled, and false for the prompt and for observations."""
    log_probs: Floats
    """The sampler's log-prob of each sampled token, at the sampling temperature. Other tokens have 0."""
    versions: Ints
    """The version of the weights that sampled each token. Version v is the weights after v training steps."""
    prompt_length: int
    finish: Finish | None = None
    """Why the policy's turn ended, or None if the turn is not over."""
    score: Score | None = None
    episode_stats: Mapping[str, float] | None = None
    """The counters of a multi-turn episode, such as its number of tool calls."""
    calls: tuple[ModelCall, ...] = ()
    images: Images = ()
    experts: Experts | None = None
    """The experts for router replay. They are recorded once, and kept even if newer weights prefill the token again."""

    @classmethod
    def start(cls, token_ids: Ints, images: Images = ()) -> Trajectory:
        count = len(token_ids)
        mask, log_probs, versions = np.zeros(count, bool), np.zeros(count, np.float32), np.zeros(count, np.int32)
        return cls(token_ids, mask, log_probs, versions, count, images=images)

    @classmethod
    def of(cls, prompt: Prompt) -> Trajectory:
        """Returns the trajectory that holds only the prompt."""
        return cls.start(with_image_tokens(prompt.token_ids, prompt.images), prompt.images)

    @classmethod
    def from_sft_target(cls, prompt: Prompt) -> Trajectory:
        """Returns a prompt followed by its target. No sampler wrote these tokens, so it has no log-probs or score."""
        target, length = prompt.sft_target, prompt.length
        assert target is not None
        token_ids = np.concatenate([with_image_tokens(prompt.token_ids, prompt.images), target.token_ids])
        loss_mask = np.concatenate([np.zeros(length, bool), target.loss_mask])
        images = prompt.images + shifted(target.images, length)
        return cls(token_ids, loss_mask, np.zeros(0, np.float32), np.zeros(0, np.int32), length, "stop", images=images)

    def append_sampled(
        self,
        token_ids: Sequence[int],
        log_probs: Sequence[float],
        version: int,
        finish: Finish | None,
        experts: Experts | None = None,
    ) -> Trajectory:
        """Returns a copy with newly sampled tokens appended."""
        count = len(token_ids)
        return replace(
            self,
            token_ids=np.concatenate([self.token_ids, np.asarray(token_ids, np.int32)]),
            loss_mask=np.concatenate([self.loss_mask, np.ones(count, bool)]),
            log_probs=np.concatenate([self.log_probs, np.asarray(log_probs, np.float32)]),
            versions=np.concatenate([self.versions, np.full(count, version, np.int32)]),
            finish=finish,
            experts=_joined(self.experts, experts),
        )

    def truncate(self, max_response_tokens: int) -> Trajectory:
        """Cuts an unfinished response that has reached `max_response_tokens`, and marks it as finished.

        This happens when observations have used up the token budget. Any other trajectory is returned unchanged.
        """
        if self.finish or self.response_length < max_response_tokens:
            return self
        return replace(self.prefix(self.prompt_length + max_response_tokens), finish="length")

    @property
    def first_version(self) -> float:
        """The version of the weights that sampled the first token, or infinity if nothing has been sampled."""
        if self.calls:
            return min((float(call.versions[0]) for call in self.calls if len(call.versions)), default=math.inf)
        first = self.loss_mask.argmax()
        return float(self.versions[first]) if self.loss_mask[first] else math.inf

    def append_observation(self, token_ids: Sequence[int], images: Images = ()) -> Trajectory:
        """Returns a copy with tokens from the environment appended. They are not trained on, and open a new turn.

        `token_ids` has one placeholder for each of the images.
        """
        token_ids = with_image_tokens(np.asarray(token_ids, np.int32), images).tolist()
        longer = self.append_sampled(token_ids, [0.0] * len(token_ids), int(self.versions[-1]), None)
        longer.loss_mask[len(self.token_ids) :] = False
        return replace(longer, images=self.images + shifted(images, len(self.token_ids)))

    def prefix(self, length: int) -> Trajectory:
        return replace(
            self,
            token_ids=self.token_ids[:length],
            loss_mask=self.loss_mask[:length],
            log_probs=self.log_probs[:length],
            versions=self.versions[:length],
            images=tuple(span for span in self.images if span.end <= length),
            experts=None if self.experts is None else self.experts[:length],
        )

    @property
    def turns(self) -> list[tuple[int, int]]:
        """The start and end index of each of the policy's turns. A turn is an unbroken span of sampled tokens."""
        edges = np.flatnonzero(np.diff(self.loss_mask, prepend=False, append=False)).tolist()
        return list(zip(edges[::2], edges[1::2], strict=True))

    @property
    def trained_calls(self) -> list[ModelCall]:
        return [call for call in self.calls if call.is_trained]

    @property
    def turn_count(self) -> int:
        return len(self.trained_calls if self.calls else self.turns)

    def sampled(self, name: str) -> NDArray[Any]:
        """Returns the `token_ids`, `log_probs` or `versions` of the tokens that are trained on."""
        if self.calls:
            return np.concatenate([getattr(call, name) for call in self.trained_calls])
        values: NDArray[Any] = getattr(self, name)[self.loss_mask]
        return values

    @functools.cached_property
    def branches(self) -> tuple[Branch, ...]:
        return _branches(self.calls)

    @property
    def total_tokens(self) -> int:
        """The number of tokens that the learner runs the model on."""
        return sum(len(branch.token_ids) for branch in self.branches) if self.calls else len(self.token_ids)

    @property
    def response_ids(self) -> Ints:
        """All the tokens after the prompt. For an agent, only the tokens of its last answer."""
        return self.trained_calls[-1].token_ids if self.calls else self.token_ids[self.prompt_length :]

    @property
    def response_length(self) -> int:
        """The number of tokens after the prompt. For an agent, it counts the sampled tokens of all its branches."""
        if self.calls:
            return sum(len(call.token_ids) for call in self.calls if call.is_trained or self.score is None)
        return len(self.token_ids) - self.prompt_length

    def as_finished_calls(self) -> Trajectory:
        """Returns an agent's episode, marked as finished. The episode must have at least one trained call."""
        return replace(self, finish=self.trained_calls[-1].finish)

    @property
    def final_score(self) -> Score:
        """The score of a trajectory that is known to have one."""
        assert self.score is not None
        return self.score


@dataclass(frozen=True, eq=False)
class Group:
    """All the trajectories of one prompt. Groups are the unit of scheduling, filtering and saving."""

    group_id: int
    """The group's position in the endless, seeded stream of prompts."""
    row: int
    trajectories: tuple[Trajectory, ...]
    greedy: Trajectory | None = None
    """The greedy response that ReMax uses as its baseline. It is scored, but never trained on."""
    has_group_scores: bool = False
    """Whether the episodes' scores already include the results of the reward functions that score a whole group."""

    @property
    def episodes(self) -> tuple[Trajectory, ...]:
        """The trajectories, followed by the greedy one if there is one."""
        return self.trajectories if self.greedy is None else (*self.trajectories, self.greedy)

    def with_episode(self, index: int, trajectory: Trajectory) -> Group:
        """Returns a copy in which `episodes[index]` is replaced."""
        if index == len(self.trajectories):
            return replace(self, greedy=trajectory)
        before, after = self.trajectories[:index], self.trajectories[index + 1 :]
        return Group(self.group_id, self.row, (*before, trajectory, *after), self.greedy, self.has_group_scores)

    @property
    def is_scored(self) -> bool:
        return all(episode.score is not None for episode in self.episodes)


@dataclass(frozen=True, eq=False)
class GroupResult:
    """The scores of the responses to one prompt, for filters and curricula. Each array has one value per response."""

    row: int
    data_source: str
    step: int
    """The step whose batch was being collected."""
    rewards: NDArray[np.float64]
    """The rewards, with any overlong penalty, but without a reward model's score or a KL penalty."""
    accuracies: NDArray[np.float64]
    fields: Mapping[str, NDArray[np.float64]]
    """The numeric fields that the reward functions returned, by name. The value is 0 if a response lacks the field."""
    lengths: NDArray[np.int64]
    """The number of tokens after the prompt."""
    truncated: Flags

    @classmethod
    def of(cls, group: Group, data_source: str, step: int) -> GroupResult:
        scores = [trajectory.final_score for trajectory in group.trajectories]
        return cls(
            group.row,
            data_source,
            step,
            np.array([score.reward for score in scores], np.float64),
            np.array([score.accuracy for score in scores], np.float64),
            {name: np.array(values, np.float64) for name, values in numeric_fields(scores).items()},
            np.array([trajectory.response_length for trajectory in group.trajectories], np.int64),
            np.array([trajectory.finish == "length" for trajectory in group.trajectories]),
        )


@dataclass(frozen=True, eq=False)
class Sample:
    """A trajectory in the form that the learner trains on.

    `token_ids`, `loss_mask` and `experts` are indexed by position in the whole sequence. The other arrays cover only
    the sampled tokens. Most are None until the learner computes them, and stay None if the algorithm doesn't need them.

    An episode is one sample even if it has several branches, so that estimators and losses see it as one response.
    `token_ids` then holds just the sampled tokens, and `EngineGroup` runs the model on the `branches` instead.
    """

    token_ids: Ints
    loss_mask: Flags
    sampler_log_probs: Floats | None = None
    """The log-probs that the sampler reported. They are None in supervised training, where nothing is sampled."""
    advantages: Floats | None = None
    old_log_probs: Floats | None = None
    """The learner's log-probs under the weights at the start of the step."""
    reference_log_probs: Floats | None = None
    statistic: NDArray[Any] | None = None
    """Each token's value from the loss's `@needs(statistic=...)` function, for the current update."""
    values: Floats | None = None
    """The critic's values at the start of the step."""
    returns: Floats | None = None
    """The critic's training targets."""
    teacher_log_probs: Floats | None = None
    """The teacher's log-prob of each sampled token, or of each entry of `teacher_ids` if that is set."""
    teacher_ids: Ints | None = None
    """The teacher's top k tokens at each sampled position, as [sampled tokens, k] flattened."""
    staleness: Ints | None = None
    """Each token's staleness: the learner's weight version minus the sampler's. Only a custom loss gets it."""
    is_truncated: bool = False
    branches: tuple[Branch, ...] = ()
    current: Floats | None = None
    """The log-probs and entropy under the current weights, as [sampled tokens, 2]. Set only if there are branches."""
    part_of: tuple[Sample, Ints] | None = None
    """If this sample is one branch of an episode: the whole episode's sample, and the branch's `positions` in it."""
    images: Images = ()
    experts: Experts | None = None

    @classmethod
    def of(cls, trajectory: Trajectory) -> Sample:
        if not trajectory.calls:
            log_probs = trajectory.sampled("log_probs") if len(trajectory.log_probs) else None
            return cls(
                trajectory.token_ids,
                trajectory.loss_mask,
                log_probs,
                images=trajectory.images,
                experts=trajectory.experts,
            )
        branches, log_probs = trajectory.branches, trajectory.sampled("log_probs")
        if len(branches) == 1:
            return cls(
                branches[0].token_ids,
                branches[0].loss_mask,
                log_probs,
                images=branches[0].images,
                experts=branches[0].experts,
            )
        return cls(trajectory.sampled("token_ids"), np.ones(len(log_probs), bool), log_probs, branches=branches)

    @property
    def sampled_tokens(self) -> int:
        """The number of tokens that are trained on."""
        log_probs = self.sampler_log_probs
        return int(np.count_nonzero(self.loss_mask)) if log_probs is None else len(log_probs)
