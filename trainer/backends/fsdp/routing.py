"""Makes an MoE model's routers replay the sampler's choices of experts, and measures how evenly the routers choose.

With router replay (Ma et al., 2025, arXiv:2510.11370), only the choice of experts is replaced. The router still
computes the chosen experts' weights from its own logits, and so gets a gradient.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.backends.hf.moe import routers_in
from trainer.config.schema import AlgorithmConfig
from trainer.types import Sample

OWN_CHOICE = -1
"""The expert index that marks a token whose experts were not recorded. The router chooses that token's experts."""


class Routers:
    """Wraps the layers' routers, to replay recorded choices and to collect outputs for the balancing loss.

    A micro-batch's choices are kept after its forward pass, because gradient checkpointing runs the routers again in
    the backward pass.
    """

    def __init__(
        self, layers: Sequence[nn.Module] | nn.ModuleList, options: AlgorithmConfig, device: torch.device
    ) -> None:
        self.measures_balance = options.balance_coefficient > 0
        self.keys: list[bytes] = []
        """For each sequence, the experts that were recorded for its prompt's tokens, as bytes.

        `SharedPrefixes` computes a prompt once for several sequences only if these keys are equal too, because the
        same tokens give different outputs with different experts.
        """
        self._replays, self._device = options.router_replay, device
        self._recorded: Tensor | None = None
        self._choices: Tensor | None = None
        """The choices to replay on this rank, as [computed tokens, layers, experts per token]."""
        self._outputs: list[tuple[Tensor, ...]] | None = None
        for index, layer in enumerate(layers):
            for router in routers_in(layer):
                router.forward = functools.partial(self._route, index, router, router.forward)

    def prepare(self, samples: Sequence[Sample]) -> "Routers":
        """Lays out the samples' recorded choices as one packed row, for the next forward pass. Returns `self`."""
        recorded = [sample.experts if self._replays else None for sample in samples]
        prompts = zip(recorded, (sample.loss_mask.argmax() - 1 for sample in samples), strict=True)
        self.keys, self._recorded = [b"" if rows is None else rows[:end].tobytes() for rows, end in prompts], None
        if shape := next((rows.shape[1:] for rows in recorded if rows is not None), None):
            starts = np.cumsum([0, *(len(sample.token_ids) for sample in samples)])
            row = np.full((starts[-1], *shape), OWN_CHOICE, np.int16)
            for start, rows in zip(starts, recorded, strict=False):
                if rows is not None:
                    row[start : start + len(rows)] = rows
            self._recorded = torch.from_numpy(row).to(self._device)
        return self

    def begin(self, select: Callable[[Tensor], Tensor], padding: int = 0) -> None:
        """Starts a forward pass.

        The row of recorded choices is first padded by `padding` tokens. `select` then picks from that row the tokens
        that this rank computes.
        """
        self._outputs, self._choices = [] if self.measures_balance else None, None
        if self._recorded is not None:
            self._choices = select(nn.functional.pad(self._recorded, (0, 0, 0, 0, 0, padding), value=OWN_CHOICE))

    def end(self, indices: Tensor) -> tuple[Tensor, ...]:
        """Ends the forward pass, and returns the routers' probabilities and choices for the tokens at `indices`.

        Only the balancing loss needs them. Without that loss, the result is empty.
        """
        outputs, self._outputs = self._outputs, None
        if outputs is None:
            return ()
        probabilities = torch.stack([logits[indices].softmax(-1) for logits, _, _ in outputs], 1)
        return probabilities, torch.stack([choices[indices] for _, _, choices in outputs], 1)

    def _route(self, layer: int, router: nn.Module, forward: Callable[..., Any], *arguments: Any) -> Any:
        if self._choices is None:
            output = forward(*arguments)
        else:
            with _ReplayingTopK(self._choices[:, layer].long(), len(router.get_parameter("weight"))):
                output = forward(*arguments)
        if self._outputs is not None:
            self._outputs.append(output)
        return output


class _ReplayingTopK(TorchFunctionMode):
    """Makes a router's call of `torch.topk` return the given experts.

    Only that call is replaced. So this works for any model family, no matter what its router computes before and after
    the call.
    """

    def __init__(self, choices: Tensor, experts: int) -> None:
        super().__init__()
        self._choices, self._shape, self._is_used = choices, (len(choices), experts), False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is not torch.topk or args[0].shape != self._shape or result[1].shape != self._choices.shape:
            return result
        indices, self._is_used = torch.where(self._choices == OWN_CHOICE, result[1], self._choices), True
        return args[0].gather(1, indices), indices

    def __exit__(self, kind: Any, *rest: Any) -> None:
        super().__exit__(kind, *rest)
        if kind is None and not self._is_used:
            raise ValueError("algorithm.router_replay: this router doesn't choose its experts with torch.topk")


def imbalance(probabilities: Tensor, choices: Tensor, samples: Sequence[Sample]) -> Tensor:
    """Returns the sequence-wise balancing loss of DeepSeek-V3 (arXiv:2412.19437) for each sampled token.

        l_t = mean over the layers of  E * sum_e f_e * p_te

    Here f_e is expert e's share of the choices in the token's response, and p_te is the router's probability of expert
    e for token t. The loss is 1 if the E experts are chosen evenly. `probabilities` is [tokens, layers, E], and
    `choices` is [tokens, layers, experts per token].
    """
    lengths, experts, losses = [sample.sampled_tokens for sample in samples], probabilities.shape[2], []
    for part, chosen in zip(probabilities.split(lengths), choices.split(lengths), strict=True):
        by_layer = chosen.transpose(0, 1).flatten(1)
        counts = torch.zeros(part.shape[1:], device=part.device).scatter_add_(
            1, by_layer, torch.ones_like(by_layer).float()
        )
        losses.append(experts * (part * (counts / by_layer.shape[1])).sum(2).mean(1))
    return torch.cat(losses)
