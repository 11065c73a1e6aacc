"""The environment in which the model calls tools, reads their results and continues."""

import asyncio
import contextlib
import logging
import math
import re
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from trainer.config.episodes import EpisodeConfig
from trainer.data.multi_turn import CallHeader, MultiTurnTemplate, call_id
from trainer.data.thinking import CONTEXT_TAIL_TOKENS
from trainer.envs.base import Generate
from trainer.envs.grading import Grading
from trainer.envs.shown_images import NEEDS_VISION
from trainer.envs.tools.base import EXCEPTION, TIMEOUT, TOO_MANY, UNKNOWN, CallFailed, Result, Session, Tool, left_out
from trainer.envs.tools.parser import Call, MalformedCall, Parser
from trainer.envs.workers.remote_tools import RemoteTool, StateLost
from trainer.errors import RunError
from trainer.image_refs import IMAGE, ImageRef, with_placeholders
from trainer.images.decoding import ImageError
from trainer.images.store import ImageFolder
from trainer.rewards.total import add_tool_reward
from trainer.system.episode_clock import current_clock
from trainer.types import Prompt, Trajectory

CALLS, ERRORS, REWARD, SECONDS, AT_LIMIT = "tool_calls", "tool_errors", "tool_reward", "tool_seconds", "turn_limit"
"""The keys of a trajectory's `episode_stats`. There are also `tool_errors/KIND`, and `tools/NAME/...` for each tool."""

TRUNCATION_MARK = "[...]"

