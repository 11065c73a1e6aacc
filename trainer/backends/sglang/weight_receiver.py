"""Loads new weights inside each of SGLang's workers, and checks that SGLang's model has taken all of them.

SGLang calls `receive` as a custom weight loader. SGLang's models skip unknown names without an error, and don't say
what they have loaded. So the parameters are filled with NaN before an update, and no NaN may be left afterwards.
"""

import pickle
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from trainer.backends.hf.lora import write_adapter
from trainer.distributed.weight_buckets import Assembler, Bucket, checksum
from trainer.errors import RunError
from trainer.models.lora import Adapter


@torch.no_grad()
def receive(model: Any, named_tensors: Sequence[tuple[str, Tensor]]) -> None:
    """Calls a method of `WeightReceiver`. The sampler has pickled its name and arguments into the first tensor.

    The result or the error is written to a file, because a weight loader can't return a value, and an exception would
    kill the engine.
    """
    from sglang.srt.runtime_context import get_parallel

    method, arguments, reports = pickle.loads(named_tensors[0][1].cpu().numpy().tobytes())
    workers, result = get_parallel().tp_group, None
    try:
        if method == "begin":
            vars(model)["baton_receiver"] = WeightReceiver(model, workers, *arguments)
        else:
            result = getattr(model.baton_receiver, method)(*arguments)
    except RunError as error:
        result = error
    except Exception as error:  # noqa: BLE001 (the sampler raises it)
        result = RunError(f"SGLang failed to load the weights: {error}\n{traceback.format_exc()}")
    reports[workers.rank_in_group].write_bytes(pickle.dumps(result))


class WeightReceiver:
    """Receives one update in one worker: either all the weights, or the LoRA adapter."""

    def __init__(self, model: Any, workers: Any, adapter: Adapter | None) -> None:
        self._model, self._workers, self._adapter = model, workers, adapter
        self._assembler = Assembler(next(model.parameters()).device)
        self._adapter_weights: dict[str, Tensor] = {}
        for parameter in () if adapter else model.parameters():
            parameter.fill_(torch.nan)

    def load(self, bucket: Bucket) -> None:
        """Loads a bucket. The first tensor-parallel rank receives its bytes, and broadcasts them."""
        device = self._assembler.device
        if self._workers.is_first_rank:
            data = bucket.payload.receive(bucket.size, device).to(device)
        else:
            data = torch.empty(bucket.size, dtype=torch.uint8, device=device)
        weights = self._assembler.add(bucket.chunks, self._workers.broadcast(data))
        if self._adapter:
            self._adapter_weights |= {name: tensor.cpu() for name, tensor in weights}
            return
        with _Reads() as reads:
            self._model.load_weights(iter(weights))
        if ignored := [name for name, tensor in weights if tensor.untyped_storage().data_ptr() not in reads.sources]:
            raise RunError(f"SGLang's model has no place for {ignored[0]}; use another rollout.engine")

    def finish(self, checked_names: Sequence[str], adapter_folder: Path) -> dict[str, int]:
        """Checks that the update is complete, and returns the checksums of this worker's shards of the named weights.

        With LoRA, the checksums are of the adapter's weights. The adapter is also written to `adapter_folder`, from
        which SGLang then loads it.
        """
        held = self._adapter_weights or dict(self._model.named_parameters())
        if self._adapter:
            # A complete adapter has an A and a B matrix for each target module in each layer. `names` has one entry for
            # each target module.
            names = {name.partition(".layers.")[2].partition(".")[2].replace("lora_B", "lora_A") for name in held}
            if (count := 2 * len(names) * self._model.config.num_hidden_layers) != len(held):
                raise RunError(f"the update brought {len(held)} of the adapter's {count} weights")
            if self._workers.is_first_rank:
                write_adapter(adapter_folder, self._adapter, held)
        elif missing := [name for name, parameter in held.items() if parameter.isnan().any()]:
            raise RunError(f"the update left {len(missing)} of SGLang's weights unset, such as {missing[0]}")
        return {name: checksum(held[name]) for name in checked_names if name in held}


class _Reads(TorchDispatchMode):
    """Records the storage of each tensor that a torch operation reads, to reveal the weights that the model ignored.

    Taking a view doesn't count as reading.
    """

    def __init__(self) -> None:
        super().__init__()
        self.sources: set[int] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.sources.update(
            it.untyped_storage().data_ptr() for it in args if isinstance(it, Tensor) and not function.is_view
        )
        return function(*args, **(kwargs or {}))
