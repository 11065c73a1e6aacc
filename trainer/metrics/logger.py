"""Writes a run's `metrics.jsonl`, its rollout files and a console line for each step, and logs to the trackers."""

import json
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from trainer.checkpoint.staging import Staging
from trainer.config.schema import LoggingConfig
from trainer.metrics.responses import describe_response
from trainer.metrics.trackers import Tracker
from trainer.run.evaluations import PromptScores, prompt_scores_file
from trainer.run.folder import checkpoint_order, is_checkpoint_name
from trainer.run.health_file import WarningEntry
from trainer.run.history import ROLLOUTS, VALIDATION, Response, response_steps, responses_file
from trainer.startup.inputs import Inputs
from trainer.state import Batch, Metrics
from trainer.system.disk import writing_to
from trainer.system.files import list_folder
from trainer.types import Group, Trajectory

_CONSOLE = {
    "critic/score/mean": "reward {:.3f}",
    "actor/loss": "loss {:.3f}",
    "actor/teacher_kl": "teacher's KL {:.3f}",
    "critic/vf_explained_var": "explained {:.2f}",
    "response_length/mean": "length {:.0f}",
    "response_length/clip_ratio": "truncated {:.0%}",
    "episode/turns": "turns {:.1f}",
    "episode/tool_calls": "calls {:.2f}",
    "episode/tool_errors": "errors {:.2f}",
    "training/rollout_entropy": "entropy {:.2f}",
    "actor/grad_norm": "grad {:.2g}",
    "training/rollout_log_probs_diff_mean": "gap {:.0e}",
    "timing_s/step": "{:.1f} s",
}

log = logging.getLogger(__name__)


class MetricsLogger:
    def __init__(
        self,
        options: LoggingConfig,
        staging: Staging,
        inputs: Inputs,
        trackers: Sequence[Tracker],
        steps: int,
    ) -> None:
        self._staging, self._inputs, self._trackers, self._steps = staging, inputs, trackers, steps
        self._rollouts = None if options.rollouts_per_step == "all" else options.rollouts_per_step
        self._with_tokens = options.rollout_tokens
        # Each attempt replaces the metrics file when it starts (`rewind_logs`), and opens the new file only once. So if
        # an older attempt is still alive, its lines go to the old, unlinked file, where nobody sees them.
        self._metrics = staging.run.metrics_file.open("ab")

    def write_step(self, step: int, metrics: Metrics) -> None:
        self._staging.require_ownership()
        finite = {name: value if math.isfinite(value) else None for name, value in sorted(metrics.items())}
        with writing_to(self._staging.run.metrics_file):
            self._metrics.write(json.dumps({"step": step, **finite}).encode() + b"\n")
            self._metrics.flush()
            os.fsync(self._metrics.fileno())
        log.info("%s", console_line(step, self._steps, metrics))
        for tracker in self._trackers:
            tracker.log(step, metrics)

    def write_warning(self, warning: WarningEntry) -> None:
        for tracker in self._trackers:
            tracker.warn(warning)

    def write_rollouts(self, step: int, batch: Batch) -> None:
        """Writes a step's rollout file.

        The file gets the first `rollouts_per_step` responses of the batch, and up to as many that a filter dropped.
        """
        trained, filtered = (
            [(group, trajectory) for group in groups for trajectory in group.trajectories][: self._rollouts]
            for groups in (batch.groups, batch.filtered_groups)
        )
        advantages = (None if s.advantages is None else float(s.advantages.mean(dtype=float)) for s in batch.samples)
        lines = [self._rollout(*pair, {"advantage": value}) for pair, value in zip(trained, advantages, strict=False)]
        lines += [self._rollout(*pair, {"advantage": None, "filtered": True}) for pair in filtered]
        self._write(ROLLOUTS, step, lines)

    def write_validation(self, step: int, by_set: dict[str, list[Group]], scores: dict[str, PromptScores]) -> None:
        """Writes each prompt's scores, and `rollouts_per_step` responses of each validation set.

        The responses are spread over as many prompts as possible: every prompt's first response is taken before any
        prompt's second.
        """
        stored = json.dumps({name: asdict(entry) for name, entry in scores.items()})
        self._staging.write(prompt_scores_file(self._staging.run, step), stored)
        lines = []
        for name, groups in by_set.items():
            pairs = sorted(
                (sample, index) for index, group in enumerate(groups) for sample in range(len(group.trajectories))
            )
            for index, sample in sorted((index, sample) for sample, index in pairs[: self._rollouts]):
                prompts, group = self._inputs.validation[name], groups[index]
                lines.append(
                    {"set": name, **describe_response(self._inputs, prompts, group.row, group.trajectories[sample])}
                )
        self._write(VALIDATION, step, lines)

    def close(self) -> None:
        self._metrics.close()

    def _rollout(self, group: Group, trajectory: Trajectory, training: Response) -> Response:
        line = {
            "group_id": group.group_id,
            **describe_response(self._inputs, self._inputs.train, group.row, trajectory),
        } | training
        if group.greedy:
            line["greedy_reward"] = group.greedy.final_score.reward
        if self._with_tokens and trajectory.calls:
            calls = map(vars, trajectory.calls)
            listed = [{key: _listed(value) for key, value in call.items() if key != "experts"} for call in calls]
            line["tokens"] = {"calls": listed}
        elif self._with_tokens:
            arrays = {"ids": trajectory.token_ids, "loss_mask": trajectory.loss_mask.astype(int)}
            arrays |= {"log_probs": trajectory.log_probs, "versions": trajectory.versions}
            line["tokens"] = {name: array.tolist() for name, array in arrays.items()}
            line["tokens"] |= {"images": _listed(trajectory.images)} if trajectory.images else {}
        return line

    def _write(self, folder: str, step: int, lines: list[Response]) -> None:
        if lines:
            # A ground truth from Parquet may be a date or a decimal, which JSON can hold only as a string.
            text = "".join(json.dumps(line, default=str) + "\n" for line in lines)
            self._staging.write(responses_file(self._staging.run, folder, step), text)


