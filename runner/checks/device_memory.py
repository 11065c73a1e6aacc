"""Estimates, before submission, whether a job fits in its devices' memory."""

from dataclasses import replace

from runner.job.plan import Plan
from trainer.config import Config
from trainer.models.files import ModelFiles
from trainer.models.fitting_layout import fitting_layout
from trainer.models.memory import MemoryNeed, engine_memory_error, estimate_needs
from trainer.models.shape import ModelShape


def device_needs(plan: Plan, config: Config, files: ModelFiles) -> list[MemoryNeed]:
    """Returns the estimated memory that each phase of the job needs on one device.

    The list is empty for a CPU job. It is also empty if the model's size is unknown. That happens when Baton doesn't
    know the model's architecture and the weights are not downloaded yet. The paths in `config` must be local paths, not
    hub names.
    """
    default_megabytes = plan.platform.usual_device_megabytes
    megabytes = default_megabytes and (plan.job.resources.device_memory or default_megabytes)
    shape = megabytes and ModelShape.of(files)
    if not (shape and megabytes):
        return []
    training, *others = estimate_needs(config, shape, plan.placement, megabytes * 2**20)
    if training.bytes > training.room and (
        layout := fitting_layout(config, files, shape, plan.placement, training.room)
    ):
        training = replace(training, advice=f"by this estimate, the job fits with {layout}")
    return [training, *others]


def device_memory_errors(plan: Plan, config: Config, is_training: bool) -> list[str]:
    """Returns an error if the generation engine would not fit in a device's memory.

    This is checked only if `resources.device_memory` is set.
    """
    megabytes = plan.job.resources.device_memory if plan.platform.is_accelerator else None
    error = megabytes and engine_memory_error(config, plan.placement, megabytes * 2**20, is_training)
    return [error] if error else []


def describe_need(need: MemoryNeed) -> str:
    return f"{need.phase}: about {need.bytes / 2**30:.1f} of {need.room / 2**30:.1f} GiB"


def memory_warning(plan: Plan, need: MemoryNeed) -> str:
    hint = "" if plan.job.resources.device_memory else " If the devices are larger, set resources.device_memory."
    return f"warning: the job may not fit a device. {describe_need(need)}; {need.advice}.{hint}"
