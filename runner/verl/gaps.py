"""Marks the parts of a text that only running the recipe would tell.

A gap spells its own cause in private-use characters, so it survives being joined, split, quoted and parsed again.
"""

import re
from typing import Any

FILL_IN = "${FILL_IN}"
"""Stands in the written files for what the user must give. It is no number, no choice and no path."""

_BASE = 0xF0000
_END = chr(_BASE + 256)
_GAP = re.compile(f"[{chr(_BASE)}-{chr(_BASE + 255)}]+{_END}")
_UNSET = re.compile(r"\$(\w+) is not set")


def gap(cause: str) -> str:
    return "".join(chr(_BASE + byte) for byte in cause.encode(errors="replace")) + _END


def unset(name: str) -> str:
    """Empty to bash, and most likely something that the recipe's user was meant to supply."""
    return gap(f"${name} is not set")


def causes(value: Any) -> list[str]:
    """Of a text, or of the texts in a list or mapping."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return list(dict.fromkeys(cause for item in items for cause in causes(item)))
    return list(dict.fromkeys(map(_cause, _GAP.finditer(value)))) if isinstance(value, str) else []


def first_gap(text: str) -> str | None:
    match = _GAP.search(text)
    return match[0] if match else None


def as_bash_sees(text: str) -> str:
    """Unset variables become empty, and other gaps stay."""
    return _GAP.sub(lambda match: "" if _UNSET.fullmatch(_cause(match)) else match[0], text)


def with_advice(text: str, advice: str) -> str:
    def advised(match: re.Match[str]) -> str:
        cause = _cause(match)
        return match[0] if _UNSET.fullmatch(cause) or ";" in cause else gap(f"{cause}; {advice}")

    return _GAP.sub(advised, text)


def spell_gaps(text: str) -> str:
    """An unset variable keeps its name, since Baton expands those in paths."""

    def spelled(match: re.Match[str]) -> str:
        variable = _UNSET.fullmatch(_cause(match))
        return f"${{{variable[1]}}}" if variable and variable[1].isidentifier() else FILL_IN

    return _GAP.sub(spelled, text)


def drop_gaps(text: str) -> str:
    return _GAP.sub("", text)


def _cause(match: re.Match[str]) -> str:
    return bytes(ord(character) - _BASE for character in match[0][:-1]).decode(errors="replace")
