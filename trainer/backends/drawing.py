"""Draws the next token of many responses at once, each from its own seed."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trainer.rollout.sampler import Sampling


def draw(logits: Tensor, samplings: Sequence[Sampling], seeds: Sequence[int]) -> tuple[list[int], list[float]]:
    """For each row a token, and its log-prob in the distribution that it was drawn from."""
    temperatures = torch.tensor([own.temperature for own in samplings], device=logits.device)
    log_probs = (logits / temperatures.where(temperatures > 0, 1.0)[:, None]).log_softmax(-1)
    for row, sampling in enumerate(samplings):
        if sampling.top_k or sampling.top_p < 1:
            log_probs[row] = _among_likeliest(log_probs[row], sampling)
    tokens = _sample(log_probs, seeds)
    if not all(own.temperature for own in samplings):
        tokens = tokens.where(temperatures > 0, log_probs.argmax(-1))
    return tokens.tolist(), log_probs.gather(1, tokens[:, None])[:, 0].tolist()


def _among_likeliest(log_probs: Tensor, sampling: Sampling) -> Tensor:
    top, order = log_probs.topk(min(sampling.top_k or len(log_probs), len(log_probs)))
    probs = top.softmax(-1)
    top = top.masked_fill(probs.cumsum(-1) - probs >= sampling.top_p, -torch.inf)
    return torch.full_like(log_probs, -torch.inf).scatter(0, order, top.log_softmax(-1))


def _sample(log_probs: Tensor, seeds: Sequence[int]) -> Tensor:
    """With Gumbel noise: unlike a point on the cumulative distribution, rounding very rarely changes its winner.

    First a block of the vocabulary wins, then a token of that block. That takes so little noise that the host can make
    it in fp64. In fp32 it would end near 17, and the rarest tokens could never be drawn.
    """
    rows, vocabulary = log_probs.shape
    width = math.isqrt(vocabulary - 1) + 1
    blocks = pad(log_probs, (0, width * width - vocabulary), value=-torch.inf).view(rows, width, width)
    noise = np.array([np.random.default_rng(seed).gumbel(size=(2, width)) for seed in seeds], np.float32)
    for_blocks, for_tokens = torch.from_numpy(noise).to(log_probs.device).unbind(1)
    block = (blocks.logsumexp(-1) + for_blocks).argmax(-1)
    return block * width + (blocks[torch.arange(rows, device=block.device), block] + for_tokens).argmax(-1)
