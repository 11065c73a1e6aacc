"""Learner ranks in Ray actors, which several tests share."""

import contextlib
import os
from unittest import mock

from hardware import HOST
from tests.support.dtensor_caches import prepare_rank
from tests.support.engines import start_engines
from tests.support.ray_token import forget_ray_token
from trainer.distributed.rendezvous import open_rendezvous
from trainer.distributed.rpc import create, gather
from trainer.system.stop import StopRequest


@contextlib.contextmanager
def shared_ranks():
    """Yields a function that starts engines on a number of ranks. It reuses the actors of each number."""
    from trainer.backends import ray_workers

    forget_ray_token()
    with (
        mock.patch.dict(os.environ),
        ray_workers.private_cluster(HOST, 1, StopRequest()) as address,
        ray_workers.connect(address, HOST, 1) as nodes,
        contextlib.ExitStack() as stack,
    ):
        worlds = {}

        async def start_on(ranks, config):
            if ranks not in worlds:
                workers = [ray_workers.RayWorker(f"learner rank {rank}", nodes[0]) for rank in range(ranks)]
                worlds[ranks] = workers, stack.enter_context(open_rendezvous(None))
            await gather(create(worker, "cleanup", prepare_rank) for worker in worlds[ranks][0])
            return await start_engines(config, *worlds[ranks])

        yield start_on
