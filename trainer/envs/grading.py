"""Decodes the model's turns into the text that a reward function gets, and grades that text."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainer.config.schema import RewardConfig
from trainer.data.thinking import CONTEXT_TAIL_TOKENS, ResponseDecoder
from trainer.rewards.pool.grader import Grader, Text
from trainer.rewards.pool.protocol import with_num_turns
from trainer.score import Score
from trainer.types import Group, Ints, Prompt, Trajectory


def quoting(text: str, turns: Sequence[Text]) -> Text:
    """Returns the plain and the tagged form (see `Text`) of a text that user code has built.

    The plain form is `text` itself. Where `text` quotes one of the model's `turns` in full, the tagged form has that
    turn's tagged text instead, with the thinking in `<think>` tags.
    """
    rest, tagged_end = text, ""
    for turn in reversed(turns):
        if (plain := turn.plain.strip()) and turn.plain != turn.tagged and plain in rest:
            rest, _, after = rest.rpartition(plain)
            tagged_end = turn.tagged + after + tagged_end
    return Text(text, rest + tagged_end)


class Grading:
    """Decodes and grades responses for all the environments, so that the same tokens always get the same score."""

    def __init__(self, config: RewardConfig, tokenizer: Any, end_tokens: Collection[int], grader: Grader) -> None:
        self._config, self._tokenizer, self._end_tokens, self._grader = config, tokenizer, end_tokens, grader
        self.decoder = ResponseDecoder(tokenizer)

    def decode(self, token_ids: Ints, start: int, end: int) -> Text:
        """Returns the text of `token_ids[start:end]`, without a final end token."""
        tokens = token_ids[start:end].tolist()
        if tokens and tokens[-1] in self._end_tokens:
            tokens.pop()
        context, is_raw = token_ids[:start][-CONTEXT_TAIL_TOKENS:].tolist(), self._config.special_tokens
        plain = self._tokenizer.decode(tokens) if is_raw else self.decoder.plain(tokens, context)
        return Text(plain, self.decoder.tagged(tokens, context))

    async def grade(self, text: Text, prompt: Prompt, model_turns: int) -> Score:
        """Returns the score of a text, from an episode in which the model has had `model_turns` turns."""
        return await self._grader.grade(
            text, replace(prompt, extra_info=with_num_turns(prompt.extra_info, model_turns))
        )

    def timeout_score(self, prompt: Prompt) -> Score:
        return self._grader.timeout_score(prompt)

    def graded_text(self, trajectory: Trajectory, is_transcript: bool) -> Text:
        """Returns the text to grade: the episode's last turn, or with `is_transcript` everything after the prompt.

        For an agent's episode, the text is always the response to the last model call that is trained on.
        """
        if trajectory.calls:
            last = trajectory.trained_calls[-1]
            ids = np.concatenate([last.context, last.token_ids])
            return self.decode(ids, len(last.context), len(ids))
        whole = (trajectory.prompt_length, len(trajectory.token_ids))
        return self.decode(trajectory.token_ids, *(whole if is_transcript else trajectory.turns[-1]))


@dataclass(frozen=True)
class GroupScoring:
    """Runs the reward functions that score a whole group, once all the group's episodes have ended."""

    grading: Grading
    grader: Grader
    is_transcript: bool

    async def add_scores(self, group: Group, prompt: Prompt) -> Group:
        """Returns the group with the group-level scores added. An episode that timed out keeps its score."""
        episodes = {index: episode for index, episode in enumerate(group.episodes) if not episode.final_score.timed_out}
        texts = [self.grading.graded_text(episode, self.is_transcript) for episode in episodes.values()]
        scores = [episode.final_score for episode in episodes.values()]
        scores = list(await self.grader.grade_group(scores, texts, prompt)) if episodes else []
        for (index, episode), score in zip(episodes.items(), scores, strict=True):
            group = group.with_episode(index, replace(episode, score=score))
        return replace(group, has_group_scores=True)
