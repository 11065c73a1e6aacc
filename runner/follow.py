"""Follows a run in the terminal until it ends: its log, under a progress bar."""

import re
import time

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from runner.logs import LogReader, plain
from runner.status import PENDING, Status, read_statuses
from trainer.run_folder import RunFolder

POLL_SECONDS = 0.25
MIN_QUESTION_SECONDS, MAX_QUESTION_SECONDS = 1.0, 30.0
"""Slurm is asked less and less often while the run's record stands still."""

_STEP = re.compile(r"\d\d:\d\d:\d\d (?:Ready at step|step) (\d+)(?: of |/)(\d+)")


def follow(run: RunFolder, reader: LogReader, console: Console) -> Status:
    """Returns when the run is over and has given its nodes back."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    with Progress(*columns, TimeRemainingColumn(), console=console) as progress:
        bar = progress.add_task(run.path.name, total=None)
        status, asked, pause, recorded = read_statuses([run])[0], time.monotonic(), MIN_QUESTION_SECONDS, 0
        waiting_for = ""
        while True:
            for line in reader.new_lines():
                console.out(line, highlight=False)
                if match := _STEP.match(line):
                    progress.update(bar, completed=int(match[1]), total=int(match[2]))
            if not status.is_live and not status.holds_nodes:
                return status
            if status.state == PENDING and status.reason != waiting_for:
                waiting_for = status.reason
                console.out(plain(f"Pending: {waiting_for.splitlines()[0]}"), highlight=False)
            time.sleep(POLL_SECONDS)
            if recorded != (recorded := run.record_file.stat().st_mtime_ns):
                pause = MIN_QUESTION_SECONDS
            if time.monotonic() - asked > pause:
                status, asked = read_statuses([run])[0], time.monotonic()
                pause = min(pause * 1.2, MAX_QUESTION_SECONDS)
