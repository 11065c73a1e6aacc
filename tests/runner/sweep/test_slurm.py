"""Sweeps on a real two-node Slurm cluster, with the stub trainer."""

import csv
import json
import os
import shutil

import pytest

from runner.host.attempts import read_attempts
from tests.support.stub_trainer import unbroken_weights
from tests.support.task import metrics_of, succeeded, weights_of
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.usefixtures("stub_trainer")]

REWARD = """
import os
import time


def compute_score(solution_str, role, folder):
    if os.path.exists(f"{folder}/{role}.fails"):
        raise ValueError("fails by design")
    while os.path.exists(f"{folder}/{role}.waits"):
        open(f"{folder}/{role}.arrived", "w").close()
        time.sleep(0.05)
    return sum(character.isdigit() for character in solution_str) / 8
"""


def statuses(cluster):
    """Returns the status of each point, by its name."""
    listed = json.loads(succeeded(cluster.runner("status", "tiny", "--json")))
    return {status["name"].removeprefix("tiny/"): status for status in listed}


def states(cluster):
    return [status["state"] for status in statuses(cluster).values()]


def most_at_once(runs):
    attempts = [attempt for run in runs for attempt in read_attempts(run)]
    return max(sum(other.started <= attempt.started < other.ended for other in attempts) for attempt in attempts)


def test_four_points_run_two_at_a_time_through_a_preemption_and_a_failure_and_only_the_rest_runs_again(
    task, start_cluster
):
    cluster, folder = start_cluster(), task.folder
    runs = {role: task.run(f"tiny/role={role}") for role in "abcde"}
    (folder / "reward.py").write_text(REWARD)
    task.job_file.write_text(
        task.job_file.read_text()
        + f"set: {{reward.kwargs.folder: {folder}, reward.trial: false}}\nmax_attempts_without_progress: 1\n"
        + "sweep: {grid: {reward.kwargs.role: [a, b, c, d]}, max_parallel: 2}\n"
    )
    for name in ("a.waits", "b.waits", "c.fails"):
        (folder / name).touch()
    assert "4 to run (4 new), 2 device-hours" in succeeded(cluster.runner("submit", task.job_file))
    wait_for(lambda: (folder / "a.arrived").exists() and (folder / "b.arrived").exists(), "two points to grade")
    first = statuses(cluster)
    array = first["role=a"]["job_id"].partition("_")[0]
    assert [(status["job_id"], status["state"], status["reason"]) for status in first.values()] == [
        *((f"{array}_{task_id}", "running", "") for task_id in (0, 1)),
        *((f"{array}_{task_id}", "pending", "JobArrayTaskLimit (max_parallel)") for task_id in (2, 3)),
    ]
    by_job_id = json.loads(succeeded(cluster.runner("status", array, "--json")))
    assert [status["job_id"] for status in by_job_id] == [f"{array}_{task_id}" for task_id in range(4)]

    # With `b` gone and the others held, `a` has its node to itself.
    cluster.shell("scontrol", "hold", f"{array}_[2-3]")
    (folder / "b.waits").unlink()
    wait_for(lambda: read_attempts(runs["b"])[0].ended, "b to finish")
    node = read_attempts(runs["a"])[0].nodes[0]
    cluster.shell("sbatch", "--partition=high", f"--nodelist={node}", "--exclusive", "-o/dev/null", "--wrap=true")
    wait_for(runs["a"].attempt(1).stop_file.exists, "the preemption")
    (folder / "a.waits").unlink()
    cluster.shell("scontrol", "release", f"{array}_[2-3]")
    followed = cluster.runner("logs", "-f", "tiny")

    assert followed.returncode == 1 and "role=a | " in followed.stdout and "3 finished, 1 failed" in followed.stdout
    ended = statuses(cluster)
    assert [(status["state"], status["step"], status["restarts"]) for status in ended.values()] == [
        *(("finished", 3, 1), ("finished", 3, 0)),
        *(("failed", 0, 0), ("finished", 3, 0)),
    ]
    assert "ValueError: fails by design" in ended["role=c"]["reason"].splitlines()[0]
    assert [attempt.cause for attempt in read_attempts(runs["a"])] == ["preempted", "finished"]
    assert weights_of(runs["a"]) == weights_of(runs["d"]) == unbroken_weights(3)
    assert most_at_once([runs[role] for role in "abcd"]) == 2
    row = succeeded(cluster.runner("status", "tiny")).splitlines()[1].split()
    assert row[:5] == ["tiny/role=a", "finished", "3/3", f"{metrics_of(runs['a'])[-1]['critic/score/mean']:.3f}", "1"]
    succeeded(cluster.runner("report", "tiny", f"--csv={folder}/table.csv", f"--html={folder}/report.html"))
    with (folder / "table.csv").open(encoding="utf-8-sig") as table:
        rows = {row["reward.kwargs.role"]: row for row in csv.DictReader(table)}
    assert [rows[role]["state"] for role in "abcd"] == ["finished", "finished", "failed", "finished"]
    assert "fails by design" in (folder / "report.html").read_text()

    (folder / "c.fails").unlink()
    (folder / "reward.py").write_text("{ half an edit")
    records = [runs[role].record_file.read_bytes() for role in "abd"]
    again = cluster.runner("submit", task.job_file, "--sweep", "reward.kwargs.role=[a, b, c, d, e]", "--wait")
    assert "2 to run (1 failed, 1 new)" in succeeded(again) and "3 left as they are (3 finished)" in again.stdout
    assert f"Changed since the sweep was frozen: {folder}/reward.py" in again.stderr
    assert states(cluster) == ["finished"] * 5
    assert [runs[role].record_file.read_bytes() for role in "abd"] == records
    assert weights_of(runs["c"]) == weights_of(runs["e"]) == weights_of(runs["d"])
    assert cluster.job_processes() == []


