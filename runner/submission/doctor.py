"""The login node's part of `doctor`: reads Slurm's settings, queues the examination, and gathers what it found."""

import re
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from runner.checks.machines import check_request
from runner.host.launch import Command
from runner.host.scheduler import DEFAULT_KILL_WAIT_SECONDS, scontrol
from runner.job.plan import Plan, make_plan
from runner.queueing.freeze import UserCode
from runner.queueing.handover import hand_over
from runner.runs.registry import ERRANDS
from runner.runs.status import Status, read_statuses
from runner.software.preparation import prepare_software
from runner.submission.errands import open_errand, write_errand
from trainer.config.yaml_text import dump_yaml
from trainer.findings import NODE_LINKS, Finding, read_findings
from trainer.run_folder import RunFolder, list_folder, write_file
from trainer.sources import replace_sources

CONFIG = """
model: {path: ./made-on-the-node}
data: {train: unused.jsonl, max_prompt_tokens: 64}
rollout: {max_response_tokens: 64, max_concurrent_responses: 8}
trainer: {steps: 1, max_tokens_per_device: 256}
"""
JOB = "{{name: doctor, config: config.yaml, resources: {{nodes: {nodes}, devices_per_node: 1, time: 30}}}}"
MIN_SAVING_SECONDS = 30


def plan_examination(arguments: Sequence[str], site_file: Path | None, is_local: bool) -> Plan:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.yaml").write_text(CONFIG)
        Path(folder, "doctor.yaml").write_text(JOB.format(nodes=1 if is_local else 2))
        return make_plan(Path(folder, "doctor.yaml"), arguments, site_file, is_local)


def live_examination(plan: Plan) -> RunFolder | None:
    runs = [run for run in map(RunFolder, list_folder(plan.run.path / ERRANDS)) if run.exists()]
    return next((status.run for status in read_statuses(runs) if status.is_live), None)


def start_examination(plan: Plan) -> Plan:
    check_request(plan)
    packages = prepare_software(plan, may_wait=True).packages
    errand = open_errand(plan, "doctor")
    run = errand.run
    config = replace_sources(
        plan.config, lambda kind, key, own: str(run.path / "tiny-model") if kind == "model" else own
    )
    write_file(run.config_file, dump_yaml(config.model_dump(mode="json")))
    if not plan.is_local:
        # After the site's own commands, which may be what puts scontrol on the path.
        trial = f'scontrol show job "$SLURM_JOB_ID" > {shlex.quote(str(_scontrol_file(run)))} 2>&1 || true'
        errand = replace(errand, job=plan.job.model_copy(update={"setup": [*plan.job.setup, trial]}))
    errand = write_errand(
        errand, UserCode([]), packages, Command(["doctor"], str(run.path), replaces_train=True), None, None
    )
    hand_over([errand])
    return errand


def slurm_finding(partition: str | None) -> Finding:
    worked, said = scontrol("show", "config")
    if not worked:
        return Finding("slurm", f"scontrol says: {said.strip()}", "make scontrol work on the login node")
    settings = dict(re.findall(r"^(\w+)\s*= (.*)$", said, re.MULTILINE))
    lines = scontrol("show", "partition", "--oneliner")[1].splitlines()
    partitions = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]
    wanted = partition.split(",") if partition else None
    own = [p for p in partitions if (p.get("PartitionName") in wanted if wanted else p.get("Default") == "YES")]
    findings = [judge_partition(settings, each) for each in own or [{}]]
    return next((finding for finding in findings if finding.fix), findings[0])


def judge_partition(settings: dict[str, str], partition: dict[str, str]) -> Finding:
    """By the keys that `scontrol show` prints."""
    kill_wait = int(settings.get("KillWait", str(DEFAULT_KILL_WAIT_SECONDS)).split()[0])
    grace, name = int(partition.get("GraceTime", 0)), partition.get("PartitionName", "the partition")
    modes = partition.get("PreemptMode", settings.get("PreemptMode", "OFF")).split(",")
    if settings.get("PreemptType") == "preempt/qos":
        return Finding("slurm", f"the QOS decides on preemption, which then leaves {kill_wait} s or more to save")
    if settings.get("PreemptType") != "preempt/partition_prio" or not {"REQUEUE", "CANCEL"} & set(modes):
        return Finding("slurm", f"{name} ends no job by preemption")
    seen = f"{name} has PreemptMode={','.join(modes)}, GraceTime={grace} and KillWait={kill_wait}"
    if "CANCEL" in modes and not grace:
        return Finding("slurm", seen, "ask for PreemptMode=REQUEUE or a GraceTime; until then use `runner resume`")
    if grace + kill_wait < MIN_SAVING_SECONDS:
        return Finding("slurm", seen, "ask for a longer GraceTime; until then lower checkpoint.every_minutes")
    return Finding("slurm", f"{seen}: {grace + kill_wait} s to save")


def node_findings(end: Status) -> Iterator[Finding]:
    run, found = end.run, read_findings(end.run)
    if _scontrol_file(run).exists():
        said = _scontrol_file(run).read_text(errors="replace").strip()
        if "JobId=" in said:
            yield Finding("requeue", "scontrol works on the compute nodes")
        else:
            fix = "put it on the path in `setup`; without it, a run needs `runner resume` after each time limit"
            yield Finding("requeue", f"on the compute node, scontrol says: {said.splitlines()[0] if said else ''}", fix)
    if found:
        yield Finding("start", "every node ran its setup and the job's Python, and they found each other")
    yield from found
    if len(found) < len(NODE_LINKS) and not any(finding.fix for finding in found):
        link = NODE_LINKS[len(found)] if found else "start"
        yield Finding(link, end.reason.partition("\n")[0], f"mend that; {run.logs} has the rest")


def _scontrol_file(run: RunFolder) -> Path:
    return run.path / "scontrol.txt"
