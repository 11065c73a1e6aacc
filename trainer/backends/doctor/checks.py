"""Runs the checks of `runner doctor` on the compute nodes, with the same workers that training uses."""

import asyncio
import logging
import shutil
import sys
import time
import uuid
from collections.abc import Awaitable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import transformers
from packaging.version import Version

from hardware.sglang_support import EAGER_OPTION
from trainer.algorithms.aggregation import Totals
from trainer.backends.doctor.device_checks import DeviceChecks
from trainer.backends.launch import WorkerGroup, WorkerLauncher
from trainer.config.engines import LOWEST_ENGINE_VERSIONS
from trainer.distributed.rpc import Remote, create, gather
from trainer.errors import BadInput, RunError
from trainer.learner.engine_group import EngineGroup
from trainer.learner.objective import Objective
from trainer.rollout.load_balancer import Affinity
from trainer.rollout.sampler import Request
from trainer.rollout.sampler_group import SamplerGroup
from trainer.run.doctor_findings import Finding, WriteSpeed
from trainer.run.folder import RunFolder
from trainer.run.identity import package_versions
from trainer.types import Sample, Sampling, Trajectory

LOWEST_VERSIONS = {"torch": "2.10", "transformers": "5.5", "ray": "2.47", **LOWEST_ENGINE_VERSIONS}
TOLERANCE = {"float32": 1e-4, "bfloat16": 0.03}
"""The limit, by dtype, on relative errors and on mean gaps between log-probs."""
TIMEOUT_SECONDS = {"sampler": 900, "attention": 600}
DEFAULT_TIMEOUT_SECONDS = 180
FIXES = {
    "versions": "install versions within these bounds, or use an image from containers/",
    "storage": "put `output` on shared storage that every node can write to",
    "devices": "check the driver, slurm.gres and how torch was built; leave a broken node out with slurm.exclude",
    "collectives": "set network.interface, and the collective library's own variables under `env`",
    "attention": "try trainer.compile=false, and another build of torch or of the attention kernels",
    "sampler": f"try rollout.weight_transfer=host, and rollout.vllm.enforce_eager or rollout.sglang.{EAGER_OPTION}",
    "checkpoint": "check the free space and the quota of `output`",
}

