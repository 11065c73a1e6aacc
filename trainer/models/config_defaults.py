"""Fills in transformers' defaults for the settings that a model's `config.json` omits. This module needs no torch."""

import copy
from typing import Any


def resolved_text_config(hf_config: dict[str, Any]) -> dict[str, Any]:
    """Returns the language model's settings as transformers resolves them.

    A setting that has an alias appears under both names. The result is empty if the installed transformers can't read
    the config, as happens for a model that comes with its own code.
    """
    import transformers

    if (model_type := hf_config.get("model_type")) not in transformers.CONFIG_MAPPING:
        return {}
    verbosity = transformers.logging.get_verbosity()
    # Warnings about the config are silenced here, since they appear again when the model loads.
    transformers.logging.set_verbosity_error()
    try:
        whole = transformers.CONFIG_MAPPING[model_type](**copy.deepcopy(hf_config))
        text = whole.get_text_config()
        settings: dict[str, Any] = text.to_dict()
        # In some families, the number of layers in `to_dict` is not the one that the model uses.
        if "num_hidden_layers" in settings:
            settings["num_hidden_layers"] = text.num_hidden_layers
    except Exception:  # noqa: BLE001
        # The nodes may have a transformers that accepts this config. If the config is bad, loading the model says so.
        return {}
    finally:
        transformers.logging.set_verbosity(verbosity)
    settings |= {alias: settings[name] for alias, name in text.attribute_map.items() if name in settings}
    # The LM head belongs to the whole model, so the top-level config says whether the head is tied.
    if hasattr(whole, "tie_word_embeddings"):
        settings["tie_word_embeddings"] = whole.tie_word_embeddings
    return settings
