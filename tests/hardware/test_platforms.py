import asyncio
import re

import numpy as np
import pytest
import torch

from hardware import PLATFORMS
from hardware.platform import Segments
from tests.support.engines import assert_same_gradient, gradient_of, padded_gradient, random_samples, start_engines
from tests.support.task import ROOT
from trainer.algorithms.aggregation import Totals
from trainer.learner.objective import Objective


@pytest.fixture(
    params=[
        pytest.param(own, id=name, marks=[pytest.mark.device] * own.is_accelerator) for name, own in PLATFORMS.items()
    ]
)
def platform(request):
    if not request.param.device_count():
        pytest.skip(f"needs a {request.param.name} device")
    return request.param


def test_packed_attention_is_causal_within_each_sequence(platform):
    device, dtype, lengths = platform.claim(0), getattr(torch, platform.compute_dtype), [5, 1, 9]
    torch.manual_seed(0)
    query, key, value = (torch.randn(15, heads, 32, device=device, dtype=dtype) for heads in (4, 2, 2))
    segments = Segments(lengths, torch.tensor([0, 5, 6, 15], dtype=torch.int32, device=device))
    visible = torch.block_diag(*(torch.ones(n, n).tril() for n in lengths)).bool().to(device)
    scores = 0.3 * torch.einsum("qhd,khd->hqk", query.float(), key.float().repeat_interleave(2, 1))
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    want = torch.einsum("hqk,khd->qhd", weights, value.float().repeat_interleave(2, 1))
    got = platform.attend(query, key, value, segments, 0.3).float()
    torch.testing.assert_close(got, want, rtol=0, atol=0.05 if platform.is_accelerator else 1e-5)


def test_mixed_precision_keeps_fp32_weights_and_nears_the_fp32_gradient(task, tiny_model, monkeypatch):
    """The accelerators' precision, on the host."""
    host, samples = PLATFORMS["cpu"], random_samples()
    monkeypatch.setattr(host, "compute_dtype", "bfloat16")

    async def run():
        config = task.config("trainer.gradient_checkpointing=true")
        objective = Objective(config.algorithm, Totals(sum(sample.sampled_tokens for sample in samples), 5, 32))
        return await gradient_of(await start_engines(config), samples, objective, 40)

    (got, result), (want, log_probs) = asyncio.run(run()), padded_gradient(tiny_model, samples)
    assert 1e-4 < np.abs(np.concatenate(result.log_probs) - log_probs.numpy()).max() < 0.05
    assert_same_gradient(got, want, tolerance=0.05)


def test_a_sampler_gets_its_own_part_of_the_jobs_mask():
    cuda = PLATFORMS["cuda"]
    assert cuda.sampler_variables([2, 3], {"CUDA_VISIBLE_DEVICES": "4,5,GPU-a,7"})["CUDA_VISIBLE_DEVICES"] == "GPU-a,7"
    assert cuda.sampler_variables([1], {})["CUDA_VISIBLE_DEVICES"] == "1"


def test_nothing_outside_hardware_names_a_vendor():
    vendor = re.compile(r"cuda|nvidia|nccl|ascend\b|\bnpu|hccl|rocr|rocm", re.IGNORECASE)
    files = [file for package in ("runner", "trainer") for file in (ROOT / package).rglob("*.py")]
    assert files and [str(file) for file in files if vendor.search(file.read_text())] == []
