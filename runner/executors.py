"""Hands a run to submitit: as a batch job, or as a process on this machine."""

import contextlib
import os
import shlex
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import submitit

from runner.launch import Launch, batch_logs, host_libraries, own_code
from runner.plan import Plan
from runner.supervisor import supervise
from trainer.errors import EXIT_BAD_INPUT, BadInput
from trainer.user_code import CODE_PATH_VARIABLE

CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")
CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
"""These say where the cluster is. Slurm's other variables describe the job that the user happens to be in."""
PASSING_REFUSALS = ("nodes are busy", "node not available", "nodes are not available")


def make_launch(plan: Plan, code_path: Sequence[Path]) -> Launch:
    job, platform, resources = plan.job, plan.platform, plan.job.resources
    mask = platform.visibility_variable
    variables: dict[str, str | None] = {
        "HF_HUB_OFFLINE": "1",
        "DO_NOT_TRACK": "1",
        "TOKENIZERS_PARALLELISM": "false",
        CODE_PATH_VARIABLE: os.pathsep.join(map(str, code_path)) or None,
        # submitit's local executor overwrites the mask.
        **({mask: os.environ.get(mask)} if plan.is_local and mask else {}),
        **platform.job_variables(job.network.interface),
        **job.env,
    }
    return Launch(
        is_local=plan.is_local,
        python=plan.python,
        accelerator=platform.name,
        nodes=resources.nodes,
        devices_per_node=resources.devices_per_node,
        cpus_per_node=plan.cpus_per_node,
        megabytes_per_node=plan.megabytes_per_node,
        needs_ray=plan.placement.needs_ray,
        interface=job.network.interface,
        join_seconds=job.network.join_seconds,
        ray_token=job.network.ray_token,
        variables=variables,
        cache_variables=[*CACHE_VARIABLES, *platform.cache_variables],
        limit_seconds=resources.time * 60,
        warning_seconds=plan.warning_seconds,
        stall_seconds=job.stall_minutes * 60,
        max_fruitless_attempts=job.max_fruitless_attempts,
        max_device_hours=job.max_device_hours,
    )


def queue(plan: Plan) -> str:
    """Returns the job's id."""
    if plan.is_local:
        return _start_here(plan)
    try:
        with _clean_environment(plan):
            return str(_SlurmExecutor(plan).submit(supervise, str(plan.run.path)).job_id)
    except submitit.core.utils.FailedJobError as error:
        raise BadInput(f"Slurm refused the job: {str(error).strip()}") from None


def batch_script(plan: Plan) -> str:
    return _SlurmExecutor(plan).script()


def try_sbatch(plan: Plan) -> None:
    """Lets Slurm judge the partition, the account and the resources, without queueing anything."""
    with _clean_environment(plan):
        trial = subprocess.run(["sbatch", "--test-only"], input=batch_script(plan), capture_output=True, text=True)
    if trial.returncode and not any(phrase in trial.stderr for phrase in PASSING_REFUSALS):
        resources = plan.job.resources
        raise BadInput(
            f"Slurm would refuse the job: {' '.join(trial.stderr.split())}. It asks for {resources.nodes} x "
            f"({resources.devices_per_node} {resources.accelerator} devices, {plan.cpus_per_node} CPUs, "
            f"{plan.megabytes_per_node}M); see `resources` and `slurm` in the job and site files"
        )


class _SlurmExecutor(submitit.SlurmExecutor):
    def __init__(self, plan: Plan) -> None:
        super().__init__(batch_logs(plan.run), python=shlex.quote(plan.python))
        resources, slurm = plan.job.resources, plan.job.slurm
        gres = plan.platform.slurm_gres and f"{slurm.gres or plan.platform.slurm_gres}:{resources.devices_per_node}"
        options: dict[str, Any] = {
            "mem": f"{plan.megabytes_per_node}M",
            "gres": gres,
            "requeue": True,
            **slurm.extra,
        }
        self.update_parameters(
            job_name=plan.job.name,
            nodes=resources.nodes,
            ntasks_per_node=1,
            cpus_per_task=plan.cpus_per_node,
            time=resources.time,
            signal_delay_s=plan.warning_seconds,
            **slurm.model_dump(include={"partition", "account", "qos", "constraint", "exclude"}),
            wckey=None,
            stderr_to_stdout=True,
            additional_parameters={
                key: value for key, value in options.items() if value is not None and value is not False
            },
            setup=_shell_preamble(plan),
            # srun doesn't inherit the CPU count, and a site's defaults may end all tasks with the first.
            srun_args=[
                f"--cpus-per-task={plan.cpus_per_node}",
                "--export=ALL",
                "--kill-on-bad-exit=0",
                "--wait=0",
            ],
        )

    @classmethod
    def affinity(cls) -> int:
        """The script can be shown where there is no Slurm."""
        return 2

    def script(self) -> str:
        return self._make_submission_file_text(self._submitit_command_str, "")


def _shell_preamble(plan: Plan) -> list[str]:
    lines = [
        f"{{ {command.strip()}\n}} || {{ echo 'error: setup command {number} failed' >&2; exit {EXIT_BAD_INPUT}; }}"
        for number, command in enumerate(plan.job.setup, 1)
    ]
    frozen = shlex.quote(f"{own_code(plan.run)}:{host_libraries(plan.run)}")
    return [
        *lines,
        # Python searches the current folder first, and that may be a checkout with edits.
        f"cd {shlex.quote(str(plan.run.path))} || exit {EXIT_BAD_INPUT}",
        f'export PYTHONPATH={frozen}"${{PYTHONPATH:+:$PYTHONPATH}}"',
    ]


def _start_here(plan: Plan) -> str:
    script = "\n".join([*_shell_preamble(plan), f'exec {shlex.quote(plan.python)} "$@"'])
    executor = submitit.LocalExecutor(batch_logs(plan.run), python=shlex.join(["bash", "-c", script, "bash"]))
    executor.update_parameters(
        timeout_min=plan.job.resources.time, signal_delay_s=plan.warning_seconds, stderr_to_stdout=True
    )
    # On Ctrl-C, submitit's controller would kill the job within a second, in the middle of its save.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGHUP})
    try:
        return str(executor.submit(supervise, str(plan.run.path)).job_id)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def _clean_environment(plan: Plan) -> Iterator[None]:
    slurm = plan.job.slurm
    # A default from the user's shell stands only where the job is silent: a variable would beat the script.
    chosen = {"account": slurm.account, "partition": slurm.partition, "qos": slurm.qos}
    defaults = [f"SBATCH_{key.upper()}" for key, value in chosen.items() if value is None]
    kept = {name: os.environ[name] for name in (*CLUSTER_VARIABLES, *defaults) if name in os.environ}
    with submitit.helpers.clean_env():
        os.environ.update(kept)
        yield
