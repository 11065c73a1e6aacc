"""Computes a run's identity: the settings and inputs that affect its result.

A run resumes only if its identity is unchanged, unless the user passes `--accept-changes`.
"""

import contextlib
import datetime
import functools
import hashlib
import importlib.metadata
import json
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from trainer.config import Config
from trainer.config.aliases import preferred_key
from trainer.config.data_addresses import GENERATED_DATA, PACK_SUFFIX, SHARDS_SUFFIX
from trainer.config.engines import ENGINES, LOWEST_ENGINE_VERSIONS
from trainer.config.schema import RolloutConfig, ValidationSet
from trainer.errors import BadInput
from trainer.models.files import ModelFiles
from trainer.run.folder import FORMAT, RunFolder
from trainer.run.format_keys import FIRST_RELEASE_KEYS
from trainer.run.record import RunRecord
from trainer.system.user_code import names_a_file, split_reference

Identity = dict[str, Any]
"""The result-affecting settings by dotted key. Files are represented by hashes of their contents, so they may move."""

MUTABLE_KEYS = (
    "model.revision",
    "model.trust_remote_code",
    "model.packing",
    "model.vision",
    "critic.revision",
    "distillation.teacher.revision",
    "reward.model.revision",
    *(f"reward.judge.{name}" for name in ("revision", "devices", "tensor_parallel", "engine", "engine_options")),
    "reward.judge.max_prompt_tokens",
    "reward.judge.timeout_seconds",
    "reward.workers",
    "reward.retries",
    "reward.timeout_seconds",
    "reward.memory_gb",
    "reward.trial",
    "episode.max_seconds",
    "episode.timeout_seconds",
    *(f"episode.{name}" for name in ("workers", "memory_gb", "on_failure")),
    "episode.max_concurrent_calls",
    "rollout.engine",
    "rollout.devices",
    "rollout.tensor_parallel",
    "rollout.max_concurrent_responses",
    "rollout.weight_transfer",
    "rollout.speculation",
    "rollout.expert_parallel",
    *(f"rollout.{name}" for name in ENGINES if name in RolloutConfig.model_fields),
    "trainer.steps",
    "trainer.data_epochs",
    "trainer.max_tokens_per_device",
    "trainer.gradient_checkpointing",
    "trainer.recomputed_layers",
    "trainer.offload",
    "trainer.shard_devices",
    "trainer.sequence_parallel",
    "trainer.expert_parallel",
    "trainer.tensor_parallel",
    "trainer.compile",
    "trainer.liger",
    "trainer.profile_steps",
    "algorithm.max_filtered_batches",
    "validation",
    "checkpoint",
    "health",
    "logging",
)
"""The keys and sections that are not part of the identity, and so may change between attempts."""

MIXTURE = "data.train weights"
"""The entry of an identity that holds `DataConfig.mixture`, if the data is a mixture."""
_NAMED_CODE = {
    "reward.by_source": "function",
    "reward.terms": "function",
    "episode.tools": "source",
    "episode.mcp_servers": "script",
}
"""The config sections that hold named entries, each mapped to the field in which an entry refers to user code."""

_TRAINING_KEYS = ("data.train", "data.curriculum", "data.shuffle", "model.lora.", "model.train_")
"""The prefixes of the `data` and `model` keys that affect training, but not the evaluation of a checkpoint."""

PACKAGES = ("baton-rl", "torch", "transformers", *LOWEST_ENGINE_VERSIONS, "ray", "submitit", "math-verify", "torchao")


class ContentHashes:
    """Hashes models, data and code. The hashes are cached, so a file is read once even if many configs refer to it."""

    def __init__(self) -> None:
        self.model = functools.cache(describe_model)
        self.downloaded_model = functools.cache(_describe_downloaded_model)
        self.data = functools.cache(describe_data)
        self.function = functools.cache(_describe_function)


def result_settings(config: Config) -> dict[str, Any]:
    """Returns the result-affecting settings by dotted key. Files appear as their paths, and are not read."""
    return dict(_settings(config, config.model_dump(mode="json")))


def identify(config: Config, with_model: bool = True, contents: ContentHashes | None = None) -> Identity:
    """Returns the identity of a config whose sources are all local.

    `with_model=False` leaves out `model.path`, for an evaluation or a run whose starting model doesn't exist yet.
    """
    identity, contents = result_settings(config), contents or ContentHashes()
    if with_model:
        identity["model.path"] = contents.model(config.model.path)
    else:
        del identity["model.path"]
    identity["distillation.by_source"] = dict.fromkeys(config.distillation.by_source)
    for key, aux_model in config.aux_models.items():
        identity.pop(f"{key}.path", None)
        if description := contents.downloaded_model(aux_model.path):
            identity[f"{key}.path"] = description
    identity["data.train"] = [contents.data(file) for file in config.data.train_files]
    if config.data.mixture:
        identity[MIXTURE] = [list(part) for part in config.data.mixture]
    for key in ("reward.function", "algorithm.advantage", "algorithm.loss", "episode.call_format"):
        identity[key] = contents.function(identity[key])
    for key in ("episode.environment", "episode.script", "algorithm.filter", "data.curriculum"):
        identity[key] = identity[key] and contents.function(identity[key])
    for key, name in _NAMED_CODE.items():
        for entry in identity[key].values():
            entry[name] = entry[name] and contents.function(entry[name])
    return identity


