"""Reports where a recipe would train differently under verl 0.3 or older than under later versions.

A recipe doesn't say which version of verl it was written for. The conversion assumes the newest version. If the recipe
may be older, the report says which keys to set to get the old behaviour.
"""

from typing import Any

from runner.verl import values
from runner.verl.derived import HAS_TASK_LOSS, LOOKS_OLD, MAY_BE_OLD, SETS_ENTROPY
from runner.verl.rules import Approximate, Rule
from runner.verl.unknowns import with_placeholders

ACTOR = "actor_rollout_ref.actor"
COEFFICIENT, CONTROLLER = "algorithm.kl_ctrl.kl_coef", "algorithm.kl_ctrl.*"
ESTIMATOR = "algorithm.kl_penalty"


def old_version_rules() -> list[Rule]:
    no_kl_loss = {HAS_TASK_LOSS: (True,), MAY_BE_OLD: (True,), f"{ACTOR}.use_kl_loss": (False,)}
    return [
        Rule(
            "algorithm.kl",
            *(CONTROLLER, COEFFICIENT, ESTIMATOR, LOOKS_OLD),
            convert=_implicit_kl_penalty,
            on_unknown=with_placeholders,
            when=no_kl_loss,
        ),
        Rule(
            "algorithm.entropy_bonus",
            *(f"{ACTOR}.entropy_coeff", SETS_ENTROPY),
            convert=_implicit_entropy_bonus,
            on_unknown=with_placeholders,
            when={HAS_TASK_LOSS: (True,), LOOKS_OLD: (True,)},
        ),
    ]


def _implicit_kl_penalty(
    controller: dict[str, Any], coefficient: Any, estimator: Any, looks_old: bool
) -> Approximate | None:
    """Reports that old versions of verl added a KL penalty to the reward whenever there was no KL loss."""
    if not (controller or looks_old) or not (options := values.kl_in_reward(coefficient, str(estimator))):
        return None
    written = ", ".join(f"{key}: {value}" for key, value in options.items())
    return Approximate(
        None,
        "up to 0.3, verl put this KL penalty in the reward whenever there was no KL loss, and newer verl ignores it. "
        "For a recipe that old, import it again with algorithm.use_kl_in_reward=True, or set algorithm.kl to "
        f"{{{written}}}",
    )


def _implicit_entropy_bonus(_: Any, is_set: bool) -> Approximate | None:
    """Reports that old versions of verl had an entropy bonus by default."""
    difference = (
        "up to 0.3, verl's default was 0.001. This recipe looks that old; "
        "if it is, set algorithm.entropy_bonus to that value"
    )
    return None if is_set else Approximate(None, difference)
