"""Submits the auxiliary jobs `export` and `exec`, which run a command in a job's environment instead of training.

An auxiliary job's folder has the layout of a run's folder, so `status`, `logs` and `cancel` work on it.
`evaluation.py` also uses this module's functions, to submit evaluation jobs.
"""

import itertools
import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from runner.checks.resources import check_request, require_writable
from runner.host.launch import Command, JobRoot, job_file, root_folder
from runner.job.make_launch import make_launch
from runner.job.plan import Plan
from runner.job.resume import recorded_plan
from runner.job.units import most_nodes
from runner.runs.branch import share_checkpoint
from runner.runs.registry import AUX_JOBS_FOLDER, run_name
from runner.runs.sweep_folder import SweepFolder
from runner.slurm.enqueue import enqueue
from runner.slurm.interrupts import raise_if_interrupted
from runner.slurm.snapshot import UserCode, freeze_baton
from runner.software.preparation import prepare_software
from trainer.checkpoint.critic import critic_files
from trainer.checkpoint.exported import RECORD
from trainer.checkpoint.manifest import CRITIC, WEIGHTS
from trainer.checkpoint.selection import select_one
from trainer.checkpoint.store import Checkpoint
from trainer.config.loading import NO_RETENTION
from trainer.config.yaml_io import read_yaml
from trainer.errors import BadInput, ErrorCollector
from trainer.models.files import ModelFiles
from trainer.models.lora import AdapterRecord
from trainer.models.qat import INT4, require_int4_export
from trainer.run.folder import RunFolder
from trainer.run.identity import new_record
from trainer.system.files import list_folder

ONE_NODE = (
    "resources.nodes=1",
    "rollout.devices=shared",
    "reward.judge.devices=shared",
    "trainer.shard_devices=null",
    "trainer.expert_parallel=1",
    "trainer.tensor_parallel=1",
    "algorithm.router_replay=false",
    "max_device_hours=null",
)
"""The overrides that fit a job on one node. They are applied before the user's overrides."""
NO_SAMPLING = (
    *ONE_NODE,
    *("rollout.tensor_parallel=1", "rollout.expert_parallel=false"),
    *("reward.judge.tensor_parallel=1", "trainer.liger=false"),
)
"""The overrides for `export` and `exec`. They fit the job on one node, and turn off Liger and the samplers'
parallelism, which neither command uses."""
ONE_PROCESS = ("resources.accelerator=cpu", "resources.devices_per_node=1")
EXPORT_BASE_MEGABYTES = 4096

T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """The checkpoint that an auxiliary job works on, and the run that saved it."""

    run: RunFolder
    checkpoint: Checkpoint


def export(
    targets: Sequence[Target],
    destinations: Sequence[Path],
    dtype: str | None,
    part: str | None,
    arguments: Sequence[str],
    is_local: bool,
) -> list[Plan]:
    """Enqueues an export of each checkpoint to its destination, and returns the jobs' plans.

    `part` is `adapter` or `critic`, or None for the whole model.
    """
    errors, jobs = ErrorCollector(), []
    for target, destination in zip(targets, destinations, strict=True):
        with errors.gather():
            if dtype == INT4:
                require_int4_export(target.checkpoint.weights_path, part is None)
            plan = _plan_export(target, destination, part, arguments, is_local)
            jobs.append((target, destination, plan, prepare_software(plan, may_wait=True).packages))
    errors.raise_any()
    aux_jobs = []
    for target, destination, plan, packages in jobs:
        destination.parent.mkdir(parents=True, exist_ok=True)
        aux_job = create_aux_job(plan, "export")
        argv = [
            *(
                plan.node_python,
                "-m",
                "trainer",
                "export",
                str(retain_checkpoint(target.checkpoint, aux_job)),
                str(destination),
            ),
            *_export_flags(dtype, part),
            *(["--trust-remote-code"] if plan.config.model.trust_remote_code else []),
        ]
        command = Command(argv, str(aux_job.run.path))
        aux_jobs.append(write_aux_job(aux_job, UserCode([]), packages, command, str(destination)))
        aux_job.run.write_record(aux_job.run.read_record() | {"checkpoint": str(target.checkpoint.path)})
    return enqueue_aux_jobs(aux_jobs, targets[0].run)


