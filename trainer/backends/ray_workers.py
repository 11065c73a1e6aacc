"""Runs workers as Ray actors.

The job has its Ray cluster to itself, so Baton chooses each actor's node and device instead of Ray's scheduler.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hardware import Platform
from hardware.platform import NodeInfo
from trainer.distributed.rpc import RpcServer
from trainer.errors import BadInput, RunError, Stopped, WorkerDied
from trainer.system.crashes import CONTROLLER, CRASH_FOLDER_VARIABLE, describe_crash, record_crashes
from trainer.system.processes import import_and_tune_memory, register_stack_dump, set_env
from trainer.system.ray_cluster import LOOPBACK, RayNode, ray_variables, require_tokens, write_token
from trainer.system.scratch import scratch_folder
from trainer.system.stop import StopRequest

MAX_CONCURRENT_CALLS = 1_000_000
"""An actor's limit on concurrent calls. It is huge, so that an interrupt never queues behind calls to `generate`."""
REGISTER_SECONDS = 60
"""How long `connect` waits for all of the job's devices to register with Ray."""
_BATCH_IDS = itertools.count()

R = TypeVar("R")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    ip: str
    devices: int


@dataclass(frozen=True)
class _Failure:
    """An error that an actor returns instead of raising, so that Ray doesn't wrap it in a `RayTaskError`."""

    error: BaseException


class _Actor:
    """The Ray actor behind a `RayWorker`. It passes each call on to its `RpcServer`."""

    def __init__(self, role: str, home: str, crash_folder: str | None) -> None:
        # Ray's processes run with an empty home folder, but the worker needs the user's.
        set_env(os.environ, {"HOME": home, CRASH_FOLDER_VARIABLE: crash_folder})
        record_crashes(role)
        register_stack_dump(role)
        import_and_tune_memory("trainer.backends.launch")
        self._server = RpcServer(role)
        self._batches: dict[int, dict[asyncio.Future[Any], int]] = {}
        """The unfinished batches of `run_each`, by id. A batch maps its running calls to their arguments' indices."""

    def __repr__(self) -> str:
        """Returns the prefix that Ray puts before each line that the worker prints."""
        return self._server.label

    async def run(self, name: str, method: Any, *arguments: Any) -> Any:
        try:
            return await self._server.run(name, method, *arguments)
        except (BadInput, RunError, Stopped) as error:
            return _Failure(error)

    async def run_each(self, batch: int, name: str, method: str, arguments: Sequence[Any]) -> dict[int, Any]:
        """Starts one call for each argument, as a batch with the id `batch`, and then acts like `next_results`."""
        self._batches[batch] = {asyncio.ensure_future(self.run(name, method, it)): n for n, it in enumerate(arguments)}
        return await self.next_results(batch)

    async def next_results(self, batch: int) -> dict[int, Any]:
        """Waits for one more call of a batch to end, and returns the new results by their calls' indices."""
        running = self._batches[batch]
        done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        results = {running.pop(call): call.result() for call in done}
        if not running:
            del self._batches[batch]
        return results


