"""Writes a checkpoint's weights as a Hugging Face folder, on a CPU."""

from pathlib import Path

import torch
import transformers

from trainer.backends.causal_lm import named_weights
from trainer.backends.shards import load_shards
from trainer.checkpoint.manifest import MODEL_FILES, WEIGHTS
from trainer.model_files import copy_side_files


def export_model(checkpoint: Path, target: Path, dtype: str, trust_remote_code: bool) -> None:
    """`checkpoint` holds weights itself. The starting model isn't needed."""
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(checkpoint / MODEL_FILES, trust_remote_code=trust_remote_code)
    with torch.device("meta"):
        lm = transformers.AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, dtype), trust_remote_code=trust_remote_code
        )
    lm.to_empty(device="cpu")
    lm.tie_weights()
    load_shards({name: tensor.detach() for name, tensor in named_weights(lm).items()}, checkpoint / WEIGHTS)
    lm.save_pretrained(target)
    # The tokenizer, its template and the end tokens stay byte for byte. Only the config has the new precision.
    copy_side_files(checkpoint / MODEL_FILES, target, but="config.json")
