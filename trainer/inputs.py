"""Reads and checks the model's files and the data, in the same way before the queue and on the node."""

from dataclasses import dataclass
from typing import Any

from trainer.config import Config
from trainer.config.layers import suggest
from trainer.data import PromptSet, load_prompts, load_tokenizer
from trainer.errors import Faults
from trainer.model_checks import model_faults
from trainer.model_files import ModelFiles
from trainer.types import Ints


@dataclass(frozen=True)
class Inputs:
    tokenizer: Any
    end_tokens: frozenset[int]
    train: PromptSet
    validation: dict[str, PromptSet]

    def response_text(self, token_ids: Ints) -> str:
        """As a reward function sees it: without special tokens, or an end token that isn't marked as one."""
        tokens = token_ids.tolist()
        if tokens and tokens[-1] in self.end_tokens:
            tokens.pop()
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))


def load_inputs(config: Config, with_weights: bool = True) -> Inputs:
    """Of a config whose sources are local."""
    faults, files = Faults(), ModelFiles(config.model.path)
    faults.add(*model_faults(config, files), *(files.weight_faults() if with_weights else ()))
    with faults.gather():
        inputs = load_data(config)
    faults.raise_any()
    return inputs


def load_data(config: Config) -> Inputs:
    """The part that is slow. It depends on `model`, `data`, the sets' files and the names in `reward.by_source`."""
    faults, train, validation = Faults(), None, {}
    with faults.gather():
        tokenizer = load_tokenizer(config.model)
        with faults.gather():
            train = load_prompts(config.data.train, config.data, tokenizer, key="data.train", drop_long=True)
        for name, held_out in config.validation.sets.items():
            with faults.gather():
                key = f"validation.sets.{name}.data"
                validation[name] = load_prompts(held_out.data, config.data, tokenizer, key=key, drop_long=False)
    faults.raise_any()
    assert train is not None
    sources = sorted({source for prompts in (train, *validation.values()) for source in prompts.report.sources})
    for source in config.reward.by_source:
        if source not in sources:
            faults.add(f"reward.by_source.{source}: no row has this data_source; {suggest(source, sources)}")
    faults.raise_any()
    return Inputs(tokenizer, ModelFiles(config.model.path).end_tokens(tokenizer.eos_token_id), train, validation)
