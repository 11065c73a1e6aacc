"""Runs each tracker on a separate thread, so that a tracker that fails or hangs can't stop the run."""

import contextlib
import logging
import os
import queue
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from itertools import islice

from trainer.errors import Stopped
from trainer.metrics.trackers.base import ExitStatus, TrackedRun, TrackerBackend, TrackerDisabled
from trainer.metrics.trackers.tensorboard_events import TensorBoardEvents
from trainer.metrics.trackers.wandb_run import WandbRun
from trainer.run.health_file import HealthFile, WarningEntry
from trainer.run.history import VALIDATION, read_metrics, read_responses

TRACKER_BACKENDS: dict[str, Callable[[TrackedRun], TrackerBackend]] = {
    "wandb": WandbRun,
    "tensorboard": TensorBoardEvents,
}

CLOSE_SECONDS: dict[ExitStatus, float] = {"finished": 60.0, "failed": 60.0, "stopped": 10.0}
"""How long an attempt waits for a tracker to finish. A run that was asked to stop has little time left."""
MAX_SAMPLES = 256
"""The most validation responses that a tracker is sent for one step."""

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSWORD|KEY|PROXY", re.IGNORECASE)

log = logging.getLogger(__name__)


class Tracker:
    """Queues metrics for one backend, and sends them from a thread.

    The thread first sends any earlier steps of the run that the backend lacks, and then the queued ones.
    """

    def __init__(self, name: str, run: TrackedRun) -> None:
        self._name, self._run = name, run
        self._inbox: queue.SimpleQueue[tuple[int, dict[str, float]] | WarningEntry | ExitStatus] = queue.SimpleQueue()
        self._earlier_warnings = HealthFile.read(run.folder).warnings
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._thread.is_alive():
            self._inbox.put((step, dict(metrics)))

    def warn(self, warning: WarningEntry) -> None:
        self._inbox.put(warning)

    def close(self, status: ExitStatus) -> None:
        self._inbox.put(status)
        self._thread.join(CLOSE_SECONDS[status])
        if self._thread.is_alive():
            log.warning("%s did not finish in %g s, and may lack the last steps.", self._name, CLOSE_SECONDS[status])

    def _serve(self) -> None:
        try:
            backend = TRACKER_BACKENDS[self._name](self._run)
            for step, metrics in read_metrics(self._run.folder):
                if backend.first_missing_step <= step < self._run.next_step:
                    self._send(backend, step, metrics)
            for warning in self._earlier_warnings:
                if warning.step >= backend.first_missing_step:
                    backend.warn(warning)
            while not isinstance(message := self._inbox.get(), str):
                if isinstance(message, WarningEntry):
                    backend.warn(message)
                else:
                    self._send(backend, *message)
            backend.close(message)
        except TrackerDisabled as reason:
            log.info("%s is off, since %s.", self._name, reason)
        except Exception as error:  # noqa: BLE001 (no error of a tracker may stop training)
            cause = _without_secrets(f"{type(error).__name__}: {error}")
            log.warning("%s failed, and the run continues without it: %s", self._name, cause)

    def _send(self, backend: TrackerBackend, step: int, metrics: Mapping[str, float]) -> None:
        backend.log(step, metrics, list(islice(read_responses(self._run.folder, VALIDATION, step), MAX_SAMPLES)))


@contextlib.contextmanager
def open_trackers(run: TrackedRun) -> Iterator[list[Tracker]]:
    """Starts the trackers that the config names, and tells each of them how the attempt ended."""
    trackers = [Tracker(name, run) for name in dict.fromkeys(run.config.logging.trackers)]
    status: ExitStatus = "failed"
    try:
        yield trackers
        status = "finished"
    except Stopped:
        status = "stopped"
        raise
    finally:
        for tracker in trackers:
            tracker.close(status)


def _without_secrets(text: str) -> str:
    """Replaces each secret environment variable's value by its name, since a library's error may quote the value."""
    for name, value in os.environ.copy().items():
        if _SECRET_NAME.search(name) and len(value.strip()) >= 8:
            text = text.replace(value.strip(), f"${name}")
    return text
