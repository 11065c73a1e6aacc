"""Adds a reward model's score to finished groups."""

import asyncio
import datetime
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trainer.config import Config
from trainer.data import load_tokenizer
from trainer.errors import RewardError
from trainer.learner.engine_group import EngineGroup
from trainer.models.files import ModelFiles
from trainer.rewards.total import REWARD_MODEL_FIELD, add_reward_model_score
from trainer.score import NO_REWARD, Score
from trainer.startup.aux_model_checks import reward_model_tokens
from trainer.system.stop import StopRequest
from trainer.types import Group, Ints, Prompt, Sample


class RewardModel:
    """Scores responses with a sequence classifier that runs on the learner's ranks."""

    def __init__(
        self,
        config: Config,
        ranks: EngineGroup,
        response_text: Callable[[Ints], str],
        date: datetime.date,
        stop: StopRequest,
    ) -> None:
        model = config.for_aux_model(config.reward.model).model
        self._options, self._ranks, self._response_text = config.reward, ranks, response_text
        self._stop = stop
        self._tokenizer = load_tokenizer(model, date)
        positions = ModelFiles(model.path).text_config.get("max_position_embeddings") or 2**31
        self._max_tokens: int = min(positions, self._tokenizer.model_max_length)

    async def add_scores(self, groups: Sequence[Group], prompts: Sequence[Prompt]) -> list[Group]:
        """Returns the groups with the reward model's score added to each episode's reward.

        `prompts` has the prompt of each group. Groups that were already scored before a stop are returned unchanged.
        """
        if REWARD_MODEL_FIELD in groups[0].trajectories[0].final_score.fields:
            return list(groups)
        inputs = await asyncio.to_thread(self._tokenize, groups, prompts)
        results = zip(inputs, await self._ranks.values([self._sample(tokens) for tokens in inputs]), strict=True)
        scored = []
        for group, prompt in zip(groups, prompts, strict=True):
            for index, episode in enumerate(group.episodes):
                tokens, (value,) = next(results)
                score = self._add_score(episode.final_score, prompt, float(value), len(tokens) > self._max_tokens)
                group = group.with_episode(index, replace(episode, score=score))
            scored.append(group)
        return scored

    async def release_memory(self) -> None:
        await self._ranks.release_memory()

    def _tokenize(self, groups: Sequence[Group], prompts: Sequence[Prompt]) -> list[Any]:
        inputs = []
        for group, prompt in zip(groups, prompts, strict=True):
            self._stop.check()
            responses = (self._response_text(episode.response_ids) for episode in group.episodes)
            inputs += [reward_model_tokens(self._tokenizer, prompt, response) for response in responses]
        return inputs

    def _sample(self, tokens: Sequence[int]) -> Sample:
        """Wraps the tokens in a sample whose `loss_mask` has one true entry, so that the engine returns one value."""
        if len(tokens) > self._max_tokens:
            # A classifier reads its score at the first or the last token, so an overlong input loses its middle.
            half = self._max_tokens // 2
            tokens = [*tokens[:half], *tokens[half - self._max_tokens :]]
        return Sample(np.asarray(tokens, np.int32), np.arange(len(tokens)) == 0, np.zeros(1, np.float32))

    def _add_score(self, score: Score, prompt: Prompt, value: float, was_cut: bool) -> Score:
        if not math.isfinite(value):
            raise RewardError(f"reward.model.path: the model gave a score of {value} to a response to row {prompt.row}")
        has_function = self._options.by_source.get(prompt.data_source, self._options).function != NO_REWARD
        has_function |= "acc" in score.fields
        return add_reward_model_score(score, value, self._options.model.weight, was_cut, has_function)
