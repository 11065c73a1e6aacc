"""What the first node's supervisor makes of the other nodes' pulses."""

import itertools
from types import SimpleNamespace

import pytest

from runner.host import watch
from runner.host.attempts import AttemptFiles, Pulse
from runner.job.make_launch import make_launch
from runner.job.plan import make_plan


@pytest.mark.parametrize("is_alive", [False, True])
def test_a_node_is_missed_even_if_the_trainer_fails_the_moment_that_it_is_lost(task, tmp_path, monkeypatch, is_alive):
    files, counts, clock = AttemptFiles(tmp_path), itertools.count(1), [0.0]
    files.write_pulse(1, Pulse(0, 0))

    def wait_for_signal(seconds):
        clock[0] += seconds
        if is_alive:
            files.write_pulse(1, Pulse(next(counts), 0))

    monkeypatch.setattr(watch, "take_stop_signal", wait_for_signal)
    monkeypatch.setattr(watch, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    launch = make_launch(make_plan(task.job_file, (), None, False), [], None)
    lookout = watch.Lookout(watch.Watch(files, 0, tmp_path), task.run(), launch, ["n1", "n2"], None, None)
    assert lookout.until_exit(SimpleNamespace(poll=lambda: 1)).silent_nodes == ([] if is_alive else ["n2"])
    assert (clock[0] < 1) == is_alive
