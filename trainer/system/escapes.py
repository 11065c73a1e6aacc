r"""Finds LaTeX commands whose backslash was read as an escape, as when `\boxed` becomes a backspace and `oxed`."""

import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any

ESCAPES = dict(zip("abefnrtvLNP", "\a\b\x1b\f\n\r\t\v\u2028\x85\u2029", strict=True))
"""The character that YAML reads for each letter after a backslash. JSON and Python have a subset of these."""
MAX_NAMED_ROWS = 3

_LETTERS = {character: letter for letter, character in ESCAPES.items()}
_COMMAND = re.compile(
    # Ordinary text hardly ever holds these control characters, so any word after one counts as a command.
    r"(?:[\a\b\x1b\v][a-z]{2,}|\x08[fm]"
    # The control characters below also occur as white space, so they count only if they start a known command.
    r"|\f(?:rac|orall|box|lat|rown|ootnote)"
    r"|\n(?:abla|otin|ewline|ewcommand|onumber|oindent|[lg]eq|subseteq|atural)"
    r"|\r(?:ight[a-z]*|angle|floor|ceil|brace|brack|[vV]ert|ho|m)"
    r"|\t(?:imes|heta|frac|binom|ilde|riangle[a-z]*|herefore|ext(?:bf|it|rm|tt|sf|style|color)|(?:ext|ag)(?= ?\{))"
    r"|\u2028(?:ambda|[a-z]+arrow|aTeX)|\u2029(?:i|hi|si|r)"
    # Short commands such as \ne and \to count only inside a formula. In ordinary text, a newline or a tab may well be
    # followed by the same letters.
    r"|(?P<short>\n(?:e|eq|eg|u|i|ot|mid|exists|parallel)|\t(?:o|op|an|anh|au))"
    r")(?![A-Za-z])"
)
_OPERAND = re.compile(r" [\w\\(-]")
_RELATIONS = ("\neq", "\ne", "\nmid", "\to")

log = logging.getLogger(__name__)


def lost_command(text: str) -> str | None:
    """Finds the first LaTeX command that has lost its backslash, and returns it repaired. Returns None if none has."""
    if text.isprintable():
        return None
    for match in _COMMAND.finditer(text):
        if not match["short"] or _is_in_formula(text, match):
            return f"\\{_LETTERS[match[0][0]]}{match[0][1:]}"
    return None


def lost_backslash_errors(rows: Iterable[tuple[str, Any]], where: str) -> list[str]:
    """Returns an error for each row with a LaTeX command that has lost its backslash, unless such rows are rare.

    Even published data sets have a few damaged rows, so rare damage gets only a warning. `where` names the data in that
    warning. Each item of `rows` is a pair: a row's location for messages, and the row's values.
    """
    damaged, intact, count = [], 0, 0
    for location, value in rows:
        texts, count = list(_texts(value)), count + 1
        if command := next(filter(None, map(lost_command, texts)), None):
            damaged.append((location, command))
        else:
            intact += any("\\" in text for text in texts)
    # The damaged rows are an error only if they exceed both 1% of all rows and 20% of the rows with intact backslashes.
    if 5 * len(damaged) > intact and 100 * len(damaged) > count:
        return [
            f"{location}: {command} has lost its backslash, which was read as the escape {command[:2]}; "
            "write each backslash twice in JSON, and use raw strings in a Python script that writes the file"
            for location, command in damaged
        ]
    if damaged:
        log.warning(
            "%s: in %s of %s rows, a LaTeX command has lost its backslash to an escape, such as %s. "
            "These rows are used as they are.",
            where,
            f"{len(damaged):,}",
            f"{count:,}",
            ", ".join(f"{command} in {location}" for location, command in damaged[:MAX_NAMED_ROWS]),
        )
    return []


def _texts(value: Any) -> Iterator[str]:
    """Yields the strings in a value, at any depth."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, list | dict):
            pending.extend(item.values() if isinstance(item, dict) else item)


def _is_in_formula(text: str, match: re.Match[str]) -> bool:
    """Returns whether the match is the whole text, is between inline math delimiters, or stands between operands."""
    before = text[max(match.start() - 200, 0) : match.start()].rpartition("\n")[2]
    after = text[match.end() : match.end() + 200].partition("\n")[0]
    if match.start() == 0 and (not after or match[0] in ("\tan", "\tanh", "\tau")):
        return True
    # A dollar sign before a digit is a price, and closes no formula.
    is_between_dollars = before.count("$") % 2 and after.count("$") % 2 and not after.partition("$")[2][:1].isdigit()
    if is_between_dollars or before.count("\\(") > before.count("\\)"):
        return True
    if match[0] in ("\tan", "\tanh") and after.startswith(("(", "^")):
        return True
    has_left_operand = before.endswith(" ") and (before[-2:-1].isalnum() or before[-2:-1] in (")", "}"))
    return match[0] in _RELATIONS and has_left_operand and bool(_OPERAND.match(after))
