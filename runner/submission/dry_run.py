"""Builds the output of `submit --dry-run`.

Everything except the batch scripts is printed as comments, so the output for one run is itself a valid batch script.
"""

import shlex
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from runner.host.attempts import FINISHED
from runner.host.child import ChildSpec
from runner.host.launch import Launch
from runner.job.images import cache_folder, pull_command
from runner.job.make_launch import make_launch
from runner.job.plan import Plan
from runner.job.units import NodeRange
from runner.runs.status import Status, read_statuses
from runner.runs.tables import points_table
from runner.slurm.arrays import split_into_arrays
from runner.slurm.executors import batch_script, parent_dependency, parent_job, step_command
from runner.slurm.snapshot import UserCode
from runner.sweep.planning import Sweep
from runner.sweep.snapshot import SweepSources


def dry_run_lines(plan: Plan) -> Iterator[str]:
    """Yields the batch script of one run, followed by comments that show the commands for its nodes."""
    return _preview_array([plan], None)


def sweep_dry_run_lines(sweep: Sweep, is_fresh: bool) -> Iterator[str]:
    """Yields the table of a sweep's points, and the batch script of each job array that would be submitted."""
    statuses = {} if is_fresh else {status.run: status for status in read_statuses(sweep.folder.points())}
    sources = SweepSources.fresh() if is_fresh else SweepSources.read(sweep.folder)
    due = [sources.pin(plan, sweep.folder) for plan in sweep.plans if _seems_due(plan, statuses.get(plan.run))]
    states = [statuses[plan.run].state if plan.run in statuses else "new" for plan in sweep.plans]
    yield from _comments(points_table(sweep.plans, states, due))
    arrays = split_into_arrays(due)
    for number, array in enumerate(arrays, 1):
        points = f"{len(array):,} points; this shows the first" if len(array) > 1 else "1 point"
        yield from ("", f"# Array {number} of {len(arrays)}: {points}, {array[0].run.path.name}")
        if number > 1 and sweep.max_parallel:
            yield "# To enforce max_parallel, this array may get a --dependency on earlier arrays."
        yield from _preview_array(array, sweep.max_parallel)


def _seems_due(plan: Plan, status: Status | None) -> bool:
    """Returns whether `submit` would probably queue this sweep point.

    This is a guess, because a dry run doesn't read the data and so can't convert `data_epochs` to steps.
    """
    if status is None:
        return True
    return not status.is_live and (status.state != FINISHED or (plan.config.trainer.steps or 0) > status.step)


def _preview_array(plans: Sequence[Plan], max_parallel: int | None) -> Iterator[str]:
    plan = plans[0]
    code = UserCode.find(plan.job.code, plan.config)
    packages = cache_folder(plan.job) / "requirements" / "KEY" if plan.job.requirements else None
    launch, placement = make_launch(plan, code.import_path(plan.root.frozen), packages), plan.placement
    if plan.allocation:
        yield from _comments(["The job runs in your allocation, as the step", f"  {shlex.join(step_command(plan))}"])
    elif plan.is_local:
        yield "# The job runs on this machine, with no batch script."
    else:
        yield batch_script(plans, max_parallel, parent_dependency(plan, parent_job(plan)))
    notes = [
        *([f"The job starts once {plan.after.path} has finished."] if plan.after else []),
        *(
            ["These notes assume the minimum number of nodes."]
            if isinstance(plan.job.resources.nodes, NodeRange)
            else []
        ),
        f"Learner ranks: {len(placement.learner)}. {placement.engine.name} samplers: {len(placement.replicas)}, "
        f"{'on the same devices' if placement.is_colocated else 'on separate devices'}.",
        "",
        *_node_notes(plan, launch),
        f"which {'starts Ray, and ' if launch.needs_ray else ''}on the first node runs:",
        f"  {shlex.join(launch.trainer_command(plan.run, 'ATTEMPT_DIR', 'ADDRESS' if launch.needs_ray else None))}",
    ]
    yield from _comments(notes)


def _node_notes(plan: Plan, launch: Launch) -> Iterator[str]:
    """Yields a description of the command and the script that the supervisor runs on each node."""
    start = ChildSpec(plan.run, launch, "ATTEMPT", "RANK", "NODE", "NODES", "NODE_SCRATCH")
    container = launch.container
    argv = start.command(container.mounts(start.scratch) if container else [], "SCRIPT")
    if container and container.device_variables:
        argv = ["env", *(f"{name}={value}" for name, value in container.device_variables.items()), *argv]
    if container and container.image != plan.job.container.image:
        yield f"The image is pulled once: {shlex.join(pull_command(plan.job, Path(container.image)))}"
    if plan.job.requirements:
        yield f"The requirements are installed once, in {launch.python_path[-1]}: {shlex.join(plan.job.requirements)}"
    yield f"On each node, a supervisor runs{' this (minus default mounts that the node lacks)' if container else ''}:"
    yield f"  {shlex.join(argv)}"
    yield "where NODE_SCRATCH is a private folder on the node, and SCRIPT is:"
    visible_devices = {launch.mask_variable: "AS_ON_THE_NODE"} if launch.mask_variable else {}
    yield textwrap.indent("\n".join(start.script(visible_devices)), "  ")


def _comments(notes: Iterable[str]) -> Iterator[str]:
    return (f"# {line}".rstrip() for note in notes for line in note.split("\n"))
