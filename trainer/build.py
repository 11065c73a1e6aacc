"""Assembles the components for each of the trainer's commands. Only this module imports the backends."""

import asyncio
import contextlib
import logging
import math
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from pathlib import Path

from trainer.backends.doctor.checks import Doctor
from trainer.backends.fsdp.export import export_adapter, export_critic, export_model
from trainer.backends.fsdp.stored_weights import StoredWeights
from trainer.backends.launch import ClusterSpec, Engines, WorkerLauncher
from trainer.checkpoint.compatibility import require_compatible_model
from trainer.checkpoint.critic import critic_files
from trainer.checkpoint.exported import EXPORT_STAGES, export_damage, finish_export
from trainer.checkpoint.manifest import CRITIC
from trainer.checkpoint.model_card import write_model_card
from trainer.checkpoint.on_exit import saving_on_exit
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.selection import Weights
from trainer.checkpoint.staging import Staging
from trainer.checkpoint.store import Checkpoint
from trainer.config import Config
from trainer.config.algorithms import advantage_spec
from trainer.config.schema import RewardConfig
from trainer.data import load_tokenizer
from trainer.data.curricula.steered_stream import SteeredStream
from trainer.errors import BadInput
from trainer.evaluation.evaluator import Evaluator
from trainer.evaluation.job import EvaluationJob
from trainer.health.episodes import EpisodeWatch, row_place
from trainer.health.monitor import HealthMonitor, publish_health
from trainer.health.rollback import find_start
from trainer.learner.learner import Learner
from trainer.learner.reward_model import RewardModel
from trainer.loop import Loop
from trainer.metrics.logger import MetricsLogger, rewind_logs
from trainer.metrics.trackers import TrackedRun, open_trackers
from trainer.models.engine_choice import engine_for
from trainer.models.qat import INT4, require_int4_export
from trainer.replay import SavedRollouts, replay
from trainer.rewards.pool.grader import Grader
from trainer.rollout.batch_source import BatchSource, SftBatches
from trainer.rollout.filters import find_filter
from trainer.rollout.judge import ServedJudge
from trainer.rollout.pool import RolloutPool
from trainer.rollout.spec import GroupRequest, RolloutSpec, StalenessPolicy
from trainer.run.folder import AttemptFolder, RunFolder, owning_run
from trainer.run.progress import log_progress
from trainer.seeds import derive_seed
from trainer.startup.algorithm_checks import check_algorithm_source, import_algorithm
from trainer.startup.environments import Environments, open_environments
from trainer.startup.inputs import DataContext, Inputs, load_inputs
from trainer.startup.resume import image_finder, open_run, restore_state
from trainer.startup.truths import check_truths
from trainer.state import Metrics, PoolState
from trainer.system.disk import writing_to
from trainer.system.stop import Heartbeat, StopRequest
from trainer.types import Prompt, Sampling
from trainer.validation import Validator

log = logging.getLogger(__name__)


