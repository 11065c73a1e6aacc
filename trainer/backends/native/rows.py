"""The responses that the torch sampler is generating, and the interface of a decoder that extends them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from trainer.backends.native.sampling import sample_tokens
from trainer.rollout.sampler import Request
from trainer.seeds import derive_seed


@dataclass(eq=False)
class Row:
    """A response that is being generated, which occupies one row of a cache."""

    request: Request
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    prefill_state: Tensor | None = None
    """The hidden state [hidden size] of the request's last token, from which the first new token is sampled."""
    position_shift: int = 0
    """A new token's position id minus its index. With multimodal RoPE, an image has fewer positions than tokens."""

    @property
    def length(self) -> int:
        return len(self.request.token_ids) + len(self.token_ids)


class RowDecoder(Protocol):
    """Generates tokens for the rows of a batch, which changes as responses start and finish."""

    rows: list[Row]

    def admit(self, rows: Sequence[Row]) -> None:
        """Adds rows to the batch, and samples the first token of each."""

    def advance(self) -> None:
        """Runs one decoding step, which gives every row one more token."""

    def remove(self, row: Row) -> None: ...

    def clear(self) -> None:
        """Drops all rows, and whatever was derived from the weights."""


def append_samples(rows: Sequence[Row], logits: Tensor) -> None:
    """Samples one token for each row from `logits` [rows, vocab], and appends it to the row."""
    seeds = [derive_seed(row.request.seed, row.length) for row in rows]
    token_ids, log_probs = sample_tokens(logits, [row.request.sampling for row in rows], seeds)
    for row, token_id, log_prob in zip(rows, token_ids, log_probs, strict=True):
        row.token_ids.append(token_id)
        row.log_probs.append(log_prob)
