"""Flattens the resolved settings of runs, jobs and configs into dotted keys, and finds the keys that differ."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.host.launch import job_file
from runner.job.plan import make_plan
from runner.job.schema import Job, Site
from runner.job.stored_settings import read_stored_settings
from runner.slurm.snapshot import UserCode
from trainer.config import Config, load_config
from trainer.config.data_addresses import GENERATED_DATA
from trainer.config.yaml_io import read_yaml
from trainer.errors import BadInput
from trainer.models.files import ModelFiles
from trainer.run.folder import RunFolder
from trainer.run.identity import MIXTURE, file_digest
from trainer.sources.references import Kind, list_sources
from trainer.system.secrets import is_secret
from trainer.system.user_code import split_reference

CODE = "code "
"""The prefix of the keys that stand for the user's code files."""

_MODEL_KINDS: tuple[Kind, ...] = ("model", "aux_model")
_KINDS: tuple[Kind, ...] = (*_MODEL_KINDS, "data", "code")
_JOB_KEYS = (*(key for key in Site.model_fields if key not in ("set", "output")), "requirements")
_SECTION_ORDER = {name: index for index, name in enumerate([*Config.model_fields, *_JOB_KEYS])}
_SNAPSHOT = re.compile(r"/models--([^/]+)/snapshots/[^/]+$")
"""Matches the path of a model in the Hugging Face cache, and captures the model's name."""
_LITERAL = re.compile(r'|true|false|null|-?[\d.]+(e[-+]?\d+)?|["\[].*', re.DOTALL)
"""Matches a string that needs its quotes, because it is empty or looks like a JSON value."""


@dataclass(frozen=True)
class Setting:
    """The value of one key."""

    value: Any
    """The value. A file is named by its original path, not by the path of its snapshot."""
    contents: str | None = None
    """The hashes of the files that the value names, if they are known."""

    @property
    def text(self) -> str:
        """The value as JSON. A string loses its quotes unless it could be mistaken for another type."""
        is_plain = isinstance(self.value, str) and not _LITERAL.fullmatch(self.value)
        return self.value if is_plain else json.dumps(self.value, ensure_ascii=False)


UNSET = Setting(None)


@dataclass(frozen=True)
class Settings:
    """All the settings of one run, job or config."""

    by_key: Mapping[str, Setting]
    has_job: bool

    def get(self, key: str) -> Setting | None:
        """Returns the key's setting, or None if the value is unknown. An unknown value never counts as a difference.

        A job's keys, such as `resources`, are unknown if these settings come from a config alone. A code file that is
        missing here is unknown too. Another run's snapshot may hold that file without ever importing it, so the two
        runs need not differ.
        """
        is_unknown = key.startswith(CODE) or (not self.has_job and key.partition(".")[0] in _JOB_KEYS)
        return self.by_key.get(key, None if is_unknown else UNSET)


def run_settings(run: RunFolder, read: Callable[[Kind, str], str | None]) -> Settings:
    """Returns the settings that are recorded in a run's folder.

    `read` is `read_contents`, or a cached version of it when many runs are read.
    """
    record, config = run.read_record(), read_stored_settings(run.config_file, Config)
    origins = record.get("origins", {})
    by_key = _config_settings(config)
    for kind, key, references in _sources(config):
        names = [origins.get(reference, reference) for reference in references]
        if kind in _MODEL_KINDS and (snapshot := _SNAPSHOT.search(names[0])):
            names = [snapshot[1].replace("--", "/")]
        # Prefer the recorded hashes: they describe the files that the run used, and the data needn't be read.
        if recorded := record["identity"].get(key):
            contents = [_recorded_contents(kind, entry) for entry in (recorded if kind == "data" else [recorded])]
            by_key[key] = _files(names, contents)
        else:
            by_key[key] = _files(names, [read(kind, reference) for reference in references])
    job = read_stored_settings(job_file(run), Job) if job_file(run).is_file() else None
    return _assemble(by_key, job, record.get("code", {}))


