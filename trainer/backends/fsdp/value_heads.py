"""FSDP engines with a scalar head: the critic, which scores tokens, and the reward model, which scores sequences."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from trainer.backends.fsdp.engine import FsdpEngine
from trainer.backends.fsdp.general_model import GeneralPolicy
from trainer.backends.fsdp.layered_model import LayeredModel
from trainer.backends.fsdp.packed_model import PackedPolicy
from trainer.backends.fsdp.sequence_parallel import SequenceParallel, as_indices
from trainer.backends.hf.loading import attention_implementation, language_model, load_causal_lm, misshapen_weights
from trainer.backends.hf.own_forward import call
from trainer.backends.hf.reference_attention import reference_attention
from trainer.backends.hf.value_head import add_value_head, values
from trainer.backends.hf.vision import own_inputs
from trainer.config.schema import ModelConfig
from trainer.errors import BadInput
from trainer.image_refs import Images
from trainer.learner.engine import MicroBatch, ValueOutput
from trainer.models.architecture import Architecture
from trainer.models.files import ModelFiles
from trainer.types import Flags, Ints


@contextlib.contextmanager
def _without_loading_report() -> Iterator[None]:
    """Keeps transformers from warning about an unused language-model head or a new value head."""
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _load(auto_class: Any, model: ModelConfig, **options: Any) -> tuple[Any, list[str]]:
    """Loads a model, and returns it with the names of the weights that are missing from its files."""
    with _without_loading_report():
        lm, report = auto_class.from_pretrained(
            model.path,
            dtype="auto",
            trust_remote_code=model.trust_remote_code,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    if reason := misshapen_weights(report):
        raise BadInput(f"{model.path} can't be loaded: {reason}")
    return lm.eval(), sorted(report["missing_keys"])


def _load_critic(model: ModelConfig) -> Any:
    """Loads a model with a value head named `score`. If its files have no such head, the head starts at zero."""
    files = ModelFiles(model.path)
    if not (model.trust_remote_code and "AutoModelForTokenClassification" in files.config.get("auto_map", {})):
        with _without_loading_report():
            lm = load_causal_lm(
                model, "auto", needs_head=False, reads_experts=not Architecture.of_model(model).is_packed
            )
        add_value_head(lm, files)
        return lm.eval()
    auto_class = transformers.AutoModelForTokenClassification
    lm, missing = _load(auto_class, model, num_labels=1, attn_implementation=attention_implementation(model))
    if not hasattr(lm, "score") or not set(missing) <= {"score.weight", "score.bias"}:
        raise BadInput(f"critic.path: {model.path} has no value head named `score`, or its files lack weights")
    for name in missing:
        torch.nn.init.zeros_(lm.get_parameter(name))
    return lm


class PackedCritic(PackedPolicy):
    """A model with a value head, for packed rows."""

    def forward(
        self, sequences: Sequence[Ints], masks: Sequence[Flags], *_: Any, images: Sequence[Images] = ()
    ) -> tuple[Tensor, ...]:
        """Returns a 1-D tensor with one value for each token whose mask is set.

        A token's value is computed from the hidden state of the token before it.
        """
        sampled = np.flatnonzero(np.concatenate(masks)).astype(np.int32)
        return self.sequence_parallel.run(
            self.lm, sequences, images, sampled - 1, lambda hidden: (values(self.lm, hidden),)
        )

    def plain_log_probs(self, token_ids: Ints, last_tokens: int) -> Tensor:
        """Returns values instead of log-probs, from the model's own forward pass, for the packing check."""
        with reference_attention(self.lm):
            hidden = call(language_model(self.lm), as_indices(token_ids, self._device))[0]
        return values(self.lm, hidden[:, -last_tokens - 1 : -1].flatten(0, 1))

    def gaps(self, packed: Tensor, plain: Tensor) -> Tensor:
        """Returns each token's error in `packed`. The error is absolute if |plain| <= 1, and relative otherwise."""
        return (packed - plain).abs() / plain.abs().clamp(min=1)


class GeneralCritic(GeneralPolicy):
    """A model with a value head, for one sequence at a time."""

    def outputs_before(self, sequence: Ints, mask: Flags, images: Images = ()) -> Tensor:
        """Returns the hidden states [sampled, hidden size] just before the tokens whose mask is set."""
        with own_inputs(self.lm, as_indices(sequence, self._device)[None], images) as (token_ids, options):
            hidden: Tensor = call(self.lm.base_model if images else language_model(self.lm), token_ids, **options)[0]
        return hidden[0, self._positions_before(mask)]

    def forward(
        self, sequences: Sequence[Ints], masks: Sequence[Flags], *_: Any, images: Sequence[Images] = ()
    ) -> tuple[Tensor, ...]:
        (sequence,), (mask,) = sequences, masks
        return (values(self.lm, self.outputs_before(sequence, mask, *images)),)


class CriticEngine(FsdpEngine):
    """Trains the critic."""

    def _load_model(self, sequence_parallel: SequenceParallel) -> LayeredModel:
        critic_class = PackedCritic if self._architecture.is_packed else GeneralCritic
        lm = _load_critic(self._config.model)
        return critic_class(lm, self._rank_context.platform, self._device, sequence_parallel)

    def _outputs(self, samples: MicroBatch) -> Any:
        sequences, masks = [sample.token_ids for sample in samples], [sample.loss_mask for sample in samples]
        return ValueOutput(*self._policy(sequences, masks, images=[sample.images for sample in samples]))

    def release_memory(self) -> int:
        self._offload_weights()
        return super().release_memory()


class SequenceScorer(LayeredModel):
    """Scores each sequence separately with the model's own forward pass, which works for any architecture."""

    def forward(self, sequences: Sequence[Ints], *_: Any) -> tuple[Tensor, ...]:
        scores = [self.lm(input_ids=as_indices(sequence, self._device)[None]).logits[0, 0] for sequence in sequences]
        return (torch.stack(scores).float(),)


class RewardModelEngine(FsdpEngine):
    """Runs a reward model, which gives one score for each sequence.

    Each sample's loss mask has exactly one token set, and the score is returned as that token's output.
    """

    def _load_model(self, sequence_parallel: SequenceParallel) -> LayeredModel:
        lm, missing = _load(transformers.AutoModelForSequenceClassification, self._config.model)
        if missing:
            names = ", ".join(missing[:3])
            raise BadInput(f"reward.model.path: its files lack {names}, which would be initialized at random")
        lm.config.use_cache = False
        return SequenceScorer(lm, self._rank_context.platform, self._device, sequence_parallel)

    def _outputs(self, samples: MicroBatch) -> Any:
        # The layers stay unsharded after the first sequence. Every rank then runs the same all-gathers, however many
        # sequences it has.
        assert isinstance(self._policy, FSDPModule)
        self._policy.set_reshard_after_forward(False)
        return ValueOutput(*self._policy([sample.token_ids for sample in samples]))

    def _reshard(self) -> None:
        for module in self._policy.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
