"""Checks that Baton can train a model correctly with the run's config, from its `config.json` and weight files."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from packaging.version import Version

from trainer.config import Config
from trainer.models.engine_choice import engine_errors
from trainer.models.files import ModelFiles
from trainer.models.forward_pass import forward_pass_errors
from trainer.models.lora import adapter_errors
from trainer.models.parallelism import parallelism_errors
from trainer.models.qat import qat_errors
from trainer.models.quantization import why_not_dequantized
from trainer.models.rope import context_length, lost_theta
from trainer.models.vision import vision_errors
from trainer.models.weight_checks import Head, fit_errors


def refusal(path: str, model_type: str, reason: str) -> str:
    """Returns the error message for a model that Baton can't train, ending with `reason`."""
    return f"model.path: Baton can't train the {model_type} model in {path}: {reason}"


def model_errors(config: Config, files: ModelFiles, head: Head = "language") -> Iterator[str]:
    """Yields a message for each reason why the model can't be trained with this config."""
    hf_config, longest = files.text_config, config.max_sequence_tokens
    for reason in (*forward_pass_errors(files, longest), *engine_errors(config, files)):
        yield refusal(config.model.path, hf_config.get("model_type", "unknown"), reason)
    if not config.model.trust_remote_code and _needs_remote_code(files.config):
        reason = "it needs its own code; set model.trust_remote_code to true if you trust it"
        yield refusal(config.model.path, hf_config.get("model_type", "unknown"), reason)
    if problem := why_not_dequantized(files):
        yield refusal(config.model.path, hf_config.get("model_type", "unknown"), problem)
    else:
        yield from fit_errors(files, head, config.model.trust_remote_code)
    if theta := lost_theta(files.stated_text_config):
        yield (
            f"model.path: in {files.folder / 'config.json'}, rope_scaling replaces rope_parameters, so the model would "
            f'lose its rope_theta; add "rope_theta": {theta} to rope_scaling'
        )
    if hf_config.get("num_kv_shared_layers") and Version(version("transformers")) < Version("5.5.2"):
        reason = "its layers share keys and values, which in training needs transformers 5.5.2 or later"
        yield refusal(config.model.path, hf_config.get("model_type", "unknown"), reason)
    yield from adapter_errors(config, files)
    yield from qat_errors(config.model, files)
    yield from vision_errors(config, files)
    positions = context_length(hf_config) or longest
    if longest > positions:
        yield (
            f"rollout.max_response_tokens: this key and data.max_prompt_tokens allow a sequence of {longest} tokens, "
            f"and the model has {positions} positions; lower one of them"
        )
    yield from parallelism_errors(config, files)


def _needs_remote_code(hf_config: dict[str, Any]) -> bool:
    """Returns whether the model needs `trust_remote_code`.

    Some models still ship their code although transformers now has their architecture. Such models don't need the
    setting.
    """
    if "AutoConfig" not in hf_config.get("auto_map", {}):
        return False
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    return hf_config.get("model_type") not in CONFIG_MAPPING_NAMES