def differences(old: Identity, new: Identity) -> list[str]:
    """Returns a `KEY: OLD -> NEW` line for each setting that differs.

    If `old` lacks a key, because a later release added that key, the key's default is taken as the old value.
    """
    old = {key: default for key, default in _defaults().items() if key in new} | old
    changed = (key for key in {**new, **old} if old.get(key) != new.get(key))
    return [f"{preferred_key(key)}: {_show(old.get(key))} -> {_show(new.get(key))}" for key in changed]


def settings_digest(settings: Identity) -> str:
    """Returns a digest of the settings.

    A key that was added after the first release counts only if it differs from its default, so that the digests of
    older runs and sweeps still match.
    """
    defaults = _defaults()
    unset = {key for key in defaults.keys() - FIRST_RELEASE_KEYS if settings.get(key) == defaults[key]}
    return digest({key: value for key, value in settings.items() if key not in unset})


def validation_digest(config: Config) -> str:
    """Returns a digest of the validation sets: their names, their options and the contents of their files."""
    sets = config.validation.sets.items()
    return digest(
        [
            (name, held_out.model_dump(exclude={"data"}), list(map(describe_data, held_out.data)))
            for name, held_out in sets
        ]
    )


def sampling_settings(held_out: ValidationSet, config: Config) -> dict[str, Any]:
    """Returns how a validation set is sampled, with the defaults filled in."""
    default = 0.0 if held_out.samples_per_prompt == 1 else config.rollout.temperature
    return {
        "max_response_tokens": held_out.max_response_tokens or config.rollout.max_response_tokens,
        "temperature": default if held_out.temperature is None else held_out.temperature,
        "top_p": held_out.top_p,
        "top_k": held_out.top_k,
    }


def evaluation_settings(config: Config, contents: ContentHashes) -> dict[str, Identity]:
    """Returns, for each validation set, the settings that affect its scores. The config's files must be local."""
    identity = identify(config, with_model=False, contents=contents)
    shared = {
        key: value
        for key, value in identity.items()
        if key.startswith(("seed", "data.", "model.", "reward.", "episode.")) and not key.startswith(_TRAINING_KEYS)
    }
    settings: dict[str, Identity] = {
        name: {"data": list(map(contents.data, files))} for name, files in config.validation.loss_sets.items()
    }
    for name, held_out in config.validation.sets.items():
        own = {"data": list(map(contents.data, held_out.data)), "samples_per_prompt": held_out.samples_per_prompt}
        settings[name] = own | sampling_settings(held_out, config)
    return {name: own | shared for name, own in settings.items()}


def digest(value: Any) -> str:
    """Returns a short, stable hash of any JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(file: Path) -> str:
    """Returns a short hash of a file's contents, or of all the files in a folder of shards."""
    if file.suffix == SHARDS_SUFFIX and file.is_dir():
        shards = sorted(file.iterdir())
        # A pack of images isn't read, because its file name is already a digest of its contents.
        return digest([shard.stem if shard.suffix == PACK_SUFFIX else file_digest(shard) for shard in shards])
    hasher = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(2**20):
            hasher.update(chunk)
    return hasher.hexdigest()[:16]


def describe_model(folder: str) -> str:
    return f"fingerprint {ModelFiles(folder).fingerprint()}"


def _describe_downloaded_model(folder: str) -> str | None:
    """Returns a model's fingerprint, or None if its weights are not fully downloaded."""
    return None if any(ModelFiles(folder).weight_errors()) else describe_model(folder)


def describe_data(reference: str) -> str:
    return reference if reference.startswith(GENERATED_DATA) else _describe_file(Path(reference))


def new_record(run: RunFolder, identity: Identity) -> RunRecord:
    """Returns the initial contents of `run.json`."""
    return {
        "format": FORMAT,
        "id": uuid.uuid4().hex[:12],
        "name": run.path.name,
        "created": time.time(),
        "date": datetime.date.today().isoformat(),
        "versions": package_versions(),
        "identity": identity,
        "changes": [],
        "attempts": [],
    }


def record_changes(record: RunRecord, run: RunFolder, changes: list[str]) -> None:
    if changes:
        record["changes"].append({"step": run.saved_step(), "time": time.time(), "changes": changes})


@functools.cache
def package_versions() -> dict[str, str]:
    versions = {}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _settings(section: BaseModel, dumped: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted key and the dumped value of each result-affecting key in a section."""
    for name, value in section:
        if prefix + name in MUTABLE_KEYS:
            continue
        if isinstance(value, BaseModel):
            yield from _settings(value, dumped[name], f"{prefix}{name}.")
        else:
            yield prefix + name, _without_headers(dumped[name]) if name == "mcp_servers" else dumped[name]


def _without_headers(servers: dict[str, Any]) -> dict[str, Any]:
    """Removes the HTTP headers from the MCP servers' entries.

    Headers only give access to a server, and don't affect the result. Older runs' identities have no headers either.
    """
    return {name: {key: value for key, value in entry.items() if key != "headers"} for name, entry in servers.items()}


@functools.cache
def _defaults() -> Identity:
    settings = result_settings(Config.model_validate({"model": {"path": "/"}, "data": {"train": "/"}}))
    return {key: value for key, value in settings.items() if key not in ("model.path", "data.train")}


def _describe_function(reference: str) -> str:
    if not names_a_file(reference) and not reference.endswith(".py"):
        return reference
    file, name = split_reference(reference)
    return f"{name} in {_describe_file(file)}" if name else _describe_file(file)


def _describe_file(file: Path) -> str:
    try:
        return f"{file.name} (sha256 {file_digest(file)})"
    except OSError as error:
        raise BadInput(f"{file}: {error.strerror}") from error


def _show(value: Any) -> str:
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value, ensure_ascii=False)
