"""Downloads or generates the models and data sets that a config names, so that each of them has a local path."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.config import Config
from trainer.config.data_addresses import HUB_DATA, GeneratorCall, HubData
from trainer.errors import BadInput, ErrorCollector
from trainer.models.files import SIDE_PATTERNS, WEIGHT_PATTERN
from trainer.sources.data_images import pack_images, with_vision
from trainer.sources.generators import run_generator
from trainer.sources.hub_data import download_data
from trainer.sources.references import Kind, replace_sources

FETCH_ADVICE = "run `python -m runner fetch JOB` where the hub can be reached"


def is_hub_offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "yes", "true")


def localize(config: Config, cache: Path | None = None, with_weights: bool = True) -> Config:
    """Returns the config with Hub names and generators replaced by local paths. It downloads what the cache lacks.

    Given a Hub name, libraries would try to look it up online, even on a compute node without internet access. The path
    of a data set with images is replaced too, by a folder that holds both the data and the images.
    """
    errors = ErrorCollector()
    hub_cache = cache / "hub" if cache else None
    data_cache = (cache or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "baton")) / "data"

    def local(kind: Kind, key: str, reference: str) -> str:
        with errors.gather():
            if kind in ("model", "aux_model") and not Path(reference).is_absolute():
                revision = config.aux_models.get(key.removesuffix(".path"), config.model).revision
                return _download(key, reference, lambda: _download_model(reference, revision, hub_cache, with_weights))
            if reference.startswith(HUB_DATA):
                address = reference
                reference = _download(
                    key, address, lambda: download_data(HubData.parse(address), hub_cache, data_cache)
                )
            elif kind == "data" and (call := GeneratorCall.parse(reference)):
                reference = str(run_generator(call, key, data_cache))
            if kind == "data":
                return pack_images(reference, config.data, key, data_cache)
        return reference

    localized = replace_sources(config, local)
    errors.raise_any()
    return with_vision(localized)


def _download_model(name: str, revision: str, cache: Path | None, with_weights: bool) -> Any:
    from huggingface_hub import snapshot_download

    patterns = [*SIDE_PATTERNS, *([WEIGHT_PATTERN] if with_weights else [])]
    return snapshot_download(name, revision=revision, cache_dir=cache, allow_patterns=patterns, ignore_patterns=["*/*"])


def _download(key: str, reference: str, download: Callable[[], Any]) -> str:
    try:
        return str(Path(download()).absolute())
    except Exception as error:  # The Hub client raises its own exceptions, its HTTP library's and OSError.
        if is_hub_offline():
            raise BadInput(
                f"{key}: {reference} is not in the cache and HF_HUB_OFFLINE is set; {FETCH_ADVICE}"
            ) from error
        if isinstance(error, BadInput):
            raise BadInput(f"{key}: {reference}: {error}") from None
        cause = " ".join(str(error).split())
        raise BadInput(
            f"{key}: {reference} is not a local path, and could not be downloaded ({cause}); "
            f"check the name and HF_TOKEN, or {FETCH_ADVICE}"
        ) from error
