"""What `submit --dry-run` prints."""

import shlex
from collections.abc import Iterator

from runner.executors import batch_script, make_launch
from runner.freeze import UserCode
from runner.launch import frozen_folder
from runner.plan import Plan


def preview(plan: Plan) -> Iterator[str]:
    """All but the script is a comment, so the whole is a batch script too."""
    code = UserCode.find(plan.job.code, plan.config)
    launch, placement = make_launch(plan, code.import_path(frozen_folder(plan.run))), plan.placement
    yield "# The job runs on this machine, with no batch script." if plan.is_local else batch_script(plan)
    notes = [
        f"Learner ranks: {len(placement.learner)}. {placement.engine} samplers: {len(placement.replicas)}, "
        f"{'on the same devices' if placement.is_shared else 'on devices of their own'}.",
        "",
        "On each node, a supervisor runs:",
        f"  {shlex.join(launch.node_command(plan.run, 'ATTEMPT', 'RANK', 'NODES'))}",
        f"which {'starts Ray, and ' if launch.needs_ray else ''}on the first node runs:",
        f"  {shlex.join(launch.trainer_command(plan.run, 'ATTEMPT_DIR', 'ADDRESS' if launch.needs_ray else None))}",
        "",
        "Environment, where NODE_SCRATCH is a private folder on the node:",
    ]
    variables = {**launch.scratch_variables("NODE_SCRATCH"), "TMPDIR": "NODE_SCRATCH", **launch.variables}
    for name, value in variables.items():
        notes.append(f"  unset {name}" if value is None else f"  {name}={shlex.quote(value)}")
    yield from (f"# {line}".rstrip() for note in notes for line in note.split("\n"))
