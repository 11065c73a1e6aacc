"""Which sequences of steps are warned of, without a model."""

from dataclasses import replace

import numpy as np
import pytest

from trainer.checkpoint.staging import Staging
from trainer.config import Config
from trainer.errors import Unhealthy
from trainer.health.conditions import GAP
from trainer.health.monitor import HealthMonitor
from trainer.run.folder import RunFolder
from trainer.score import Score
from trainer.state import Batch, TrainState
from trainer.types import Group, Prompt, Trajectory

MIXED, WRONG, RIGHT = [0, 1], [0, 0], [1, 1]
TEACHER = {"distillation": {"teacher": {"path": "/"}, "task_weight": 0}}
OFF_POLICY = {"trainer": {"mode": "one_step_off"}}


def step(scores, **metrics):
    """Returns a step's scores and metrics. A metric of None is left out."""
    spread = float(len(set(scores)) > 1)
    usual = {"norm": spread, "cut": 0.0, "entropy": 1.0, "gap": 0.01, "high": spread, "low": -spread, "acc": None}
    names = ("actor/grad_norm", "response_length/clip_ratio", "training/rollout_entropy", GAP)
    names += ("critic/advantages/max", "critic/advantages/min", "reward/acc")
    values = zip(names, (usual | metrics).values(), strict=True)
    return scores, {name: value for name, value in values if value is not None}


def prompt_of(group_id):
    return Prompt(group_id, np.zeros(1, np.int32), "1", "judged" if group_id == 9 else "sums", {})


def monitor_of(folder, settings, state):
    config = Config.model_validate({"model": {"path": "/"}, "data": {"train": "/"}, **settings})
    return HealthMonitor(config, state, 100, Staging(RunFolder(folder)), prompt_of, lambda warning: None)


@pytest.mark.parametrize(
    ("settings", "steps", "expected"),
    [
        ({}, [step(WRONG)] * 4 + [step(MIXED)] + [step(WRONG)] * 4, {}),
        ({}, [step(RIGHT)] * 5, {"no_gradient": 5}),
        ({}, [step([-1, 0])] + [step([0, 0], entropy=0.0, cut=1.0)] * 9, {}),
        ({}, [step([0, 0.1])] + [step([0.1, 0.1], acc=0.0)] * 5, {"no_gradient": 6}),
        ({}, [step([0, 10], acc=5.0)] + [step([2, 2], acc=2.0)] * 5, {"no_gradient": 6}),
        ({}, [step([0, 10], acc=5.0)] + [step([9, 9], acc=9.0)] * 5, {}),
        ({"algorithm": {"kl": {"coefficient": 0.1}}}, [step(WRONG, norm=0.01)] * 5, {"no_gradient": 5}),
        ({"algorithm": {"advantage": "gae"}}, [step(WRONG, norm=None, cut=1.0)] * 9, {}),
        ({"algorithm": {"advantage": "gae"}}, [step(WRONG, norm=1.0, high=2.0)] * 5, {"no_gradient": 5}),
        (TEACHER, [step(WRONG, norm=1.0)] + [step(WRONG, norm=1.0, cut=1.0, entropy=0.0)] * 9, {}),
        ({"algorithm": {"loss": "supervised"}}, [step([], norm=1.0, cut=None, entropy=None, gap=None)] * 9, {}),
        ({}, [step([0, 0, 0, 1], cut=0.95)] * 8, {"truncation": 8}),
        ({}, [step([0, 0, 0, 1], cut=1.0)] + [step(MIXED, cut=1.0)] * 9, {}),
        ({}, [step(MIXED)] + [step(MIXED, entropy=0.05)] * 5, {"entropy_collapse": 6}),
        ({}, [step(MIXED, entropy=0.05)] * 9, {}),
        ({}, [step(MIXED, gap=gap) for gap in (1e-6, 1e-3, 0.02, 0.03, 0.04)], {}),
        ({}, [step(MIXED, gap=gap) for gap in (0.01, 0.06, None, 0.08, 0.1)], {"sampler_gap": 5}),
        ({}, [step(MIXED, gap=0.5)] * 3, {"sampler_gap": 3}),
        (OFF_POLICY, [step(MIXED, gap=gap) for gap in (0.1, 0.3, 0.3, 0.3, 0.5, 0.6, 0.7)], {"sampler_gap": 7}),
    ],
)
def test_only_a_run_in_trouble_is_warned(tmp_path, settings, steps, expected):
    state, start = TrainState("id", "digest", 100), Trajectory.start(np.zeros(1, np.int32))
    monitor = monitor_of(tmp_path, settings, state)
    for scores, state.metrics in steps:
        state.step += 1
        monitor.observe_step(
            Batch([Group(0, 0, tuple(replace(start, score=Score(score)) for score in scores))], [], [])
        )
    assert {warning.condition: warning.step for warning in state.health.warnings} == expected


def warnings_after(folder, scores_by_group, steps):
    state, start = TrainState("id", "digest", 100), Trajectory.start(np.zeros(1, np.int32))
    monitor, state.metrics = monitor_of(folder, {}, state), step(MIXED)[1]
    responses = [tuple(replace(start, score=score) for score in scores) for scores in scores_by_group]
    for state.step in range(1, steps + 1):
        monitor.observe_step(Batch([Group(index, index, group) for index, group in enumerate(responses)], [], []))
    return {warning.condition: warning.message for warning in state.health.warnings}


def test_the_overlong_penalty_does_not_hide_a_constant_reward(tmp_path):
    warnings = warnings_after(tmp_path, [[Score(0.0), Score(0.0, penalty=-0.5)]], steps=5)
    assert "Every response scores 0" in warnings["no_gradient"] and "overlong penalty" in warnings["no_gradient"]


def test_a_dead_judge_of_a_small_source_is_named(tmp_path):
    graded, late = [Score(0.0), Score(1.0)] * 4, [Score(0.0, timed_out=True)] * 8
    assert warnings_after(tmp_path, [late] + [graded] * 9, steps=1) == {}
    warnings = warnings_after(tmp_path, [graded] * 9 + [late], steps=1)
    assert warnings["timeouts"].startswith("All 8 responses to the data source judged timed out")


def test_only_skipped_updates_of_one_model_in_a_row_stop_the_run(tmp_path):
    monitor = monitor_of(tmp_path, {}, TrainState("id", "digest", 100))
    for is_finite in (False, False, True, False, False):
        monitor.check_update("critic", is_finite)
        monitor.check_update("actor", True)
    with pytest.raises(Unhealthy, match=r"critic\.lr is too high"):
        monitor.check_update("critic", False)
