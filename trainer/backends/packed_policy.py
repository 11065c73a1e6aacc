"""The module that FSDP wraps: packed samples in, the log-probs of their sampled tokens out."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hardware import Platform
from trainer.backends.causal_lm import ATTENTION
from trainer.backends.experts import experts_in
from trainer.backends.recompute import recomputing
from trainer.backends.rows import Rows, as_indices
from trainer.learner.log_probs import Head
from trainer.types import Flags, Ints

PROBE_TOKENS = 12
PROBE_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.25}
"""For the mean gap in log-probs. Rounding in bf16 leaves room only to catch gross faults."""


class PackedPolicy(nn.Module):
    def __init__(self, lm: Any, platform: Platform, device: torch.device, rows: Rows) -> None:
        super().__init__()
        self.lm = lm
        self.rows = rows
        self._platform = platform
        self._device = device
        self._head = Head()

    def layers(self) -> nn.ModuleList:
        stacks = (module for module in self.lm.base_model.modules() if isinstance(module, nn.ModuleList))
        return max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters()))

    def compile_parts(self) -> None:
        """Once for all layers and for any number of tokens."""
        compiled = functools.partial(torch.compile, dynamic=True)
        # Fused, a chunk needs no copies in fp32, so a larger one fits the same memory.
        self._head = Head(compiled(self._head.summarize), compiled(self._head.spread), 4 * self._head.chunk_logits)
        for layer in self.layers():
            # The experts' work has shapes that depend on the data, and `ExpertLoad` watches it through hooks.
            if not experts_in(layer):
                layer.forward = compiled(layer.forward)

    def recompute_activations(self) -> None:
        for layer in self.layers():
            layer.forward = recomputing(layer.forward)

    def forward(
        self, sequences: Sequence[Ints], masks: Sequence[Flags], temperature: float, others: Ints | None = None
    ) -> tuple[Tensor, ...]:
        """The log-prob and the entropy of each token whose mask is set. A first token's never is.

        Given equally many other ids for each, also their log-probs in its place.
        """
        sampled = np.flatnonzero(np.concatenate(masks)).astype(np.int32)
        output = self.lm.get_output_embeddings()

        def head(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            return self._head(hidden, output.weight, output.bias, targets, temperature)

        targets = as_indices(np.concatenate(sequences)[sampled], self._device)
        if others is None:
            return self.rows.run(self.lm, sequences, sampled - 1, head, targets)
        targets = torch.cat([targets[:, None], as_indices(others, self._device).view(len(targets), -1)], 1)
        log_probs, entropy = self.rows.run(self.lm, sequences, sampled - 1, head, targets)
        return log_probs[:, 0].clone(), entropy, log_probs[:, 1:].clone()

    def likeliest(
        self, sequences: Sequence[Ints], masks: Sequence[Flags], temperature: float, count: int, vocabulary: int
    ) -> tuple[Tensor, ...]:
        sampled, output = np.flatnonzero(np.concatenate(masks)).astype(np.int32), self.lm.get_output_embeddings()

        def head(hidden: Tensor) -> tuple[Tensor, Tensor]:
            return self._head.likeliest(hidden, output.weight, output.bias, temperature, count, vocabulary)

        return self.rows.run(self.lm, sequences, sampled - 1, head)

    def plain_log_probs(self, sequence: Ints) -> Tensor:
        """By the model's own forward pass and attention."""
        token_ids = as_indices(sequence, self._device)
        self.lm.set_attn_implementation("eager")
        try:
            logits: Tensor = self.lm(input_ids=token_ids[None], use_cache=False).logits[0, :-1]
        finally:
            self.lm.set_attn_implementation(ATTENTION)
        return self._from_logits(logits, token_ids[1:])

    def _from_logits(self, logits: Tensor, targets: Tensor) -> Tensor:
        return logits.float().log_softmax(-1).gather(1, targets[:, None])[:, 0]

    @torch.no_grad()
    def packing_fault(self) -> str | None:
        """Tries packing on the real weights, for the architectures that no rule about configs foresaw."""
        first, other, second = np.random.default_rng(0).integers(3, 40, (3, PROBE_TOKENS), dtype=np.int32)
        masks = [np.zeros(PROBE_TOKENS, bool), np.arange(PROBE_TOKENS) > 0]
        try:
            packed = self([first, second], masks, 1.0)[0]
        except NotImplementedError as error:
            return str(error)
        tolerance = PROBE_TOLERANCE[self._platform.compute_dtype]
        if (packed - self([other, second], masks, 1.0)[0]).abs().mean() > tolerance / 10:
            return "sequences that are packed together affect each other"
        if not (gap := float((packed - self.plain_log_probs(second)).abs().mean())) <= tolerance:
            return f"packed, its log-probs differ from those of its own forward pass by {gap:.2g}"
        return None
