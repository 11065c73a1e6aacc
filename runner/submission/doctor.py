"""The login node's part of `doctor`: checks Slurm's settings, submits the test job, and collects its findings."""

import shlex
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from runner.checks.resources import check_request
from runner.checks.save_time import DOCTOR_RUN, Preemption, SlurmKeys, read_partitions
from runner.host.child import stderr_tail
from runner.host.launch import Command
from runner.job.plan import Plan, make_plan
from runner.runs.registry import AUX_JOBS_FOLDER
from runner.runs.status import Status, read_statuses
from runner.slurm.enqueue import enqueue
from runner.slurm.executors import TRANSIENT_REFUSALS
from runner.slurm.snapshot import UserCode
from runner.software.preparation import prepare_software
from runner.submission.aux_jobs import create_aux_job, write_aux_job
from trainer.config.yaml_io import dump_yaml
from trainer.errors import BadInput
from trainer.run.doctor_findings import NODE_CHECKS, Finding, read_findings
from trainer.run.folder import RunFolder
from trainer.sources.references import replace_sources
from trainer.system.files import list_folder, write_file

CONFIG = """
model: {path: ./made-on-the-node}
data: {train: unused.jsonl, max_prompt_tokens: 64}
rollout: {max_response_tokens: 64, max_concurrent_responses: 8}
trainer: {steps: 1, max_tokens_per_device: 256}
"""
JOB = "{{name: {name}, config: config.yaml, resources: {{nodes: {nodes}, devices_per_node: 1, time: 30}}}}"
MIN_SAVING_SECONDS = 30


def plan_job(arguments: Sequence[str], site_file: Path | None, is_local: bool) -> Plan:
    """Returns the plan of the test job, which has one device on each of two nodes, or on one node if it is local."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.yaml").write_text(CONFIG)
        Path(folder, "doctor.yaml").write_text(JOB.format(name=DOCTOR_RUN, nodes=1 if is_local else 2))
        return make_plan(Path(folder, "doctor.yaml"), arguments, site_file, is_local)


def find_live_job(plan: Plan) -> RunFolder | None:
    """Returns the folder of an earlier test job that is still pending or running, if there is one."""
    runs = [run for run in map(RunFolder, list_folder(plan.run.path / AUX_JOBS_FOLDER)) if run.exists()]
    return next((status.run for status in read_statuses(runs) if status.is_live), None)


def submit_job(plan: Plan) -> Plan:
    """Enqueues the test job, and returns its plan."""
    check_request(plan)
    packages = prepare_software(plan, may_wait=True).packages
    aux_job = create_aux_job(plan, "doctor")
    run = aux_job.run
    config = replace_sources(
        plan.config, lambda kind, key, path: str(run.path / "tiny-model") if kind == "model" else path
    )
    write_file(run.config_file, dump_yaml(config.model_dump(mode="json")))
    if not plan.is_local:
        # These two commands give `requeue_finding` its inputs. They run after `setup`, which may put Slurm on the PATH.
        probe = f'scontrol show job "$SLURM_JOB_ID" > {shlex.quote(str(_scontrol_file(run)))} 2>&1 || true'
        trial = f'sbatch --test-only "$0" > {shlex.quote(str(_sbatch_file(run)))} 2>&1 || true'
        aux_job = replace(aux_job, job=plan.job.model_copy(update={"setup": [*plan.job.setup, probe, trial]}))
    aux_job = write_aux_job(
        aux_job, UserCode([]), packages, Command(["doctor"], str(run.path), replaces_train=True), None
    )
    enqueue([aux_job])
    return aux_job


def slurm_finding(partition: str | None, cluster: str | None = None) -> Finding:
    """Checks the preemption settings of the job's partitions, and returns the first failure, or else a pass."""
    try:
        settings, partitions = read_partitions(partition, cluster)
    except BadInput as error:
        return Finding("slurm", str(error), "make scontrol work on the login node")
    findings = [check_partition(settings, partition_keys) for partition_keys in partitions]
    return next((finding for finding in findings if finding.fix), findings[0])


def check_partition(settings: SlurmKeys, partition: SlurmKeys) -> Finding:
    """Returns a finding on whether a run that is preempted in this partition can save and be requeued."""
    preemption, name = Preemption.read(settings, partition), partition.get("PartitionName", "the partition")
    if preemption is None:
        return Finding("slurm", f"preemption never ends a job in {name}")
    grace, seconds = preemption.grace_seconds, preemption.seconds_to_save
    if preemption.is_by_qos:
        return Finding("slurm", f"preemption is set per QOS; a preempted run has at least {seconds} s to save")
    modes, kill_wait = ",".join(preemption.modes), preemption.kill_wait_seconds
    observed = f"{name} has PreemptMode={modes}, GraceTime={grace} and KillWait={kill_wait}"
    if "CANCEL" in preemption.modes and not grace:
        observed += ", so a preempted run continues in a successor job"
    if seconds < MIN_SAVING_SECONDS:
        return Finding("slurm", observed, "ask for a longer GraceTime; until then lower checkpoint.every_minutes")
    return Finding("slurm", f"{observed}. A run has {seconds} s to save; `check` estimates how long it needs")


def node_findings(status: Status) -> Iterator[Finding]:
    """Yields the findings of a test job that has ended.

    If the job died without reporting a failure, the first check that has no result is reported as failed.
    """
    run, found = status.run, read_findings(status.run)
    if _sbatch_file(run).exists():
        yield requeue_finding(*(file.read_text(errors="replace") for file in (_scontrol_file(run), _sbatch_file(run))))
    if found:
        yield Finding("start", "every node ran its setup and the job's Python, and they found each other")
    yield from found
    if len(found) < len(NODE_CHECKS) and not any(finding.fix for finding in found):
        check_name = NODE_CHECKS[len(found)] if found else "start"
        yield Finding(check_name, status.reason.partition("\n")[0], f"fix this error; the full logs are in {run.logs}")


def requeue_finding(scontrol: str, sbatch: str) -> Finding:
    """Returns a finding on whether runs can restart automatically at this site, by a requeue or in a successor job.

    The arguments are what `scontrol show job` and `sbatch --test-only` printed on a compute node.
    """
    has_sbatch = any(phrase in sbatch for phrase in (" to start at ", *TRANSIENT_REFUSALS))
    no_sbatch = f"sbatch fails on the compute node ({stderr_tail(sbatch)})"
    if "Requeue=1" in scontrol.split():
        limit = "" if has_sbatch else f"; {no_sbatch}, so a sweep must fit your limit on submitted jobs"
        return Finding("requeue", f"runs come back through `scontrol requeue`{limit}")
    obstacle = "requeueing is switched off" if "JobId=" in scontrol else "scontrol fails on the compute node"
    if has_sbatch:
        return Finding("requeue", f"{obstacle}, so runs come back through successor jobs")
    fix = "put Slurm's commands on the path in `setup`; until then, a run needs `baton resume` after each time limit"
    return Finding("requeue", f"{obstacle}, and {no_sbatch}", fix)


def _sbatch_file(run: RunFolder) -> Path:
    return run.path / "sbatch.txt"


def _scontrol_file(run: RunFolder) -> Path:
    return run.path / "scontrol.txt"