def _listed(value: Any) -> Any:
    """Returns an array, a number or a tuple of image spans as plain values that JSON can hold."""
    if isinstance(value, tuple):
        return [asdict(span) | {"token_ids": span.token_ids.tolist()} for span in value]
    return np.asarray(value).tolist()


def rewind_logs(staging: Staging, trained_step: int, is_logged: bool) -> None:
    """Deletes what earlier attempts logged after the checkpoint being resumed, so that no step is logged twice."""
    run, last_logged = staging.run, trained_step if is_logged else trained_step - 1
    lines = run.metrics_file.read_text(errors="replace").splitlines(keepends=True) if run.metrics_file.exists() else []
    staging.write(run.metrics_file, "".join(line for line in lines if _step_of(line) <= last_logged))
    for folder, last in ((ROLLOUTS, trained_step), (VALIDATION, last_logged)):
        for step in response_steps(run, folder):
            if step > last:
                staging.move_aside(responses_file(run, folder, step)).unlink()
    for file in (run.path / VALIDATION).glob("step-*.prompts.json"):
        if int(file.name.removeprefix("step-").partition(".")[0]) > last_logged:
            staging.move_aside(file).unlink()
    # Steps after the checkpoint will be trained again and may get different weights, so their evaluations are invalid.
    for results in list_folder(run.evals):
        if is_checkpoint_name(results.name) and checkpoint_order(results)[0] > trained_step:
            staging.keep_as_damaged(results)


def console_line(step: int, steps: int, metrics: Metrics) -> str:
    if "actor/entropy" in metrics:
        # Supervised training samples nothing, so the learner's entropy is shown instead.
        metrics = {"training/rollout_entropy": metrics["actor/entropy"]} | metrics
    parts = [
        f"step {step}/{steps}",
        *(text.format(metrics[key]) for key, text in _CONSOLE.items() if key in metrics),
    ]
    if timeouts := metrics.get("reward/timeouts"):
        parts.append(f"{timeouts:.0f} gradings timed out")
    if skipped := metrics.get("actor/skipped_updates") or metrics.get("critic/skipped_updates"):
        parts.append(f"{skipped:.0%} of updates skipped")
    for key, value in metrics.items():
        if key.startswith("val-core/") and "/acc/mean@" in key:
            parts.append(f"{key.split('/')[1]} accuracy {value:.3f}")
        elif key.startswith("val-core/") and key.endswith("/loss"):
            parts.append(f"{key.split('/')[1]} loss {value:.3f}")
    return "  ".join(parts)


def _step_of(line: str) -> float:
    """Returns the step of a line of `metrics.jsonl`, or infinity if the line is incomplete or damaged."""
    try:
        return int(json.loads(line)["step"]) if line.endswith("\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
