"""Computes the learning rate of each step."""

import math

from trainer.config.schema import OptimConfig


def learning_rate(step: int, lr_decay_steps: int, options: OptimConfig) -> float:
    """Returns the learning rate for all the updates of a step. Steps count from 1.

    The rate rises linearly during the warm-up. Unless the schedule is `constant`, it then decays, and reaches
    `final_lr_fraction * lr` at step `lr_decay_steps + 1`. So neither step 1 nor step `lr_decay_steps` has a rate of 0,
    even if `final_lr_fraction` is 0.
    """
    if step <= options.warmup_steps:
        return options.lr * step / options.warmup_steps
    elapsed = min((step - 1 - options.warmup_steps) / max(lr_decay_steps - options.warmup_steps, 1), 1.0)
    decay = {"constant": 1.0, "linear": 1 - elapsed, "cosine": (1 + math.cos(math.pi * elapsed)) / 2}[options.schedule]
    return options.lr * (options.final_lr_fraction + (1 - options.final_lr_fraction) * decay)
