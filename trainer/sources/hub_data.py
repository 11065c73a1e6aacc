"""Downloads a data set from the Hugging Face Hub: one file, the files that match a glob, or a split.

An address is an `hf://` reference in Baton's config. If it names a glob or a split, a folder `NAME.shards` is made with
links to the files in the Hub's cache. So each address has one local path, which is read, hashed and copied as a whole.

Elsewhere in this module, "config" has the Hub's meaning: a named subset of a data set.
"""

import fnmatch
from pathlib import Path
from typing import Any

from trainer.config.data_addresses import SHARDS_SUFFIX, HubData
from trainer.data.readers.formats import FORMATS, has_data_suffix
from trainer.errors import BadInput, suggest
from trainer.run.identity import digest


def download_data(address: HubData, hub_cache: Path | None, data_cache: Path) -> Path:
    """Returns the local file or folder of shards for an address."""
    from huggingface_hub import hf_hub_download

    if address.is_one_file:
        assert address.path is not None
        return Path(hf_hub_download(address.repository, address.path, **_options(address, hub_cache)))
    files = _download_matching(address, [address.path], hub_cache) if address.path else _split_files(address, hub_cache)
    if not files:
        wanted = address.path or f"the split {address.split}"
        raise BadInput(f"the data set has no {FORMATS} file for {wanted}")
    # An interrupted call may have left the folder incomplete, so every call adds any links that are missing.
    name = address.repository.partition("/")[2] + SHARDS_SUFFIX
    folder = data_cache / digest(list(map(str, files))) / name
    folder.mkdir(parents=True, exist_ok=True)
    for index, file in enumerate(files):
        if not (link := folder / f"{index:05}-{file.name}").is_symlink():
            link.symlink_to(file.absolute())
    return folder


def _options(address: HubData, hub_cache: Path | None) -> dict[str, Any]:
    return {"repo_type": "dataset", "revision": address.revision, "cache_dir": hub_cache}


def _snapshot(address: HubData, patterns: list[str], hub_cache: Path | None) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(address.repository, allow_patterns=patterns, **_options(address, hub_cache)))


def _download_matching(address: HubData, patterns: list[str], hub_cache: Path | None) -> list[Path]:
    """Returns the data files that match any of the globs, sorted. As on the Hub, `*` matches `/` too."""
    # `**/` should also match zero folders, so each pattern is also tried with `**/` removed.
    patterns = list(dict.fromkeys(text for pattern in patterns for text in (pattern, pattern.replace("**/", ""))))
    root = _snapshot(address, patterns, hub_cache)
    names = sorted(str(file.relative_to(root)) for file in root.rglob("*") if has_data_suffix(file.name))
    return [root / name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]


def _split_files(address: HubData, hub_cache: Path | None) -> list[Path]:
    """Downloads the files of a split, and returns their paths.

    The data set's card usually lists the files. If it doesn't, every file with the split's name in its path is taken.
    """
    from huggingface_hub import metadata_load

    card = _snapshot(address, ["README.md"], hub_cache) / "README.md"
    configs = {
        entry["config_name"]: entry for entry in ((card.exists() and metadata_load(card)) or {}).get("configs", ())
    }
    entry = _choose_config(address, configs) if configs else {"data_dir": address.config}
    prefix = f"{entry['data_dir']}/" if entry.get("data_dir") else ""
    if not (declared := entry.get("data_files")):
        before, after = ("", "*[-_./ ]"), ("[-_./ 0-9]*",)
        patterns = [f"{prefix}{start}{address.split}{end}" for start in before for end in after]
        return _download_matching(address, patterns, hub_cache)
    # Files that are listed without a split are the training split.
    listed: list[Any] = declared if isinstance(declared, list) else [declared]
    splits = {item["split"]: item["path"] for item in listed} if isinstance(listed[0], dict) else {"train": listed}
    if address.split not in splits:
        raise BadInput(f"there is no split {address.split!r}; {suggest(address.split, list(splits))}")
    paths = splits[address.split]
    return _download_matching(
        address, [prefix + path for path in ([paths] if isinstance(paths, str) else paths)], hub_cache
    )


def _choose_config(address: HubData, configs: dict[str, dict[str, Any]]) -> dict[str, Any]:
    defaults = [
        name for name, entry in configs.items() if entry.get("default") or name == "default" or len(configs) == 1
    ]
    name = address.config or next(iter(defaults), None)
    if name is None:
        raise BadInput(f"the data set has several configs; add config=NAME, and choose from {', '.join(configs)}")
    if name not in configs:
        raise BadInput(f"there is no config {name!r}; {suggest(name, list(configs))}")
    return configs[name]
