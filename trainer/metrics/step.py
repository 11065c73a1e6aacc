"""Computes a step's metrics. A metric that verl also has uses verl's name, so that curves can be overlaid."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from trainer.envs.tool_calling import AT_LIMIT, CALLS, ERRORS, REWARD, SECONDS
from trainer.envs.tools.base import ERROR_KINDS
from trainer.state import Batch, Metrics
from trainer.types import Group, Trajectory

RESPONSES_PER_CHUNK = 16
"""The sampler's and the learner's log-probs are compared this many responses at a time, to stay in the CPU's cache."""


def batch_metrics(batch: Batch) -> Metrics:
    """Returns the lengths, rewards and other statistics of a batch that has been trained on."""
    trajectories = [trajectory for group in batch.groups for trajectory in group.trajectories]
    sizes = {
        **_mean_max_min("prompt_length", [trajectory.prompt_length for trajectory in trajectories]),
        **_mean_max_min("response_length", [trajectory.response_length for trajectory in trajectories]),
        "perf/total_num_tokens": sum(trajectory.total_tokens for trajectory in trajectories),
    }
    if trajectories[0].score is None:
        return sizes
    return sizes | {
        **_mean_max_min("critic/score", [trajectory.final_score.reward for trajectory in trajectories]),
        "response_length/clip_ratio": truncated_share(trajectories),
        **{f"reward/{name}": value for name, value in _score_means(trajectories).items()},
        **_episode_metrics(trajectories),
        "training/rollout_entropy": _sampled_entropy(batch),
        "reward/overlong_penalty": fmean(trajectory.final_score.penalty for trajectory in trajectories),
        "reward/timeouts": sum(trajectory.final_score.timed_out for trajectory in trajectories),
        **_sampler_mismatch_metrics(batch),
    }


def source_metrics(by_source: Mapping[str, Sequence[Group]]) -> Metrics:
    """Returns each data source's share of a batch, and the mean length, reward and accuracy of its responses."""
    metrics: Metrics = {}
    total = sum(map(len, by_source.values()))
    for source, groups in by_source.items():
        trajectories = [trajectory for group in groups for trajectory in group.trajectories]
        means = {"share": len(groups) / max(total, 1)}
        if trajectories:
            means["response_length"] = fmean(trajectory.response_length for trajectory in trajectories)
        if scores := [trajectory.score for trajectory in trajectories if trajectory.score]:
            means |= {
                "reward": fmean(score.reward for score in scores),
                "acc": fmean(score.accuracy for score in scores),
            }
            means["truncated"] = truncated_share(trajectories)
        metrics |= {f"data_source/{source}/{name}": value for name, value in means.items()}
    return metrics


def speed_metrics(metrics: Metrics, devices: int) -> Metrics:
    seconds = metrics["timing_s/step"]
    return {
        "perf/time_per_step": seconds,
        "perf/throughput": metrics["perf/total_num_tokens"] / seconds / devices,
    }


def truncated_share(trajectories: Sequence[Trajectory]) -> float:
    return fmean(trajectory.finish == "length" for trajectory in trajectories)


def field_means(trajectories: Sequence[Trajectory]) -> Metrics:
    """Returns the mean of each episode counter, and of each numeric field that the reward function returned."""
    counts = [episode_counts(trajectory) for trajectory in trajectories]
    return {name: fmean(count.get(name, 0) for count in counts) for name in counts[0]} | _score_means(trajectories)


def episode_counts(trajectory: Trajectory) -> dict[str, float]:
    """Returns an episode's turns, tool calls, tool errors and tool reward, or an empty dict in a single-turn task."""
    if (stats := trajectory.episode_stats) is None:
        return {}
    return {"turns": trajectory.turn_count, **{name: stats[name] for name in (CALLS, ERRORS, REWARD) if name in stats}}


def _episode_metrics(trajectories: Sequence[Trajectory]) -> Metrics:
    """Returns the per-episode means of the multi-turn counters."""
    all_stats = [trajectory.episode_stats for trajectory in trajectories if trajectory.episode_stats is not None]
    if not all_stats:
        return {}
    turns, names = [trajectory.turn_count for trajectory in trajectories], {AT_LIMIT}.union(*all_stats)
    # verl's `num_turns` also counts the prompt and each round of tool results, so it is twice the model's turns.
    metrics = {"episode/turns": fmean(turns), **_mean_max_min("num_turns", [2 * count for count in turns])}
    if CALLS in names:
        names |= {f"{ERRORS}/{kind}" for kind in ERROR_KINDS}
        metrics |= _mean_max_min("timing_s/agent_loop/tool_calls", [stats.get(SECONDS, 0.0) for stats in all_stats])
    for name in names - {SECONDS}:
        key = name if name.startswith("tools/") else f"episode/{name}"
        metrics[key] = fmean(stats.get(name, 0) for stats in all_stats)
    return metrics


def _score_means(trajectories: Sequence[Trajectory]) -> Metrics:
    """Returns the mean of each numeric field of the scores, except `pred`, which is the answer that was extracted."""
    values = defaultdict(list)
    for trajectory in trajectories:
        for name, value in trajectory.final_score.fields.items():
            if isinstance(value, int | float) and name != "pred":
                values[name].append(value)
    if "acc" in values:
        # A grading that timed out returned no fields, and counts as wrong.
        values["acc"] = [trajectory.final_score.accuracy for trajectory in trajectories]
    return {name: fmean(numbers) for name, numbers in values.items()}


def _sampled_entropy(batch: Batch) -> float:
    """Returns the mean of -log p over all sampled tokens, which is an unbiased estimate of the policy's entropy."""
    log_probs = [sample.sampler_log_probs for sample in batch.samples if sample.sampler_log_probs is not None]
    return abs(sum(float(values.sum(dtype=np.float64)) for values in log_probs)) / sum(map(len, log_probs))


def _mean_max_min(name: str, values: Sequence[float]) -> Metrics:
    return {f"{name}/mean": fmean(values), f"{name}/max": max(values), f"{name}/min": min(values)}


def _sampler_mismatch_metrics(batch: Batch) -> Metrics:
    """Returns the mean and maximum difference between the sampler's and the learner's probabilities and log-probs.

    In on-policy training the sampler and the learner had the same weights, so a difference beyond rounding means that
    something is wrong.
    """
    pairs = [(s.sampler_log_probs, s.old_log_probs) for s in batch.samples if s.old_log_probs is not None]
    if not pairs:
        return {}
    totals, maxima, tokens = np.zeros(2), np.zeros(2), 0
    for first in range(0, len(pairs), RESPONSES_PER_CHUNK):
        sampler, learner = map(np.concatenate, zip(*pairs[first : first + RESPONSES_PER_CHUNK], strict=True))
        diffs = np.abs([np.exp(sampler) - np.exp(learner), sampler - learner])
        totals, maxima, tokens = totals + diffs.sum(1), np.maximum(maxima, diffs.max(1)), tokens + len(sampler)
    return {
        f"training/rollout_{kind}_diff_{name}": float(value)
        for name, values in (("mean", totals / tokens), ("max", maxima))
        for kind, value in zip(("probs", "log_probs"), values, strict=True)
    }
