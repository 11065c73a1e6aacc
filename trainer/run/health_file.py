"""The schema of `health.json`, in which the trainer records a run's health for `status`, `report` and the supervisor.

The supervisor imports this on the host, so it needs only the standard library of Python 3.9.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field

from trainer.run.folder import RunFolder


@dataclass(frozen=True)
class WarningEntry:
    condition: str
    step: int
    message: str
    ended_step: int | None
    """The step at which the condition ended, or None if it still holds."""

    @property
    def text(self) -> str:
        ending = "" if self.ended_step is None else f" (ended at step {self.ended_step})"
        return f"warning at step {self.step}{ending}: {self.message}"


@dataclass(frozen=True)
class HealthFile:
    """The contents of `health.json`. The file doesn't exist until the run has a warning or a skipped update."""

    warnings: list[WarningEntry] = field(default_factory=list)
    skipping_since_step: int | None = None
    """The step since which the run has been skipping its updates, or None if it is not skipping them."""

    def to_text(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"

    @classmethod
    def read(cls, run: RunFolder) -> HealthFile:
        """Reads a run's `health.json`. A damaged file becomes a `WarningEntry`, so that the run can still be listed."""
        try:
            fields = json.loads(run.health_file.read_bytes())
            since = fields["skipping_since_step"]
            return cls([WarningEntry(**entry) for entry in fields["warnings"]], None if since is None else int(since))
        except (FileNotFoundError, NotADirectoryError):
            return cls()
        except (OSError, ValueError, TypeError, KeyError):
            message = f"{run.health_file} is unreadable. The run's log has its warnings."
            return cls([WarningEntry("unreadable", run.saved_step(), message, None)])
