"""Describes and checks the validation job: the separate Slurm job of a run that sets `validation.job_devices`."""

from dataclasses import replace

from runner.checks.resources import check_request
from runner.job.plan import Plan
from trainer.config.placement import place
from trainer.errors import BadInput


def validation_job_overrides(plan: Plan) -> list[str]:
    """Returns the overrides that turn a run's job into its validation job.

    They remove `validation.loss_sets`, because the training run computes those losses itself.
    """
    loss_sets = [f"validation.loss_sets.{name}=null" for name in plan.config.validation.loss_sets]
    return [f"resources.devices_per_node={plan.config.validation.job_devices}", *loss_sets]


def check_validation_job(plan: Plan) -> None:
    """Raises `BadInput` if the run's validation job could not be queued, so that the run is not queued without it."""
    config, devices = plan.config, plan.config.validation.job_devices
    if devices is None:
        return
    if plan.is_local:
        raise BadInput("validation.job_devices: the validation job needs Slurm's queue; set it to null for a local run")
    judge = config.reward.judge.model_copy(update={"devices": "shared"})
    sizes = dict.fromkeys(("sequence_parallel", "expert_parallel", "tensor_parallel"), 1)
    sections = {
        "rollout": config.rollout.model_copy(update={"devices": "shared"}),
        "trainer": config.trainer.model_copy(update={"shard_devices": None} | sizes),
        "reward": config.reward.model_copy(update={"judge": judge}),
        "validation": config.validation.model_copy(update={"job_devices": None}),
    }
    resources = plan.job.resources.model_copy(update={"nodes": 1, "devices_per_node": devices})
    try:
        place(config.model_copy(update=sections), plan.platform, 1, devices)
        check_request(replace(plan, job=plan.job.model_copy(update={"resources": resources})))
    except BadInput as error:
        raise BadInput(*(f"validation.job_devices: {message}" for message in error.errors)) from None
