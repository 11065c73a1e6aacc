"""Imports the user's code before submission, to find errors early.

The checks import from a temporary snapshot of the code, so they also catch a module that the job's snapshot would lack.
"""

import contextlib
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from runner.host.entry_script import SEARCH_PATHS
from runner.job.plan import Plan
from runner.slurm.snapshot import UserCode
from runner.software.preparation import Software
from trainer.config import Config
from trainer.data.curricula.steered_stream import try_curriculum
from trainer.data.stream import PromptStream
from trainer.data.tool_choice import ToolSpec
from trainer.envs.episode import agent_command, load_environment
from trainer.envs.tools.mcp_tool import ServerUnreachable
from trainer.envs.tools.registry import describe_tools
from trainer.errors import BadInput
from trainer.rewards.check import check_rewards
from trainer.rewards.evidence import NeedsNode
from trainer.sources.references import replace_sources
from trainer.startup.algorithm_checks import import_algorithm
from trainer.system.user_code import CODE_PATH_VARIABLE, MissingPackage

FILE_HINT = "; if the job needs this file, add its folder to `code`, and open it relative to `__file__`"

log = logging.getLogger(__name__)


def check_functions(plan: Plan, code: UserCode, software: Software) -> None:
    """Imports the reward functions, and any custom advantage, loss or environment."""
    with temporary_snapshot(plan, code, software) as (config, snapshot):
        try:
            check_rewards(config.reward)
        except NeedsNode as error:
            log.warning(
                "%s. This must work on the job's first node.", original_paths("; ".join(error.errors), code, snapshot)
            )
        import_algorithm(config.algorithm)
        if config.episode.environment:
            load_environment(config.episode)
        elif config.episode.script:
            _require_syntax(Path(config.episode.script))
        elif config.episode.command:
            _check_command(plan)


def _require_syntax(script: Path) -> None:
    try:
        compile(script.read_bytes(), script, "exec")
    except SyntaxError as error:
        raise BadInput(f"episode.script: {script}:{error.lineno}: {error.msg}") from None


def _check_command(plan: Plan) -> None:
    """Checks that the agent's program exists.

    A missing program gets only a warning if the nodes may have different software from this machine.
    """
    try:
        agent_command(plan.config.episode)
    except BadInput as error:
        if plan.runs_this_python and not plan.job.env and not plan.job.requirements:
            raise
        log.warning("%s. This must work on the job's nodes.", error)


def check_curriculum(stream: PromptStream, plan: Plan, code: UserCode, software: Software) -> None:
    with temporary_snapshot(plan, code, software) as (config, _):
        try_curriculum(config.data, stream)


def check_tools(plan: Plan, code: UserCode, software: Software) -> dict[str, ToolSpec] | None:
    """Returns the specs of the job's tools, or None if only a compute node can load them."""
    with temporary_snapshot(plan, code, software) as (config, _):
        try:
            return describe_tools(config.episode)
        except ServerUnreachable as error:
            matches_nodes = plan.runs_this_python and not (plan.job.requirements and software.packages is None)
            if matches_nodes and not error.is_remote:
                raise
            log.warning("%s. This must work on the job's first node.", "; ".join(error.errors))
    return None


def original_paths(text: str, code: UserCode, snapshot: Path) -> str:
    """Replaces the path of each snapshot file in `text` with the path of the user's original file."""
    for root in code.roots:
        text = text.replace(str(root.snapshot_path(snapshot)), str(root.folder))
    return text


@contextlib.contextmanager
def temporary_snapshot(plan: Plan, code: UserCode, software: Software) -> Iterator[tuple[Config, Path]]:
    """Makes a temporary snapshot of the user's code, and yields `(config, snapshot folder)`.

    The config's code references point into the snapshot. Errors raised in the block are rewritten to name the user's
    original paths. An error about a missing package is suppressed if the nodes may have that package.
    """
    with tempfile.TemporaryDirectory() as folder:
        snapshot = Path(folder).resolve()
        code.freeze(snapshot)
        config = replace_sources(
            plan.config, lambda kind, key, path: code.moved_reference(path, snapshot) if kind == "code" else path
        )
        is_same_python = plan.runs_this_python
        search_path = [
            *code.import_path(snapshot),
            *([software.packages] if software.packages and is_same_python else []),
        ]
        # If the job has a container, its search paths, such as PYTHONPATH, refer to the container. So they are not
        # applied on this machine.
        env = {name: value for name, value in plan.job.env.items() if not (plan.image and name in SEARCH_PATHS)}
        variables = {**env, CODE_PATH_VARIABLE: os.pathsep.join(map(str, search_path))}
        try:
            with mock.patch.dict(os.environ, variables):
                yield config, snapshot
        except BadInput as error:
            errors = [original_paths(message, code, snapshot) for message in error.errors]
            if not isinstance(error, MissingPackage):
                raise BadInput(*(text + FILE_HINT * ("FileNotFoundError" in text) for text in errors)) from None
            missing = re.findall(r"No module named '(\w+)", " ".join(errors))
            if software.inventory is None:
                is_missing_on_nodes = is_same_python and not plan.job.requirements
            else:
                is_missing_on_nodes = is_same_python or not all(map(software.has_module, missing))
            if is_missing_on_nodes:
                fix = "add its package to the job's `requirements`, or add its folder to the job's `code`"
                raise BadInput(*(f"{message}; {fix}" for message in errors)) from None
            if software.inventory is None:
                log.warning("%s. The nodes' Python must have it.", "; ".join(errors))
