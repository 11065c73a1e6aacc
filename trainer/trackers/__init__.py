"""Copies of a run's metrics for other tools: wandb and TensorBoard."""

from trainer.trackers.destination import TrackedRun
from trainer.trackers.tracker import Tracker, open_trackers

__all__ = ["TrackedRun", "Tracker", "open_trackers"]
