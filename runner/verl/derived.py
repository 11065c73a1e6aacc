"""Computes derived settings, whose values depend on one or more of verl's keys.

The name of a derived setting starts with `#`. The mapping rules and `keys.yaml` use these names like ordinary keys.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from runner.verl.vision import is_named_for_vision

if TYPE_CHECKING:
    from runner.verl.settings import Settings

TRAINER, SCORER, HAS_TASK_LOSS, HAS_DAPO_MANAGER = "#trainer", "#scorer", "#has_task_loss", "#has_dapo_manager"
V1_MODE, HYBRID = "trainer.v1.trainer_mode", "actor_rollout_ref.hybrid_engine"
V1_ASYNC = ("colocate_async", "separate_async")
MAY_BE_OLD, LOOKS_OLD, SETS_ENTROPY = "#may_be_old", "#looks_old", "#sets_entropy"
ENGINE = "#engine"
MEGATRON, VEOMNI = "actor_rollout_ref.actor.megatron", "actor_rollout_ref.actor.veomni"
REPLAY = "actor_rollout_ref.actor.router_replay.mode"
ROLLOUT_NAME, ROLLOUT_EXPERTS = "actor_rollout_ref.rollout.name", "actor_rollout_ref.rollout.expert_parallel_size"

_NEEDS_VLLM = (
    *(ROLLOUT_EXPERTS, f"{MEGATRON}.expert_model_parallel_size", f"{VEOMNI}.expert_parallel_size", REPLAY),
    *("actor_rollout_ref.rollout.quantization", "actor_rollout_ref.model.mtp.enable_rollout"),
)
"""The keys that turn on a feature which Baton supports with vLLM, but not with SGLang."""

_OLD_KEYS = (
    "data.val_batch_size",
    "actor_rollout_ref.actor.ppo_micro_batch_size",
    "actor_rollout_ref.actor.fsdp_config.grad_offload",
)
"""Keys that were usual in verl 0.2, and were deprecated or removed later."""


def _trainer(settings: "Settings") -> str:
    """Returns which of verl's trainers the recipe runs.

    A shell script shows the trainer through the Python module that it launches. A YAML config or a list of overrides
    names no module, so the experimental trainers are also recognized by the keys that they need.
    """
    if settings[V1_MODE] in V1_ASYNC and settings["trainer.use_v1"] is not False:
        return str(settings[V1_MODE])
    if "fully_async" in settings.program or settings.keys_set("async_training.*"):
        return "fully_async"
    return "one_step_off" if "one_step_off" in settings.program or settings[HYBRID] is False else "sync"


def _scorer(settings: "Settings") -> str:
    """Returns what scores the responses: `model` for a reward model, or `function` for a reward function."""
    has_model = settings["reward.reward_model.enable"] is True
    return "model" if has_model and not settings["reward.custom_reward_function.path"] else "function"


def _engine(settings: "Settings") -> str:
    """Returns the generation engine for the converted job.

    The engine is `sglang` if the recipe asks for SGLang, and Baton's SGLang sampler supports every feature that the
    recipe uses. Otherwise the engine is `vllm`.
    """
    needs_vllm = any(
        settings[key] not in (None, False, "disabled") and str(settings[key]) != "1" for key in _NEEDS_VLLM
    )
    has_images = is_named_for_vision(str(settings["actor_rollout_ref.model.path"]))
    return "sglang" if settings[ROLLOUT_NAME] == "sglang" and not (needs_vllm or has_images) else "vllm"


def _has_task_loss(settings: "Settings") -> bool:
    """Returns whether verl trains on the actor's usual RL loss.

    In distillation without task rewards, verl drops that whole loss, including its KL and entropy terms.
    """
    distils = settings["distillation.enabled"] is True
    return not (distils and settings["distillation.distillation_loss.use_task_rewards"] is False)


def _has_dapo_manager(settings: "Settings") -> bool:
    """Returns whether the recipe uses DAPO's reward manager.

    If the recipe names no manager, the answer is False only for a script that launches `main_ppo`. It is True for any
    other script, and for a YAML config or a list of overrides, since these name no entry point.
    """
    name = settings["reward.reward_manager.name"]
    return name == "dapo" or (name is None and "main_ppo" not in settings.program)


def _may_be_old(settings: "Settings") -> bool:
    """Returns whether the recipe may be for verl 0.3 or older, which had no `use_kl_in_reward`."""
    return not settings.keys_set("algorithm.use_kl_in_reward")


def _looks_old(settings: "Settings") -> bool:
    """Returns whether the recipe is probably for verl 0.3 or older."""
    return _may_be_old(settings) and any(settings[key] is not None for key in _OLD_KEYS)


DERIVED: dict[str, Callable[["Settings"], Any]] = {
    TRAINER: _trainer,
    SCORER: _scorer,
    ENGINE: _engine,
    HAS_TASK_LOSS: _has_task_loss,
    HAS_DAPO_MANAGER: _has_dapo_manager,
    MAY_BE_OLD: _may_be_old,
    LOOKS_OLD: _looks_old,
    SETS_ENTROPY: lambda settings: bool(settings.keys_set("actor_rollout_ref.actor.entropy_coeff")),
}
