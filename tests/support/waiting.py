"""Waits for what another process does."""

import time


def wait_for(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


def wait_for_step(run, step, seconds=180):
    wait_for(lambda: run.last_metrics().get("step", -1) >= step, f"step {step}", seconds)
