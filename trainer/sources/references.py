"""Lists and replaces a config's references to models, data and code."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal

from trainer.config import Config
from trainer.system.user_code import names_a_file

Kind = Literal["model", "aux_model", "data", "code"]


def replace_sources(config: Config, replace: Callable[[Kind, str, str], str]) -> Config:
    """Returns the config with each reference replaced by `replace(kind, dotted_key, reference)`."""
    tree = dump_replaced(config, replace)
    return config if tree == config.model_dump(mode="json") else Config.model_validate(tree)


def dump_replaced(config: Config, replace: Callable[[Kind, str, str], str]) -> dict[str, Any]:
    """Like `replace_sources`, but returns the config as a plain dict, without validating it."""
    tree = config.model_dump(mode="json")
    for kind, key, holder, name in _references(config, tree):
        holder[name] = replace(kind, key, holder[name])
    return tree


def list_sources(config: Config, wanted: Kind) -> list[tuple[str, str]]:
    """Returns the dotted key and the reference of each source of one kind."""
    references = _references(config, config.model_dump())
    return [(key, holder[name]) for kind, key, holder, name in references if kind == wanted]


def _references(config: Config, tree: dict[str, Any]) -> Iterator[tuple[Kind, str, Any, str | int]]:
    """Yields (kind, dotted key, holder, name) for each reference in `tree`. The reference is `holder[name]`."""
    yield "model", "model.path", tree["model"], "path"
    for key in config.aux_models:
        # In `distillation.by_source.NAME`, the name may contain dots, so the key is split only twice.
        yield "aux_model", f"{key}.path", functools.reduce(operator.getitem, key.split(".", 2), tree), "path"
    validation, reward, episode = tree["validation"], tree["reward"], tree["episode"]
    data = {"data.train": tree["data"]["train"]}
    data |= {f"validation.sets.{name}.data": held_out["data"] for name, held_out in validation["sets"].items()}
    data |= {f"validation.loss_sets.{name}": files for name, files in validation["loss_sets"].items()}
    for key, entries in data.items():
        for index, entry in enumerate(entries):
            if isinstance(entry, dict):
                yield from (("data", key, entry["path"], place) for place in range(len(entry["path"])))
            else:
                yield "data", key, entries, index
    functions = [
        ("reward.function", reward, "function"),
        *((f"reward.by_source.{key}.function", entry, "function") for key, entry in reward["by_source"].items()),
        *((f"reward.terms.{key}.function", entry, "function") for key, entry in reward["terms"].items()),
        *((f"algorithm.{name}", tree["algorithm"], name) for name in ("advantage", "loss", "filter")),
        ("data.curriculum", tree["data"], "curriculum"),
        *((f"episode.{name}", episode, name) for name in ("environment", "call_format")),
        *((f"episode.tools.{key}.source", entry, "source") for key, entry in episode["tools"].items()),
    ]
    yield from (("code", key, section, name) for key, section, name in functions if names_a_file(section[name] or ""))
    if episode["script"]:
        yield "code", "episode.script", episode, "script"
    for key, server in episode["mcp_servers"].items():
        if server["script"]:
            yield "code", f"episode.mcp_servers.{key}.script", server, "script"
