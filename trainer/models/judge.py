"""Derives the config for the samplers that serve `reward.judge`. It needs no torch."""

from trainer.config import Config
from trainer.config.engines import choose_engine
from trainer.config.judge import COLOCATED_JUDGE_FRACTION
from trainer.config.schema import ValidationConfig
from trainer.models.files import ModelFiles
from trainer.models.rope import context_length

INSTRUCTION_TOKENS = 2048
"""The default of `reward.judge.max_prompt_tokens` includes this many tokens for the instructions to the judge."""


def judge_config(config: Config, on_accelerator: bool = True) -> Config:
    """Returns a config in which the judge takes the policy's place, with its own token limits and engine options."""
    judge, base = config.reward.judge, config.for_aux_model(config.reward.judge)
    engine = choose_engine(config.judge_engine, on_accelerator)
    options = dict(judge.engine_options)
    if engine.memory_pool and on_accelerator and judge.devices == "shared":
        options = {engine.memory_pool.fraction_option: COLOCATED_JUDGE_FRACTION} | options
    wanted = 2 * config.max_sequence_tokens + INSTRUCTION_TOKENS
    room = (context_length(ModelFiles(base.model.path).text_config) or 2**31) - judge.max_response_tokens
    data = {
        "max_prompt_tokens": judge.max_prompt_tokens or max(min(wanted, room), 1),
        "chat_template_kwargs": judge.chat_template_kwargs,
        "system_prompt": None,
    }
    rollout = {
        **judge.model_dump(include={"devices", "tensor_parallel", "max_response_tokens"}),
        **{"engine": engine.name, engine.name: options},
        "max_concurrent_responses": None,
    }
    changes = {
        "model": base.model.model_copy(update={"packing": None}),
        "data": config.data.model_copy(update=data),
        "rollout": base.rollout.model_copy(update=rollout),
        "validation": ValidationConfig(),
    }
    return base.model_copy(update=changes)


def colocated_judge_bytes(config: Config, capacity: int) -> int:
    """Returns the bytes that a colocated judge holds on each device for the whole run.

    `capacity` is the size of one device's memory.
    """
    judge = config.reward.judge
    if judge.path is None or judge.devices != "shared":
        return 0
    engine = choose_engine(config.judge_engine)
    if engine.memory_pool is None:
        return 2 * ModelFiles(judge.path).stored_parameters()
    return int(capacity * float(judge.engine_options.get(engine.memory_pool.fraction_option, COLOCATED_JUDGE_FRACTION)))
