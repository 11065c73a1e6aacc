"""Runs the command of an auxiliary job (`export` or `exec`) on its node, instead of the trainer."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from runner.host.attempts import AttemptFiles
from runner.host.launch import Command
from trainer.errors import CRASH, EXIT_FAILED, EXIT_FINISHED, BadInput, Stopped
from trainer.run.folder import RunFolder
from trainer.system.crashes import CONTROLLER, describe_crash
from trainer.system.files import is_present
from trainer.system.processes import STOP_SIGNALS, die_with_parent
from trainer.system.user_code import CODE_PATH_VARIABLE

POLL_SECONDS = 0.2
TERM_SECONDS = 10
"""The time that a command has to exit after it is sent TERM."""
TAIL_BYTES = 2**16


def run_command(command: Command, aux_job: RunFolder, attempt: AttemptFiles) -> int:
    """Runs the command, writes an error report if it fails, and returns the exit code for this process."""
    try:
        child = subprocess.Popen(command.words, cwd=command.folder, env=_environment(), preexec_fn=_prepare_child)
    except OSError as error:
        raise BadInput(f"{error.filename or command.words[0]}: {error.strerror} on the node") from error
    code = _wait(child, attempt)
    # The command has ended, so the hard links that kept its checkpoints from being deleted are no longer needed.
    shutil.rmtree(aux_job.held_checkpoints, ignore_errors=True)
    if code != EXIT_FINISHED:
        ending = f"exited with {code}" if code > 0 else f"was killed by signal {-code}"
        cause = f": {crash}" if (crash := describe_crash(CONTROLLER)) else _error_suffix(attempt.log_file(0))
        attempt.report_error("command", CRASH, f"the command {ending}{cause}")
        return EXIT_FAILED
    return EXIT_FINISHED


def _environment() -> dict[str, str]:
    """Returns the command's environment, in which `python` is the job's Python and can import the job's code."""
    paths = {
        "PATH": [str(Path(sys.executable).parent), os.environ.get("PATH")],
        "PYTHONPATH": [os.environ.get("PYTHONPATH"), os.environ.get(CODE_PATH_VARIABLE)],
    }
    joined = {name: os.pathsep.join(filter(None, parts)) for name, parts in paths.items()}
    return {**os.environ, **joined, "PYTHONUNBUFFERED": "1"}


def _prepare_child() -> None:
    """Makes the command die with this process, and unblocks the stop signals so that TERM can end the command."""
    die_with_parent()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _wait(child: "subprocess.Popen[bytes]", attempt: AttemptFiles) -> int:
    """Returns the command's exit code. Raises `Stopped` if a stop request or a signal ends the command first."""
    stop_file = attempt.on_this_node.stop_file
    while child.poll() is None and not is_present(stop_file):
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(POLL_SECONDS)
    if child.poll() is None:
        child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(TERM_SECONDS)
        raise Stopped
    # Slurm may signal every process of the job, so the command can die before the supervisor has asked for a stop. In
    # that case this process has the same signal pending, and the command's death counts as a stop.
    if child.returncode != EXIT_FINISHED and (signal.sigpending() & STOP_SIGNALS or is_present(stop_file)):
        raise Stopped
    return child.returncode


def _error_suffix(log: Path) -> str:
    """Returns ": " and the line of the log that best explains a failure, or "" if the command printed nothing.

    It prefers the first "error:" line to the log's last line, because Ray may print more lines after the error.
    """
    with log.open("rb") as stream:
        stream.seek(max(stream.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
        # The first line is either cut off by the seek, or is the supervisor's "Attempt N begins".
        lines = stream.read().decode(errors="replace").strip().splitlines()[1:]
    errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return "".join(f": {line}" for line in errors[:1] or lines[-1:])
