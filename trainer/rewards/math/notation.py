"""Normalizes the text of answers and ground truths, without importing math-verify."""

import re

_INTEGER = re.compile(r"(?P<sign>[-+]?)(?P<digits>[0-9]+|[1-9][0-9]{0,2}(?:[, ][0-9]{3})+)(?:\.0*)?")
_STYLED = re.compile(r"\\(?:text|textbf|mathbf|mathrm)\{([^{}]*)\}")
_PLAIN_WORDS = re.compile(r"[A-Za-z ]{3,}|[Nn][Oo]")
_SYMBOLS = str.maketrans({"\u03c0": r"\pi ", "\u00d7": r"\times ", "\u00f7": "/", "\u00b0": r"^\circ"})
_VARIABLES = re.compile(r"[abcxyz]+|[u-z]+|[ijk]+|[abcd]{4}|[abcde]{5}|[a-z](?: [a-z])+|(?ai:[b-df-hj-np-tv-z]{3,4})")
"""Matches a product of variables: usual letters such as `xyz`, letters separated by spaces, or 3 to 4 consonants."""
_REWRITES = (
    (r"\\?\$|(?<!\\)\\[()]", ""),
    (r"(?<=\d)(?:\{,\}|,\\!\s*|\\,)(?=\d{3}(?!\d))", ""),
    (r"(?<=\S) *\\approx *-?[\d.]+$", ""),
    (r"\u221a\s*(\d+|[a-z]|\([^()]*\))", r"\\sqrt{\1}"),
    (r"(?<![\\A-Za-z])pi(?![A-Za-z])", r"\\pi "),
    (r"\*\*(\d+)", r"^{\1}"),
    (r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}"),
    (r"^(-?[\d.]+)[eE]\+?(-?\d+)$", r"\1 \\times 10^{\2}"),
)
"""Substitutions that turn informal notation into the LaTeX that math-verify parses."""


def normalize(text: str) -> str:
    text = text.translate(_SYMBOLS).strip()
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return " ".join(text.split()).removesuffix(".")


def as_integer(text: str) -> str | None:
    """Returns an integer without its plus sign, separators and padding zeros, or None if the text is not an integer.

    The result stays text, because `int` rejects very long numbers.
    """
    match = _INTEGER.fullmatch(text)
    if not match:
        return None
    digits = re.sub("[, ]", "", match["digits"]).lstrip("0")
    return match["sign"].strip("+") + digits if digits else "0"


def plain_text(text: str) -> str:
    """Removes LaTeX's text styles, and lowercases an answer that consists of words."""
    plain = _STYLED.sub(r"\1", text).strip()
    return plain.lower() if _PLAIN_WORDS.fullmatch(plain) else plain


def factors(text: str) -> list[str] | None:
    """Returns the sorted letters of a product of variables such as `xyz`, or None for any other text.

    A text doesn't count as a product if it is in a LaTeX text style, if it is capitalized, or if it repeats a letter.
    In answers such as `ABCD` and `abba`, the order of the letters matters.
    """
    letters = text.replace(" ", "")
    is_product = _VARIABLES.fullmatch(text) and letters.isalpha() and len(set(letters)) == len(letters)
    return sorted(letters) if is_product and not (text.isupper() or text.istitle()) else None


def is_words(text: str) -> bool:
    """Returns whether an answer is plain words, such as "listen", and not a formula or a product of variables."""
    return bool(_PLAIN_WORDS.fullmatch(plain_text(text))) and not factors(text)
