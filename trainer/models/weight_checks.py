"""Checks that the tensors in a model's weight files are those that its `config.json` describes. It needs no torch.

If `layouts.py` lists the model's family, every tensor is checked. For other families, this module checks only the
number of layers, the embedding and the head, and that no wrapper such as FSDP has renamed the tensors. Their other
tensors are checked when the model loads.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from trainer.models.architecture import Architecture
from trainer.models.files import ModelFiles
from trainer.models.headers import TensorHeader
from trainer.models.layouts import Shapes, base_model_shapes
from trainer.models.quantization import dequantized_tensors, quantization_method
from trainer.models.tensor_names import is_skipped, language_model_name

Head = Literal["language", "value", "reward"]
"""What a model outputs: logits (the policy or a teacher), values (a critic), or a score (a reward model)."""
Tensors = Mapping[str, TensorHeader]

_WRAPPERS = {
    "_orig_mod.": "torch.compile",
    "_fsdp_wrapped_module.": "FSDP",
    "_checkpoint_wrapped_module.": "activation checkpointing",
    "module.": "DistributedDataParallel or DeepSpeed",
    "base_model.model.": "PEFT",
    "base_layer.": "PEFT",
}
"""Maps each string that a wrapper inserts into tensor names to the name of that wrapper."""
_LAYER = re.compile(r"((?:.*?\.)??(?:layers?|h|blocks))\.(\d+)\.")
_EMBEDDING = re.compile(r"(?:^|\.)(?:embed_tokens|wte|word_embeddings|embed_in)\.weight$")


def fit_errors(files: ModelFiles, head: Head, trust_remote_code: bool) -> Iterator[str]:
    """Yields a message for each mismatch between the weights and `config.json`, unless the files are incomplete."""
    if any(files.weight_errors()):
        return
    hf_config, (stored, towers) = files.text_config, _split_tensors(files)
    runs_own_code = trust_remote_code and "auto_map" in hf_config
    if runs_own_code:
        problems = _wrapper_problems(stored | towers)
    elif (expected := _expected_shapes(files, stored)) is None:
        problems = _wrapper_problems(stored | towers) or list(_general_problems(hf_config, stored, head))
    else:
        problems = list(_tensor_problems(_with_head(expected, hf_config, stored, head), stored))
    if not problems and not runs_own_code:
        problems = list(_whole_model_problems(files, stored, towers, head))
    for problem in problems:
        yield f"model.path: the weights in {files.folder} don't fit its config.json: {problem}"


def fit_warnings(key: str, folder: str) -> Iterator[str]:
    """Yields a warning for each oddity in a model's weight files that doesn't stop transformers from loading them.

    `key` is the model's section of the config.
    """
    if not Path(folder, "config.json").is_file() or any((files := ModelFiles(folder)).weight_errors()):
        return
    tensors = files.tensors()
    if absent := [name for name in files.indexed_names() if name not in tensors]:
        yield f"{key}.path: the index in {folder} lists {_some(absent)}, which the weight files lack."
    stored, _ = _split_tensors(files)
    expected = None if "auto_map" in files.config else _expected_shapes(files, stored)
    in_layers = [name for name in stored if name.startswith("layers.") and name.endswith((".weight", ".bias"))]
    if expected and (unused := [name for name in in_layers if name not in expected]):
        yield (
            f"{key}.path: the config.json in {folder} has no place for {_some(unused)}, so the model runs without "
            "them. Check that the config belongs to these weights."
        )


def _split_tensors(files: ModelFiles) -> tuple[dict[str, TensorHeader], dict[str, TensorHeader]]:
    """Returns the language model's tensors and the towers' tensors, as transformers loads and dequantizes them."""
    loaded = {
        name: tensor for name, tensor in dequantized_tensors(files).items() if not is_skipped(name, files.text_config)
    }
    if not files.has_nested_config:
        return _without_prefix(loaded), {}
    language = {inner: tensor for name, tensor in loaded.items() if (inner := language_model_name(name))}
    return language, {name: tensor for name, tensor in loaded.items() if not language_model_name(name)}


def _expected_shapes(files: ModelFiles, stored: Tensors) -> Shapes | None:
    """Returns the expected shapes of the language model's tensors, or None if its layout or its naming is unknown."""
    if files.has_nested_config and "embed_tokens.weight" not in stored:
        return None
    return base_model_shapes(files.text_config, stored)


def _whole_model_problems(files: ModelFiles, stored: Tensors, towers: Tensors, head: Head) -> Iterator[str]:
    """Yields the problems with a model's towers and with its quantization."""
    has_towers = files.has_nested_config and Architecture.of(files).has_towers
    if has_towers and head == "language" and not towers and "embed_tokens.weight" in stored:
        yield "they lack the vision or audio tower. Use the whole model, or the config.json of its language model"
    weights = [name for name in stored if name.endswith((".weight", "_blocks"))]
    if quantization_method(files.text_config) and (unscaled := [name for name in weights if not stored[name].is_float]):
        yield f"they lack the scales of {_some(unscaled)}, or have them in another shape. Fetch the model again"


