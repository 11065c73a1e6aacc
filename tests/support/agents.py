"""A scripted sampler behind the pool's real policy, for the tests of agents."""

import asyncio
import importlib.util
import json
import os
import sys

import numpy as np
import pytest

from tests.support.chat_templates import LIKE_QWEN2_5
from tests.support.episodes import END
from tests.support.task import ROOT
from trainer.endpoint.chat import ChatRequest
from trainer.envs.agents.calls import AgentCalls, AgentSettings
from trainer.envs.agents.template import AgentTemplate
from trainer.rollout.episode_policy import EpisodePolicy
from trainer.rollout.load_balancer import Affinity
from trainer.rollout.sampler import Completion
from trainer.types import Sampling, Trajectory

PACKAGES, OPENENV_PYTHON = ROOT / ".venv" / "agents", ROOT / ".venv" / "openenv" / "bin" / "python"
needs_packages = pytest.mark.skipif(
    not (PACKAGES.is_dir() and OPENENV_PYTHON.exists() and importlib.util.find_spec("openai")),
    reason="needs the agents' packages (make test-deps)",
)


def use_packages(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), str(PACKAGES)))))
    monkeypatch.setattr(sys, "path", [*sys.path, str(PACKAGES)])


class ScriptedSamplers:
    """Says each turn letter by letter, which is not how the tokenizer would encode it. A turn may be a function."""

    def __init__(self, tokenizer, *turns, pause=0.0, interrupt_every=None):
        self.tokenizer, self.turns, self.pause, self.interrupt_every = tokenizer, list(turns), pause, interrupt_every
        self.requests, self.recorded, self.tokens, self._by_seed = [], None, 0, {}

    def spell(self, text):
        return [token for letter in text for token in self.tokenizer.encode(letter)] + self.tokenizer.encode(END)

    async def generate(self, request, affinity):
        self.requests.append(request)
        if request.seed not in self._by_seed:
            turn = self.turns.pop(0)
            self._by_seed[request.seed] = len(request.token_ids), self.spell(turn) if isinstance(turn, str) else turn
        await asyncio.sleep(self.pause)
        start, tokens = self._by_seed[request.seed]
        rest = tokens[len(request.token_ids) - start :]
        given = rest[: min(request.max_new_tokens, self.interrupt_every or len(rest))]
        finish = "stop" if given == rest else "length" if len(given) == request.max_new_tokens else None
        self.tokens += len(given)
        # As its experts, each token that the model has read gets its own id.
        read = np.concatenate([request.token_ids, given])[request.recorded_experts : -1]
        experts = read.astype(np.uint16).reshape(-1, 1, 1) if given else None
        return Completion(given, [-1.0] * len(given), len(self.requests), finish, experts)

    def policy(self, limit=400, saved=None):
        def store(trajectory):
            self.recorded = trajectory

        return EpisodePolicy(Sampling(limit, 1.0), saved, 0, Affinity.of(0, 1, limit), self, lambda: None, store)


class Client:
    """Sends requests to one episode's `AgentCalls`, without HTTP or a worker."""

    def __init__(
        self, stage, *turns, overrides=(), template=LIKE_QWEN2_5, limit=400, saved=None, layout=None, **options
    ):
        stage.write("agent.py", "")
        stage.load("episode: {script: agent.py}", *overrides, template=template, layout=layout)
        self.stage, self.samplers = stage, ScriptedSamplers(stage.tokenizer, *turns, **options)
        self._limit, self._saved = limit, saved

    def run(self, act):
        inputs, config = self.stage.inputs, self.stage.config
        template = AgentTemplate(inputs.multi_turn, inputs.tokenizer, inputs.end_tokens, inputs.call_format)

        async def main():
            start, failure = self._saved or Trajectory.start(self.stage.prompts[0].token_ids), asyncio.Future()
            settings = AgentSettings(config.episode, template, config.data.max_prompt_tokens)
            self.calls = AgentCalls(settings, self.samplers.policy(self._limit), start, failure)
            done, _ = await asyncio.wait([asyncio.create_task(act()), failure], return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()

        return asyncio.run(main())

    async def ask(self, *messages, **fields):
        return await self.calls.answer(ChatRequest.parse(json.dumps({"messages": messages, **fields}).encode()))

    def branches(self):
        """Returns each branch's text, and the text of the tokens that it trains on."""
        branches = self.calls.trajectory.branches
        return [(self.stage.text(each.token_ids), self.stage.text(each.token_ids[each.loss_mask])) for each in branches]

    def rendered(self, *messages, tools=None):
        return self.stage.tokenizer.apply_chat_template(list(messages), tools=tools, tokenize=False).rstrip()
