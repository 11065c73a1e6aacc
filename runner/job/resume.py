"""Rebuilds the plan of an existing run from its folder, to resume it or to run an auxiliary job on it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from runner.host.launch import Launch, Submission, job_file
from runner.job.plan import JobFiles, Plan, has_slurm, override_key
from runner.job.schema import Job
from runner.job.stored_settings import read_stored_settings
from trainer.config import Config
from trainer.config.data_addresses import GeneratorCall
from trainer.errors import BadInput
from trainer.run.folder import RunFolder
from trainer.run.stored import DamagedFile
from trainer.sources.references import Kind, replace_sources
from trainer.system.user_code import split_reference


def recorded_plan(run: RunFolder, arguments: Sequence[str], is_local: bool) -> Plan:
    """Returns the plan with which a run was submitted, with the overrides in `arguments` applied.

    The plan uses the code and data in the run's snapshot. If the run was started locally, outside any Slurm allocation,
    the plan is local too: it runs on the current machine and is not queued.
    """
    record = run.read_record()
    if record.get("is_baseline"):
        raise BadInput(f"{run.path} holds evaluations of a model, not a run; to add more, use `eval --model` again")
    was_on_this_machine = _was_on_this_machine(run)
    if "command" in record:
        raise BadInput(f"{run.path} is an auxiliary job, not a run; repeat the command that created it")
    for argument in arguments:
        if (key := override_key(argument).partition(".")[0]) in ("name", "output"):
            raise BadInput(
                f"command line: {argument}: a run can't be moved or renamed; to continue it in a new folder, "
                "use `submit --from`"
            )
        if key == "sweep":
            raise BadInput(f"command line: {argument}: to change a sweep, submit its job again")
    is_local = is_local or was_on_this_machine or not has_slurm()
    job_files = JobFiles(job_file(run), arguments, None, is_local)
    if not job_files.written_folder.exists() or not job_files.written_folder.samefile(run.path):
        raise BadInput(
            f"{run.path} was moved from {job_files.written_folder}; submit its job again with its new name and output"
        )
    return job_files.plan()


def _was_on_this_machine(run: RunFolder) -> bool:
    """Returns whether the run last ran without Slurm. Raises `BadInput` if the runner never submitted it."""
    try:
        submission = Submission.read(run)
    except DamagedFile:
        launch = Launch.read(run)
        return launch.is_local and not launch.step_nodes
    if submission is None:
        raise BadInput(f"{run.path} was not submitted by the runner; submit a job with its name and output instead")
    return submission.is_local and not submission.allocation


def find_damage(run: RunFolder) -> str | None:
    """Returns a message if a file that `recorded_plan` needs is damaged, and None otherwise."""
    try:
        if "command" not in run.read_record() and job_file(run).exists():
            read_stored_settings(job_file(run), Job)
            read_stored_settings(run.config_file, Config)
    except DamagedFile as error:
        return str(error)
    except BadInput as error:
        return f"{error.errors[0]}. The file is damaged; submit the run's job again to rewrite it"
    return None


def with_original_files(plan: Plan) -> Plan:
    """Returns the plan with the user's current code and data files in place of the snapshot's copies.

    If an original file no longer exists, the plan keeps using the snapshot's copy of that file.
    """
    # The keys of `origins` name the snapshot's copies, and its values name the user's original files.
    origins: dict[str, str] = plan.run.read_record()["origins"]

    def original(kind: Kind, key: str, reference: str) -> str:
        origin = origins.get(reference, reference)
        call = GeneratorCall.parse(origin)
        file = Path(call.file) if call else split_reference(origin)[0] if kind == "code" else Path(origin)
        return origin if file.is_absolute() and file.exists() else reference

    code = [Path(original("data", "code", str(entry))) for entry in plan.job.code]
    return replace(plan, config=replace_sources(plan.config, original), job=plan.job.model_copy(update={"code": code}))
