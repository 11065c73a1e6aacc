"""Decides which generation engine a model gets, and checks that the engine supports the model. It needs no torch."""

from collections.abc import Iterator

from hardware import Platform
from trainer.config import Config
from trainer.config.engines import NATIVE, EngineSpec, choose_engine
from trainer.errors import BadInput
from trainer.models.architecture import Architecture
from trainer.models.files import ModelFiles
from trainer.models.quantization import quantization_method
from trainer.models.shape import has_experts
from trainer.models.tensor_names import MTP_KEYS, is_mtp
from trainer.models.vision import has_two_way_images


def engine_for(config: Config, platform: Platform) -> EngineSpec:
    """Resolves `rollout.engine` for a config whose `model.path` is a local folder.

    Raises `BadInput` if the config demands something that the engine can't do on this platform.
    """
    engine = _engine_for_model(config, platform)
    for key, value in config.sampler_features:
        if (feature := engine.features.get((key, value))) is None or platform.name not in feature.platforms:
            raise BadInput(
                f"{key}: the sampler is {engine.title} on {platform.name}, which lacks this feature; remove the key"
            )
    return engine


def _engine_for_model(config: Config, platform: Platform) -> EngineSpec:
    if why_torch_sampler(config, files := ModelFiles(config.model.path)):
        return NATIVE
    engine = choose_engine(config.rollout.engine, platform.is_accelerator)
    if not (config.model.vision and has_two_way_images(files) and platform.name in engine.causal_image_platforms):
        return engine
    if config.rollout.engine == "auto" and config.rollout.tensor_parallel == 1:
        return NATIVE
    raise BadInput(
        f"rollout.engine: in this model the tokens of an image see each other, and {engine.title} lacks such "
        f"bidirectional attention on {platform.name}; set rollout.engine=torch and rollout.tensor_parallel=1"
    )


def engine_errors(config: Config, files: ModelFiles) -> Iterator[str]:
    """Yields each reason why the engine that the config asks for can't sample from the model."""
    engine = choose_engine(config.rollout.engine)
    if config.rollout.speculation == "mtp" and not _may_have_mtp(files):
        yield "it has no multi-token prediction layers for rollout.speculation=mtp; use `suffix` or `ngram`"
    if config.rollout.weight_precision == "mxfp8" and has_experts(files.text_config):
        yield "the kernels that Baton uses for experts don't support rollout.weight_precision=mxfp8; use `fp8`"
    is_changed = quantization_method(files.text_config) or Architecture.of(files).has_towers
    if is_changed and not engine.takes_changed_models:
        yield (
            f"Baton can't start {engine.title} on a model that is quantized or has a vision or audio tower; "
            "set rollout.engine=auto"
        )
    if not why_torch_sampler(config, files) and not _takes_weights(engine, files):
        split = " and rollout.tensor_parallel=1" if config.rollout.tensor_parallel > 1 else ""
        yield f"Baton can't send this type of experts to {engine.title}; set rollout.engine=torch{split}"


def why_torch_sampler(config: Config, files: ModelFiles) -> str | None:
    """Returns the reason if `rollout.engine=auto` picks the torch sampler even on an accelerator, or else None.

    The torch sampler runs the same model code as the learner, so it agrees with the learner on every model. The other
    engines have their own code for each model family, and may compute different log-probs. The torch sampler has no
    tensor parallelism, so the result is None if `rollout.tensor_parallel` is above 1.
    """
    if config.rollout.engine != "auto" or config.rollout.tensor_parallel > 1:
        return None
    if not _takes_weights(engine := choose_engine("auto"), files):
        return f"because Baton can't send this type of experts to {engine.title}"
    known = engine.vision_model_types
    supports_vision = not config.model.vision or known is None or files.config.get("model_type") in known
    if not (Architecture.of(files, config.model).is_packed_by_default and supports_vision):
        return (
            f"because {engine.title} is not known to compute the model as the learner does. To try {engine.title} "
            f"anyway, set rollout.engine to {engine.name}"
        )
    return None


def _takes_weights(engine: EngineSpec, files: ModelFiles) -> bool:
    """Returns whether Baton can send the model's weights to the engine. It always can for a dense model."""
    known = engine.moe_model_types
    return known is None or not has_experts(files.text_config) or files.text_config.get("model_type") in known


def _may_have_mtp(files: ModelFiles) -> bool:
    """Returns whether the model has multi-token prediction layers.

    The answer comes from the weight files, or from the model's config if the weights are not downloaded yet.
    """
    if any(files.weight_errors()):
        return any(map(files.text_config.get, MTP_KEYS))
    return any(is_mtp(name, files.text_config) for name in files.tensors())