def file_settings(file: Path, site_file: Path | None) -> Settings:
    """Returns the settings of a job file or a config file, without downloading anything."""
    tree = read_yaml(file)
    plan = make_plan(file, (), site_file, False) if "config" in tree else None
    config = plan.config if plan else load_config(file)
    by_key = _config_settings(config)
    for kind, key, references in _sources(config):
        by_key[key] = _files(references, [read_contents(kind, reference) for reference in references])
    # A plan doesn't include the job's `sweep` section, so that section is taken from the file as it is written.
    by_key |= _flatten({"sweep": tree.get("sweep") or {}})
    code = UserCode.find(plan.job.code, config).identity() if plan else {}
    return _assemble(by_key, plan.job if plan else None, code)


def differing(sides: Sequence[Settings]) -> dict[str, list[str | None]]:
    """Returns the keys whose values differ between the `sides`, which are the runs, jobs or configs to compare.

    Each key maps to a list with one entry for each side: the value as text, or None if the value is unknown.
    """
    found, keys = {}, dict.fromkeys(key for side in sides for key in side.by_key)
    for key in sorted(keys, key=lambda key: _SECTION_ORDER.get(key.partition(".")[0], len(_SECTION_ORDER))):
        settings = [side.get(key) for side in sides]
        texts = _display_texts([setting for setting in settings if setting])
        if len(set(texts)) > 1:
            remaining = iter(texts)
            found[key] = [next(remaining) if setting else None for setting in settings]
    return found


def _display_texts(settings: Sequence[Setting]) -> list[str]:
    """Returns a text to display for each setting. Two settings get the same text only if they are equal.

    Files are compared by their contents, not by their paths.
    """
    names: dict[str, str] = {}
    for setting in settings:
        if setting.contents:
            names.setdefault(setting.contents, setting.text)
    uses = Counter(names.values())
    texts = {hashes: name if uses[name] == 1 else f"{name} (contents {hashes})" for hashes, name in names.items()}
    return [texts[setting.contents] if setting.contents else setting.text for setting in settings]


def _assemble(by_key: dict[str, Setting], job: Job | None, code: Mapping[str, str]) -> Settings:
    """Adds the job's keys and the user's code files to the config's settings."""
    if job:
        # Reports get shared, so they must not show a secret that a run has stored.
        variables = {name: value for name, value in job.env.items() if not is_secret(name, value)}
        by_key |= _flatten(job.model_dump(mode="json", include=set(_JOB_KEYS)) | {"env": variables})
    # If a config key names a code file, the file is already compared under that key, so it gets no key of its own.
    named = {part for setting in by_key.values() for part in (setting.contents or "").split()}
    by_key |= {key: Setting(hashes) for key, hashes in code.items() if hashes.rpartition(" ")[2] not in named}
    return Settings(by_key, job is not None)


def _config_settings(config: Config) -> dict[str, Setting]:
    weights = ":".join(f"{weight:g}" for _, weight in config.data.mixture)
    return dict(_flatten(config.model_dump(mode="json"))) | ({MIXTURE: Setting(weights)} if weights else {})


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Setting]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, Setting(value)


def _sources(config: Config) -> Iterator[tuple[Kind, str, list[str]]]:
    """Yields (kind, key, references) for each config key that refers to models, data or code."""
    for kind in _KINDS:
        pairs = list_sources(config, kind)
        for key in dict(pairs):
            yield kind, key, [reference for source_key, reference in pairs if source_key == key]


def _files(names: Sequence[str], contents: Sequence[str | None]) -> Setting:
    return Setting(", ".join(names), " ".join(filter(None, contents)) if all(contents) else None)


def _recorded_contents(kind: Kind, description: str) -> str:
    """Extracts the hash from a file's description in `run.json`.

    For code, the result also has the function's name, because two functions in one file have the same hash.
    """
    parts = description.removesuffix(")").split(" ")
    return f"{parts[0]} {parts[-1]}" if kind == "code" else parts[-1]


def read_contents(kind: Kind, reference: str) -> str | None:
    """Hashes the current contents of the model, data or code at `reference`, in the format of `_recorded_contents`.

    Returns None if the reference is on the hub, or its file is missing.
    """
    if not Path(reference).is_absolute():
        return reference if reference.startswith(GENERATED_DATA) else None
    try:
        if kind == "code":
            file, function = split_reference(reference)
            return f"{function} {file_digest(file)}"
        return ModelFiles(reference).fingerprint() if kind in _MODEL_KINDS else file_digest(Path(reference))
    except (BadInput, OSError):
        return None
