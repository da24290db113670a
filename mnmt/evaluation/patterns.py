"""Test sets that are given by a pattern for their files' names, without a recipe."""

import itertools
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

from mnmt.data.corpus import Corpus, find_bitexts
from mnmt.data.sources import Bitext
from mnmt.evaluation.sets import ZERO_SHOT
from mnmt.support.errors import MnmtError
from mnmt.support.settings import validate

_OF_A_DIRECTION = re.compile(r"\{(pair|first|second)\}")  # these placeholders give en-de and de-en different files
_OF_A_PAIR = re.compile(r"\{(lang|other|sorted)\}")
_MOST_NAMED = 32  # languages in a warning. NLLB has 202


def find_files(argument: str, folder: Path, languages: Sequence[str], directions: Sequence[str]) -> list[Bitext]:
    """The bitexts of `[NAME=]PATTERN` among `languages`, and any other source language that `directions` name."""
    typed = [direction for direction in directions if direction != ZERO_SHOT]
    sources = [match[1] for direction in typed if (match := re.match(r"(\w+)-", direction))]
    candidates = list(dict.fromkeys([*languages, *sources]))

    bitexts = _existing(None, argument, folder, candidates, typed)
    name, equals, pattern = argument.partition("=")
    if equals and not bitexts:  # otherwise the = is part of a file's name
        bitexts = _existing(name, pattern, folder, candidates, typed)
    if not bitexts:
        raise MnmtError(
            f"--files {argument!r} must name a file for two or more of {', '.join(candidates)}, with {{lang}} for the "
            "language; or one file that holds the languages of --directions, such as en-de"
        )
    found = {language for bitext in bitexts for language in (bitext.first, bitext.second)}
    if not directions and (absent := [language for language in languages if language not in found]):
        which = ", ".join(absent) if len(absent) <= _MOST_NAMED else f"{len(absent)} of the model's languages"
        warnings.warn(f"--files {argument!r} has nothing for {which}", stacklevel=2)
    return bitexts


def _existing(
    name: str | None, pattern: str, folder: Path, languages: Sequence[str], directions: Sequence[str]
) -> list[Bitext]:
    """Where both en-de and de-en have files of their own, as in WMT, each is for the direction that it names."""
    key = "files" if "{lang}" in pattern else "file"

    def present(pairs: list[str], both_ways: bool = True) -> list[Bitext]:
        values = {"name": name, "pairs": pairs, key: str(Path(pattern).expanduser()), "both_ways": both_ways}
        bitexts = find_bitexts([validate(Corpus, values, "--files")], folder) if pairs else []
        return [bitext for bitext in bitexts if all(path.is_file() for path in bitext.paths)]

    if _OF_A_DIRECTION.search(pattern):
        pairs = [pair for pair in map("-".join, itertools.permutations(languages, 2)) if present([pair])]
        return [bitext for pair in pairs for bitext in present([pair], both_ways=_reversed(pair) not in pairs)]
    if _OF_A_PAIR.search(pattern):
        return present(["-".join(pair) for pair in itertools.combinations(languages, 2)])

    # The name does not say which languages the file holds. Its columns are in the order that was typed first.
    pairs = []
    for direction in directions:
        if re.fullmatch(r"\w+-\w+", direction) and _reversed(direction) not in pairs:
            pairs.append(direction)
    return present(pairs)


def _reversed(pair: str) -> str:
    first, second = pair.split("-")
    return f"{second}-{first}"
