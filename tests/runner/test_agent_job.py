"""An agent of the OpenAI Agents SDK trains a model through vLLM on two nodes of real Slurm, and is preempted once."""

import json
from statistics import fmean

import pytest

from runner.host.attempts import read_attempts
from tests.support.agents import needs_packages, use_packages
from tests.support.task import SMALL_KV_CACHE, log_of, metrics_of, read_lines, succeeded
from tests.support.tools import DIGITS, SECRETS, model_that_knows_the_format
from tests.support.waiting import wait_for

AGENT = '''
import socket

from agents import Agent, OpenAIChatCompletionsModel, RunContextWrapper, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)
# The client imports most of its code at first use. Here that happens once, instead of in every episode's process.
AsyncOpenAI(api_key="unused").chat.completions


@function_tool
def peek(context: RunContextWrapper[str]) -> str:
    """Tells the secret."""
    return context.context


async def run(episode):
    model = OpenAIChatCompletionsModel(episode.model, AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key))
    agent = Agent(name="peeker", tools=[peek], model=model)
    result = await Runner.run(agent, episode.messages[-1]["content"], context=episode.extra_info["secret"])
    return {"score": float(result.final_output == episode.ground_truth), "node": socket.gethostname()}
'''


@pytest.mark.slurm
@pytest.mark.vllm
@pytest.mark.slow
@needs_packages
def test_the_reward_rises_and_the_sampler_matches_the_learner(task, start_cluster, tmp_path, monkeypatch):
    """All rows have the same prompt, so a policy that doesn't read the tool's result passes one in three at best."""
    use_packages(monkeypatch)
    cluster, run = start_cluster(), task.run()
    (task.folder / "agent.py").write_text(AGENT)
    rows = (
        {"question": "?", "answer": digit, "extra_info": {"secret": secret}}
        for secret, digit in zip(SECRETS, DIGITS, strict=True)
    )
    (task.folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = (
        f"model.path={model_that_knows_the_format(tmp_path / 'taught')}",
        f"episode={{environment: {task.folder}/agent.py:run, max_turns: 3}}",
        "rollout={engine: vllm, devices: 1, samples_per_prompt: 12, max_response_tokens: 16}",
        SMALL_KV_CACHE,
        "trainer={steps: 20, prompts_per_step: 3, max_tokens_per_device: 4096}",
        *("optim.lr=1e-3", "resources={nodes: 2, memory_per_device: 6G}"),
    )
    succeeded(cluster.runner("submit", task.job_file, *settings))
    wait_for(lambda: "step 3/20" in log_of(run) or any(each.ended for each in read_attempts(run)), "three steps", 900)
    cluster.preempt()
    cluster.wait_until_idle(1200)
    assert [attempt.cause for attempt in read_attempts(run)] == ["preempted", "finished"], log_of(run)
    lines = metrics_of(run)
    rewards = [line["critic/score/mean"] for line in lines]
    assert fmean(rewards[:3]) < 0.4 and fmean(rewards[-3:]) > 0.65, rewards
    assert (
        max(line.get("training/rollout_log_probs_diff_max", 0) for line in lines) < 1e-4 < lines[0]["actor/grad_norm"]
    )
    assert {line["episode/branches"] for line in lines} == {1} and cluster.job_processes() == []
    assert {line.get("node") for line in read_lines(run.path / "rollouts/step-000020.jsonl")} >= {"n1", "n2"}
