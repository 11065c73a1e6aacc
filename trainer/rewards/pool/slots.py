"""Runs queued calls on a set of worker processes, and replaces any worker that exceeds a limit.

    controller process                                        two processes for each slot

    submit() -> queue --> slot task --- Call ---------------> worker: runs the reward functions (../worker.py)
       ^                   |  |  ^------ Reply --------------   ^
       +----- Outcome -----+  |                                 | starts it, polls its memory, kills its process tree
                              +--- closes a socket to stop -> watchdog: reports how the worker ended (watchdog.py)

A slot is an asyncio task that keeps one worker running. It waits for a `Job`, which is a queued call. It sends the call
to the worker, and waits for the reply until the call's time limit. The watchdog waits until the worker exits or exceeds
`reward.memory_gb`, or until the controller closes the socket or dies. A slot goes through these states:

    starting --> serving --(a limit is exceeded, or the worker dies)--> draining --> killing --> starting

A serving worker runs either one synchronous call or up to `ASYNC_CALLS_PER_WORKER` async calls. A draining worker gets
no new calls, and is killed once its running calls have finished or timed out.
"""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from trainer.errors import RewardError
from trainer.rewards.pool.protocol import Call, FunctionSpec, Outcome, Traits, UsesService
from trainer.rewards.pool.worker_process import WorkerProcess, running_worker
from trainer.system.episode_clock import EpisodeClock

ASYNC_CALLS_PER_WORKER = 32
START_SECONDS = 600.0
"""The time limit on a worker's start. Many workers may import a large library from a cold file system at once."""
GRACE_FACTOR = 1.5
"""How long the controller waits for an async call's reply, as a multiple of the call's time limit.

The worker normally cancels the call at the limit. If it still hasn't replied after this longer wait, it is stuck.
"""


@dataclass(frozen=True, order=True)
class Job:
    """A queued call, with the future that receives its outcome."""

    number: int
    """The order of arrival, which is also the priority. A call that is tried again keeps its position."""
    call: Call = field(compare=False)
    limit_seconds: float = field(compare=False)
    outcome: asyncio.Future[Outcome] = field(compare=False)
    clock: EpisodeClock = field(compare=False)
    needs_whole_worker: bool = field(default=False, compare=False)
    """Whether the call must run alone on its worker, even if the function is async."""


class Slots:
    """A queue of jobs, and the workers that take from it."""

    def __init__(
        self, functions: Mapping[str, FunctionSpec], memory_gb: float, on_service: Callable[[UsesService], None]
    ) -> None:
        self.traits: Mapping[str, Traits] = {}
        self._functions, self._memory_gb, self._on_service = functions, memory_gb, on_service
        self._queue: asyncio.PriorityQueue[Job] = asyncio.PriorityQueue()
        self._pending: set[asyncio.Future[Outcome]] = set()
        self._tasks: list[asyncio.Task[None]] = []
        self._unavailable_reason: str | None = None

    async def start(self, count: int) -> None:
        """Starts `count` workers, and waits until all have loaded their functions."""
        starts: list[asyncio.Future[None]] = [asyncio.get_running_loop().create_future() for _ in range(count)]
        self._tasks += [asyncio.create_task(self._run_slot(start)) for start in starts]
        await asyncio.gather(*starts)

    def submit(self, job: Job, max_workers: int = 0) -> None:
        """Queues a job. If there are more jobs than workers, it adds a worker, up to `max_workers`."""
        if self._unavailable_reason:
            job.outcome.set_exception(RewardError(self._unavailable_reason))
            return
        self._pending.add(job.outcome)
        job.outcome.add_done_callback(self._pending.discard)
        self._queue.put_nowait(job)
        if len(self._tasks) < min(len(self._pending), max_workers):
            self._tasks.append(asyncio.create_task(self._run_slot(None)))

    def take_queued(self) -> list[Job]:
        """Removes and returns the jobs that no worker has taken yet."""
        return [self._queue.get_nowait() for _ in range(self._queue.qsize())]

    async def close(self) -> None:
        for outcome in self._pending:
            outcome.cancel()
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _run_slot(self, start: asyncio.Future[None] | None) -> None:
        """Keeps one worker running, and replaces it whenever it needs a restart.

        `start` resolves once the first worker is ready. If a replacement can't start, all calls fail from then on.
        """
        try:
            while True:
                async with running_worker(self._functions, self._memory_gb, START_SECONDS) as worker:
                    self.traits, worker.on_service = worker.traits, self._on_service
                    if start and not start.done():
                        start.set_result(None)
                    await self._dispatch(worker)
        except Exception as error:  # noqa: BLE001 (passed on to every waiting caller)
            if start and not start.done():
                start.set_exception(error)
                return
            self._unavailable_reason = f"a grading process could not be replaced: {error}"
            for outcome in self._pending:
                if not outcome.done():
                    outcome.set_exception(RewardError(self._unavailable_reason))

    async def _dispatch(self, worker: WorkerProcess) -> None:
        """Sends jobs from the queue to a worker. Returns once the worker needs a restart and its calls have ended."""
        running: set[asyncio.Task[None]] = set()
        next_job: asyncio.Task[Job] | None = None
        try:
            while not worker.needs_restart:
                if next_job is None and len(running) < ASYNC_CALLS_PER_WORKER:
                    next_job = asyncio.create_task(self._queue.get())
                await asyncio.wait([*running, next_job] if next_job else running, return_when=asyncio.FIRST_COMPLETED)
                for task in [task for task in running if task.done()]:
                    running.remove(task)
                    task.result()
                if next_job is None or not next_job.done():
                    continue
                job = next_job.result()
                shared = worker.traits[job.call.key].is_async and not job.needs_whole_worker
                # A job that runs alone first waits for the worker's async calls to end.
                if running and not shared:
                    await asyncio.wait(running)
                if worker.needs_restart or worker.ran_out_of_memory:
                    break
                next_job = None
                if shared:
                    running.add(asyncio.create_task(self._run_job(job, worker, shared=True)))
                else:
                    await self._run_job(job, worker, shared=False)
            # A job that was taken from the queue but never sent goes back, for another worker.
            if next_job and not next_job.cancel():
                self._queue.put_nowait(next_job.result())
            if running:
                await asyncio.wait(running)
        finally:
            for task in running:
                task.cancel()
            if next_job:
                next_job.cancel()

    async def _run_job(self, job: Job, worker: WorkerProcess, *, shared: bool) -> None:
        if job.outcome.done():
            return
        call = replace(job.call, cancel_seconds=job.limit_seconds) if shared else job.call
        with job.clock.grading():
            outcome = await worker.call(call, job.limit_seconds * (GRACE_FACTOR if shared else 1))
        if not job.outcome.done():
            job.outcome.set_result(outcome)
