"""Word lists in the format of MUSE's dictionaries: on each line, a word and one translation of it."""

import functools
import re
import unicodedata
from pathlib import Path

from mnmt.data.text import read_lines
from mnmt.support.errors import MnmtError

#: A word in lower case, and its translations as they are written.
Dictionary = dict[str, list[str]]


@functools.cache
def word_pattern() -> re.Pattern[str]:
    """Matches a run of anything but white space, punctuation and symbols. `\\w` would split a word at a vowel sign."""
    marks = "".join(char for char in map(chr, range(0x10000)) if unicodedata.category(char)[0] in "PS")
    return re.compile(f"[^\\s{re.escape(marks)}]+")


def read(path: Path, *, may_be_empty: bool = False) -> Dictionary:
    """A tab separates a line's two parts or, where there is none, a space. A word may have several lines."""
    entries: Dictionary = {}
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        parts = [part.strip() for part in line.strip().split("\t" if "\t" in line.strip() else None)]
        if len(parts) != 2:
            raise MnmtError(
                f"{path}, line {number}: expected a word and its translation, but found {len(parts)} fields. "
                "Put a tab between the two if a translation has several words."
            )
        word, translation = parts
        translations = entries.setdefault(word.lower(), [])
        if translation not in translations:
            translations.append(translation)
    if not entries and not may_be_empty:
        raise MnmtError(f"{path} has no words")
    return entries


def write(path: Path, entries: Dictionary) -> None:
    """Writes what `read` reads."""
    lines = (f"{word}\t{translation}\n" for word, translations in entries.items() for translation in translations)
    path.write_text("".join(lines), encoding="utf-8")
