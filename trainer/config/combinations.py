"""Checks which training methods can be combined: a critic, a reward model, distillation and SFT."""

from collections.abc import Iterator

from trainer.config.algorithms import loss_spec
from trainer.config.engines import VLLM
from trainer.config.judge import JUDGE, JudgeConfig
from trainer.config.schema import Config
from trainer.score import NO_REWARD
from trainer.system.user_code import names_a_file

_UNUSED_IN_SFT = (
    *("trainer.mode", "rollout.samples_per_prompt", "rollout.temperature", "reward.overlong_buffer_tokens"),
    *("algorithm.advantage", "algorithm.dynamic_sampling", "algorithm.importance.level", "algorithm.kl.apply_to"),
    *("reward.model.path", "distillation.teacher.path", "distillation.by_source", "episode.environment"),
    *("algorithm.filter", "data.curriculum", "episode.script", "episode.command", "algorithm.router_replay"),
)


def combination_errors(config: Config) -> Iterator[tuple[str, str]]:
    """Yields a dotted key and a message for each combination of methods that can't work."""
    reward, algorithm, distillation = config.reward, config.algorithm, config.distillation
    for source, teacher in distillation.by_source.items():
        if teacher.path is None:
            yield f"distillation.by_source.{source}.path", "missing"
    if distillation.teachers and loss_spec(algorithm.loss).needs_statistic:
        yield (
            "algorithm.loss",
            f"{algorithm.loss} computes a statistic of the advantages before distillation is applied, so it "
            "would leave the teacher out; use ppo_clip",
        )
    if distillation.teachers and not distillation.task_weight and algorithm.kl.apply_to == "reward":
        yield (
            "algorithm.kl.apply_to",
            "a KL penalty in the reward has no effect, because distillation.task_weight=0 makes training ignore the "
            "reward; set this key to `loss`",
        )
    for key, value in (("model.qat", config.model.qat), ("rollout.weight_precision", config.rollout.weight_precision)):
        if value not in (None, "auto") and config.model.lora.rank:
            yield key, "quantizes the updated model weights, but with LoRA only the adapter changes; remove this key"
    if config.model.qat and config.trainer.compile:
        yield "trainer.compile", "conflicts with model.qat: compiled layers round weights differently from the export"
    if algorithm.router_replay and config.rollout.engine_option(VLLM, "enable_prefix_caching") is False:
        yield (
            "algorithm.router_replay",
            "this works only with prefix caching, because vLLM otherwise doesn't report which experts it chose; "
            "remove rollout.vllm.enable_prefix_caching=false",
        )
    if config.trainer.recomputed_layers is not None and config.trainer.gradient_checkpointing is not None:
        yield "trainer.recomputed_layers", "conflicts with trainer.gradient_checkpointing; set one of them to null"
    replacing = {
        "model.lora.rank": config.model.lora.rank,
        "model.qat": config.model.qat,
        "trainer.liger": config.trainer.liger,
    }
    for key in (key for key, value in replacing.items() if value and config.trainer.tensor_parallel > 1):
        yield (
            "trainer.tensor_parallel",
            f"{key} replaces the modules that tensor parallelism would split; use trainer.sequence_parallel",
        )
    is_episodic = config.episode.has_tools or config.episode.program
    functions = (reward, *reward.by_source.values(), *reward.terms.values())
    if is_episodic or any(entry.function != NO_REWARD for entry in functions):
        return
    if config.data.curriculum and not names_a_file(config.data.curriculum):
        yield "data.curriculum", f"needs the reward function's accuracy, but reward.function is `{NO_REWARD}`"
    if algorithm.dynamic_sampling and not algorithm.filter:
        yield "algorithm.dynamic_sampling", f"filters by the reward's accuracy, but reward.function is `{NO_REWARD}`"
    if reward.model.path is None and config.learns_from_reward:
        yield "reward.function", f"`{NO_REWARD}` leaves nothing to learn from; name a function, or reward.model.path"
    elif reward.model.path is None and config.validation.sets:
        yield "validation.sets", f"nothing would score them, since reward.function is `{NO_REWARD}`"


def combination_conditions(config: Config) -> Iterator[tuple[str, bool, str]]:
    """Yields `(key, has_effect, requirement)` for each key that only some training methods read.

    `requirement` names the setting without which the key does nothing.
    """
    distillation = config.distillation
    for key in ("critic.path", "critic.lr", "critic.value_clip", "critic.warmup_steps"):
        yield key, config.has_critic, "algorithm.advantage=gae"
    for key in ("critic", "reward.model", "distillation.teacher"):
        yield f"{key}.revision", key in config.aux_models, f"{key}.path"
    for name in JudgeConfig.model_fields:
        yield f"{JUDGE}.{name}", config.reward.judge.path is not None, f"{JUDGE}.path"
    yield "rollout.expert_parallel", config.rollout.tensor_parallel > 1, "rollout.tensor_parallel"
    yield (
        "model.train_routers",
        config.model.lora.rank is None,
        "full fine-tuning (LoRA always freezes the routers)",
    )
    yield "validation.loss_sets", config.is_supervised, "algorithm.loss=supervised"
    yield "reward.model.weight", config.reward.model.path is not None, "reward.model.path"
    for key in ("loss", "coefficient", "task_weight"):
        yield f"distillation.{key}", bool(distillation.teachers), "distillation.teacher.path"
    yield "distillation.top_k", distillation.loss == "forward_kl", "distillation.loss=forward_kl"
    if config.is_supervised:
        yield from ((key, False, "sampling, which algorithm.loss=supervised turns off") for key in _UNUSED_IN_SFT)
    else:
        yield "algorithm.advantage", config.learns_from_reward, "distillation.task_weight"
