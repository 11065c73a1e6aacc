"""What a run tells its user: `metrics.jsonl`, the rollout files, a console line a step, and the trackers."""

import json
import logging
import math
import os
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from trainer.checkpoint.staging import Staging
from trainer.config.schema import LoggingConfig
from trainer.inputs import Inputs
from trainer.progress import Metrics
from trainer.run_folder import list_folder, step_name
from trainer.tracker import Tracker
from trainer.types import Group

ROLLOUTS, VALIDATION = "rollouts", "validation"

_CONSOLE = {
    "critic/score/mean": "reward {:.3f}",
    "response_length/mean": "length {:.0f}",
    "response_length/clip_ratio": "truncated {:.0%}",
    "actor/entropy": "entropy {:.2f}",
    "actor/grad_norm": "grad {:.2g}",
    "training/rollout_log_probs_diff_mean": "gap {:.0e}",
    "timing_s/step": "{:.1f} s",
}

log = logging.getLogger(__name__)


class Journal:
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
        # Held open, because a successor replaces the file: lines of a superseded attempt go nowhere.
        self._metrics = staging.run.metrics_file.open("ab")

    def write_step(self, step: int, metrics: Metrics) -> None:
        self._staging.require_ownership()
        finite = {name: value if math.isfinite(value) else None for name, value in sorted(metrics.items())}
        self._metrics.write(json.dumps({"step": step, **finite}).encode() + b"\n")
        self._metrics.flush()
        os.fsync(self._metrics.fileno())
        log.info("%s", console_line(step, self._steps, metrics))
        for tracker in self._trackers:
            tracker.log(step, metrics)

    def write_rollouts(self, step: int, groups: Sequence[Group]) -> None:
        self._write(ROLLOUTS, step, list(self._responses(groups)))

    def write_validation(self, step: int, by_set: dict[str, list[Group]]) -> None:
        lines = [{"set": name, **line} for name, groups in by_set.items() for line in self._responses(groups)]
        self._write(VALIDATION, step, lines)

    def close(self) -> None:
        self._metrics.close()
        for tracker in self._trackers:
            tracker.close()

    def _responses(self, groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
        pairs = ((group, trajectory) for group in groups for trajectory in group.trajectories)
        for group, trajectory in islice(pairs, self._rollouts):
            score = trajectory.verdict
            own = {
                "row": group.row,
                "prompt": self._inputs.tokenizer.decode(trajectory.token_ids[: trajectory.prompt_length].tolist()),
                "response": self._inputs.response_text(trajectory.response_ids),
                "reward": score.reward,
                "score": score.value,
                "response_tokens": trajectory.response_length,
                "truncated": trajectory.finish == "length",
                "timed_out": score.timed_out,
            }
            yield own | {name: value for name, value in score.fields.items() if name not in own}

    def _write(self, folder: str, step: int, lines: list[dict[str, Any]]) -> None:
        if lines:
            file = self._staging.run.path / folder / f"{step_name(step)}.jsonl"
            self._staging.write(file, "".join(json.dumps(line) + "\n" for line in lines))


def rewind_journal(staging: Staging, trained_step: int, is_logged: bool) -> None:
    """Forgets what a lost attempt wrote after its last checkpoint, so that each step stands once."""
    run, last_logged = staging.run, trained_step if is_logged else trained_step - 1
    lines = run.metrics_file.read_text(errors="replace").splitlines(keepends=True) if run.metrics_file.exists() else []
    staging.write(run.metrics_file, "".join(line for line in lines if _step_of(line) <= last_logged))
    for folder, last in ((ROLLOUTS, trained_step), (VALIDATION, last_logged)):
        for file in list_folder(run.path / folder):
            number = file.stem.removeprefix("step-")
            if number.isdecimal() and int(number) > last:
                staging.withdraw(file).unlink()


def console_line(step: int, steps: int, metrics: Metrics) -> str:
    parts = [
        f"step {step}/{steps}",
        *(text.format(metrics[key]) for key, text in _CONSOLE.items() if key in metrics),
    ]
    if timeouts := metrics.get("reward/timeouts"):
        parts.append(f"{timeouts:.0f} gradings timed out")
    for key, value in metrics.items():
        if key.startswith("val-core/") and "/acc/mean@" in key:
            parts.append(f"{key.split('/')[1]} accuracy {value:.3f}")
    return "  ".join(parts)


def _step_of(line: str) -> float:
    try:
        return int(json.loads(line)["step"]) if line.endswith("\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
