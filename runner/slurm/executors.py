"""Submits runs through submitit: as a batch job, as a job array, or as a process that starts at once."""

import contextlib
import logging
import os
import shlex
import signal
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import submitit

from runner.host.child import stderr_tail
from runner.host.entry_script import setup_lines
from runner.host.launch import Launch, batch_logs
from runner.host.supervisor import supervise
from runner.host.tickets import CLUSTER_VARIABLES, LIMIT_PHRASE, BatchJob, Refused, Ticket
from runner.job.plan import Plan
from runner.job.sbatch_options import as_flags, device_request, sbatch_options
from runner.job.units import NodeRange
from runner.runs.current_job import find_jobs, read_submission
from runner.runs.liveness import SQUEUE_SECONDS, run_unfiltered
from runner.slurm.failed_launch import after_srun, before_srun
from trainer.errors import EXIT_BAD_INPUT, BadInput

TRANSIENT_REFUSALS = ("nodes are busy", "node not available", "nodes are not available", LIMIT_PHRASE)
"""Phrases with which `sbatch --test-only` refuses a job that could still be queued and run later."""
NO_SUCH_NODES = "node configuration is not available"
"""The error that `sbatch --test-only` gives if the cluster has no suitable nodes. The same error appears if suitable
nodes exist but are drained or down."""
UNREACHABLE_ERRORS = ("Unable to contact slurm controller", "Could not establish a configuration source")
SRUN_ARGUMENTS = ("--export=ALL", "--kill-on-bad-exit=0", "--wait=0")
"""Flags that override a site's defaults for `srun`. Some sites' defaults kill all tasks as soon as one task exits."""
MAX_ABORTS = 5
"""How many times the batch script itself may requeue a job whose supervisors were killed or never started."""
TRIAL_STEP_SECONDS = 60

log = logging.getLogger(__name__)


def script_key(plan: Plan) -> str:
    """Returns a key for grouping plans. Plans with the same key can share a batch script."""
    return f"{plan.root} {plan.after} {plan.job.model_dump_json(include={'resources', 'slurm', 'setup'})}"


def queue(batch: BatchJob, plans: Sequence[Plan], tickets: Sequence[Ticket], dependencies: Sequence[str]) -> list[str]:
    """Queues plans that share a batch script as one job or one array, and returns the job id of each plan.

    Each job is passed its run's `Ticket`, the record from which a compute node can queue further jobs for the run.
    """
    executor, paths = _SlurmExecutor(batch, len(plans), dependencies), [ticket.run_path for ticket in tickets]
    try:
        with clean_environment(plans[0]):
            return [str(job.job_id) for job in executor.map_array(supervise, paths, list(map(asdict, tickets)))]
    except submitit.core.utils.FailedJobError as error:
        raise Refused.of(error) from None


def batch_script(plans: Sequence[Plan], max_parallel: int | None = None, dependencies: Sequence[str] = ()) -> str:
    """Returns the text of the batch script that `queue` would submit."""
    return _SlurmExecutor(batch_job(plans[0], max_parallel), len(plans), dependencies).script(len(plans))


def parent_job(plan: Plan) -> str | None:
    """Returns the id of the current job of the plan's `--after` parent.

    Returns None if the plan has no parent, or if the parent has no job yet because it waits in a backlog.
    """
    if not (plan.after and (parent := read_submission(plan.after))):
        return None
    if parent.cluster != plan.cluster:
        raise BadInput(
            f"--after: Slurm can't wait for another cluster's job; set slurm.cluster={parent.cluster or 'null'}"
        )
    return find_jobs([plan.after])[0].job_id


def parent_dependency(plan: Plan, job_id: str | None) -> list[str]:
    """Returns the Slurm dependencies that make the plan's job wait for another run.

    A validation job waits for its training run's job to start. Any other job waits for `job_id`, the job of its
    `--after` parent, to succeed. A requeued job keeps its id, so the dependency lasts until the parent's last attempt
    ends. For a parent that continues in a successor job, see `runner/host/backlog.py`.
    """
    if plan.command and plan.command.follows_job:
        return [f"after:{plan.command.follows_job}"]
    return [f"afterok:{job_id}"] if job_id else []


