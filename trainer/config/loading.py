"""Loads a validated `Config` from a config file, the files that it extends, and overrides."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from trainer.config.fields import Section, resolve_path
from trainer.config.overrides import (
    COMMAND_LINE,
    Override,
    assign,
    locate,
    merge,
    parse_override,
    read_settings,
    validate,
)
from trainer.config.rules import config_errors, reward_errors
from trainer.config.schema import Config, RewardConfig
from trainer.config.verl_tool_file import inline_tool_file
from trainer.config.yaml_io import Scalar, Tree
from trainer.errors import BadInput

MAX_EXTENDS_DEPTH = 16
NO_RETENTION = ("checkpoint.keep_best=null", "checkpoint.kept_contents=null", "validation.job_devices=null")
"""Overrides for commands that save no checkpoint, such as `eval`.

They clear the keys that depend on `validation.sets`. Otherwise those keys would make the config invalid when the user
removes or replaces the sets for one command.
"""


def load_config(file: Path, arguments: Sequence[str] = ()) -> Config:
    """Loads and validates a config file. `arguments` are KEY=VALUE overrides, as on the command line."""
    return resolve_config(read_config(file), file, [parse_override(argument, Config) for argument in arguments], ())


def read_config(file: Path) -> Tree:
    """Reads a config file and merges it over the files that it extends, without validating it."""
    return _read_with_bases([file])


def resolve_config(tree: Tree, file: Path, overrides: Sequence[Override], others: Sequence[type[BaseModel]]) -> Config:
    """Applies overrides to a copy of the tree from `read_config`, and validates the result.

    `others` are further schemas to search when suggesting a correction for a misspelt key.
    """
    for key, value in overrides:
        tree = assign(tree, key, value, Config)
    tree = inline_tool_file(tree, file)
    config = validate(tree, Config, file, others)
    if errors := [f"{locate(tree, key, file)}: {message}" for key, message in config_errors(config)]:
        raise BadInput(*errors)
    return config


def load_reward_config(arguments: Sequence[str]) -> RewardConfig:
    """Builds the `reward` section from `reward.KEY=VALUE` arguments alone, without a config file."""
    tree: Tree = {}
    for argument in arguments:
        tree = assign(tree, *parse_override(argument, _RewardOnly), _RewardOnly)
    reward = validate(tree, _RewardOnly, Path(COMMAND_LINE)).reward
    if errors := [f"{key}: {message}" for key, message in reward_errors(reward)]:
        raise BadInput(*errors)
    return reward


class _RewardOnly(Section):
    reward: RewardConfig


def _read_with_bases(chain: list[Path]) -> Tree:
    """Reads the last file of `chain`, and merges it over the files that it extends.

    `chain` lists the files followed so far, each of which extends the next.
    """
    tree = read_settings(chain[-1])
    base = tree.pop("extends", None)
    if base is None:
        return tree
    where = f"{base.origin if isinstance(base, Scalar) else chain[-1]}: extends"
    try:
        file = resolve_path(base)
    except ValueError as error:
        raise BadInput(f"{where}: {error}") from None
    if not file.is_file():
        raise BadInput(f"{where}: no such file: {file}")
    if any(file.samefile(earlier) for earlier in chain):
        raise BadInput(f"{where}: a loop: {' -> '.join(map(str, [*chain, file]))}")
    if len(chain) > MAX_EXTENDS_DEPTH:
        raise BadInput(f"{where}: more than {MAX_EXTENDS_DEPTH} files deep")
    return merge(_read_with_bases([*chain, file]), tree)
