"""Tells the user whether the policy, critic and teachers take the packed or the general path. It needs no torch.

The packed path runs many sequences in one row. The general path runs one sequence at a time. If a model takes the
general path, the user is also told what that costs.
"""

from collections.abc import Iterator

from trainer.config import Config
from trainer.config.engines import NATIVE, EngineSpec
from trainer.models.architecture import Architecture
from trainer.models.engine_choice import why_torch_sampler
from trainer.models.files import ModelFiles

_LOGIT_BYTES = 4
"""The bytes of a logit and its gradient, both in bf16."""


def describe_paths(config: Config, engine: EngineSpec) -> list[str]:
    """Returns the lines that tell the user which path each model takes, and what the general path will cost."""
    lines, architectures = [], _architectures(config)
    for key, architecture in architectures.items():
        path = "packed path" if architecture.is_packed else f"general path, because {architecture.why_not_packed}"
        lines.append(f"{key}.path: {architecture.model_type}, on the {path}")
    if not all(architecture.is_packed for architecture in architectures.values()):
        lines.append(
            "On the general path, a device runs one sequence at a time, without torch.compile, and gathers all the "
            "weights for each sequence. Short sequences leave the device mostly idle."
        )
    if not architectures["model"].is_packed:
        lines += _policy_costs(config, architectures["model"], engine)
    if not config.is_supervised and (reason := why_torch_sampler(config, ModelFiles(config.model.path))):
        lines.append(f"rollout.engine: auto means the slower torch sampler for this model on any device, {reason}.")
    return lines


def path_warnings(config: Config) -> Iterator[str]:
    """Yields a warning for each setting that the general path ignores."""
    ignored = {"sequence_parallel": config.trainer.sequence_parallel > 1, "compile": config.trainer.compile}
    for key, architecture in _architectures(config).items():
        for name in (name for name, is_set in ignored.items() if is_set and not architecture.is_packed):
            memory = " Each device must hold a whole sequence." if name == "sequence_parallel" else ""
            yield f"trainer.{name} has no effect on {key}.path, which takes the general path.{memory}"


def _architectures(config: Config) -> dict[str, Architecture]:
    """Describes the policy, the teachers, and the critic if `critic.path` is set, by their keys in the config."""
    others = {
        key: config.for_aux_model(model).model
        for key, model in config.aux_models.items()
        if not key.startswith("reward.")
    }
    return {key: Architecture.of_model(model) for key, model in ({"model": config.model} | others).items()}


def _policy_costs(config: Config, architecture: Architecture, engine: EngineSpec) -> Iterator[str]:
    tokens, vocabulary = config.rollout.max_response_tokens, ModelFiles(config.model.path).text_config.get("vocab_size")
    if vocabulary and (gibibytes := _LOGIT_BYTES * tokens * vocabulary / 2**30) >= 0.1:
        yield f"The logits of the longest response and their gradient take at least {gibibytes:.1f} GiB."
    if architecture.has_attention_cap:
        yield "The policy's soft cap needs eager attention, whose memory grows with the square of a sequence's length."
    if engine == NATIVE and not config.is_supervised:
        yield "The torch sampler can batch responses together only if they have the same prompt."
