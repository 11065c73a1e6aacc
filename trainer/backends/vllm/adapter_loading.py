"""Loads an update of a LoRA adapter into the model of one vLLM worker."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from hardware.vllm_support import VllmSupport
from trainer.backends.hf.lora import write_adapter
from trainer.backends.vllm.weight_names import renamed
from trainer.distributed.weight_buckets import Weights, checksum
from trainer.models.lora import Adapter

ADAPTER_ID = 1
_FUSED, _HALVES = "gate_up_proj", ["gate_proj", "up_proj"]


def adapter_request(folder: str = "in-memory") -> Any:
    """Returns the `LoRARequest` that names the policy's adapter.

    A worker reads `folder` only if it doesn't hold the adapter. The default folder doesn't exist, so a worker that
    lacks the adapter raises an error.
    """
    from vllm.lora.request import LoRARequest

    return LoRARequest(lora_name="policy", lora_int_id=ADAPTER_ID, lora_path=folder)


def build_experts_without_lora() -> None:
    """Makes vLLM use its plain MoE kernel even if LoRA is enabled, since Baton never puts an adapter on experts."""
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    complete = FusedMoEConfig.__post_init__

    def complete_without_lora(config: Any) -> None:
        config.is_lora_enabled = False
        complete(config)

    FusedMoEConfig.__post_init__ = complete_without_lora


class AdapterUpdate:
    """Replaces the LoRA adapter, which vLLM applies on top of the base model.

    The adapter is not merged, because in bf16 most of a small update would be rounded away.
    """

    def __init__(self, adapter: Adapter, worker: Any, model: Any, support: VllmSupport) -> None:
        self._adapter, self._worker, self._model = adapter, worker, model
        self._weights: dict[str, Tensor] = {}
        # GLM-4 has a single `gate_up_proj`, but vLLM accepts only separate adapters for `gate_proj` and `up_proj`.
        self._splits_mlp = _FUSED in adapter.targets and model.packed_modules_mapping.get(_FUSED) == _HALVES
        if self._splits_mlp:
            self._adapter = replace(adapter, targets=[*(name for name in adapter.targets if name != _FUSED), *_HALVES])

    def load(self, weights: Weights) -> None:
        for name, tensor in weights:
            if self._splits_mlp and f".{_FUSED}." in name:
                parts = tensor.chunk(2) if ".lora_B." in name else (tensor, tensor)
                halves = zip(_HALVES, parts, strict=True)
                self._weights |= {name.replace(_FUSED, half): part.to("cpu", copy=True) for half, part in halves}
            else:
                self._weights[name] = tensor.cpu()

    def finish(self) -> list[str]:
        """Installs the adapter if it is complete, and returns the names of the weights that did not arrive.

        Raises `ValueError` if one of the weights has no buffer in vLLM, because vLLM would silently skip it.
        """
        expected = {name.replace("lora_A", f"lora_{half}") for name in self._lora_a_buffers() for half in "AB"}
        arrived = {renamed(self._model, name) for name in self._weights}
        if ignored := sorted(arrived - expected):
            raise ValueError(
                f"vLLM would ignore {len(ignored)} of the adapter's weights, such as {ignored[0]}; "
                "leave that layer out of model.lora.targets, or set rollout.engine=torch"
            )
        if missing := sorted(expected - arrived):
            return missing
        # The adapter is loaded from a temporary folder, because no other way works in all versions of vLLM. vLLM keeps
        # a copy, so the folder can be deleted.
        with tempfile.TemporaryDirectory() as folder:
            write_adapter(Path(folder), self._adapter, self._weights)
            self._worker.remove_lora(ADAPTER_ID)
            self._worker.add_lora(adapter_request(folder))
        return []

    def checksums(self, checked_names: Sequence[str]) -> dict[str, int]:
        """Returns the checksums of the adapter's matrices.

        For `lora_A`, the checksum is of the buffer that vLLM's kernels use. For `lora_B`, it is of the tensor that
        arrived, because vLLM scales its own copy.
        """
        buffers = self._lora_a_buffers()
        return {
            name: checksum(buffers.get(renamed(self._model, name), self._weights[name]))
            for name in checked_names
            if name in self._weights
        }

    def _lora_a_buffers(self) -> dict[str, Tensor]:
        """Returns the buffers in which vLLM stores the `lora_A` matrices, keyed by vLLM's name for each matrix.

        vLLM fuses some LoRA targets, such as the query, key and value projections, into one module. That module has a
        buffer for each slice of its output. Each target has one slice, except that the first target may have several,
        as `in_proj_qkv` of a gated delta net does. Extra slices at the start would shift a positive index, so the
        buffers are indexed from the end.
        """
        buffers = {}
        for name, module in self._model.named_modules():
            if not hasattr(module, "lora_a_stacked"):
                continue
            parent, _, leaf = name.rpartition(".")
            own_parts = getattr(module.base_layer, "lora_packed_modules", None)
            parts = own_parts or self._model.packed_modules_mapping.get(leaf, [leaf])
            for index, part in enumerate(parts, -len(parts)):
                if part in self._adapter.targets:
                    buffers[f"{parent}.{part}.lora_A.weight"] = module.lora_a_stacked[index]
        return buffers
