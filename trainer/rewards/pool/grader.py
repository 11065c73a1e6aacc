"""Scores responses with the reward functions, which run in worker processes, and decides what a failed call means.

- A call that raises an exception is retried up to `reward.retries` times, with backoff. Then RewardError is raised.
- If a call exceeds the time or memory limit, the response gets `reward.timeout_score`. An async call first gets one
  more try:
  - If the worker cancelled the call at the time limit, the second try shares a worker with other calls, as usual.
  - If the worker was blocked or out of memory, the second try runs alone, since another call may have been the cause.

All functions share one set of workers. A function that connects to a network service also gets extra workers of its
own, so that many of its calls can wait for the service at once.
"""

from __future__ import annotations

import asyncio
import itertools
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from trainer.config.schema import RewardConfig
from trainer.errors import RewardError
from trainer.rewards.judge_client import Judge
from trainer.rewards.math.options import MathOptions
from trainer.rewards.pool.protocol import (
    TERM_PREFIX,
    Call,
    Failure,
    Outcome,
    OverLimit,
    UsesService,
    config_key,
    functions_by_key,
    grading_keys,
)
from trainer.rewards.pool.slots import Job, Slots
from trainer.rewards.total import add_function_score, add_term
from trainer.score import CODE, MATH, NO_REWARD, Score
from trainer.seeds import derive_seed
from trainer.system.episode_clock import current_clock
from trainer.types import Prompt

MAX_DEFAULT_WORKERS = 16
MAX_SERVICE_WORKERS, SERVICE_BYTES = 32, 2 * 2**30
"""The limits on the extra workers of a function that uses a service: their number, and their total memory."""
FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS = 1.0, 60.0
CODE_SECONDS = 3600.0
"""The time that the `code` reward gets on top of `reward.timeout_seconds`. That reward has its own limit per test."""

log = logging.getLogger(__name__)


