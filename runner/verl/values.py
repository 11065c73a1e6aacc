"""Converts the values of verl's keys that can't be copied to Baton's keys as they are.

Each public function is the `convert` of a rule, usually in `mapping.py`. Its arguments are the values of the verl keys
that the rule lists, in that order. If it returns None, the rule sets no key. If Baton will train differently from verl,
it reports the difference by returning an `Approximate`.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from pydantic import FiniteFloat, PositiveInt, TypeAdapter, ValidationError

from runner.job.schema import MAX_NAME_BYTES
from runner.verl.layouts import sequence_parallel
from runner.verl.rules import Approximate, Unconvertible, WithNote
from trainer.config.algorithms import ADVANTAGES, POLICY_LOSSES
from trainer.config.fields import Many
from trainer.config.schema import LoggingConfig

_EXAMPLES = {"sapo": "soft_gate.py", "gdpo": "decoupled_rewards.py"}
_KL_ESTIMATORS = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}


@dataclass(frozen=True)
class RecipePath:
    """A path as the recipe gives it.

    When the config is written, a relative path is rewritten to be relative to the config's folder.
    """

    path: str
    suffix: str = ""
    """Text to append to the path, such as `:FUNCTION`."""
    may_be_hub_name: bool = False


def required(value: Any) -> Any:
    """Returns the value, and refuses None."""
    if value is None:
        raise Unconvertible("it needs a value")
    return value


def text(value: str | int | float | None) -> str | None:
    """Returns the value as a string, or None if it is empty."""
    return None if value in (None, "") else str(value)


def positive(number: int | None) -> int | None:
    """Returns the number if it is positive, or else None. verl uses 0 and -1 to turn a setting off."""
    return number if number and number > 0 else None


def run_name(name: str | int | float | None) -> str | None:
    """Returns a valid run name, with invalid characters replaced by `-`. Returns None if nothing is left."""
    plain = re.sub(r"[^\w.,=+-]+", "-", text(name) or "").strip("_.,=+-")
    return plain.encode()[:MAX_NAME_BYTES].decode(errors="ignore") or None


def model(path: str | None) -> RecipePath:
    return RecipePath(required(path or None), may_be_hub_name=True)


def files(paths: Many[str] | None) -> list[RecipePath]:
    return [RecipePath(path) for path in required(paths)]


def long_prompts(truncation: str, are_dropped: bool) -> Approximate | None:
    """Reports a difference if verl would truncate long prompts."""
    if are_dropped or truncation == "error":
        return None
    return Approximate(
        None, "verl truncates a prompt that is too long; Baton drops it in training, and refuses it in validation"
    )


def prompt_column(name: str) -> str | None:
    return None if name == "prompt" else name


def reward_function(path: str | None, name: str | None) -> RecipePath | Approximate:
    """Returns the custom reward function.

    If the recipe has none, Baton's `math` reward replaces verl's built-in graders.
    """
    if path and not path.endswith((".py", "}")):
        raise Unconvertible("Baton takes a reward from a file; give FILE.py:FUNCTION")
    if path:
        return RecipePath(path, f":{name or 'compute_score'}")
    return Approximate(
        "math",
        "verl picks a grader by each row's data_source. Baton's `math` accepts a final answer in any format, but "
        "suits only math problems. For code, use `code`. See also reward.kwargs and reward.by_source",
    )


def reward_manager(name: str | None) -> Approximate | None:
    """Reports a difference if the reward manager may do more than score each response separately."""
    if name in (None, "naive", "dapo", "prime"):
        return None
    if name == "batch":
        return Approximate(None, "Baton passes one group in `solution_strs`, but verl passes the whole batch")
    return Approximate(
        None, "Baton calls the reward function on one response at a time, as verl's `naive` manager does"
    )


def reward_kwargs(kwargs: dict[str, Any], path: str | None) -> dict[str, Any] | None:
    return kwargs if path else None


def wrong_score(paths: Many[str] | None) -> WithNote | None:
    """Returns -1 as the score of a wrong answer if "dapo" is in the name of a training file or of its folder."""
    if not any("dapo" in "/".join(PurePath(path).parts[-2:]).lower() for path in paths or ()):
        return None
    return WithNote(-1, "the name suggests DAPO's data, on which verl scores a wrong answer -1; for other data, use 0")


def overlong_buffer_end(end: int | None, limit: int) -> Approximate | None:
    """Reports a difference if verl's overlong buffer doesn't end at the response length limit."""
    return (
        None
        if end in (None, limit)
        else Approximate(None, "Baton's overlong buffer ends at rollout.max_response_tokens")
    )


def epochs(count: int | FiniteFloat, filter_groups: bool) -> float | Approximate:
    if not filter_groups:
        return count
    return Approximate(
        count, "verl's epochs count filtered prompts too, so Baton takes more steps; set trainer.steps instead"
    )


def epoch_limit(count: FiniteFloat, steps: int | None) -> WithNote | None:
    """Notes that Baton ignores verl's `total_epochs` if the recipe also sets the number of steps."""
    if steps is None:
        return None
    return WithNote(None, "verl stops early if these epochs end before its last step; Baton always runs all the steps")


