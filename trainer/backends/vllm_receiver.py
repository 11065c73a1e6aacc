"""Runs inside each of vLLM's workers, as its worker extension: the one way in for new weights."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from trainer.weights import Assembler, Bucket, Piece, checksum


class WeightReceiver:
    model_runner: Any
    device: torch.device

    def baton_begin_update(self) -> None:
        self._baton_assembler = Assembler(self.device)
        self._baton_missing = set(self._baton_parameters())

    @torch.no_grad()
    def baton_load_bucket(self, file: str, pieces: list[list[Any]]) -> None:
        bucket = Bucket([Piece(*piece) for piece in pieces], np.memmap(Path(file), np.uint8, "c"))
        if tensors := self._baton_assembler.add(bucket):
            self._baton_missing -= set(self.model_runner.get_model().load_weights(tensors))

    def baton_finish_update(self, witnesses: list[str]) -> dict[str, Any]:
        parameters = self._baton_parameters()
        return {
            "missing": sorted(self._baton_missing),
            "checksums": {name: checksum(parameters[name]) for name in witnesses if name in parameters},
        }

    def _baton_parameters(self) -> dict[str, torch.Tensor]:
        return dict(self.model_runner.get_model().named_parameters())
