"""Runs every pre-submission check on a job or on the points of a sweep, and collects what the checks learn."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from runner.checks.data import data_context, read_data, without_torch
from runner.checks.device_memory import device_memory_errors, device_needs, memory_warning
from runner.checks.findings import Findings
from runner.checks.rehearsal import Rehearsal
from runner.checks.resources import check_request, check_this_python
from runner.checks.save_time import SaveEstimate, estimate_save, save_warnings
from runner.checks.user_code import check_curriculum, check_functions, check_tools
from runner.checks.validation_job import check_validation_job
from runner.job.plan import Plan, has_slurm
from runner.job.sweep_errors import SweepErrors
from runner.runs.dependencies import awaited_model, awaits_model, model_for_checks
from runner.slurm.executors import script_key
from runner.slurm.snapshot import UserCode
from runner.software.preparation import Software, check_packages, extra_packages, prepare_software, software_key
from trainer.config import Config
from trainer.config.engines import ENGINES, EngineSpec
from trainer.config.packages import package_needs
from trainer.config.rules import unused_key_warnings
from trainer.config.schema import AlgorithmConfig
from trainer.data import DataReport
from trainer.data.tool_choice import ToolSpec
from trainer.envs.tools.formats import FORMATS, version_errors
from trainer.errors import BadInput, ErrorCollector
from trainer.models.engine_choice import engine_for
from trainer.models.files import ModelFiles
from trainer.models.memory import MemoryNeed, checkpoint_bytes
from trainer.models.paths import describe_paths, path_warnings
from trainer.models.support import model_errors
from trainer.models.weight_checks import fit_warnings
from trainer.rewards.pool.protocol import functions_by_key
from trainer.rewards.rows import SourceRows
from trainer.run.identity import ContentHashes, Identity, identify
from trainer.sources.data_images import with_vision
from trainer.sources.localize import is_hub_offline, localize
from trainer.sources.references import list_sources, replace_sources
from trainer.startup.algorithm_checks import check_algorithm_source
from trainer.startup.aux_model_checks import aux_model_errors
from trainer.startup.inputs import data_key
from trainer.system.user_code import names_a_file

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreflightResult:
    """What the checks learned about one plan, for use in submitting it."""

    config: Config
    """The config, with hub names replaced by local paths."""
    code: UserCode
    train: DataReport
    validation: dict[str, DataReport]
    has_weights: bool
    identity: Identity
    """The run's fingerprint. It omits the model if the weights have not been downloaded yet."""
    needs: list[MemoryNeed]
    """The estimated device memory of each phase."""
    save: SaveEstimate | None
    """The estimated time to save. It is None for a local job, an evaluation, or a model of unknown size."""
    engine: EngineSpec
    """The generation engine. With `rollout.engine: auto`, the choice depends on the model."""
    paths: list[str]
    """The lines of output that say whether each model runs on the packed path or on the general path."""
    path_warnings: list[str]
    packages: Path | None = None
    """The folder in which the job's `requirements` are installed, or None if they are not installed."""
    token_files: Sequence[Path] = ()
    """The entries of the token cache that hold the plan's data."""
    rewards: Findings = field(default_factory=Findings)
    """The findings from trying the reward functions on the data."""

    @property
    def steps(self) -> int:
        """The total number of steps that the run will train for."""
        return self.config.trainer.total_steps(self.train.used)


def check_plan(plan: Plan, fetch_weights: bool, restart: bool = False) -> PreflightResult:
    """Checks a single plan, as `check_plans` does."""
    return check_plans([plan], fetch_weights, restart=restart)[0]