def try_sbatch(plan: Plan) -> None:
    """Raises `BadInput` if Slurm would refuse the job's partition, account or resources. Nothing is queued."""
    script = batch_script([plan])
    with clean_environment(plan):
        trial = subprocess.run(["sbatch", "--test-only"], input=script, capture_output=True, text=True)
    if trial.returncode and any(phrase in trial.stderr for phrase in UNREACHABLE_ERRORS):
        raise BadInput(
            f"Slurm can't be reached from this machine: {stderr_tail(trial.stderr)}. Try a login node, or --local"
        )
    if trial.returncode and NO_SUCH_NODES in trial.stderr and (nodes := _unavailable_nodes(plan)):
        log.warning(
            "Slurm has no nodes for this job while %s are drained or down. The job may have to wait for them.", nodes
        )
    elif trial.returncode and not any(phrase in trial.stderr for phrase in TRANSIENT_REFUSALS):
        raise BadInput(
            f"Slurm would refuse the job: {' '.join(trial.stderr.split())}. It asks for {_describe_request(plan)}; "
            "see `resources` and `slurm` in the job and site files"
        )


def _unavailable_nodes(plan: Plan) -> str:
    flags = as_flags({"noheader": True, "states": "drain,down", "format": "%N", "partition": plan.partition})
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        lines = run_unfiltered(["sinfo", *flags], plan.cluster, SQUEUE_SECONDS).stdout.splitlines()
        return ",".join(line for line in lines if line and not line.startswith("CLUSTER:"))
    return ""


def try_step(plan: Plan) -> None:
    """Raises `BadInput` if the job doesn't fit the user's allocation. The test is to run `true` as a job step."""
    assert plan.allocation is not None
    reason = f"the allocation has only {', '.join(plan.allocation.nodes)}"
    if plan.job.resources.nodes <= len(plan.allocation.nodes):
        with clean_environment(plan):
            command = [*step_command(plan), f"--immediate={TRIAL_STEP_SECONDS}", "true"]
            trial = subprocess.run(command, capture_output=True, text=True)
        if not trial.returncode:
            return
        reason = " ".join(trial.stderr.split())
    raise BadInput(
        f"resources: the job doesn't fit your allocation, job {plan.allocation.job_id}: it asks for "
        f"{_describe_request(plan)}, and {reason}. Lower `resources` (set cpus_per_device and memory_per_device to "
        "null to use what the allocation has), or leave out --local to queue the job"
    )


def step_command(plan: Plan) -> list[str]:
    """Returns the `srun` prefix that runs the job as a step in the user's allocation.

    The command needs `--overlap`, because the user's shell may itself be a step that holds the whole allocation.
    """
    assert plan.allocation is not None
    resources = plan.job.resources
    return [
        *("srun", f"--jobid={plan.allocation.job_id}", "--overlap", f"--job-name={plan.root.path.name}"),
        *(f"--nodes={resources.nodes:d}", f"--ntasks={resources.nodes:d}", "--ntasks-per-node=1"),
        f"--nodelist={','.join(plan.allocation.nodes[: resources.nodes])}",
        f"--cpus-per-task={plan.cpus_per_node}",
        *as_flags(device_request(plan.job.slurm, plan.platform, resources.devices_per_node)),
        *([f"--mem={plan.megabytes_per_node}M"] if resources.memory_per_device else []),
        *("--unbuffered", "--input=none", *SRUN_ARGUMENTS, *plan.job.slurm.srun),
    ]


def start_now(plan: Plan) -> str:
    """Starts the run on this machine or in the user's allocation, and returns its process id."""
    python, launch = [plan.python], Launch.read(plan.run)
    if plan.allocation:
        # submitit's local executor starts one task, which srun turns into one per node. So each must be told its rank.
        python = [*step_command(plan), "bash", "-c", 'SUBMITIT_LOCAL_GLOBALID=$SLURM_PROCID exec "$@"', "bash", *python]
        if (left := plan.allocation.seconds_left()) is not None and left < launch.limit_seconds:
            warning = min(launch.warning_seconds, int(left) // 4)
            replace(launch, limit_seconds=int(left), warning_seconds=warning).write(plan.run)
    script = "\n".join([*_shell_preamble(plan), f'exec {shlex.join(python)} "$@"'])
    executor = submitit.LocalExecutor(batch_logs(plan.root.path), python=shlex.join(["bash", "-c", script, "bash"]))
    executor.update_parameters(
        timeout_min=plan.job.resources.time, signal_delay_s=plan.warning_seconds, stderr_to_stdout=True
    )
    # On Ctrl-C, submitit's helper process would kill the job within a second, in the middle of its save. The helper
    # inherits this signal mask, which blocks SIGINT and SIGHUP, so the helper never sees the Ctrl-C.
    signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGHUP})
    try:
        with clean_environment(plan) if plan.allocation else contextlib.nullcontext():
            return str(executor.submit(supervise, str(plan.run.path)).job_id)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)


