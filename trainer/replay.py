"""Runs one training step on a file of saved rollouts, without a sampler, to debug a loss or an advantage estimator."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config import Config
from trainer.config.algorithms import advantage_spec
from trainer.errors import BadInput
from trainer.image_refs import ImageRef, Images, ImageSpan
from trainer.learner.learner import Learner, plan_batch
from trainer.learner.models import Models
from trainer.run.history import IMAGE_REFS, Response, read_response_file
from trainer.score import RESERVED_FIELDS, Score
from trainer.state import Metrics, TrainState
from trainer.types import Finish, Group, ModelCall, Prompt, Trajectory

_SCORE_FIELDS = {"acc", "function", "reward_model", "reward_model_cut"}
"""The names in `RESERVED_FIELDS` that are read back from a rollout file into `Score.fields`."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedRollouts:
    """The scored groups of one step, rebuilt from the step's rollout file."""

    step: int
    groups: list[Group]
    prompts: list[Prompt]
    """The prompt of each group, with only its row and `data_source`."""

    @classmethod
    def read(cls, file: Path, config: Config, tokenizer: Any, end_token: int) -> "SavedRollouts":
        """Reads the groups of a file in a run's `rollouts/`. Lines without token ids are tokenized again."""
        lines = [line for line in read_response_file(file) if not line.get("filtered")]
        if not lines:
            raise BadInput(f"{file} holds no responses; name a file in a run's rollouts/ folder")
        if config.is_supervised:
            raise BadInput("algorithm.loss: supervised training has no rollouts to replay")
        if any("tokens" not in line for line in lines):
            log.warning(
                "The file has no token ids, so its text is tokenized again, and the learner's log-probs stand in for "
                "the sampler's. For the exact batch, train with logging.rollout_tokens=true."
            )
        if config.algorithm.router_replay:
            log.warning("The file lacks the sampler's choices of experts, so the learner routes tokens itself.")
        number = file.stem.removeprefix("step-")
        step = max(int(number), 1) if number.isdecimal() else 1
        by_group = [
            list(same) for _, same in itertools.groupby(lines, lambda line: (line.get("group_id"), line["row"]))
        ]
        groups = [_group(index, same, config, tokenizer, end_token, step) for index, same in enumerate(by_group)]
        sources = [str(same[0].get("data_source", "")) for same in by_group]
        prompts = [
            Prompt(group.row, np.zeros(0, np.int32), None, source, {})
            for group, source in zip(groups, sources, strict=True)
        ]
        return cls(step, groups, prompts)


async def replay(config: Config, saved: SavedRollouts, models: Models) -> Metrics:
    """Trains on the saved groups for one step, and returns the learner's metrics."""
    batch = plan_batch(saved.groups, config, config.critic.warmup_steps)
    if any(sample.sampler_log_probs is None for sample in batch.samples):
        log_probs = await models.policy.log_probs(batch.samples)
        batch.samples = [
            replace(sample, sampler_log_probs=values) for sample, values in zip(batch.samples, log_probs, strict=True)
        ]
    steps = max(config.trainer.steps or 0, saved.step)
    state = TrainState("replay", "", steps, saved.step - 1, critic_steps=config.critic.warmup_steps)
    await Learner(config, models, saved.prompts.__getitem__).train(batch, state)
    return {name: value for name, value in state.metrics.items() if not name.startswith(("timing_s/", "perf/"))}


def _group(index: int, lines: Sequence[Response], config: Config, tokenizer: Any, end_token: int, step: int) -> Group:
    trajectories = tuple(_trajectory(line, tokenizer, end_token, step) for line in lines)
    if not advantage_spec(config.algorithm.advantage).needs_greedy:
        return Group(index, lines[0]["row"], trajectories)
    if "greedy_reward" not in lines[0]:
        raise BadInput("algorithm.advantage: the estimator needs a greedy response's reward, and the file has none")
    return Group(index, lines[0]["row"], trajectories, replace(trajectories[0], score=Score(lines[0]["greedy_reward"])))


def _trajectory(line: Response, tokenizer: Any, end_token: int, step: int) -> Trajectory:
    """Rebuilds a scored trajectory from a line of a rollout file: from its token ids, or else from its text."""
    fields = {
        name: value for name, value in line.items() if name not in (RESERVED_FIELDS | {IMAGE_REFS}) - _SCORE_FIELDS
    }
    score = Score(line["score"], fields, line["timed_out"], line["reward"] - line["score"])
    if calls := line.get("tokens", {}).get("calls"):
        dtypes = {"context": np.int32, "token_ids": np.int32, "log_probs": np.float32, "versions": np.int32}
        arrays = ({key: np.array(call[key], dtypes[key]) for key in dtypes} for call in calls)
        read = tuple(
            ModelCall(**call | own | {"images": _images(call)}) for call, own in zip(calls, arrays, strict=True)
        )
        finish: Finish = "length" if line["truncated"] else "stop"
        return replace(Trajectory.start(read[0].context), calls=read, score=score, finish=finish)
    if IMAGE_REFS in line and "tokens" not in line:
        raise BadInput("a response has images, which can be replayed only with logging.rollout_tokens=true")
    if "turns" in line and any(part.get("branch", 1) > 1 for part in line["transcript"]):
        raise BadInput("an episode has several branches, which can be replayed only with logging.rollout_tokens=true")
    if tokens := line.get("tokens"):
        token_ids, mask = np.array(tokens["ids"], np.int32), np.array(tokens["loss_mask"], bool)
        log_probs, versions = np.array(tokens["log_probs"], np.float32), np.array(tokens["versions"], np.int32)
    else:
        turns = line["transcript"] if "turns" in line else [{"by": "model", "text": line["response"]}]
        texts = [{"by": "prompt", "text": line["prompt"]}, *turns]
        parts = [tokenizer(part["text"], add_special_tokens=False, verbose=False)["input_ids"] for part in texts]
        # A single-turn response is saved without its end token. The token is added back unless the response was
        # truncated. An empty response always gets it, so that there is a token to train on.
        parts[-1] += [end_token] * ("turns" not in line and (not line["truncated"] or not parts[-1]))
        token_ids = np.array([token for part in parts for token in part], np.int32)
        mask = np.repeat([part["by"] == "model" for part in texts], list(map(len, parts)))
        log_probs, versions = np.zeros(0, np.float32), np.full(len(mask), step - 1, np.int32)
    return Trajectory(
        token_ids,
        mask,
        log_probs,
        versions,
        int(mask.argmax()),
        "length" if line["truncated"] else "stop",
        score,
        images=_images(tokens or {}),
    )


def _images(tokens: dict[str, Any]) -> Images:
    spans = tokens.get("images", ())
    return tuple(ImageSpan(ImageRef(**s["image"]), s["start"], np.array(s["token_ids"], np.int32)) for s in spans)
