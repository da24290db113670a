"""A text as numbered words. A word is cut to its first letters, so that its inflections count as one."""

import dataclasses
import functools
import itertools
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
import regex
from numpy.typing import NDArray

from mnmt.data.prepared import Integers
from mnmt.support.errors import MnmtError

Floats = NDArray[np.floating]
MAX_SENTENCES = 200_000  # of a language. Every pass searches all pairs, with the text in memory
_MAX_TOKENS = 100  # that are read of a sentence. Aligning a pair costs the product of its lengths
_STEM = 4  # letters
_TOKEN = regex.compile(r"\d+|\w+|\S")  # a number, a word or a sign
_ACCENTS = dict.fromkeys(range(0x300, 0x370))  # for str.translate. Other scripts' marks are vowels, and stay
_JUDGED = 1000  # sentences, to tell whether a text has spaces
_LEAST_WORDS = 2  # in a sentence, on average
_MOST_CHARACTERS = 20  # in a word, on average


@dataclasses.dataclass(frozen=True, eq=False)
class Words:
    """The sentences of one language."""

    stems: list[str]  # each distinct word by its number, the most frequent first
    tokens: Integers  # [tokens]: the words' numbers, sentence after sentence
    lengths: Integers  # [sentences], each at least 1

    @classmethod
    def of(cls, lines: Iterable[str]) -> "Words":
        """No line may be blank."""
        numbers: dict[str, int] = {}  # in the order of their first use
        tokens: list[int] = []
        lengths = []
        for line in lines:
            stems = _stems(line)
            tokens += [numbers.setdefault(stem, len(numbers)) for stem in stems]
            lengths.append(len(stems))
        by_frequency = np.argsort(-np.bincount(tokens), kind="stable")
        known = list(numbers)
        return cls([known[i] for i in by_frequency], np.argsort(by_frequency)[tokens], np.array(lengths))

    @functools.cached_property
    def starts(self) -> Integers:
        """[sentences]: the place of each one's first token."""
        return self.lengths.cumsum() - self.lengths

    @functools.cached_property
    def sentence(self) -> Integers:
        """[tokens]: the sentence that each is in."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @functools.cached_property
    def positions(self) -> Floats:
        """[tokens]: how far into its sentence each is, between 0 and 1."""
        within = np.arange(len(self.tokens)) - self.starts[self.sentence]
        return ((within + 0.5) / self.lengths[self.sentence]).astype(np.float32)

    @functools.cached_property
    def frequencies(self) -> Floats:
        """[stems]: each one's share of the tokens."""
        return (np.bincount(self.tokens) / len(self.tokens)).astype(np.float32)

    def places(self, sentences: Integers) -> Integers:
        """Where in `tokens` these sentences are, one after another."""
        return ranges(self.starts[sentences], self.lengths[sentences])


def ranges(starts: Integers, lengths: Integers) -> Integers:
    """`range(start, start + length)` for each of them, end to end."""
    before = lengths.cumsum() - lengths
    return np.arange(lengths.sum()) + np.repeat(starts - before, lengths)


def spelt_alike(x: Words, y: Words) -> tuple[Integers, Integers]:
    """The numbers, on each side, of the stems that both have."""
    in_y = {stem: number for number, stem in enumerate(y.stems)}
    in_x = [number for number, stem in enumerate(x.stems) if stem in in_y]
    return np.array(in_x, np.int64), np.array([in_y[x.stems[number]] for number in in_x], np.int64)


def check_text(lines: Sequence[str], language: str) -> None:
    """Refuses a text that is too large to be mined by its words, or that does not show where they end."""
    if len(lines) > MAX_SENTENCES:
        raise MnmtError(
            f"criss.lexical takes at most {MAX_SENTENCES:,} sentences of a language, and {language} has "
            f"{len(lines):,}. Run it on a part of the text. Then leave criss.lexical out, and name that run's final "
            "model as criss.encoder."
        )
    sample = lines[:: len(lines) // _JUDGED + 1]
    words = [word for line in sample for word in line.split()]
    if len(words) < _LEAST_WORDS * len(sample) or sum(map(len, words)) > _MOST_CHARACTERS * len(words):
        raise MnmtError(
            f"criss.lexical needs spaces between words, and {len(sample):,} sentences of {language} have only "
            f"{len(words) - len(sample):,}. Split the text into words, or take {language} out of criss.pairs."
        )


def _stems(line: str) -> list[str]:
    """Without case or accents. A number stays whole."""
    plain = unicodedata.normalize("NFKD", line).casefold().translate(_ACCENTS)
    matches = itertools.islice(_TOKEN.finditer(unicodedata.normalize("NFC", plain)), _MAX_TOKENS)
    tokens = [match[0] for match in matches] or [line]  # a line may be nothing but accents
    return [token if token.isdecimal() else token[:_STEM] for token in tokens]
