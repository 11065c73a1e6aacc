"""The training loop, which is the same for every mode and algorithm.

Each step generates a batch, trains on it, sends the new weights to the samplers, and then validates, logs and saves.
`trainer.mode` decides how far the `RolloutPool` generates ahead of training. docs/step.md follows one step through the
code.

A stop can interrupt the loop at any `await`. `TrainState` is up to date at every `await`, so a restarted run enters the
loop at the top and skips the work that the state records as done.
"""

import asyncio
import contextlib
from dataclasses import dataclass
from pathlib import Path

from trainer.checkpoint.on_exit import SAVED_EXITS
from trainer.checkpoint.saver import Saver
from trainer.config import Config
from trainer.data import PromptSet
from trainer.errors import NonFiniteLogProbs, Stopped, Unhealthy
from trainer.health.monitor import HealthMonitor
from trainer.learner.learner import Learner, plan_batch
from trainer.metrics.logger import MetricsLogger
from trainer.metrics.step import batch_metrics, source_metrics, speed_metrics
from trainer.rollout.batch_source import BatchSource
from trainer.rollout.sampler_group import SamplerGroup
from trainer.run.folder import step_name
from trainer.state import Batch, Metrics, PoolState, TrainState
from trainer.system.stop import Heartbeat, StopRequest
from trainer.validation import Validator