EpisodeStats = defaultdict[str, float]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ToolCalling:
    """Alternates the model's turns with tool results, until a turn has no call or a limit is reached.

    The trajectory holds all the state of this loop: the loss mask shows where the turns are, and `episode_stats` has
    the counts. So an episode can resume after a stop, unless one of its tools has state.
    """

    options: EpisodeConfig
    tools: Mapping[str, Tool]
    parse: Parser
    multi_turn: MultiTurnTemplate
    grading: Grading
    result_role: str
    names_calls: bool
    """Whether the chat template is told which call each result belongs to."""
    image_folder: ImageFolder | None = None
    """Where the tools' images are stored, if the model sees images."""
    warned: set[tuple[str, str]] = field(default_factory=set)
    """The problems that have been logged, each as (tool name, kind of problem)."""

    async def __call__(self, prompt: Prompt, generate: Generate) -> Trajectory:
        is_suspect = has_lost = False
        while True:
            try:
                return await self._play(prompt, generate, is_suspect)
            except StateLost as lost:
                # The shared worker died, so the episode starts again, with its clock reset. An episode that may have
                # caused the crash (a suspect) moves to a private worker. It is a suspect if one of its tool calls was
                # running. It is also a suspect if its worker has now died twice, because a tool's `create` method runs
                # outside any call and can crash too.
                is_suspect, has_lost = lost.is_suspect or has_lost, True
                current_clock().discount(math.inf)

    async def _play(self, prompt: Prompt, generate: Generate, is_suspect: bool) -> Trajectory:
        """Runs the episode from its prompt. With `is_suspect`, the tools that have state run in a private worker."""
        async with contextlib.AsyncExitStack() as stack:
            tools = {name: self.tools[name] for name in prompt.tools}
            remote = {
                name: tool for name, tool in tools.items() if isinstance(tool, RemoteTool) and tool.spec.has_state
            }
            for pool in {tool.pool for tool in remote.values()}:
                worker = await (stack.enter_async_context(pool.private()) if is_suspect else pool.shared())
                tools |= {name: replace(tool, worker=worker) for name, tool in remote.items()}
            sessions = {
                name: stack.enter_context(contextlib.closing(tool.open(prompt))) for name, tool in tools.items()
            }
            trajectory = await self._run_turns(prompt, generate, sessions)
            stats: EpisodeStats = defaultdict(
                float, dict.fromkeys((CALLS, ERRORS, REWARD), 0.0) | dict(trajectory.episode_stats or {})
            )
            for name, session in sessions.items():
                try:
                    stats[REWARD] += await session.reward()
                except CallFailed as error:
                    # A timeout is always counted. Any other failure is usually that of the tool's `create`, which was
                    # already counted if the model called the tool. So it is counted only if the tool has no errors yet.
                    if error.kind == TIMEOUT or not stats.get(f"tools/{name}/errors"):
                        self._count_error(error, name, stats)
        text = self.grading.graded_text(trajectory, self.options.graded_text == "transcript")
        answer = await self.grading.grade(text, prompt, len(trajectory.turns))
        return replace(trajectory, score=add_tool_reward(answer, stats[REWARD]), episode_stats=dict(stats))

    def can_resume(self, prompt: Prompt) -> bool:
        return not any(self.tools[name].spec.has_state for name in prompt.tools)

    async def _run_turns(self, prompt: Prompt, generate: Generate, sessions: Mapping[str, Session]) -> Trajectory:
        trajectory = await generate(Trajectory.of(prompt))
        while sessions and trajectory.finish == "stop":
            turns = trajectory.turns
            calls = self.parse(self._last_turn(trajectory))
            if not calls:
                break
            stats: EpisodeStats = defaultdict(float, trajectory.episode_stats or {})
            if len(turns) >= self.options.max_turns:
                return replace(trajectory, episode_stats={**stats, AT_LIMIT: 1.0})
            headers = [_header(call, int(stats[CALLS]) + index) for index, call in enumerate(calls) if self.names_calls]
            limit, started = self.options.max_parallel_calls, time.perf_counter()
            refusal = CallFailed(TOO_MANY, f"not run: a turn may have {limit} calls at most")
            calls[limit:] = [refusal for _ in calls[limit:]]
            results = await asyncio.gather(*(self._run_call(call, sessions, stats) for call in calls))
            stats[SECONDS] += time.perf_counter() - started
            texts = [with_placeholders(text, len(images)) if self.image_folder else text for text, images in results]
            observation = self.multi_turn.after_results(int(trajectory.token_ids[-1]), texts, headers, self.result_role)
            spans = self.multi_turn.place_images(observation, [image for _, images in results for image in images])
            trajectory = replace(trajectory.append_observation(observation, spans), episode_stats=dict(stats))
            trajectory = await generate(trajectory)
        return trajectory

    def _last_turn(self, trajectory: Trajectory) -> str:
        """Returns the text of the last turn as a parser gets it, without the end token."""
        tokens, start = trajectory.token_ids, trajectory.turns[-1][0]
        return self.grading.decoder.with_calls(
            tokens[start:-1].tolist(), tokens[:start][-CONTEXT_TAIL_TOKENS:].tolist()
        )

    async def _run_call(
        self, call: Call | CallFailed, sessions: Mapping[str, Session], stats: EpisodeStats
    ) -> tuple[str, list[ImageRef]]:
        """Runs one call, and returns the text and the images that the model gets: the result, or an error message."""
        stats[CALLS] += 1
        if isinstance(call, Call) and call.name not in sessions:
            call = CallFailed(UNKNOWN, f"there is no tool {call.name[:80]!r}; the tools are: {', '.join(sessions)}")
        if isinstance(call, CallFailed):
            self._count_error(call, None, stats)
            return f"Error: {call}", []
        stats[f"tools/{call.name}/calls"] += 1
        try:
            result = await sessions[call.name].call(call.arguments)
            images = await self._shown_images(call.name, result) if result.images else []
        except RunError:
            raise
        except Exception as error:  # noqa: BLE001 (a user's validator, or a result that can't be made text)
            failure = error if isinstance(error, CallFailed) else CallFailed(EXCEPTION, repr(error))
            self._count_error(failure, call.name, stats)
            return f"Error: {self._truncate(str(failure))}", []
        stats[REWARD] += result.reward
        for name, value in result.metrics.items():
            stats[f"tools/{call.name}/metrics/{name}"] += value
        return self._truncate(result.text.replace(left_out("image"), IMAGE) if images else result.text), images

    async def _shown_images(self, tool: str, result: Result) -> list[ImageRef]:
        """Stores the result's images and returns them. Raises CallFailed if the model's processor refuses an image."""
        if not (self.image_folder and (processor := self.multi_turn.processor)):
            if (tool, IMAGE) not in self.warned:
                self.warned.add((tool, IMAGE))
                log.warning("The images of the tool %s are left out: %s.", tool, NEEDS_VISION)
            return []
        # A worker has already stored a Python tool's images, but an MCP server's images are still bytes.
        stored = await asyncio.to_thread(result.with_stored_images, self.image_folder)
        images = [image for image in stored.images if isinstance(image, ImageRef)]
        try:
            for image in images:
                processor.tokens((image.width, image.height))
        except ImageError as error:
            raise CallFailed(EXCEPTION, f"the tool's image {error}") from None
        return images

    def _count_error(self, error: CallFailed, tool: str | None, stats: EpisodeStats) -> None:
        """Counts a failed call, and logs the first exception and the first timeout of each tool."""
        stats[ERRORS] += 1
        stats[f"{ERRORS}/{error.kind}"] += 1
        if tool is None:
            return
        stats[f"tools/{tool}/errors"] += 1
        if error.kind in (EXCEPTION, TIMEOUT) and (tool, error.kind) not in self.warned:
            self.warned.add((tool, error.kind))
            details = (error.traceback or str(error)).rstrip()
            log.warning("The tool %s failed. Later failures of this kind are counted, not logged:\n%s", tool, details)

    def _truncate(self, text: str) -> str:
        limit = self.options.max_result_characters
        if len(text) <= limit:
            return text
        head = {"start": 0, "middle": limit - limit // 2, "end": limit}[self.options.cut_results_at]
        return text[:head] + TRUNCATION_MARK + text[len(text) - (limit - head) :]


def _header(call: Call | CallFailed, index: int) -> CallHeader:
    """Returns the tool name and call ID to show with a result.

    The model wrote the name. So a name that could contain the chat template's markup is replaced by `unknown`.
    """
    name = call.name if isinstance(call, Call | MalformedCall) else ""
    written_id = call.id if isinstance(call, Call) else ""
    return name if re.fullmatch(r"[\w.-]+", name) else "unknown", call_id(written_id, index)