def update_prompts(mini_batch: int, batch: int) -> int:
    return min(mini_batch, batch)


def device_tokens(
    limit: int | None,
    prompt: int,
    response: int,
    ulysses: PositiveInt,
    context: PositiveInt | None,
    veomni: PositiveInt | None,
) -> int:
    """Returns the token limit of a micro-batch, raised if necessary to fit the longest sequence.

    verl uses its limit only with dynamic batch sizes, so a working recipe may have a limit that is too small. `prompt`
    and `response` are the maximum lengths in tokens. The last three arguments are verl's three settings for the
    sequence-parallel size.
    """
    return max(limit or 0, math.ceil((prompt + response) / sequence_parallel(ulysses, context, veomni)))


def offload(weights: bool | None, optimizer: bool | None, everything: bool | None) -> str:
    return "all" if weights or everything else "optimizer" if optimizer else "none"


def torch_compile(enabled: bool) -> bool | None:
    """Returns False if the recipe turns compilation off, or else None. By default, Baton compiles where it can."""
    return None if enabled else False


def advantage(name: str, normalize_by_std: bool) -> str:
    name = name.removesuffix("_vectorized")
    if name not in ADVANTAGES:
        raise Unconvertible(_not_built_in(name, ADVANTAGES))
    return "dr_grpo" if name == "grpo" and not normalize_by_std else name


def loss(name: str) -> str:
    if name not in ("vanilla", *POLICY_LOSSES):
        raise Unconvertible(_not_built_in(name, POLICY_LOSSES))
    return "ppo_clip" if name == "vanilla" else name


def _not_built_in(name: str, built_in: Iterable[str]) -> str:
    if name in _EXAMPLES:
        return f"{name} is not built in; `baton init` copies it as configs/methods/{_EXAMPLES[name]}:{name}"
    return f"Baton has no {name}; choose from {', '.join(built_in)}, or give FILE.py:FUNCTION"


def aggregation(mode: str, token_level: bool | None) -> str:
    return "seq-mean-token-mean" if token_level is False else mode


def gspo_aggregation(loss_mode: str, mode: str) -> Approximate | None:
    """Reports a difference if GSPO is used with any aggregation but `seq-mean-token-mean`.

    `loss_mode` is unused. It is the rule's first source only so that the report lists the difference under that key.
    """
    if mode == "seq-mean-token-mean":
        return None
    return Approximate(
        None, f"aggregated by {mode}, as in verl 0.9; some versions always use seq-mean-token-mean for GSPO"
    )


def clip(shared: FiniteFloat, specific: FiniteFloat | None) -> float | Approximate:
    """Returns one bound of the clip range.

    `shared` is verl's `clip_ratio`. `specific` is verl's `clip_ratio_low` or `clip_ratio_high`, and overrides `shared`
    if it is set.
    """
    if specific is not None or shared == 0.2:
        return shared if specific is None else specific
    return Approximate(
        shared,
        "used for both clip bounds, as before verl 0.4; from 0.4 on, clip_ratio_low and clip_ratio_high override it, "
        "and default to 0.2",
    )


def filter_metric(metric: str | None) -> Approximate | None:
    return (
        None
        if metric == "acc"
        else Approximate(None, "Baton filters groups by the reward's `acc`, or else by its score; see algorithm.filter")
    )


def filtered_batches(rounds: int, round_prompts: PositiveInt | None, batch: PositiveInt) -> int | Approximate:
    """Converts verl's limit on generation rounds per step to a number of training batches.

    A round generates responses for `round_prompts` prompts, and a training batch has `batch` prompts.
    """
    if rounds <= 0:
        return Approximate(None, "verl never gives up on a step; Baton does, after algorithm.max_filtered_batches")
    return math.ceil(rounds * (round_prompts or batch) / batch)


