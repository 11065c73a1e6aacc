"""Packs sequences into micro-batches that fit a token budget and give every rank about the same work."""

import heapq
import math
from collections.abc import Sequence
from itertools import groupby

from trainer.types import Sample

ATTENTION_PARITY_TOKENS = 24_576
"""The sequence length at which attention costs as much as the matrix products, for a hidden size of 4,096."""
MIN_SHARED_PREFIX_SAVING = 0.1
"""Samples with the same prompt share its computation only if that saves at least this fraction of their tokens.

A smaller saving doesn't pay for the extra tensor copies before and after attention.
"""


def plan_samples(samples: Sequence[Sample], ranks: int, max_tokens: int) -> list[list[list[int]]]:
    """Returns each rank's micro-batches, as lists of indices into `samples`.

    Adjacent samples with the same prompt form a bundle, if the prompt is a large enough part of their tokens. A bundle
    stays in one micro-batch, so that the engine computes the prompt once. `plan_micro_batches` distributes the bundles.
    """
    lengths = [len(sample.token_ids) for sample in samples]
    # With several ranks, the bundles must stay small enough to be distributed evenly. So a bundle holds at most a
    # quarter of `max_tokens`, or a quarter of the mean tokens per rank, whichever is less.
    limit = max_tokens if ranks == 1 else min(max_tokens, sum(lengths) // ranks) // 4
    bundles: list[list[int]] = []
    for (prompt, _), same_prompt in groupby(range(len(samples)), key=lambda index: _prompt_of(samples[index])):
        room = 0
        for index in same_prompt:
            # If two samples of this length share the prompt, they save the fraction len(prompt) / (2 * length).
            if lengths[index] > room or len(prompt) < 2 * MIN_SHARED_PREFIX_SAVING * lengths[index]:
                bundles.append([])
                room = limit
            bundles[-1].append(index)
            room -= lengths[index]
    plan = plan_micro_batches([sum(lengths[index] for index in bundle) for bundle in bundles], ranks, max_tokens)
    return [[[index for bundle_index in part for index in bundles[bundle_index]] for part in parts] for parts in plan]


def _prompt_of(sample: Sample) -> tuple[memoryview, list[str]]:
    """Returns the tokens before the first sampled token, and the digests of the images among them."""
    length = sample.loss_mask.argmax()
    return sample.token_ids[:length].data, [span.image.digest for span in sample.images if span.start < length]


def plan_micro_batches(lengths: Sequence[int], ranks: int, max_tokens: int) -> list[list[list[int]]]:
    """Returns each rank's micro-batches, as lists of indices into `lengths`.

    Every rank gets the same number of micro-batches, so some may be empty. A sequence longer than `max_tokens` gets a
    micro-batch to itself.
    """
    per_rank = max(1, math.ceil(sum(min(length, max_tokens) for length in lengths) / (max_tokens * ranks)))
    while (parts := _balance(lengths, per_rank * ranks, max_tokens)) is None:
        per_rank += max(1, per_rank // 32)
    # The ranks synchronize in every micro-batch. Sorting by cost gives the micro-batches that run at the same time
    # similar costs, so that no rank waits long.
    parts.sort(key=lambda part: -sum(_cost(lengths[index]) for index in part))
    return [parts[rank::ranks] for rank in range(ranks)]


def _cost(length: int) -> int:
    """Estimates the relative compute of a sequence: linear for the matrix products, and quadratic for attention."""
    return length * (ATTENTION_PARITY_TOKENS + length)


def _balance(lengths: Sequence[int], count: int, max_tokens: int) -> list[list[int]] | None:
    """Splits the sequences into `count` micro-batches of similar cost, or returns None if they don't all fit.

    It takes the longest sequence first, and puts each sequence into the cheapest micro-batch that has room.
    """
    parts: list[list[int]] = [[] for _ in range(count)]
    # A heap of (cost, tokens, index of the micro-batch).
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
