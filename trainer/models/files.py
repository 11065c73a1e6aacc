"""Reads a Hugging Face model's folder without torch: its config, its weight files and its fingerprint."""

import hashlib
import math
import os
import re
import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from trainer.errors import BadInput
from trainer.models.config_defaults import resolved_text_config
from trainer.models.headers import TensorHeader, read_header
from trainer.system.files import read_json

SIDE_PATTERNS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")
WEIGHT_PATTERN = "model*.safetensors"

_WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")
_FINGERPRINTED_NAME = re.compile("config|token|vocab|merges|template|model")
"""Selects the non-weight files for the fingerprint by name, to leave out unrelated files such as a user's notes."""
_SAMPLES, _SAMPLE_BYTES = 128, 2**16
"""The fingerprint reads about 128 evenly spaced pieces of each weight file, and each piece is 64 KiB."""


def side_files(folder: Path) -> list[Path]:
    """Returns a model's files other than its weights: the config, tokenizer, chat template and custom code."""
    found = {file for pattern in SIDE_PATTERNS for file in folder.glob(pattern)}
    return sorted(file for file in found if not file.name.endswith(".index.json") and file.name != "baton.json")


def copy_side_files(source: Path, target: Path, exclude: str = "") -> list[Path]:
    """Copies a model's `side_files` to `target`, and returns the copies. A file named `exclude` is skipped."""
    target.mkdir(exist_ok=True)
    return [shutil.copyfile(file, target / file.name) for file in side_files(source) if file.name != exclude]


class ModelFiles:
    """The files in a local Hugging Face model folder."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        if not (self.folder / "config.json").is_file():
            problem = f"it has no config.json{self._adapter_hint()}" if self.folder.exists() else "it does not exist"
            raise BadInput(f"model.path: {folder} is not a model folder: {problem}")

    @cached_property
    def config(self) -> dict[str, Any]:
        config: dict[str, Any] = read_json(self.folder / "config.json")
        return config

    @cached_property
    def stated_text_config(self) -> dict[str, Any]:
        """The language model's settings in `config.json`. A model with a tower has them under the key `text_config`."""
        return self.config | (self.config.get("text_config") or {})

    @cached_property
    def text_config(self) -> dict[str, Any]:
        """The language model's settings, with transformers' defaults for any that `config.json` omits."""
        return self.stated_text_config | resolved_text_config(self.config)

    @property
    def has_nested_config(self) -> bool:
        """Whether the language model is only a part of the model, with a config of its own."""
        return self.text_config.get("model_type") != self.config.get("model_type")

    def end_tokens(self, tokenizer_end: int | None) -> frozenset[int]:
        """Returns the IDs of all EOS tokens.

        The tokenizer, config and generation config often disagree, so the tokens from all three are included.
        """
        generation = self.folder / "generation_config.json"
        sources = [self.config, self.stated_text_config, read_json(generation) if generation.is_file() else {}]
        named = [tokenizer_end, *(source.get("eos_token_id") for source in sources)]
        tokens = (token for entry in named for token in (entry if isinstance(entry, list) else [entry]))
        return frozenset(token for token in tokens if token is not None)

    def weight_files(self) -> list[Path]:
        """Returns the files that should hold the weights: a single file, or the shards that an index names."""
        single, index = self._weight_paths()
        shards = [self.folder / name for name in sorted(set(_weight_map(index).values()))]
        # Saving a model as one file can leave the index of an earlier save behind.
        is_stale = single.is_file() and single not in shards and not all(shard.is_file() for shard in shards)
        return [single] if is_stale or not shards else shards

    def _weight_paths(self) -> tuple[Path, Path]:
        """Returns the paths of the unsharded weight file and of the shards' index. Either file may be missing.

        The paths are for safetensors, unless the folder has only the `.bin` format.
        """
        pairs = [(self.folder / name, self.folder / f"{name}.index.json") for name in _WEIGHT_NAMES]
        return next((pair for pair in pairs if any(path.is_file() for path in pair)), pairs[0])

    def loaded_files(self) -> list[Path]:
        """Returns the existing weight files that transformers would read. It prefers a single file to shards."""
        single, _ = self._weight_paths()
        return [single] if single.is_file() else [file for file in self.weight_files() if file.is_file()]

    def tensors(self) -> dict[str, TensorHeader]:
        """Returns the tensor headers of the intact weight files."""
        return {name: tensor for file in self.loaded_files() for name, tensor in (read_header(file) or {}).items()}

    def indexed_names(self) -> list[str]:
        """Returns the names of the tensors that the index lists, or an empty list if there is no index."""
        return list(_weight_map(self._weight_paths()[1]))

    def weight_names(self) -> list[str]:
        """Returns the names of the weight tensors, or an empty list if no weights or index have been downloaded."""
        return self.indexed_names() or list(self.tensors())

    def stored_parameters(self) -> int:
        """Counts the parameters in the weight files that have been downloaded."""
        return sum(math.prod(tensor.shape) for tensor in self.tensors().values())

    def weight_errors(self) -> Iterator[str]:
        """Yields a message for each weight file that is missing, unreadable or incomplete."""
        single, index = self._weight_paths()
        if not single.is_file() and _weight_map(index) and "metadata" not in read_json(index):
            yield f'model.path: transformers can\'t read {index}; add "metadata": {{}} to it'
        for file in dict.fromkeys([*self.weight_files(), *filter(Path.is_file, [single])]):
            if not file.is_file():
                yield f"model.path: the weight file {file} is missing{self._adapter_hint()}"
            elif not os.access(file, os.R_OK):
                yield f"model.path: you lack permission to read the weight file {file}; its owner can run chmod a+r"
            elif file.suffix == ".bin" and read_header(file) is None:
                yield (
                    f"model.path: the weight file {file} is cut short or damaged, or is in an unusual format of "
                    "torch.save; fetch it again, or convert it to safetensors"
                )
            elif read_header(file) is None:
                yield f"model.path: the weight file {file} is cut short or damaged; delete it and fetch it again"

    def _adapter_hint(self) -> str:
        if not (self.folder / "adapter_config.json").is_file():
            return ""
        return ". The folder holds a LoRA adapter; merge it into its base model, and use the merged model's path"

    def fingerprint(self) -> str:
        """Returns a hash of the model's small files and its weights.

        The weights are too large to read in full, so only evenly spaced samples of them are hashed.
        """
        digest = hashlib.sha256()
        for file in side_files(self.folder):
            if _FINGERPRINTED_NAME.search(file.name):
                digest.update(file.name.encode() + file.read_bytes())
        for file in self.weight_files():
            size = file.stat().st_size
            digest.update(str(size).encode())
            with file.open("rb") as stream:
                for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                    stream.seek(start)
                    digest.update(stream.read(_SAMPLE_BYTES))
        return digest.hexdigest()[:16]


def _weight_map(index: Path) -> dict[str, str]:
    """Returns the file name for each tensor in an index, or an empty dict if there is no such file."""
    if not index.is_file():
        return {}
    content = read_json(index)
    names = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(names, dict) or not names or not all(isinstance(name, str) for name in names.values()):
        raise BadInput(f"model.path: {index} has no weight_map from tensors to files; delete it and fetch it again")
    return names