def has_exported(target: Target, destination: Path, dtype: str | None, part: str | None) -> bool:
    """Returns whether an earlier job has exported the checkpoint to `destination`, with the same options."""
    jobs = (job for job in map(RunFolder, list_folder(target.run.path / AUX_JOBS_FOLDER)) if job.exists())
    records = [record for record in map(RunFolder.read_record, jobs) if record.get("result") == str(destination)]
    if not records or not (destination / RECORD).is_file():
        return False
    last = max(records, key=lambda record: record["created"])
    flags = set(last["command"]) & {"--adapter", "--critic", "--dtype=float32", "--dtype=bfloat16", "--dtype=int4"}
    return last["checkpoint"] == str(target.checkpoint.path) and flags == set(_export_flags(dtype, part))


def _export_flags(dtype: str | None, part: str | None) -> list[str]:
    return [*([f"--dtype={dtype}"] if dtype else []), *([f"--{part}"] if part else [])]


def execute(plan: Plan, argv: Sequence[str]) -> Plan:
    """Enqueues a job that runs the command `argv` in the current folder, and returns the job's plan.

    The model and data are not checked, because they may not exist until the command creates them.
    """
    plan, errors = replace(plan, folders=(Path.cwd(),)), ErrorCollector()
    with errors.gather():
        check_request(_require_one_node(plan))
    with errors.gather():
        code = UserCode.find(plan.job.code, plan.config)
    errors.raise_any()
    packages = prepare_software(plan, may_wait=True).packages
    aux_job = create_aux_job(plan, "exec")
    code.freeze(aux_job.root.frozen)
    aux_job = write_aux_job(aux_job, code, packages, Command(list(argv), str(Path.cwd())), None)
    enqueue([aux_job])
    return aux_job


def find_targets(runs: Sequence[RunFolder], selection: str) -> list[Target]:
    return for_usable_runs(runs, lambda run: Target(run, select_one(run, selection)))


def for_usable_runs(runs: Sequence[RunFolder], prepare: Callable[[RunFolder], T]) -> list[T]:
    """Calls `prepare` on each run, and returns the results.

    A run for which `prepare` raises `BadInput` is skipped with a warning. If that happens for every run, the
    errors are raised together as one `BadInput`.
    """
    prepared, errors = [], {}
    for run in runs:
        try:
            prepared.append(prepare(run))
        except BadInput as error:
            errors[run] = error.errors
    if not prepared:
        raise BadInput(*dict.fromkeys(message for messages in errors.values() for message in messages))
    for run, messages in errors.items():
        log.warning("Skipping %s: %s.", run_name(run), messages[0])
    return prepared


def _require_one_node(plan: Plan) -> Plan:
    if most_nodes(plan.job.resources.nodes) > 1:
        raise BadInput("command line: resources.nodes: export and exec run on one node")
    return plan


def plan_for(run: RunFolder, arguments: Sequence[str], is_local: bool) -> Plan:
    """Returns the plan for an auxiliary job of a run, based on the run's stored `job.yaml` and `config.yaml`."""
    config, job = read_yaml(run.config_file), read_yaml(job_file(run)) if job_file(run).exists() else {}
    trainer, devices = config["trainer"], int(job.get("resources", {}).get("devices_per_node", 1))
    tokens = int(trainer["max_tokens_per_device"]) * int(trainer.get("sequence_parallel", 1))
    replica_nodes = int(config["rollout"]["tensor_parallel"]) // devices
    return recorded_plan(run, [*on_few_devices(tokens, replica_nodes), *arguments], is_local)


def on_few_devices(micro_batch_tokens: int, replica_nodes: int) -> list[str]:
    """Returns the overrides that shrink a job to one node, or to `replica_nodes` nodes if one sampler needs that many.

    Sequence parallelism is turned off, because its group size may not divide the job's number of devices. One device
    must then hold a whole micro-batch, so `max_tokens_per_device` is set to `micro_batch_tokens`.
    """
    return [
        *(*NO_RETENTION, *ONE_NODE, f"resources.nodes={max(replica_nodes, 1)}"),
        *("trainer.sequence_parallel=1", f"trainer.max_tokens_per_device={micro_batch_tokens}"),
    ]


