"""Ends a run for good. It saves first, so `resume` can still take it up."""

import subprocess
from dataclasses import replace

from runner.launch import Submission
from runner.status import Status
from trainer.errors import RunError


def cancel(status: Status) -> None:
    submission = Submission.read(status.run)
    assert submission is not None and submission.job_id is not None
    # Supervisors read this, so it holds even against a requeue that is under way.
    replace(submission, is_cancelled=True).write(status.run)
    # A running job ends itself, with as long as it needs to save; `scancel` would allow only KillWait.
    if submission.is_local or (status.state == "running" and not status.reason):
        return
    try:
        reply = subprocess.run(["scancel", submission.job_id], capture_output=True, text=True)
    except OSError as error:
        raise RunError(f"scancel: {error.strerror}; job {submission.job_id} will end as soon as it starts") from error
    if reply.returncode:
        raise RunError(f"{reply.stderr.strip()}; job {submission.job_id} will end as soon as it starts")
