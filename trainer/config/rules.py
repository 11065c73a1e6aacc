"""Finds the errors that involve several config keys. The schema misses these, since it validates each key alone."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trainer.config.algorithms import ADVANTAGES, LOSSES, advantage_spec, loss_spec
from trainer.config.combinations import combination_conditions, combination_errors
from trainer.config.engines import ENGINES, choose_engine
from trainer.config.episodes import episode_errors
from trainer.config.schema import Config, RewardConfig
from trainer.errors import suggest
from trainer.score import CODE, MATH, NO_REWARD, RESERVED_FIELDS
from trainer.system.user_code import names_a_file

KeyProblem = tuple[str, str]
"""A dotted key, and what is wrong with it."""

REWARDS = (MATH, CODE, NO_REWARD)
CURRICULA = ("retire_solved",)
_SET_NAME, _SET_NAME_RULE = r"[\w-][\w.-]*", "a set's name may hold only letters, digits, `_`, `-` and `.`"


def config_errors(config: Config) -> Iterator[KeyProblem]:
    """Yields every conflict between keys, and the keys that are set but have no effect (see `_conditions`)."""
    yield from _size_errors(config)
    yield from _name_errors(config)
    yield from _validation_errors(config)
    yield from episode_errors(config)
    yield from combination_errors(config)
    for key, has_effect, requirement in (*_conditions(config), *combination_conditions(config)):
        if not has_effect and _is_changed(config, key):
            yield key, f"does nothing without {requirement}; remove it, or set it to null"


def unused_key_warnings(config: Config) -> Iterator[str]:
    """Yields a warning for each key that has no effect but is tolerated.

    Such a key is often left over after a common override: turning off validation, turning off wandb, or replacing a Hub
    model with a local folder. An error would force the user to remove the leftover key as well.
    """
    if config.validation.every_steps and not (config.validation.sets or config.validation.loss_sets):
        yield "validation.every_steps has no effect here: there are no validation.sets."
    if config.logging.filtered_groups and not config.filters_groups:
        yield "logging.filtered_groups has no effect here: no groups are filtered."
    if _is_changed(config, "logging.project") and "wandb" not in config.logging.trackers:
        yield "logging.project has no effect here: wandb is not among logging.trackers."
    for key, path in config.model_paths.items():
        # In a run's stored config, a Hub name has been replaced by the revision's folder under `snapshots/` in the Hub
        # cache. The revision did have an effect there, so that path gets no warning.
        is_local_folder = Path(path).is_absolute() and Path(path).parent.name != "snapshots"
        if is_local_folder and config.aux_models.get(key, config.model).revision != "main":
            yield f"{key}.revision has no effect here: {key}.path is a folder."


def _size_errors(config: Config) -> Iterator[KeyProblem]:
    trainer, rollout, algorithm = config.trainer, config.rollout, config.algorithm
    if trainer.steps is None and trainer.data_epochs is None:
        yield "trainer.steps", "missing; give it or trainer.data_epochs"
    if trainer.steps is not None and trainer.data_epochs is not None:
        yield "trainer.data_epochs", "conflicts with trainer.steps; set one of them to null"
    if trainer.prompts_per_step % (trainer.prompts_per_update or 1):
        yield (
            "trainer.prompts_per_update",
            f"must divide trainer.prompts_per_step, {trainer.prompts_per_step}",
        )
    longest = config.data.max_prompt_tokens + rollout.max_response_tokens
    if trainer.max_tokens_per_device < (minimum := math.ceil(longest / trainer.sequence_parallel)):
        yield (
            "trainer.max_tokens_per_device",
            f"{trainer.max_tokens_per_device} can't hold the longest sequence; raise it to {minimum}, "
            "raise trainer.sequence_parallel, or lower data.max_prompt_tokens or rollout.max_response_tokens",
        )
    compares = advantage_spec(algorithm.advantage).compares_group and config.learns_from_reward
    filters_by_accuracy = algorithm.dynamic_sampling and not algorithm.filter
    if rollout.samples_per_prompt == 1 and (compares or filters_by_accuracy):
        method = "dynamic sampling" if filters_by_accuracy else algorithm.advantage
        yield (
            "rollout.samples_per_prompt",
            f"{method} compares the responses to a prompt, so it needs at least 2",
        )
    if config.reward.overlong_buffer_tokens > rollout.max_response_tokens:
        yield (
            "reward.overlong_buffer_tokens",
            f"exceeds rollout.max_response_tokens, {rollout.max_response_tokens}",
        )
    if algorithm.cov_bounds[0] >= algorithm.cov_bounds[1]:
        yield "algorithm.cov_bounds", "the first bound must be below the second"


def reward_errors(reward: RewardConfig) -> Iterator[KeyProblem]:
    yield from _unknown_name_errors("reward.function", reward.function, REWARDS)
    for source, entry in reward.by_source.items():
        yield from _unknown_name_errors(f"reward.by_source.{source}", entry.function, REWARDS)
    for name, term in reward.terms.items():
        yield from _unknown_name_errors(f"reward.terms.{name}", term.function, (MATH, CODE))
        if name in RESERVED_FIELDS or not re.fullmatch(r"\w[\w-]*", name):
            taken = (
                "Baton already logs a value under this name"
                if name in RESERVED_FIELDS
                else "use letters, digits, `_` and `-`"
            )
            yield f"reward.terms.{name}", f"choose another name: {taken}"


def _unknown_name_errors(key: str, name: str, built_in: Sequence[str]) -> Iterator[KeyProblem]:
    if not names_a_file(name) and name not in built_in:
        yield key, f"{name!r} is neither built in nor FILE.py:FUNCTION; {suggest(name, built_in)}"


def _name_errors(config: Config) -> Iterator[KeyProblem]:
    yield from _unknown_name_errors("algorithm.advantage", config.algorithm.advantage, list(ADVANTAGES))
    yield from _unknown_name_errors("algorithm.loss", config.algorithm.loss, list(LOSSES))
    if config.data.curriculum:
        yield from _unknown_name_errors("data.curriculum", config.data.curriculum, CURRICULA)
    yield from reward_errors(config.reward)
    for engine in ENGINES.values():
        for key in config.rollout.engine_options(engine):
            if reason := engine.reserved_options.get(key.replace("-", "_")):
                yield f"rollout.{engine.name}.{key}", f"Baton sets this itself: {reason}"
        option = engine.kv_cache_dtype_option
        if config.rollout.kv_cache_precision != "auto" and config.rollout.engine_option(engine, option):
            yield f"rollout.{engine.name}.{option}", "rollout.kv_cache_precision sets this too; remove one of them"
    judge_engine = choose_engine(config.judge_engine)
    for key in config.reward.judge.engine_options:
        if key.replace("-", "_") in judge_engine.reserved_options:
            yield f"reward.judge.engine_options.{key}", "Baton sets this itself, from the other keys of reward.judge"
    template = config.data.prompt_template
    if template is not None and "{prompt}" not in template:
        yield "data.prompt_template", "must hold {prompt}, which stands for the row's text"


def _validation_errors(config: Config) -> Iterator[KeyProblem]:
    for name, held_out in config.validation.sets.items():
        key = f"validation.sets.{name}"
        if not re.fullmatch(_SET_NAME, name):
            yield key, _SET_NAME_RULE
        is_greedy = held_out.temperature == 0 or (held_out.temperature is None and held_out.samples_per_prompt == 1)
        if is_greedy and (held_out.top_p < 1 or held_out.top_k):
            yield key, "top_p and top_k do nothing in greedy decoding; give a temperature above 0"
    known = [
        f"val-core/{name}/{metric}@{held_out.samples_per_prompt}"
        for name, held_out in config.validation.sets.items()
        for metric in ("acc/mean", "reward/mean", *(("acc/pass",) if held_out.samples_per_prompt > 1 else ()))
    ]
    for name in config.validation.loss_sets:
        known.append(f"val-core/{name}/loss")
        if not re.fullmatch(_SET_NAME, name):
            yield f"validation.loss_sets.{name}", _SET_NAME_RULE
    best = config.checkpoint.keep_best
    if best is not None and best not in known:
        yield (
            "checkpoint.keep_best",
            f"no such metric; {suggest(best, known) if known else 'add validation.sets'}",
        )


def _conditions(config: Config) -> Iterator[tuple[str, bool, str]]:
    """Yields `(key, has_effect, requirement)` for each key that depends on another key.

    `requirement` names the setting without which the key does nothing.
    """
    algorithm, checkpoint = config.resolved_algorithm, config.checkpoint

    for key in ("alpha", "targets"):
        yield f"model.lora.{key}", config.model.lora.rank is not None, "model.lora.rank"
    for kind, chosen, table in (
        ("loss", loss_spec(algorithm.loss), LOSSES),
        ("advantage", advantage_spec(algorithm.advantage), ADVANTAGES),
    ):
        for key in dict.fromkeys(key for spec in table.values() for key in spec.options):
            readers = " or ".join(name for name, spec in table.items() if key in spec.options)
            yield f"algorithm.{key}", key in chosen.options, f"algorithm.{kind}={readers}"
    yield "trainer.max_lag", config.trainer.mode == "async", "trainer.mode=async"
    yield "algorithm.max_filtered_batches", config.filters_groups, "algorithm.dynamic_sampling"
    has_custom_part = algorithm.filter is not None or any(map(names_a_file, (algorithm.advantage, algorithm.loss)))
    yield "algorithm.kwargs", has_custom_part, "a custom algorithm.advantage, algorithm.loss or algorithm.filter"
    yield "data.curriculum_kwargs", config.data.curriculum is not None, "data.curriculum"
    for key in ("apply_to", "estimator", "target"):
        yield f"algorithm.kl.{key}", algorithm.kl.coefficient > 0, "algorithm.kl.coefficient"
    yield "algorithm.kl.horizon_responses", algorithm.kl.target is not None, "algorithm.kl.target"
    for key in ("cap", "normalize"):
        yield f"algorithm.importance.{key}", algorithm.importance.level != "off", "algorithm.importance.level"
    yield "reward.overlong_penalty", config.reward.overlong_buffer_tokens > 0, "reward.overlong_buffer_tokens"
    yield "optim.final_lr_fraction", config.optim.schedule != "constant", "optim.schedule=linear or cosine"
    yield "validation.job_devices", bool(config.validation.sets), "validation.sets"
    keeps_more = checkpoint.keep_best is not None or checkpoint.keep_every_steps is not None
    yield "checkpoint.kept_contents", keeps_more, "checkpoint.keep_best or checkpoint.keep_every_steps"


def _is_changed(config: Config, key: str) -> bool:
    """Returns whether a key differs from its default."""
    *path, name = key.split(".")
    section: Any = functools.reduce(getattr, path, config)
    return bool(getattr(section, name) != type(section).model_fields[name].get_default(call_default_factory=True))