def _without_prefix(tensors: Tensors) -> dict[str, TensorHeader]:
    """Removes the base model's prefix from the names. transformers adds or removes one `model.` as it needs to."""
    return {name.removeprefix("model.").removeprefix("model."): tensor for name, tensor in tensors.items()}


def _with_head(base: Shapes, hf_config: Mapping[str, Any], stored: Tensors, head: Head) -> Shapes:
    """Returns the expected shapes of the base model, with the head's weight added."""
    embedding = base["embed_tokens.weight"]
    if head != "language":
        # A critic's files may lack `score.weight`. The value head is then newly initialized.
        return base | ({"score.weight": (1, embedding[1])} if head == "reward" or "score.weight" in stored else {})
    shapes = base | {"lm_head.weight": embedding}
    if hf_config.get("tie_word_embeddings"):
        # A tied weight may be stored under just one of its two names.
        absent = [name for name in ("lm_head.weight", "embed_tokens.weight") if name not in stored]
        return {name: shape for name, shape in shapes.items() if name not in absent[:1]}
    return shapes


def _tensor_problems(expected: Shapes, stored: Tensors) -> Iterator[str]:
    if missing := [name for name in expected if name not in stored]:
        yield from _wrapper_problems(stored, missing) or [_describe_missing(missing, stored)]
    present = [name for name in expected if name in stored]
    if misshapen := [name for name in present if stored[name].shape != expected[name]]:
        name = misshapen[0]
        others = f", and {len(misshapen) - 1:,} more tensors differ too" if misshapen[1:] else ""
        yield (
            f"{name} has the shape {list(stored[name].shape)} instead of {list(expected[name])}{others}. "
            "Use the config.json that was saved with these weights"
        )
    if quantized := [name for name in present if not stored[name].is_float]:
        yield f"they hold {_some(quantized)} in a quantized dtype. Use the model's bf16 or fp32 weights"


def _describe_missing(missing: Sequence[str], stored: Tensors) -> str:
    if list(missing) == ["lm_head.weight"]:
        return "they lack lm_head.weight. If the head shares the embedding's weights, set tie_word_embeddings to true"
    example = f" Their names look like {next(iter(stored))}." if len(missing) >= len(stored) > 0 else ""
    return f"they lack {_some(missing)}.{example} Fetch the model again, or save it with save_pretrained"


def _wrapper_problems(stored: Tensors, missing: Sequence[str] = ()) -> list[str]:
    """Returns a message if a wrapper has renamed most of the stored tensors, or has renamed any tensor in `missing`."""
    for part, wrapper in _WRAPPERS.items():
        wrapped = [name for name in stored if f".{part}" in f".{name}"]
        unwrapped = _without_prefix({name.replace(part, ""): stored[name] for name in wrapped})
        if len(wrapped) > len(stored) / 2 or any(name in unwrapped for name in missing):
            fix = "Merge the adapter with merge_and_unload" if wrapper == "PEFT" else "Unwrap the model"
            return [
                f"names such as {wrapped[0]} have `{part}` in them, which {wrapper} adds. "
                f"{fix}, and save it again with save_pretrained"
            ]
    return []


def _general_problems(hf_config: Mapping[str, Any], stored: Tensors, head: Head) -> Iterator[str]:
    """Yields the problems that can be seen without knowing the model's family."""
    # For a decoder taken from BART or a similar model, `num_hidden_layers` counts the layers of the absent encoder.
    layers = hf_config.get("decoder_layers") or hf_config.get("num_hidden_layers") or hf_config.get("n_layer")
    found = {match.groups() for name in stored if (match := _LAYER.match(name))}
    # If the model has several stacks of layers, it is unclear which of them the config counts, so none is checked.
    if len({stack for stack, _ in found}) == 1 and isinstance(layers, int) and len(found) < layers:
        yield f"they have {len(found)} layers instead of {layers}. Use the config.json that was saved with them"
    vocabulary = hf_config.get("vocab_size")
    embeddings = {name: tensor.shape for name, tensor in stored.items() if _EMBEDDING.search(name)}
    if len(embeddings) != 1 or not isinstance(vocabulary, int):
        return
    ((name, shape),) = embeddings.items()
    heads = (key != name and (tensor.shape[:1] == (vocabulary,) or "head" in key) for key, tensor in stored.items())
    # The embedding may have more rows than `vocab_size`. Some families add one row for padding, and Llama 3.2 Vision
    # adds eight for its special tokens.
    extra_rows = 8 if hf_config.get("model_type") == "mllama_text_model" else 1
    if shape[:1] not in ((vocabulary,), (vocabulary + extra_rows,)):
        yield f"{name} has the shape {list(shape)}, and vocab_size is {vocabulary}. Correct vocab_size"
    elif head == "language" and hf_config.get("tie_word_embeddings") is False and not any(heads):
        yield _describe_missing(["lm_head.weight"], stored)


def _some(names: Sequence[str]) -> str:
    """Joins the first three names for a message, and says how many more there are."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if names[3:] else "")
