"""Writes the JSON Schemas of job, site and config files into a folder, for editors."""

import json
import sys
from pathlib import Path
from typing import Any

from runner.job.schema import Job, Site
from trainer.config import Config

WITH_UNITS = ("time", "memory_per_device", "device_memory")
EXTENDS = {"type": "string", "description": "Another config to start from."}


def loosened(node: dict[str, Any]) -> dict[str, Any]:
    """A file is one layer of several, so it needs no key and may give any as null. One value stands for its list."""
    node = {key: value for key, value in node.items() if key not in ("required", "title", "default", "format")}
    for key in ("$defs", "properties"):
        if key in node:
            node[key] = {name: _entry(name, own) for name, own in node[key].items()}
    if "anyOf" in node:
        node["anyOf"] = [loosened(own) for own in node["anyOf"]]
    if isinstance(named := node.get("additionalProperties"), dict):
        node["additionalProperties"] = {"anyOf": [loosened(named), {"type": "string"}]}
    if "enum" in node:
        node["enum"] = [*node["enum"], None]
    if kind := node.get("type"):
        # A number or a truth is read as text where the key wants text.
        node["type"] = list(dict.fromkeys([kind, *(["number", "boolean"] if kind == "string" else []), "null"]))
    if "items" in node:
        node["items"] = loosened(node["items"])
        return {"description": node.pop("description", ""), "anyOf": [node, node["items"]]}
    return node


def _entry(name: str, node: dict[str, Any]) -> dict[str, Any]:
    if name in WITH_UNITS:
        node = {"description": node["description"], "type": "string"}
    return loosened(node)


def main(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for kind in (Job, Site, Config):
        schema = loosened(kind.model_json_schema())
        schema["properties"] |= {"extends": EXTENDS} if kind is Config else {}
        (folder / f"{kind.__name__.lower()}.json").write_text(json.dumps(schema, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
