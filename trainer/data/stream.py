"""Defines the order in which prompts are trained on.

The data is repeated epoch after epoch. In a mixture, each entry of `data.train` is called a part, and the parts take
turns to supply the next prompt.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from trainer.seeds import derive_seed
from trainer.types import Prompt

CACHED_EPOCHS = 2
"""How many epochs' permutations are cached. Two are needed, since the groups in flight may come from two epochs."""
MAX_CYCLE = 100_000
"""The maximum length of a mixture's cycle. The cycle is the repeating order in which the parts supply prompts.

Weights that would need a longer cycle are rounded to fit.
"""


class Epochs:
    """An endless sequence that repeats a list of prompts. With `shuffle`, each epoch has a different order."""

    def __init__(self, prompts: Sequence[Prompt], seed: int, shuffle: bool) -> None:
        if not prompts:
            raise ValueError("a stream needs at least one prompt")
        self.prompts, self._seed, self._shuffle = prompts, seed, shuffle
        self._orders: dict[int, NDArray[np.intp]] = {}

    def __getitem__(self, position: int) -> Prompt:
        epoch, index = divmod(position, len(self.prompts))
        return self.prompts[int(self._order(epoch)[index]) if self._shuffle else index]

    def _order(self, epoch: int) -> NDArray[np.intp]:
        order = self._orders.pop(epoch, None)
        if order is None:
            order = permutation(len(self.prompts), derive_seed(self._seed, "data order", epoch))
        self._orders[epoch] = order
        if len(self._orders) > CACHED_EPOCHS:
            del self._orders[next(iter(self._orders))]
        return order


class PromptStream:
    """Maps each group id to its prompt. The mapping is fixed, so there is no position to save in a checkpoint.

    `mixture` has the number of rows and the weight of each part of the data. Without it, the data is one part.
    """

    def __init__(
        self, prompts: Sequence[Prompt], seed: int, shuffle: bool, mixture: Sequence[tuple[int, float]] = ()
    ) -> None:
        parts = split_by_rows(prompts, [rows for rows, _ in mixture]) if mixture else [prompts]
        seeds = [seed, *(derive_seed(seed, "part", index) for index in range(1, len(parts)))]
        self.parts = [Epochs(part, part_seed, shuffle) for part, part_seed in zip(parts, seeds, strict=True)]
        self._counts = whole_weights([weight for _, weight in mixture] or [1.0])
        self._cycle = mixture_cycle(self._counts)

    def __getitem__(self, group_id: int) -> Prompt:
        part, position = self.locate(group_id)
        return self.parts[part][position]

    def locate(self, group_id: int) -> tuple[int, int]:
        """Returns which part supplies a group's prompt, and how many prompts that part supplied to earlier groups."""
        if group_id < 0:
            raise IndexError(f"group ids count from 0, not from {group_id}")
        cycles, offset = divmod(group_id, len(self._cycle))
        part, turn = self._cycle[offset]
        return part, cycles * self._counts[part] + turn


def split_by_rows(prompts: Sequence[Prompt], row_counts: Sequence[int]) -> list[Sequence[Prompt]]:
    """Splits prompts into consecutive parts, where part i covers `row_counts[i]` rows of the data files.

    The prompts must be sorted by row. A part has fewer prompts than rows if some of its rows were dropped.
    """
    edges = [bisect_left(prompts, end, key=lambda prompt: prompt.row) for end in (0, *accumulate(row_counts))]
    return [prompts[start:end] for start, end in pairwise(edges)]


def whole_weights(weights: Sequence[float]) -> list[int]:
    """Returns the smallest integers in the same ratio as the weights, rounded if their sum would exceed `MAX_CYCLE`.

    Each weight is read as an exact decimal, so 0.1 is 1/10.
    """
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    length = min(math.lcm(*(share.denominator for share in shares)), MAX_CYCLE)
    return [max(round(share * length), 1) for share in shares]


def mixture_cycle(counts: Sequence[int]) -> list[tuple[int, int]]:
    """Returns one cycle of the mixture, in which part i has `counts[i]` turns.

    Each entry is `(part, number of turns that the part has had earlier in the cycle)`.

    At every point in the cycle, each part's number of turns differs from its exact share by less than one. To ensure
    this, only a part that is below its share may take the next turn. Among those parts, the earliest deadline wins: a
    part's deadline is the point at which it would fall a whole turn behind.
    """
    length, taken, cycle = sum(counts), [0] * len(counts), []
    for elapsed in range(1, length + 1):
        ready = (part for part, count in enumerate(counts) if taken[part] * length < elapsed * count)
        part = min(ready, key=lambda part: (taken[part] + 1) / counts[part])
        cycle.append((part, taken[part]))
        taken[part] += 1
    return cycle


def permutation(count: int, seed: int) -> NDArray[np.intp]:
    """Returns a seeded permutation of `range(count)`: the argsort of `count` outputs of the SplitMix64 generator.

    numpy's own shuffle is not used, because it may change between versions, and a run must resume in the same order
    after an upgrade. SplitMix64's outputs are all distinct, so the result doesn't depend on the sorting algorithm
    either.
    """
    keys = np.uint64(seed) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.argsort(keys ^ (keys >> np.uint64(31)))
