"""The trainer's commands. They run on the machine that has the models, and don't use Slurm."""

import asyncio
import contextlib
import json
import logging
import os
import socket
import sys
import traceback
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hardware import PLATFORMS, detect_platform
from trainer import errors
from trainer.checkpoint.exported import EXPORT_STAGES
from trainer.checkpoint.selection import LAST, select_one
from trainer.checkpoint.store import Checkpoint
from trainer.config import load_config
from trainer.config.loading import NO_RETENTION
from trainer.errors import suggest
from trainer.run.folder import AttemptFolder, RunFolder, split_selection
from trainer.run.progress import log_progress
from trainer.sources.localize import localize
from trainer.system.crashes import (
    CONTROLLER,
    CRASH_FOLDER,
    CRASH_FOLDER_VARIABLE,
    record_crashes,
    remove_unused_crash_files,
)
from trainer.system.disk import Reserve, explain_full_disk
from trainer.system.processes import import_and_tune_memory, register_stack_dump
from trainer.system.stop import Heartbeat, StopRequest
from trainer.system.version_option import add_version_option

if TYPE_CHECKING:
    from trainer.build import ClusterSpec

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, help=__doc__)
add_version_option(app)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A config file.", show_default=False)]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Config keys to set.")]
Accelerator = Annotated[str | None, typer.Option(help=f"{' or '.join(PLATFORMS)}. By default it is detected.")]
Devices = Annotated[int | None, typer.Option(min=1, help="How many devices to use. The default is all, or 1 on a CPU.")]


class Dtype(str, Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    int4 = "int4"


@app.command()
def train(
    config_file: ConfigFile,
    run_dir: Annotated[Path, typer.Option(help="The run's folder.", show_default=False)],
    overrides: Overrides = None,
    accelerator: Accelerator = None,
    devices: Devices = None,
    accept_changes: Annotated[
        bool, typer.Option("--accept-changes", help="Resume even if the inputs have changed.")
    ] = False,
    nodes: Annotated[int, typer.Option(hidden=True)] = 1,
    ray_address: Annotated[str | None, typer.Option(hidden=True)] = None,
    attempt_dir: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Train a model, or resume from the newest valid checkpoint in the run's folder.

    The exit code is 0 if the run finished, 75 if the run saved and stopped after a signal, 2 for bad input or a run
    that can't recover, and 1 for any other failure.
    """
    attempt, stop = _join_attempt(attempt_dir)
    run = RunFolder(run_dir.absolute())
    # The runner normally sets this variable. Without the runner, this default gives the workers a folder for their
    # crash reports. This process has already set up its own report in `main`, so that one goes to stderr.
    os.environ.setdefault(CRASH_FOLDER_VARIABLE, str(run.logs / f"{CRASH_FOLDER}-{os.getpid()}"))
    with _exit_code(attempt, run.path):
        config = localize(load_config(config_file, overrides or ()))
        if config.validation.job_devices and attempt is None:
            raise errors.BadInput("validation.job_devices: only `runner submit` can queue that job; set it to null")
        stop.check()
        import_and_tune_memory("trainer.build")
        from trainer import build

        cluster = _cluster(accelerator, nodes, devices, ray_address)
        heartbeat = Heartbeat(attempt.on_this_node.heartbeat_file if attempt else None)
        work = build.train(config, run, cluster, stop, heartbeat, accept_changes)
        # This avoids `asyncio.run`, which waits for its threads before it returns. After a stop, one of them may still
        # be loading a model.
        asyncio.new_event_loop().run_until_complete(work)


@app.command(hidden=True)
def doctor(
    config_file: ConfigFile,
    run_dir: Annotated[Path, typer.Option()],
    accelerator: Accelerator = None,
    devices: Devices = None,
    nodes: int = 1,
    ray_address: str | None = None,
    attempt_dir: Path | None = None,
) -> None:
    """Run the checks of `runner doctor` on the job's nodes."""
    attempt, stop = _join_attempt(attempt_dir)
    with _exit_code(attempt):
        import_and_tune_memory("trainer.build")
        from trainer import build

        cluster = _cluster(accelerator, nodes, devices, ray_address)
        work = build.run_doctor(load_config(config_file), RunFolder(run_dir.absolute()), cluster, stop)
        asyncio.new_event_loop().run_until_complete(stop.cancel_on_stop(work))


@app.command(hidden=True)
def eval_job(
    config_file: ConfigFile,
    run_dir: Annotated[Path, typer.Option()],
    attempt_dir: Annotated[Path, typer.Option()],
    accelerator: Accelerator = None,
    devices: Devices = None,
    nodes: int = 1,
    ray_address: str | None = None,
) -> None:
    """Run an evaluation that `runner eval` has queued."""
    attempt, stop = _join_attempt(attempt_dir)
    with _exit_code(attempt, run_dir):
        import_and_tune_memory("trainer.build")
        from trainer import build

        cluster, job = _cluster(accelerator, nodes, devices, ray_address), RunFolder(run_dir.absolute())
        work = build.run_evaluation_job(load_config(config_file), job, AttemptFolder(attempt_dir), cluster, stop)
        asyncio.new_event_loop().run_until_complete(work)


@app.command("eval")
def evaluate(
    config_file: ConfigFile,
    overrides: Overrides = None,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="RUN[:STEP]", help="Evaluate this checkpoint instead of model.path.")
    ] = None,
    accelerator: Accelerator = None,
    devices: Devices = None,
) -> None:
    """Score a model or a checkpoint on the config's validation sets, and print the metrics as JSON."""
    with _exit_code():
        config = localize(load_config(config_file, [*NO_RETENTION, *(overrides or ())]))
        verified = _checkpoint(checkpoint) if checkpoint else None
        import_and_tune_memory("trainer.build")
        from trainer import build

        with contextlib.redirect_stdout(sys.stderr):
            metrics = asyncio.run(
                build.evaluate(config, verified, _cluster(accelerator, 1, devices, None), StopRequest())
            )
        print(json.dumps(metrics, indent=2, sort_keys=True))


