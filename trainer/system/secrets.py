"""Recognizes API keys, tokens and passwords, so that they stay out of files that others read."""

import re

_SERVICES = (
    "API|APP|ACCESS|AUTH|CLIENT|LICEN[CS]E|MASTER|PRIVATE|SECRET|SUBSCRIPTION|ANTHROPIC|AWS|AZURE|CLAUDE|COHERE|COMET"
    "|DASHSCOPE|DEEPSEEK|GEMINI|GOOGLE|GPT|GROQ|HF|HUGGINGFACE|MISTRAL|OPENAI|OPENROUTER|SERPER|TAVILY|TOGETHER|WANDB"
)
_ALWAYS_SECRET = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_?KEY|ACCESS_KEY)$", re.IGNORECASE)
_USUALLY_SECRET = re.compile(
    rf"((^|_)(({_SERVICES})_?KEYS?|(API|AUTH|ACCESS|HF)_?TOKENS?|CREDENTIALS?|AUTHORIZATION|SECRETS?|PASSPHRASE)"
    r"|PASSW(OR)?D|(DB|SMTP|PROXY|SQL|REDIS|SSH)_?(PASS|PWD))(_?\d+)?$",
    re.IGNORECASE,
)
_HARMLESS_VALUE = re.compile(r"|\d{1,6}|true|false|yes|no|none|empty|dummy|(~|\.{0,2})/[\w./@-]*", re.IGNORECASE)
"""A boolean, a small number, a file path, or a placeholder key for a server without authentication."""
_MAYBE_SECRET = re.compile(r"(KEYS?|TOKENS?|SECRET|PASS|PASSWORD|PWD|AUTH|(^|_)PAT)(_|\d*$)", re.IGNORECASE)
_RANDOM_VALUE = re.compile(r"^sk-|(?=[A-Za-z]*\d[A-Za-z]+\d)[A-Za-z\d]{12}|^[\da-f]{8}(-[\da-f]{4}){3}-")
SECRET_TEXT = re.compile(
    r"(?<![A-Za-z0-9])(sk-[\w-]{20,}|hf_[A-Za-z0-9]{20,}|ghp_\w{20,}|wandb_v1_\w+)|Bearer \S+"
    r"|(?<=://)[^/@\s:]+:[^/@\s]+(?=@)|(?<=[?&])\w*(key|token|secret|password|sig)=[^&\s]{8,}"
)
"""Matches a secret by its value alone: a well-known kind of key, a bearer token, or a credential in a URL."""


def is_secret(name: str, value: str) -> bool:
    """Returns whether a variable holds a secret. A name such as `SORT_KEY` counts only if its value looks random."""
    if _ALWAYS_SECRET.search(name):
        return True
    if _HARMLESS_VALUE.fullmatch(value):
        return False
    is_random = _MAYBE_SECRET.search(name) and _RANDOM_VALUE.search(value)
    return bool(is_random or _USUALLY_SECRET.search(name) or SECRET_TEXT.search(value))
