"""Runs a user's environment or agent in a worker, answers the code's requests, and turns the outcome into a score."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from trainer.data.multi_turn import MultiTurnTemplate
from trainer.endpoint.chat import ApiError, ChatReply, ChatRequest
from trainer.endpoint.server import Endpoint
from trainer.envs.agents.calls import AT_TURN_LIMIT, CONTEXT_FULL, AgentCalls, AgentSettings
from trainer.envs.base import Generate, Policy
from trainer.envs.conversation import Conversation
from trainer.envs.episode import Outcome
from trainer.envs.grading import Grading, quoting
from trainer.envs.workers.channel import WorkerLost
from trainer.envs.workers.pool import Worker, WorkerPool
from trainer.errors import Misuse, RewardError
from trainer.image_refs import ImageRef
from trainer.rewards.pool.grader import Text
from trainer.score import Score
from trainer.system.episode_clock import current_clock
from trainer.types import Prompt, Trajectory, branch_paths

FAILED, BRANCHES = "failed", "branches"
"""Keys of an episode's `episode_stats`."""
MODEL_NAME = "policy"

log = logging.getLogger(__name__)


@dataclass
class CustomEnvironment:
    """The `Environment` for `episode.environment`, `episode.script` and `episode.command`."""

    settings: AgentSettings
    multi_turn: MultiTurnTemplate
    grading: Grading
    pool: WorkerPool
    endpoint_at: Callable[[str], Awaitable[Endpoint]]
    """Given one of the controller's addresses, returns the OpenAI-compatible endpoint that listens there."""
    needs_private_workers: bool
    """Whether each episode gets a process of its own. See `envs/workers` for shared and private workers."""

    async def __call__(self, prompt: Prompt, generate: Generate) -> Trajectory:
        start = Trajectory.of(prompt)
        if not self.needs_private_workers:
            run, worker = _Run(self, prompt, generate, start), await self.pool.shared()
            try:
                outcome = await run.play(worker, None)
                if not outcome.needs_endpoint:
                    return await run.finish(outcome)
                self.needs_private_workers = True
            except WorkerLost:
                problem = (
                    f"A shared worker {await worker.describe_end()}. Each of its episodes reruns in its own process."
                )
                self.settings.report_once("shared worker", problem)
                # A function that blocked one shared worker would also block its replacement.
                self.needs_private_workers |= worker.was_blocked
            # The episode runs again in a private worker, so its clock is reset to zero.
            current_clock().discount(math.inf)
            start = run.conversation.trajectory
        async with self.pool.private() as worker:
            run, endpoint = _Run(self, prompt, generate, start), await self.endpoint_at(worker.node.host)
            try:
                outcome = await run.play(worker, endpoint)
            except WorkerLost:
                return await run.fail(f"its process {await worker.describe_end()}", is_death=True)
        return await run.finish(outcome)

    def can_resume(self, prompt: Prompt) -> bool:
        """Returns True, because every episode can resume.

        The user's function starts again, and gets the model's saved answers for as long as it repeats its earlier
        requests.
        """
        return True


