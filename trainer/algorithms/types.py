"""The inputs and outputs of advantage estimators and losses.

Tensors are flat. They hold the sampled tokens of many responses, concatenated without padding or prompts, so there is
no response mask. An index tensor says which response each token belongs to:

    three responses of 2, 1 and 3 tokens        response = [0, 0, 1, 2, 2, 2]
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rewards:
    """The rewards of a step's whole batch, which are the input of an advantage estimator."""

    per_token: Tensor
    """[tokens] Each response's reward on its last token and 0 elsewhere, minus any per-token KL penalty on rewards."""
    response: Tensor
    """[tokens] The index of each token's response."""
    per_response: Tensor
    """[responses] The sum of `per_token` over each response."""
    group: Tensor
    """[responses] The index of each response's group in the batch. The responses to one prompt form a group."""
    greedy: Tensor | None = None
    """[responses] The reward of the greedy response to the same prompt. Requires `@needs(greedy=True)`."""
    fields: Mapping[str, Tensor] = field(default_factory=dict)
    """[responses] Each numeric field that the reward functions returned, by name. Missing values are 0."""
    data_source: Sequence[str] = ()
    """The `data_source` of each response's row."""
    row: Tensor | None = None
    """[responses] The index of each response's row in the data."""
    truncated: Tensor | None = None
    """[responses] Whether each response was cut off by a length limit, such as `rollout.max_response_tokens`."""
    step: int = 0
    """The step that trains on the batch, from 1."""
    values: Tensor | None = None
    """[tokens] The critic's values at the start of the step. Requires `@needs(critic=True)`."""
    reference_log_probs: Tensor | None = None
    """[tokens] The log-probs under the reference model. Requires `@needs(reference=True)`."""
    old_log_probs: Tensor | None = None
    """[tokens] The log-probs under the weights at the start of the step. Requires `@needs(reference=True)`."""


class Advantages(NamedTuple):
    """The result of an advantage estimator that returns metrics or the critic's targets along with the advantages."""

    advantages: Tensor
    """[tokens] The advantage of each token."""
    metrics: Mapping[str, Tensor | float] = {}
    """For each name, a number or a tensor. Its mean is logged as `advantage/NAME`."""
    returns: Tensor | None = None
    """[tokens] The critic's targets. The default is each token's reward-to-go, discounted by `gamma`."""


@dataclass(frozen=True)
class Tokens:
    """A micro-batch of whole responses, which is the input of a loss. Every tensor is [tokens]."""

    log_probs: Tensor
    """The log-probs under the current weights. Only this field and `entropy` have a gradient."""
    old_log_probs: Tensor
    """The learner's log-probs under the weights at the start of the step."""
    advantages: Tensor
    response: Tensor
    """The index of each token's response."""
    singled_out: Tensor | None = None
    """The value that the properties `statistic` and `selected` return. The field keeps this name for compatibility."""
    entropy: Tensor | None = None
    """The entropy of the policy at each token, under the current weights."""
    sampler_log_probs: Tensor | None = None
    """The log-probs that the sampler reported."""
    reference_log_probs: Tensor | None = None
    """The log-probs under the reference model. Requires `@needs(reference=True)` or a KL term."""
    token_ids: Tensor | None = None
    staleness: Tensor | None = None
    """The age, in steps, of the weights that sampled each token. It is 0 for the weights at the start of the step."""
    truncated: Tensor | None = None
    """Whether each token's response was cut off by a length limit, such as `rollout.max_response_tokens`."""
    step: int = 0
    """The step that is being trained, from 1."""

    @property
    def statistic(self) -> Tensor | None:
        """Each token's value from the function in `@needs(statistic=...)`, which runs on the whole update at once."""
        return self.singled_out

    @property
    def selected(self) -> Tensor | None:
        """An alias of `statistic`, which reads better when the statistic is a mask."""
        return self.singled_out


@dataclass(frozen=True)
class TokenLoss:
    """The output of a loss function, with one loss for each token.

    The learner does the averaging, so that the update's loss doesn't depend on the size of a micro-batch.
    """

    loss: Tensor
    """[tokens] The loss of each token."""
    metrics: Mapping[str, Tensor] = field(default_factory=dict)
    """For each name, a [tokens] tensor, or one number that is the mean over the micro-batch's tokens.

    The mean over all the update's tokens is logged as `actor/NAME`.
    """


def sum_by(values: Tensor, index: Tensor) -> Tensor:
    """Returns, for each element, the sum of all the values that have the same index. The shape stays the same."""
    totals = values.new_zeros(int(index.max()) + 1)
    return totals.index_add(0, index, values)[index]


def count_by(index: Tensor) -> Tensor:
    """Returns, for each element, how many elements have the same index."""
    return sum_by(torch.ones_like(index), index)


def mean_by(values: Tensor, index: Tensor) -> Tensor:
    """Returns, for each element, the mean of all the values that have the same index."""
    return sum_by(values, index) / count_by(index)