def check_plans(
    plans: Sequence[Plan], fetch_weights: bool, for_training: bool = True, restart: bool = False
) -> list[PreflightResult]:
    """Checks the plans and returns a result for each, or raises `BadInput` with all the errors found.

    The cheap checks come first, so that a mistake doesn't cost a download: resources and user code, then data and model
    configs. Container images and model weights are downloaded next, and only with `fetch_weights`. The rewards are
    tried last, since they may need the job's requirements. With `restart`, a plan is checked as a new run even if its
    folder already holds a run.
    """
    checker, errors = _Checker(for_training, restart), SweepErrors()
    for plan in plans:
        with errors.gather(plan.name):
            checker.check_resources(plan)
    may_download = not errors
    for plan in plans:
        with errors.gather(plan.name):
            if may_download:
                checker.check_software(plan, may_wait=False)
            checker.check_code(plan)
        with errors.gather(plan.name):
            checker.check_tools(plan)
        with errors.gather(plan.name):
            checker.check_algorithm(plan)
    if not may_download:
        errors.raise_any()
    results = []
    # A model's remote code may import torch.
    runs_remote_code = any(plan.config.model.trust_remote_code for plan in plans)
    with contextlib.nullcontext() if runs_remote_code else without_torch():
        for plan in plans:
            with errors.gather(plan.name):
                results.append(checker.check_inputs(plan, fetch_weights=False))
    errors.raise_any()
    for index, plan in enumerate(plans):
        with errors.gather(plan.name):
            if fetch_weights and (plan.image or plan.job.requirements):
                checker.check_software(plan, may_wait=True)
                checker.check_code(plan)
                checker.check_tools(plan)
            if fetch_weights and (_hub_models(plan.config) or plan.config.episode.has_tools):
                results[index] = checker.check_inputs(plan, fetch_weights=True)
            results[index] = replace(results[index], packages=checker.software(plan).packages)
            results[index] = replace(results[index], rewards=checker.check_rewards(plan, results[index]))
    errors.raise_any()
    if any(plan.config.episode.has_tools and checker.tools(plan) is None for plan in plans):
        log.warning(
            "This machine can't load the tools, so prompt lengths were measured without the tool descriptions. "
            "The job checks the tools and the lengths when it starts."
        )
    for text in dict.fromkeys(text for pair in zip(plans, results, strict=True) for text in _warnings(*pair)):
        log.warning("%s", text)
    return results


def _warnings(plan: Plan, preflight: PreflightResult) -> Iterator[str]:
    for engine in ENGINES.values():
        if engine != preflight.engine and plan.config.rollout.engine_options(engine):
            yield f"rollout.{engine.name} has no effect here: this job samples with {preflight.engine.title}."
    yield from unused_key_warnings(plan.config)
    yield from preflight.path_warnings
    yield from (text for model in preflight.config.model_paths.items() for text in fit_warnings(*model))
    yield from (f"{text}." for text in preflight.rewards.warnings)
    yield from (memory_warning(plan, need) for need in preflight.needs if need.bytes > need.room)
    if preflight.save:
        yield from save_warnings(plan, preflight.save)


