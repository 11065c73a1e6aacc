"""A supervisor's polling loop, which watches signals, deadlines, its child and the other nodes.

Every node has a `NodeMonitor`. The head node also has a `HeadMonitor`, which decides when the attempt ends.

    watcher      watches                              reaction
    NodeMonitor  stop signals to the supervisor       creates the `stop` file
                 the supervisor's child               publishes the exit code in the node's heartbeat (`pulse-N`)
                 the `stop` and `stalled` files       mirrors them in node-local scratch; dumps stacks after a stall
                 the `done` file (worker nodes)       returns, so that the supervisor kills its child
    HeadMonitor  the head's child                     returns when the child exits
                 the trainer's `heartbeat` file       creates `stalled` and then `stop` if the file stops changing
                 each node's heartbeat                ends the attempt if a worker's child exits before a stop
                 time limit, budget, `baton cancel`   creates the `stop` file
                 Slurm, after a signal                ends the attempt just before Slurm's KILL would come

An attempt starts out "quiet". It stops being quiet when the head's child exits, or when a `stop`, `stalled` or `exited`
file appears in the attempt's folder. A quiet attempt makes less than one operation a second on shared storage, however
many nodes it has. Only the head lists the folder, every `LISTING_SECONDS`. It also keeps sending the workers a UDP
datagram, the "all-clear", which tells them that they need not poll (see `all_clear.py`). Once the attempt is no longer
quiet, every node writes its heartbeat once a second, and the workers also list the folder once a second.

A missing heartbeat alone does not end an attempt. If the node is really lost, the trainer will fail or stall, and the
silent node is then reported as the cause. If the head node is lost, Slurm requeues the job, and the next attempt
records how the lost attempt ended.
"""

from __future__ import annotations

import contextlib
import math
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from runner.host.all_clear import AllClearListener, AllClearSender
from runner.host.attempts import AttemptFiles, NodeHeartbeat
from runner.host.child import Child, supervisor_folder
from runner.host.launch import Launch, Submission
from runner.host.oom import count_oom_kills, may_be_oom_kill
from runner.host.outcome import BUDGET, SIGNAL, ExitInfo
from runner.host.scontrol import CANCEL, TIME_LIMIT, SlurmJob, SlurmState
from trainer.errors import CRASH, EXIT_BAD_INPUT, EXIT_FINISHED, EXIT_STOPPED, NODE_MISSING, BadInput
from trainer.run.folder import RunFolder
from trainer.system.files import is_present
from trainer.system.processes import collect_stacks, take_stop_signal

POLL_SECONDS = 0.2
HEARTBEAT_SECONDS = 1.0
LISTING_SECONDS = 1.4
QUIET_HEARTBEAT_SECONDS = 30.0
"""How often the head node writes its heartbeat while the attempt is quiet. `baton status` checks that heartbeat."""
SILENCE_SECONDS = 12.0
"""When an attempt fails, a node that has sent no heartbeat for this long is reported as the cause."""
PEER_SECONDS = 3.0
"""How long the head waits before it reacts to a worker's exit or to a stall.

This gives the trainer time to report the lost worker, and the nodes time to dump their stacks.
"""
ANSWER_SECONDS = 18.0
"""How long the trainer has to begin saving after a stall. This allows for its ten-second wait for a hung sampler."""
CLEANUP_SECONDS = 2.0
"""The part of Slurm's KillWait that is reserved for recording the attempt and removing its files."""
EARLY_WARNING_SECONDS = 90
"""The tolerance for a time-limit warning (USR2) that comes before it is due.

Slurm may send the warning up to a minute early. A USR2 that is more than this many seconds early counts as an ordinary
stop signal.
"""


