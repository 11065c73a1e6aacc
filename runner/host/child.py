"""Starts and ends a supervisor's child process, which runs `runner.node` in the job's container if it has one."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.host.attempts import AttemptFiles
from runner.host.container import HOST_VARIABLES, Mount
from runner.host.entry_script import SEARCH_PATHS, entry_lines
from runner.host.launch import Launch
from runner.host.scontrol import scontrol
from trainer.errors import BAD_INPUT, CRASH, EXIT_BAD_INPUT
from trainer.run.folder import SUPERVISOR_FOLDER_VARIABLE, AttemptFolder, RunFolder
from trainer.system.files import is_present
from trainer.system.processes import STACKS_VARIABLE, die_with_parent, kill_descendants, set_env

STEP_END_SECONDS = 10
TAIL_LINES = 3
SIF_MOUNT_HELPER = "squashfuse_ll"
DETACHED = ("bash", "-c", 'exit "$( ({ setsid "$@" >&2; echo $?; } <&0 &) )"', "bash")
"""An argv prefix that runs a command outside the caller's process tree and session, and passes on the exit code.

Some Slurm setups send TERM to a task's whole process tree or group. A nested `srun` would react by killing its step
before the run is saved. Detaching keeps that signal from reaching `srun`. Slurm still tracks the step that `srun`
starts.
"""


def supervisor_folder(scratch: Path) -> AttemptFolder:
    """Returns the node-local folder that holds this node's `stop`, `stalled` and `heartbeat` files."""
    return AttemptFolder(scratch / "supervisor")


@dataclass(frozen=True)
class ChildSpec:
    """The script and command that start the child on one node.

    `attempt` and `rank` are strings, not numbers, so that a dry run can put placeholders in them.
    """

    run: RunFolder
    launch: Launch
    attempt: str
    rank: str
    node: str
    node_names: str
    """The names of all the attempt's nodes in rank order, separated by commas."""
    scratch: str
    """The node's private temporary folder."""

    @property
    def entered_file(self) -> Path:
        """The file that the script creates once the environment is set up, just before it starts Python."""
        return Path(self.scratch, "entered")

    def script(self, host: Mapping[str, str | None]) -> list[str]:
        """Returns the lines of the bash script that sets up the job's environment and runs `runner.node`.

        `host` holds the variables whose values come from the node, such as the visible devices.
        """
        launch = self.launch
        fixed = {"TMPDIR": self.scratch, STACKS_VARIABLE: f"{self.scratch}/stacks"}
        fixed[SUPERVISOR_FOLDER_VARIABLE] = str(supervisor_folder(Path(self.scratch)).path)
        variables = {**launch.scratch_variables(self.scratch), **host, **launch.variables, **fixed}
        setup = launch.container.setup if launch.container else ()
        wrapper = [launch.python, "-m", "runner.node.step_wrapper"] if launch.is_detached else []
        return [
            *entry_lines(variables, launch.setup_scripts, setup, launch.python_path),
            f"cd {shlex.quote(str(self.run.path))} && : >{shlex.quote(str(self.entered_file))} || exit",
            f"exec {shlex.join([*wrapper, *launch.node_command(self.run, self.attempt, self.rank, self.node_names)])}",
        ]

    def command(self, mounts: Sequence[Mount], script_file: str, variables: Sequence[str] = ()) -> list[str]:
        """Returns the argv that runs the script, inside the container if there is one."""
        container = self.launch.container
        step = [f"--nodelist={self.node}", f"--cpus-per-task={self.launch.cpus_per_node}"]
        return [*(container.command(mounts, step, variables) if container else ()), "bash", script_file]


