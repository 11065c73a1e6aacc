"""Converts a trajectory to one JSON line of a rollout file or a validation file."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain, cycle, pairwise
from typing import Any

from trainer.data import PromptSet
from trainer.image_refs import shifted, without_image_tokens
from trainer.metrics.step import episode_counts
from trainer.run.history import IMAGE_REFS, Response
from trainer.score import Score
from trainer.startup.inputs import Inputs
from trainer.types import Ints, ModelCall, Trajectory, branch_paths


def describe_response(inputs: Inputs, data: PromptSet, row: int, trajectory: Trajectory) -> Response:
    # A supervised row has no score. Its line has the same keys as any other, with a reward of 0.
    score, prompt = trajectory.score or Score(0.0), data.find(row)
    calls = trajectory.trained_calls
    prompt_ids = calls[0].context if calls else trajectory.token_ids[: trajectory.prompt_length]
    prompt_images = calls[0].images if calls else trajectory.images
    response_ids = trajectory.response_ids if calls else _shortened(trajectory, trajectory.prompt_length, None)
    line = {
        "row": row,
        "prompt": inputs.tokenizer.decode(without_image_tokens(prompt_ids, prompt_images).tolist()),
        "response": inputs.response_text(response_ids),
        "ground_truth": prompt and prompt.ground_truth,
        "data_source": prompt and prompt.data_source,
        "reward": score.reward,
        "score": score.value,
        "response_tokens": trajectory.response_length,
        "truncated": trajectory.finish == "length",
        "timed_out": score.timed_out,
        **({"over_memory": True} if score.over_memory else {}),
    }
    if spans := [span for call in calls for span in call.images] if calls else trajectory.images:
        line[IMAGE_REFS] = [asdict(image) for image in dict.fromkeys(span.image for span in spans)]
    if trajectory.episode_stats is not None:
        transcript = _calls_transcript(inputs, trajectory.calls) if calls else _transcript(inputs, trajectory)
        line |= {**episode_counts(trajectory), "transcript": transcript}
    return line | {name: value for name, value in score.fields.items() if name not in line}


def _shortened(trajectory: Trajectory, start: int, end: int | None) -> Ints:
    """Returns the trajectory's tokens from `start` to `end`, with each image shortened to its first token."""
    return without_image_tokens(trajectory.token_ids[start:end], shifted(trajectory.images, -start))


def _transcript(inputs: Inputs, trajectory: Trajectory) -> list[dict[str, Any]]:
    """Returns the text after the prompt, split into the model's and the environment's turns.

    Special tokens are kept.
    """
    edges = [*chain.from_iterable(trajectory.turns), len(trajectory.token_ids)]
    return [
        {"by": writer, "text": inputs.tokenizer.decode(_shortened(trajectory, start, end).tolist())}
        for writer, (start, end) in zip(cycle(("model", "environment")), pairwise(edges))
        if start < end
    ]


def _calls_transcript(inputs: Inputs, calls: Sequence[ModelCall]) -> list[dict[str, Any]]:
    """Returns the transcript of an agent's calls to the model, leaving out the calls that are not trained on.

    A call has two entries: the text that the agent added to the context, and the model's answer. The first call has
    only the answer.

    Each entry also says which `call` and `branch` it belongs to, and which call it continues (`after`). Calls and
    branches are numbered from 1.
    """
    branches = {index: number for number, path in enumerate(branch_paths(calls), 1) for index in path}
    numbers = {index: number for number, index in enumerate(sorted(branches), 1)}
    parts = []
    for index, number in numbers.items():
        call = calls[index]
        place = {
            "call": number,
            "branch": branches[index],
            "after": numbers.get(-1 if call.parent is None else call.parent),
        }
        # The first call's context is left out, because `describe_response` already writes it as `prompt`.
        context = without_image_tokens(call.context, call.images)
        texts = {"environment": context, "model": call.token_ids} if number > 1 else {"model": call.token_ids}
        parts += [{"by": by, "text": inputs.tokenizer.decode(ids.tolist()), **place} for by, ids in texts.items()]
    return parts