def kl_in_loss(coefficient: FiniteFloat, estimator: str) -> dict[str, Any] | None:
    """Returns the options for `algorithm.kl`, or None if the coefficient is 0."""
    name = estimator.removesuffix("+")
    name = _KL_ESTIMATORS.get(name, name)
    # The suffix `+` selects k2's gradient, so `k2+` is the same as `k2`.
    name += "+" if estimator.endswith("+") and name != "k2" else ""
    return {"coefficient": coefficient, "estimator": name} if coefficient else None


def kl_in_reward(coefficient: FiniteFloat, estimator: str) -> dict[str, Any] | None:
    options = kl_in_loss(coefficient, estimator)
    return options and options | {"apply_to": "reward"}


def kl_in_both(coefficient: FiniteFloat) -> Approximate | None:
    """Reports a difference if the recipe has a KL penalty in the reward as well as a KL loss."""
    return (
        Approximate(None, "Baton has KL in the loss or in the reward; only the KL loss is converted")
        if coefficient
        else None
    )


def adaptive_kl(target: FiniteFloat, horizon: int, coefficient: FiniteFloat) -> dict[str, Any] | None:
    return {"target": target, "horizon_responses": horizon} if coefficient else None


def token_importance(cap: FiniteFloat | None) -> dict[str, Any] | None:
    """Converts `tis_imp_ratio_cap` to the options for token-level truncated importance sampling."""
    return {"level": "token", "cap": cap} if cap and cap > 0 else None


def default_importance_level(
    bypass_mode: bool | None, level: Any, cap: FiniteFloat | None, trainer: str
) -> str | Approximate | None:
    """Returns `algorithm.importance.level` for an off-policy recipe that doesn't choose one.

    By default, Baton uses token-level importance sampling in an off-policy run, and verl uses none. So the result is
    normally `off`, to match verl. In verl's bypass mode the result is `token`, the nearest match. That mode uses the
    sampler's log-probs as the old log-probs, and is the default of verl's experimental trainers.
    """
    is_unset = trainer != "sync" and level is None and not token_importance(cap)
    if bypass_mode or (bypass_mode is None and trainer in ("one_step_off", "fully_async")):
        return Approximate(
            "token" if is_unset else None,
            "verl computes PPO's ratio against the sampler's log-probs. Baton computes it against the learner's, and "
            "corrects for the sampler with algorithm.importance.level",
        )
    return "off" if is_unset else None


def warmup(ratio: FiniteFloat | None, count: int | None, steps: int | None) -> int:
    """Returns the number of warm-up steps, from verl's count or else from its ratio."""
    if count and count > 0:
        return count
    if ratio and steps is None:
        raise Unconvertible(f"it is {ratio} of the run's steps, whose number depends on the data; `check` counts them")
    return int((ratio or 0) * (steps or 0))


def validation_sets(
    do_sample: bool, paths: Many[str] | None, count: int, temperature: FiniteFloat, top_p: FiniteFloat, top_k: int
) -> dict[str, Any] | Approximate:
    """Returns one validation set for each file, with the recipe's sampling options."""
    options = {"samples_per_prompt": count, "temperature": temperature}
    if temperature:
        options |= {"top_p": top_p} | ({"top_k": top_k} if top_k > 0 else {})
    sets: dict[str, Any] = {}
    seen: Counter[str] = Counter()
    for path in paths or ():
        name = _set_name(PurePath(path))
        seen[name] += 1
        sets[name if seen[name] == 1 else f"{name}.{seen[name]}"] = {"data": RecipePath(path), **options}
    if sets and temperature and not do_sample:
        return Approximate(
            sets, "validation uses val_kwargs.temperature, as in verl 0.9; older releases decode greedily"
        )
    return sets


def _set_name(path: PurePath) -> str:
    """Returns the name of the validation set for a file.

    This is the file's name without its suffix. If that is only the name of a split, as in `gsm8k/test.parquet`, the
    folder's name is used instead.
    """
    stem = path.name.partition(".")[0]
    is_split = re.match(r"(test|val|valid|validation|dev|eval)(-|$)", stem) and path.parent.name
    return re.sub(r"[^\w-]+", "-", path.parent.name if is_split else stem).strip("-") or "validation"


def trackers(names: Many[str] | None) -> list[str] | Approximate:
    """Returns the trackers that Baton supports, and reports the others. Baton always logs to the console and a file."""
    wanted = [name for name in names or () if name not in ("console", "file")]
    known = list(filter(_is_tracker, wanted))
    if known == wanted:
        return known
    return Approximate(known, f"Baton can't log to {', '.join(name for name in wanted if name not in known)}")


def _is_tracker(name: str) -> bool:
    try:
        TypeAdapter(LoggingConfig).validate_python({"trackers": name})
    except ValidationError:
        return False
    return True
