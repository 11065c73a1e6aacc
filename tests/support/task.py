"""A task that a tiny random model learns in a few steps: answer with digits."""

import asyncio
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from trainer.config import load_config
from trainer.run.folder import RunFolder
from trainer.system.stop import Heartbeat, StopRequest

ROOT = Path(__file__).parents[2]

REWARD = """
import os
import time


def compute_score(solution_str, pause=0.0, gate=None):
    time.sleep(pause)
    while gate and os.path.exists(gate):
        time.sleep(0.02)
    share = sum(character.isdigit() for character in solution_str) / 8
    return {"score": share, "acc": float(share > 0.2), "pred": solution_str[:1]}
"""
CONFIG = """
model: {{path: "{model}"}}
data: {{train: train.jsonl, max_prompt_tokens: 32}}
reward: {{function: "reward.py:compute_score", timeout_seconds: 600, retries: 0}}
rollout: {{samples_per_prompt: 4, max_response_tokens: 8}}
trainer: {{steps: 3, prompts_per_step: 4, max_tokens_per_device: 256, compile: false}}
optim: {{lr: 3e-3}}
logging: {{rollouts_per_step: all}}
"""
JOB = """
name: tiny
config: tiny.yaml
output: runs
resources: {accelerator: cpu, cpus_per_device: 1, memory_per_device: 4G, time: 30}
"""
SMALL_KV_CACHE_BYTES = 30_000_000
"""On a CPU, vLLM takes seconds to zero the default cache. The main job and the samplers' contract tests keep that."""
SMALL_KV_CACHE = f"rollout.vllm.kv_cache_memory_bytes={SMALL_KV_CACHE_BYTES}"
WITH_VALIDATION = "validation={every_steps: 2, sets: {held: {data: TEST, samples_per_prompt: 2}}}"


@dataclass(frozen=True)
class Task:
    folder: Path

    @classmethod
    def create(cls, folder, model):
        folder.mkdir(parents=True, exist_ok=True)
        for name, numbers in (("train", range(10)), ("test", range(20, 27))):
            rows = ({"question": f"{'say ' * (n % 3)}{n}+{n}=?", "answer": 2 * n} for n in numbers)
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "reward.py").write_text(REWARD)
        (folder / "tiny.yaml").write_text(CONFIG.format(model=model))
        (folder / "job.yaml").write_text(JOB)
        return cls(folder)

    @property
    def config_file(self):
        return self.folder / "tiny.yaml"

    @property
    def job_file(self):
        return self.folder / "job.yaml"

    @property
    def validation(self):
        return WITH_VALIDATION.replace("TEST", json.dumps(str(self.folder / "test.jsonl")))

    def run(self, name="tiny"):
        return RunFolder(self.folder / "runs" / name)

    def config(self, *overrides):
        return load_config(self.config_file, overrides)

    def train(self, *overrides, name="tiny", stop=None, accept_changes=False):
        """Trains in this process, and returns the run."""
        from hardware import HOST
        from trainer import build
        from trainer.sources.localize import localize

        cluster, run = build.ClusterSpec(HOST, 1, 1), self.run(name)
        config = localize(self.config(*overrides), self.folder / "cache")
        asyncio.run(build.train(config, run, cluster, stop or StopRequest(), Heartbeat(None), accept_changes))
        return run

    def train_command(self, *arguments, name="tiny", accelerator="cpu"):
        argv = [
            "train",
            self.config_file,
            "--run-dir",
            self.run(name).path,
            f"--accelerator={accelerator}",
            *arguments,
        ]
        return [sys.executable, "-m", "trainer", *map(str, argv)]


def run_module(module, *arguments, prefix=(), env=None, cwd=ROOT):
    command = [*prefix, sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), cwd=cwd)


def succeeded(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def log_of(run, attempt=1, node=0):
    """Returns a node's log of one attempt, which is empty until the attempt begins."""
    file = run.attempt(attempt).path / f"node-{node}.log"
    return file.read_text() if file.exists() else ""


def metrics_of(run):
    return read_lines(run.metrics_file)


def results_of(run):
    """Returns the metrics that don't depend on the clock, or on how the sampler's work was batched."""
    loose = ("timing_s/", "perf/", "training/rollout_")
    return [{key: value for key, value in line.items() if not key.startswith(loose)} for line in metrics_of(run)]


def rows_of(run):
    """Returns the data row of each response, by step."""
    return [[line["row"] for line in read_lines(file)] for file in sorted((run.path / "rollouts").iterdir())]


def weights_of(run):
    files = sorted(run.model.glob("*.safetensors"))
    assert files, f"{run.model} has no weights"
    return b"".join(file.read_bytes() for file in files)


def checkpoint_names(run):
    return sorted(path.name for path in run.checkpoints.iterdir())
