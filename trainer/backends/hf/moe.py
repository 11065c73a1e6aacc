"""Finds the expert modules of a mixture-of-experts (MoE) model, and measures their load balance."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def experts_in(model: nn.Module) -> list[nn.Module]:
    """Returns the `experts` module of each MoE layer. Most models call it with hidden states and expert indices."""
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def routers_in(model: nn.Module) -> list[nn.Module]:
    """Returns the router of each MoE layer. The model's type must be in `EXPERT_TYPES` (`models/parallelism.py`).

    A router returns three tensors: the logits [tokens, experts], the weights of each token's chosen experts, and the
    indices of those experts.
    """
    blocks = (dict(module.named_children()) for module in model.modules())
    return [block["router"] if "router" in block else block["gate"] for block in blocks if "experts" in block]


def has_separate_experts(model: nn.Module) -> bool:
    """Returns whether any layer has a separate module for each expert, instead of one stacked tensor.

    A separate expert gets no gradient if no token is routed to it.
    """
    return not all(map(_is_stacked, experts_in(model)))


def _is_stacked(experts: nn.Module) -> bool:
    return any(weight.ndim == 3 for weight in experts.parameters())


class ExpertLoad:
    """Counts the tokens that are routed to each expert. It counts only experts that are stacked in one tensor."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = list(filter(_is_stacked, experts_in(model)))
        self._counts: dict[int, Tensor] = {}

    def clear(self) -> None:
        self._counts.clear()

    @contextlib.contextmanager
    def counting(self, tokens: int) -> Iterator[None]:
        """Counts the experts chosen in the forward pass that runs inside the `with` block.

        Only the first `tokens` tokens are counted, since later tokens are padding.

        Gradient checkpointing recomputes a layer only after the `with` block has ended, so no token is counted twice.
        """
        with contextlib.ExitStack() as hooks:
            for index, layer in enumerate(self._layers):
                count = functools.partial(self._count, index, tokens)
                hooks.enter_context(layer.register_forward_pre_hook(count))
            yield

    def _count(self, index: int, tokens: int, layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        if len(arguments) < 2 or not _are_choices(arguments[1]):
            # Some models don't pass the router's choices to their experts. In Llama 4, for example, every expert runs
            # on every token.
            return
        choices = arguments[1][:tokens].flatten()
        if index not in self._counts:
            experts = next(len(weight) for weight in layer.parameters() if weight.ndim == 3)
            self._counts[index] = choices.new_zeros(experts, dtype=torch.int32)
        self._counts[index].index_add_(0, choices, torch.ones_like(choices, dtype=torch.int32))

    def metrics(self) -> dict[str, float]:
        """Returns the load metrics of the tokens that all ranks have counted since `clear`.

        Every rank must call this, but only rank 0 gets the metrics.
        """
        if not self._counts:
            return {}
        counts = torch.stack(list(self._counts.values())).cpu().double()
        dist.all_reduce(counts)
        # For each layer, the load of its busiest expert divided by the mean load.
        busiest = counts.amax(1) / counts.mean(1)
        loads = {"max": busiest.max(), "mean_max": busiest.mean(), "idle": (counts == 0).double().mean()}
        return {} if dist.get_rank() else {f"actor/expert_load/{name}": float(value) for name, value in loads.items()}


def _are_choices(argument: Any) -> bool:
    """Returns whether an argument holds the indices of each token's experts, as [tokens, experts per token]."""
    return isinstance(argument, Tensor) and argument.ndim == 2 and not argument.is_floating_point()
