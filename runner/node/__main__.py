"""The supervisor's child on each node, which starts Ray and, on the head node, the trainer."""

import contextlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from hardware import PLATFORMS, Platform
from runner.host.attempts import AttemptFiles, read_attempts
from runner.host.launch import CACHE_FOLDER, Launch
from runner.node.aux_job import run_command
from runner.node.compile_cache import CompileCache, archive_file, remove_archives
from runner.runs.dependencies import adopt_parent_model
from runner.runs.evaluation_jobs import resolve_selection
from trainer.errors import (
    CRASH,
    EXIT_BAD_INPUT,
    EXIT_FAILED,
    EXIT_FINISHED,
    EXIT_STOPPED,
    BadInput,
    NodeJoinTimeout,
    RunError,
    Stopped,
    kind_of,
)
from trainer.run.folder import RunFolder
from trainer.system.crashes import (
    CONTROLLER,
    CRASH_FOLDER,
    CRASH_FOLDER_VARIABLE,
    describe_crash,
    remove_unused_crash_files,
)
from trainer.system.files import is_present, write_file
from trainer.system.processes import block_stop_signals, die_with_parent, register_stack_dump, set_env
from trainer.system.ray_cluster import LOOPBACK, RayNode, find_address, ray_variables, require_tokens, write_token

POLL_SECONDS = 0.5
WITHOUT_RAY_SECONDS = 20.0
"""How long to wait, after Ray has died, for the trainer to report its own error and exit. Without this limit, a trainer
that is still in `ray.init` would retry for 14 minutes."""


