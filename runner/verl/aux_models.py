"""Lists the mapping rules for the auxiliary models: the critic, the reward model and distillation teachers."""

from collections.abc import Callable, Iterator
from typing import Any

from runner.verl.derived import HAS_TASK_LOSS, SCORER
from runner.verl.rules import Approximate, Rule, Unconvertible
from runner.verl.unknowns import drop_unknowns, with_placeholders
from runner.verl.values import RecipePath, model, required
from trainer.score import NO_REWARD

ACTOR, REWARD_MODEL = "actor_rollout_ref.actor", "reward.reward_model"
LOSS, TEACHERS = "distillation.distillation_loss", "distillation.teacher_models.*"
USE_TASK_REWARDS, USE_POLICY_GRADIENT = f"{LOSS}.use_task_rewards", f"{LOSS}.use_policy_gradient"

GAE = {"algorithm.adv_estimator": ("gae",), HAS_TASK_LOSS: (True,)}
DISTILLATION = {"distillation.enabled": (True,)}

_SHARED_WITH_POLICY = {
    "ppo_mini_batch_size": "trainer.prompts_per_update",
    "ppo_epochs": "trainer.epochs_per_step",
    "loss_agg_mode": "algorithm.aggregation",
    "grad_clip": "optim.max_grad_norm",
    "optim.betas": "optim.betas",
    "optim.weight_decay": "optim.weight_decay",
}
"""The settings that Baton's critic shares with the policy. Maps each verl key under `critic` to Baton's key."""


def critic_rules() -> Iterator[Rule]:
    paths = ("critic.model.path", "actor_rollout_ref.model.path")
    yield Rule("algorithm.gae_lambda", "algorithm.lam", when=GAE)
    yield Rule("critic.path", *paths, convert=_critic_path, on_unknown=with_placeholders, when=GAE)
    yield Rule("critic.lr", "critic.optim.lr", when=GAE)
    yield Rule("critic.value_clip", "critic.cliprange_value", when=GAE)
    yield Rule("critic.warmup_steps", "trainer.critic_warmup", convert=_critic_warmup, when=GAE)
    yield Rule(
        "critic.warmup_steps", "trainer.critic_warmup", *GAE, convert=_warmup_without_critic, on_unknown=drop_unknowns
    )
    for key, target in _SHARED_WITH_POLICY.items():
        yield Rule(
            target,
            f"critic.{key}",
            f"{ACTOR}.{key}",
            convert=_compare_with_policy(target),
            on_unknown=drop_unknowns,
            when=GAE,
        )


def reward_model_rules() -> Iterator[Rule]:
    path = f"{REWARD_MODEL}.model_path"
    enabled = {f"{REWARD_MODEL}.enable": (True,)}
    yield Rule(
        "reward.model.path", path, convert=model, on_unknown=with_placeholders, when=enabled | {SCORER: ("model",)}
    )
    yield Rule(
        "reward.judge.path", path, convert=_judge, on_unknown=with_placeholders, when=enabled | {SCORER: ("function",)}
    )
    yield Rule("reward.function", *enabled, convert=_no_function, when={SCORER: ("model",)})
    yield Rule(
        "algorithm.dynamic_sampling", "algorithm.filter_groups.enable", convert=_no_filter, when={SCORER: ("model",)}
    )


def teacher_rules() -> Iterator[Rule]:
    paths, routes = f"{TEACHERS}.model_path", (f"{TEACHERS}.key", "distillation.teacher_key")
    top_k = {f"{LOSS}.loss_mode": ("forward_kl_topk",), USE_POLICY_GRADIENT: (False,)}
    yield Rule(
        "distillation.teacher.path", paths, convert=_only_teacher, on_unknown=with_placeholders, when=DISTILLATION
    )
    yield Rule(
        "distillation.by_source",
        paths,
        *routes,
        convert=_routed_teachers,
        on_unknown=with_placeholders,
        when=DISTILLATION,
    )
    yield Rule("distillation.loss", f"{LOSS}.loss_mode", USE_POLICY_GRADIENT, convert=_divergence, when=DISTILLATION)
    yield Rule("distillation.top_k", f"{LOSS}.topk", convert=required, when=DISTILLATION | top_k)
    yield Rule(
        "distillation.task_weight", USE_TASK_REWARDS, USE_POLICY_GRADIENT, convert=_task_weight, when=DISTILLATION
    )
    yield Rule(
        "distillation.coefficient", f"{LOSS}.distillation_loss_coef", when=DISTILLATION | {USE_TASK_REWARDS: (True,)}
    )
    for side in ("low", "high"):
        clip = f"{LOSS}.clip_ratio_{side}"
        yield Rule(
            f"algorithm.clip_{side}",
            clip,
            USE_TASK_REWARDS,
            convert=_teacher_clip,
            when=DISTILLATION | {USE_POLICY_GRADIENT: (True,)},
        )


