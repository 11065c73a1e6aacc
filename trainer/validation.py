"""Scores the current weights on the held-out sets."""

import copy
import math
from collections import Counter
from collections.abc import Collection, Sequence
from statistics import fmean, stdev

import numpy as np

from trainer.config import Config
from trainer.health.episodes import EpisodeWatch, row_place
from trainer.learner.engine_group import EngineGroup
from trainer.learner.reward_model import RewardModel
from trainer.metrics.step import field_means, truncated_share
from trainer.rollout.pool import RolloutPool
from trainer.rollout.sampler_group import SamplerGroup
from trainer.rollout.spec import GroupRequest, RolloutSpec
from trainer.run.evaluations import PromptScores
from trainer.run.identity import digest, sampling_settings
from trainer.seeds import derive_seed
from trainer.startup.environments import Environments
from trainer.startup.inputs import Inputs
from trainer.state import Metrics, PoolState
from trainer.system.stop import StopRequest
from trainer.types import Group, Sample, Sampling, Trajectory


class Validator:
    """Generates and scores responses to the prompts of the validation sets.

    All the sets share one pool, so that the devices don't sit idle during the slowest responses of each set.
    """

    def __init__(
        self,
        config: Config,
        inputs: Inputs,
        environments: Environments,
        samplers: SamplerGroup,
        reward_model: RewardModel | None,
        stop: StopRequest,
        watch: EpisodeWatch,
    ) -> None:
        self._samplers, self._reward_model, self._stop = samplers, reward_model, stop
        self._inputs, self._loss_sets = inputs, dict(inputs.loss_sets)
        self._environments, self._watch = environments, watch
        self._requests: list[tuple[str, GroupRequest]] = []
        """A pair (validation set's name, request) for each prompt. The index in this list is the group id."""
        for name, held_out in config.validation.sets.items():
            sampling = Sampling(**sampling_settings(held_out, config), max_turn_tokens=config.episode.max_turn_tokens)
            for prompt in inputs.validation[name].prompts:
                seed = derive_seed(config.seed, "validation", name, prompt.row)
                place = row_place(prompt.row, held_out.data, inputs.validation[name].rows_by_file)
                request = GroupRequest(prompt, sampling, held_out.samples_per_prompt, seed, place=place)
                self._requests.append((name, request))

    def only(self, names: Collection[str]) -> "Validator":
        """Returns a validator for some of the sets. Leaving out a set doesn't change the other sets' seeds."""
        part = copy.copy(self)
        part._requests = [(name, request) for name, request in self._requests if name in names]
        part._loss_sets = {name: data for name, data in self._loss_sets.items() if name in names}
        return part

    async def run(self, state: PoolState) -> dict[str, list[Group]]:
        """Returns the scored groups of each set. `state` records the progress, so that a stop loses no responses."""
        spec = RolloutSpec(
            lambda group_id: self._requests[group_id][1],
            self._environments.validation,
            len(self._requests),
            watch=self._watch,
            group_scoring=self._environments.group_scoring,
        )
        groups, _ = await RolloutPool(spec, state, self._samplers, self._stop).next_batch()
        if self._reward_model:
            # The groups go back into the state, so that a stop during the reward model's pass keeps them.
            state.accepted = groups
            await self._samplers.sleep()
            prompts = [spec.request_at(group.group_id).prompt for group in groups]
            groups = await self._reward_model.add_scores(groups, prompts)
            await self._reward_model.release_memory()
        by_set: dict[str, list[Group]] = {}
        for (name, _), group in zip(self._requests, groups, strict=True):
            by_set.setdefault(name, []).append(group)
        return by_set

    def metrics(self, by_set: dict[str, list[Group]]) -> Metrics:
        """Returns the metrics of each validation set.

        If a set mixes several data sources, each source's core metrics are also returned, under `val-source/`.
        """
        metrics = validation_metrics(by_set)
        for name, groups in by_set.items():
            parts = {
                f"{name}/{source}": part for source, part in self._inputs.validation[name].by_source(groups).items()
            }
            core = {key: value for key, value in validation_metrics(parts).items() if key.startswith("val-core/")}
            metrics |= {key.replace("val-core/", "val-source/", 1): value for key, value in core.items()}
        return metrics

    def prompt_scores(self, by_set: dict[str, list[Group]]) -> dict[str, PromptScores]:
        scores = {}
        for name, groups in by_set.items():
            truths = [(prompt.row, str(prompt.ground_truth)) for prompt in self._inputs.validation[name].prompts]
            scores[name] = PromptScores(digest(truths), _by_prompt(groups)[0])
        return scores

    async def held_out_losses(self, policy: EngineGroup) -> Metrics:
        """Returns the mean cross-entropy over the response tokens of each of `validation.loss_sets`."""
        losses = {}
        for name, data in self._loss_sets.items():
            samples = [Sample.of(Trajectory.from_sft_target(prompt)) for prompt in data.prompts]
            losses[f"val-core/{name}/loss"] = -float(np.concatenate(await policy.log_probs(samples)).mean(dtype=float))
        await policy.release_memory()
        return losses


