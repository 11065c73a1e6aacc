"""Converts the learner's weights from transformers' names and layouts to the ones that vLLM's models use."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from trainer.distributed.weight_buckets import Weights
from trainer.models.parallelism import TYPES_STORED_STACKED

_STACKED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
_EXPERT_PARAMETERS = {"gate_up_proj": "w13_weight", "down_proj": "w2_weight"}


def as_in_files(model_type: str, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights as they are named and laid out in the model's files, since every vLLM version reads that.

    Most files have one matrix for each expert and projection, and transformers stacks those matrices when it loads
    them. So this function splits the stacks again.
    """
    for name, tensor in weights:
        match = _STACKED_EXPERTS.fullmatch(name := _name_in_files(model_type, name))
        if not match or model_type in TYPES_STORED_STACKED:
            yield name, tensor
            continue
        gate, up, down = ("w1", "w3", "w2") if model_type == "mixtral" else ("gate_proj", "up_proj", "down_proj")
        parts = (gate, up) if match[2] == "gate_up_proj" else (down,)
        for index, expert in enumerate(tensor):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                yield f"{match[1]}.{index}.{part}.weight", matrix


def worker_experts(name: str, stacked: Tensor, parameter: Tensor, rank: int, workers: int) -> Tensor | None:
    """Returns one vLLM worker's part of a stack of experts.

    Returns None if `name` is not a stack of experts, or if vLLM has padded `parameter` so that the part doesn't fit it.

    Under expert parallelism a worker holds only some of the experts, and `stacked` may already contain only those
    experts. Under tensor parallelism a worker holds a slice of each expert's intermediate dimension.
    """
    if not (match := _STACKED_EXPERTS.fullmatch(name)):
        return None
    if len(stacked) > len(parameter):
        stacked = stacked.chunk(workers)[rank]
    elif stacked.shape != parameter.shape and match[2] == "gate_up_proj":
        stacked = torch.cat([half.chunk(workers, 1)[rank] for half in stacked.chunk(2, 1)], 1)
    elif stacked.shape != parameter.shape:
        stacked = stacked.chunk(workers, 2)[rank]
    return stacked if stacked.shape == parameter.shape else None


def parameter_name(model: Any, model_type: str, name: str) -> str:
    """Converts the name of a learner's weight to the key of its vLLM parameter in `parameters_by_name`.

    If vLLM fuses the weight with others, as it does `q_proj`, the returned name matches no parameter.
    """
    name = _name_in_files(model_type, name)
    if match := _STACKED_EXPERTS.fullmatch(name):
        name = f"{match[1]}.{_EXPERT_PARAMETERS[match[2]]}"
    return renamed(model, name)


def parameters_by_name(model: Any) -> dict[str, Tensor]:
    """Returns the model's parameters by name.

    Newer versions of vLLM nest the experts in a module `routed_experts`, which is left out of the names.
    """
    return {name.replace(".routed_experts.", "."): parameter for name, parameter in model.named_parameters()}


def renamed(model: Any, name: str) -> str:
    """Applies the renaming that vLLM's model declares, such as `model.language_model` to `language_model.model`."""
    if (mapper := getattr(model, "hf_to_vllm_mapper", None)) is None:
        return name
    if hasattr(mapper, "get_rename_mapper"):
        # In newer versions of vLLM, the full mapper also maps `q_proj` to the fused `qkv_proj`. To avoid that, use the
        # part of the mapper that only renames.
        mapper = mapper.get_rename_mapper()
    return next(iter(mapper.apply_list([name])), name)


def _name_in_files(model_type: str, name: str) -> str:
    return name.replace(".mlp.", ".block_sparse_moe.") if model_type == "mixtral" else name
