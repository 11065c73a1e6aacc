"""Formats the terminal's tables: the status of runs, and the points of a sweep before they are submitted."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence

from runner.host.attempts import FINISHED
from runner.job.plan import Plan
from runner.job.units import most_nodes
from runner.runs.logs import read_progress, strip_escapes
from runner.runs.status import Status


def status_table(statuses: Sequence[Status]) -> list[str]:
    """Returns the lines of the status table. For several runs, the last line counts the runs in each state."""
    rows: list[tuple[str, ...]] = [
        ("NAME", "STATE", "STEP", "REWARD", "RESTARTS", "SAVED", "TO GO", "TIME LEFT", "JOB", "REASON")
    ]
    now = time.time()
    for status in statuses:
        to_go = None
        if status.is_live and status.steps and status.step_seconds:
            to_go = (status.steps - status.step) * status.step_seconds
        rows.append(
            (
                status.name,
                status.state,
                _progress(status),
                "" if status.reward is None else f"{status.reward:.3f}",
                str(status.restarts),
                "" if status.saved_at is None else f"{duration(now - status.saved_at)} ago",
                "" if to_go is None else duration(to_go),
                "" if status.seconds_left is None else duration(status.seconds_left),
                status.job_id or "",
                status.reason.partition("\n")[0],
            )
        )
    counts = [count_states(status.state for status in statuses)] if len(statuses) > 1 else []
    bests = [status.best for status in statuses]
    if any(bests):
        cells = ["BEST", *(f"{best.value:.3f} at {best.step}" if best else "" for best in bests)]
        rows = [(*row[:4], cell, *row[4:]) for row, cell in zip(rows, cells, strict=True)]
    named = [f"The best checkpoint is {best}." for best in bests if best and len(statuses) == 1]
    return [*_aligned(rows), *named, *_warning_lines(statuses), *counts]


def _progress(status: Status) -> str:
    """Returns the STEP cell: a training run's step, or an auxiliary job's progress as a percentage."""
    if not status.is_aux_job:
        return f"{status.step}/{status.steps}" if status.steps else str(status.step)
    share = read_progress(status.run) if status.state != FINISHED else None
    return "" if share is None else f"{share:.0%}"


def _warning_lines(statuses: Sequence[Status]) -> list[str]:
    """Returns a line for each warning. If there are several runs, warnings that no longer apply are left out."""
    return [
        strip_escapes(f"{status.name}: {warning.text}").replace("\n", " ")
        for status in statuses
        for warning in status.warnings
        if len(statuses) == 1 or warning.ended_step is None
    ]


def points_table(plans: Sequence[Plan], states: Sequence[str], due: Sequence[Plan]) -> list[str]:
    """Returns the lines of a table of a sweep's points. The last line gives the cost of `due`, the points to be run."""
    rows = [("POINT", "STATE", "DEVICES", "TIME", "DEVICE-HOURS")]
    for plan, state in zip(plans, states, strict=True):
        resources = plan.job.resources
        devices = f"{resources.nodes} x {resources.devices_per_node} {resources.accelerator}"
        rows.append((plan.run.path.name, state, devices, duration(resources.time * 60), _device_hours([plan])))
    return [*_aligned(rows), f"{len(due):,} of {len(plans):,} points to run: {cost(due)}."]


def cost(plans: Sequence[Plan]) -> str:
    """Returns a phrase that says how many device-hours the plans may use."""
    if plans and all(plan.job.max_device_hours for plan in plans):
        return f"at most {_device_hours(plans)} device-hours"
    return f"{_device_hours(plans)} device-hours if each runs once, up to its time limit"


def count_states(states: Iterable[str]) -> str:
    """Returns the number of runs in each state, such as "3 running, 1 pending"."""
    return ", ".join(f"{count:,} {state}" for state, count in Counter(states).most_common())


def duration(seconds: float) -> str:
    """Formats a duration in its two largest units, such as "2h05m"."""
    minutes, seconds = divmod(max(round(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02d}h"
    return f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{seconds:02d}s" if minutes else f"{seconds}s"


def _device_hours(plans: Sequence[Plan]) -> str:
    """Formats the plans' total device-hours.

    Each run adds its `max_device_hours`. If that key is unset, the run adds the device-hours of one attempt that lasts
    until the time limit.
    """
    jobs = [plan.job for plan in plans]
    total = sum(
        job.max_device_hours
        or most_nodes(job.resources.nodes) * job.resources.devices_per_node * job.resources.time / 60
        for job in jobs
    )
    return f"{total:,.0f}" if total >= 100 else f"{total:.3g}"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[strip_escapes(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