@dataclass(frozen=True)
class Loop:
    """Runs the training steps on the controller, from `state.step` up to `steps`."""

    config: Config
    steps: int
    devices: int
    state: TrainState
    data: PromptSet
    batches: BatchSource
    samplers: SamplerGroup
    learner: Learner
    validator: Validator
    logger: MetricsLogger
    saver: Saver
    health: HealthMonitor
    stop: StopRequest
    heartbeat: Heartbeat
    profiles_folder: Path
    has_early_passes: bool = False
    """Whether the learner starts on a batch's finished groups while it waits for the others."""

    async def run(self) -> None:
        """Trains until the last step, a stop or an error.

        After an exception in `SAVED_EXITS`, such as a stop, the caller saves a checkpoint. So this method first
        collects the unfinished responses from the samplers, for that checkpoint, and then re-raises the exception.
        """
        try:
            await self._train()
        except SAVED_EXITS as error:
            # If the supervisor stopped the run because it had stalled, this heartbeat tells the supervisor that a save
            # is under way and worth waiting for.
            self.heartbeat.beat()
            await self.batches.halt()
            if isinstance(error, NonFiniteLogProbs):
                self.health.check_sampler_failure(error)
            raise
        finally:
            await self.batches.abandon()

    def describe_wait(self) -> str:
        """Returns what the loop is waiting for, as a phrase for the message that reports a stalled run."""
        if not self.state.is_logged:
            return f"the weight update or the validation of step {self.state.step}"
        return f"the {'learner' if self.state.batch else 'responses'} in step {self.state.step + 1}"

    async def _train(self) -> None:
        state = self.state
        if not state.is_logged:
            await self._log_and_save(await self._validate_if_due())
        while state.step < self.steps or state.batch:
            async with self._profile_if_due():
                with state.timing("step"):
                    batch = state.batch or await self._generate()
                    await self._sleep_colocated_samplers()
                self.saver.remember_fallback(state)
                with state.timing("step"):
                    await self.learner.train(batch, state)
                    await self._advance_step(batch)
            await self._log_and_save(await self._validate_if_due())

    async def _generate(self) -> Batch:
        state = self.state
        self.stop.check()
        if self.batches.uses_samplers:
            await self._update_sampler_weights()
        early = self.learner.early_passes
        async with (
            early.running(self.batches.finished_groups, state) if self.has_early_passes else contextlib.nullcontext()
        ):
            with state.timing("gen"):
                groups, metrics = await self.batches.next_batch()
            # Leaving this block waits for the last early pass, and a stop may interrupt that wait. So the batch is put
            # in the state inside the block.
            batch = plan_batch(groups, self.config, state.critic_steps)
            batch.filtered_groups = list(self.batches.filtered_groups)
            try:
                self.health.check_batch(batch)
            except Unhealthy:
                # Every response timed out instead of being graded. The pool is rewound to the batch's first group, so
                # that a resumed run generates this batch again.
                state.pool = PoolState(groups[0].group_id)
                raise
            state.batch = batch
            state.metrics |= metrics
        return batch

    async def _sleep_colocated_samplers(self) -> None:
        if self.samplers.colocated:
            await self._drain()
            await self.samplers.sleep()

    async def _advance_step(self, batch: Batch) -> None:
        """Counts the step as trained, and sends the new weights while a thread writes the step's rollouts."""
        state = self.state
        state.step, state.batch, state.is_logged = state.step + 1, None, False
        state.metrics["training/global_step"] = state.step
        state.metrics["perf/max_memory_allocated_gb"] = await self.learner.models.release_memory() / 2**30
        writing = asyncio.create_task(asyncio.to_thread(self._write_rollouts, state.step, batch))
        try:
            # A stop request only skips the weight update here, so that the step's metrics can still be logged.
            with contextlib.suppress(Stopped):
                if state.step < self.steps and self.batches.uses_samplers:
                    await self._update_sampler_weights()
        finally:
            state.metrics.update(await writing)
            state.metrics |= self.health.observe_step(batch)

    def _write_rollouts(self, step: int, batch: Batch) -> Metrics:
        """Writes the step's responses to the run's folder, and returns the batch's metrics."""
        self.logger.write_rollouts(step, batch)
        return batch_metrics(batch) | source_metrics(self.data.by_source(batch.groups))

    async def _update_sampler_weights(self) -> None:
        self.stop.check()
        if self.samplers.version != self.state.step:
            await self._drain()
            with self.state.timing("update_weights"):
                await self.samplers.update_weights(self.state.step, self.learner.models.policy.send_weights)

    async def _drain(self) -> None:
        with self.state.timing("gen"):
            await self.batches.drain()

    async def _validate_if_due(self) -> Metrics:
        """Validates before the first step, after the last, and every `validation.every_steps` in between."""
        step, options = self.state.step, self.config.validation
        if not options.is_due(step, self.steps):
            return {}
        metrics: Metrics = {}
        if options.loss_sets:
            await self.samplers.sleep()
            with self.state.timing("testing"):
                metrics |= await self.validator.held_out_losses(self.learner.models.policy)
        if options.has_inline_sets:
            await self._update_sampler_weights()
            with self.state.timing("testing"):
                groups_by_set = await self.validator.run(self.state.validation)
            self.logger.write_validation(step, groups_by_set, self.validator.prompt_scores(groups_by_set))
            metrics |= self.validator.metrics(groups_by_set)
        return metrics

    async def _log_and_save(self, validation: Metrics) -> None:
        """Writes the step's line of metrics, including those of `validation`, and saves a checkpoint if one is due."""
        state = self.state
        self.health.observe_validation(validation)
        line = state.metrics | validation | (speed_metrics(state.metrics, self.devices) if state.step else {})
        state.metrics, state.validation, state.is_logged = {}, PoolState(), True
        # The samplers start on the next batch now, so logging and saving count toward the next step's time.
        if state.step < self.steps and self.samplers.version == state.step and self.stop.time is None:
            self.batches.resume()
        with state.timing("step"):
            if state.step or validation:
                await asyncio.to_thread(self.logger.write_step, state.step, line)
            with state.timing("save_checkpoint"):
                scores = {key: value for key, value in validation.items() if key.startswith("val-core/")}
                await self.saver.save_if_due(state, scores)

    def _profile_if_due(self) -> contextlib.AbstractAsyncContextManager[None]:
        step = self.state.step + 1
        if step not in self.config.trainer.profile_steps:
            return contextlib.nullcontext()
        return self.learner.models.policy.profiling(self.profiles_folder / step_name(step))