async def train(
    config: Config,
    run: RunFolder,
    cluster: ClusterSpec,
    stop: StopRequest,
    heartbeat: Heartbeat,
    accept_changes: bool = False,
) -> None:
    """Trains a run to its last step, resuming from its newest valid checkpoint, and exports the final model.

    The model and data of `config` must already be local files. All inputs are checked before a model is loaded.
    """
    check_algorithm_source(config.algorithm)
    import_algorithm(config.algorithm)
    async with contextlib.AsyncExitStack() as stack:
        grader = await stack.enter_async_context(Grader(config.reward))
        inputs = await stop.cancel_on_stop(asyncio.to_thread(load_inputs, config, context=DataContext.of(run)))
        log.info("%s", "\n".join(inputs.train.report.lines()))
        check_truths(config, inputs, DataContext.of(run).refuse_damage)
        record = open_run(run, config, accept_changes, inputs.date)
        staging = Staging(run)
        checkpoint = await stop.cancel_on_stop(asyncio.to_thread(find_start, staging, record))
        if checkpoint and checkpoint.weights_path:
            require_compatible_model(config.model, checkpoint.weights_path)
        steps = config.trainer.total_steps(len(inputs.train.prompts))
        state = restore_state(checkpoint, record, config, steps, image_finder(config, run))
        rewind_logs(staging, state.step, state.is_logged)
        publish_health(staging, state.health)
        heartbeat.beat()
        # A run that has already finished needs no workers, and goes straight to the export.
        if state.step < steps or state.batch or not state.is_logged:
            stream = inputs.train.stream(config.data, config.seed)
            curriculum = (
                SteeredStream(config.data, stream, config.seed, state.curriculum) if config.data.curriculum else None
            )
            prompt_at = curriculum.__getitem__ if curriculum else stream.__getitem__
            environments = await stack.enter_async_context(open_environments(config, inputs, grader, run.images))
            engines = await stack.enter_async_context(
                WorkerLauncher(config, cluster, inputs.end_tokens, heartbeat, stop).engines()
            )
            await _serve_judge(stack, engines.judge, grader)
            await stop.cancel_on_stop(engines.other_nodes.add_to(environments.workers))
            await engines.models.policy.require_shared(staging.path)
            if checkpoint and checkpoint.weights_path:
                await stop.cancel_on_stop(engines.load(checkpoint.weights_path, state.critic_updates > 0))
            next_step = state.step + state.is_logged
            tracked = TrackedRun(run, config, state.run_id, record.get("sweep"), next_step)
            trackers = stack.enter_context(open_trackers(tracked))
            logger = stack.enter_context(
                contextlib.closing(MetricsLogger(config.logging, staging, inputs, trackers, steps))
            )
            saver = Saver(config, staging, engines.models, cluster.platform.compute_dtype, state, checkpoint)
            health = HealthMonitor(config, state, steps, staging, prompt_at, logger.write_warning)
            health.check_prompts(inputs.train.prompts)
            watch = EpisodeWatch(config, grader.timeout_score, health.warn, health.end, heartbeat)
            batches: BatchSource
            if config.is_supervised:
                batches = SftBatches(stream, config.trainer.prompts_per_step, state.pool)
            else:
                spec = _rollout_spec(config, inputs, prompt_at, environments, steps, watch)
                batches = RolloutPool(replace(spec, curriculum=curriculum), state.pool, engines.replicas, stop)
            reward_model = _reward_model(config, inputs, engines, stop)
            learner = Learner(config, engines.models, prompt_at, reward_model, health)
            validator = Validator(config, inputs, environments, engines.replicas, reward_model, stop, watch)
            devices = cluster.nodes * cluster.devices_per_node
            log.info("Ready at step %d of %d.", state.step, steps)
            loop = Loop(
                config,
                steps,
                devices,
                state,
                inputs.train,
                batches,
                engines.replicas,
                learner,
                validator,
                logger,
                saver,
                health,
                stop,
                heartbeat,
                run.logs / "profiles",
                _has_early_passes(config, cluster),
            )
            stop.describe_wait = lambda: ": ".join(filter(None, (loop.describe_wait(), watch.describe_wait())))
            try:
                async with saving_on_exit(saver, state, stop, engines.models.interrupt), watch.ticking():
                    await loop.run()
            finally:
                log.info("This attempt sampled %d tokens.", engines.replicas.tokens_generated)
            checkpoint = saver.newest
    assert checkpoint is not None
    _export_final_model(config, checkpoint, staging)
    log.info("Finished at step %d. The model is in %s", state.step, run.model)


def _has_early_passes(config: Config, cluster: ClusterSpec) -> bool:
    """Returns whether the learner may run passes on finished groups while the rest of the batch is being generated.

    The learner needs devices of its own for this. These early passes also add up the gradient in the order in which the
    groups finish, which changes the rounding. So they are off in a run that would otherwise be bitwise reproducible.
    """
    is_repeatable = engine_for(config, cluster.platform).resumes_exactly and config.trainer.mode != "async"
    return config.rollout.devices != "shared" and not is_repeatable


def _export_final_model(config: Config, checkpoint: Checkpoint, staging: Staging) -> None:
    """Writes the run's `model/`, unless it already holds an undamaged export of the checkpoint's step."""
    run, model, manifest = staging.run, config.model, checkpoint.manifest
    if run.exported_step() in (None, manifest.step) and (damage := export_damage(run.model, read_all=True)):
        log.warning("The model is damaged, so it is moved to damaged/ and exported again: %s.", damage)
        staging.keep_as_damaged(run.model)
    if run.exported_step() == manifest.step:
        return
    temp_dir = staging.path / run.model.name
    try:
        with writing_to(run.model):
            export_model(_weights_of(checkpoint), temp_dir, manifest.compute_dtype, model.trust_remote_code, model.path)
            finish_export(temp_dir, manifest.step)
            write_model_card(temp_dir, run, manifest.step)
            staging.commit(temp_dir, run.model)
    finally:
        shutil.rmtree(temp_dir, ignore_errors=True)


