"""What SGLang needs on each platform that Baton runs it on: its default options and its environment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hardware.cpu import Cpu
from hardware.cuda import Cuda

EAGER_OPTION = "disable_cuda_graph"
"""The option that makes SGLang capture no graphs, as `enforce_eager` does for vLLM."""


@dataclass(frozen=True)
class SglangSupport:
    can_sleep: bool
    """Whether a colocated replica can free its device memory while the learner trains."""
    options: Mapping[str, Any] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)


SGLANG_SUPPORT = {
    Cuda.name: SglangSupport(can_sleep=True),
    Cpu.name: SglangSupport(
        can_sleep=False,
        options={
            **{"attention_backend": "torch_native", "sampling_backend": "pytorch", "lora_backend": "torch_native"},
            "disable_overlap_schedule": True,
            # An idle scheduler would poll for requests in a loop, and take a core away from the learner.
            "sleep_on_idle": True,
            # This limits the KV cache. Without a limit, each replica would take most of the host's memory.
            "max_total_tokens": 2**15,
        },
        env={"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1"},
    ),
}
