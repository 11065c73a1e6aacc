"""What several of a recipe's settings decide together. The mapping and `keys.yaml` read these like keys."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runner.verl.settings import Settings

TRAINER, SCORER, HAS_TASK_LOSS, HAS_DAPO_MANAGER = "#trainer", "#scorer", "#has_task_loss", "#has_dapo_manager"
V1_MODE, HYBRID = "trainer.v1.trainer_mode", "actor_rollout_ref.hybrid_engine"
V1_ASYNC = ("colocate_async", "separate_async")


def _trainer(settings: "Settings") -> str:
    """Only a script names its entry point, so the experimental trainers are also known by the keys that they need."""
    if settings[V1_MODE] in V1_ASYNC and settings["trainer.use_v1"] is not False:
        return str(settings[V1_MODE])
    if "fully_async" in settings.program or settings.stated("async_training.*"):
        return "fully_async"
    return "one_step_off" if "one_step_off" in settings.program or settings[HYBRID] is False else "sync"


def _scorer(settings: "Settings") -> str:
    has_model = settings["reward.reward_model.enable"] is True
    return "model" if has_model and not settings["reward.custom_reward_function.path"] else "function"


def _has_task_loss(settings: "Settings") -> bool:
    """Without task rewards, verl drops the actor's whole loss, its KL and entropy terms included."""
    distils = settings["distillation.enabled"] is True
    return not (distils and settings["distillation.distillation_loss.use_task_rewards"] is False)


def _has_dapo_manager(settings: "Settings") -> bool:
    """DAPO's entry point has it by default, and verl's own has `naive`."""
    name = settings["reward.reward_manager.name"]
    return name == "dapo" or (name is None and "main_ppo" not in settings.program)


DERIVED: dict[str, Callable[["Settings"], Any]] = {
    TRAINER: _trainer,
    SCORER: _scorer,
    HAS_TASK_LOSS: _has_task_loss,
    HAS_DAPO_MANAGER: _has_dapo_manager,
}
