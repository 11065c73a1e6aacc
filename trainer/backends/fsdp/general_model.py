"""The module that FSDP wraps on the general path: it runs one sequence at a time through the model's own forward pass.

Every micro-batch has exactly one sequence. Each sequence needs its own forward pass, with FSDP's all-gathers, so ranks
with different numbers of sequences would run different numbers of collectives.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainer.backends.fsdp.activation_checkpoint import call_checkpointed
from trainer.backends.fsdp.layered_model import LayeredModel
from trainer.backends.fsdp.sequence_parallel import as_indices
from trainer.backends.hf.own_forward import logits_at
from trainer.backends.hf.vision import own_inputs
from trainer.image_refs import Images
from trainer.learner.logits import log_probs_and_entropy, top_log_probs
from trainer.types import Flags, Ints


class GeneralPolicy(LayeredModel):
    """Runs any Hugging Face causal model, one sequence at a time.

    `PackedPolicy` documents `forward` and `topk_log_probs`. Here, their argument `sequences` has exactly one entry.
    """

    forward_methods = ("topk_log_probs", "probe")

    def recompute_activations(self, count: int) -> None:
        for layer in self.layers()[:count]:
            layer.forward = functools.partial(call_checkpointed, layer.forward)

    def outputs_before(self, sequence: Ints, mask: Flags, images: Images = ()) -> Tensor:
        """Returns the logits [sampled, vocab] that predict the tokens whose mask is set."""
        with own_inputs(self.lm, as_indices(sequence, self._device)[None], images) as (token_ids, options):
            return logits_at(self.lm, token_ids, self._positions_before(mask), **options)[0].squeeze(0)

    def probe(self, sequence: Ints, mask: Flags) -> Tensor:
        """Returns the result of `outputs_before`, for the start-up check.

        The result is cloned, because FSDP treats this method as a forward pass, and a forward pass must not return a
        view of another tensor.
        """
        return self.outputs_before(sequence, mask).clone()

    def _positions_before(self, mask: Flags) -> Tensor:
        return as_indices(np.flatnonzero(mask).astype(np.int32) - 1, self._device)

    def forward(
        self,
        sequences: Sequence[Ints],
        masks: Sequence[Flags],
        temperature: float,
        extra_ids: Ints | None = None,
        images: Sequence[Images] = (),
    ) -> tuple[Tensor, ...]:
        (sequence,), (mask,) = sequences, masks
        targets = as_indices(sequence[mask], self._device)[:, None]
        if extra_ids is not None:
            targets = torch.cat([targets, as_indices(extra_ids, self._device).view(len(targets), -1)], 1)
        log_probs, entropy = log_probs_and_entropy(self.outputs_before(sequence, mask, *images), targets, temperature)
        # The results are cloned because FSDP does not support views among a module's outputs.
        return log_probs[:, 0].clone(), entropy, *([] if extra_ids is None else [log_probs[:, 1:].clone()])

    def topk_log_probs(
        self,
        sequences: Sequence[Ints],
        masks: Sequence[Flags],
        temperature: float,
        count: int,
        vocabulary: int,
        images: Sequence[Images] = (),
    ) -> tuple[Tensor, ...]:
        (sequence,), (mask,) = sequences, masks
        return top_log_probs(self.outputs_before(sequence, mask, *images), temperature, count, vocabulary)