class RayWorker:
    """A `Worker` that is a Ray actor on the given node."""

    def __init__(self, role: str, node: Node) -> None:
        self.label, self._role = f"{role} on {node.name}", role
        on_node = NodeAffinitySchedulingStrategy(node.id, soft=False)
        actor = ray.remote(_Actor).options(
            num_cpus=0, max_concurrency=MAX_CONCURRENT_CALLS, scheduling_strategy=on_node
        )
        self._actor = actor.remote(role, os.environ.get("HOME", "/"), os.environ.get(CRASH_FOLDER_VARIABLE))

    def submit(self, name: str, method: str | Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self._reply_to(self._actor.run.remote(name, method, *arguments))

    def submit_each(self, name: str, method: str, arguments: Sequence[Any]) -> Sequence[asyncio.Future[Any]]:
        """Sends all the calls in one message.

        When several calls end together, as happens after an interrupt, their results also come back in one message.
        """
        loop, batch = asyncio.get_running_loop(), next(_BATCH_IDS)
        waiting = {index: loop.create_future() for index in range(len(arguments))}

        def wait_for(call: Any) -> None:
            asyncio.wrap_future(self._reply_to(call)).add_done_callback(deliver)

        def deliver(reply: asyncio.Future[dict[int, Any]]) -> None:
            error = reply.exception()
            results = dict.fromkeys(waiting, _Failure(error)) if error else reply.result()
            for index, result in results.items():
                future = waiting.pop(index)
                future.set_exception(result.error) if isinstance(result, _Failure) else future.set_result(result)
            if waiting:
                wait_for(self._actor.next_results.remote(batch))

        wait_for(self._actor.run_each.remote(batch, name, method, arguments))
        return list(waiting.values())

    def _reply_to(self, call: Any) -> Future[Any]:
        """Returns a future for a call's result. If the call fails, the future raises Baton's error instead of Ray's."""
        reply: Future[Any] = Future()
        reply.set_running_or_notify_cancel()

        def forward_result(call: Future[Any]) -> None:
            if isinstance(error := call.exception(), ray.exceptions.RayActorError):
                cause = describe_crash(self._role) or f"it was killed, crashed or lost its node\n{error}"
                reply.set_exception(WorkerDied(f"{self.label} died: {cause}"))
            elif error:
                reply.set_exception(RunError(f"{self.label}: {error}"))
            elif isinstance(result := call.result(), _Failure):
                reply.set_exception(result.error)
            else:
                reply.set_result(result)

        call.future().add_done_callback(forward_result)
        return reply

    def share(self, value: R) -> R:
        reference: R = ray.put(value)
        return reference


def inspect_nodes(platform: Platform, nodes: list[Node]) -> dict[str, NodeInfo]:
    """Returns each node's `NodeInfo`, by the node's name.

    Each node is inspected by a process that then exits. Ray must not reuse that process for a sampler: the inspection
    has already used a device, and a sampler has to set its visible devices before any use.
    """
    task = ray.remote(max_calls=1, num_cpus=0)(lambda: platform.inspect_node())
    calls = [task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(n.id, soft=False)).remote() for n in nodes]
    return dict(zip((node.name for node in nodes), ray.get(calls), strict=True))


@contextlib.contextmanager
def connect(address: str, platform: Platform, devices: int) -> Iterator[list[Node]]:
    """Connects to Ray, waits until `devices` devices have registered, and yields the nodes with the head first."""
    head_ip = address.rpartition(":")[0]
    ray.init(address=address, _node_ip_address=head_ip, logging_level=logging.ERROR)
    record_crashes(CONTROLLER)
    try:
        deadline = time.monotonic() + REGISTER_SECONDS
        while sum(node.devices for node in _nodes(platform)) < devices:
            if time.monotonic() > deadline:
                found = ", ".join(f"{node.devices} on {node.name}" for node in _nodes(platform))
                raise RunError(f"the job has {devices} devices, but Ray knows only of {found}")
            time.sleep(0.2)
        nodes = sorted(_nodes(platform), key=lambda node: (node.ip != head_ip, node.name))
        total = ray.cluster_resources()
        log.info(
            "Ray is up at %s on %s, with %d CPUs and an object store of %d MiB.",
            *(address, ", ".join(node.name for node in nodes), total["CPU"], total["object_store_memory"] / 2**20),
        )
        yield nodes
    finally:
        ray.shutdown()


@contextlib.contextmanager
def private_cluster(platform: Platform, devices: int, stop: StopRequest) -> Iterator[str]:
    """Starts a Ray cluster on this machine, and yields its address.

    This is for a trainer that is run directly. In a Slurm job, the runner has already started Ray.
    """
    require_tokens()
    cores = len(os.sched_getaffinity(0))
    with scratch_folder() as scratch:
        write_token(scratch / "token")
        set_env(os.environ, ray_variables(platform, LOOPBACK, scratch / "token") | platform.job_env())
        os.environ.setdefault("OMP_NUM_THREADS", str(max(cores // devices, 1)))
        node = RayNode(platform, LOOPBACK, devices, cores, psutil.virtual_memory().available, scratch)
        head = psutil.Process(node.start(None, stop.check).pid)
        try:
            yield node.head_address()
        finally:
            for process in (*head.children(recursive=True), head):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def _nodes(platform: Platform) -> list[Node]:
    return [
        Node(
            node["NodeID"],
            node["NodeManagerHostname"],
            node["NodeManagerAddress"],
            int(node["Resources"].get(platform.ray_resource, 0)),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]
