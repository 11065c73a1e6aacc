"""Reduces the token losses of an update (a mini-batch) to one number."""

from dataclasses import dataclass

from torch import Tensor

from trainer.algorithms.types import count_by
from trainer.config.schema import Aggregation


@dataclass(frozen=True)
class Totals:
    """The denominators of the loss.

    They count the whole update and not one micro-batch. So the micro-batches' losses add up to the update's loss, no
    matter how the update is split over micro-batches and ranks.
    """

    tokens: int
    responses: int
    max_response_tokens: int

    def denominator(self, mode: Aggregation) -> int:
        denominators: dict[Aggregation, int] = {
            "token-mean": self.tokens,
            "token-sum": 1,
            "seq-mean-token-sum": self.responses,
            "seq-mean-token-mean": self.responses,
            "seq-mean-token-sum-norm": self.responses * self.max_response_tokens,
        }
        return denominators[mode]


def aggregate(values: Tensor, response: Tensor, mode: Aggregation, totals: Totals) -> Tensor:
    """Returns one micro-batch's part of the update's loss, as a scalar.

    `values` has each token's loss `l`, and `response` has its response's index. Both are [tokens], and cover whole
    responses.

        token-mean                sum(l) / tokens                                 DAPO, arXiv:2503.14476
        token-sum                 sum(l)
        seq-mean-token-sum        sum(l) / responses
        seq-mean-token-mean       sum(l / length of l's response) / responses     GRPO, arXiv:2402.03300
        seq-mean-token-sum-norm   sum(l) / (responses * max_response_tokens)      Dr. GRPO, arXiv:2503.20783
    """
    if mode == "seq-mean-token-mean":
        values = values / count_by(response)
    return values.sum() / totals.denominator(mode)
