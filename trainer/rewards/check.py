"""Validates the reward functions before a run is queued."""

import asyncio
from collections.abc import Mapping

from trainer.config.schema import RewardConfig
from trainer.errors import BadInput, ErrorCollector
from trainer.rewards.evidence import NeedsNode
from trainer.rewards.functions import built_in_options
from trainer.rewards.pool.protocol import FunctionSpec, functions_by_key
from trainer.rewards.pool.worker_process import running_worker
from trainer.system.user_code import MissingPackage, names_a_file

IMPORT_SECONDS = 120.0


def check_rewards(config: RewardConfig) -> None:
    """Checks every reward function and its options. Custom functions are imported in a child process, but not called.

    Raises BadInput with all the errors. If the only problem is a missing package or an unreachable service, the
    function may still load on a compute node, so the subclass MissingPackage or NeedsNode is raised instead.
    """
    errors = ErrorCollector()
    from_files = {}
    for key, spec in functions_by_key(config).items():
        if names_a_file(spec.function):
            from_files[key] = spec
        else:
            with errors.gather():
                built_in_options(spec, key)
    try:
        takes_judge = bool(from_files) and asyncio.run(_import_in_child(from_files, config.memory_gb))
        if config.judge.path and not takes_judge:
            errors.add(
                "reward.judge.path: no reward function would use it; "
                "add a parameter named `judge` to the function that should call the judge"
            )
    except (MissingPackage, NeedsNode):
        errors.raise_any()
        raise
    except BadInput as error:
        errors.add(*error.errors)
    errors.raise_any()


async def _import_in_child(functions: Mapping[str, FunctionSpec], memory_gb: float) -> bool:
    """Loads the functions in a worker process, and returns whether any of them takes a `judge` argument."""
    async with running_worker(functions, memory_gb, IMPORT_SECONDS) as worker:
        return any(traits.takes_judge for traits in worker.traits.values())