@dataclass(frozen=True)
class Node:
    """One node's part of an attempt. Rank 0 is the head node."""

    run: RunFolder
    launch: Launch
    attempt: AttemptFiles
    rank: int
    node_names: list[str]
    join_deadline: float
    """The time, on the monotonic clock, by which all nodes must have joined Ray."""

    def serve(self) -> int:
        """Checks the devices, runs this node's share of the job, and returns the exit code."""
        launch, platform = self.launch, PLATFORMS[self.launch.accelerator]
        cpus = min(launch.cpus_per_node, len(os.sched_getaffinity(0)))
        os.environ.setdefault("OMP_NUM_THREADS", str(max(cpus // launch.devices_per_node, 1)))
        if platform.is_accelerator:
            require_devices(platform, launch.devices_per_node, self.node_names[self.rank], launch.is_exclusive)
        if launch.after and self.rank == 0:
            adopt_parent_model(self.run, RunFolder(Path(launch.after)))
            if launch.command:
                resolve_selection(self.run)
        is_single_node = launch.nodes == 1 and launch.interface is None
        address = LOOPBACK if is_single_node else find_address(launch.interface, self.node_names[self.rank])
        token_file = self.attempt.token_file if launch.ray_token else None
        set_env(os.environ, ray_variables(platform, address, token_file))
        if launch.command and not launch.command.replaces_train:
            # Ray's variables point at the token file, so it must exist in case the command starts Ray itself.
            if launch.ray_token:
                write_token(self.attempt.token_file)
            return run_command(launch.command, self.run, self.attempt)
        if launch.is_resumable:
            self._carry_compile_cache()
        if not launch.needs_ray:
            return self._train(None)
        if launch.ray_token:
            require_tokens()
        memory = min(launch.megabytes_per_node * 2**20, psutil.virtual_memory().total)
        ray = RayNode(platform, address, launch.devices_per_node, cpus, memory, Path(os.environ["TMPDIR"]))
        return self._run_head(ray) if self.rank == 0 else self._run_worker(ray)

    def _carry_compile_cache(self) -> None:
        """Restores the compile cache of an earlier attempt, and starts archiving the cache for the next attempt."""
        archive = archive_file(self.run, self.rank)
        cache = CompileCache(Path(os.environ["TMPDIR"], CACHE_FOLDER), archive)
        # If the last attempt crashed before it made progress, the cache is not restored. It may be damaged, and would
        # then crash every attempt.
        if archive.is_file() and not _last_attempt_crashed_without_progress(self.run):
            cache.restore()
        cache.keep_archiving(lambda: is_present(self.attempt.on_this_node.stop_file))

    def _run_head(self, ray: RayNode) -> int:
        """Starts Ray's head, waits for all nodes to join, and runs the trainer."""
        if self.launch.ray_token:
            write_token(self.attempt.token_file)
        process = ray.start(None, self._check_stop_and_deadline)
        write_file(self.attempt.joined_file(0), ray.head_address())
        while self._unjoined_nodes():
            ray.require_alive(process)
            self._check_stop_and_deadline()
            time.sleep(POLL_SECONDS)
        return self._train(ray.head_address(), lambda: ray.require_alive(process))

    def _run_worker(self, ray: RayNode) -> int:
        """Joins Ray once the head has published its address, and waits until Ray exits."""
        while not is_present(self.attempt.joined_file(0)):
            self._check_stop_and_deadline()
            time.sleep(POLL_SECONDS)
        process = ray.start(self.attempt.joined_file(0).read_text(), self._check_stop_and_deadline)
        write_file(self.attempt.joined_file(self.rank), ray.address.ip)
        print(f"{self.node_names[self.rank]} has joined Ray at {ray.address.ip}.")
        process.wait()
        if not is_present(self.attempt.done_file):
            ray.require_alive(process)
        return 0

    def _train(self, ray_address: str | None, require_ray: Callable[[], None] = lambda: None) -> int:
        command = self.launch.trainer_command(self.run, str(self.attempt.path), ray_address)
        code = wait_for_trainer(subprocess.Popen(command, preexec_fn=die_with_parent), require_ray)
        if code == EXIT_FINISHED:
            remove_archives(self.run)
        if code < 0:
            remove_unused_crash_files()
            crash = f": {text}" if (text := describe_crash(CONTROLLER)) else ""
            raise RunError(f"the trainer on {self.node_names[0]} was killed by signal {-code}{crash}")
        return code

    def _unjoined_nodes(self) -> list[str]:
        present = self.attempt.list_files()
        return [name for rank, name in enumerate(self.node_names) if self.attempt.joined_file(rank) not in present]

    def _check_stop_and_deadline(self) -> None:
        """Raises if a stop was requested or the join deadline has passed. Each wait during startup calls this."""
        if is_present(self.attempt.on_this_node.stop_file):
            raise Stopped
        if time.monotonic() > self.join_deadline:
            # Workers can't join before the head is up. So if the head is missing, only the head is reported.
            unjoined, total = self._unjoined_nodes(), len(self.node_names)
            missing = unjoined[:1] if self.node_names[0] in unjoined else unjoined
            raise NodeJoinTimeout(
                f"{total - len(unjoined)} of {total} nodes joined in {self.launch.join_seconds:g} s; "
                f"missing: {', '.join(missing)}. Check network.interface, and that {self.run.path} is on storage "
                "that all nodes share; or leave a broken node out with slurm.exclude"
            )


def wait_for_trainer(trainer: "subprocess.Popen[bytes]", require_ray: Callable[[], None]) -> int:
    """Waits for the trainer to exit, and returns its exit code.

    `require_ray` raises once Ray has died. If the trainer is still running `WITHOUT_RAY_SECONDS` later, that error is
    raised from here.
    """
    while True:
        try:
            require_ray()
        except RunError:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return trainer.wait(WITHOUT_RAY_SECONDS)
            raise
        with contextlib.suppress(subprocess.TimeoutExpired):
            return trainer.wait(POLL_SECONDS)


def _last_attempt_crashed_without_progress(run: RunFolder) -> bool:
    ended = [attempt for attempt in read_attempts(run) if attempt.ended]
    return bool(ended) and ended[-1].cause == CRASH and not ended[-1].is_fruitful


def require_devices(platform: Platform, wanted: int, node: str, is_exclusive: bool) -> None:
    """Raises `BadInput` if torch sees too few devices, or sees extra devices that may belong to another job."""
    found, visible = platform.device_count(), os.environ.get(platform.visibility_variable or "")
    problem = f"torch sees {found} {platform.name} devices on {node}, and the job asked for {wanted}"
    problem += f" ({platform.visibility_variable}={visible})" if visible is not None else ""
    if found < wanted:
        raise BadInput(
            f"{problem}; check slurm.gres, the driver, the device files' permissions, and how torch was built"
        )
    if found > wanted and not platform.slurm_sets_mask and visible is None and not is_exclusive and _may_share_node():
        raise BadInput(
            f"{problem}, so it can't tell which devices are allocated to it; ask for all {found}, or for the whole "
            f"node with slurm.extra.exclusive=true, or have the site set {platform.visibility_variable}"
        )


def _may_share_node() -> bool:
    """Returns whether other jobs may share a node with this job.

    SLURM_JOB_CPUS_PER_NODE lists how many CPUs the job has on each node, in a form like `72(x2),36`. If any of those
    counts is below this machine's number of CPUs, the job is assumed to share a node.

    SLURM_CPUS_ON_NODE is not used, because it counts only the CPUs of this step.
    """
    counts = re.findall(r"(?:^|,)(\d+)", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    return any(int(count) < (os.cpu_count() or 0) for count in counts)


def main(run_path: str, attempt_number: str, rank: str, node_names: str) -> int:
    # A container runtime resets the signal mask that the supervisor set.
    block_stop_signals()
    run = RunFolder(Path(run_path))
    launch, attempt = Launch.read(run), AttemptFiles(run.attempt(int(attempt_number)).path)
    register_stack_dump("node")
    os.environ[CRASH_FOLDER_VARIABLE] = str(attempt.path / CRASH_FOLDER)
    try:
        join_deadline = time.monotonic() + launch.join_seconds
        names = node_names.split(",")
        return Node(run, replace(launch, nodes=len(names)), attempt, int(rank), names, join_deadline).serve()
    except Stopped:
        return EXIT_STOPPED
    except (BadInput, RunError) as error:
        print(f"error: {error}")
        attempt.report_error(f"node-{rank}", kind_of(error), str(error))
        return EXIT_BAD_INPUT if isinstance(error, BadInput) else EXIT_FAILED


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
