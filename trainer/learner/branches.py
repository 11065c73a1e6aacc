"""Lets the loss treat all the branches of an episode as one response, although the model runs on each separately.

An agent's episode has several branches (token sequences) if the agent rewrites its history. The branches may be in
different micro-batches and on different ranks. So a micro-batch that holds one branch computes the loss of the whole
episode, with constants in place of the other branches' outputs. The resulting gradient is the part of the episode's
gradient that flows through this micro-batch's branch. By the chain rule, these parts add up to the episode's whole
gradient, for any loss.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.learner.engine import TokenOutputs
from trainer.types import Sample


def split_branches(samples: Sequence[Sample]) -> list[Sample]:
    """Returns the sequences to run the model on. A sample with branches is replaced by one sample for each branch."""
    parts = []
    for sample in samples:
        whole = replace(sample, branches=()) if sample.branches else sample
        for branch in sample.branches:
            ids = sample.teacher_ids
            ids = None if ids is None else ids.reshape(sample.sampled_tokens, -1)[branch.positions].ravel()
            part = Sample(
                branch.token_ids, branch.loss_mask, teacher_ids=ids, images=branch.images, experts=branch.experts
            )
            parts.append(replace(part, part_of=(whole, branch.positions)))
        if not sample.branches:
            parts.append(sample)
    return parts


def join_branches(samples: Sequence[Sample], outputs: Iterator[NDArray[Any]]) -> list[Any]:
    """Undoes `split_branches` for the model's outputs: merges the branches' outputs into one array per sample."""
    joined = []
    for sample in samples:
        if sample.branches:
            order = np.concatenate([branch.positions for branch in sample.branches]).argsort()
            joined.append(np.concatenate([next(outputs) for _ in sample.branches])[order])
        else:
            joined.append(next(outputs))
    return joined


class WholeEpisodes:
    """Expands each branch in a micro-batch to its whole episode, so that the loss can be computed on whole episodes.

    The "own" tokens are the ones that the model ran on in this micro-batch. The episodes' remaining tokens belong to
    other branches.
    """

    def __init__(self, parts: Sequence[Sample], device: torch.device) -> None:
        self.samples = [part.part_of[0] if part.part_of else part for part in parts]
        self._index: Tensor | None = None
        """The index of each own token among the sampled tokens of `samples`, or None if there are no branches."""
        if any(part.part_of for part in parts):
            starts = np.cumsum([0, *(sample.sampled_tokens for sample in self.samples)])
            places = [part.part_of[1] if part.part_of else np.arange(part.sampled_tokens) for part in parts]
            index = np.concatenate([start + own for start, own in zip(starts, places, strict=False)])
            self._index = torch.from_numpy(index).to(device, torch.long)

    def token_outputs(self, outputs: TokenOutputs) -> TokenOutputs:
        """Expands the model's outputs to whole episodes.

        The other branches' log-probs and entropy come from `Sample.current`. If that field is None, the sampler's
        log-probs and zero entropy are used. The gradient is then correct only if the loss treats each token separately.
        """
        log_probs = self.fill(
            outputs.log_probs, lambda s: s.sampler_log_probs if s.current is None else s.current[:, 0]
        )
        entropy = self.fill(outputs.entropy, lambda s: None if s.current is None else s.current[:, 1])
        others = (None if values is None else self.fill(values, lambda sample: None) for values in outputs[2:])
        return TokenOutputs(log_probs, entropy, *others)

    def fill(self, own: Tensor, constants: Callable[[Sample], NDArray[Any] | None]) -> Tensor:
        """Expands `own`, which has a value for each own token, to all the sampled tokens of the episodes.

        The tokens of other branches get their values from `constants(sample)`, or zeros if that returns None.
        """
        if self._index is None:
            return own
        given = ((constants(sample), (sample.sampled_tokens, *own.shape[1:])) for sample in self.samples)
        filled = np.concatenate([np.zeros(shape, np.float32) if values is None else values for values, shape in given])
        return torch.from_numpy(filled).to(own).index_copy(0, self._index, own)

    def own(self, values: Tensor) -> Tensor:
        """Sets the values of other branches' tokens to zero, so that a metric counts each token only once."""
        if self._index is None:
            return values
        return torch.zeros_like(values).index_copy(0, self._index, values[self._index])