async def evaluate(config: Config, checkpoint: Checkpoint | None, cluster: ClusterSpec, stop: StopRequest) -> Metrics:
    """Returns the validation metrics of a checkpoint, or of the config's model if there is no checkpoint."""
    if not (names := [*config.validation.sets, *config.validation.loss_sets]):
        raise BadInput("validation.sets: there is nothing to evaluate on; try validation.sets.test.data=FILE")
    if checkpoint and checkpoint.weights_path:
        require_compatible_model(config.model, checkpoint.weights_path)
    run = owning_run(checkpoint.path) if checkpoint else None
    context = DataContext.of(run) if run else DataContext()
    # Episodes store their images in a temporary folder. If an episode can produce images, that folder is made in the
    # working directory, because other nodes may not see this node's /tmp.
    has_images = config.model.vision and (config.episode.has_tools or config.episode.program)
    with tempfile.TemporaryDirectory(prefix=".images-", dir="." if has_images else None) as images:
        opening = _open_evaluator(config, context, cluster, Heartbeat(None), stop, Path(images).absolute())
        async with opening as evaluator:
            return (await evaluator.score(Weights(checkpoint), names, PoolState()))[0]


async def run_evaluation_job(
    config: Config, job: RunFolder, attempt: AttemptFolder, cluster: ClusterSpec, stop: StopRequest
) -> None:
    """Runs the evaluation that is requested in the job's folder, and skips the results that already exist."""
    heartbeat = Heartbeat(attempt.on_this_node.heartbeat_file)
    evaluator = _open_evaluator(config, DataContext.of(job), cluster, heartbeat, stop, job.images)
    await EvaluationJob(config, job, attempt, heartbeat, stop).run(evaluator)


@contextlib.asynccontextmanager
async def _open_evaluator(
    config: Config,
    context: DataContext,
    cluster: ClusterSpec,
    heartbeat: Heartbeat,
    stop: StopRequest,
    image_folder: Path,
) -> AsyncIterator[Evaluator]:
    """Starts the samplers on all the devices, and yields an `Evaluator` that uses them.

    The learner's ranks start too if the config has `validation.loss_sets` or a reward model.
    """
    config = config.model_copy(update={"rollout": config.rollout.model_copy(update={"devices": "shared"})})
    async with contextlib.AsyncExitStack() as stack:
        grader = await stack.enter_async_context(Grader(config.reward))
        context = replace(context, for_training=False)
        inputs = await stop.cancel_on_stop(asyncio.to_thread(load_inputs, config, context=context))
        watch = EpisodeWatch.logging_only(config, grader.timeout_score)
        launcher = WorkerLauncher(config, cluster, inputs.end_tokens, heartbeat, stop, for_training=False)
        environments = await stack.enter_async_context(open_environments(config, inputs, grader, image_folder))
        engines = await stack.enter_async_context(launcher.engines()) if config.evaluates_with_learner else None
        if engines:
            samplers, judge, other_nodes = engines.replicas, engines.judge, engines.other_nodes
        else:
            samplers, judge, other_nodes = await stack.enter_async_context(launcher.samplers())
        await stop.cancel_on_stop(other_nodes.add_to(environments.workers))
        await _serve_judge(stack, judge, grader)

        async def load(weights: Weights) -> None:
            # If `weights.folder` is None, the weights are the starting model's. The learner still holds those, because
            # an evaluation that includes the starting model scores it before any checkpoint.
            if engines and weights.folder:
                await stop.cancel_on_stop(engines.load(weights.folder))

        async def send(weights: Weights) -> None:
            stored = StoredWeights(config, weights.folder, cluster.platform.compute_dtype, heartbeat)
            source = engines.models.policy.send_weights if engines else stored.send
            await stop.cancel_on_stop(samplers.update_weights(weights.step, source))

        reward_model = _reward_model(config, inputs, engines, stop) if engines else None
        validator = Validator(config, inputs, environments, samplers, reward_model, stop, watch)
        yield Evaluator(inputs, validator, watch, load, send, engines.models.policy if engines else None)


async def replay_rollouts(config: Config, file: Path, checkpoint: Checkpoint | None, cluster: ClusterSpec) -> Metrics:
    """Trains the config's model, or a checkpoint, on a file of saved rollouts, and returns the metrics."""
    check_algorithm_source(config.algorithm)
    import_algorithm(config.algorithm)
    tokenizer = load_tokenizer(config.model)
    saved = SavedRollouts.read(file, config, tokenizer, tokenizer.eos_token_id or 0)
    # The file already has the final rewards, and nothing is sampled. So the settings for rewards and samplers are
    # reset.
    rollout = config.rollout.model_copy(update={"devices": "shared", "tensor_parallel": 1})
    config = config.model_copy(update={"reward": RewardConfig(), "rollout": rollout})
    launcher = WorkerLauncher(config, cluster, frozenset(), Heartbeat(None), StopRequest(), with_samplers=False)
    async with launcher.engines() as engines:
        if checkpoint and (weights := checkpoint.weights_path):
            require_compatible_model(config.model, weights)
            await engines.load(weights, with_critic=(weights / CRITIC).is_dir())
        return await replay(config, saved, engines.models)


