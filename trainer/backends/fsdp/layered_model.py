"""The base class of the modules that FSDP wraps: a Hugging Face model whose layers are sharded one by one."""

import functools
from collections import Counter
from typing import Any

import torch
from torch import nn

from hardware import Platform
from trainer.backends.fsdp.activation_checkpoint import call_checkpointed
from trainer.backends.fsdp.sequence_parallel import SequenceParallel
from trainer.backends.hf.loading import language_model


class LayeredModel(nn.Module):
    """Holds a Hugging Face model. A subclass's `forward` maps a micro-batch's sequences and masks to its outputs."""

    forward_methods: tuple[str, ...] = ()
    """The methods besides `forward` that run the model, and so need FSDP to gather its parameters."""

    def __init__(self, lm: Any, platform: Platform, device: torch.device, sequence_parallel: SequenceParallel) -> None:
        super().__init__()
        self.lm = lm
        self.sequence_parallel = sequence_parallel
        self.platform = platform
        self._device = device

    def layers(self) -> nn.ModuleList:
        """Returns the transformer layers, which are taken to be the `ModuleList` with the most parameters.

        The result is empty if the language model has no `ModuleList`.
        """
        stacks = (module for module in language_model(self.lm).modules() if isinstance(module, nn.ModuleList))
        return max(stacks, key=lambda stack: sum(map(torch.numel, stack.parameters())), default=nn.ModuleList())

    def separable_layers(self) -> list[nn.Module]:
        """Returns the layers that share no parameter with the rest of the model, so that FSDP can shard each alone."""
        uses = _parameter_uses(self)
        return [
            layer
            for layer in self.layers()
            if all(uses[parameter] == count for parameter, count in _parameter_uses(layer).items())
        ]

    def recompute_tower_activations(self) -> None:
        """Turns on gradient checkpointing for the layers of the vision tower."""
        language = set(language_model(self.lm).modules())
        stacks = [part for part in self.lm.modules() if isinstance(part, nn.ModuleList) and part not in language]
        for layer in max(stacks, key=lambda stack: sum(map(torch.numel, stack.parameters())), default=()):
            layer.forward = functools.partial(call_checkpointed, layer.forward)

    def recompute_activations(self, count: int) -> None:
        """Turns on gradient checkpointing for the first `count` layers.

        The first layers are chosen because the backward pass recomputes them last. By then it has freed the later
        layers' activations, so the recomputed activations fit in that memory.
        """
        raise NotImplementedError


def _parameter_uses(module: nn.Module) -> Counter[int]:
    """Maps each parameter's id to the number of its names in the module. A tied weight has more than one."""
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
