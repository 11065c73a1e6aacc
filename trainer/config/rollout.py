"""The keys of the `rollout` section. The docstring of each key is its entry in docs/reference.md."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from trainer.config.engines import EngineName, EngineSpec
from trainer.config.fields import Options, Section, colocated_or_count

PLAIN_SAMPLING: dict[str, Any] = {
    "kv_cache_precision": "auto",
    "weight_precision": "auto",
    "speculation": None,
    "expert_parallel": False,
}
"""The keys that turn on an engine's optional features, each with the value that leaves its feature off."""


class RolloutConfig(Section):
    engine: EngineName = "auto"
    """The generation engine: `vllm`, [`sglang`](sglang.md), or `torch` for the built-in sampler. `auto` picks vLLM on
    an accelerator if the model is of a [common family](models.md#families), and otherwise `torch`."""
    devices: Literal["shared"] | int = "shared"
    """Where the samplers run. `colocated` puts them on the learner's devices. A number reserves that many of the job's
    devices for the samplers, and the learner gets the remaining devices."""
    tensor_parallel: PositiveInt = 1
    """The tensor-parallel size: the number of devices for each replica. A vLLM replica may span whole nodes."""
    expert_parallel: bool = False
    """Whether each device of a vLLM replica holds a subset of the experts, instead of a slice of every expert."""
    samples_per_prompt: Annotated[PositiveInt, Field(le=100_000)] = 8
    """The group size: the number of responses that are sampled for each prompt."""
    max_response_tokens: PositiveInt = 1024
    """The maximum response length. A response that reaches it is cut off and counted as truncated."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature, which the learner also applies when it computes log-probs. Training has no top-p or
    top-k, because they would bias the probability ratios."""
    max_concurrent_responses: PositiveInt | None = None
    """The maximum number of responses that one replica decodes at once (vLLM's `max_num_seqs`). Defaults to 64 for
    `torch`. The other engines use their own default, which for vLLM is 1,024 on an H100."""
    kv_cache_precision: Literal["auto", "fp8"] = "auto"
    """The precision of the samplers' KV cache. `auto` is the model's precision. `fp8` [speeds up long
    responses](performance.md#which-setting-suits-which-job) and turns importance sampling on. It needs vLLM, on a
    device that has fp8."""
    weight_precision: Literal["auto", "fp8", "mxfp8"] = "auto"
    """The precision of the samplers' linear layers. `auto` is the learner's precision. With `fp8` or `mxfp8`, vLLM
    quantizes the new weights each time that it receives them, and importance sampling is turned on. The learner is not
    affected."""
    speculation: Literal["ngram", "suffix", "mtp"] | None = None
    """[Speculative decoding](performance.md#speculative-decoding), which needs vLLM and doesn't change the distribution
    of the sampled tokens. `ngram` takes its draft tokens from the sequence itself. `suffix` takes them from earlier
    responses as well. `mtp` generates them with the model's own multi-token prediction layers."""
    weight_transfer: Literal["direct", "host"] = "direct"
    """How new weights reach the samplers. `direct` uses IPC if the samplers are colocated with the learner, and a
    broadcast otherwise. `host` copies through host memory, which is slower but needs no driver support."""
    vllm: Options = Field(default_factory=dict)
    """Extra engine arguments for vLLM. Arguments that Baton sets itself are refused."""
    sglang: Options = Field(default_factory=dict)
    """Extra server arguments for SGLang. Arguments that Baton sets itself are refused."""

    @field_validator("devices", mode="plain")
    @classmethod
    def _colocated_or_count(cls, value: Any) -> Any:
        return colocated_or_count(value)

    def engine_options(self, engine: EngineSpec) -> dict[str, Any]:
        """Returns the user's options for an engine, as they were written under `rollout.NAME`."""
        options: dict[str, Any] = dict(self).get(engine.name, {})
        return options

    def engine_option(self, engine: EngineSpec, name: str | None) -> Any:
        """Returns the user's value for one option, or None. The user may write the option's name with dashes."""
        return next(
            (value for key, value in self.engine_options(engine).items() if key.replace("-", "_") == name), None
        )