@app.command()
def replay(
    config_file: ConfigFile,
    rollouts: Annotated[Path, typer.Argument(metavar="FILE", help="A file in a run's rollouts/ folder.")],
    overrides: Overrides = None,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="RUN[:STEP]", help="Start from this checkpoint instead of model.path.")
    ] = None,
    accelerator: Accelerator = None,
    devices: Annotated[int, typer.Option(min=1, help="How many devices to use. With 1, `breakpoint()` works.")] = 1,
) -> None:
    """Train on saved rollouts once, without a sampler, and print the metrics as JSON. Nothing is saved.

    Use it to debug a loss or an advantage estimator.
    """
    with _exit_code():
        config = localize(load_config(config_file, overrides or ()))
        verified = _checkpoint(checkpoint) if checkpoint else None
        import_and_tune_memory("trainer.build")
        from trainer import build

        metrics = asyncio.run(
            build.replay_rollouts(config, rollouts, verified, _cluster(accelerator, 1, devices, None))
        )
        print(json.dumps(metrics, indent=2, sort_keys=True))


@app.command()
def export(
    source: Annotated[str, typer.Argument(metavar="RUN[:STEP]", help="The folder of a run or of a checkpoint.")],
    target: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new folder for the model.")],
    dtype: Annotated[
        Dtype | None, typer.Option(help="The weights' precision. The default is the run's compute dtype.")
    ] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Allow custom model code.")] = False,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Export only the PEFT adapter of a LoRA run, by default in float32.")
    ] = False,
    critic: Annotated[bool, typer.Option("--critic", help="Export the critic, as a token classifier.")] = False,
) -> None:
    """Export a checkpoint as a Hugging Face folder. This needs only a CPU."""
    with _exit_code():
        if adapter and critic:
            raise errors.BadInput("--adapter and --critic export different things; give one of them")
        log_progress(0, EXPORT_STAGES, "stages", "verifying the checkpoint")
        checkpoint = _checkpoint(source)
        import_and_tune_memory("trainer.build")
        from trainer import build

        build.export(checkpoint, target.absolute(), dtype.value if dtype else None, trust_remote_code, adapter, critic)
        print(
            f"The {'critic' if critic else 'adapter' if adapter else 'model'} of {checkpoint.path.name} is in {target}"
        )


