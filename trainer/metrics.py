"""The figures of a step, under verl's names where verl has one, so that curves overlay."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from trainer.progress import Batch, Metrics
from trainer.types import Trajectory


def batch_metrics(batch: Batch) -> Metrics:
    """Of a batch that is trained."""
    trajectories = [trajectory for group in batch.groups for trajectory in group.trajectories]
    return {
        **_spread("critic/score", [trajectory.verdict.reward for trajectory in trajectories]),
        **_spread("prompt_length", [trajectory.prompt_length for trajectory in trajectories]),
        **_spread("response_length", [trajectory.response_length for trajectory in trajectories]),
        "response_length/clip_ratio": truncated_share(trajectories),
        **{f"reward/{name}": value for name, value in field_means(trajectories).items()},
        "reward/overlong_penalty": fmean(trajectory.verdict.penalty for trajectory in trajectories),
        "reward/timeouts": sum(trajectory.verdict.timed_out for trajectory in trajectories),
        "perf/total_num_tokens": sum(len(trajectory.token_ids) for trajectory in trajectories),
        **_sampler_gap(batch),
    }


def speed_metrics(metrics: Metrics, devices: int) -> Metrics:
    seconds = metrics["timing_s/step"]
    return {
        "perf/time_per_step": seconds,
        "perf/throughput": metrics["perf/total_num_tokens"] / seconds / devices,
    }


def truncated_share(trajectories: Sequence[Trajectory]) -> float:
    return fmean(trajectory.finish == "length" for trajectory in trajectories)


def field_means(trajectories: Sequence[Trajectory]) -> Metrics:
    """Of the numbers that the reward function returned beside its score. An answer is no figure."""
    values = defaultdict(list)
    for trajectory in trajectories:
        for name, value in trajectory.verdict.fields.items():
            if isinstance(value, int | float) and name != "pred":
                values[name].append(value)
    return {name: fmean(own) for name, own in values.items()}


def _spread(name: str, values: Sequence[float]) -> Metrics:
    return {f"{name}/mean": fmean(values), f"{name}/max": max(values), f"{name}/min": min(values)}


def _sampler_gap(batch: Batch) -> Metrics:
    """Without lag both had the same weights, so this is rounding alone unless something is wrong."""
    pairs = [(own.sampler_log_probs, own.old_log_probs) for own in batch.samples if own.old_log_probs is not None]
    if not pairs:
        return {}
    sampler, learner = map(np.concatenate, zip(*pairs, strict=True))
    gaps = {"probs": np.abs(np.exp(sampler) - np.exp(learner)), "log_probs": np.abs(sampler - learner)}
    return {
        f"training/rollout_{kind}_diff_{name}": float(figure(gap))
        for kind, gap in gaps.items()
        for name, figure in (("mean", np.mean), ("max", np.max))
    }
