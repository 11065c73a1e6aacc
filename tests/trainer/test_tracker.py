import json

import pytest

from tests.support.task import metrics_of
from trainer.checkpoint.state import read_progress
from trainer.errors import RunError
from trainer.journal import Journal

TRACKED = ("logging.trackers=[wandb]", "logging.project=tests")


@pytest.mark.slow
def test_a_run_that_dies_after_its_checkpoint_keeps_one_id_and_each_step_once(task, monkeypatch):
    write_step = Journal.write_step

    def die_at_six(self, step, metrics):
        write_step(self, step, metrics)
        if step == 6:
            raise RunError("injected")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="injected"):
        patch.setattr(Journal, "write_step", die_at_six)
        task.train(*TRACKED, "checkpoint.every_steps=4", "trainer.steps=7")
    assert task.run().saved_step() == 4
    run = task.train(*TRACKED, "checkpoint.every_steps=4", "trainer.steps=7")

    run_id = json.loads(run.record_file.read_text())["id"]
    files = sorted((run.path / "wandb").glob("offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{run_id}.wandb"] * 2
    assert all(b"tests" in file.read_bytes() and b"actor/grad_norm" in file.read_bytes() for file in files)
    assert read_progress(run.checkpoints / "step-000007").run_id == run_id
    assert [line["step"] for line in metrics_of(run)] == list(range(1, 8))


def test_a_failing_tracker_does_not_stop_training(task, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_MODE", "no-such-mode")
    assert len(metrics_of(task.train(*TRACKED))) == 3
    assert "wandb failed, and the run goes on without it" in caplog.text
