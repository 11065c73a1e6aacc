"""Reads verl's tool YAML into `episode.tools`, so that a resolved config no longer depends on that file."""

from pathlib import Path
from typing import Any

from trainer.config.fields import resolve_path
from trainer.config.overrides import locate, merge
from trainer.config.yaml_io import Scalar, Tree, read_yaml
from trainer.errors import BadInput, ErrorCollector, suggest

_KEY = "episode.tool_file"
_ENTRY_KEYS = ("class_name", "config", "tool_schema")


def inline_tool_file(tree: Tree, config_file: Path) -> Tree:
    """Returns the tree with the tools from `episode.tool_file` merged into `episode.tools`.

    Where both set the same key, `episode.tools` wins.
    """
    episode = tree.get("episode")
    if not isinstance(episode, dict) or episode.get("tool_file") is None:
        return tree
    where = locate(tree, _KEY, config_file)
    try:
        file = resolve_path(episode["tool_file"])
    except ValueError as error:
        raise BadInput(f"{where}: {error}") from None
    if not file.is_file():
        raise BadInput(f"{where}: no such file: {file}")
    tools = episode.get("tools") or {}
    if isinstance(tools, dict):
        entries = {name: {"source": tool} if isinstance(tool, str) else tool for name, tool in tools.items()}
        tools = merge(_read_tools(file), entries)
    return tree | {"episode": episode | {"tool_file": None, "tools": tools}}


def _read_tools(file: Path) -> Tree:
    entries = read_yaml(file).get("tools")
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) and entry for entry in entries):
        raise BadInput(f"{file}: expected `tools:`, with a list of entries that have {', '.join(_ENTRY_KEYS)}")
    tools: Tree = {}
    errors = ErrorCollector()
    for entry in entries:
        with errors.gather():
            name, tool = _read_entry(entry, file)
            if name in tools:
                raise BadInput(f"{name.origin}: two tools are named {name}; rename one")
            tools[name] = tool
    errors.raise_any()
    return tools


def _read_entry(entry: dict[Any, Any], file: Path) -> tuple[Scalar, Tree]:
    """Returns the name of one of verl's tools, and its entry for `episode.tools`."""
    where, config = next(iter(entry)).origin, entry.get("config") or {}
    kind = config.get("type", "native") if isinstance(config, dict) else "native"
    if "mcp" in entry or kind == "mcp":
        raise BadInput(f"{where}: an MCP server is not read from this file; give it in episode.mcp_servers")
    if kind != "native":
        raise BadInput(f"{where}: config.type: expected native, not {kind!r}")
    if unknown := [key for key in entry if key not in _ENTRY_KEYS]:
        raise BadInput(*(f"{key.origin}: {key}: unknown key; {suggest(key, _ENTRY_KEYS)}" for key in unknown))
    class_name, name = entry.get("class_name"), entry.get("tool_schema")
    if not isinstance(class_name, Scalar):
        raise BadInput(f"{where}: class_name: expected MODULE.CLASS or FILE.py:CLASS")
    for field in ("function", "name"):
        name = name.get(field) if isinstance(name, dict) else None
    if not isinstance(name, Scalar):
        raise BadInput(f"{where}: tool_schema.function.name: missing; add it, or give the class in episode.tools")
    return name, {"source": _source(class_name, file), "config": config, "tool_schema": entry["tool_schema"]}


def _source(class_name: Scalar, file: Path) -> Scalar:
    """Converts verl's `MODULE.CLASS` to `FILE.py:CLASS`.

    verl imports from its working directory, which is usually a parent of the tool file's folder. So the module is
    looked for beside the tool file, in each folder above it, and in the current folder.
    """
    if ":" in class_name:
        return class_name
    *module, name = class_name.split(".")
    if not module or not all(part.isidentifier() for part in (*module, name)):
        raise BadInput(f"{class_name.origin}: class_name: expected MODULE.CLASS or FILE.py:CLASS, not {class_name!r}")
    path = Path(*module)
    for folder in (*file.parents, Path.cwd()):
        for candidate in (folder / path.with_suffix(".py"), folder / path / "__init__.py"):
            if candidate.is_file():
                return class_name.part(f"{candidate}:{name}")
    fix = "Baton has none of verl's tools; write" if module[0] == "verl" else "move the module there, or write"
    raise BadInput(
        f"{class_name.origin}: class_name: there is no {path}.py beside this file, above it or in the current "
        f"folder; {fix} FILE.py:CLASS"
    )
