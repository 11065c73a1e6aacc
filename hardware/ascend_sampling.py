"""Baton's replacement for the function with which vllm-ascend samples the next token of each response.

The original has two problems. First, it generates its sampling noise on a second stream. The next decoding step can
overwrite that noise, and then a token of probability 0 may be sampled. Second, it launches several kernels for each
request that has a seed, and every request from Baton has a seed. The replacement stays on the current stream, and
launches the same few kernels for a batch of any size.
"""

import hashlib
import math
import struct
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

OFFSET_PER_TOKEN = 4
"""The amount by which each sampled token advances the offset of a request's random generator.

vLLM rewinds the generator by this much when it discards the token of an unfinished prefill.
"""


def random_sample(probs: Tensor, generators: Mapping[int, Any]) -> Tensor:
    """Samples one index for each row of `probs` [rows, vocabulary], by inverse transform sampling.

    It samples a block of the vocabulary, and then a token of that block, to avoid a cumulative sum over all tokens.
    `generators` maps a row's index to its `torch.Generator`. A row without a generator is decoded greedily, so vLLM
    ignores the result for that row.
    """
    count, vocabulary = probs.shape
    width = math.isqrt(vocabulary - 1) + 1
    uniforms = [_next_uniforms(generators[row]) if row in generators else (0.5, 0.5) for row in range(count)]
    uniform_pairs = torch.tensor(uniforms, pin_memory=probs.device.type != "cpu").to(probs.device, non_blocking=True)
    blocks = pad(probs, (0, width * width - vocabulary)).view(count, width, width)
    block = _index_at(blocks.sum(-1), uniform_pairs[:, :1])
    return block * width + _index_at(blocks[torch.arange(count, device=probs.device), block], uniform_pairs[:, 1:])


def _next_uniforms(generator: Any) -> tuple[float, float]:
    """Returns two numbers in [0, 1) that depend only on the request's seed and on how many tokens it has sampled."""
    offset = generator.get_offset()
    generator.set_offset(offset + OFFSET_PER_TOKEN)
    digest = hashlib.blake2b(struct.pack("<QQ", generator.initial_seed(), offset), digest_size=8).digest()
    first, second = struct.unpack("<II", digest)
    return first / 2**32, second / 2**32


def _index_at(weights: Tensor, fractions: Tensor) -> Tensor:
    """Returns, for each row, the index at which the cumulative weight reaches that row's fraction of the total.

    An entry of weight 0 is never chosen, however the sums are rounded.
    """
    ends = weights.cumsum(-1)
    starts_before = (ends - weights <= fractions * ends[:, -1:]) & (weights > 0)
    counts = torch.arange(1, weights.shape[1] + 1, dtype=weights.dtype, device=weights.device)
    # Each entry covers an interval of the cumulative weight. The result is the last entry of nonzero weight whose
    # interval starts at or before the target. `counts` increases along the row, so argmax finds that entry.
    return (starts_before * counts).argmax(-1)
