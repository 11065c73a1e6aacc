"""Splits sequences into micro-batches that fit a token budget and take the ranks equally long."""

import heapq
import math
from collections.abc import Sequence

ATTENTION_PARITY_TOKENS = 24_576
"""The length at which attention costs as much as the matrix products, in a model 4,096 wide."""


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
