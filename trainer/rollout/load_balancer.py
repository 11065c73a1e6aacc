"""Chooses a replica for each request. It prefers the replica that has the prefix cached, unless that is overloaded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

MAX_LOAD_RATIO = 1.125
"""A replica counts as overloaded once its load reaches this multiple of the mean load, rounded up."""
LONG_PROMPT_SHARE = 1 / 8
"""A prompt is long if it has at least this fraction of `max_response_tokens`. Its group then prefers one replica."""


@dataclass(eq=False)
class Affinity:
    """An episode's preferred replica: the one that ran its last request.

    If the prompt is long, the episode's first request prefers the replica that the rest of its group uses.
    """

    group_id: int
    replica: int | None = None
    stays_with_group: bool = True

    @classmethod
    def of(cls, group_id: int, prompt_tokens: int, max_response_tokens: int) -> "Affinity":
        """Returns the affinity of a new episode, which stays with its group only if the prompt is long.

        With a short prompt, a shared prefix cache saves little, and a whole group of long responses could overload one
        replica.
        """
        return cls(group_id, stays_with_group=prompt_tokens >= LONG_PROMPT_SHARE * max_response_tokens)


def assign(requests: Sequence[Affinity], loads: Sequence[int]) -> list[int]:
    """Returns the replica for each request, and records it in the request's `Affinity`.

    `loads` is the number of requests that each replica is running. The requests of a group must be adjacent.
    """
    load = np.array(loads)
    limit = math.ceil(MAX_LOAD_RATIO * (int(load.sum()) + len(requests)) / len(load))
    chosen = []
    for _, group in groupby(requests, key=lambda request: request.group_id):
        group_replica = None
        for request in group:
            if request.replica is None or load[request.replica] >= limit:
                if group_replica is None or not request.stays_with_group or load[group_replica] >= limit:
                    group_replica = int(load.argmin())
                request.replica = group_replica
            load[request.replica] += 1
            chosen.append(request.replica)
    return chosen
