"""Computes the KL divergence from a reference model, and truncated importance weights for off-policy tokens."""

from collections.abc import Callable

from torch import Tensor

from trainer.algorithms.types import count_by, sum_by
from trainer.config.schema import ImportanceConfig, KlConfig, KlEstimator


def _k3(log_ratio: Tensor) -> Tensor:
    reverse = (-log_ratio).clamp(-20, 20)
    return (reverse.exp() - reverse - 1).clamp(-10, 10)


_KL_ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "k1": lambda log_ratio: log_ratio,
    "k2": lambda log_ratio: log_ratio**2 / 2,
    "k3": _k3,
    "abs": Tensor.abs,
}


def kl_divergence(log_probs: Tensor, reference_log_probs: Tensor, estimator: KlEstimator) -> Tensor:
    """Estimates KL(policy || reference) from each sampled token (Schulman, "Approximating KL Divergence", 2020).

    The inputs and the result are [tokens]. With d = log_probs - reference_log_probs:

        k1         d
        k2         d^2 / 2
        k3         exp(-d) + d - 1        d is clamped to [-20, 20], and the result to at most 10
        abs        |d|
        k1+, k3+   the value of k1 or k3, with the gradient of k2, which is unbiased
    """
    log_ratio = log_probs - reference_log_probs
    value = _KL_ESTIMATORS[estimator.removesuffix("+")](log_ratio)
    if not estimator.endswith("+"):
        return value
    unbiased = _KL_ESTIMATORS["k2"](log_ratio)
    return value.detach() + (unbiased - unbiased.detach())


def kl_adaptation(divergence: float, responses: int, options: KlConfig) -> float:
    """Returns the factor that multiplies the KL coefficient after a step (Ziegler et al., 2019, arXiv:1909.08593).

        factor = 1 + clip(divergence / target - 1, -0.2, 0.2) * min(responses / horizon_responses, 1)

    The factor is 1 if there is no target.
    """
    if options.target is None:
        return 1.0
    error = min(max(divergence / options.target - 1, -0.2), 0.2)
    # Without the `min`, a batch much larger than the horizon could turn the coefficient negative.
    return 1 + error * min(responses / options.horizon_responses, 1)


def importance_weights(
    old_log_probs: Tensor, sampler_log_probs: Tensor, response: Tensor, options: ImportanceConfig
) -> Tensor:
    """Returns each token's weight for truncated importance sampling, TIS (Yao et al., 2025).

    TIS corrects for a sampler whose model is stale, and for numerical differences between sampler and learner. All
    tensors are [tokens]. With d = old_log_probs - sampler_log_probs:

        token      w = min(exp(d), cap)
        sequence   w = min(exp(sum of d over the response), cap)

    The exponent is clamped to [-20, 20]. Yao et al. is at fengyao.notion.site/off-policy-rl.
    """
    log_ratio = old_log_probs - sampler_log_probs
    if options.level == "sequence":
        log_ratio = sum_by(log_ratio, response)
    return log_ratio.clamp(-20, 20).exp().clamp(max=options.cap)


def mean_importance(weights: Tensor, response: Tensor, options: ImportanceConfig) -> float:
    """Returns the mean of an update's importance weights, which is the divisor for `importance.normalize`.

    The mean is over tokens or over responses, according to `options.level`. A mean near 0 is replaced by 1.
    """
    if options.level == "sequence":
        mean = float((weights / count_by(response)).sum()) / len(response.unique())
    else:
        mean = float(weights.mean())
    return mean if mean > 1e-8 else 1.0