async def run_doctor(config: Config, run: RunFolder, cluster: ClusterSpec, stop: StopRequest) -> None:
    """Runs the doctor's checks on the job's nodes."""
    await Doctor(WorkerLauncher(config, cluster, frozenset(), Heartbeat(None), stop), run).run_checks()


def export(
    checkpoint: Checkpoint,
    target: Path,
    dtype: str | None,
    trust_remote_code: bool,
    adapter: bool = False,
    critic: bool = False,
) -> None:
    """Writes a checkpoint's model, its LoRA adapter or its critic as a Hugging Face folder.

    The folder is written under a temporary name and then renamed, so `target` never holds a partial export.
    """
    if dtype == INT4:
        require_int4_export(checkpoint.weights_path, not (adapter or critic))
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise BadInput(f"{target} exists; name a new or empty folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".export-", dir=target.parent))
    try:
        weights, temp_dir = _weights_of(checkpoint), scratch / "model"
        log_progress(1, EXPORT_STAGES, "stages", "reading the weights and writing the model")
        with writing_to(target):
            if critic:
                files = critic_files(checkpoint)
                export_critic(weights, files, temp_dir, dtype or checkpoint.manifest.compute_dtype, trust_remote_code)
            elif adapter:
                export_adapter(weights, temp_dir, dtype or "float32")
            else:
                floats = checkpoint.manifest.compute_dtype if dtype in (None, INT4) else str(dtype)
                export_model(weights, temp_dir, floats, trust_remote_code, as_int4=dtype == INT4)
            log_progress(2, EXPORT_STAGES, "stages", "computing the files' checksums")
            finish_export(temp_dir, checkpoint.manifest.step)
            if run := owning_run(checkpoint.path):
                part = "critic" if critic else "adapter" if adapter else "model"
                write_model_card(temp_dir, run, checkpoint.manifest.step, part)
        temp_dir.rename(target)
        log_progress(EXPORT_STAGES, EXPORT_STAGES, "stages", "done")
    finally:
        shutil.rmtree(scratch)


def _weights_of(checkpoint: Checkpoint) -> Path:
    if checkpoint.weights_path is None:
        raise BadInput(f"{checkpoint.path} was saved before the first update, so it has no trained weights")
    return checkpoint.weights_path


def _reward_model(config: Config, inputs: Inputs, engines: Engines, stop: StopRequest) -> RewardModel | None:
    engine_group = engines.models.reward_model
    return RewardModel(config, engine_group, inputs.answer_text, inputs.date, stop) if engine_group else None


async def _serve_judge(stack: contextlib.AsyncExitStack, judge: ServedJudge | None, grader: Grader) -> None:
    if judge:
        grader.judge = await stack.enter_async_context(judge.serving())


def _rollout_spec(
    config: Config,
    inputs: Inputs,
    prompt_at: Callable[[int], Prompt],
    environments: Environments,
    steps: int,
    watch: EpisodeWatch,
) -> RolloutSpec:
    rollout, algorithm, logged = config.rollout, config.algorithm, config.logging.rollouts_per_step
    sampling = Sampling(
        rollout.max_response_tokens, rollout.temperature, max_turn_tokens=config.episode.max_turn_tokens
    )
    with_greedy, files = advantage_spec(algorithm.advantage).needs_greedy, config.data.train_files

    def request_at(group_id: int) -> GroupRequest:
        prompt, seed = prompt_at(group_id), derive_seed(config.seed, group_id)
        place = row_place(prompt.row, files, inputs.train.rows_by_file)
        return GroupRequest(prompt, sampling, rollout.samples_per_prompt, seed, with_greedy, place)

    logged_groups = math.inf if logged == "all" else logged / rollout.samples_per_prompt
    return RolloutSpec(
        request_at,
        environments.training,
        config.trainer.prompts_per_step,
        steps,
        StalenessPolicy.of(config),
        algorithm.max_filtered_batches if config.filters_groups else None,
        watch,
        find_filter(config),
        logged_groups if config.logging.filtered_groups else 0,
        environments.group_scoring,
    )