def batch_job(plan: Plan, max_parallel: int | None) -> BatchJob:
    resources, slurm = plan.job.resources, plan.job.slurm
    is_range = isinstance(resources.nodes, NodeRange)
    options: dict[str, Any] = {
        "mem": f"{plan.megabytes_per_node}M",
        "requeue": not slurm.extra.get("no-requeue"),
        "nodes": str(resources.nodes) if is_range else None,
        # Without this, a job whose parent fails would stay in the queue for ever.
        "kill-on-invalid-dep": "yes" if plan.after else None,
        **sbatch_options(slurm, plan.platform, resources.devices_per_node),
    }
    parameters = {
        "job_name": plan.root.path.name,
        "nodes": int(resources.nodes),
        # With a range of nodes, `ntasks_per_node` is passed to srun instead of sbatch. sbatch would derive a fixed task
        # count from the option, and the job would then always get the minimum number of nodes.
        **({} if is_range else {"ntasks_per_node": 1}),
        "cpus_per_task": plan.cpus_per_node,
        "time": resources.time,
        "signal_delay_s": plan.warning_seconds,
        "wckey": None,
        "stderr_to_stdout": True,
        "additional_parameters": {
            key: value for key, value in options.items() if value is not None and value is not False
        },
        "setup": [*_shell_preamble(plan), *before_srun(batch_logs(plan.root.path))],
        "teardown": after_srun(MAX_ABORTS),
        # srun doesn't inherit --cpus-per-task from sbatch.
        "srun_args": [
            f"--cpus-per-task={plan.cpus_per_node}",
            *["--ntasks-per-node=1"] * is_range,
            *SRUN_ARGUMENTS,
            *slurm.srun,
        ],
    }
    # `owner` is the folder of the run or sweep whose backlog this job uses. For an auxiliary job, `plan.root` is the
    # job's own folder, so the owner is found through `frozen`, the snapshot that the job shares with its run or sweep.
    owner = plan.root.frozen.parent if plan.command else plan.root.path
    folder, python = str(batch_logs(plan.root.path)), shlex.quote(plan.python)
    return BatchJob(folder, python, parameters, str(owner.resolve()), max_parallel, str(Path.cwd()))


class _SlurmExecutor(submitit.SlurmExecutor):
    """A submitit executor that can also show its batch script without submitting it."""

    def __init__(self, batch: BatchJob, tasks: int, dependencies: Sequence[str]) -> None:
        super().__init__(batch.folder, python=batch.python)
        self.update_parameters(**batch.parameters_with(dependencies), array_parallelism=batch.max_parallel or tasks)

    @classmethod
    def affinity(cls) -> int:
        """Tells submitit that Slurm is available, so that a dry run can show the script on a machine without Slurm."""
        return 2

    def script(self, tasks: int) -> str:
        self.parameters["map_count"] = tasks if tasks > 1 else None
        return self._make_submission_file_text(self._submitit_command_str, "")


def _describe_request(plan: Plan) -> str:
    resources = plan.job.resources
    return (
        f"{resources.nodes} x ({resources.devices_per_node} {resources.accelerator} devices, "
        f"{plan.cpus_per_node} CPUs, {plan.megabytes_per_node}M)"
    )


def _shell_preamble(plan: Plan) -> list[str]:
    """Returns the shell lines that run the job's `setup` and put the snapshot of Baton on `PYTHONPATH`."""
    frozen = shlex.quote(f"{plan.root.baton_code}:{plan.root.host_libraries}")
    return [
        *setup_lines("setup", plan.job.setup),
        # Leave the user's folder: it may be an edited checkout, which Python would import instead of the snapshot.
        f"cd {shlex.quote(str(plan.root.path))} || exit {EXIT_BAD_INPUT}",
        f'export PYTHONPATH={frozen}"${{PYTHONPATH:+:$PYTHONPATH}}"',
    ]


@contextlib.contextmanager
def clean_environment(plan: Plan) -> Iterator[None]:
    """Hides Slurm's environment variables, so that a job submitted from inside another job doesn't inherit them."""
    slurm = plan.job.slurm
    # An SBATCH_* variable overrides the batch script, so it is kept only if the job doesn't set that option.
    chosen = {"account": slurm.account, "partition": plan.partition, "qos": slurm.qos}
    defaults = [f"SBATCH_{key.upper()}" for key, value in chosen.items() if value is None]
    kept = {name: os.environ[name] for name in (*CLUSTER_VARIABLES, *defaults) if name in os.environ}
    with submitit.helpers.clean_env():
        os.environ.update(kept)
        yield
