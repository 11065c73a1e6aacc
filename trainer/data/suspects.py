"""Finds rows that can be read, but that were probably damaged before they reached Baton."""

import logging
import re
from collections.abc import Sequence

from trainer.config.schema import DataConfig
from trainer.data.examples import Example, count_placeholders
from trainer.data.image_cells import looks_like_images
from trainer.data.records import MAX_ERRORS, limit_errors
from trainer.system.escapes import lost_backslash_errors

MAX_PROMPT_CHARACTERS = 10_000_000
"""A prompt longer than this fits no model, and is most likely many rows that were merged by mistake."""

_MISSING = re.compile(r"-?(NaN|nan|NAN)|NA|NULL|null|None|<NA>|NaT|N/A|n/a|\\N|undefined|\(null\)")
_LITERAL_ESCAPE = re.compile(r"\\n(?![a-z])|\\\\(boxed|frac|text)")
_MONTH = "(jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz])"
_DATE = re.compile(
    rf"\d\d?(-|\. ?){_MONTH}(-\d{{2,4}})?|{_MONTH}-\d\d?|\d\d?月\d\d?日"
    r"|(\d\d?[/.]\d\d?[/.]\d{4}|\d{4}[-/]\d\d?[-/]\d\d?)([ T]0?0:00(:00)?)?",
    re.IGNORECASE,
)

log = logging.getLogger(__name__)


def damage_errors(examples: Sequence[Example], where: str) -> list[str]:
    """Returns the errors for one file's damaged rows.

    Prompts over `MAX_PROMPT_CHARACTERS` are reported first. If there are none, the rows are checked for LaTeX commands
    that have lost their backslash. `where` names the file in warnings.
    """
    errors = [
        f"{example.location}: the prompt has {size:,} characters, which fits no model; split or remove the row"
        for example in examples
        if (size := example.prompt_characters) > MAX_PROMPT_CHARACTERS
    ]
    rows = ((example.location, [example.messages, example.responses, example.ground_truth]) for example in examples)
    return limit_errors(errors or lost_backslash_errors(rows, where))


def warn_of_terminal_output(examples: Sequence[Example], where: str) -> None:
    """Warns about rows that contain terminal colour codes or NUL characters. Some exports pad their text with NULs."""
    rows = [
        example.location
        for example in examples
        if any(
            isinstance(text, str) and ("\0" in text or "\x1b[" in text)
            for text in (example.ground_truth, *(turn["content"] for turn in (*example.messages, *example.responses)))
        )
    ]
    if rows:
        log.warning("%s: NUL characters or a terminal's colour codes are kept as text in %s.", where, _listed(rows))


def warn_of_promoted_integers(examples: Sequence[Example], where: str) -> None:
    """Warns about floats with no fractional part, such as 1.0, among the tool arguments in a Parquet file.

    The value may have been the integer 1. Parquet stores it as a float if another row has a fraction in that field.
    """
    rows = [
        example.location
        for example in examples
        if ".parquet" in example.file
        and any(_has_whole_float(turn.get("tool_calls")) for turn in (*example.messages, *example.responses))
    ]
    if rows:
        log.warning(
            "%s: a tool call has a number such as 1.0 in %s. Parquet stores all the values of a field in one type, so "
            "the number may have been the integer 1. To keep numbers as written, store the arguments as JSON text.",
            *(where, _listed(rows)),
        )


def _has_whole_float(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_whole_float, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and value.is_integer()


def warn_of_literal_escapes(data: DataConfig) -> None:
    """Warns if `data.prompt_template` or `data.system_prompt` holds an escape sequence that YAML did not interpret.

    That happens, for example, if the text was in single quotes.
    """
    for name, text in (("prompt_template", data.prompt_template), ("system_prompt", data.system_prompt)):
        if match := _LITERAL_ESCAPE.search(text or ""):
            log.warning(
                "data.%s: the model sees %s exactly as it is written. Escapes are read only between YAML's double "
                "quotes. A command-line override needs those quotes too, as in 'KEY=\"...\"'.",
                *(name, match[0]),
            )


def warn_of_placeholders(examples: Sequence[Example], where: str, is_spreadsheet: bool) -> None:
    """Warns about answers that look like a missing value, or like text that a spreadsheet turned into a date."""
    missing, dates = [], []
    for example in examples:
        answer = example.responses[-1]["content"] if example.responses else example.ground_truth
        if not isinstance(answer, str):
            continue
        if _MISSING.fullmatch(answer) and (is_spreadsheet or answer.lower() == "nan"):
            missing.append(f"{answer!r} in {example.location}")
        elif is_spreadsheet and _DATE.fullmatch(answer):
            dates.append(f"{answer!r} in {example.location}")
    for rows, kind, fix in (
        (missing, "missing values", "fill them in or remove the rows"),
        (dates, "dates that a spreadsheet made from 1/2 or 1-2", "format the column as text and enter them again"),
    ):
        if rows:
            log.warning(
                "%s: some answers look like %s: %s. Unless that is intended, %s.", where, kind, _listed(rows), fix
            )


def _listed(rows: Sequence[str]) -> str:
    return ", ".join(rows[:MAX_ERRORS]) + (f" and {len(rows) - MAX_ERRORS:,} more" if len(rows) > MAX_ERRORS else "")


def warn_of_unread_images(examples: Sequence[Example], where: str) -> None:
    """Warns if a file seems to have images, but none were read. Call it only for a model with a vision tower."""
    if any(example.images for example in examples):
        return
    cells = (cell for example in examples[:100] for cell in example.extra_info.items())
    if column := next((name for name, value in cells if looks_like_images(value) or (name == "image" and value)), None):
        advice = "To use them, set data.image_column to a top-level column"
        log.warning("%s: `%s` seems to hold images, and the model won't see them. %s.", where, column, advice)
    elif marked := next((example for example in examples if count_placeholders(example.messages)), None):
        advice = "If a column holds the images, name it in data.image_column"
        log.warning("%s: %s has <image> in its text, and no row has an image. %s.", where, marked.location, advice)
