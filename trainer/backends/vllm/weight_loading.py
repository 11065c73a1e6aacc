"""Loads an update of all weights into the model of one vLLM worker."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from hardware.vllm_support import VllmSupport
from trainer.backends.vllm.weight_names import as_in_files, parameter_name, parameters_by_name, worker_experts
from trainer.distributed.weight_buckets import Weights, checksum
from trainer.models.parallelism import TYPES_STORED_STACKED
from trainer.models.tensor_names import in_nested_tower


class Update(Protocol):
    """One weight update in progress, inside a vLLM worker."""

    def load(self, weights: Weights) -> None:
        """Loads some of the update's tensors. Each is a whole tensor, under its Hugging Face name."""

    def finish(self) -> list[str]:
        """Makes the model ready to run. Returns the names of the weights that did not arrive."""

    def checksums(self, checked_names: Sequence[str]) -> dict[str, int]:
        """Returns the checksum of this worker's shard of each named weight. Unknown names are skipped."""


class ModelUpdate:
    """Replaces all of the model's weights, through vLLM's own weight loaders."""

    def __init__(self, worker: Any, model: Any, support: VllmSupport) -> None:
        self._model, self._model_type = model, worker.model_config.hf_text_config.model_type
        self._loaded: set[str] = set()
        self._sent_dtypes: dict[str, torch.dtype] = {}
        self._nests_tower = hasattr(getattr(model, "vision_tower", None), "vision_model")
        self._experts: dict[str, torch.Tensor] = {}
        """vLLM's parameters that hold stacked experts, by name.

        All of a layer's experts are copied into such a parameter at once, whereas vLLM's loaders would take one expert
        at a time.
        """
        self._place = worker.rank, worker.parallel_config.tensor_parallel_size
        """This worker's rank, and the number of tensor-parallel workers."""
        self._loading = contextlib.ExitStack()
        self._open(worker, support)

    def _open(self, worker: Any, support: VllmSupport) -> None:
        """Puts the experts' weights in the layout that vLLM's loaders expect. Closing `_loading` undoes this."""
        for layer in self._model.modules():
            if "w13_weight" in layer._parameters:
                self._loading.enter_context(support.loading_experts(layer))
        if self._model_type not in TYPES_STORED_STACKED:
            self._experts = {name: it for name, it in parameters_by_name(self._model).items() if ".experts." in name}

    def load(self, weights: Weights) -> None:
        weights = [(in_nested_tower(name) if self._nests_tower else name, tensor) for name, tensor in weights]
        self._sent_dtypes |= {name: tensor.dtype for name, tensor in weights}
        if others := [(name, tensor) for name, tensor in weights if not self._copy_experts(name, tensor)]:
            self._loaded |= set(self._model.load_weights(as_in_files(self._model_type, others)))

    def _copy_experts(self, name: str, stacked: torch.Tensor) -> bool:
        """Copies this worker's part of a stack of experts straight into its parameter. Returns whether it did."""
        parameter = (
            self._experts.get(parameter_name(self._model, self._model_type, name)) if stacked.ndim == 3 else None
        )
        if parameter is None or (part := worker_experts(name, stacked, parameter, *self._place)) is None:
            return False
        parameter.copy_(part)
        self._loaded |= {own for own, other in self._model.named_parameters() if other is parameter}
        return True

    def finish(self) -> list[str]:
        self._loading.close()
        _refresh_sinks(self._model)
        # A parameter may have several names, and vLLM reports any one of them.
        every_name = self._model.named_parameters(remove_duplicate=False)
        loaded = {id(parameter) for name, parameter in every_name if name in self._loaded}
        return sorted(name for name, parameter in self._model.named_parameters() if id(parameter) not in loaded)

    def checksums(self, checked_names: Sequence[str]) -> dict[str, int]:
        """Returns the checksums of the named weights.

        Each weight is first cast back to the dtype in which it was sent, since vLLM keeps some routers in float32.
        """
        parameters = parameters_by_name(self._model)
        held = {name: parameters.get(parameter_name(self._model, self._model_type, name)) for name in checked_names}
        return {
            name: checksum(parameter.to(self._sent_dtypes.get(name, parameter.dtype)))
            for name, parameter in held.items()
            if parameter is not None
        }


class QuantizingUpdate(ModelUpdate):
    """Replaces the weights of a model that vLLM quantizes as it loads them.

    vLLM collects each layer's weights in the learner's precision, quantizes them as it does at start-up, and copies the
    result to where its kernels read it.
    """

    def _open(self, worker: Any, support: VllmSupport) -> None:
        from vllm.config.vllm import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

        self._configured = functools.partial(set_current_vllm_config, worker.vllm_config)
        self._arrived: dict[str, int] = {}
        self._loading.callback(finalize_layerwise_reload, self._model, worker.model_config)
        with self._configured():
            initialize_layerwise_reload(self._model)

    def load(self, weights: Weights) -> None:
        weights = list(weights)
        self._arrived |= {name: checksum(tensor) for name, tensor in weights if tensor.ndim > 1}
        with self._configured():
            super().load(weights)

    def finish(self) -> list[str]:
        with self._configured():
            # The quantization scales are never sent, since vLLM computes them from the weights. So they don't count as
            # missing.
            return [name for name in super().finish() if not name.endswith(("_scale", "_scale_inv"))]

    def checksums(self, checked_names: Sequence[str]) -> dict[str, int]:
        """Returns the checksums of the weights as they arrived, since vLLM keeps no exact copy."""
        return {name: self._arrived[name] for name in checked_names if name in self._arrived}


def _refresh_sinks(model: Any) -> None:
    """Updates the float32 copy of the attention sinks.

    FlashInfer's kernels read that copy, which is otherwise made only at start-up.
    """
    for layer in model.modules():
        if "sinks" in layer._parameters:
            layer.attn.impl.sinks.copy_(layer.sinks)
