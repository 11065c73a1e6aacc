"""Runs an evaluation job: scores each requested checkpoint on each validation set, skipping results already stored.

The results go into the `evals/` folder of the evaluated run. The job's own folder gets a `metrics.jsonl` and sample
responses, as a training run's folder does, because the trackers read those files.
"""

import asyncio
import contextlib
import json
import logging
import shutil
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from trainer.checkpoint.compatibility import require_compatible_model
from trainer.checkpoint.selection import Weights
from trainer.checkpoint.staging import Staging
from trainer.checkpoint.store import Checkpoint
from trainer.config import Config
from trainer.errors import Stopped
from trainer.evaluation.evaluator import Evaluator
from trainer.evaluation.following import follow_run
from trainer.evaluation.partial import PartialEvaluation
from trainer.metrics.logger import MetricsLogger
from trainer.metrics.responses import describe_response
from trainer.metrics.trackers import TrackedRun, open_trackers
from trainer.run.evaluations import RESPONSES, SCORES, Request, Result, rename_set, result_folder
from trainer.run.folder import AttemptFolder, RunFolder
from trainer.run.history import read_metrics
from trainer.run.identity import digest
from trainer.run.progress import log_progress
from trainer.state import Metrics, PoolState
from trainer.system.disk import writing_to
from trainer.system.files import write_file, write_json
from trainer.system.stop import Heartbeat, StopRequest
from trainer.types import Group

PROGRESS_SECONDS = 15.0
SAVE_SECONDS = 120.0
"""How often the finished responses are saved, which limits what is lost if the job is killed without warning."""

log = logging.getLogger(__name__)


