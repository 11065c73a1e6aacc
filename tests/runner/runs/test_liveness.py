"""Querying and cancelling live jobs through Slurm's commands."""

from types import SimpleNamespace

import pytest

from runner.host.attempts import Attempt, record_attempt
from runner.host.launch import Submission
from runner.runs.cancel import cancel
from runner.runs.liveness import QueueEntry
from runner.runs.status import read_statuses
from runner.slurm.executors import parent_job
from trainer.errors import RunError
from trainer.run.folder import RunFolder
from trainer.run.identity import new_record
from trainer.system.files import write_json


def pending_run(folder, monkeypatch, **commands):
    """Returns a run whose job is 7. Each of `commands` is the shell line that stands in for a command of Slurm."""
    for name, line in commands.items():
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(folder))
    run = RunFolder(folder)
    write_json(run.record_file, new_record(run, {}))
    Submission(False, "login", 0, 1, "7").write(run)
    return run


def test_a_failed_scancel_is_reported_with_slurms_reason(tmp_path, monkeypatch):
    failing = 'echo "scancel: error: Socket timed out" >&2; exit 1'
    run = pending_run(tmp_path, monkeypatch, squeue='echo "7|PENDING|1:00|Priority"', scancel=failing)
    with pytest.raises(RunError) as error:
        cancel(read_statuses([run]))
    assert str(error.value) == "scancel: error: Socket timed out; job 7 is still in Slurm's queue, so cancel it again"
    assert Submission.read(run).is_cancelled


def test_the_shells_filters_for_squeue_and_scancel_hide_no_job(tmp_path, monkeypatch):
    monkeypatch.setenv("SQUEUE_PARTITION", "another")
    monkeypatch.setenv("SCANCEL_PARTITION", "another")
    run = pending_run(
        tmp_path,
        monkeypatch,
        squeue='[ -n "$SQUEUE_PARTITION" ] || echo "7|PENDING|1:00|Priority"',
        scancel=f'[ -n "$SCANCEL_PARTITION" ] || echo "$@" > {tmp_path}/cancelled',
    )
    (status,) = read_statuses([run])
    assert (status.state, status.reason) == ("pending", "Priority")
    cancel([status])
    assert (tmp_path / "cancelled").read_text() == "7\n"


def test_a_job_whose_id_was_never_recorded_is_found_by_its_attempt(task, monkeypatch):
    run = task.run()
    run.path.mkdir(parents=True)
    write_json(run.record_file, new_record(run, {}))
    Submission(is_local=False, host="elsewhere", time=0, first_attempt=1).write(run)
    assert read_statuses([run])[0].state == "failed"
    record_attempt(run, Attempt(1, "812", ["n1"], 1, 0, None, 0))
    monkeypatch.setattr(
        "runner.runs.current_job.ask_slurm", lambda jobs: {None: {job.job_id: QueueEntry("RUNNING") for job in jobs}}
    )
    assert [(status.state, status.job_id) for status in read_statuses([run])] == [("running", "812")]
    assert parent_job(SimpleNamespace(after=run, cluster=None)) == "812"
