"""The keys of the `trainer` section. The docstring of each key is its entry in docs/reference.md."""

import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from trainer.config.fields import Many, Section


class TrainerConfig(Section):
    mode: Literal["sync", "one_step_off", "async"] = "sync"
    """How generation and training overlap. With `sync` they take turns, so training is on-policy. `one_step_off`
    samples the next batch while the learner trains on the current batch. `async` adds partial rollout: a response
    continues across weight updates, and no token is more than `max_staleness` steps old when it is trained on."""
    # The manual calls this key `max_staleness`. `max_lag` is its older name, under which it is stored.
    max_lag: PositiveInt = 2
    """For `mode: async`, the maximum number of steps between sampling a token and training on it."""
    steps: PositiveInt | None = None
    """The number of training steps, each of which trains on one batch. Set either this or `data_epochs`."""
    data_epochs: PositiveFloat | None = None
    """The length of the run in epochs over the training data. The run takes `data_epochs * prompts / prompts_per_step`
    steps, rounded up."""
    prompts_per_step: Annotated[PositiveInt, Field(le=10_000_000)] = 64
    """The batch size, in prompts. Each prompt gives one group of responses."""
    prompts_per_update: PositiveInt | None = None
    """The mini-batch size, in prompts. Each mini-batch is one optimizer step. Defaults to the whole batch."""
    epochs_per_step: PositiveInt = 1
    """The number of PPO epochs: how many times the learner trains on each batch."""
    max_tokens_per_device: PositiveInt = 16384
    """The micro-batch size, in tokens per device. Gradients are accumulated over micro-batches, so this affects memory
    use but not the result."""
    sequence_parallel: PositiveInt = 1
    """The Ulysses sequence-parallel size: the number of learner devices that split each micro-batch. A sequence may
    then have up to `sequence_parallel * max_tokens_per_device` tokens. This key doesn't affect the result."""
    expert_parallel: PositiveInt = 1
    """The [expert-parallel](experts.md) size: the number of learner devices among which a layer's experts are divided.
    Tokens are sent to the devices that hold their experts, so the experts' weights are not gathered. This key doesn't
    affect the result."""
    tensor_parallel: PositiveInt = 1
    """The learner's [tensor-parallel](models.md#tensor-parallelism) size: the number of devices among which each
    layer's attention heads and MLP are divided. These devices work on the same micro-batch. This key doesn't affect the
    result."""
    gradient_checkpointing: bool | None = None
    """Whether to recompute activations in the backward pass, to save memory. On an accelerator, the default is to
    recompute as many layers as the memory estimate requires. On a CPU, the default is to recompute none."""
    recomputed_layers: NonNegativeInt | None = None
    """The number of the policy's layers whose activations are recomputed. Don't set it together with
    `gradient_checkpointing`."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """What the learner offloads to host memory. `optimizer` offloads the optimizer state between optimizer steps. `all`
    also offloads the weights while the samplers run."""
    shard_devices: PositiveInt | None = None
    """The shard group size for hybrid sharding (HSDP): each group of this many ranks holds one full copy of the model.
    By default the model is sharded over all ranks."""
    compile: bool | None = None
    """Whether the learner uses `torch.compile`. By default it compiles on GPUs, if the node has the tools to compile
    and the config doesn't use `liger`, `tensor_parallel` or `model.qat`. A model on the general path is never
    compiled."""
    profile_steps: Many[PositiveInt] = Field(default_factory=list)
    """The steps to profile. Each learner rank writes one trace per step to `logs/profiles/`."""
    liger: bool = False
    """Whether the learner uses Liger kernels. They need an accelerator and the `liger-kernel` package."""

    def total_steps(self, prompts: int) -> int:
        """Returns the number of steps in the run, given the number of training prompts."""
        if self.steps is not None:
            return self.steps
        assert self.data_epochs is not None
        return math.ceil(self.data_epochs * prompts / self.prompts_per_step)

    def count_recomputed(self, layers: int, on_accelerator: bool = True) -> int:
        """Returns how many of a model's layers have their activations recomputed.

        On an accelerator the default here is all layers. The memory estimate may later choose fewer.
        """
        if self.recomputed_layers is not None:
            return min(self.recomputed_layers, layers)
        return layers * (on_accelerator if self.gradient_checkpointing is None else self.gradient_checkpointing)