class EvaluationJob:
    def __init__(
        self, config: Config, job: RunFolder, attempt: AttemptFolder, heartbeat: Heartbeat, stop: StopRequest
    ) -> None:
        self._config, self._job, self._attempt, self._heartbeat, self._stop = config, job, attempt, heartbeat, stop
        self._request = Request.read(job)
        self._run = RunFolder(Path(self._request.run))
        self._requested = [Weights(Checkpoint.open(Path(path)) if path else None) for path in self._request.checkpoints]

    async def run(self, opening: contextlib.AbstractAsyncContextManager[Evaluator]) -> None:
        """Runs the evaluations.

        Entering the context manager `opening` starts the samplers, so it is entered only if a result is missing.
        """
        async with contextlib.AsyncExitStack() as stack:
            started: tuple[Evaluator, MetricsLogger] | None = None
            async for weights in self._work():
                if names := weights.missing_sets(self._run, self._request.sets):
                    await self._stop.cancel_on_stop(asyncio.to_thread(self._verify, weights))
                    if started is None:
                        evaluator = await stack.enter_async_context(opening)
                        started = evaluator, self._open_logger(stack, evaluator)
                    await self._evaluate(*started, weights, names)
                write_json(self._job.path / SCORES, dict(sorted(self._scores(weights).items())))
        shutil.rmtree(self._job.held_checkpoints, ignore_errors=True)
        if (self._job.path / SCORES).exists():
            print((self._job.path / SCORES).read_text(), end="")

    async def _work(self) -> AsyncIterator[Weights]:
        for weights in self._requested:
            yield weights
        if first := self._request.follows_attempt:
            options = self._config.validation
            async for weights in follow_run(self._run, first, options, self._attempt, self._heartbeat, self._stop):
                yield weights

    def _verify(self, weights: Weights) -> None:
        if weights.checkpoint and weights.folder:
            weights.checkpoint.require_intact_weights()
            require_compatible_model(self._config.model, weights.folder)

    def _open_logger(self, stack: contextlib.AsyncExitStack, evaluator: Evaluator) -> MetricsLogger:
        """Opens the job's logs and trackers. In wandb, the evaluations of one run form a group."""
        record, run_name = self._job.read_record(), self._run.path.name
        next_step = max((step + 1 for step, _ in read_metrics(self._job)), default=0)
        name = f"{run_name}/{self._job.path.name}"
        tracked = TrackedRun(self._job, self._config, record["id"], f"{run_name}/evals", next_step, name)
        trackers = stack.enter_context(open_trackers(tracked))
        steps = self._run.read_record().get("steps") or 0
        logger = MetricsLogger(self._config.logging, Staging(self._job), evaluator.inputs, trackers, steps)
        return stack.enter_context(contextlib.closing(logger))

    async def _evaluate(self, evaluator: Evaluator, logger: MetricsLogger, weights: Weights, names: list[str]) -> None:
        sets = self._request.sets
        key = digest([weights.digest, [(name, sets[name].settings) for name in names]])
        partial = PartialEvaluation(self._run.evals / weights.name / f".partial-{key}.zip")
        state = partial.read()
        saved = _count(state)
        if saved != (0, 0):
            log.info("Resuming step %d from %d finished responses and %d sampled tokens.", weights.step, *saved)
        self._stop.describe_wait = lambda: evaluator.watch.describe_wait() or f"the responses of step {weights.step}"
        self._log_progress(evaluator, weights, names, saved[0])
        watching = asyncio.create_task(self._watch(evaluator, weights, names, state, partial))
        try:
            metrics, groups = await evaluator.score(weights, names, state)
        except Exception as error:
            if _count(state) > saved:
                partial.write(partial.encode(state))
                log.info("Saved %d finished responses and %d sampled tokens.", *_count(state))
                # This save counts as progress only after a requested stop. Otherwise a job that sampled a few tokens
                # before each crash would be requeued again and again.
                if isinstance(error, Stopped):
                    self._attempt.progress_file.touch()
            raise
        finally:
            watching.cancel()
        # The job's logs are written before the results. If the attempt is killed between the two, the next attempt
        # evaluates the step again. If the results came first, the next attempt would skip the step, and the logs would
        # never get it.
        logger.write_validation(weights.step, groups, scores := evaluator.validator.prompt_scores(groups))
        labelled = {name: rename_set(metrics, name, sets[name].label) for name in names}
        logger.write_step(weights.step, {key: value for own in labelled.values() for key, value in own.items()})
        for name, own in labelled.items():
            result = Result(weights.step, sets[name].label, weights.digest, sets[name].settings, own, scores.get(name))
            await asyncio.to_thread(self._write_result, evaluator, weights, name, result, groups.get(name, ()))
        partial.file.unlink(missing_ok=True)
        self._attempt.progress_file.touch()
        self._log_progress(evaluator, weights, (), 0)

    def _write_result(
        self, evaluator: Evaluator, weights: Weights, name: str, result: Result, groups: Sequence[Group]
    ) -> None:
        folder, inputs = result_folder(self._run, weights.name, result.set), evaluator.inputs
        lines = [
            {"set": result.set, **describe_response(inputs, inputs.validation[name], group.row, trajectory)}
            for group in groups
            for trajectory in group.trajectories
        ]
        with writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if lines:
                write_file(folder / RESPONSES, "".join(json.dumps(line, default=str) + "\n" for line in lines))
            result.write(folder)

    async def _watch(
        self, evaluator: Evaluator, weights: Weights, names: list[str], state: PoolState, partial: PartialEvaluation
    ) -> None:
        """Logs the progress and saves the finished responses, for as long as the weights are being scored."""
        logged, saved, saved_at = _count(state)[0], _count(state)[0], time.monotonic()
        while True:
            await asyncio.sleep(PROGRESS_SECONDS)
            if (done := _count(state)[0]) > logged:
                self._log_progress(evaluator, weights, names, logged := done)
            if done > saved and time.monotonic() - saved_at > SAVE_SECONDS:
                await asyncio.to_thread(partial.write, partial.encode(state))
                self._attempt.progress_file.touch()
                saved, saved_at = done, time.monotonic()

    def _log_progress(self, evaluator: Evaluator, weights: Weights, missing: Sequence[str], finished: int) -> None:
        """Logs how many of the job's responses are done.

        A validation job doesn't know its checkpoints in advance, so it counts only the responses of the current one.
        `missing` names the sets that are still being scored, and `finished` counts their finished responses.
        """
        sizes = {
            name: len(evaluator.inputs.validation[name].prompts) * held_out.samples_per_prompt
            for name, held_out in self._config.validation.sets.items()
        } | {name: len(data.prompts) for name, data in evaluator.inputs.loss_sets.items()}
        each, names = sum(sizes.values()), [other.name for other in self._requested] or [weights.name]
        done = each * (names.index(weights.name) + 1) - sum(sizes[name] for name in missing) + finished
        log_progress(done, each * len(names), "responses", f"at step {weights.step}")

    def _scores(self, weights: Weights) -> Metrics:
        """Returns the metrics of all the requested sets, under the names that the user gave the sets."""
        scores: Metrics = {}
        for name, entry in self._request.sets.items():
            if result := Result.read(result_folder(self._run, weights.name, entry.label)):
                scores |= rename_set(result.metrics, entry.label, name)
        return scores


def _count(state: PoolState) -> tuple[int, int]:
    """Returns the number of scored responses, and the number of tokens in all responses."""
    responses = [response for group in (*state.accepted, *state.in_flight) for response in group.trajectories]
    return sum(response.score is not None for response in responses), sum(r.response_length for r in responses)
