"""Finds the linear layers that LoRA can target, from the names in a model's weight files. It needs no torch."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainer.models.files import ModelFiles
from trainer.models.shape import has_experts
from trainer.models.tensor_names import is_skipped, language_model_name

ATTENTION_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj")
LLAMA_TARGETS = (*ATTENTION_TARGETS, "gate_proj", "up_proj", "down_proj")

_WEIGHT_IN_LAYER = re.compile(r"\.\d+\.((?:\w+\.)*)([A-Za-z_]\w*)\.weight$")
"""Matches a weight in a numbered layer. The groups are the module's path within the layer, and the module's name."""
_NOT_LINEAR = re.compile(r"norm|^ln|conv_?1d|conv$|embed|^lm_head$")
_UNTRAINED = re.compile(r"vision|visual|image|audio|indexer")
"""Matches the modules that get no gradient from text: towers, and the indexer of sparse attention."""
_IN_MIXTURE = re.compile(r"mlp|moe|expert|router|feed_?forward|ffn|(^|\.)gate$")
_RECURRENT_MIXERS = frozenset({"linear_attn", "mamba", "mixer", "conv", "temporal_block"})
_MAMBA_MIXERS = frozenset({"mamba", "mixer"})
_READ_BY_MAMBA = frozenset({"dt_proj", "out_proj", "x_proj"})
"""The modules whose weights Mamba's layers pass straight to their kernels."""
_RENAMED_TYPES = frozenset(
    {
        *("axk2", "bailing_hybrid", "deepseek_v4", "ergo", "exaone", "hrm_text", "inkling2_loop_text", "inkling2_text"),
        *("lara_mini", "lfm3", "param2moe", "sarvam_moe"),
    }
)
"""The model types whose linear modules are renamed when transformers loads the weight files."""
_IN_MLP = "LoRA is not supported on the MLPs, experts or routers of a mixture of experts"


@dataclass(frozen=True)
class Targets:
    """The names of a model's linear modules. As in peft, a name such as `q_proj` selects every module of that name."""

    default: list[str]
    allowed: list[str] | None
    """The names that can be adapted, or None if transformers renames the modules or no weights are downloaded."""
    refused: dict[str, str]
    """Maps each name that can't be adapted to the reason."""

    @classmethod
    def of(cls, files: ModelFiles) -> Targets:
        is_moe = has_experts(files.text_config)
        usual = ATTENTION_TARGETS if is_moe else LLAMA_TARGETS
        if files.text_config.get("model_type") in _RENAMED_TYPES:
            return cls([], None, {})
        if not files.weight_names():
            return cls(list(usual), None, {name: _IN_MLP for name in LLAMA_TARGETS if name not in usual})
        modules = set(_linear_modules(files))
        refused = {name: reason for path, name in modules if (reason := _why_refused(path, name, is_moe))}
        allowed = {name for _, name in modules} - refused.keys()
        # If a model has Llama's projections, the default targets are these projections and the modules of any recurrent
        # layers. Other modules, such as small extra gates, are left out. For any other model, the default is every
        # module that can be adapted.
        recurrent = {name for path, name in modules if _RECURRENT_MIXERS.intersection(path)}
        default = allowed & {*usual, *recurrent} if allowed.issuperset(usual) else allowed
        return cls(in_order(default), in_order(allowed), refused)

    def errors(self, names: Sequence[str]) -> Iterator[str]:
        """Yields a message for each reason why the names in `model.lora.targets` can't be adapted."""
        fix = f"choose among {', '.join(self.allowed or self.default)}" if self.default else "train all its weights"
        refused = [name for name in names if name in self.refused]
        for reason in dict.fromkeys(self.refused[name] for name in refused):
            listed = ", ".join(name for name in refused if self.refused[name] == reason)
            yield f"model.lora.targets: {listed} can't be adapted, because {reason}; {fix}"
        if self.allowed is None:
            if not names and not self.default:
                yield (
                    "model.lora.targets: missing, and this model type has no default; name the modules as transformers "
                    "does, which differs from the weight files"
                )
            return
        if absent := [name for name in names if name not in self.allowed and name not in self.refused]:
            yield f"model.lora.targets: the model has no {', '.join(absent)}; {fix}"
        elif not names and not self.default:
            yield f"model.lora: the model's layers have no linear module that can be adapted; {fix}"


def in_order(names: set[str]) -> list[str]:
    """Returns the names in the order that checkpoints record: Llama's projections, then the others alphabetically."""
    return [name for name in LLAMA_TARGETS if name in names] + sorted(names.difference(LLAMA_TARGETS))


def _linear_modules(files: ModelFiles) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yields (path within the layer, name) for each linear module in the language model's layers."""
    headers = files.tensors()
    for stored in files.weight_names():
        name = language_model_name(stored) if files.has_nested_config else stored
        if name is None or is_skipped(stored, files.text_config) or _UNTRAINED.search(name):
            continue
        if not (match := _WEIGHT_IN_LAYER.search(name)):
            continue
        # A linear module's weight is 2-D. Until the weights are downloaded, only their index is there. It has no
        # shapes, so a module is then judged by its name alone.
        if (stored not in headers or len(headers[stored].shape) == 2) and not _NOT_LINEAR.search(match[2]):
            yield tuple(match[1].split(".")[:-1]), match[2]


def _why_refused(path: tuple[str, ...], name: str, is_moe: bool) -> str | None:
    if is_moe and _IN_MIXTURE.search(".".join((*path, name))):
        return _IN_MLP
    if name in _READ_BY_MAMBA and _MAMBA_MIXERS.intersection(path):
        return "Mamba's layers read the weight directly, and would ignore an adapter"
    return None
