"""Splits sequences into micro-batches that fit a token budget and take the ranks equally long."""

import heapq
import math
from collections.abc import Sequence
from itertools import groupby

from trainer.types import Sample

ATTENTION_PARITY_TOKENS = 24_576
"""The length at which attention costs as much as the matrix products, in a model 4,096 wide."""
WORTHWHILE_SHARE = 0.1
"""Computing a repeated prompt once costs copies around attention, so it must save this share of the tokens."""


def plan_samples(samples: Sequence[Sample], ranks: int, max_tokens: int) -> list[list[list[int]]]:
    """As `plan_micro_batches`, but neighbours with the same prompt stay together, where that saves enough."""
    lengths = [len(sample.token_ids) for sample in samples]
    # Among several ranks, bundles stay small enough to be shared out evenly.
    limit = max_tokens if ranks == 1 else min(max_tokens, sum(lengths) // ranks) // 4
    bundles: list[list[int]] = []
    for prompt, alike in groupby(range(len(samples)), key=lambda index: _prompt_of(samples[index])):
        room = 0
        for index in alike:
            if lengths[index] > room or len(prompt) < 2 * WORTHWHILE_SHARE * lengths[index]:
                bundles.append([])
                room = limit
            bundles[-1].append(index)
            room -= lengths[index]
    plan = plan_micro_batches([sum(lengths[index] for index in bundle) for bundle in bundles], ranks, max_tokens)
    return [[[index for place in part for index in bundles[place]] for part in parts] for parts in plan]


def _prompt_of(sample: Sample) -> memoryview:
    return sample.token_ids[: sample.loss_mask.argmax()].data


def plan_micro_batches(lengths: Sequence[int], ranks: int, max_tokens: int) -> list[list[list[int]]]:
    """For each rank, its micro-batches as indices into `lengths`. Every rank has equally many.

    A sequence longer than the budget gets a micro-batch to itself.
    """
    rounds = max(1, math.ceil(sum(min(length, max_tokens) for length in lengths) / (max_tokens * ranks)))
    while (parts := _balance(lengths, rounds * ranks, max_tokens)) is None:
        rounds += max(1, rounds // 32)
    # Ranks meet after every micro-batch, so those that run together should be alike.
    parts.sort(key=lambda part: -sum(_cost(lengths[index]) for index in part))
    return [parts[rank::ranks] for rank in range(ranks)]


def _cost(length: int) -> int:
    return length * (ATTENTION_PARITY_TOKENS + length)


def _balance(lengths: Sequence[int], count: int, max_tokens: int) -> list[list[int]] | None:
    """Longest first, each into the cheapest part that has room. None if one finds no room."""
    parts: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, 0, part) for part in range(count)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        length, full = lengths[index], []
        while loads and loads[0][1] and loads[0][1] + length > max_tokens:
            full.append(heapq.heappop(loads))
        if not loads:
            return None
        cost, tokens, part = loads[0]
        heapq.heapreplace(loads, (cost + _cost(length), tokens + length, part))
        parts[part].append(index)
        for load in full:
            heapq.heappush(loads, load)
    return [sorted(part) for part in parts]
