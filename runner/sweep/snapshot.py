"""Pins a sweep to the code, data and models that it began with, so that later points are comparable to earlier ones."""

import dataclasses
import filecmp
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from runner.host.launch import JobRoot, Launch, Submission
from runner.host.tickets import BatchJob, LaterJobs, Ticket
from runner.job.plan import Plan
from runner.runs.dependencies import awaits_model
from runner.runs.sweep_folder import SweepFolder
from runner.slurm.snapshot import UserCode, baton_digest
from trainer.config import Config
from trainer.config.data_addresses import GeneratorCall
from trainer.config.overrides import dotted_keys
from trainer.errors import ErrorCollector
from trainer.run.identity import Identity, digest
from trainer.sources.references import Kind, replace_sources
from trainer.system.user_code import join_reference, split_reference

MAX_FILES_SHOWN = 5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepSources:
    """The record of a sweep's snapshot. The field names are the keys in `frozen/sources.json`."""

    release: str
    """The digest of the sweep's copy of Baton."""
    interface: str
    """A digest of the config keys and launch fields that this copy of Baton can read."""
    copies: dict[str, str] = field(default_factory=dict)
    """Maps the original path or Hub address of each copied file or folder to the copy's path within `frozen/`."""
    models: dict[str, list[str]] = field(default_factory=dict)
    """Maps each model's `NAME@REVISION` to [folder, fingerprint]. Models are too large to copy, so the fingerprint is
    kept to detect a change."""

    @classmethod
    def fresh(cls) -> "SweepSources":
        """Returns the record for a new sweep, which uses the running version of Baton."""
        files = (Launch, Submission, Ticket, BatchJob, LaterJobs)
        names = [member.name for kind in files for member in dataclasses.fields(kind)]
        return cls(baton_digest(), digest([*dotted_keys(Config), *names]))

    @classmethod
    def read(cls, sweep: SweepFolder) -> "SweepSources":
        """Reads a sweep's record, and warns about original files that have changed since they were copied."""
        fresh, notes = cls.fresh(), sweep.read_notes("sources")
        sources = cls(**notes) if notes else fresh
        frozen = sources.root(sweep).frozen
        changed = [origin for origin, copy in sources.copies.items() if _has_changed(Path(origin), frozen / copy)]
        if sources.interface != fresh.interface:
            log.warning(
                "The sweep's copy of Baton can't read this version's files, so further points use this version."
            )
            sources = replace(sources, release=fresh.release, interface=fresh.interface)
        elif sources.release != fresh.release:
            changed.append("Baton itself")
        if len(changed) > MAX_FILES_SHOWN:
            changed[MAX_FILES_SHOWN:] = [f"{len(changed) - MAX_FILES_SHOWN} more"]
        if changed:
            log.warning(
                "Changed since the sweep was frozen: %s. Its points use the frozen copies. To use your changes, give "
                "the sweep another name with name=NAME, or use `resume --accept-changes`.",
                ", ".join(changed),
            )
        return sources

    def write(self, sweep: SweepFolder) -> None:
        sweep.write_notes("sources", dataclasses.asdict(self))

    def without_pins(self) -> "SweepSources":
        """Returns a record that keeps the version of Baton, but no longer pins any code, data or model."""
        return replace(self, copies={}, models={})

    def root(self, sweep: SweepFolder) -> JobRoot:
        """Returns the folders that hold the sweep's batch logs and snapshot.

        Each version of Baton is copied to its own folder, since running points may still use an older version.
        """
        root = JobRoot.at(sweep.path)
        return replace(root, release=root.frozen / f"baton-{self.release}")

    def pin(self, plan: Plan, sweep: SweepFolder) -> Plan:
        """Returns the plan, changed to use the sweep's copies of its code and data, and the sweep's model folders."""
        root = self.root(sweep)

        def copy_of(origin: str) -> str:
            return str(root.frozen / self.copies[origin]) if origin in self.copies else origin

        def pinned(kind: Kind, key: str, reference: str) -> str:
            if kind == "code":
                file, name = split_reference(reference)
                return join_reference(copy_of(str(file)), name)
            if kind == "data":
                return copy_of(reference)
            folder = self.models.get(_model_names(plan.config)[key], [reference])[0]
            # If the cache was cleared, the model is downloaded again. `require_models` then checks its fingerprint.
            return folder if Path(folder).is_dir() else reference

        plan = replace(plan, root=root)
        if not (self.copies or self.models):
            return plan
        code = [Path(copy_of(str(entry))) for entry in plan.job.code]
        return replace(
            plan, config=replace_sources(plan.config, pinned), job=plan.job.model_copy(update={"code": code})
        )

    def require_models(self, written: Config, identity: Identity) -> None:
        """Raises `BadInput` if a model has changed since the sweep began. `written` is the config before `pin`."""
        errors = ErrorCollector()
        for key, name in _model_names(written).items():
            if name in self.models and key in identity and identity[key] != self.models[name][1]:
                errors.add(
                    f"{key}: the model in {self.models[name][0]} has changed since the sweep began, and a sweep keeps "
                    "no copy of it. Restore it, give the sweep another name with name=NAME, or start over with "
                    "`submit --restart`"
                )
        errors.raise_any()

    def add_models(self, written: Config, local: Config, identity: Identity) -> None:
        """Records the folder and fingerprint of each of a point's models.

        `written` is the point's config before `pin`. `local` is the same config with each model's local folder.
        """
        names = _model_names(written)
        for section, folder in local.model_paths.items():
            if section != "model" or not awaits_model(identity):
                self.models[names[f"{section}.path"]] = [folder, identity[f"{section}.path"]]

    def add_copies(self, origins: Mapping[str, str], code: UserCode, frozen: Path) -> None:
        """Records the files that were copied for a point. `origins` maps each copy to its original."""
        files = {
            str(root.snapshot_path(frozen) / name): str(root.folder / name)
            for root in code.roots
            for name in root.digests
        }
        for copy, origin in (files | dict(origins)).items():
            # An entry of `origins` may be a FILE.py:FUNCTION reference. That is not a real path, so the `exists()` test
            # drops it. Its FILE.py is still recorded, through `files`.
            if Path(copy).is_relative_to(frozen) and not Path(origin).is_relative_to(frozen) and Path(copy).exists():
                self.copies.setdefault(origin, str(Path(copy).relative_to(frozen)))


def _model_names(config: Config) -> dict[str, str]:
    """Returns `NAME@REVISION` for each model, by the dotted key of its path."""
    names = {f"{section}.path": f"{model.path}@{model.revision}" for section, model in config.aux_models.items()}
    return {"model.path": f"{config.model.path}@{config.model.revision}", **names}


def _has_changed(origin: Path, copy: Path) -> bool:
    """Returns whether a local file differs from its copy, or is gone.

    The result is always False for a Hub address or a data generator, which are not checked. It is False for a folder
    too, because each of the folder's files is recorded and checked separately.
    """
    if not origin.is_absolute() or not copy.is_file() or GeneratorCall.parse(str(origin)):
        return False
    return not origin.is_file() or not filecmp.cmp(origin, copy, shallow=False)
