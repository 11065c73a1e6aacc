"""The start-up check that a model gives the same outputs on packed rows as in its own forward pass.

The check runs on the real weights in the real precision, and catches problems that the model's config doesn't show. In
bf16, the log-probs of two correct implementations drift apart with depth. They drift further where rounding changes a
router's choice of expert. So the check compares one layer at a time. In the packed pass, each layer's input is replaced
by that layer's input from the model's own pass. The layer's two outputs then differ by only one layer's rounding.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.backends.fsdp.packed_model import PackedPolicy
from trainer.backends.hf.causal_lm import Attend

TOLERANCE = {"float32": 1e-3, "bfloat16": 0.03}
"""The limit, by dtype, on the relative error of a layer's output and on the gap between log-probs."""
GROUP_TOKENS = 16
"""The number of tokens in a group. A group fails the check only if most of its tokens are wrong.

A packing bug affects every token of a group. Rounding can make a router pick a different expert, but that affects only
single tokens, and must not fail the check.
"""
SHORT_TOKENS = 4
LONG_TOKENS_ON_CPU, LONG_TOKENS_ON_ACCELERATOR = 256, 8192


@dataclass(frozen=True)
class Comparison:
    """How a packed row differs from the model's own forward pass."""

    layer_error: float
    """The largest relative error of a layer's output, over all layers and all groups of `GROUP_TOKENS` tokens.

    A group's error is the 25th percentile of its tokens' errors.
    """
    log_prob_gap: float
    """The median gap between log-probs, over the last tokens of the sequences."""
    has_same_windows: bool
    """Whether packed attention uses the same sliding window in each layer as the model's own attention mask does.

    The windows are compared directly, because a long window that is off by a few tokens barely changes the outputs.
    """


def packing_error(policy: PackedPolicy, max_sequence_tokens: int) -> str | None:
    """Returns why the model can't be trained on packed rows, or None if it can."""
    tolerance = TOLERANCE[policy.platform.compute_dtype]
    length = _long_sequence_tokens(policy, max_sequence_tokens)
    try:
        long = compare_with_own_forward(policy, 1, length)
    except NotImplementedError as error:
        return str(error)
    if not long.has_same_windows:
        return (
            f"its attention has a window of fewer than {length} tokens, but its layers don't pass that window to the "
            "attention function. On packed rows, its outputs would differ from those of its own forward pass"
        )
    if not long.layer_error <= tolerance:
        return f"when packed, its layers' outputs differ from those of its own forward pass by {long.layer_error:.1%}"
    if not long.log_prob_gap <= tolerance:
        return f"when packed, its log-probs differ from those of its own forward pass by {long.log_prob_gap:.2g}"
    # A leak between sequences shows most in the first tokens of a sequence, so these sequences are short.
    if not compare_with_own_forward(policy, GROUP_TOKENS, SHORT_TOKENS).layer_error <= tolerance:
        return "sequences that are packed together affect each other"
    return None


@torch.no_grad()
def compare_with_own_forward(policy: PackedPolicy, sequences: int, length: int) -> Comparison:
    """Runs random sequences as a batch through the model's own forward pass, and then as one packed row."""
    vocabulary, scored = policy.lm.get_input_embeddings().weight.shape[0], min(length - 1, GROUP_TOKENS)
    token_ids = np.random.default_rng(0).integers(0, vocabulary, (sequences, length), dtype=np.int32)
    expected: deque[Tensor] = deque()
    errors: list[Tensor] = []
    own_windows: list[int] = []

    def record(output: Tensor, mask: Any) -> Tensor:
        if isinstance(mask, Tensor) and mask.ndim == 4:
            # The mask is 0 where attention is allowed. The window is the number of tokens that the last token sees.
            last_row = mask[..., -1, :length]
            own_windows.append(int((last_row == 0).sum(-1).max()))
        expected.append(output.to("cpu", copy=True))
        return output

    def compare(output: Tensor, mask: Any) -> Tensor:
        reference = expected.popleft().to(output.device)
        difference = output.reshape(reference.shape).float() - reference.float()
        relative = difference.norm(dim=-1) / reference.float().norm(dim=-1).clamp(min=1e-12)
        # A group is the same position in all the short sequences, or neighbouring positions in the one long sequence.
        by_position = relative.cpu().transpose(0, 1).flatten().flip(0)
        errors.extend(group.quantile(0.25, interpolation="lower") for group in by_position.split(GROUP_TOKENS))
        return reference.reshape(output.shape)

    with _replacing_layer_outputs(policy, record):
        plain = policy.plain_log_probs(token_ids, scored)
    with (
        _replacing_layer_outputs(policy, compare),
        _recording_windows(policy, length) as windows,
        policy.without_sequence_parallelism(),
    ):
        packed = policy(list(token_ids), [np.arange(length) >= length - scored] * sequences, 1.0)[0]
    has_same_windows = [size for size in windows if size < length] == [size for size in own_windows if size < length]
    return Comparison(float(torch.stack(errors).max()), float(policy.gaps(packed, plain).median()), has_same_windows)


def _long_sequence_tokens(policy: PackedPolicy, max_sequence_tokens: int) -> int:
    """Returns the length of the long test sequence.

    If the model has an attention window that is shorter than the run's sequences, the test sequence is made at least
    twice as long as the window. The result is then capped at `max_sequence_tokens`.
    """
    windows = [
        size
        for key, size in policy.lm.config.get_text_config().to_dict().items()
        if ("window" in key or "chunk" in key) and isinstance(size, int) and size < max_sequence_tokens
    ]
    minimum = LONG_TOKENS_ON_ACCELERATOR if policy.platform.is_accelerator else LONG_TOKENS_ON_CPU
    return min(max(minimum, 2 * max(windows, default=0)), max_sequence_tokens)


@contextlib.contextmanager
def _recording_windows(policy: PackedPolicy, length: int) -> Iterator[list[int]]:
    """Yields a list to which each call of packed attention appends its window, or `length` if it has no window."""
    windows: list[int] = []

    def attend_and_record(attend: Attend, *arguments: Any) -> Tensor:
        windows.append(arguments[-1].window or length)
        return attend(*arguments)

    def hook(layer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if "baton_attend" in kwargs:
            kwargs = kwargs | {"baton_attend": functools.partial(attend_and_record, kwargs["baton_attend"])}
        return args, kwargs

    with contextlib.ExitStack() as hooks:
        for layer in policy.layers():
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield windows


@contextlib.contextmanager
def _replacing_layer_outputs(policy: PackedPolicy, replace: Callable[[Tensor, Any], Tensor]) -> Iterator[None]:
    """Replaces the hidden states that each layer returns with `replace(hidden_states, attention_mask)`."""

    def hook(layer: Any, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
        mask = kwargs.get("attention_mask")
        return (replace(output[0], mask), *output[1:]) if isinstance(output, tuple) else replace(output, mask)

    with contextlib.ExitStack() as hooks:
        for layer in policy.layers():
            hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        yield
