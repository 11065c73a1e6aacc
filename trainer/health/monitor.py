"""Checks the health conditions at each step, gives each warning once, and stops a run that can't recover.

When a check stops a run, the checkpoint keeps the failure counts, and the run resumes at the work that failed. So if
the run is resumed without a fix, it stops at the same place, instead of advancing a little with each restart.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict

from trainer.checkpoint.staging import Staging
from trainer.config import Config
from trainer.errors import NonFiniteLogProbs, RunError, Unhealthy
from trainer.health.conditions import (
    CONDITIONS,
    ENTROPY,
    GAP,
    NON_FINITE,
    TIMEOUTS,
    TRUNCATION,
    Step,
    has_timed_out,
    non_finite_advice,
    timeouts_advice,
)
from trainer.run.health_file import HealthFile, WarningEntry
from trainer.state import Batch, HealthState, HealthWarning, Metrics, TrainState
from trainer.types import Group, Prompt, Trajectory

MAX_SKIPPED_UPDATES, MAX_TIMED_OUT_STEPS, MAX_SAMPLER_FAILURES = 3, 3, 2
"""The run is stopped after this many failures in a row, for each kind of failure."""
ALL_TIMED_OUT, SAMPLER = "all_timed_out", "sampler"
"""Two keys of `HealthState.streaks`.

