"""Lists the packages of the Python that the compute nodes will use.

That Python is run on this machine if possible, and otherwise in a short Slurm job.
"""

import inspect
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from runner.host.child import runtime_variables, stderr_tail
from runner.host.container import PYXIS, Mount
from runner.host.entry_script import entry_lines
from runner.job.images import EXIT_NOT_FOUND, cache_folder, host_script, run_on_host
from runner.job.make_launch import make_launch
from runner.job.plan import Plan
from runner.job.sbatch_options import as_flags, sbatch_options
from runner.slurm.executors import clean_environment
from runner.software import inventory
from runner.software.inventory import Inventory
from trainer.errors import BadInput
from trainer.run.identity import digest
from trainer.system.files import write_file
from trainer.system.processes import set_env

JOB_MINUTES = 20
"""The time limit of the inspection job. It is long enough for enroot to unpack a large image."""

log = logging.getLogger(__name__)


def inspect_here(plan: Plan) -> Inventory | None:
    """Runs the nodes' Python on this machine, and returns the inventory of its packages.

    Returns None if the nodes' Python can't run here: the container runtime or the Python itself is missing, the runtime
    is pyxis, or the nodes have a different CPU architecture.
    """
    job = plan.job
    is_other_architecture = job.slurm.architecture not in (None, platform.machine()) and not plan.is_on_this_machine
    if is_other_architecture or job.container.runtime == PYXIS:
        return None
    result = run_on_host(job, _command(plan), _environment(plan))
    found = Inventory.find(result.stdout)
    is_absent = result.returncode == EXIT_NOT_FOUND and f"exec: {_command(plan)[0]}: not found" in result.stdout
    if found or (is_absent and not plan.is_on_this_machine):
        return found
    if "error: setup command" in result.stdout:
        raise BadInput(f"setup: these commands also run on this machine, where they fail: {stderr_tail(result.stdout)}")
    advice = "check `setup`, `container` and slurm.python in the site file"
    if not plan.is_on_this_machine:
        advice += ". If it runs only on compute nodes, use `python -m runner fetch JOB`, which inspects it there"
    raise BadInput(f"{_subject(plan)} does not start on this machine ({stderr_tail(result.stdout)}); {advice}")


def inspect_on_node(plan: Plan) -> Inventory:
    """Runs the nodes' Python in a short Slurm job, and returns its inventory.

    The result is cached on disk, because the job has to wait in the queue.
    """
    slurm, cache_file = plan.job.slurm, _cache_file(plan)
    # Ask for one device, although none is used, because many partitions reject a job that asks for no device.
    options = sbatch_options(slurm, plan.platform, 1)
    options |= {"dependency": None, "job-name": "baton-inspect", "nodes": 1}
    flags = as_flags(options | {"time": min(JOB_MINUTES, plan.job.resources.time)})
    # The options in `slurm.srun` can change which software a step sees, for example by naming an environment file. So
    # the inspection runs under `srun` with the same options as the real job.
    step = ["srun", "--ntasks=1", "--export=ALL", *slurm.srun] if slurm.srun else []
    log.info("Waiting for a short job that lists the packages of %s. This happens once.", plan.environment_name)
    cache_file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=cache_file.parent) as work_dir, clean_environment(plan):
        command = ["sbatch", "--wait", "--quiet", f"--chdir={work_dir}", "--output=printed", *flags]
        script = host_script(plan.job, [*step, *_command(plan)])
        result = subprocess.run(command, input=script, env=_environment(plan), capture_output=True, text=True)
        output = "".join(file.read_text(errors="replace") for file in Path(work_dir).glob("printed"))
    if not (found := Inventory.find(output)):
        detail = stderr_tail(output + result.stderr) or f"the job left nothing in {cache_file.parent}"
        raise BadInput(
            f"{_subject(plan)} does not start on a compute node ({detail}); check `setup`, `container` and "
            "slurm.python in the site file, and that `cache` is on storage that all nodes share"
        )
    write_file(cache_file, str(found))
    return found


def cached_inventory(plan: Plan) -> Inventory | None:
    """Returns the inventory that `inspect_on_node` cached.

    Returns None if nothing is cached, or if the job runs on this machine.
    """
    cache_file = _cache_file(plan)
    return Inventory.find(cache_file.read_text()) if cache_file.is_file() and not plan.is_on_this_machine else None


def _cache_file(plan: Plan) -> Path:
    """Returns the path of the cached inventory.

    The file's name is a hash of the settings that decide which packages the nodes have: the name of the image or
    Python, the job's PYTHONPATH and `slurm.srun`. With an image, the hash also covers the image's modification time and
    `container.setup`. Without an image, it also covers `setup` and `slurm.architecture`.
    """
    job, image = plan.job, plan.image
    cache_inputs = [image.stat().st_mtime_ns, job.container.setup] if image else [job.setup, job.slurm.architecture]
    key = digest([plan.environment_name, cache_inputs, job.env.get("PYTHONPATH"), *job.slurm.srun])
    return cache_folder(job) / "inventories" / f"{key}.txt"


def _subject(plan: Plan) -> str:
    """Returns the key and value to blame in an error message."""
    return f"container.image: {plan.environment_name}" if plan.image else f"slurm.python: {plan.python}"


def _command(plan: Plan) -> list[str]:
    """Returns the command that prints the inventory.

    The command starts Python as a node would, but without devices or any of the job's files.
    """
    launch = make_launch(plan, [])
    container = launch.container and replace(launch.container, device_flags=[], device_variables={})
    lines = entry_lines(launch.variables, launch.setup_scripts, container.setup if container else (), ())
    program = shlex.join([launch.python, "-c", inspect.getsource(inventory)])
    argv = ["bash", "-c", "\n".join([*lines, f"cd / && exec {program}"])]
    if container is None:
        return argv
    mounts = [mount for mount in map(Mount.parse, container.site_mounts) if Path(mount.source).exists()]
    return [*container.command(mounts, ()), *argv]


def _environment(plan: Plan) -> dict[str, str]:
    environment = dict(os.environ)
    if plan.image:
        set_env(environment, runtime_variables({}, plan.job.env))
    return environment
