"""The dimensions of a language model, and the parameter and FLOP counts that follow from them. It needs no torch."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from trainer.models.architecture import Architecture
from trainer.models.blocks import Block, Linear
from trainer.models.files import ModelFiles
from trainer.models.layer_stack import KNOWN_TYPES, Layer, read_layers
from trainer.models.tensor_names import is_skipped, language_model_name

_LAYER_INDEX = re.compile(r"\.(\d+)\.")
_ASSUMED_ACTIVATION_BYTES = 64
"""The activation memory that an unknown layer is assumed to keep, in bytes per token and per hidden unit.

The figure is that of a Llama layer.
"""


def has_experts(hf_config: Mapping[str, Any]) -> bool:
    """Returns whether a model's `config.json` describes a mixture of experts."""
    return any("experts" in key and value for key, value in hf_config.items())


@dataclass(frozen=True)
class ModelShape:
    """The dimensions of a language model. Its parameter counts leave out norms, biases and any towers."""

    layers: tuple[Layer, ...]
    width: int
    """The hidden size."""
    vocabulary: int
    outer_parameters: int
    """The number of parameters outside the layers: in the embeddings and the LM head."""
    per_layer_input_width: int = 0
    """The size of a token's per-layer embeddings in Gemma 4, for all layers together."""
    has_known_layers: bool = True
    """False if only the weights' sizes are known, and not what the layers compute. FLOPs can't be counted then."""

    @classmethod
    def of(cls, files: ModelFiles) -> ModelShape | None:
        """Returns a model's shape, or None if its layers are unknown and its weights are not downloaded.

        The layers are known if `model_type` is in `KNOWN_TYPES`, or if the stored weights match Llama's layers in size.
        """
        settings, shape = files.text_config, cls.read(files.text_config)
        if shape and settings.get("model_type") in KNOWN_TYPES:
            return shape
        matrices = _stored_matrices(files)
        return shape if shape and _is_like_llama(settings, shape, matrices) else cls._from_matrices(settings, matrices)

    @classmethod
    def read(cls, settings: Mapping[str, Any]) -> ModelShape | None:
        """Returns the shape that a `ModelFiles.text_config` describes, or None if its layout is unknown.

        A dense model of an unknown type is assumed to have Llama's layers if its config has Llama's keys.
        `ModelShape.of` checks this assumption against the weight files.
        """
        if settings.get("model_type") not in KNOWN_TYPES and has_experts(settings):
            return None
        try:
            layers, width, vocabulary = read_layers(settings), settings["hidden_size"], settings["vocab_size"]
            outer = vocabulary * width * (1 if settings.get("tie_word_embeddings") else 2)
            if per_layer := len(layers) * (settings.get("hidden_size_per_layer_input") or 0):
                outer += per_layer * (settings["vocab_size_per_layer_input"] + width)
        except (LookupError, TypeError, ValueError, ZeroDivisionError):
            return None
        # Some configs give a list of sizes, one for each layer, instead of a number. Such a layout counts as unknown.
        sizes = (linear.outputs for layer in layers for block in layer for linear in block.linears)
        is_read = layers and outer and all(isinstance(size, int) for size in sizes)
        return cls(layers, width, vocabulary, outer, per_layer) if is_read else None

    @classmethod
    def _from_matrices(cls, settings: Mapping[str, Any], matrices: Mapping[str, tuple[int, ...]]) -> ModelShape | None:
        """Returns the shape of a model with unknown layers. `matrices` maps each stored matrix's name to its shape."""
        width = next(filter(None, map(settings.get, ("hidden_size", "n_embd", "d_model"))), None)
        by_layer: defaultdict[int | None, list[Block]] = defaultdict(list)
        for name, sizes in matrices.items():
            module, _, kind = name.rpartition(".")
            is_linear = kind == "weight" and len(sizes) == 2 and ".experts." not in name
            linears = (Linear(module.rpartition(".")[2], sizes[1], sizes[0]),) if is_linear else ()
            index = _LAYER_INDEX.search(name)
            by_layer[index and int(index[1])].append(Block(linears, 0, 0 if is_linear else math.prod(sizes)))
        outer = sum(block.parameters for block in by_layer.pop(None, ()))
        if not (width and settings.get("vocab_size") and by_layer):
            return None
        activations = Block(activation_bytes=_ASSUMED_ACTIVATION_BYTES * width)
        layers = tuple((*layer, activations) for layer in by_layer.values())
        return cls(layers, width, settings["vocab_size"], outer, has_known_layers=False)

    def blocks(self) -> Iterator[Block]:
        """Yields the blocks of all the layers."""
        return (block for layer in self.layers for block in layer)

    @property
    def head_parameters(self) -> int:
        """The number of parameters in the LM head."""
        return self.vocabulary * self.width

    @property
    def parameters(self) -> int:
        return sum(block.parameters for block in self.blocks()) + self.outer_parameters

    def adapter_parameters(self, rank: int, targets: Collection[str]) -> int:
        """Counts the parameters of a LoRA adapter on the linear modules with these names, in every layer."""
        linears = (linear for block in self.blocks() for linear in block.linears if linear.name in targets)
        return rank * sum(linear.inputs + linear.outputs for linear in linears)

    def training_flops(self, lengths: Iterable[int], sampled_tokens: int, is_frozen: bool = False) -> int:
        """Returns the FLOPs of a forward and a backward pass over sequences of these lengths.

        The LM head runs only on the `sampled_tokens`. Masked attention scores and recomputed activations are not
        counted. With `is_frozen`, as under LoRA, the weights need no gradient, and the adapter's FLOPs are left out.
        """
        if not self.has_known_layers:
            raise ValueError("the FLOPs of a model with unknown layers can't be counted")
        lengths, mixers = list(lengths), [block for block in self.blocks() if block.query_width or block.state_size]
        active = sum(block.parameters - block.idle_parameters for block in self.blocks())
        uses = sum(lengths) * (active + self.width * self.per_layer_input_width) + sampled_tokens * self.head_parameters
        mixing = sum(block.mixing_flops(length) for block in mixers for length in lengths)
        # One use of a parameter costs 2 FLOPs in the forward pass, 2 for the input's gradient, and 2 for the weight's.
        return (4 if is_frozen else 6) * uses + mixing


def _stored_matrices(files: ModelFiles) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the matrices that the learner holds, by name, or nothing if a weight file is missing."""
    if any(files.weight_errors()):
        return {}
    has_towers = Architecture.of(files).has_towers
    return {
        name: tensor.shape
        for name, tensor in files.tensors().items()
        if len(tensor.shape) > 1 and not is_skipped(name, files.text_config)
        if not has_towers or language_model_name(name)
    }


def _is_like_llama(settings: Mapping[str, Any], shape: ModelShape, matrices: Mapping[str, tuple[int, ...]]) -> bool:
    """Returns whether a model's weight files confirm that it has Llama's layers, although its type is unknown."""
    # Matching sizes prove nothing in two cases: if the model has remote code (`auto_map`), which may compute anything
    # with the weights, and if it has a sliding window but no `layer_types` to say which layers use the window.
    is_opaque = "auto_map" in settings or (settings.get("sliding_window") and not settings.get("layer_types"))
    return not is_opaque and shape.parameters == sum(map(math.prod, matrices.values()))
