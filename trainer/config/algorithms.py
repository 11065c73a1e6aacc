"""One record for each built-in loss and advantage estimator.

The records are here, and not beside the functions, because the login node checks configs without torch. To add a loss,
write a function in `trainer/algorithms/losses.py` and add a record of the same name to `LOSSES`. An estimator goes in
`trainer/algorithms/advantages.py` and `ADVANTAGES` in the same way.
"""

from dataclasses import dataclass

from trainer.config.needs import written_needs
from trainer.system.user_code import names_a_file

SUPERVISED = "supervised"


@dataclass(frozen=True)
class LossSpec:
    """What the config checks and the learner need to know about a loss."""

    options: tuple[str, ...] = ()
    """The keys under `algorithm` that the loss reads. Setting a key that only other losses read is an error."""
    needs_statistic: bool = False
    """Whether the loss needs a statistic over all the tokens of an update. A separate function, which the loss names
    with `@needs`, computes the statistic before the loss runs."""
    needs_reference: bool = False
    skips_zero_advantages: bool = False
    """Whether a response whose advantages are all zero adds nothing to the loss, so that the learner can skip it."""
    metric: str = "pg_loss"
    """The loss's name in the metrics, without the prefix `actor/`."""
    reads_response: bool = False
    """Whether a token's loss may depend on the current log-probs of the other tokens of its response."""


@dataclass(frozen=True)
class AdvantageSpec:
    """What the config checks and the learner need to know about an advantage estimator."""

    options: tuple[str, ...] = ()
    """The keys under `algorithm` that the estimator reads. Setting a key that only other estimators read is an
    error."""
    compares_group: bool = False
    """Whether the baseline comes from the responses to the same prompt. If so, a group needs at least two responses."""
    needs_greedy: bool = False
    """Whether the baseline is the reward of an extra, greedy response to each prompt."""
    needs_critic: bool = False
    needs_reference: bool = False
    reads_batch: bool = True
    """Whether a response's advantage may depend on groups other than its own."""


_CLIP_RANGE = ("clip_low", "clip_high")

LOSSES = {
    "ppo_clip": LossSpec((*_CLIP_RANGE, "dual_clip"), skips_zero_advantages=True),
    "gspo": LossSpec(_CLIP_RANGE, skips_zero_advantages=True, reads_response=True),
    "cispo": LossSpec(_CLIP_RANGE, skips_zero_advantages=True),
    "clip_cov": LossSpec((*_CLIP_RANGE, "cov_fraction", "cov_bounds"), needs_statistic=True),
    "kl_cov": LossSpec(("cov_fraction", "cov_kl_coefficient"), needs_statistic=True),
    SUPERVISED: LossSpec(metric="loss"),
}
POLICY_LOSSES = tuple(name for name in LOSSES if name != SUPERVISED)

ADVANTAGES = {
    "grpo": AdvantageSpec(compares_group=True, reads_batch=False),
    "dr_grpo": AdvantageSpec(compares_group=True, reads_batch=False),
    "rloo": AdvantageSpec(compares_group=True, reads_batch=False),
    "reinforce_plus_plus_baseline": AdvantageSpec(compares_group=True),
    "reinforce_plus_plus": AdvantageSpec(("gamma",)),
    "remax": AdvantageSpec(needs_greedy=True, reads_batch=False),
    "gae": AdvantageSpec(("gamma", "gae_lambda"), needs_critic=True),
}

_ALL_LOSS_OPTIONS = tuple(dict.fromkeys(key for spec in LOSSES.values() for key in spec.options))


def loss_spec(name: str) -> LossSpec:
    """Returns the record of a loss. A custom loss is allowed to read any built-in loss's options."""
    if not names_a_file(name):
        return LOSSES.get(name, LossSpec(_ALL_LOSS_OPTIONS))
    needs = written_needs(name)
    return LossSpec(
        _ALL_LOSS_OPTIONS,
        needs.statistic,
        needs.reference,
        not (needs.zero_advantages or needs.statistic),
        reads_response=True,
    )


def advantage_spec(name: str) -> AdvantageSpec:
    """Returns the record of an advantage estimator."""
    if not names_a_file(name):
        return ADVANTAGES.get(name, AdvantageSpec(("gamma",)))
    needs = written_needs(name)
    options = ("gamma", "gae_lambda") if needs.critic else ("gamma",)
    return AdvantageSpec(options, False, needs.greedy, needs.critic, needs.reference)