class _Checker:
    """Runs the individual checks, and caches their results and errors.

    The points of a sweep share most of what is slow to check, so each check is cached under a key made of all the
    inputs that it reads.
    """

    def __init__(self, for_training: bool, restart: bool) -> None:
        self._for_training, self._restart = for_training, restart
        self._results: dict[Hashable, Any] = {}
        self._software: dict[str, Software] = {}
        self._tools: dict[str, dict[str, ToolSpec] | None] = {}
        self._rows: dict[str, list[SourceRows]] = {}
        self._contents = ContentHashes()
        self._model_files = functools.cache(ModelFiles)

    def check_resources(self, plan: Plan) -> None:
        request = (script_key(plan), software_key(plan), *(plan.config.model_paths.values() if plan.image else ()))
        self._once(("request", *request), lambda: check_request(plan))
        if devices := plan.config.validation.job_devices:
            sizes = (devices, plan.config.rollout.tensor_parallel, plan.config.reward.judge.tensor_parallel)
            self._once(("validation job", *request, *sizes), lambda: check_validation_job(plan))
        if (plan.is_local or has_slurm()) and plan.node_python == sys.executable and not plan.job.requirements:
            by_setting = package_needs(plan.config, plan.placement.engine)
            needs = (*extra_packages(plan), *by_setting, plan.job.network.ray_token, plan.runs_this_python)
            options = (
                *plan.config.rollout.engine_options(plan.placement.engine),
                *plan.config.reward.judge.engine_options,
            )
            self._once(("packages", *needs, *options), lambda: check_this_python(plan))

    def software(self, plan: Plan) -> Software:
        """Returns what is known so far about the plan's software."""
        return self._software.get(software_key(plan), Software())

    def check_software(self, plan: Plan, may_wait: bool) -> None:
        key = software_key(plan)
        if self.software(plan).inventory is None:
            self._software[key] = self._once(("software", key, may_wait), lambda: prepare_software(plan, may_wait))
        check_packages(plan, self.software(plan))

    def check_code(self, plan: Plan) -> None:
        reward, algorithm, episode = plan.config.reward, plan.config.algorithm, plan.config.episode
        # This check imports a user's function without calling it, so the cache key needs only the names of the
        # function's kwargs. For a built-in reward, the values of the kwargs are checked too, so they are part of the
        # key.
        calls = [
            (source, spec.function, list(spec.kwargs) if names_a_file(spec.function) else spec.kwargs)
            for source, spec in functions_by_key(reward).items()
        ]
        rewards = (calls, reward.memory_gb, reward.judge.path is None)
        reads = (rewards, _algorithm_key(algorithm), episode.program, episode.command, [*episode.kwargs])
        self._check_with_imports(plan, reads, check_functions)

    def check_algorithm(self, plan: Plan) -> None:
        options = plan.config.algorithm
        if self._for_training:
            self._once(("algorithm", *_algorithm_key(options)), lambda: check_algorithm_source(options))

    def check_tools(self, plan: Plan) -> None:
        episode = plan.config.episode
        if episode.has_tools:
            reads = (episode.tools, episode.mcp_servers, episode.call_format)
            self._tools[plan.name] = self._check_with_imports(plan, reads, check_tools)

    def tools(self, plan: Plan) -> dict[str, ToolSpec] | None:
        """Returns the plan's tool specs, or None if they are not known yet."""
        return self._tools.get(plan.name)

    def check_inputs(self, plan: Plan, fetch_weights: bool) -> PreflightResult:
        """Downloads and checks the models and data, and returns the plan's result."""
        config, errors = self._localize(plan, fetch_weights), ErrorCollector()
        is_awaited = plan.after is not None and config.model.path == str(plan.after.model)
        if not self._for_training and plan.run.exists():
            is_awaited = awaits_model(plan.run.read_record()["identity"])
        # With `--after`, the model is the final model of a parent run, and doesn't exist yet. So the checks read the
        # model that the parent run started from.
        proxy = (
            self._once(("stand-in", config.model.path), lambda: model_for_checks(config.model.path))
            if is_awaited
            else None
        )
        readable = _with_model(config, proxy) if proxy else config
        files = self._model_files(readable.model.path)
        plan = plan.with_engine(engine_for(readable, plan.platform))
        weight_errors = self._once(("weights", files.folder, fetch_weights), lambda: list(files.weight_errors()))
        errors.add(*model_errors(readable, files))
        # Missing weights are not an error if they can still be downloaded from the hub.
        deferred = set() if fetch_weights else _hub_models(plan.config)
        if fetch_weights or not ("model" in deferred or is_awaited):
            errors.add(*weight_errors)
        errors.add(*aux_model_errors(readable, lambda key: key not in deferred))
        errors.add(*device_memory_errors(plan, readable, self._for_training))
        with errors.gather():
            tools = self.tools(plan) or {}
            context = replace(data_context(plan, self._restart), for_training=self._for_training)
            data = self._once(("data", data_key(readable, tools), context), lambda: read_data(readable, tools, context))
            self._rows[plan.name] = data.graded
            if stream := data.stream if self._for_training else None:
                self._check_with_imports(plan, (config.data, id(stream)), functools.partial(check_curriculum, stream))
            if data.call_format in FORMATS and (inventory := self.software(plan).inventory):
                errors.add(*version_errors(inventory.versions.get("transformers"), "the nodes' Python"))
        errors.raise_any()
        identity = identify(config, not (weight_errors or is_awaited), self._contents)
        if is_awaited:
            identity["model.path"] = awaited_model(config.model.path)
        return PreflightResult(
            config,
            self._code(plan),
            data.train,
            data.validation,
            not weight_errors,
            identity,
            device_needs(plan, readable, files) if self._for_training else [],
            self._estimate_save(plan, readable, fetch_weights),
            plan.placement.engine,
            describe_paths(readable, plan.placement.engine),
            list(path_warnings(readable)),
            token_files=data.token_files,
        )

    def check_rewards(self, plan: Plan, preflight: PreflightResult) -> Findings:
        """Tries each reward function on the rows that it will grade. `check_inputs` must have read those rows."""
        covers_an_epoch = preflight.steps * plan.config.trainer.prompts_per_step >= preflight.train.used
        rehearsal = Rehearsal(
            plan,
            preflight.code,
            self.software(plan),
            self.tools(plan) or {},
            covers_an_epoch,
            data_context(plan, self._restart).refuse_damage,
            self._once,
        )
        return rehearsal.run([rows for rows in self._rows[plan.name] if self._for_training or not rows.is_training])

    def _estimate_save(self, plan: Plan, config: Config, has_weights: bool) -> SaveEstimate | None:
        if plan.is_local or not self._for_training:
            return None
        models = (config.model.model_dump_json(), config.has_critic, config.critic.path)
        size = self._once(("checkpoint", has_weights, *models), lambda: checkpoint_bytes(config))
        if size is None:
            return None
        request = (script_key(plan), tuple(plan.placement.learner), plan.job.output)
        return self._once(("save", size, *request), lambda: estimate_save(plan, size))

    def _check_with_imports(self, plan: Plan, reads: object, check: Callable[[Plan, UserCode, Software], T]) -> T:
        """Runs a check that imports the user's code, and caches the result.

        `reads` holds the config values that the check depends on. The check runs again only if `reads`, the user's code
        or the job's software is different.
        """
        code, software = self._code(plan), self.software(plan)
        known_software = software_key(plan) if software.inventory else None
        key = (
            getattr(check, "func", check),
            id(code),
            repr((reads, plan.job.env, plan.runs_this_python)),
            known_software,
        )
        return self._once(key, lambda: check(plan, code, software))

    def _code(self, plan: Plan) -> UserCode:
        reads = (tuple(plan.job.code), tuple(list_sources(plan.config, "code")))
        return self._once(("code", *reads), lambda: UserCode.find(plan.job.code, plan.config))

    def _localize(self, plan: Plan, fetch_weights: bool) -> Config:
        """Downloads the config's models and data from the hub, and returns the config with local paths."""
        config, with_weights = plan.config, fetch_weights or not _hub_models(plan.config)
        named = _model_and_data_sources(config)

        def download() -> dict[tuple[str, str], str]:
            paths = [path for _, path in _model_and_data_sources(localize(config, plan.job.cache, with_weights))]
            return dict(zip(named, paths, strict=True))

        revisions = [config.model.revision, *(model.revision for model in config.aux_models.values())]
        local = self._once(("download", *revisions, config.data.image_column, with_weights, *named), download)
        if all(name == path for (_, name), path in local.items()):
            return with_vision(config)
        return with_vision(replace_sources(config, lambda kind, key, reference: local.get((key, reference), reference)))

    def _once(self, key: Hashable, check: Callable[[], T]) -> T:
        """Returns the result of `check`, or raises its error. The check runs only once for each key."""
        if key not in self._results:
            try:
                self._results[key] = check()
            except BadInput as error:
                self._results[key] = error
        result: T = self._results[key]
        if isinstance(result, BadInput):
            raise BadInput(*result.errors)
        return result


def _algorithm_key(options: AlgorithmConfig) -> tuple[object, ...]:
    """Returns what the checks of a custom algorithm depend on."""
    return options.advantage, options.loss, options.filter, tuple(options.kwargs), options.kl.coefficient > 0


def _hub_models(config: Config) -> set[str]:
    """Returns the config sections, such as `model`, that name a hub model. The set is empty if the hub is offline."""
    return {key for key, path in config.model_paths.items() if not Path(path).is_absolute() and not is_hub_offline()}


def _model_and_data_sources(config: Config) -> list[tuple[str, str]]:
    """Returns the key and the reference of each model and data source."""
    return [*((f"{key}.path", path) for key, path in config.model_paths.items()), *list_sources(config, "data")]


def _with_model(config: Config, path: str) -> Config:
    return replace_sources(config, lambda kind, key, reference: path if kind == "model" else reference)