class _Run:
    """One execution of the user's function or command for an episode.

    Create this object inside the episode's asyncio task, because it takes the `EpisodeClock` from that task.
    """

    def __init__(self, environment: CustomEnvironment, prompt: Prompt, generate: Generate, start: Trajectory) -> None:
        self.clock, self._context = current_clock(), contextvars.copy_context()
        self._settings, self._grading = environment.settings, environment.grading
        self._prompt, self._generate, self._number = prompt, generate, next(environment.pool.numbers)
        self._subject = f"environment {self._settings.options.program} failed on row {prompt.row}"
        max_turns = self._settings.options.max_turns
        self.conversation = Conversation(max_turns, environment.multi_turn, self._grading, generate, start)
        self._calls: AgentCalls | None = None
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Receives a stop request or an error in Baton itself, for `play` to raise.

        Neither is passed to the user's code, because that code might catch the exception.
        """

    async def play(self, worker: Worker, endpoint: Endpoint | None) -> Outcome:
        """Runs the episode in `worker` until the user's code ends. Only a private worker is given an `endpoint`."""
        row = replace(self._prompt, token_ids=self._prompt.token_ids[:0])
        with contextlib.ExitStack() as stack:
            access = stack.enter_context(endpoint.serving(MODEL_NAME, self._answer)) if endpoint else None
            worker.episodes[self._number] = self
            stack.callback(worker.episodes.pop, self._number)
            stack.callback(lambda: self._calls.close() if self._calls else None)
            running = asyncio.ensure_future(worker.channel.call("run_episode", self._number, row, access))
            stack.callback(running.cancel)
            await asyncio.wait([running, self._failure], return_when=asyncio.FIRST_COMPLETED)
            if self._failure.done():
                self._failure.result()
            outcome: Outcome = running.result()
        return outcome

    async def serve(self, name: str, value: Any) -> Any:
        """Answers the worker's call of `Episode.ask` or `Episode.grade`. The work uses this episode's clock."""
        try:
            return await self._context.run(
                asyncio.create_task, self._ask(*value) if name == "ask" else self._grade(value)
            )
        except Misuse:
            raise
        except Exception as error:  # noqa: BLE001 (`play` raises it)
            if not self._failure.done():
                self._failure.set_exception(error)
        # This waits forever, so that the user's code never sees the error. The episode is about to be cancelled.
        return await asyncio.get_running_loop().create_future()

    async def finish(self, outcome: Outcome) -> Trajectory:
        """Returns the episode's scored trajectory. Raises RewardError if the user's code has a bug."""
        is_agent = self._calls is not None and self._calls.has_answered
        if outcome.error and outcome.is_bad_result:
            raise RewardError(f"{self._subject}: {outcome.error}")
        if outcome.error:
            return await self.fail(outcome.error, is_death=False)
        if outcome.answer is not None and not is_agent:
            raise RewardError(
                f"{self._subject}: it returned {outcome.answer!r:.80} and not a finite number or a dict with `score`"
            )
        if not (is_agent or self.conversation.turns):
            if self._hit_limit:
                return await self.fail("its first request didn't fit the context", is_death=False)
            advice = "call `await episode.ask()`, or the model at `episode.base_url`"
            raise RewardError(f"{self._subject}: it returned before the model had a turn; {advice}")
        trajectory, score = self._trajectory(), outcome.score
        if score is None:
            text = (
                self._grading.graded_text(trajectory, False)
                if outcome.answer is None
                else self._quoting(outcome.answer)
            )
            score = await self._grading.grade(text, self._prompt, trajectory.turn_count)
        return replace(trajectory, score=score)

    async def fail(self, error: str, is_death: bool) -> Trajectory:
        """Scores an episode that failed, or raises RewardError if the failure must end the attempt.

        `is_death` is true if the episode's process died, and false if the user's code ended with an error.

        The episode gets `reward.timeout_score` if its process died, or if an agent failed after the model had answered
        it, since the answer may be the cause. Any other error counts as a bug, and raises RewardError. That includes
        every error in a function that uses `ask`. With `episode.on_failure=stop`, every failure raises RewardError.

        An agent normally gives up with an error when the endpoint refuses a later request at the turn limit or the
        context limit. Such an episode gets the same score, but doesn't count as a failure.
        """
        is_agent = self._calls is not None and self._calls.has_answered
        if self._hit_limit and not is_agent:
            error = f"its first request doesn't fit the context; raise data.max_prompt_tokens\n{error}"
        is_at_limit = is_agent and self._hit_limit and not is_death
        if not is_at_limit and (self._settings.options.on_failure == "stop" or not (is_agent or is_death)):
            raise RewardError(f"{self._subject}: {error}")
        score = self._grading.timeout_score(self._prompt)
        if is_at_limit:
            return replace(self._trajectory(), score=replace(score, timed_out=False), finish="length")
        note = "It gets reward.timeout_score. Later failures are counted in episode/failed, and not logged"
        self._settings.report_once(FAILED, f"The {self._subject}. {note}:\n{error.rstrip()}")
        if is_agent or self.conversation.turns:
            trajectory = self._trajectory()
        else:
            # The model has had no turn. A response is sampled anyway, because a group needs one from each episode.
            trajectory = await self._generate(Trajectory.of(self._prompt))
        return replace(trajectory, score=score, episode_stats={**(trajectory.episode_stats or {}), FAILED: 1.0})

    @property
    def _hit_limit(self) -> bool:
        return self._calls is not None and bool(self._calls.stats[AT_TURN_LIMIT] or self._calls.stats[CONTEXT_FULL])

    def _trajectory(self) -> Trajectory:
        if self._calls is None or not self._calls.has_answered:
            stats = {AT_TURN_LIMIT: float(self.conversation.hit_turn_limit)}
            return replace(self.conversation.trajectory_so_far(), episode_stats=stats)
        trajectory = self._calls.trajectory.as_finished_calls()
        counts = {**self._calls.stats, BRANCHES: len(branch_paths(trajectory.calls))}
        return replace(trajectory, episode_stats={name: float(count) for name, count in counts.items()})

    async def _answer(self, request: ChatRequest) -> ChatReply:
        if self.conversation.turns:
            raise ApiError("This episode has used `ask`, so it can't use the endpoint too.")
        if self._calls is None:
            policy, start = cast(Policy, self._generate), Trajectory.of(self._prompt)
            start = policy.saved if policy.saved and policy.saved.calls else start
            self._calls = self._context.run(AgentCalls, self._settings, policy, start, self._failure)
        return await self._calls.answer(request)

    async def _ask(self, message: str | None, images: Sequence[ImageRef]) -> tuple[str, bool]:
        if self._calls:
            raise Misuse("this episode has used the endpoint, so it can't use `ask` too")
        return await self.conversation.ask(message, images), self.conversation.is_over

    async def _grade(self, text: str) -> Score:
        turns = self._calls.trajectory.turn_count if self._calls else self.conversation.turns
        return await self._grading.grade(self._quoting(text), self._prompt, turns)

    def _quoting(self, text: str) -> Text:
        return quoting(text, self.conversation.turn_texts)
