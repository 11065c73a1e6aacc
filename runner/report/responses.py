"""Formats the responses that a run logged at one step, each with its extracted answer and score."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.report.comparison import nearest_steps
from runner.report.text import count, one_line, shorten, visible
from runner.report.thumbnails import caption, terminal_thumbnail
from trainer.errors import BadInput, suggest
from trainer.image_refs import ImageRef
from trainer.run.evaluations import RESPONSES, read_results, result_folder
from trainer.run.folder import RunFolder, step_name
from trainer.run.history import (
    IMAGE_REFS,
    ROLLOUTS,
    VALIDATION,
    Response,
    field_text,
    read_response_file,
    read_responses,
    response_steps,
    responses_file,
)

MAX_TRUTH_CHARACTERS = 200

_SHOWN_ELSEWHERE = {
    "set",
    "row",
    "prompt",
    "response",
    "score",
    "reward",
    "pred",
    "ground_truth",
    "response_tokens",
    "group_id",
    "tokens",
    "data_source",
    IMAGE_REFS,
}
_FLAGS = {
    "filtered": "its group was filtered out",
    "truncated": "cut off at the limit",
    "timed_out": "grading timed out",
    "over_memory": "grading exceeded reward.memory_gb",
}


@dataclass(frozen=True)
class Sample:
    """One logged response, ready to be displayed."""

    source: str
    prompt: str
    parts: list[tuple[bool, str]]
    """The segments of the response, each as (whether the model wrote it, text)."""
    details: dict[str, str]
    """The score, the extracted answer and the other logged fields, by their labels."""
    images: tuple[ImageRef, ...] = ()

    @classmethod
    def of(cls, line: Response) -> "Sample":
        """Builds a sample from one line of a run's responses file."""
        # Only a multi-turn episode logs `turns` and a transcript. In a line without `turns`, `transcript` is just a
        # field that the reward function returned.
        transcript = line.get("transcript", ()) if "turns" in line else ()
        line = {key: value for key, value in line.items() if key != "transcript" or not transcript}
        details = {"score": _number(line.get("score"))}
        if line.get("reward") != line.get("score"):
            details["after penalty"] = _number(line.get("reward"))
        if "pred" in line:
            details["answer"] = "none found" if line["pred"] is None else field_text(line["pred"])
        if line.get("ground_truth") is not None:
            details["expected"] = shorten(field_text(line["ground_truth"]), MAX_TRUTH_CHARACTERS)
        details |= {key: _number(line[key]) for key in line if key not in _SHOWN_ELSEWHERE and key not in _FLAGS}
        # `timed_out` is also set when grading exceeds the memory limit. In that case, only the memory flag is shown.
        raised = (line | {"timed_out": False}) if line.get("over_memory") else line
        flags = (text for key, text in _FLAGS.items() if raised.get(key))
        details["tokens"] = ", ".join([_number(line.get("response_tokens")), *flags])
        source = f"{line.get('set', 'training')} row {line['row']}"
        parts = list(_parts(transcript)) or [(True, str(line.get("response", "")))]
        return cls(
            source,
            str(line.get("prompt", "")),
            parts,
            details,
            tuple(ImageRef(**image) for image in line.get(IMAGE_REFS, ())),
        )


def _parts(transcript: Iterable[dict[str, Any]]) -> Iterator[tuple[bool, str]]:
    """Yields the segments of a transcript, each as (whether the model wrote it, text).

    An agent adds text to the context with each call that it makes to the model. That text gets a heading with the
    number of the call.
    """
    for part in transcript:
        heading = ""
        if "call" in part and part["by"] != "model":
            origin = "a new context" if part["after"] is None else f"after call {part['after']}"
            heading = f"[call {part['call']}, branch {part['branch']}, {origin}]\n"
        yield part["by"] == "model", heading + part["text"]


def logged_steps(run: RunFolder, folder: str) -> list[int]:
    """Returns the steps that have logged responses in `folder`, which is `ROLLOUTS` or `VALIDATION`.

    For `VALIDATION`, the steps of the run's evaluations count too.
    """
    results = read_results(run) if folder == VALIDATION else ()
    return sorted({*response_steps(run, folder), *(result.step for result in results if result.prompts)})


def logged_responses(run: RunFolder, folder: str, step: int) -> Iterator[Response]:
    """Yields the responses that were logged at a step.

    If a data set was scored at that step both by validation during training and by an `eval` job, only the evaluation's
    responses are yielded, since an evaluation logs every response.
    """
    files = _evaluation_files(run, folder, step)
    yield from (line for line in read_responses(run, folder, step) if line.get("set") not in files)
    for file in files.values():
        yield from read_response_file(file)


def _evaluation_files(run: RunFolder, folder: str, step: int) -> dict[str, Path]:
    results = read_results(run, step) if folder == VALIDATION else ()
    return {
        result.set: result_folder(run, step_name(step), result.set) / RESPONSES for result in results if result.prompts
    }


def response_lines(
    run: RunFolder, step: int | None, is_validation: bool, set_name: str | None = None, in_colour: bool = False
) -> Iterator[str]:
    """Yields the lines that the `responses` command prints.

    The model's lines start with `|`, and those of the prompt or the environment with `>`, so that neither can be
    mistaken for a score line. With `in_colour`, each image is drawn under its caption.
    """
    folder, kind = (VALIDATION, "validation") if is_validation else (ROLLOUTS, "training")
    steps = logged_steps(run, folder)
    if set_name and step is None:
        steps = [result.step for result in read_results(run) if result.set == set_name] or steps
    if not steps:
        when = "each time validation.sets is scored" if is_validation else "at each training step"
        raise BadInput(
            f"{run.path} has no {kind} responses; they are logged {when}, if logging.rollouts_per_step is above 0"
        )
    step = steps[-1] if step is None else step
    if step not in steps:
        raise BadInput(f"--step: {run.path} has no {kind} responses at step {step}; {nearest_steps(step, steps)}")
    lines, evaluated = list(logged_responses(run, folder, step)), _evaluation_files(run, folder, step)
    if set_name and set_name not in (names := list(dict.fromkeys(str(line.get("set")) for line in lines))):
        raise BadInput(f"--set: step {step} has no responses to {set_name}; {suggest(set_name, names)}")
    lines = [line for line in lines if set_name in (None, line.get("set"))]
    files = dict.fromkeys(evaluated.get(line.get("set", ""), responses_file(run, folder, step)) for line in lines)
    samples, source = list(map(Sample.of, lines)), " and ".join(map(str, files or [responses_file(run, folder, step)]))
    yield one_line(f"Step {step}: {count(len(samples), f'{kind} response')}, from {source}")
    for previous, sample in zip([None, *samples], samples, strict=False):
        if previous is None or (previous.source, previous.prompt) != (sample.source, sample.prompt):
            yield from ("", one_line(f"=== {sample.source}"), *_quoted(sample.prompt, ">"))
            previous = None
        for image in (image for image in sample.images if not (previous and image in previous.images)):
            yield from (f"[{caption(image)}]", *(terminal_thumbnail(image) if in_colour else ()))
        yield from ("", one_line("--- " + "   ".join(f"{key}: {value}" for key, value in sample.details.items())))
        for is_sampled, text in sample.parts:
            yield from _quoted(text, "|" if is_sampled else ">")


def _quoted(text: str, prefix: str) -> Iterator[str]:
    return (f"{prefix} {line}" for line in visible(text).split("\n"))


def _number(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else field_text(value)
