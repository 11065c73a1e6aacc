"""Waits for what another process does."""

import time


def wait_for(condition, what, seconds=600):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


def wait_for_step(run, step, seconds=600, or_until=lambda: None):
    def is_there():
        assert or_until() is None, "the trainer ended"
        assert not run.exists() or '"outcome": "failed"' not in run.record_file.read_text(), run.read_record()[
            "attempts"
        ]
        return run.last_metrics().get("step", -1) >= step

    wait_for(is_there, f"step {step}", seconds)
