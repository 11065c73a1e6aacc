"""Reads a recipe's file as text, however it was saved."""

import codecs
import re
from pathlib import Path

from runner.logs import plain
from trainer.config.yaml_text import MAX_FILE_BYTES
from trainer.errors import BadInput


def read_text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            raw = stream.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise BadInput(f"{file}: larger than {MAX_FILE_BYTES // 2**20} MiB, so it is no recipe")
        text = raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except OSError as error:
        raise BadInput(f"{file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{file}: neither UTF-8 nor UTF-16 text; save it as UTF-8") from error
    if "\0" in text:
        raise BadInput(f"{file}: not text; save it as UTF-8")
    text = plain(re.sub(r"\r\n?", "\n", text))
    # Blanks after a continuing backslash come from copying, and would cut the command short without a word.
    return re.sub(r"(?<=[ \t]\\)[ \t]+$", "", text, flags=re.MULTILINE)
