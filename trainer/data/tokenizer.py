"""Loads a model's tokenizer so that its tokens depend neither on the transformers version nor on today's date."""

import datetime
import json
import logging
import string
from pathlib import Path
from typing import Any

from trainer.config.schema import ModelConfig
from trainer.errors import BadInput
from trainer.system.files import read_json

_SPACED_PROBE = "1 2 a b"
_PROBES = (_SPACED_PROBE, "Add 12345 and x_1.\n\nIt's  $\\frac{1}{2}$:\n\t(é, 中文)")
_SPACE_TOKENS = ("Ġ", "▁")
"""How byte-level and SentencePiece vocabularies spell a space."""

log = logging.getLogger(__name__)


def load_tokenizer(model: ModelConfig, date: datetime.date | None = None) -> Any:
    """Loads the tokenizer from `model.path`, which must already be a local folder.

    Its chat template uses `date` as the current date. The default is the day on which the tokenizer is loaded.
    """
    if not Path(model.path).is_dir():
        raise BadInput(f"model.path: {model.path}: no such folder")
    where = f"model.path: {model.path}"
    try:
        tokenizer = _reloaded_if_garbling(_from_folder(model), Path(model.path))
    except Exception as error:  # The tokenizers library raises plain Exception for a damaged file.
        if "trust_remote_code" in str(error):
            raise BadInput(
                f"{where}: its tokenizer needs the model's own code; set model.trust_remote_code to true "
                "if you trust it"
            ) from error
        reason = " ".join(str(error).split())[:300]
        raise BadInput(
            f"{where}: no tokenizer can be loaded; check tokenizer.json and tokenizer_config.json ({reason})"
        ) from error
    # From a config.json alone, transformers makes a tokenizer with no vocabulary and raises nothing.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise BadInput(f"{where}: has no tokenizer files; copy tokenizer.json and tokenizer_config.json there")
    decoded = _round_trip(tokenizer, _SPACED_PROBE)
    if " " not in decoded and any(token in tokenizer.get_vocab() for token in _SPACE_TOKENS):
        raise BadInput(
            f"{where}: its tokenizer loses spaces, and reads {_SPACED_PROBE!r} as {decoded!r}. Some versions of "
            "transformers save it wrongly; copy tokenizer.json and tokenizer_config.json from the original model"
        )
    if tokenizer.is_fast and type(tokenizer.backend_tokenizer.model).__name__ == "BPE":
        # If this setting is true, older versions of transformers remove the spaces before punctuation in responses.
        tokenizer.clean_up_tokenization_spaces = False
    # With `model.vision`, the processor's template is preferred, because the tokenizer's may not handle images.
    templates = [tokenizer.chat_template, _processor_template(Path(model.path))][:: -1 if model.vision else 1]
    template, date = next(filter(None, templates), None), date or datetime.date.today()
    if isinstance(template, dict):
        tokenizer.chat_template = {name: _with_date(text, date) for name, text in template.items()}
    elif template:
        tokenizer.chat_template = _with_date(template, date)
    return tokenizer


def _from_folder(model: ModelConfig) -> Any:
    # Imported late: it takes seconds, and most commands never tokenize.
    from transformers import AutoTokenizer

    if (Path(model.path) / "tekken.json").is_file():
        return _from_tekken(Path(model.path))
    return AutoTokenizer.from_pretrained(model.path, trust_remote_code=model.trust_remote_code, local_files_only=True)


def _from_tekken(folder: Path) -> Any:
    """Loads the tokenizer of a model that has Mistral's `tekken.json`.

    AutoTokenizer is avoided, because it uses the mistral-common package if that package is installed, and
    mistral-common ignores the chat template. vLLM installs mistral-common, so the compute nodes would tokenize
    differently from the login node.
    """
    from tokenizers import Regex, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast.from_pretrained(str(folder), local_files_only=True, fix_mistral_regex=False)
    # Some models' tokenizer.json splits words by the wrong pattern, and the fix for that in transformers 5.5
    # (`fix_mistral_regex`) crashes. So the pattern is taken from tekken.json.
    words = pre_tokenizers.Split(Regex(read_json(folder / "tekken.json")["config"]["pattern"]), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    if tokenizer.eos_token is None:  # BOS and EOS are unset if the folder has no tokenizer_config.json.
        tokenizer.bos_token, tokenizer.eos_token, tokenizer.add_bos_token = "<s>", "</s>", True
    if not (tokenizer.chat_template or _processor_template(folder)):
        log.warning(
            "%s has Mistral's tekken.json but no chat template, so prompts are given to it as bare text. "
            "Unless it is a base model, put a chat_template.jinja there.",
            folder,
        )
    return tokenizer


def _processor_template(folder: Path) -> str | None:
    """Returns the template in `chat_template.json`, which some vision models have for their processor, or None."""
    file = folder / "chat_template.json"
    return read_json(file).get("chat_template") if file.is_file() else None


def _reloaded_if_garbling(tokenizer: Any, folder: Path) -> Any:
    """Returns the tokenizer, or a replacement built only from `tokenizer.json` if the tokenizer garbles text.

    The replacement is used if a probe text survives encoding and decoding with it, but not with the original. This can
    happen because transformers takes only the vocabulary from `tokenizer.json`. The other rules come from the tokenizer
    class that the model's config names. Many models name the wrong class, and each version of transformers corrects the
    class for a different set of models.
    """
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    file = folder / "tokenizer.json"
    damaged = [probe for probe in _PROBES if _round_trip(tokenizer, probe).strip() != probe]
    if not damaged or not file.is_file():
        return tokenizer
    stored = Tokenizer.from_file(str(file))
    stored.no_padding()
    stored.no_truncation()

    def is_better(probe: str) -> bool:
        decoded = stored.decode(stored.encode(probe, add_special_tokens=False).ids, skip_special_tokens=False)
        return bool(decoded.strip() == probe)

    if not any(map(is_better, damaged)):
        return tokenizer
    # The original tokenizer's class may define special tokens that the config leaves out, so they are passed on.
    special = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    known = {name: token for name, token in special.items() if stored.token_to_id(token) is not None}
    return PreTrainedTokenizerFast.from_pretrained(str(folder), local_files_only=True, **known)


def _round_trip(tokenizer: Any, text: str) -> str:
    try:
        token_ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    except Exception:  # noqa: BLE001
        # A tokenizer with a small vocabulary and no unknown token raises plain Exception for text that it can't encode.
        return text
    return str(tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))


def _with_date(template: str, date: datetime.date) -> str:
    """Returns the template with its own `strftime_now`, which treats midnight of `date` as the current time.

    The function is written as a Jinja macro, because transformers doesn't allow passing a function to a template.
    """
    if "strftime_now" not in template:
        return template
    codes = [f"%{flag}{letter}" for flag in ("", "-", "_") for letter in string.ascii_letters]
    values = json.dumps([(code, date.strftime(code)) for code in codes])
    return (
        "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{% set result = namespace(text=part) %}"
        f"{{% for code, value in {values} if code in part %}}"
        "{% set result.text = result.text.replace(code, value) %}{% endfor %}"
        "{{ result.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
    ) + template
