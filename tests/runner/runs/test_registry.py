"""Finding runs by a Slurm job id."""

import pytest

from runner.host.launch import Submission
from runner.host.tickets import LaterJobs
from runner.runs.registry import find_runs
from trainer.errors import BadInput
from trainer.run.folder import RunFolder
from trainer.run.identity import new_record
from trainer.system.files import write_json


def submitted(folder, job_id, is_local=False):
    folder.mkdir(exist_ok=True)
    run = RunFolder(folder)
    write_json(run.record_file, new_record(run, {}))
    Submission(is_local, "login", 0, 1, job_id).write(run)
    return run


def test_a_job_id_finds_its_run_unless_a_run_has_that_name(tmp_path):
    first, second = submitted(tmp_path / "first", "7"), submitted(tmp_path / "second", "71_3")
    LaterJobs(Submission.read(first).time, ["9"]).write(first)
    assert [find_runs(job_id, tmp_path) for job_id in ("7", "9", "71", "71_3")] == [[first]] * 2 + [[second]] * 2
    named = submitted(tmp_path / "7", "12")
    assert find_runs("7", tmp_path) == [named]


@pytest.mark.parametrize("job_id", ["7", "8_2", "4242"], ids=["replaced", "another task", "process id"])
def test_only_the_slurm_jobs_of_the_latest_submission_count(tmp_path, job_id):
    submitted(tmp_path / "resumed", "7")
    submitted(tmp_path / "resumed", "8_1")
    submitted(tmp_path / "local", "4242", is_local=True)
    with pytest.raises(BadInput, match=f"no run's latest submission has the Slurm job {job_id};"):
        find_runs(job_id, tmp_path)


def test_an_id_that_unrelated_runs_share_is_refused(tmp_path):
    submitted(tmp_path / "here", "7")
    submitted(tmp_path / "there", "7")
    with pytest.raises(BadInput, match=r"several runs have had job 7; name one: here, there$"):
        find_runs("7", tmp_path)
