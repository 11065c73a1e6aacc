"""Checks at start-up that a model's own forward pass is causal and computes gradients, as training requires."""

import contextlib
import functools
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer.backends.fsdp.general_model import GeneralPolicy

TOLERANCE = {"float32": 1e-4, "bfloat16": 0.03}
"""The limit, by dtype, on the relative change of an output when only later tokens change."""
TRIALS, PREFIX_TOKENS, PROBE_TOKENS = 3, 3, 12


def general_path_error(policy: GeneralPolicy) -> str | None:
    """Returns why the model can't be trained through its own forward pass, or None if it can."""
    # In bf16, later tokens can change how earlier ones are rounded, and that can change a router's choice. A single
    # trial may therefore fail by chance, so the smallest change of several trials is used.
    change = min(_change_from_later_tokens(policy, seed) for seed in range(TRIALS))
    if change > TOLERANCE[policy.platform.compute_dtype]:
        return f"it is not causal: its outputs change by {change:.2%} when only later tokens change"
    if names := _inference_only_modules(policy):
        return (
            f"its code runs {names[0]} without gradients after `model.eval()`, which Baton calls to keep dropout off. "
            "If this model type is built into transformers, set model.trust_remote_code to false"
        )
    return None


def _probe(policy: GeneralPolicy, seed: int) -> Any:
    """Returns two random sequences that have the same first `PREFIX_TOKENS` tokens."""
    vocabulary = policy.lm.get_input_embeddings().weight.shape[0]
    pair = np.random.default_rng(seed).integers(0, vocabulary, (2, PROBE_TOKENS), dtype=np.int32)
    pair[1, :PREFIX_TOKENS] = pair[0, :PREFIX_TOKENS]
    return pair


@torch.no_grad()
def _change_from_later_tokens(policy: GeneralPolicy, seed: int) -> float:
    mask = np.isin(np.arange(PROBE_TOKENS), range(1, PREFIX_TOKENS + 1))
    first, second = (policy.probe(sequence, mask).double() for sequence in _probe(policy, seed))
    # Some models ban a token with a hugely negative logit. Such logits would dominate the norm, so they are left out.
    is_used = first > -1e4
    return float((first - second)[is_used].norm() / first[is_used].norm().clamp(min=1e-12))


def _inference_only_modules(policy: GeneralPolicy) -> list[str]:
    """Returns the modules that run without gradients in eval mode, but not in training mode.

    Custom code for mixtures of experts often has such modules. A module that runs without gradients in both modes, such
    as the indexer of sparse attention, does so by design and is not returned.
    """
    if not any(weight.requires_grad for weight in policy.parameters()):
        return []
    if not (names := _run_without_gradients(policy)):
        return []
    try:
        return sorted(names - _run_without_gradients(policy.train()))
    except Exception:  # noqa: BLE001 (in training mode, inference-only code may raise any error)
        return sorted(names)
    finally:
        policy.eval()


def _run_without_gradients(policy: GeneralPolicy) -> set[str]:
    """Runs a forward pass, and returns the names of the modules with weights that were called under `no_grad`."""
    names: set[str] = set()

    def record(name: str, module: nn.Module, inputs: Any) -> None:
        if not torch.is_grad_enabled():
            names.add(name)

    with contextlib.ExitStack() as hooks:
        for name, module in policy.lm.named_modules():
            if next(module.parameters(recurse=False), None) is not None:
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(record, name)))
        policy.probe(_probe(policy, 0)[0], np.arange(PROBE_TOKENS) > 0)
    return names
