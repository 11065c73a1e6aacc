"""Runs inside each of vLLM's workers, as its worker extension: the one way in for new weights."""

import pickle
from typing import Any

import torch
from vllm.distributed.parallel_state import get_tp_group

from hardware import PLATFORMS
from trainer.weights import Assembler, Bucket, checksum


class WeightReceiver:
    model_runner: Any
    device: torch.device

    def baton_begin_update(self) -> None:
        PLATFORMS[self.device.type].mend_vllm(self.model_runner)
        self._baton_assembler = Assembler(self.device)
        self._baton_missing = set(self._baton_parameters())

    @torch.no_grad()
    def baton_load_bucket(self, pickled: bytes) -> None:
        """A replica's first worker takes the bucket, and passes it on to the others."""
        bucket: Bucket = pickle.loads(pickled)
        workers = get_tp_group()
        if workers.is_first_rank:
            data = bucket.cargo.unload(bucket.size, self.device).to(self.device)
        else:
            data = torch.empty(bucket.size, dtype=torch.uint8, device=self.device)
        if tensors := self._baton_assembler.add(bucket.pieces, workers.broadcast(data)):
            self._baton_missing -= set(self.model_runner.get_model().load_weights(tensors))

    def baton_finish_update(self, witnesses: list[str]) -> dict[str, Any]:
        parameters = self._baton_parameters()
        return {
            "missing": sorted(self._baton_missing),
            "checksums": {name: checksum(parameters[name]) for name in witnesses if name in parameters},
        }

    def _baton_parameters(self) -> dict[str, torch.Tensor]:
        return dict(self.model_runner.get_model().named_parameters())