def _plan_export(target: Target, destination: Path, part: str | None, arguments: Sequence[str], is_local: bool) -> Plan:
    """Checks that the export is possible, and returns a CPU-only plan with enough memory for it."""
    weights = target.checkpoint.weights_path
    if weights is None:
        raise BadInput(f"{target.checkpoint.path} was saved before the first update, so it has no trained weights")
    if destination.exists() and (not destination.is_dir() or list_folder(destination)):
        raise BadInput(f"{destination} exists; name a new or empty folder")
    # The export holds the whole model in memory, plus a second copy of the shard that is being read or written.
    folder = weights / CRITIC if part == "critic" and critic_files(target.checkpoint) else weights
    size = sum(file.stat().st_size for file in (folder / WEIGHTS).rglob("*")) // 2**20
    if (record := AdapterRecord.read(weights)) is None and part == "adapter":
        raise BadInput(f"--adapter: {target.run.path} is not a LoRA run, so it has no adapter")
    if record and part is None:
        record.require_base(record.base)
        # The adapter is merged into the base model, which may be loaded in a dtype twice as wide as its stored dtype.
        size += 2 * sum(file.stat().st_size for file in ModelFiles(record.base).weight_files()) // 2**20
    memory = f"resources.memory_per_device={EXPORT_BASE_MEGABYTES + 2 * size}M"
    plan = _require_one_node(plan_for(target.run, [*NO_SAMPLING, *ONE_PROCESS, memory, *arguments], is_local))
    plan = replace(plan, folders=(destination.parent,))
    check_request(plan)
    require_writable(destination, "FOLDER")
    return plan


def create_aux_job(plan: Plan, kind: str) -> Plan:
    """Creates a numbered folder for an auxiliary job, such as `errands/export-2`, and returns the plan for that folder.

    The job shares its run's snapshot of the user's code and data.
    """
    raise_if_interrupted()
    (plan.run.path / AUX_JOBS_FOLDER).mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = plan.run.path / AUX_JOBS_FOLDER / f"{kind}-{number}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    root = replace(JobRoot.at(folder), frozen=JobRoot.at(root_folder(plan.run)).frozen)
    return replace(plan, run=RunFolder(folder), root=root)


def retain_checkpoint(checkpoint: Checkpoint, aux_job: Plan) -> Path:
    """Links or copies the checkpoint into the job's folder, and returns its path there.

    The job needs its own copy, because the run may delete the checkpoint while the job is still in the queue.
    """
    try:
        return share_checkpoint(checkpoint, aux_job.run.held_checkpoints)
    except OSError:
        shutil.rmtree(aux_job.run.path)
        if checkpoint.path.exists():
            raise
        raise BadInput(f"{checkpoint.path} was deleted by its run just now; try again") from None


def write_aux_job(aux_job: Plan, code: UserCode, packages: Path | None, command: Command, result: str | None) -> Plan:
    """Writes the job's snapshot of Baton, its launch file and its record, and returns the plan with `command` set.

    `result` is the path that is shown to the user when the job has finished.
    """
    aux_job = replace(aux_job, command=command)
    freeze_baton(aux_job.root)
    make_launch(aux_job, code.import_path(aux_job.root.frozen), packages).write(aux_job.run)
    record = new_record(aux_job.run, {})
    aux_job.run.write_record(record | {"command": command.words, "result": result, "checkpoint": None})
    return aux_job


def enqueue_aux_jobs(aux_jobs: list[Plan], run: RunFolder) -> list[Plan]:
    """Enqueues the auxiliary jobs of a run or of a sweep's points. A sweep's `max_parallel` applies to them too."""
    if aux_jobs:
        enqueue(aux_jobs, SweepFolder(root_folder(run)).read_record().max_parallel)
    return aux_jobs
