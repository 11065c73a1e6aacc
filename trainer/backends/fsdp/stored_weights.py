"""Sends weights from disk to the samplers, without a learner.

The controller reads the weights from a checkpoint or from the starting model.
"""

import asyncio
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from trainer.backends.fsdp.dcp import saved_names, stream_shards
from trainer.backends.fsdp.export import buffer_names
from trainer.backends.hf.loading import load_causal_lm
from trainer.backends.hf.lora import add_adapter, sent_weights
from trainer.backends.hf.qat import rounded
from trainer.checkpoint.manifest import WEIGHTS
from trainer.config import Config
from trainer.distributed.weight_buckets import Transport, checksum
from trainer.models.tensor_names import is_vision
from trainer.system.stop import Heartbeat


@dataclass(frozen=True)
class StoredWeights:
    """Weights on disk. The samplers get the same tensors, in the same dtypes, as they would get from a learner."""

    config: Config
    checkpoint: Path | None
    """The checkpoint that holds the weights, or None to send the weights of `model.path`."""
    dtype: str
    heartbeat: Heartbeat

    async def send(self, transports: Mapping[int, Transport]) -> dict[str, int]:
        """Sends the weights, and returns the checksums of the matrices of the first, middle and last layer."""
        return await asyncio.to_thread(self._send, transports[0])

    @torch.no_grad()
    def _send(self, transport: Transport) -> dict[str, int]:
        names, tensors = self._read_checkpoint(self.checkpoint) if self.checkpoint else self._read_model()
        layers = sorted({_layer(name) for name in names} - {-1}) or [-1]
        checked, checksums = {layers[0], layers[len(layers) // 2], layers[-1]}, {}

        def sent() -> Iterator[tuple[str, Tensor]]:
            for name, stored in tensors:
                tensor = rounded(name, stored) if self.config.model.qat else stored
                if tensor.ndim > 1 and _layer(name) in checked:
                    checksums[name] = checksum(tensor)
                self.heartbeat.beat()
                yield name, tensor

        transport.send(sent(), torch.device("cpu"))
        return checksums

    def _read_checkpoint(self, folder: Path) -> tuple[set[str], Iterator[tuple[str, Tensor]]]:
        model, dtype = self.config.model, getattr(torch, self.dtype)
        buffers = set() if model.lora.rank else buffer_names(folder, model.trust_remote_code)
        tensors = stream_shards(folder / WEIGHTS)
        cast = ((name, tensor if name in buffers else tensor.to(dtype)) for name, tensor in tensors)
        if not model.vision or model.train_vision or model.lora.rank:
            return saved_names(folder / WEIGHTS), cast
        # A frozen vision tower is not among the checkpoint's trained weights, so it is read from the starting model.
        tower = ((name, tensor) for name, tensor in self._read_model()[1] if is_vision(name))
        return saved_names(folder / WEIGHTS), itertools.chain(cast, tower)

    def _read_model(self) -> tuple[set[str], Iterator[tuple[str, Tensor]]]:
        dtype = getattr(torch, self.dtype)
        lm = load_causal_lm(self.config.model.model_copy(update={"packing": False}), dtype)
        add_adapter(lm, self.config, torch.float32)
        weights = sent_weights(lm)
        return set(weights), (
            (name, tensor.detach().to(dtype) if isinstance(tensor, torch.nn.Parameter) else tensor)
            for name, tensor in weights.items()
        )


def _layer(name: str) -> int:
    """Returns the index of the layer that a weight belongs to, or -1 for a weight outside the layers."""
    # A vision tower's layers don't count. An engine may shard or fuse their weights in its own way, so their checksums
    # can't be compared.
    match = None if re.search("vis(ual|ion)|projector|connector", name) else re.search(r"\.(\d+)\.", name)
    return int(match[1]) if match else -1
