"""The signs that a run is not learning, each as a function of one finished step.

A condition returns a warning message if the step shows the sign, False if it doesn't, and None if the step gives no
evidence either way.

A run that has solved its task can show some of the same signs, such as no gradient and little entropy. The conditions
for those signs therefore give no warning if `Step.is_solved` is true.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from trainer.config import Config
from trainer.config.algorithms import ADVANTAGES, LOSSES
from trainer.envs.custom import FAILED
from trainer.state import HealthState, Metrics
from trainer.types import Trajectory

ENTROPY, GAP = "training/rollout_entropy", "training/rollout_log_probs_diff_mean"
"""The names of two metrics. The gap is the mean absolute difference between the sampler's and learner's log-probs."""
NON_FINITE, TIMEOUTS, TRUNCATION = "non_finite", "timeouts", "truncation"
TIME_LIMIT, GRADING_TIMEOUT = "time_limit", "grading_timeout"
"""The keys of `episode_stats` for an episode that exceeded its time limit, and for one whose gradings all timed out."""

SOLVED_SHARE = 0.7
"""The accuracy at which a task counts as solved."""
TIMEOUT_SHARE = 0.25
MIN_SOURCE_RESPONSES = 8
"""A data source is checked for time-outs separately only if it has at least this many responses in the step."""
TRUNCATED_SHARE = 0.9
MIN_GAIN = 0.1
"""A run counts as learning once its mean score has risen by more than this share of the scores' range."""
COLLAPSED_ENTROPY, COLLAPSED_SHARE = 0.1, 0.1
"""The entropy has collapsed if it is below `COLLAPSED_ENTROPY`, and also below `COLLAPSED_SHARE` times its peak."""
GAP_GROWTH = 4
"""The log-prob gap (`GAP`) causes a warning once it exceeds this multiple of the run's first gap."""
MIN_ON_POLICY_GAP, MAX_ON_POLICY_GAP, MIN_OFF_POLICY_GAP = 0.05, 0.2, 0.25
"""The bounds to which the threshold from `GAP_GROWTH` is clamped. An off-policy run has no upper bound."""

Finding = str | Literal[False] | None


@dataclass(frozen=True)
class Step:
    """A step that has been trained, and the run's history up to and including it."""

    number: int
    metrics: Metrics
    responses: Sequence[Trajectory]
    """The scored responses. Supervised training has none."""
    by_source: Mapping[str, Sequence[Trajectory]]
    """The same responses, by the `data_source` of their prompts."""
    history: HealthState
    config: Config

    @property
    def mean_score(self) -> float:
        return fmean(response.final_score.value for response in self.responses)

    @property
    def learns_only_from_reward(self) -> bool:
        return self.config.learns_from_reward and not self.config.distillation.teachers

    @property
    def is_solved(self) -> bool:
        """Whether the run now gets most answers right, and has had a gradient in some step.

        If the reward has no `acc` field between 0 and 1, the mean score must be at least `SOLVED_SHARE` of the way from
        the lowest score so far to the highest.
        """
        if not self.responses or not self.history.has_had_gradient:
            return False
        # With tools or reward terms, a missing `acc` is filled in with the function's score, which may have any scale.
        if "reward/acc" in self.metrics and all(0 <= each.final_score.accuracy <= 1 for each in self.responses):
            return self.metrics["reward/acc"] >= SOLVED_SHARE
        low, high = self.history.score_range
        return self.mean_score >= low + SOLVED_SHARE * (high - low) if high > low else high > 0

    @property
    def has_gradient(self) -> bool:
        """Whether the step had a gradient that didn't come only from a KL term, entropy bonus or length penalty."""
        if not self.metrics.get("actor/grad_norm"):
            return False
        algorithm = self.config.algorithm
        # A user's own loss or estimator may learn from something other than the reward.
        if not (self.learns_only_from_reward and algorithm.loss in LOSSES and algorithm.advantage in ADVANTAGES):
            return True
        advantages = (abs(self.metrics.get(f"critic/advantages/{end}", 1.0)) for end in ("min", "max"))
        scores = {response.final_score.value for response in self.responses}
        # If all the scores are equal, a non-zero advantage can only come from a penalty. The exception is an estimator
        # whose baseline is the score of a greedy response.
        needs_varied_scores = len(self.responses) > 1 and not ADVANTAGES[algorithm.advantage].needs_greedy
        return max(advantages) > 1e-9 and not (needs_varied_scores and len(scores) == 1)


def has_timed_out(response: Trajectory) -> bool:
    return response.final_score.timed_out or GRADING_TIMEOUT in (response.episode_stats or {})


def timeouts_advice(responses: Sequence[Trajectory], config: Config) -> str:
    """Returns the likely cause of the responses' time-outs, and the keys to change."""
    if any((response.episode_stats or {}).get(FAILED) for response in responses):
        return "The agent raised an error or its process died, which counts as a time-out. The log has the first error."
    if any(TIME_LIMIT in (response.episode_stats or {}) for response in responses):
        return (
            f"The environment or a tool probably hangs, or needs more than episode.max_seconds="
            f"{config.episode.max_seconds:g}."
        )
    if any(response.final_score.over_memory for response in responses):
        return f"The reward function ran out of memory; raise reward.memory_gb from {config.reward.memory_gb:g}."
    return (
        "The reward function probably hangs, calls a service that is down, or needs more than "
        f"reward.timeout_seconds={config.reward.timeout_seconds:g} or reward.memory_gb={config.reward.memory_gb:g}."
    )