R = TypeVar("R")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Doctor:
    """Runs the checks, and records a `Finding` for each in the run's folder.

    Each check returns a pair: a summary for the user, and a value for later checks to use (or None).
    """

    launcher: WorkerLauncher
    run: RunFolder

    async def run_checks(self) -> None:
        """Runs the checks in order. Each check depends on the earlier ones, so the first failure raises `BadInput`."""
        await self._run_check("versions", self._versions())
        with self.launcher.worker_group() as worker_group:
            starts = (
                create(worker, "device checks", DeviceChecks, rank_context)
                for worker, rank_context in zip(worker_group.ranks, worker_group.rank_contexts, strict=True)
            )
            ranks = await gather(starts)
            await self._run_check("storage", self._storage(ranks, worker_group))
            await self._run_check("devices", self._devices(ranks, worker_group))
            await self._run_check("collectives", self._collectives(ranks))
            policy = await self._run_check("attention", self._attention(ranks, worker_group))
            samples = await self._run_check("sampler", self._sampler(policy, worker_group))
            await self._run_check("checkpoint", self._checkpoint(policy, samples))

    async def _run_check(self, name: str, check: Awaitable[tuple[str, R]]) -> R:
        seconds = TIMEOUT_SECONDS.get(name, DEFAULT_TIMEOUT_SECONDS)
        try:
            summary, result = await asyncio.wait_for(check, seconds)
        except (BadInput, RunError, OSError, asyncio.TimeoutError) as error:
            message = str(error) or f"no answer in {seconds} s"
            Finding(name, message.partition("\n")[0], FIXES[name]).append_to(self.run)
            raise BadInput(f"{name}: {message}") from error
        Finding(name, summary).append_to(self.run)
        log.info("%s", Finding(name, summary))
        return result

    def _require_small(self, error: float, what: str) -> None:
        if not error <= TOLERANCE[self.launcher.cluster.platform.compute_dtype]:
            raise RunError(f"{what} is {error:.2g}")

    async def _versions(self) -> tuple[str, None]:
        found = {name: version for name, version in package_versions().items() if name in LOWEST_VERSIONS}
        for name, version in found.items():
            if Version(version).release < Version(LOWEST_VERSIONS[name]).release:
                raise RunError(f"{name} is {version}, and Baton needs {LOWEST_VERSIONS[name]} or later")
        return ", ".join([f"Python {sys.version.split()[0]}", *map(" ".join, found.items())]), None

    async def _storage(self, ranks: list[Remote[DeviceChecks]], worker_group: WorkerGroup) -> tuple[str, None]:
        file, text = self.run.path / f"echo-{uuid.uuid4().hex}", "baton"
        file.write_text(text)
        await gather(rank.call(DeviceChecks.echo, file) for rank in ranks)
        if [echo.read_text() for echo in self.run.path.glob(f"{file.name}.*")] != [text] * len(ranks):
            raise RunError(f"the files that another node wrote to {self.run.path} are not visible on the head node")
        for echo in self.run.path.glob(f"{file.name}*"):
            echo.unlink()
        sizes, seconds = zip(*await gather(rank.call(DeviceChecks.write, self.run.path) for rank in ranks), strict=True)
        rate, nodes = sum(sizes) / max(seconds), len({device_id.node for device_id in worker_group.placement.learner})
        WriteSpeed(rate, nodes, time.time()).write(self.run)
        free = shutil.disk_usage(self.run.path).free
        return (
            f"every rank can write to {self.run.path}, at {rate / 1e9:.2g} GB/s in all; {free / 1e9:,.0f} GB are free",
            None,
        )

    async def _devices(self, ranks: list[Remote[DeviceChecks]], worker_group: WorkerGroup) -> tuple[str, None]:
        await self.launcher.check_nodes(worker_group)
        kinds = await gather(rank.call(DeviceChecks.compute) for rank in ranks)
        return ", ".join(f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds)), None

    async def _collectives(self, ranks: list[Remote[DeviceChecks]]) -> tuple[str, None]:
        rate, nodes = min(await gather(rank.call(DeviceChecks.reduce) for rank in ranks)), self.launcher.cluster.nodes
        if len(ranks) == 1:
            return "the library starts; there is one rank, so nothing was sent", None
        return f"an all-reduce over {len(ranks)} ranks on {nodes} nodes moves {rate / 1e9:.2g} GB/s", None

    async def _attention(self, ranks: list[Remote[DeviceChecks]], worker_group: WorkerGroup) -> tuple[str, EngineGroup]:
        error = max(await gather(rank.call(DeviceChecks.attend) for rank in ranks))
        self._require_small(error, "the relative error of packed attention")
        model = _make_model(Path(self.launcher.config.model.path))
        policy = await self.launcher.start_model(worker_group, "policy")
        rows = np.random.default_rng(0).integers(0, model.config.vocab_size, (4, 48), dtype=np.int32)
        samples = [Sample(row, np.arange(len(row)) > 0, np.zeros(len(row) - 1, np.float32)) for row in rows]
        with torch.no_grad():
            token_ids = torch.from_numpy(rows).long()
            logits = model(token_ids).logits[:, :-1] / self.launcher.config.rollout.temperature
            plain = logits.log_softmax(-1).gather(2, token_ids[:, 1:, None]).flatten().numpy()
        gap = float(np.abs(np.concatenate(await policy.log_probs(samples)) - plain).mean())
        self._require_small(gap, "the mean gap between the learner's log-probs and those of transformers")
        return (
            f"packed attention is within {error:.0e} of padded attention, and the learner's log-probs are within "
            f"{gap:.0e} of those from transformers",
            policy,
        )

    async def _sampler(self, policy: EngineGroup, worker_group: WorkerGroup) -> tuple[str, list[Sample]]:
        await policy.release_memory()
        replicas, gaps = await self.launcher.start_samplers(worker_group), []
        for version in range(2):
            await replicas.update_weights(version, policy.send_weights)
            samples = await self._sample(replicas, 4 * len(worker_group.replicas))
            await replicas.sleep()
            learner_log_probs = np.concatenate(await self._update(policy, samples))
            sampler_log_probs = np.concatenate([sample.sampler_log_probs for sample in samples])
            gaps.append(float(np.abs(learner_log_probs - sampler_log_probs).mean()))
            self._require_small(gaps[-1], f"the mean gap between sampler and learner at version {version}")
        events = "a sleep, an update and a wake" if worker_group.placement.is_colocated else "an update"
        return (
            f"{worker_group.placement.engine.name}'s log-probs are within {gaps[-1]:.0e} of the learner's "
            f"after {events}",
            samples,
        )

    async def _sample(self, replicas: SamplerGroup, count: int) -> list[Sample]:
        prompt = np.arange(8, dtype=np.int32)
        sampling = Sampling(16, self.launcher.config.rollout.temperature)
        requests = [Request(prompt, 16, sampling, seed) for seed in range(count)]
        completions = await gather(replicas.generate(request, Affinity(request.seed)) for request in requests)
        start = Trajectory.start(prompt)
        samples = [
            Sample.of(start.append_sampled(reply.token_ids, reply.log_probs, reply.version, reply.finish))
            for reply in completions
        ]
        return [replace(sample, advantages=np.ones(sample.sampled_tokens, np.float32)) for sample in samples]

    async def _update(self, policy: EngineGroup, samples: list[Sample]) -> list[np.ndarray]:
        """Runs one optimizer step on the samples, and returns their log-probs from before that step.

        The learning rate is large on purpose: if a sampler missed the new weights, its log-probs would be far from the
        learner's.
        """
        totals = Totals(sum(sample.sampled_tokens for sample in samples), len(samples), 16)
        result = await policy.forward_backward(samples, Objective(self.launcher.config.algorithm, totals))
        if not 0 < (norm := await policy.step(1e-3)) < np.inf:
            raise RunError(f"the gradient's norm is {norm}")
        await policy.release_memory()
        return result.outputs

    async def _checkpoint(self, policy: EngineGroup, samples: list[Sample]) -> tuple[str, None]:
        folder = self.run.path / "trial-checkpoint"
        shutil.rmtree(folder, ignore_errors=True)
        before = np.concatenate(await policy.log_probs(samples))
        await policy.begin_save(folder)
        await policy.finish_save()
        await self._update(policy, samples)
        after_update = np.concatenate(await policy.log_probs(samples))
        await policy.load(folder)
        after_load = np.concatenate(await policy.log_probs(samples))
        if np.array_equal(after_update, before) or not np.array_equal(after_load, before):
            raise RunError("the weights that were loaded are not those that were saved")
        shutil.rmtree(folder)
        return "after a save and an update, loading the checkpoint restores the earlier log-probs, bit for bit", None


def _make_model(folder: Path) -> transformers.PreTrainedModel:
    """Saves and returns a random Qwen3 of a few million parameters.

    Its attention heads have the common size of 128, and there are enough heads for a tensor-parallel size of up to 8.
    """
    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    config = transformers.Qwen3Config(**sizes, num_attention_heads=16, num_key_value_heads=8, head_dim=128)
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model
