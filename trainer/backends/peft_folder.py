"""Writes an adapter in PEFT's format, which peft and vLLM read."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from trainer.adapter import Adapter


def write_adapter(folder: Path, adapter: Adapter, weights: Mapping[str, Tensor], base: str | None = None) -> None:
    """In PEFT's format. The weights have the names that `changing_weights` gives."""
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base}
    (folder / "adapter_config.json").write_text(json.dumps(settings | adapter.peft_settings(), indent=2) + "\n")
    tensors = {f"base_model.model.{name}": tensor for name, tensor in weights.items()}
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
