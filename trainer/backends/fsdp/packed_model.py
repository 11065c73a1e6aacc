"""The module that FSDP wraps on the packed path: it packs sequences into one row, and returns their log-probs.

A packed row is the concatenation of the sequences, without padding. Positions restart at 0 in each sequence, and
attention stays within a sequence. The hidden state at token t - 1 predicts token t, and only sampled tokens need a
log-prob. So the output head runs only at the position before each sampled token.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hardware import Platform
from trainer.backends.fsdp.activation_checkpoint import checkpointed
from trainer.backends.fsdp.layered_model import LayeredModel
from trainer.backends.fsdp.routing import Routers
from trainer.backends.fsdp.sequence_parallel import NoSequenceParallel, SequenceParallel, as_indices
from trainer.backends.hf.causal_lm import logit_soft_cap
from trainer.backends.hf.delta_net import pack_delta_nets
from trainer.backends.hf.moe import experts_in
from trainer.backends.hf.reference_attention import reference_attention
from trainer.image_refs import Images
from trainer.learner.log_probs import ChunkedLmHead
from trainer.types import Flags, Ints


class PackedPolicy(LayeredModel):
    """Runs a Hugging Face causal model on packed rows. Its output head computes the logits one chunk at a time."""

    forward_methods = ("topk_log_probs", "plain_log_probs")

    def __init__(self, lm: Any, platform: Platform, device: torch.device, sequence_parallel: SequenceParallel) -> None:
        super().__init__(lm, platform, device, sequence_parallel)
        self._head = ChunkedLmHead(soft_cap=logit_soft_cap(lm))
        pack_delta_nets(lm)

    def compile_parts(self) -> None:
        """Compiles the head and the dense layers. One compilation serves all layers and any number of tokens."""
        compiled = functools.partial(torch.compile, dynamic=True)
        # The compiled kernels make no fp32 copies of a chunk of logits, so a larger chunk fits in the same memory.
        self._head = dataclasses.replace(
            self._head,
            softmax_stats=compiled(self._head.softmax_stats),
            softmax_grad=compiled(self._head.softmax_grad),
            chunk_logits=4 * self._head.chunk_logits,
        )
        for layer in self.layers():
            # MoE layers stay eager: their shapes depend on the data, and `ExpertLoad` reads them through hooks.
            if not experts_in(layer):
                layer.forward = compiled(layer.forward)

    def recompute_activations(self, count: int) -> None:
        for layer in self.layers()[:count]:
            layer.forward = checkpointed(layer.forward)

    def forward(
        self,
        sequences: Sequence[Ints],
        masks: Sequence[Flags],
        temperature: float,
        extra_ids: Ints | None = None,
        images: Sequence[Images] = (),
        routers: Routers | None = None,
    ) -> tuple[Tensor, ...]:
        """Returns the log-probs [sampled] and entropies [sampled] of the tokens whose mask is set.

        The mask of a sequence's first token is never set. `images` has the images of each sequence.

        `extra_ids` holds k more token ids to score at each sampled position. If it is given, their log-probs
        [sampled, k] are a third result. With a balancing loss, the results of `routers.end` come last.
        """
        sampled = np.flatnonzero(np.concatenate(masks)).astype(np.int32)
        output = self.lm.get_output_embeddings()

        def head(hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            return self._head(hidden.to(output.weight.dtype), output.weight, output.bias, targets, temperature)

        targets = as_indices(np.concatenate(sequences)[sampled], self._device)
        if extra_ids is not None:
            targets = torch.cat([targets[:, None], as_indices(extra_ids, self._device).view(len(targets), -1)], 1)
        outputs = self.sequence_parallel.run(self.lm, sequences, images, sampled - 1, head, targets, routers=routers)
        if extra_ids is None:
            return outputs
        log_probs, entropy, *routed = outputs
        return log_probs[:, 0].clone(), entropy, log_probs[:, 1:].clone(), *routed

    def topk_log_probs(
        self,
        sequences: Sequence[Ints],
        masks: Sequence[Flags],
        temperature: float,
        count: int,
        vocabulary: int,
        images: Sequence[Images] = (),
    ) -> tuple[Tensor, ...]:
        """Returns the ids and log-probs, each [sampled, count], of the most likely tokens at each sampled position.

        Only the first `vocabulary` ids are candidates.
        """
        sampled, output = np.flatnonzero(np.concatenate(masks)).astype(np.int32), self.lm.get_output_embeddings()

        def head(hidden: Tensor) -> tuple[Tensor, Tensor]:
            hidden = hidden.to(output.weight.dtype)
            return self._head.topk_log_probs(hidden, output.weight, output.bias, temperature, count, vocabulary)

        return self.sequence_parallel.run(self.lm, sequences, images, sampled - 1, head)

    def plain_log_probs(self, token_ids: Ints, last_tokens: int) -> Tensor:
        """Returns log-probs from the model's own forward pass and attention, as a reference for the packing check.

        `token_ids` is [batch, length]. The result is [batch * last_tokens], for the last tokens of each sequence.
        """
        batch = as_indices(token_ids, self._device)
        # `logits_to_keep` gets indices instead of a count. Given a count, Gemma 4 would run its last layers only on the
        # kept tokens.
        kept = torch.arange(batch.shape[1] - last_tokens - 1, batch.shape[1], device=self._device)
        with reference_attention(self.lm):
            logits: Tensor = self.lm(input_ids=batch, use_cache=False, logits_to_keep=kept).logits
        log_probs = logits[:, -last_tokens - 1 : -1].float().log_softmax(-1)
        return log_probs.gather(2, batch[:, -last_tokens:, None]).flatten()

    def gaps(self, packed: Tensor, plain: Tensor) -> Tensor:
        """Returns the gap, for each token, between the results of `forward` and of `plain_log_probs`."""
        return (packed - plain).abs()

    @contextlib.contextmanager
    def without_sequence_parallelism(self) -> Iterator[None]:
        previous, self.sequence_parallel = self.sequence_parallel, NoSequenceParallel(self.platform, self._device)
        try:
            yield
        finally:
            self.sequence_parallel = previous
