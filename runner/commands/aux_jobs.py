"""The commands that submit auxiliary jobs: `eval`, `export` and `exec`."""

import json
import re
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from runner.commands.after_submit import print_queued, run_or_wait
from runner.commands.arguments import JobFile, Local, Overrides, SiteFile, Wait, site_output
from runner.job.plan import Plan, find_site, has_slurm, make_plan
from runner.runs.registry import find_runs
from trainer.errors import BadInput
from trainer.run.folder import split_selection

Source = Annotated[
    str,
    typer.Argument(
        metavar="RUN[:STEP]",
        help="A run or a sweep. STEP is a number or `best`; by default the newest checkpoint.",
        show_default=False,
    ),
]

_OVERRIDE = re.compile(r"[\w.-]+=")


class Dtype(str, Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    int4 = "int4"


def evaluate(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="RUN[:STEPS]",
            help="A run or a sweep. STEPS is `best`, `all`, or steps such as 0,10,20; by default the newest.",
            show_default=False,
        ),
    ] = None,
    overrides: Overrides = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Evaluate a model, by folder or Hub name. Give a job file in place of RUN."),
    ] = None,
    after: Annotated[
        str | None,
        typer.Option(
            metavar="RUN[:STEPS]", help="Evaluate this run or sweep once it has finished. Omit the RUN argument."
        ),
    ] = None,
    site: SiteFile = None,
    local: Local = False,
    wait: Wait = False,
) -> None:
    """Submit a job that evaluates checkpoints or a model on the validation sets, and saves scores and responses.

    To evaluate on other data, add validation.sets.NAME.data=FILE. Results that the run already has are not computed
    again. To read the results, use `report`, `responses` or `diff`.
    """
    from runner.submission import evaluation

    arguments = list(overrides or ())
    if source and _OVERRIDE.match(source) and after:
        arguments.insert(0, source)
        source = None
    if model is not None:
        if after or not source:
            raise BadInput("--model takes a job file and no run, as in: eval --model Qwen/Qwen3-4B-Base jobs/my.yaml")
        plans = evaluation.evaluate_model(_plan_for_model(model, Path(source), arguments, site, local))
    elif bool(source) == bool(after):
        raise BadInput("name one run or sweep, as in: eval RUN:best, or eval --after RUN:best")
    else:
        name, selection = split_selection(after or source or "")
        plans = evaluation.evaluate_runs(find_runs(name, site_output(site)), selection, arguments, local, bool(after))
    print_queued(plans, wait)
    if plans:
        run_or_wait(plans, wait)


def _plan_for_model(model: str, job: Path, arguments: list[str], site: Path | None, local: bool) -> Plan:
    """Returns the job's plan with `model` in place of the config's model.

    The run's folder is named after the model, unless the user sets `name`.
    """
    from runner.submission.aux_jobs import on_few_devices

    def plan(*overrides: str) -> Plan:
        return make_plan(job, overrides, find_site(site), local or not has_slurm())

    original, path = plan(*arguments), Path(model).expanduser().absolute()
    options = original.config.trainer
    replica_nodes = original.config.rollout.tensor_parallel // original.job.resources.devices_per_node
    name = re.sub(r"[^\w.,=+-]+", "-", f"{path.parent.name}-model" if path.name == "model" else path.name)
    defaults = [
        *on_few_devices(options.max_tokens_per_device * options.sequence_parallel, replica_nodes),
        *(f"name={json.dumps(name)}", f"model.path={json.dumps(model, ensure_ascii=False)}"),
        *([] if original.config.model.path == model else ["model.revision=null"]),
    ]
    return plan(*defaults, *arguments)


def export(
    source: Source,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FOLDER] [KEY=VALUE]...",
            help="A new folder for the model (by default under RUN/exports), then job keys to override.",
        ),
    ] = None,
    dtype: Annotated[
        Dtype | None, typer.Option(help="The dtype of the exported weights. By default the run's compute dtype.")
    ] = None,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="For a LoRA run, export only the adapter, in PEFT's format.")
    ] = False,
    critic: Annotated[bool, typer.Option("--critic", help="Export the critic, as a token classifier.")] = False,
    upload: Annotated[
        str | None,
        typer.Option(
            metavar="REPO",
            help="Wait for the export, and upload it to the Hugging Face Hub. A new repository is private.",
        ),
    ] = None,
    site: SiteFile = None,
    local: Local = False,
    wait: Wait = False,
) -> None:
    """Submit a job that exports a checkpoint as a Hugging Face model folder. The job needs no accelerator."""
    from runner.submission import aux_jobs

    name, selection = split_selection(source)
    overrides = list(arguments or ())
    folder = Path(overrides.pop(0)).expanduser().absolute() if overrides and not _OVERRIDE.match(overrides[0]) else None
    runs = find_runs(name, site_output(site))
    if adapter and critic:
        raise BadInput("--adapter and --critic export different things; give one of them")
    part = "adapter" if adapter else "critic" if critic else None
    if upload and len(runs) > 1:
        raise BadInput(f"--upload: a repository holds one model, and {name} has {len(runs)} runs; name one of them")
    targets = aux_jobs.find_targets(runs, selection)
    destinations = [
        (folder / target.run.path.name if len(runs) > 1 else folder)
        if folder
        else target.run.path / "exports" / (target.checkpoint.path.name + "-critic" * critic)
        for target in targets
    ]
    if upload:
        from runner.submission import upload as hub

        hub.check_access(upload)
    # With --upload, the export is skipped if it has already completed. So after a failed upload or an interrupted wait,
    # the user can run the same command again.
    if not (upload and aux_jobs.has_exported(targets[0], destinations[0], dtype and dtype.value, part)):
        plans = aux_jobs.export(targets, destinations, dtype.value if dtype else None, part, overrides, local)
        print_queued(plans, wait or bool(upload))
        run_or_wait(plans, wait or bool(upload))
    if upload:
        print(f"Uploaded {destinations[0]} to {hub.upload(destinations[0], upload)}")


class PassthroughCommand(TyperCommand):
    """A typer command that puts the arguments following `--` in `ctx.meta["command"]`, without parsing them.

    An ordinary command would take those arguments for overrides.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[split + 1 :]
        return super().parse_args(ctx, args[:split])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


def execute(
    context: typer.Context,
    job: JobFile,
    overrides: Overrides = None,
    site: SiteFile = None,
    local: Local = False,
    wait: Wait = False,
) -> None:
    """Submit a job that runs any command on one node, with the job file's resources, environment and code.

    The command starts in the current folder, without a shell. If you need a shell, use `bash -c '...'`.
    """
    if not (argv := context.meta["command"]):
        raise BadInput("give the command after `--`, as in: python -m runner exec JOB -- python script.py")
    from runner.submission import aux_jobs

    plan = make_plan(job, [*aux_jobs.NO_SAMPLING, *(overrides or ())], find_site(site), local or not has_slurm())
    plans = [aux_jobs.execute(plan, argv)]
    print_queued(plans, wait)
    run_or_wait(plans, wait)