def _critic_path(critic_value: str | None, policy_value: str | None) -> RecipePath | None:
    return model(critic_value) if critic_value and critic_value != policy_value else None


def _critic_warmup(first_policy_step: int | None) -> int | None:
    """Returns the number of steps that train only the critic.

    verl counts steps from 1, and its `critic_warmup` is the first step that trains the policy too.
    """
    return first_policy_step - 1 if first_policy_step and first_policy_step > 1 else None


def _warmup_without_critic(first_policy_step: Any, estimator: Any, has_task_loss: bool) -> Approximate | None:
    if first_policy_step in (None, 0, 1) or (estimator == "gae" and has_task_loss):
        return None
    return Approximate(
        None, "verl delays training the policy even without a critic; Baton's critic.warmup_steps needs a critic"
    )


def _compare_with_policy(target: str) -> Callable[[Any, Any], Approximate | None]:
    """Returns a conversion function that reports a difference if the critic's setting differs from the policy's."""

    def compare(critic_value: Any, policy_value: Any) -> Approximate | None:
        return (
            None
            if critic_value in (None, policy_value)
            else Approximate(None, f"Baton's critic shares the policy's {target}")
        )

    return compare


def _judge(path: str | None) -> Approximate:
    return Approximate(
        model(path),
        "verl passes `reward_router_address` to your reward function; Baton passes a client, named `judge`, instead. "
        "If this model is a classifier, move it to reward.model.path",
    )


def _no_function(_has_model: bool) -> str:
    return NO_REWARD


def _no_filter(filters: bool) -> Approximate | None:
    return (
        Approximate(None, "algorithm.dynamic_sampling needs a reward function, and there is none") if filters else None
    )


def _teachers(paths: dict[str, str | None]) -> dict[str, str | None]:
    """Returns the teachers' paths by name. As in verl, the entry `teacher_model` is ignored if other entries exist."""
    return {name: path for name, path in paths.items() if name != "teacher_model"} or paths


def _only_teacher(paths: dict[str, str | None]) -> RecipePath | None:
    found = list(_teachers(paths).values())
    return None if len(found) > 1 else model(found[0] if found else None)


def _routed_teachers(paths: dict[str, str | None], keys: dict[str, str | None], column: str) -> dict[str, RecipePath]:
    """Returns the teacher for each data source, or an empty dict if there is only one teacher."""
    if len(teachers := _teachers(paths)) < 2:
        return {}
    if column != "data_source":
        raise Unconvertible(f"Baton picks a teacher by a row's data_source, and not by its {column}")
    routed = {keys.get(name) or "": model(path) for name, path in teachers.items()}
    if "" in routed or len(routed) < len(teachers):
        raise Unconvertible("each teacher needs a different `key`, which names the data_source that it teaches")
    return routed


def _divergence(mode: str, use_policy_gradient: bool) -> str | Approximate:
    if mode in ("k1", "kl") and use_policy_gradient:
        return "reverse_kl"
    if mode == "forward_kl_topk" and not use_policy_gradient:
        return "forward_kl"
    if mode in ("k2", "mse", "k3", "low_var_kl", "abs"):
        return Approximate(
            "reverse_kl",
            f"Baton has no {mode} for distillation, so it uses reverse_kl, which is verl's k1 with use_policy_gradient",
        )
    raise Unconvertible(
        "Baton has reverse_kl, which is k1 with use_policy_gradient, and forward_kl, which is forward_kl_topk "
        "without use_policy_gradient"
    )


def _task_weight(use_task_rewards: bool, use_policy_gradient: bool) -> float | Approximate:
    if use_task_rewards and use_policy_gradient:
        return Approximate(
            1.0, "verl clips the reward's and the teacher's advantages separately; Baton clips their sum"
        )
    return float(use_task_rewards)


def _teacher_clip(clip: float | None, use_task_rewards: bool) -> float | Approximate | None:
    if clip is None or not use_task_rewards:
        return clip
    return Approximate(
        None, "Baton uses the actor's algorithm.clip_low and algorithm.clip_high for the teacher's term too"
    )
