"""Loads an MoE model's experts lazily, so that each rank reads only the experts of its own shard from the files.

Most files have one matrix for each expert and projection. transformers stacks a layer's matrices into one parameter,
and would copy all the experts into memory to do so.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from trainer.models.files import ModelFiles
from trainer.models.parallelism import EXPERT_TYPES
from trainer.models.quantization import quantization_method
from trainer.models.tensor_names import is_skipped

_MATRIX = re.compile(r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w[123])\.weight")
_PARTS = {
    **dict.fromkeys(("gate_proj", "w1"), ("gate_up_proj", 0)),
    **dict.fromkeys(("up_proj", "w3"), ("gate_up_proj", 1)),
    **dict.fromkeys(("down_proj", "w2"), ("down_proj", 0)),
}
"""Maps the name of an expert's matrix to the stacked parameter that holds it, and to its place in that parameter.

The place is 0 for the first block of rows and 1 for the second: `gate_up_proj` has the gate's rows first.
"""
_STACKED = re.compile(r".*layers\.(\d+)\..*experts\.(gate_up_proj|down_proj)")

Matrices = dict[tuple[int, int], Tensor]
"""The memory-mapped matrices of one stacked parameter. The key is the expert's index and the place from `_PARTS`."""


class StoredExperts:
    """A model's memory-mapped tensors, with the experts' matrices grouped by the stacked parameter they belong to."""

    def __init__(self, files: ModelFiles) -> None:
        self._others: dict[str, Tensor] = {}
        self._stacked: dict[str, Matrices] = defaultdict(dict)
        for file in files.loaded_files():
            for name, tensor in safetensors.torch.load_file(file).items():
                if is_skipped(name, files.text_config):
                    continue
                if match := _MATRIX.fullmatch(name):
                    parameter, place = _PARTS[match[3]]
                    self._stacked[f"{match[1]}.{parameter}"][int(match[2]), place] = tensor
                else:
                    self._others[name] = tensor

    @staticmethod
    def are_in(files: ModelFiles) -> bool:
        """Returns whether the files store each expert's matrices separately, in a form that this class can read."""
        is_known = files.text_config.get("model_type") in EXPERT_TYPES and not quantization_method(files.config)
        is_mappable = all(file.suffix == ".safetensors" for file in files.loaded_files())
        return is_known and is_mappable and any(map(_MATRIX.fullmatch, files.tensors()))

    def state_dict(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Returns the model's tensors, with a placeholder for each stack of experts.

        A placeholder is a single zero that is expanded to the stack's shape, so it takes no memory. A stack is left out
        if any of its matrices is missing or differs in shape.
        """
        zeros = {}
        for name, matrices in self._stacked.items():
            experts, places = max(expert for expert, _ in matrices) + 1, 2 if name.endswith("gate_up_proj") else 1
            if len(matrices) == experts * places and len({matrix.shape for matrix in matrices.values()}) == 1:
                rows, columns = matrices[0, 0].shape
                zeros[name] = torch.zeros((), dtype=dtype).expand(experts, places * rows, columns)
        return self._others | zeros

    def reader(self, name: str) -> Callable[[tuple[slice, ...]], Tensor] | None:
        """Returns a function that reads a slice of the named parameter, or None if that is not a stack of experts."""
        if (wanted := _layer_and_kind(name)) is None:
            return None
        (matrices,) = (found for stored, found in self._stacked.items() if _layer_and_kind(stored) == wanted)
        return functools.partial(_read, matrices)


def unread_experts(lm: Any, name: str) -> Callable[[tuple[slice, ...]], Tensor] | None:
    """Returns a function that reads a slice of the named parameter from the files, or None if it is already loaded."""
    stored: StoredExperts | None = vars(lm).get("baton_stored_experts")
    return stored.reader(name) if stored else None


def _layer_and_kind(name: str) -> tuple[str, ...] | None:
    match = _STACKED.fullmatch(name)
    return match.groups() if match else None


def _read(matrices: Matrices, slices: tuple[slice, ...]) -> Tensor:
    experts, *within = slices
    places = sorted({place for _, place in matrices})
    stack = [torch.cat([matrices[n, place] for place in places]) for n in range(experts.start, experts.stop)]
    return torch.stack([expert[tuple(within)] for expert in stack])
