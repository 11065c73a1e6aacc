"""Decides whether transformers can dequantize a model exactly, and lists the resulting tensors. It needs no torch."""

from collections.abc import Mapping
from typing import Any

from trainer.models.files import ModelFiles
from trainer.models.headers import TensorHeader
from trainer.models.shape import has_experts

_MXFP4_BLOCK_BYTES = 16
"""A block of MXFP4 has 32 values of 4 bits, which share one scale."""


def quantization_method(hf_config: Mapping[str, Any]) -> str | None:
    """Returns the name of the format in which a model's weights are quantized, or None if they are not."""
    settings = hf_config.get("quantization_config")
    return None if not settings else str(settings.get("quant_method", "an unnamed format"))


def why_not_dequantized(files: ModelFiles) -> str | None:
    """Returns why the model's quantized weights can't be loaded. Returns None for loadable or unquantized weights."""
    hf_config = files.text_config
    method, advice = quantization_method(hf_config), "Use the model's bf16 weights"
    if method is None or (method == "mxfp4" and hf_config.get("model_type") == "gpt_oss"):
        return None
    if method != "fp8" or has_experts(hf_config):
        return (
            f"its weights are quantized ({method}), and only gpt-oss's MXFP4 and a dense model's fp8 can be "
            f"dequantized. {advice}"
        )
    block = hf_config["quantization_config"].get("weight_block_size")
    for name, tensor in files.tensors().items() if block else ():
        # transformers assumes that all the blocks of a matrix have the same size.
        if not tensor.is_float and any(size > side and size % side for size, side in zip(tensor.shape, block)):  # noqa: B905
            return f"its weights are quantized in blocks of {block}, which don't divide the shape of {name}. {advice}"
    return None


def dequantized_tensors(files: ModelFiles) -> dict[str, TensorHeader]:
    """Returns the headers that the model's tensors have after dequantizing. A weight without scales stays quantized."""
    tensors, method = files.tensors(), quantization_method(files.text_config)
    for name, (shape, _) in list(tensors.items()):
        if method == "fp8" and f"{name}_scale_inv" in tensors:
            del tensors[f"{name}_scale_inv"]
            tensors[name] = TensorHeader(shape, True)
            tensors.pop(f"{name.removesuffix('weight')}activation_scale", None)
        elif method == "mxfp4" and name.endswith("_blocks") and shape[3:] == (_MXFP4_BLOCK_BYTES,):
            weight = name.removesuffix("_blocks")
            if tensors.get(f"{weight}_scales") == TensorHeader(shape[:3], False):
                experts, outputs, blocks, _ = shape
                tensors[weight] = TensorHeader((experts, 2 * _MXFP4_BLOCK_BYTES * blocks, outputs), True)
                del tensors[name], tensors[f"{weight}_scales"]
    return tensors
