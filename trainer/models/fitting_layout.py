"""Searches for expert-, tensor- and sequence-parallel sizes with which the learner should fit in device memory."""

import itertools
import math
from collections.abc import Iterator

from trainer.config import Config
from trainer.config.placement import Placement, layout_errors
from trainer.config.rules import config_errors
from trainer.models.files import ModelFiles
from trainer.models.memory import estimate_needs
from trainer.models.parallelism import parallelism_errors
from trainer.models.shape import ModelShape

SIZES = (1, 2, 4, 8, 16, 32)


def fitting_layout(
    config: Config, files: ModelFiles, shape: ModelShape, placement: Placement, capacity: int
) -> str | None:
    """Returns the overrides for the first layout whose memory estimate fits in `capacity` bytes, or None if none fits.

    A layout is a choice of the three parallel sizes and of `trainer.max_tokens_per_device`. To keep communication low,
    the search raises expert parallelism first, then sequence parallelism, and tensor parallelism last.
    """
    for changes in _layouts(config):
        changed = config.model_copy(update={"trainer": config.trainer.model_copy(update=changes)})
        is_wrong = itertools.chain(
            layout_errors(changed.trainer, len(placement.learner)),
            parallelism_errors(changed, files),
            config_errors(changed),
        )
        if not any(is_wrong) and estimate_needs(changed, shape, placement, capacity)[0].bytes <= capacity:
            current = dict(config.trainer)
            return " ".join(f"trainer.{key}={value}" for key, value in changes.items() if value != current[key])
    return None


def _layouts(config: Config) -> Iterator[dict[str, int]]:
    longest = config.data.max_prompt_tokens + config.rollout.max_response_tokens
    for tensor, sequence, experts in itertools.product(SIZES[:4], SIZES[:4], SIZES):
        sizes = {"expert_parallel": experts, "tensor_parallel": tensor, "sequence_parallel": sequence}
        for tokens in (config.trainer.max_tokens_per_device, math.ceil(longest / sequence)):
            yield sizes | {"max_tokens_per_device": tokens}
