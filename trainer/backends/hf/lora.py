"""Adds, disables and writes LoRA adapters. peft is slow to import, so it is imported only where it is used."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.backends.hf.loading import frozen_tower_names, has_towers, named_weights
from trainer.config import Config
from trainer.config.schema import ModelConfig
from trainer.errors import BadInput
from trainer.models.lora import Adapter
from trainer.seeds import derive_seed


def add_adapter(lm: Any, config: Config, dtype: torch.dtype = torch.float32) -> None:
    """If the config asks for LoRA, adds the adapter to the model and freezes all other weights.

    Every rank gets the same initial adapter. Its B matrices are zero, so the model's outputs don't change yet.
    """
    if (adapter := Adapter.of(config.model)) is None:
        return
    import peft

    settings = adapter.peft_settings(has_towers(lm))
    # GPT-2's `Conv1D` stores its weight transposed.
    is_transposed = any(isinstance(module, Conv1D) for module in lm.modules())
    peft.inject_adapter_in_model(peft.LoraConfig(**settings, fan_in_fan_out=is_transposed), lm)
    for name, weight in changing_weights(lm).items():
        weight.data = torch.zeros_like(weight, dtype=dtype)
        if name.endswith("lora_A.weight"):
            # This is peft's initialization, with a seeded generator in place of the global one.
            bound, rng = weight.shape[1] ** -0.5, torch.Generator().manual_seed(derive_seed(config.seed, name))
            weight.data.uniform_(-bound, bound, generator=rng)
    lm.eval()


def changing_weights(lm: nn.Module) -> dict[str, Tensor]:
    """Returns the weights that a checkpoint saves: those of `sent_weights`, without a frozen vision tower."""
    frozen = frozen_tower_names(lm)
    return {name: tensor for name, tensor in sent_weights(lm).items() if name not in frozen}


def sent_weights(lm: nn.Module) -> dict[str, Tensor]:
    """Returns the weights to send to samplers: only the adapter if the model has one, or else all the weights.

    Without an adapter, even a frozen vision tower is sent, because a sampler loses its weights when it sleeps.
    """
    weights = named_weights(lm)
    adapter = {name.replace(".default.", "."): tensor for name, tensor in weights.items() if ".lora_" in name}
    return adapter or weights


@contextlib.contextmanager
def adapter_off(lm: nn.Module) -> Iterator[None]:
    """Disables the adapter inside the block, so that the model gives the base model's outputs."""
    from peft.tuners.lora import LoraLayer

    layers = [module for module in lm.modules() if isinstance(module, LoraLayer)]
    assert layers
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


@contextlib.contextmanager
def requiring_adapter_use(lm: nn.Module, model: ModelConfig) -> Iterator[None]:
    """Raises `BadInput` unless the forward passes inside the `with` block call each of the adapter's targets.

    Some models read a module's weight directly, without calling the module. An adapter on that module would then have
    no effect.
    """
    adapter = Adapter.of(model)
    unused = set(adapter.targets if adapter else ())
    with contextlib.ExitStack() as hooks:
        for path, module in lm.named_modules():
            if (name := path.rpartition(".")[2]) in unused and hasattr(module, "lora_A"):
                hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: unused.discard(name)))
        yield
    if adapter and unused:
        raise BadInput(
            f"model.lora.targets: the model never calls a module named {' or '.join(sorted(unused))}, so it would "
            f"ignore that adapter; set it to [{', '.join(name for name in adapter.targets if name not in unused)}]"
        )


def write_adapter(folder: Path, adapter: Adapter, weights: Mapping[str, Tensor], base: str | None = None) -> None:
    """Writes an adapter in PEFT's format. `weights` has the names that `changing_weights` returns."""
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base}
    settings |= adapter.peft_settings(has_towers=any(re.search("(language|text)_model", name) for name in weights))
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n")
    tensors = {f"base_model.model.{name}": tensor for name, tensor in weights.items()}
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
