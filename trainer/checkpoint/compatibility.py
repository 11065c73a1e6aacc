"""Checks that a checkpoint is compatible with the settings that its run will resume with. It needs no torch."""

from pathlib import Path

from trainer.checkpoint.manifest import MODEL_FILES
from trainer.config.schema import ModelConfig, OptimConfig
from trainer.errors import BadInput
from trainer.models.files import ModelFiles
from trainer.models.lora import require_matching_adapter
from trainer.models.shape import ModelShape
from trainer.models.vision import require_matching_tower


def require_compatible_model(model: ModelConfig, weights: Path) -> None:
    """Raises `BadInput` unless the saved weights match `model` in architecture, shape, LoRA adapter and vision tower.

    Shapes are compared only for the model configs that `ModelShape.read` understands.
    """
    require_matching_adapter(model, weights)
    require_matching_tower(model, weights)
    saved, given = (
        (files.config.get("model_type"), ModelShape.read(files.text_config))
        for files in (ModelFiles(str(weights / MODEL_FILES)), ModelFiles(model.path))
    )
    if saved != given:
        raise BadInput(f"model.path: the shapes of the weights in {weights} don't match {model.path}; start a new run")


def lr_schedule_warning(optim: OptimConfig, lr_decay_steps: int, steps: int) -> str | None:
    """Returns a warning if the run now has more steps than its learning-rate schedule, or else None."""
    if optim.schedule == "constant" or steps <= lr_decay_steps:
        return None
    return (
        f"The end of the {optim.schedule} schedule was fixed at step {lr_decay_steps} when the run began, so later "
        f"steps have a learning rate of {optim.lr * optim.final_lr_fraction:g}. A branch "
        "(`submit JOB name=NAME --from RUN`) gets a new schedule."
    )
