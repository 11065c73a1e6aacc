"""Extracts the final answer from a response, in each of the formats that the `math` reward supports."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from trainer.rewards.math.formulas import find_formulas

_THINK_BLOCK = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| +(?P<unbraced>[^\s${]+))")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_LISTED_BOXES = re.compile(r"(?:[\s,$]|\\[ ,;()\[\]]|\\q?quad|\\text|[{}]|and|or|\w(?:_\w)? *=)*")
_ANSWER_LINE = re.compile(r"(?<![a-z])answer[ *_]*[:\uff1a]", re.IGNORECASE)
_ANSWER_HEADING = re.compile(
    r"(?:^|[.!?] )[-#*_> ]{0,12}(?:(?:the|my|so|final|correct) ){0,3}answer[ *_]*[:\uff1a]",
    re.IGNORECASE | re.MULTILINE,
)
"""Matches "Answer:" only at the start of a line or sentence, and so not in "Let us check the answer:"."""
_HASHES = re.compile(r"(?<!#)####(?!#)")
_ANSWER_PHRASE = re.compile(
    r"(?<![a-z])answer(?: to [^.\n]{1,40}?)? (?:is|should be|must be|would be)\b|<answer>"
    r"|\u7b54\u6848[\u662f\u4e3a:\uff1a]",
    re.IGNORECASE,
)
_LEAD_IN = re.compile(r"(?:[\s*_:`\uff1a$]|about|approximately|actually|exactly|indeed|therefore|thus)*")
_SENTENCE_END = re.compile(r"[.!?](?![^\s*])|[\n\u3002]|</answer>")
_ARITHMETIC = re.compile(r"[-\d.() ]*\d[) ]*(?:(?:[-+*\u00d7\u00f7]|x(?= *\d)|\\times|\\cdot|\\div)[\d.() ]*)+")
_STATEMENT_CHARACTERS = 2000
_MARKERS_TRIED = 32
"""The number of answer markers examined, counting from the end. A model stuck in a loop may write thousands."""


@dataclass(frozen=True)
class Answer:
    """An extracted answer, and its position in the text."""

    text: str
    position: int
    listed: tuple[str, ...] = ()
    """The contents of the last box and of the boxes directly before it, which may be the parts of one answer."""


def final_answer(response: str, answer_format: str) -> Answer | None:
    """Returns the last answer that a response states outside `<think>` blocks, or None if it states none."""
    # A chat template may open the block in the prompt, so that the response only closes it.
    visible = _THINK_BLOCK.sub("\n", response).rpartition("</think>")[2]
    return ANSWER_FORMATS[answer_format](visible.replace("\u2212", "-"))


def last_box(text: str) -> Answer | None:
    r"""Returns the content of the last `\boxed{}`, or None if no box is closed and non-empty."""
    boxes = list(_boxes(text))
    if not boxes:
        return None
    content, position, _ = boxes[-1]
    listed, start = [content], position
    for earlier, earlier_start, earlier_end in reversed(boxes[:-1]):
        if not _BETWEEN_LISTED_BOXES.fullmatch(text, earlier_end, start):
            break
        listed.append(earlier)
        start = earlier_start
    return Answer(content, position, tuple(dict.fromkeys(reversed(listed))))


def _boxes(text: str) -> Iterator[tuple[str, int, int]]:
    """Yields the content, start and end of each box that is closed and not empty."""
    for box in deque(_BOX.finditer(text), maxlen=_MARKERS_TRIED):
        if box["unbraced"]:
            yield box["unbraced"].rstrip(".,"), *box.span()
            continue
        depth = 1
        for brace in _BRACE.finditer(text, box.end(), box.end() + _STATEMENT_CHARACTERS):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                if content := text[box.end() : brace.start()].strip():
                    yield content, box.start(), brace.end()
                break


def _last_after(marker: re.Pattern[str], read: Callable[[str], str | None], text: str) -> Answer | None:
    """Calls `read` on the text after each `marker`, starting with the last, and returns the first answer found."""
    for match in reversed(deque(marker.finditer(text), maxlen=_MARKERS_TRIED)):
        if stated := read(text[match.end() : match.end() + _STATEMENT_CHARACTERS].lstrip(" \t\r\n*:")):
            box = last_box(stated)
            return Answer(box.text, match.start(), box.listed) if box else Answer(stated, match.start())
    return None


def _leading_formula(statement: str) -> str | None:
    """Returns the formula that starts a statement: 7 for "7 apples", but None for "consistent with step 2"."""
    formulas = find_formulas(statement)
    return formulas[0].text if formulas and _LEAD_IN.fullmatch(statement, 0, formulas[0].start) else None


def _formula_unless_heading(statement: str) -> str | None:
    """Returns the leading formula, unless the statement is a Markdown heading such as "2. Check the result"."""
    return None if re.match(r"\d+[.):] +\W*[A-Za-z]", statement) else _leading_formula(statement)


def _formula_in_sentence(statement: str) -> str | None:
    """Returns the leading formula, or else the last formula of the first sentence: 7 for "She has 7 apples"."""
    formulas = find_formulas(_SENTENCE_END.split(statement, maxsplit=1)[0])
    return _leading_formula(statement) or (formulas[-1].text if formulas else None)


def _formula_or_words(statement: str) -> str | None:
    return _formula_in_sentence(statement) or _SENTENCE_END.split(statement, maxsplit=1)[0].strip(" \r*_`")


def _unmarked(text: str) -> Answer | None:
    """Returns the last formula, as the answer of a response that has no answer marker.

    Returns None if the formula is an unclosed box, is unevaluated arithmetic, ends a question, or follows "not". If the
    last sentence is cut off, the formula counts only if it is stated as a result, as in "x = 7" or "it is 7".
    """
    formulas = find_formulas(text)
    if not formulas or _BOX.search(formulas[-1].text):
        return None
    last = formulas[-1]
    result, rest = last.text.rpartition("=")[2].strip(), text[last.end :].strip()
    # math-verify would evaluate arithmetic itself, and so would reward a response that only repeats the question.
    if not result or _ARITHMETIC.fullmatch(result) or rest.startswith("?"):
        return None
    before = text[: last.start].rstrip(" *$")
    is_stated = "=" in last.text or before.endswith((" is", " are", " equals", ":"))
    breaks_off = not _SENTENCE_END.search(rest) and (rest.startswith(",") or len(rest.split()) > 3)
    if before.endswith(" not") or (breaks_off and not is_stated):
        return None
    clause = last.text.rpartition(", ")[2]
    return Answer(clause if _ARITHMETIC.fullmatch(clause.partition("=")[0]) else last.text, last.start)


def _any_format(text: str) -> Answer | None:
    """Returns the last clearly marked answer. If there is none, it tries weaker markers, and then the last formula."""
    marked = (
        last_box(text),
        _last_after(_ANSWER_HEADING, _formula_in_sentence, text),
        _last_after(_HASHES, _formula_unless_heading, text),
        _last_after(_ANSWER_PHRASE, _leading_formula, text),
    )
    return (
        max(filter(None, marked), key=lambda answer: answer.position, default=None)
        or _last_after(_ANSWER_LINE, _leading_formula, text)
        or _last_after(_ANSWER_HEADING, _few_words, text)
        or _last_after(_ANSWER_PHRASE, _one_word, text)
        or _unmarked(text)
    )


def _few_words(statement: str) -> str | None:
    """Returns a short answer such as "Evelyn" or "(B)", but not the start of an explanation."""
    line = statement.partition("\n")[0].strip(" \r*_`.")
    return line if len(line.split()) <= 3 and not line.endswith(":") else None


def _one_word(statement: str) -> str | None:
    """Returns a one-word answer if it ends the response. Earlier on, "the answer is even" may be a reasoning step."""
    words = statement.removesuffix("</answer>").strip(" \r\n*_`.").split()
    return words[0] if len(words) == 1 else None


ANSWER_FORMATS: dict[str, Callable[[str], Answer | None]] = {
    "any": _any_format,
    "boxed": last_box,
    "answer_line": lambda text: _last_after(_ANSWER_LINE, _formula_or_words, text),
    "hashes": lambda text: _last_after(_HASHES, _formula_unless_heading, text),
}
