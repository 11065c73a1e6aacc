"""Turns an answer as it was written into the ground truth that a reward function gets."""

import math
import re
from decimal import Decimal
from typing import Any

from trainer.data.records import excerpt

_GSM8K_END = re.compile(r"(?:^|\s)####[ \t]*([^#\s][^\n]*)\s*\Z")
_THOUSANDS = re.compile(r"[-+]?\$?\d{1,3}(,\d{3})+(\.\d+)?")
_WHOLE_DECIMAL = re.compile(r"(-?\d+)\.0+")
_COMMA_NUMBER = re.compile(r"[-+]?[\d.]*\d,\d+")
_SHEET_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|ERROR!)|#{3,}")


def ground_truth(value: Any) -> Any:
    """Text, or a structure unchanged. Raises ValueError with the rest of a sentence about the answer."""
    if isinstance(value, list) and len(value) == 1 and not isinstance(value[0], list | dict):
        value = value[0]
    if isinstance(value, float | Decimal):
        value = _number_text(value)
    if value is None or value in ([], {}) or (isinstance(value, str) and not value.strip()):
        raise ValueError("is empty; fill it in or remove the row")
    if isinstance(value, list | dict | bytes):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    text = str(value)
    if "####" in text and (end := _GSM8K_END.search(text)):
        final = end[1].strip()
        return final.replace(",", "") if _THOUSANDS.fullmatch(final) else final
    return text


def cell_answer(cell: str, separator: str) -> str:
    """Undoes what a spreadsheet does to a number, where that is certain."""
    if _SHEET_ERROR.fullmatch(cell):
        raise ValueError(f"is the spreadsheet error {cell}; mend the formula or remove the row")
    # Spreadsheets separate by semicolons in the countries that write 1,5 for one and a half.
    if separator == ";" and _COMMA_NUMBER.fullmatch(cell):
        raise ValueError(
            f"is {excerpt(cell)}, whose comma may mark decimals, thousands or a list; "
            "write a number as 1234.5, and a list as `1, 5`"
        )
    whole = _WHOLE_DECIMAL.fullmatch(cell)
    return whole[1] if whole else cell


def boxed_result(solution: str) -> str:
    """What the last `\\boxed{}` of a worked solution holds, as in MATH; without one, all of the text."""
    _, opening, rest = solution.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if opening else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[: brace.start()].strip()
    return solution


def _number_text(number: float | Decimal) -> str | None:
    """With no exponent, whose `e` a grader takes for Euler's number. NaN is how pandas writes null."""
    if math.isnan(number):
        return None
    if math.isinf(number):
        raise ValueError(f"is {number}; write it as text, such as \\infty")
    text = format(Decimal(str(number)) if number else Decimal(0), "f")
    return text.rstrip("0").rstrip(".") if "." in text else text
