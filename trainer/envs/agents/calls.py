"""Answers one episode's requests, and records them as a tree of `ModelCall`s.

If a request's messages start with an earlier call's messages and answer, the request continues that call. The model
then gets the earlier tokens exactly as they were sampled, and only the new messages are encoded. Any other request
starts a new root of the tree.

    request 1: [system, task]                          call 0
    request 2: [system, task, answer 0, result]        `- call 1
    request 3: [system, summary of the above]          call 2

A call is marked for training when its answer is delivered to the agent. Until then, a repeat of the request gets that
call's answer instead of a new sample. This covers a client that retries after a timeout, and also an episode that runs
again after the run was stopped.
"""

from __future__ import annotations

import asyncio
import contextvars
import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from trainer.config.episodes import EpisodeConfig
from trainer.data.messages import Messages
from trainer.endpoint.chat import NEUTRAL_VALUES, ApiError, ChatReply, ChatRequest
from trainer.envs.agents.history import ImageUploads, extend_digest, prefix_digests, template_messages
from trainer.envs.agents.template import AgentTemplate
from trainer.envs.base import Policy
from trainer.images.store import ImageFolder
from trainer.types import Ints, ModelCall, Trajectory, context_images

AT_TURN_LIMIT, CONTEXT_FULL, REPEATED = "turn_limit", "context_full", "repeated_calls"
STOP_CHUNK_TOKENS = 64
"""The minimum chunk size for a request with stop strings. Its turn is sampled in chunks, and the text is searched
after each chunk, so that few tokens are sampled past a stop string."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AgentSettings:
    """The settings and objects that all the agent episodes of a run share."""

    options: EpisodeConfig
    template: AgentTemplate
    max_prompt_tokens: int
    image_folder: ImageFolder | None = None
    """Where the images of requests are stored, if the model sees images."""
    reported: set[str] = field(default_factory=set)

    def report_once(self, topic: str, message: str) -> None:
        if topic not in self.reported:
            self.reported.add(topic)
            log.warning("%s", message)


class AgentCalls:
    """Answers and records the model calls of one episode.

    Create this object inside the episode's asyncio task. Requests arrive in the HTTP server's tasks, so the constructor
    copies the episode task's context variables, and sampling runs with that copy. That way, this episode's
    `EpisodeClock` pauses while a request waits for a sampler.
    """

    def __init__(
        self, settings: AgentSettings, policy: Policy, start: Trajectory, failure: asyncio.Future[None]
    ) -> None:
        """Starts from `start`, which holds the episode's prompt and any calls that were saved before the run stopped.

        If Baton itself raises an error while it answers, the error is set on `failure` and is not sent to the agent.
        """
        self.stats: Counter[str] = Counter({AT_TURN_LIMIT: 0})
        self._settings, self._template, self._policy, self._failure = settings, settings.template, policy, failure
        self._start, self._context = replace(start, calls=()), contextvars.copy_context()
        self._calls = [replace(call, is_trained=False) for call in start.calls]
        self._by_request: dict[str, list[int]] = defaultdict(list)
        for index, call in enumerate(self._calls):
            self._by_request[call.request].append(index)
        self._answered: dict[bytes, int] = {}
        """Maps the digest of a conversation that ends in an answer to the index of the call that gave the answer."""
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._waiters: Counter[int] = Counter()
        """How many open requests are waiting for each call."""
        self._delivered: list[int] = []
        """The calls whose answers have been sent to the agent, in that order."""
        self._seen: set[int] = set()
        """The calls that this execution of the agent has requested. They count toward `episode.max_turns`."""
        self._uploads = ImageUploads(settings.image_folder) if settings.image_folder else None

    @property
    def has_answered(self) -> bool:
        return bool(self._delivered)

    @property
    def trajectory(self) -> Trajectory:
        return replace(self._start, calls=tuple(self._calls))

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def answer(self, request: ChatRequest) -> ChatReply:
        try:
            return await self._answer(request)
        except ApiError:
            raise
        except Exception as error:  # noqa: BLE001 (the episode raises it)
            if not self._failure.done():
                self._failure.set_exception(error)
        # After an error in Baton itself, the request is never answered: this waits until the episode is cancelled. An
        # error reply would only make the agent retry or give up.
        return await asyncio.Future[ChatReply]()

    async def _answer(self, request: ChatRequest) -> ChatReply:
        self._report_overrides(request)
        messages, opening = template_messages(request, bool(self._uploads)), self._template.call_opening(request)
        if self._uploads and any("image_urls" in message for message in messages):
            await asyncio.to_thread(self._uploads.store, messages)
        digests = prefix_digests(request.tools, messages)
        options = [request.token_limit, request.stop_texts, request.seed, opening]
        key = extend_digest(digests[-1], {"role": "options", "content": options}).hex()
        index = self._unanswered(key, request.is_retry)
        if index is None or index not in self._seen:
            self._require_turn_left()
        if index is None:
            index = self._add_call(key, request, messages, digests, opening)
        self._seen.add(index)
        # `_drop_if_repeated` may have excluded the parent's answer from training. This request continues from that
        # answer, so the agent did use it, and it is marked for training again.
        if (parent := self._calls[index].parent) in self._delivered and not self._calls[parent].is_trained:
            self._store(parent, is_trained=True)
        context = self._full_context(index)
        self._waiters[index] += 1
        try:
            if self._calls[index].finish is None:
                if index not in self._tasks:
                    self._tasks[index] = self._context.run(asyncio.create_task, self._sample(index, context, request))
                # If the client disconnects, sampling continues, so that a retry can pick up the answer.
                await asyncio.shield(self._tasks[index])
        finally:
            self._waiters[index] -= 1
        reply = self._template.reply(self._calls[index], context, opening, request)
        (said,) = template_messages(ChatRequest.model_construct(messages=[reply.message]))
        self._answered[extend_digest(digests[-1], said)] = index
        if not self._calls[index].is_trained:
            self._delivered.append(index)
            self._store(index, is_trained=True)
        return reply

    def _unanswered(self, key: str, is_retry: bool) -> int | None:
        """Returns the index of an earlier call that can answer this request, or None if a new call is needed.

        Only calls for an identical request are considered. The first choice is a call whose answer has not been
        delivered, and for which no client is waiting. If there is none and `is_retry` is set, the latest call for
        this request in `_seen` is used, even if its answer was delivered.
        """
        same = self._by_request[key]
        if not is_retry and same:
            self._drop_if_repeated(key)
        waiting = (index for index in same if index not in self._delivered and not self._waiters[index])
        return next(
            waiting, next((index for index in reversed(same) if index in self._seen), None) if is_retry else None
        )

    def _drop_if_repeated(self, key: str) -> None:
        """Excludes the last answer from training if the agent repeats the request that led to it.

        The repeat is taken as a sign that the agent has discarded that answer.
        """
        last = self._delivered[-1] if self._delivered else None
        if last is None or self._calls[last].request != key or not self._calls[last].is_trained:
            return
        if self._settings.options.train_repeats or any(self._waiters[index] for index in self._by_request[key]):
            return
        self._store(last, is_trained=False)
        self.stats[REPEATED] += 1
        self._settings.report_once(
            REPEATED,
            "The agent repeated a request that had just been answered. That counts as a retry, so only the last answer "
            "is trained on. If the agent uses all the answers, as in voting, set episode.train_repeats=true.",
        )

    def _require_turn_left(self) -> None:
        if len(self._seen) >= (limit := self._settings.options.max_turns):
            self.stats[AT_TURN_LIMIT] = 1
            raise ApiError(f"This episode has used its {limit} calls (episode.max_turns).", code="turn_limit_exceeded")

    def _add_call(
        self, key: str, request: ChatRequest, messages: Messages, digests: list[bytes], opening: list[int]
    ) -> int:
        parent, tokens = None, list[int]()
        if length := next((n for n in range(len(messages) - 1, 0, -1) if digests[n] in self._answered), None):
            parent = self._answered[digests[length]]
            last_token = int(self._calls[parent].token_ids[-1])
            tokens = self._template.continuation(last_token, messages[length - 1], messages[length:])
        if not tokens:
            parent, tokens = None, self._template.whole_prompt(messages, request.tools or [])
        images = self._template.place_images(tokens, messages if parent is None else messages[length:])
        call = ModelCall.start(key, len(self._by_request[key]), parent, [*tokens, *opening], images)
        size = len(call.context) + sum(map(len, self._ancestors(call)))
        if size >= self._context_limit:
            self.stats[CONTEXT_FULL] = 1
            raise ApiError.context_is_full(self._context_limit, size)
        self._by_request[key].append(len(self._calls))
        self._calls.append(call)
        return len(self._calls) - 1

    async def _sample(self, index: int, context: Ints, request: ChatRequest) -> None:
        """Samples the rest of a call's turn. After a weight update, sampling resumes while the client keeps waiting."""
        sampling, stops = self._policy.sampling, request.stop_texts
        limits = (request.token_limit, sampling.max_turn_tokens, sampling.max_response_tokens)
        limit = min(*filter(None, limits), self._context_limit - len(context))
        while (call := self._calls[index]).finish is None:
            done = len(call.token_ids)
            count = min(limit - done, max(STOP_CHUNK_TOKENS, done // 2) if stops else limit)
            if count > 0:
                token_ids, images = np.concatenate([context, call.token_ids]), context_images(self._calls, index)
                # For router replay, `recorded` counts the leading tokens whose expert choices are already stored.
                recorded = max(len(context) - len(call.context) - 1, 0)
                recorded += 0 if call.experts is None else len(call.experts)
                sampled = await self._policy.sample(token_ids, count, call.seed_key, images, recorded)
                call = call.extended(sampled.token_ids, sampled.log_probs, sampled.version, sampled.experts)
                call = replace(call, finish="stop" if sampled.finish == "stop" else None)
            if stops and (length := self._template.stop_length(call.token_ids, stops)) is not None:
                call = replace(call.prefix(length), finish="stop")
            elif call.finish is None and len(call.token_ids) >= limit:
                call = replace(call, finish="length")
            self._calls[index] = call
            self._policy.record(self.trajectory)

    @property
    def _context_limit(self) -> int:
        return self._settings.max_prompt_tokens + self._policy.sampling.max_response_tokens

    def _ancestors(self, call: ModelCall) -> list[Ints]:
        parts: list[Ints] = []
        while call.parent is not None:
            call = self._calls[call.parent]
            parts += [call.token_ids, call.context]
        return parts[::-1]

    def _full_context(self, index: int) -> Ints:
        return np.concatenate([*self._ancestors(self._calls[index]), self._calls[index].context])

    def _store(self, index: int, is_trained: bool) -> None:
        self._calls[index] = replace(self._calls[index], is_trained=is_trained)
        self._policy.record(self.trajectory)

    def _report_overrides(self, request: ChatRequest) -> None:
        """Warns if a request's sampling parameters differ from the run's. Each parameter is reported only once."""
        sampling = self._policy.sampling
        used = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k or 0}
        for name, value in (used | NEUTRAL_VALUES).items():
            if (asked := getattr(request, name)) is not None and max(asked, 0 if name == "top_k" else asked) != value:
                message = f"The agent asks for {name}={asked:g}, but the run samples with {name}={value:g}."
                self._settings.report_once(name, message)
        for name in request.template_fields:
            self._settings.report_once(name, f"The agent asks for {name}, but only data.chat_template_kwargs is used.")
