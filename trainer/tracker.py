"""Sends metrics to wandb from a thread of its own, so that neither its failure nor its silence stops a run."""

import logging
import os
import queue
import threading
from collections.abc import Mapping
from typing import Any

from trainer.config import Config
from trainer.run_folder import RunFolder

CLOSE_SECONDS = 10.0

log = logging.getLogger(__name__)


class Tracker:
    """Every attempt logs under the run's one id."""

    def __init__(self, config: Config, run: RunFolder, run_id: str) -> None:
        self._lines: queue.SimpleQueue[tuple[int, dict[str, float]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, args=(config, run, run_id), name="wandb", daemon=True)
        self._thread.start()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._thread.is_alive():
            self._lines.put((step, dict(metrics)))

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(CLOSE_SECONDS)

    def _serve(self, config: Config, run: RunFolder, run_id: str) -> None:
        # Compute nodes seldom have a network, so the user says when they do.
        mode: Any = os.environ.get("WANDB_MODE", "offline")
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        try:
            import wandb

            tracked = wandb.init(
                project=config.logging.project,
                id=run_id,
                name=run.path.name,
                dir=run.path,
                mode=mode,
                resume="allow" if mode == "online" else None,
                config=config.model_dump(mode="json"),
                settings=wandb.Settings(console="off", silent=True),
            )
            if mode == "offline":
                log.info("wandb is offline. To upload: wandb sync --append %s/wandb/offline-run-*", run.path)
            while line := self._lines.get():
                tracked.log(line[1], step=line[0])
            tracked.finish()
        except Exception as error:  # noqa: BLE001 (training goes on, whatever it was)
            log.warning("wandb failed, and the run goes on without it: %s: %s", type(error).__name__, error)
