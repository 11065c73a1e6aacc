"""Finds the checkpoints for a validation job, which evaluates a run's checkpoints while the run is still training."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator

from trainer.checkpoint.selection import Weights
from trainer.checkpoint.store import readable_checkpoints
from trainer.config.schema import ValidationConfig
from trainer.errors import Stopped
from trainer.run.folder import AttemptFolder, RunFolder, checkpoint_order
from trainer.system.stop import Heartbeat, StopRequest

FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 2.0, 30.0
"""The shortest and longest interval between polls of the run.

Polls slow down over time, because each reads several files on shared storage. Within these limits, the interval is a
twentieth of the time since this job began following the run.
"""
SILENCE_SECONDS = 600.0
"""The run is presumed dead once its head node has written no heartbeat for this long.

This job also waits this long for the run's first attempt to begin.
"""

log = logging.getLogger(__name__)


async def follow_run(
    run: RunFolder,
    first_attempt: int,
    options: ValidationConfig,
    attempt: AttemptFolder,
    heartbeat: Heartbeat,
    stop: StopRequest,
) -> AsyncIterator[Weights]:
    """Yields the starting model, and then each checkpoint that is due for validation, until the run has ended.

    The run's attempts before `first_attempt` belong to earlier submissions, so their outcomes are ignored.

    If the run goes back to the queue, this job's devices would sit idle. In that case this function raises `Stopped`,
    and the supervisor requeues this job so that it starts again when the run does.
    """
    yield Weights()
    seen, started = {0}, time.monotonic()
    while True:
        stop.check()
        # The record is read before the checkpoints. So if the record says that the run has ended, no checkpoint can be
        # missing from the list below.
        record = run.read_record()
        # A checkpoint whose name has a suffix, as in `step-000010-1`, may hold mid-step weights, so it is skipped.
        due = [
            checkpoint
            for checkpoint in readable_checkpoints(run)
            for step, serial in [checkpoint_order(checkpoint.path)]
            if not serial and step not in seen and options.is_due(step, record.get("steps"))
        ]
        for checkpoint in due:
            seen.add(checkpoint.manifest.step)
            yield Weights(checkpoint)
        if due:
            continue
        last = record["attempts"][-1] if record["attempts"] else None
        is_current = last is not None and last["number"] >= first_attempt
        if last and is_current and last["outcome"] not in (None, "requeued"):
            log.info("The run has ended (%s), and all its due checkpoints are evaluated.", last["outcome"])
            return
        if last and is_current and last["outcome"] is None and _is_alive(run.attempt(last["number"])):
            # Waiting for a live run counts as progress, so the supervisor doesn't give up on this job.
            attempt.progress_file.touch()
        elif (last and is_current) or time.monotonic() - started > SILENCE_SECONDS:
            log.info("The run is not running, so this job goes back to the queue until it is.")
            raise Stopped
        heartbeat.beat()
        seconds = min(max((time.monotonic() - started) / 20, FIRST_POLL_SECONDS), LAST_POLL_SECONDS)
        await stop.cancel_on_stop(asyncio.sleep(seconds))


def _is_alive(attempt: AttemptFolder) -> bool:
    pulse = attempt.node_heartbeat_file(0)
    return not pulse.exists() or time.time() - pulse.stat().st_mtime < SILENCE_SECONDS
