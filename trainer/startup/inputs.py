"""Reads and checks the model's files and the data. The same code runs before a job is queued and on its node."""

import datetime
import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.config import Config
from trainer.config.episodes import HERMES
from trainer.data import PromptSet, load_prompts, load_tokenizer
from trainer.data.end_tokens import find_end_tokens
from trainer.data.image_chats import use_content_parts
from trainer.data.loading import ToolSet
from trainer.data.multi_turn import MultiTurnTemplate
from trainer.data.sft import SftEncoder
from trainer.data.thinking import ResponseDecoder
from trainer.data.token_cache import TokenCache
from trainer.data.tool_choice import ToolSpec
from trainer.envs.tools.format_choice import call_form, choose_format
from trainer.envs.tools.registry import describe_tools
from trainer.errors import BadInput, ErrorCollector, suggest
from trainer.images.processor import ImageProcessor
from trainer.models.files import ModelFiles
from trainer.models.support import model_errors
from trainer.models.vision import why_blind
from trainer.run.date import run_date
from trainer.run.folder import TOKEN_CACHE_VARIABLE, RunFolder
from trainer.startup.aux_model_checks import (
    aux_model_errors,
    processor_errors,
    source_errors,
    template_errors,
    tokenizer_errors,
)
from trainer.types import Ints


@dataclass(frozen=True)
class DataContext:
    """The settings for loading the data that don't come from the config."""

    date: datetime.date = field(default_factory=lambda: datetime.date.today())
    """The date that chat templates use as today's date."""
    cache_folder: Path | None = None
    refuse_damage: bool = True
    """Whether rows that look damaged are an error. If not, they get a warning."""
    for_training: bool = True
    """False for an evaluation, where `reward.by_source` and `reward.terms` may name data sources that no row has."""

    @classmethod
    def of(cls, run: RunFolder) -> "DataContext":
        """Returns the context in which a run is trained or evaluated.

        An existing run's data has already passed the checks, so damaged rows only get a warning.
        """
        folder = Path(os.environ.get(TOKEN_CACHE_VARIABLE) or run.token_cache)
        return cls(run_date(run.read_record()), folder, False) if run.exists() else cls(cache_folder=folder)


@dataclass(frozen=True)
class Inputs:
    """The tokenizer, the tokenized prompts and the tools of a run."""

    tokenizer: Any
    end_tokens: frozenset[int]
    train: PromptSet
    validation: dict[str, PromptSet]
    multi_turn: MultiTurnTemplate | None
    """The template for later turns, or None if episodes have a single turn."""
    call_format: str
    """The format of the model's tool calls, as found from `episode.call_format` and the chat template."""
    tools: Mapping[str, ToolSpec]
    date: datetime.date
    token_files: tuple[Path, ...]
    """The entries of the token cache that hold this data."""
    loss_sets: Mapping[str, PromptSet] = field(default_factory=dict)
    """For supervised training, the held-out chats."""

    def response_text(self, token_ids: Ints) -> str:
        """Decodes a response for the logs, without its special tokens and without a final end token."""
        return self._decoder.for_logs(self._without_end(token_ids))

    def answer_text(self, token_ids: Ints) -> str:
        """Decodes a response into the text that the reward model gets.

        If the model writes its thinking in a separate channel, as gpt-oss does, the thinking is left out.
        """
        return self._decoder.plain(self._without_end(token_ids), [])

    @functools.cached_property
    def _decoder(self) -> ResponseDecoder:
        return ResponseDecoder(self.tokenizer)

    def _without_end(self, token_ids: Ints) -> list[int]:
        tokens: list[int] = token_ids.tolist()
        return tokens[:-1] if tokens and tokens[-1] in self.end_tokens else tokens


def load_inputs(config: Config, with_weights: bool = True, context: DataContext | None = None) -> Inputs:
    """Checks the models, tools and data of a config, and raises all the errors together. The files must be local."""
    errors, files = ErrorCollector(), ModelFiles(config.model.path)
    errors.add(*model_errors(config, files), *(files.weight_errors() if with_weights else ()))
    errors.add(*aux_model_errors(config, lambda key: with_weights))
    tools: Mapping[str, ToolSpec] = {}
    with errors.gather():
        tools = describe_tools(config.episode)
    with errors.gather():
        inputs = load_data(config, tools, context)
    errors.raise_any()
    return inputs


