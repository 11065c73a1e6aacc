"""The plan for going on with a run, from what its folder holds."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from runner.launch import Submission, job_file
from runner.plan import Plan, has_slurm, make_plan
from trainer.errors import BadInput
from trainer.run_folder import RunFolder
from trainer.sources import Kind, replace_sources
from trainer.user_code import split_reference


def resume_plan(run: RunFolder, arguments: Sequence[str], is_local: bool, reread: bool) -> Plan:
    """It uses the frozen code and data, or with `reread` the user's own files as they are now."""
    submission = Submission.read(run)
    if submission is None:
        raise BadInput(f"{run.path} was not submitted by the runner; submit a job with its name and output instead")
    if moved := [argument for argument in arguments if argument.partition("=")[0] in ("name", "output")]:
        raise BadInput(f"command line: {moved[0]}: a run stays in its folder; branch it with `submit --from`")
    is_local = is_local or submission.is_local or not has_slurm()
    recorded = make_plan(job_file(run), (), None, is_local).run.path
    if not recorded.exists() or not recorded.samefile(run.path):
        raise BadInput(f"{run.path} was moved from {recorded}; submit its job again with its new name and output")
    plan = make_plan(job_file(run), arguments, None, is_local)
    if not reread:
        return plan
    origins: dict[str, str] = run.read_record()["origins"]

    def original(kind: Kind, key: str, reference: str) -> str:
        origin = origins.get(reference, reference)
        file = split_reference(origin)[0] if kind == "code" else Path(origin)
        return origin if file.is_absolute() and file.exists() else reference

    code = [Path(original("data", "code", str(entry))) for entry in plan.job.code]
    return replace(plan, config=replace_sources(plan.config, original), job=plan.job.model_copy(update={"code": code}))
