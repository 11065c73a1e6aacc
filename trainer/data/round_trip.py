"""Decodes tokens and compares the result with the text that they were made from."""

import functools
import re
import unicodedata
from itertools import zip_longest
from typing import Any

CONTEXT_CHARACTERS = 15


class RoundTrip:
    """Finds text that a tokenizer loses or changes."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def decode(self, token_ids: list[int]) -> str:
        if self._tokenizer.is_fast:
            # The wrapper in transformers inspects every token in Python, which takes longer than decoding it.
            return str(self._tokenizer.backend_tokenizer.decode(token_ids, skip_special_tokens=False))
        return str(self._tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    def change(self, text: str, token_ids: list[int]) -> str | None:
        """Describes the first place at which the tokens decode to something other than the text, if there is one."""
        decoded = self.decode(token_ids)
        if decoded == text or (text := self._comparable(text)) == (decoded := self._comparable(decoded)):
            return None
        position = next(index for index, (old, new) in enumerate(zip_longest(text, decoded)) if old != new)
        window = slice(max(position - CONTEXT_CHARACTERS, 0), position + CONTEXT_CHARACTERS)
        return f"{text[window]!r} becomes {decoded[window]!r}"

    def _comparable(self, text: str) -> str:
        """Hides harmless changes: applies NFKC, and removes added tokens (except unk) and the spaces around them."""
        return "".join(part.strip() for part in self._special.split(unicodedata.normalize("NFKC", text)))

    @functools.cached_property
    def _special(self) -> re.Pattern[str]:
        tokens = {token.content for token in self._tokenizer.added_tokens_decoder.values()}
        normalized = (unicodedata.normalize("NFKC", token) for token in tokens - {self._tokenizer.unk_token})
        longest_first = sorted(filter(str.strip, normalized), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