def test_further_arrays_wait_their_turn_and_points_are_cancelled_and_resumed_alone(task, start_cluster, tmp_path):
    cluster = start_cluster(EXTRA="MaxArraySize=3")
    axes = ("--sweep=resources.nodes=[1, 2]", "--sweep=seed=[1, 2, 3, 4]", "sweep.max_parallel=2")
    refused = cluster.runner("submit", task.job_file, "--sweep=resources.nodes=[1, 3]")
    assert refused.returncode == 2 and "(point tiny/nodes=3)" in refused.stderr
    assert not cluster.shell("squeue", "--noheader")

    succeeded(cluster.runner("submit", task.job_file, *axes, "slurm.extra.hold=true"))
    ids = [status["job_id"] for status in statuses(cluster).values()]
    first, second, third, fourth = dict.fromkeys(job_id.partition("_")[0] for job_id in ids)
    assert ids == [*(f"{first}_{n}" for n in range(3)), second, *(f"{third}_{n}" for n in range(3)), fourth]
    rows = cluster.shell("squeue", "--noheader", "--format=%i %D %E").replace("(unfulfilled)", "").splitlines()
    assert set(rows) == {
        f"{first}_[0-2%2] 1 (null)",
        f"{second} 1 afterany:{first}_*",
        f"{third}_[0-2%2] 2 afterany:{first}_*,afterany:{second}",
        f"{fourth} 2 afterany:{third}_*",
    }

    assert succeeded(cluster.runner("cancel", "tiny/nodes=1,seed=2")) == "tiny/nodes=1,seed=2 is cancelled.\n"
    assert ids[1] not in cluster.shell("squeue", "--noheader", "--array", "--format=%i").split()
    spies = tmp_path / "spies"
    spies.mkdir()
    for name in ("squeue", "sacct", "scontrol"):
        (spies / name).write_text(f'#!/bin/sh\necho {name} >>{spies}/calls\nexec {shutil.which(name)} "$@"\n')
        (spies / name).chmod(0o755)
    table = succeeded(cluster.runner("status", env={"PATH": f"{spies}:{os.environ['PATH']}"}))
    assert table.endswith("7 pending, 1 cancelled\n") and (spies / "calls").read_text() == "squeue\n"

    assert "1 to run (1 cancelled)" in succeeded(cluster.runner("resume", "tiny"))
    assert states(cluster) == ["pending"] * 8
    succeeded(cluster.runner("cancel", "tiny"))
    assert states(cluster) == ["cancelled"] * 8 and not cluster.shell("squeue", "--noheader")