class NodeMonitor:
    """Handles one node's duties: it receives stop signals, writes the node's heartbeat and dumps its stacks."""

    def __init__(self, files: AttemptFiles, rank: int, scratch: Path) -> None:
        self.files, self.local_files = files, supervisor_folder(scratch)
        self.local_files.path.mkdir()
        self.present: set[Path] = set()
        """The files in the attempt's folder at the last listing."""
        self._rank, self._scratch = rank, scratch
        self._port: int | None = None
        self._oom_kills_before = count_oom_kills()
        self._heartbeat_at = self._listed_at = -math.inf
        self._heartbeat_count = 0
        self._has_dumped_stacks = False

    def tick(self, child: Child, heartbeat_seconds: float, listing_seconds: float) -> signal.Signals | None:
        """Waits up to `POLL_SECONDS` for a stop signal, and returns it if one came.

        A signal on any node creates the attempt's stop file. The call also writes the node's heartbeat if the last one
        is `heartbeat_seconds` old, and lists the attempt's folder if the last listing is `listing_seconds` old.
        """
        received = take_stop_signal(POLL_SECONDS)
        if received:
            self.request_stop()
        now = time.monotonic()
        if now - self._heartbeat_at >= heartbeat_seconds or child.poll() is not None:
            self._heartbeat_at, self._heartbeat_count = now, self._heartbeat_count + 1
            oom_kills = count_oom_kills() - self._oom_kills_before
            heartbeat = NodeHeartbeat(self._heartbeat_count, oom_kills, child.poll(), self._port)
            self.files.write_heartbeat(self._rank, heartbeat)
        if now - self._listed_at >= listing_seconds:
            self._listed_at, self.present = now, self.files.list_files()
            if self.files.stop_file in self.present:
                _touch(self.local_files.stop_file)
            if self.files.stall_file in self.present:
                self.dump_stacks()
        return received

    def request_stop(self) -> None:
        _touch(self.local_files.stop_file)
        _touch(self.files.stop_file)

    def dump_stacks(self) -> None:
        """Writes the stacks of the node's processes to the attempt's folder. Calls after the first do nothing.

        This method also creates the node-local `stalled` file. The trainer responds by describing, in that file, the
        work that it is waiting for.
        """
        if not self._has_dumped_stacks:
            self._has_dumped_stacks = True
            _touch(self.local_files.stall_file)
            with contextlib.suppress(OSError):
                self.files.stacks_file(self._rank).write_text(collect_stacks(self._scratch / "stacks"))

    def wait_until_done(self, child: Child) -> None:
        """Waits on a worker node until the head ends the attempt, or until shortly after this node's child exits.

        A stop signal does not end the wait, because the node's ranks hold shards that must still be saved.
        """
        all_clear, exited_at = AllClearListener(self.files.path), math.inf
        self._port = all_clear.port
        while self.files.done_file not in self.present and time.monotonic() < exited_at + PEER_SECONDS * 2:
            seconds = math.inf if all_clear.is_heard() else HEARTBEAT_SECONDS
            self.tick(child, seconds, seconds)
            if child.poll() is not None and exited_at == math.inf:
                exited_at = time.monotonic()
                _touch(self.files.exit_file)


def _touch(file: Path) -> None:
    with contextlib.suppress(OSError):
        file.touch()