class Child:
    """A running child process. Creating this object starts the process, with its output going to the node's log."""

    def __init__(self, start: ChildSpec, files: AttemptFiles) -> None:
        self._start, self._files = start, files
        self._log = files.log_file(int(start.rank))
        self._has_ended = False
        launch, container = start.launch, start.launch.container
        host: dict[str, str | None] = {name: os.environ[name] for name in launch.cache_variables if name in os.environ}
        if launch.mask_variable:
            host[launch.mask_variable] = os.environ.get(launch.mask_variable)
        for folder in (f"{start.scratch}/stacks", *launch.scratch_variables(start.scratch).values()):
            Path(folder).mkdir(parents=True)
        script = self._log.with_suffix(".sh")
        script.write_bytes(os.fsencode("\n".join([*start.script(host), ""])))
        mounts = container.present(container.mounts(start.scratch)) if container else []
        environment = _environment(launch, start.scratch)
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                # With the `env` prefix, a missing container runtime gives an exit code instead of an exception.
                [
                    *(DETACHED if launch.is_detached else ["env"]),
                    *start.command(mounts, str(script), list(environment)),
                ],
                cwd=start.run.path,
                env=environment,
                stdin=subprocess.PIPE if launch.is_detached else subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=die_with_parent,
            )

    def poll(self) -> int | None:
        """Returns the child's exit code, or None while it runs.

        If the child exits before it has started Python, it can't report its own error. This method then writes the
        error report.
        """
        code = self._process.poll()
        if code is not None and not self._has_ended:
            self._has_ended = True
            if not self._start.entered_file.exists() and not is_present(self._files.stop_file):
                with contextlib.suppress(OSError):
                    self._report_failed_start(code)
        return code

    def end(self) -> None:
        """Kills the child, and every other descendant of the supervisor."""
        # The child's stdin is a pipe only under pyxis or podman. Closing the pipe makes `runner.node.step_wrapper` kill
        # the processes in the container, which are not the supervisor's descendants.
        if self._process.stdin:
            self._process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(STEP_END_SECONDS)
        kill_descendants()

    def _report_failed_start(self, code: int) -> None:
        reason = stderr_tail(self._log.read_text(errors="replace"))
        what = "the container" if self._start.launch.container else "the job's environment"
        kind = BAD_INPUT if code == EXIT_BAD_INPUT else CRASH
        message = f"{what} did not start on {self._start.node} (exit code {code}): {reason}"
        self._files.report_error(f"node-{self._start.rank}", kind, message)
        if kind == CRASH:
            self._files.failed_start_file(int(self._start.rank)).touch()


def stderr_tail(output: str) -> str:
    """Returns the last lines of a failed command's output as one line, without colours or informational messages."""
    lines = re.sub(r"\x1b\[\d*m", "", output).splitlines()
    relevant = [line for line in lines if line.strip() and not re.match(r"INFO:|[\d:]+ Attempt \d+ begins", line)]
    return " ".join(" ".join(relevant[-TAIL_LINES:]).split())


def _environment(launch: Launch, scratch: str) -> dict[str, str]:
    """Returns the environment in which to start the child.

    The user's exported variables reach the container through this environment, which the runtime passes on. They may
    hold secrets, so they are never written to a file.
    """
    environment, container = dict(os.environ), launch.container
    if container is None:
        # Remove the supervisor's libraries from PYTHONPATH, so that they can't shadow the job's. Remove the folders of
        # `launch.python_path` too, because the entry script adds them again.
        set_env(environment, {"PYTHONPATH": launch.user_python_path()})
        return environment
    set_env(environment, runtime_variables(container.device_variables, launch.variables))
    if launch.is_detached:
        # A nested `srun` would read the outer step's SLURM_CPU_BIND variables as if they were its own options.
        return {name: value for name, value in environment.items() if not name.startswith("SLURM_CPU_BIND")}
    if not launch.is_local and re.search(r"^ProctrackType.*linuxproc", scontrol("show", "config")[1], re.MULTILINE):
        _protect_image_mount(environment, container.runtime, Path(scratch))
    return environment


def _protect_image_mount(environment: dict[str, str], runtime: str, scratch: Path) -> None:
    """Keeps a SIF image readable after a stop signal, on clusters where Slurm signals every process of a job.

    The FUSE helper that serves the mounted image would otherwise die before the run is saved. So this function puts a
    wrapper on `PATH`, which starts the helper with the stop signals ignored. If the runtime bundles its own helper, it
    would bypass the wrapper. In that case the runtime is told to unpack the image instead of mounting it.
    """
    program, helper = shutil.which(runtime), shutil.which(SIF_MOUNT_HELPER)
    if program and any(Path(program).resolve().parents[1].glob(f"libexec/*/bin/{SIF_MOUNT_HELPER}")):
        environment.setdefault(f"{runtime.upper()}_UNSQUASH", "1")
        environment.setdefault(f"{runtime.upper()}_TMPDIR", str(scratch))
    elif helper:
        wrapper = scratch / "bin" / SIF_MOUNT_HELPER
        wrapper.parent.mkdir()
        wrapper.write_text(f"#!/bin/sh\ntrap '' TERM USR2\nexec {shlex.quote(helper)} \"$@\"\n")
        wrapper.chmod(0o700)
        environment["PATH"] = f"{wrapper.parent}{os.pathsep}{environment['PATH']}"


def runtime_variables(devices: Mapping[str, str], job: Mapping[str, str | None]) -> dict[str, str | None]:
    """Returns the variables to change in the container runtime's environment. A value of None unsets the variable.

    The job's variables are included, because some may be meant for the runtime itself.
    """
    job_variables = {name: value for name, value in job.items() if name not in SEARCH_PATHS}
    return {**devices, **job_variables, **dict.fromkeys(HOST_VARIABLES)}