Its other keys are `actor` and `critic`, which count skipped updates, and the names in `CONDITIONS`.
"""

_SWITCH = "to keep training regardless, set health.stop=false"
_AFTER_DIVERGENCE = (
    "Fix the cause and resume with --accept-changes, which goes back to the last checkpoint with finite gradients"
)

log = logging.getLogger(__name__)


class HealthMonitor:
    """Keeps `TrainState.health` and the run's `health.json` up to date. `notify` passes a warning to the trackers."""

    def __init__(
        self,
        config: Config,
        state: TrainState,
        steps: int,
        staging: Staging,
        prompt_of: Callable[[int], Prompt],
        notify: Callable[[WarningEntry], None],
    ) -> None:
        self._config, self._state, self._steps, self._staging, self._notify = config, state, steps, staging, notify
        self._prompt_of = prompt_of
        """Returns the prompt of the group with a given id."""
        self._health = state.health
        self._published = _file_contents(state.health)

    def warn(self, condition: str, message: str, step: int | None = None) -> None:
        """Gives a warning about `step`, which defaults to the step under way.

        Each condition is logged only once in a run. If the condition ends and later recurs, its entry in
        `health.json` is updated without a new log line.
        """
        step = self._step_under_way if step is None else step
        if known := self._find(condition):
            if known.ended_step is not None:
                known.step, known.message, known.ended_step = step, message, None
        else:
            self._health.warnings.append(HealthWarning(condition, step, message))
            log.warning("%s", message)
            self._notify(WarningEntry(condition, step, message, None))
        self._publish()

    def end(self, condition: str) -> None:
        """Records that a condition no longer holds, if there was a warning about it."""
        if (known := self._find(condition)) and known.ended_step is None:
            known.ended_step = max(self._state.step, known.step)
            self._publish()

    def check_prompts(self, prompts: Sequence[Prompt]) -> None:
        """Warns if the prompts' tokens have changed since the previous attempt, with the same data and settings."""
        digest, state = hashlib.sha256(), self._state
        for prompt in prompts:
            digest.update(Trajectory.of(prompt).token_ids.tobytes() if prompt.images else prompt.token_ids.tobytes())
        if state.prompt_digests.get(state.settings_digest) not in (None, digest.hexdigest()):
            self.warn(
                "tokens_changed",
                "The prompts have different tokens than in the previous attempt, although the data and settings are "
                "the same. A tool's description or the version of transformers or tokenizers has probably changed.",
            )
        state.prompt_digests = {state.settings_digest: digest.hexdigest()}

    def check_batch(self, batch: Batch) -> None:
        """Raises `Unhealthy` if every response timed out in too many batches in a row. Call it before training."""
        streak = self._health.streaks.get(ALL_TIMED_OUT, 0) + 1
        if self._config.health.stop and streak >= MAX_TIMED_OUT_STEPS and self._has_only_timeouts(batch):
            raise Unhealthy(
                f"every response timed out instead of being graded in {streak} steps in a row, so the run is stopped. "
                f"{timeouts_advice(_responses(batch.groups), self._config)} Fix the cause and resume; {_SWITCH}"
            )

    def check_update(self, model: str, is_finite: bool) -> None:
        """Counts an update of the `actor` or the `critic`, and raises `Unhealthy` if too many in a row were skipped."""
        if self._count(model, not is_finite, MAX_SKIPPED_UPDATES) and self._config.health.stop:
            self._stop_as_diverged(
                f"the {model}'s gradient was not finite in {MAX_SKIPPED_UPDATES} updates in a row, so the run is "
                f"stopped. {non_finite_advice(model)} {_AFTER_DIVERGENCE}; {_SWITCH}"
            )

    def check_sampler_failure(self, error: NonFiniteLogProbs) -> None:
        """Raises `Unhealthy` if a sampler still gives non-finite log-probs after a restart."""
        if self._count(SAMPLER, True, MAX_SAMPLER_FAILURES) and self._config.health.stop:
            self._stop_as_diverged(
                f"{error}. A restart did not help, so the run is stopped. {non_finite_advice('actor')} "
                f"{_AFTER_DIVERGENCE}"
            )

    def observe_step(self, batch: Batch) -> Metrics:
        """Checks the conditions for the step that just ended, and returns `health/NAME` for each active warning.

        Call it after the step's metrics have been added to `TrainState.metrics`.
        """
        state, health = self._state, self._health
        by_source: dict[str, list[Trajectory]] = defaultdict(list)
        for group in batch.groups:
            by_source[self._prompt_of(group.group_id).data_source] += _responses([group])
        step = Step(state.step, state.metrics, _responses(batch.groups), by_source, health, self._config)
        self._extend_history(step)
        self._count(ALL_TIMED_OUT, self._has_only_timeouts(batch))
        self._count(SAMPLER, False)
        active = {}
        for name, condition in CONDITIONS.items():
            if (finding := condition.test(step)) is None:
                continue
            if self._count(name, bool(finding), condition.steps):
                self.warn(name, str(finding), state.step)
                active[f"health/{name}"] = 1.0
            elif not finding:
                self.end(name)
        self._mark_good_weights(batch)
        self._publish()
        return active

    def observe_validation(self, metrics: Metrics) -> None:
        for key, share in metrics.items():
            if "/timed_out/mean@" in key and share == 1:
                message = f"Every response of the validation set {key.split('/')[1]} timed out instead of being graded."
                self.warn(TIMEOUTS, f"{message} {timeouts_advice([], self._config)}", self._state.step)

    @property
    def _step_under_way(self) -> int:
        return self._state.step + self._state.is_logged

    def _find(self, condition: str) -> HealthWarning | None:
        return next((warning for warning in self._health.warnings if warning.condition == condition), None)

    def _count(self, name: str, holds: bool, limit: int | None = None) -> bool:
        """Extends the streak `name` if `holds`, or else ends it. Returns whether the streak has reached `limit`.

        A streak counts the steps or updates in a row in which something went wrong. It stops growing at `limit`.
        """
        streaks = self._health.streaks
        if not holds:
            streaks.pop(name, None)
            return False
        streaks[name] = count = streaks.get(name, 0) + 1 if limit is None else min(streaks.get(name, 0) + 1, limit)
        return count == limit

    def _has_only_timeouts(self, batch: Batch) -> bool:
        return self._config.learns_from_reward and all(map(has_timed_out, _responses(batch.groups)))

    def _stop_as_diverged(self, message: str) -> None:
        self._health.has_diverged = True
        self.warn(NON_FINITE, f"{message[0].upper()}{message[1:]}.")
        raise Unhealthy(message)

    def _extend_history(self, step: Step) -> None:
        health, metrics = self._health, step.metrics
        if scores := [response.final_score.value for response in step.responses]:
            if not health.score_range:
                health.first_score = step.mean_score
            health.score_range = [min(scores + health.score_range), max(scores + health.score_range)]
        health.has_had_gradient |= step.has_gradient
        health.peak_entropy = max(health.peak_entropy, metrics.get(ENTROPY, 0.0))
        # The first steps of an off-policy run are still on-policy, so the gap between the sampler's and the learner's
        # log-probs is smaller there. Those steps are not used as the baseline.
        if health.first_gap is None and metrics.get("training/off_policy/lag_mean", 1.0) > 0:
            health.first_gap = metrics.get(GAP)

    def _mark_good_weights(self, batch: Batch) -> None:
        """Records whether the weights that the step started from gave finite gradients, and whether they were healthy.

        `HealthState.finite_updates` and `healthy_updates` identify weights by the number of updates that produced them.

        The damage from an update shows only in the following step. The run's last step has no following step, so its
        final weights are assumed to be as good as its starting weights.
        """
        state, health = self._state, self._health
        updates = state.updates - (len(batch.update_metrics) if state.step < self._steps else 0)
        # The norm of a skipped update is None.
        norms = [update.get("actor/grad_norm", update.get("critic/grad_norm")) for update in batch.update_metrics]
        if any(norms):
            health.skipping_since_step, health.has_diverged = None, False
        elif None in norms:
            health.skipping_since_step = health.skipping_since_step or state.step
        if health.streaks.keys() & {NON_FINITE, "actor", "critic"}:
            return
        # Responses are often truncated while a run learns, so truncation is unhealthy only after it causes a warning.
        is_healthy = all(
            name == TRUNCATION and count < CONDITIONS[name].steps for name, count in health.streaks.items()
        )
        # A step without a gradient may have run no forward pass, and so says less about the weights. After such a step,
        # the weights count as finite only if the step was healthy too.
        if any(norms) or is_healthy:
            health.finite_updates = updates
        if is_healthy:
            health.healthy_updates = updates

    def _publish(self) -> None:
        if (contents := _file_contents(self._health)) != self._published:
            self._published = contents
            publish_health(self._staging, self._health)


def publish_health(staging: Staging, health: HealthState) -> None:
    """Rewrites `health.json` if it is out of date. A failed write is only logged, so that it can't prevent a save."""
    if (contents := _file_contents(health)) != HealthFile.read(staging.run):
        try:
            staging.write(staging.run.health_file, contents.to_text())
        except (OSError, RunError) as error:
            log.warning("`status` may lack the latest warnings: %s", error)


def _file_contents(health: HealthState) -> HealthFile:
    return HealthFile([WarningEntry(**asdict(warning)) for warning in health.warnings], health.skipping_since_step)


def _responses(groups: Sequence[Group]) -> list[Trajectory]:
    return [response for group in groups for response in group.trajectories if response.score is not None]
