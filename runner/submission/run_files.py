"""The files that a submission writes into a run's folder."""

import functools
import json
from dataclasses import dataclass, replace

from runner.checks.preflight import PreflightResult
from runner.host.launch import Launch, job_file
from runner.job.make_launch import make_launch
from runner.job.plan import Plan
from runner.job.token_files import copy_token_files
from runner.slurm.snapshot import Snapshotter
from trainer.config import Config
from trainer.config.yaml_io import Tree, dump_yaml
from trainer.run.folder import RunFolder
from trainer.run.record import RunRecord
from trainer.sources.references import list_sources
from trainer.system.files import write_file


@dataclass(frozen=True)
class RunFiles:
    """The contents of a run's record, launch file, `job.yaml` and `config.yaml`."""

    run: RunFolder
    record: RunRecord
    launch: Launch
    job: Tree
    config: Tree

    @classmethod
    def freeze(
        cls, plan: Plan, original: Plan, preflight: PreflightResult, record: RunRecord, snapshotter: Snapshotter
    ) -> "RunFiles":
        """Snapshots the run's code and data, and returns run files that point to the copies.

        `original` is the plan with the paths that the user wrote. It differs from `plan` only for a sweep point, whose
        `plan` may already point into the sweep's snapshot.
        """
        run, frozen = plan.run, plan.root.frozen
        config, copies = snapshotter.freeze(preflight.config, preflight.code, frozen)
        copy_token_files(preflight.token_files, plan.root)
        code = [preflight.code.moved(entry, frozen) for entry in plan.job.code]
        # Each pair is (copy, original). The pairs are recorded so that `resume --accept-changes` can find the original
        # files and read them again.
        pairs = [
            *zip(map(copies.get, _references(preflight.config)), _references(original.config), strict=True),
            *zip(code, original.job.code, strict=True),
        ]
        earlier = record.get("origins", {})
        origins = {str(copy): earlier.get(str(origin), str(origin)) for copy, origin in pairs}
        updates = {"name": run.path.name, "output": run.path.parent, "config": run.config_file, "code": code}
        job = plan.job.model_copy(update=updates).model_dump(mode="json", exclude={"set", "sweep"})
        launch = make_launch(
            replace(plan, config=preflight.config), preflight.code.import_path(frozen), preflight.packages
        )
        return cls(run, record | {"origins": origins}, launch, job, config)

    def write(self) -> None:
        """Writes the files into the run's folder.

        `run.json` is written first, because it marks the folder as a run. If an interruption left the other files
        without `run.json`, the next submission would mistake them for the user's own and refuse to overwrite them.
        """
        self.run.path.mkdir(parents=True, exist_ok=True)
        self.run.write_record(self.record)
        self.launch.write(self.run)
        write_file(job_file(self.run), _yaml(self.job))
        write_file(self.run.config_file, _yaml(self.config))


def _references(config: Config) -> list[str]:
    return [reference for _, reference in (*list_sources(config, "data"), *list_sources(config, "code"))]


def _yaml(tree: Tree) -> str:
    """Returns the tree as YAML. Sections are cached, because PyYAML is slow and sweep points share most sections."""
    return "".join(_section_yaml(json.dumps({key: value})) for key, value in tree.items())


@functools.lru_cache(maxsize=1024)
def _section_yaml(as_json: str) -> str:
    return dump_yaml(json.loads(as_json))