class HeadMonitor:
    """Watches the whole attempt from the head node: its deadlines, the trainer's progress and the worker nodes."""

    def __init__(
        self,
        node_monitor: NodeMonitor,
        run: RunFolder,
        launch: Launch,
        node_names: Sequence[str],
        job: SlurmJob | None,
        budget_seconds: float | None,
        on_killing: Callable[[SlurmState], object] = lambda _: None,
    ) -> None:
        """Sets the attempt's deadlines.

        `budget_seconds` is the time until `max_device_hours` is spent. `job` is None outside a batch job. `on_killing`
        is called when Slurm begins to end the job.
        """
        self._on_killing = on_killing
        self._node_monitor, self._files, self._run = node_monitor, node_monitor.files, run
        self._launch, self._node_names, self._job = launch, node_names, job
        now = time.monotonic()
        left = job.seconds_left() if job else None
        self._limit_at = now + (launch.limit_seconds if left is None else left)
        self._budget_at = math.inf if budget_seconds is None else now + budget_seconds
        self._kill_wait = job.kill_wait_seconds() if job else math.inf
        self._kill_at = math.inf
        """The time at which `wait_for_exit` returns even if the child still runs. The supervisor then kills it."""
        self._slurm_state = SlurmState()
        self._stop_reason: str | None = None
        self._stalled_at: float | None = None
        self._has_ended = False
        self._node_heartbeats: dict[int, tuple[NodeHeartbeat, float]] = {}
        """Each rank's latest heartbeat, and when the head first read it. Node clocks may differ, so only the head's
        clock is used."""
        self._all_clear = AllClearSender(self._files.path)
        self._quiet_at = self._submission_read_at = -math.inf
        self._trainer_mtime_ns = 0
        self._trainer_seen_at = now + launch.join_seconds * (len(node_names) > 1)
        """The time of the trainer's last progress. It starts in the future, to leave worker nodes time to join."""

    def wait_for_exit(self, child: Child) -> ExitInfo:
        """Waits until the child exits or must be killed, and returns what is known about why the attempt ended."""
        checked_at = time.monotonic() - HEARTBEAT_SECONDS
        while child.poll() is None and time.monotonic() < self._kill_at:
            self._tick(child)
            if (gap := time.monotonic() - checked_at) > HEARTBEAT_SECONDS:
                checked_at += gap
                if gap > SILENCE_SECONDS:
                    # A gap this long means that the whole job was suspended, which must not count as a stall.
                    self._trainer_seen_at += gap
                for check in (self._check_deadlines, self._check_nodes, self._check_stall):
                    # A transient error of the shared file system must not end a healthy trainer.
                    with contextlib.suppress(OSError):
                        check()
        self._has_ended = True
        self._tick(child)
        self._check_nodes()
        if child.poll() not in (None, EXIT_FINISHED, EXIT_STOPPED, EXIT_BAD_INPUT):
            self._wait_for_node_heartbeats(child)
        heartbeats = self._signs_of_life()
        since = time.monotonic() - SILENCE_SECONDS
        error = self._files.first_error()
        return ExitInfo(
            exit_code=child.poll(),
            slurm_state=self._slurm_state,
            request=self._stop_reason,
            error=error,
            stall=self._describe_stall(),
            silent_nodes=[name for name, beat, seen in heartbeats if seen < since and beat.exit_code is None],
            oom_nodes=[name for name, beat, _ in heartbeats if beat.oom_kills and may_be_oom_kill(error)],
            unlaunched_nodes=self._unlaunched_nodes(error is not None and error["kind"] == NODE_MISSING),
        )

    @property
    def _is_quiet(self) -> bool:
        files = self._files
        has_news = self._node_monitor.present & {files.stop_file, files.stall_file, files.exit_file}
        return not (has_news or self._has_ended or self._stop_reason or self._stalled_at)

    def _tick(self, child: Child) -> None:
        heartbeat_seconds = HEARTBEAT_SECONDS
        if self._is_quiet:
            self._all_clear.send()
            self._quiet_at, heartbeat_seconds = time.monotonic(), QUIET_HEARTBEAT_SECONDS
        if received := self._node_monitor.tick(child, heartbeat_seconds, LISTING_SECONDS):
            self._on_signal(received)
        if self._files.cancel_file in self._node_monitor.present and self._stop_reason != CANCEL:
            self._ask_to_stop(CANCEL)

    def _signs_of_life(self) -> list[tuple[str, NodeHeartbeat, float]]:
        """Returns each node's name, its latest heartbeat, and the time at which it last counted as alive.

        Workers need not write heartbeats while the attempt is quiet, so all nodes count as alive during that period.
        """
        heartbeats = self._node_heartbeats.items()
        return [(self._node_names[rank], beat, max(seen, self._quiet_at)) for rank, (beat, seen) in heartbeats]

    def _unlaunched_nodes(self, is_join_over: bool) -> list[str]:
        """Returns the nodes that could not launch the job.

        These are the nodes whose container or environment didn't start. If the wait for the nodes to join has timed
        out (`is_join_over`), the result also includes the nodes that never sent a heartbeat.
        """
        return [
            name
            for rank, name in enumerate(self._node_names)
            if is_present(self._files.failed_start_file(rank)) or (is_join_over and rank not in self._node_heartbeats)
        ]

    def _wait_for_node_heartbeats(self, child: Child) -> None:
        """Waits until each node has sent a new heartbeat, or has been silent for long enough to count as lost.

        The trainer may fail as soon as a node is lost, before the node counts as silent. Without this wait, the node
        failure would be reported as an ordinary crash.
        """
        exited_at = time.monotonic()
        while time.monotonic() < self._kill_at:
            self._read_node_heartbeats()
            since = time.monotonic() - SILENCE_SECONDS
            heartbeats = self._signs_of_life()
            if not any(since <= seen <= exited_at and beat.exit_code is None for _, beat, seen in heartbeats):
                return
            self._tick(child)

    def _on_signal(self, received: signal.Signals) -> None:
        """Records why the signal came, and sets a deadline if Slurm is about to kill the job."""
        now = time.monotonic()
        is_near_limit = self._limit_at - now < self._launch.warning_seconds + EARLY_WARNING_SECONDS
        self._ask_to_stop(TIME_LIMIT if received == signal.SIGUSR2 and is_near_limit else SIGNAL)
        if self._job and not self._slurm_state.is_killing:
            self._slurm_state = self._job.slurm_state()
            if self._slurm_state.is_killing:
                self._kill_at = min(self._kill_at, now + max(self._kill_wait - CLEANUP_SECONDS, 0))
                self._on_killing(self._slurm_state)

    def _ask_to_stop(self, reason: str) -> None:
        """Creates the stop file and records the reason. Only a cancellation replaces an earlier reason."""
        self._node_monitor.request_stop()
        if self._stop_reason is None or reason == CANCEL:
            self._stop_reason = reason

    def _check_deadlines(self) -> None:
        """Asks for a stop if the run is cancelled, its device-hours are spent or its time limit is near."""
        now = time.monotonic()
        # `baton cancel` normally creates a `cancelled` file in the attempt's folder, and `_tick` notices that file
        # sooner. But the folder may not exist yet when the user cancels, so the flag in `submission.json` is checked
        # too.
        if now - self._submission_read_at > QUIET_HEARTBEAT_SECONDS:
            self._submission_read_at = now
            with contextlib.suppress(BadInput, OSError):
                if (submission := Submission.read(self._run)) and submission.is_cancelled:
                    self._ask_to_stop(CANCEL)
        if now > self._budget_at:
            self._ask_to_stop(BUDGET)
        if self._stop_reason is None and now > self._limit_at - self._launch.warning_seconds:
            # An administrator may have extended the limit.
            left = self._job.seconds_left() if self._job else None
            if left is not None and left > self._launch.warning_seconds + HEARTBEAT_SECONDS:
                self._limit_at = now + left
            else:
                self._ask_to_stop(TIME_LIMIT)

    def _read_node_heartbeats(self) -> dict[int, NodeHeartbeat]:
        """Reads the nodes' heartbeats, and returns those that have changed, by rank.

        While the attempt is quiet, only each node's first heartbeat is read. It holds the port for the all-clear.
        """
        known = {rank: beat for rank, (beat, _) in self._node_heartbeats.items()}
        present, is_quiet = self._node_monitor.present, self._is_quiet
        heartbeats = {
            rank: self._files.read_heartbeat(rank)
            for rank in range(len(self._node_names))
            if not is_quiet or (rank not in known and self._files.node_heartbeat_file(rank) in present)
        }
        new = {rank: beat for rank, beat in heartbeats.items() if beat is not None and beat != known.get(rank)}
        self._node_heartbeats |= {rank: (beat, time.monotonic()) for rank, beat in new.items()}
        for rank, beat in new.items():
            if rank not in known and beat.port:
                self._all_clear.add(self._node_names[rank], beat.port)
        return new

    def _check_nodes(self) -> None:
        """Reports a crash and schedules the attempt's end if a worker node's child exits before any stop request."""
        for rank, beat in self._read_node_heartbeats().items():
            now, name = time.monotonic(), self._node_names[rank]
            if (
                rank > 0
                and beat.exit_code is not None
                and self._kill_at == math.inf
                and not is_present(self._files.stop_file)
            ):
                self._kill_at = now + PEER_SECONDS
                if not self._files.first_error():
                    message = (
                        f"the job's process on {name} ended with {beat.exit_code}; see {self._files.log_file(rank)}"
                    )
                    self._files.report_error(f"node-{rank}", CRASH, message)

    def _check_stall(self) -> None:
        """Reports a stall if the trainer's heartbeat file has stopped changing, and then ends the attempt.

        After the stacks are dumped, the trainer is asked to stop. It is killed unless it touches its heartbeat file
        within `ANSWER_SECONDS` of the stall. If it does, it gets another `slurm.warning_seconds` to save.
        """
        now, file = time.monotonic(), self._node_monitor.local_files.heartbeat_file
        mtime_ns = file.stat().st_mtime_ns if file.exists() else 0
        if mtime_ns != self._trainer_mtime_ns:
            self._trainer_mtime_ns, self._trainer_seen_at = mtime_ns, now
        if self._stalled_at is None:
            if now - self._trainer_seen_at > self._launch.stall_seconds:
                self._stalled_at = now
                _touch(self._files.stall_file)
                self._node_monitor.dump_stacks()
        elif now - self._stalled_at > PEER_SECONDS:
            self._node_monitor.request_stop()
            has_answered = self._trainer_seen_at > self._stalled_at
            if now - self._stalled_at > ANSWER_SECONDS + has_answered * self._launch.warning_seconds:
                self._kill_at = now

    def _describe_stall(self) -> str | None:
        if self._stalled_at is None:
            return None
        awaited = ""
        with contextlib.suppress(OSError):
            awaited = self._node_monitor.local_files.stall_file.read_text(encoding="utf-8", errors="replace")
        return (
            f"no work was done for stall_minutes={self._launch.stall_seconds / 60:g}"
            f"{awaited and f', while waiting for {awaited}'}; the stacks are in {self._files.stacks_file(0)}"
        )