@app.command()
def grade(
    file: Annotated[Path, typer.Argument(help="JSON Lines with `response` and `ground_truth`.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[reward.KEY=VALUE]...")] = None,
    reward: Annotated[str, typer.Option(metavar="NAME", help="`math`, `code`, or FILE.py:FUNCTION.")] = "math",
) -> None:
    """Try a reward function on a file of responses, and print a JSON line for each response."""
    from trainer.rewards.grade_file import print_grades

    with _exit_code():
        print_grades(file, reward, overrides or ())


def _join_attempt(folder: Path | None) -> tuple[AttemptFolder | None, StopRequest]:
    """Returns the attempt's folder and a `StopRequest`, which listens for signals and for the attempt's stop file.

    Without the runner there is no attempt folder, and only a signal can request a stop.
    """
    attempt, stop = AttemptFolder(folder) if folder else None, StopRequest()
    files = attempt.on_this_node if attempt else None
    stop.listen(files.stop_file if files else None, files.stall_file if files else None)
    register_stack_dump("controller")
    return attempt, stop


def _checkpoint(reference: str) -> Checkpoint:
    """Opens and verifies a checkpoint. `reference` is RUN, RUN:STEP, RUN:best or the checkpoint's own path."""
    name, selection = split_selection(reference)
    path = Path(name).absolute()
    if path.parent.name == RunFolder(path).checkpoints.name and selection == LAST:
        return Checkpoint.verified(path)
    return select_one(RunFolder(path), selection)


def _cluster(accelerator: str | None, nodes: int, devices: int | None, ray_address: str | None) -> "ClusterSpec":
    from trainer import build

    if accelerator not in (None, *PLATFORMS):
        raise errors.BadInput(f"--accelerator: {suggest(str(accelerator), list(PLATFORMS))}")
    platform = PLATFORMS[accelerator] if accelerator else detect_platform()
    device_count = platform.device_count()
    if platform.is_accelerator and device_count < (devices or 1):
        raise errors.BadInput(
            f"{socket.gethostname()} has {device_count} visible {platform.name} devices, but needs {devices or 1}"
        )
    return build.ClusterSpec(platform, nodes, devices or device_count, ray_address)


@contextlib.contextmanager
def _exit_code(attempt: AttemptFolder | None = None, run_path: Path | None = None) -> Iterator[None]:
    """Wraps a command's body: reports any error that it raises, and ends the process with the matching exit code."""
    code, kind, message = errors.EXIT_FINISHED, "", ""
    reserve = Reserve(attempt.path / "reserve") if attempt else None
    try:
        yield
    except errors.Stopped:
        code = errors.EXIT_STOPPED
    except BrokenPipeError:
        os._exit(errors.EXIT_FAILED)
    except Exception as raised:  # noqa: BLE001 (every failure gets its exit code)
        error = explain_full_disk(raised, run_path)
        code = errors.EXIT_BAD_INPUT if isinstance(error, errors.BadInput) else errors.EXIT_FAILED
        kind, message = errors.kind_of(error), str(error)
        if not isinstance(error, errors.BadInput | errors.RunError):
            message = f"controller on {socket.gethostname()}: {type(error).__name__}: {error}\n{traceback.format_exc()}"
        if attempt:
            attempt.report_error("trainer", kind, message, reserve)
    if reserve:
        reserve.release()
    remove_unused_crash_files()
    with contextlib.suppress(OSError):
        if message:
            print(f"error: {message}", file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    # A normal exit would wait for worker threads, which may be in a long computation that is no longer needed.
    os._exit(code)


def main() -> None:
    stream = sys.stdout if sys.argv[1:2] in (["train"], ["doctor"], ["eval-job"]) else sys.stderr
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("trainer")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    record_crashes(CONTROLLER)
    app(prog_name="python -m trainer")


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        if record.levelno >= logging.WARNING:
            record.message = f"warning: {record.message}"
        return super().formatMessage(record)