def non_finite_advice(model: str) -> str:
    key = "critic.lr" if model == "critic" else "optim.lr"
    return f"The weights have probably diverged because {key} is too high, or the loss returns NaN."


def non_finite(step: Step) -> Finding:
    for model in ("actor", "critic"):
        if step.metrics.get(f"{model}/skipped_updates"):
            return f"The {model}'s gradient was not finite, so an update was skipped. {non_finite_advice(model)}"
    return False


def timeouts(step: Step) -> Finding:
    late = list(filter(has_timed_out, step.responses))
    if late and len(late) >= TIMEOUT_SHARE * len(step.responses):
        return (
            f"{len(late)} of {len(step.responses)} responses timed out instead of being graded. "
            f"{timeouts_advice(late, step.config)}"
        )
    for source, responses in step.by_source.items():
        if len(responses) >= MIN_SOURCE_RESPONSES and all(map(has_timed_out, responses)):
            return (
                f"All {len(responses)} responses to the data source {source} timed out instead of being graded. "
                f"{timeouts_advice(responses, step.config)}"
            )
    return False


def no_gradient(step: Step) -> Finding:
    # The policy has no gradient norm during the critic's warm-up. And if `non_finite` or `timeouts` holds, that warning
    # explains the missing gradient better.
    if "actor/grad_norm" not in step.metrics or non_finite(step) or timeouts(step):
        return None
    if step.has_gradient or step.is_solved:
        return False
    scores = {response.final_score.value for response in step.responses}
    cut = step.metrics.get("response_length/clip_ratio", 0.0)
    if not step.learns_only_from_reward or (len(scores) > 1 and step.metrics["critic/advantages/max"] > 1e-9):
        cause = "The loss probably doesn't depend on the log-probs, or the teacher is the model itself."
    elif len(scores) > 1:
        cause = "All the responses to a prompt get the same score, so the prompts are probably too easy or too hard."
    elif step.history.has_had_gradient:
        cause = (
            f"Every response now scores {scores.pop():g}. The policy has probably collapsed because optim.lr is too "
            "high, or the reward function has stopped working."
        )
    else:
        cause = (
            f"Every response scores {scores.pop():g}. The reward function probably doesn't find the answer (it gets "
            "the response without the prompt), or the task is too hard or too easy."
        )
    note = f" {cut:.0%} of the responses are truncated at rollout.max_response_tokens." if cut >= 0.5 else ""
    if any(response.final_score.penalty for response in step.responses):
        note += " The only training signal is the overlong penalty."
    return f"There has been no gradient for {NO_GRADIENT_STEPS} steps, so the run is not learning. {cause}{note}"


def truncation(step: Step) -> Finding:
    """Warns if nearly all responses are truncated, unless the score has risen or the task is solved."""
    if not step.learns_only_from_reward or "actor/grad_norm" not in step.metrics or timeouts(step):
        return None
    share, (low, high) = step.metrics["response_length/clip_ratio"], step.history.score_range
    has_gained = step.mean_score > step.history.first_score + MIN_GAIN * (high - low)
    if share < TRUNCATED_SHARE or has_gained or step.is_solved:
        return False
    return (
        f"{share:.0%} of the responses are truncated (cut off) at rollout.max_response_tokens="
        f"{step.config.rollout.max_response_tokens}, and the reward is not rising. The limit is probably too low, "
        "or the model has stopped ending its responses."
    )


def entropy_collapse(step: Step) -> Finding:
    if not step.learns_only_from_reward or ENTROPY not in step.metrics:
        return None
    entropy, peak = step.metrics[ENTROPY], step.history.peak_entropy
    if entropy >= min(COLLAPSED_ENTROPY, COLLAPSED_SHARE * peak) or step.is_solved:
        return False
    return (
        f"The entropy has collapsed from {peak:.2g} to {entropy:.2g} before the task is solved, so the model has "
        "stopped exploring. optim.lr is probably too high; a higher algorithm.clip_high also keeps entropy up."
    )


def sampler_gap(step: Step) -> Finding:
    if GAP not in step.metrics or (first := step.history.first_gap) is None:
        return None
    gap, is_on_policy = step.metrics[GAP], step.config.trainer.mode == "sync"
    if is_on_policy:
        limit = min(max(GAP_GROWTH * first, MIN_ON_POLICY_GAP), MAX_ON_POLICY_GAP)
        cause = "The sampler probably computes differently, as with quantization, or the weights are diverging."
    else:
        limit = max(GAP_GROWTH * first, MIN_OFF_POLICY_GAP)
        cause = "The policy probably changes too fast for its stale responses; lower optim.lr or the staleness."
    if gap <= limit:
        return False
    return (
        f"The gap between the sampler's and the learner's log-probs is {gap:.2g} per token (it started at "
        f"{first:.2g}), which biases the gradient. {cause}"
    )


@dataclass(frozen=True)
class Condition:
    test: Callable[[Step], Finding]
    steps: int
    """The number of steps in a row in which the condition must hold before a warning is given."""


NO_GRADIENT_STEPS = 5

CONDITIONS = {
    NON_FINITE: Condition(non_finite, 1),
    TIMEOUTS: Condition(timeouts, 1),
    "no_gradient": Condition(no_gradient, NO_GRADIENT_STEPS),
    TRUNCATION: Condition(truncation, 8),
    "entropy_collapse": Condition(entropy_collapse, 5),
    "sampler_gap": Condition(sampler_gap, 3),
}
"""The conditions by name. The names are stored in checkpoints, and appear in metrics and in `status --json`."""