def data_key(config: Config, tools: Mapping[str, ToolSpec]) -> str:
    """Returns a cache key that covers the settings and tools that `load_data` depends on, but not its `context`."""
    sets = {name: held_out.data for name, held_out in config.validation.sets.items()}
    episode = (config.episode.has_tools, bool(config.episode.program), config.episode.call_format)
    distillation = (list(config.distillation.by_source), config.distillation.loss, config.distillation.top_k)
    aux_models = ({key: aux_model.path for key, aux_model in config.aux_models.items()}, distillation)
    sft_limit = config.is_supervised and config.rollout.max_response_tokens
    sources = (list(config.reward.by_source), [term.sources for term in config.reward.terms.values()])
    data = (config.data, sets, config.validation.loss_sets)
    return repr(
        (config.model, data, config.reward.judge.chat_template_kwargs, sources, episode, tools, aux_models, sft_limit)
    )


def load_data(config: Config, tools: Mapping[str, ToolSpec], context: DataContext | None = None) -> Inputs:
    """Loads the tokenizer, and reads and tokenizes the data. This is the slow part of `load_inputs`."""
    context = context or DataContext()
    errors, train, validation, loss_sets = ErrorCollector(), None, {}, {}
    with errors.gather():
        tokenizer = load_tokenizer(config.model, context.date)
        cache = TokenCache(context.cache_folder, Path(config.model.path), tokenizer) if context.cache_folder else None
        errors.add(*tokenizer_errors(config, tokenizer))
        end_tokens = find_end_tokens(ModelFiles(config.model.path), tokenizer)
        if processor := _image_processor(config):
            errors.add(*processor_errors(config, processor))
        if has_tower := not why_blind(ModelFiles(config.model.path)):
            use_content_parts(tokenizer, processor)
        multi_turn, call_format = _multi_turn(config, tokenizer, end_tokens, processor)
        limit = config.rollout.max_response_tokens
        sft_encoder = SftEncoder(tokenizer, config.data, end_tokens, limit, processor) if config.is_supervised else None
        load = functools.partial(
            load_prompts,
            data=config.data,
            tokenizer=tokenizer,
            tool_set=ToolSet(multi_turn, tools) if multi_turn else None,
            cache=cache,
            refuse_damage=context.refuse_damage,
            processor=processor,
            has_tower=has_tower,
        )
        with errors.gather():
            train = load(config.data.train_files, key="data.train", drop_long=True, sft_encoder=sft_encoder)
        for name, held_out in config.validation.sets.items():
            with errors.gather():
                validation[name] = load(held_out.data, key=f"validation.sets.{name}.data", drop_long=False)
        for name, files in config.validation.loss_sets.items():
            with errors.gather():
                loss_sets[name] = load(
                    files, key=f"validation.loss_sets.{name}", drop_long=True, sft_encoder=sft_encoder
                )
    errors.raise_any()
    assert train is not None
    sources = sorted({source for prompts in (train, *validation.values()) for source in prompts.report.sources})
    errors.add(*source_errors(config, train.report.sources))
    errors.add(*template_errors(config, (prompt for data in (train, *validation.values()) for prompt in data.prompts)))
    for source in config.reward.by_source:
        if source not in sources and context.for_training:
            errors.add(f"reward.by_source.{source}: no row has this data_source; {suggest(source, sources)}")
    for name, term in config.reward.terms.items():
        for source in (source for source in term.sources if source not in sources and context.for_training):
            errors.add(f"reward.terms.{name}.sources: no row has the data_source {source}; {suggest(source, sources)}")
    errors.raise_any()
    token_files = tuple(cache.used if cache else ())
    return Inputs(
        tokenizer, end_tokens, train, validation, multi_turn, call_format, tools, context.date, token_files, loss_sets
    )


def _image_processor(config: Config) -> ImageProcessor | None:
    if not config.model.vision:
        keys = {"model.train_vision": config.model.train_vision, "data.image_column": config.data.image_column}
        if key := next(filter(keys.get, keys), None):
            raise BadInput(f"{key}: no row has an image. If images come only from episodes, set model.vision=true")
        return None
    if reason := why_blind(ModelFiles(config.model.path)):
        raise BadInput(f"model.path: {reason}")
    return ImageProcessor(config.model, config.data)


def _multi_turn(
    config: Config, tokenizer: Any, end_tokens: frozenset[int], processor: ImageProcessor | None
) -> tuple[MultiTurnTemplate | None, str]:
    """Returns the template for later turns, if episodes have any, and the format of the model's tool calls."""
    episode, setting = config.episode, config.episode.call_format
    if not (episode.has_tools or episode.program):
        return None, setting
    multi_turn = MultiTurnTemplate(
        tokenizer, config.data.chat_template_kwargs, end_tokens, call_form(setting), processor
    )
    # Whether an agent uses tools is unknown until it runs. So for an agent, `choose_format` is called only if the user
    # has changed `episode.call_format` from its default.
    return multi_turn, choose_format(setting, multi_turn) if episode.has_tools or setting != HERMES else setting
