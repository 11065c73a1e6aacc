"""Tests of the errors and warnings for resuming a run. The local runs here are enqueued, but never started."""

import pytest

from runner.job.plan import make_plan
from runner.slurm.enqueue import clear_pending
from runner.submission.dependencies import depend_on_parent
from runner.submission.run import SubmitOptions, submit
from tests.support.models import save_tiny_model
from trainer.errors import BadInput

LINEAR = "optim.schedule=linear"


@pytest.fixture
def trained(task, monkeypatch):
    monkeypatch.setattr("runner.checks.preflight.check_functions", lambda *_: None)
    return task.train(LINEAR, "trainer.steps=1")


def enqueue_run(task, *arguments, **options):
    plan = make_plan(task.job_file, (LINEAR, *arguments), None, True)
    assert submit(plan, SubmitOptions(**options))
    return plan


def test_steps_past_the_schedules_end_are_announced(task, trained, caplog):
    clear_pending([enqueue_run(task)])
    assert "schedule was fixed at step 1 when the run began, so later steps have a learning rate of 0." in caplog.text


def test_accepted_changes_of_the_model_must_fit_the_checkpoint(task, trained, tmp_path, caplog):
    wider, before = save_tiny_model(tmp_path / "wider", intermediate_size=96), trained.record_file.read_text()
    for change, message in (
        (f"model.path={wider}", "the shapes of the weights"),
        ("model.lora.rank=2", "has no adapter"),
    ):
        with pytest.raises(BadInput, match=message):
            enqueue_run(task, change, accept_changes=True)
    assert trained.record_file.read_text() == before
    clear_pending([enqueue_run(task, f"model.path={save_tiny_model(tmp_path / 'other', seed=5)}", accept_changes=True)])
    assert "Training continues from the checkpoint's weights" in caplog.text


def test_a_model_that_a_live_run_needs_is_not_replaced(task, trained, caplog):
    follower = enqueue_run(task, "name=next", f"model.path={trained.model}")
    for options in ({}, {"restart": True}):
        with pytest.raises(BadInput, match=f"next is pending and needs {trained.model} as it is"):
            enqueue_run(task, **options)
    clear_pending([follower])
    clear_pending([enqueue_run(task)])
    assert "next is interrupted and needs" in caplog.text


def test_a_run_that_waits_for_the_next_model_does_not_block_resuming(task, trained):
    parent = enqueue_run(task)
    follower = make_plan(task.job_file, ("name=next", f"model.path={trained.model}"), None, True)
    assert submit(*depend_on_parent(trained, [follower]), SubmitOptions())
    clear_pending([parent])
    clear_pending([enqueue_run(task), follower])