def validation_metrics(by_set: dict[str, list[Group]]) -> Metrics:
    """Returns the `val-core/` and `val-aux/` metrics of all the sets."""
    return {key: value for name, groups in by_set.items() for key, value in _set_metrics(name, groups).items()}


def _by_prompt(groups: Sequence[Group]) -> tuple[dict[str, list[float]], dict[str, list[float]]]:
    """Returns the `val-core` and the `val-aux` metrics, each as a list with one value per prompt."""
    k = len(groups[0].trajectories)
    scores = [[trajectory.final_score for trajectory in group.trajectories] for group in groups]
    accuracies = [[score.accuracy for score in group] for group in scores]
    core = {
        f"acc/mean@{k}": [fmean(group) for group in accuracies],
        f"reward/mean@{k}": [fmean(score.reward for score in group) for group in scores],
    }
    aux = {}
    if k > 1:
        core[f"acc/pass@{k}"] = [pass_at(group, k) for group in accuracies]
        aux = {
            f"acc/pass@{2**n}": [pass_at(group, 2**n) for group in accuracies] for n in range(1, (k - 1).bit_length())
        }
        if any("pred" in score.fields for group in scores for score in group):
            answers = [[score.fields.get("pred") for score in group] for group in scores]
            core[f"acc/maj@{k}/mean"] = list(map(majority_accuracy, answers, accuracies))
    return core, aux


def _set_metrics(name: str, groups: Sequence[Group]) -> Metrics:
    k, metrics = len(groups[0].trajectories), {}
    for prefix, by_metric in zip(("val-core", "val-aux"), _by_prompt(groups), strict=True):
        for metric, by_prompt in by_metric.items():
            metrics[f"{prefix}/{name}/{metric}"] = fmean(by_prompt)
            # The standard error is over prompts, since the responses to one prompt are not independent.
            if len(by_prompt) > 1:
                key = f"val-aux/{name}/{metric.removesuffix('/mean')}/stderr"
                metrics[key] = stdev(by_prompt) / math.sqrt(len(by_prompt))
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    means = {field: mean for field, mean in field_means(trajectories).items() if field != "acc"}
    means["response_length"] = fmean(trajectory.response_length for trajectory in trajectories)
    means["truncated"] = truncated_share(trajectories)
    means["timed_out"] = fmean(trajectory.final_score.timed_out for trajectory in trajectories)
    return metrics | {f"val-aux/{name}/{field}/mean@{k}": mean for field, mean in means.items()}


def pass_at(accuracies: Sequence[float], k: int) -> float:
    """Returns the probability that k of these responses, drawn without replacement, include a correct one.

    This is the unbiased estimator of pass@k (Chen et al., 2021, arXiv:2107.03374).
    """
    wrong = sum(accuracy <= 0 for accuracy in accuracies)
    return 1 - math.comb(wrong, k) / math.comb(len(accuracies), k)


def majority_accuracy(answers: Sequence[object], accuracies: Sequence[float]) -> float:
    """Returns the accuracy of the most common answer.

    Tied answers share the credit, and a response without an answer has no vote. If no response has an answer, the
    result is the mean accuracy.
    """
    votes = [
        (str(answer), accuracy) for answer, accuracy in zip(answers, accuracies, strict=True) if answer is not None
    ]
    counts = Counter(answer for answer, _ in votes)
    most = max(counts.values(), default=0)
    return fmean([accuracy for answer, accuracy in votes if counts[answer] == most] or accuracies)
