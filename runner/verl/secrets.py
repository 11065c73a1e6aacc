"""Takes keys and passwords out of a recipe as it is read, so that no later step can write one."""

import re
from typing import Any

from runner.verl.gaps import gap

SECRET_CAUSE = "it holds a secret, which is not copied; export it before you submit, for your code to read"

_SURE_NAME = re.compile(
    r"(secret|passw(or)?d|credentials?|authorization|(api|access|secret|private|wandb)[_-]?keys?"
    r"|(\b|hf_|hub_|api_|auth_|access_)token)$",
    re.IGNORECASE,
)
# `prompt_key` and `max_token` end alike, so under such a name the value decides.
_DOUBTFUL_NAME = re.compile(r"(key|token|auth|pass)$", re.IGNORECASE)
_RANDOM_TEXT = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w.+/=-]{12,}")
# A teacher's `key` is a data source, such as openai/gsm8k.
_TEACHERS_SOURCE = re.compile(r"distillation\.teacher_models\.[^.]+\.key=[\w.-]+/[\w.-]+")
_SECRET_TEXT = re.compile(
    r"(?<![A-Za-z0-9])(sk-[\w-]{20,}|hf_[A-Za-z0-9]{20,}|ghp_\w{20,}|wandb_v1_\w+)|Bearer \S+"
    r"|(?<=://)[^/@\s:]+:[^/@\s]+(?=@)|(?<=[?&])\w*(key|token|secret|password|sig)=[^&\s]+"
)


def without_secrets(name: str, value: Any) -> Any:
    """`name` is the variable or key that holds the value."""
    if isinstance(value, dict):
        return {key: without_secrets(key, item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(name, item) for item in value]
    if value in (None, "", True, False):
        return value
    is_doubtful = _DOUBTFUL_NAME.search(name) and not _TEACHERS_SOURCE.fullmatch(f"{name}={value}")
    if _SURE_NAME.search(name) or (is_doubtful and _RANDOM_TEXT.fullmatch(str(value))):
        return gap(SECRET_CAUSE)
    return _SECRET_TEXT.sub(gap(SECRET_CAUSE), value) if isinstance(value, str) else value