def worker_count(config: RewardConfig) -> int:
    """Returns `reward.workers` if it is set, or else half of the usable cores but at most `MAX_DEFAULT_WORKERS`."""
    return config.workers or max(1, min(MAX_DEFAULT_WORKERS, len(os.sched_getaffinity(0)) // 2))


class Text(NamedTuple):
    """The two forms of a response's text."""

    plain: str
    """The text that user code gets. It has special tokens only with `reward.special_tokens`."""
    tagged: str
    """The text that the built-in functions get.

    The model's thinking is always between `<think>` and `</think>`. This holds even if the model marks its thinking
    with special tokens, or if the opening tag was in the prompt.
    """


class Grader:
    """The grading processes, used as an async context manager. Entering waits until the shared workers have started."""

    def __init__(self, config: RewardConfig) -> None:
        self.judge = Judge()
        """The client that the functions get. It is replaced once the judge is being served."""
        self._config = config
        self._functions = functions_by_key(config)
        self._numbers = itertools.count()
        self._shared = Slots(self._functions, config.memory_gb, self._add_service)
        self._services: dict[str, tuple[Slots, int]] = {}
        """For each function that uses a service, by config key: its own workers, and their maximum number."""
        self._unavailable_reason: str | None = "the grader has not been started"
        """Why `grade` can't accept calls, or None while it can."""
        self._warned: set[str] = set()

    async def __aenter__(self) -> Grader:
        self._unavailable_reason = None
        try:
            await self._shared.start(worker_count(self._config))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._unavailable_reason = "the grader has been closed"
        await asyncio.gather(self._shared.close(), *(slots.close() for slots, _ in self._services.values()))

    @property
    def scores_groups(self) -> bool:
        """Whether any function scores a whole group, so that `grade_group` must follow `grade`."""
        return any(traits.scores_group for traits in self._shared.traits.values())

    async def grade(self, response: str | Text, prompt: Prompt) -> Score:
        """Scores one response with every function that takes a single response. Raises RewardError if a function fails.

        If the caller is cancelled while a call is still queued, that call never runs.
        """
        texts = [Text(response, response) if isinstance(response, str) else response]
        (score,) = await self._add_scores([Score(0.0)], texts, prompt, as_group=False)
        current_clock().timeouts.append(score.timed_out)
        return score

    async def grade_group(self, scores: Sequence[Score], responses: Sequence[Text], prompt: Prompt) -> Sequence[Score]:
        """Runs the functions that score a whole group, and returns `scores` with their results added."""
        return await self._add_scores(scores, responses, prompt, as_group=True)

    def timeout_score(self, prompt: Prompt) -> Score:
        """Returns the score that a response to `prompt` gets if it can't be graded in time."""
        return self._timeout_score(config_key(self._config, prompt.data_source))

    async def _add_scores(
        self, scores: Sequence[Score], texts: Sequence[Text], prompt: Prompt, as_group: bool
    ) -> Sequence[Score]:
        if self._unavailable_reason:
            raise RewardError(self._unavailable_reason)
        keys = grading_keys(self._config, prompt.data_source)
        for key in keys:
            if self._shared.traits[key].scores_group != as_group or self._functions[key].function == NO_REWARD:
                continue
            results = zip(scores, await self._scores(key, texts, prompt), strict=True)
            if (name := key.removeprefix(TERM_PREFIX)) != key:
                scores = [add_term(score, name, result, self._config.terms[name].weight) for score, result in results]
            elif as_group or len(keys) > 1:
                scores = [add_function_score(score, result, has_terms=len(keys) > 1) for score, result in results]
            else:
                scores = [result for _, result in results]
        return scores

    async def _scores(self, key: str, texts: Sequence[Text], prompt: Prompt) -> Sequence[Score]:
        """Calls one function until it gives a result, and returns a score for each text."""
        responses = tuple(
            text.tagged if self._functions[key].function in (MATH, CODE) else text.plain for text in texts
        )
        response = responses if self._shared.traits[key].scores_group else responses[0]
        row = (prompt.ground_truth, prompt.data_source, dict(prompt.extra_info))
        call = Call(
            next(self._numbers),
            key,
            prompt.row,
            response,
            *row,
            messages=prompt.messages,
            judge=self.judge,
            images=prompt.image_refs,
        )
        with current_clock().paused():
            outcome = await self._outcome(call)
            for retry in range(self._config.retries):
                if not (isinstance(outcome, Failure) and outcome.is_exception):
                    break
                self._warn_once(
                    "retry", f"{outcome.message.splitlines()[0]}. It is tried again, up to reward.retries times."
                )
                # Jitter of up to 25% keeps calls that failed together from all being retried at the same moment.
                spread = 1 + derive_seed(call.number, retry) / 2**65
                await asyncio.sleep(min(FIRST_RETRY_SECONDS * 2 ** min(retry, 10), MAX_RETRY_SECONDS) * spread)
                outcome = await self._outcome(call)
        if isinstance(outcome, Failure):
            raise RewardError(outcome.message)
        if isinstance(outcome, OverLimit):
            self._warn_of_limit(call, outcome)
            return [replace(self._timeout_score(key), over_memory=outcome.is_memory)] * len(texts)
        return outcome if isinstance(outcome, tuple) else [outcome]

    async def _outcome(self, call: Call) -> Outcome:
        outcome = await self._run(call, needs_whole_worker=False)
        if isinstance(outcome, OverLimit) and self._shared.traits[call.key].is_async:
            return await self._run(call, needs_whole_worker=not outcome.was_cancelled)
        return outcome

    async def _run(self, call: Call, needs_whole_worker: bool) -> Outcome:
        if self._unavailable_reason:
            raise RewardError(self._unavailable_reason)
        outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        # A worker tells its calls apart by their numbers, so each try gets a new one.
        renumbered = replace(call, number=next(self._numbers))
        self._submit(
            Job(call.number, renumbered, self._limit_seconds(call), outcome, current_clock(), needs_whole_worker)
        )
        return await outcome

    def _submit(self, job: Job) -> None:
        key = job.call.key
        occupies_worker = job.needs_whole_worker or not self._shared.traits[key].is_async
        slots, max_workers = self._services[key] if occupies_worker and key in self._services else (self._shared, 0)
        slots.submit(job, max_workers)

    def _add_service(self, message: UsesService) -> None:
        """Sets up separate workers for a function that has connected to a network service.

        Nothing is set up if `reward.workers` is set, or if the limits allow no more workers than the shared set has.
        """
        count = min(MAX_SERVICE_WORKERS, SERVICE_BYTES // max(message.memory_bytes, 1))
        if self._config.workers or message.key in self._services or count <= worker_count(self._config):
            return
        slots = Slots({message.key: self._functions[message.key]}, self._config.memory_gb, lambda message: None)
        self._services[message.key] = slots, count
        for job in self._shared.take_queued():
            if not job.outcome.done():
                self._submit(job)

    def _limit_seconds(self, call: Call) -> float:
        seconds = self._config.timeout_seconds * (1 if isinstance(call.response, str) else len(call.response))
        if self._shared.traits[call.key].takes_judge:
            return seconds + self._config.judge.timeout_seconds
        return seconds + CODE_SECONDS * (self._functions[call.key].function == CODE)

    def _warn_of_limit(self, call: Call, outcome: OverLimit) -> None:
        problem, limit, key = "ran out of memory", f"{self._config.memory_gb:g} GB", "reward.memory_gb"
        if not outcome.is_memory:
            problem, limit, key = "took too long", f"{self._limit_seconds(call):g} s", "reward.timeout_seconds"
        self._warn_once(
            key,
            f"The reward {self._functions[call.key].function} {problem} on row {call.row}, so that response gets "
            f"reward.timeout_score. Later cases are not logged. If the function needs more than {limit}, raise {key}.",
        )

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("%s", message)

    def _timeout_score(self, key: str) -> Score:
        spec, configured = self._functions[key], self._config.timeout_score
        if spec.function != MATH:
            return Score(0.0 if configured is None else configured, timed_out=True)
        wrong_score = MathOptions.from_kwargs(spec.kwargs, key).wrong_score
        return Score(wrong_score if configured is None else configured, {"acc": 0.0}, timed_out=True)
