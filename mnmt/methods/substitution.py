"""Random aligned substitution (mRASP; Lin et al., 2020): some words of a source give way to their translations."""

import collections
import hashlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import model_validator

from mnmt.data import dictionary
from mnmt.data.alignment import derive_dictionary
from mnmt.data.batching import Position
from mnmt.data.corpus import Pair
from mnmt.data.prepared import Stream, TextStream
from mnmt.data.vocabulary import EOS
from mnmt.support import storage
from mnmt.support.errors import MnmtError
from mnmt.support.settings import Settings
from mnmt.training.examples import Example
from mnmt.training.method import Method, StageInputs
from mnmt.training.stage import Share, Stage

_DERIVED_FROM = 30_000  # pairs of a direction, at most


class Table(Settings):
    """Which sources have words replaced by their translations, and where those come from."""

    share: Share = 0.5
    """Of the pairs. A half is a corpus with a substituted copy of each"""
    probability: Share = 0.15
    """For each word that the dictionary has"""
    dictionaries: str | None = None
    """A pattern with `{pair}`. Else they are derived from the pairs"""
    pairs: list[Pair] = []
    """The dictionaries to use. Empty: one for each direction trained"""

    @model_validator(mode="after")
    def _check(self) -> "Table":
        if self.dictionaries is not None and "{pair}" not in self.dictionaries and len(self.pairs) != 1:
            raise ValueError(f"dictionaries = {self.dictionaries!r} needs {{pair}}, unless pairs names just one")
        return self


class Substitution(Method):
    """Every monolingual example is substituted, and a share of the pairs.

    The stage keeps its own copy of the dictionaries, so that it resumes to the same result without the originals.
    """

    class Keys(Stage):
        substitution: Table | None = None

    stage: Keys

    @property
    def settings(self) -> Table:
        assert self.stage.substitution is not None
        return self.stage.substitution

    def prepare(self, inputs: StageInputs) -> None:
        super().prepare(inputs)
        self._streams: dict[str, list[Stream]] = collections.defaultdict(list)  # by direction
        for stream in inputs.streams:
            if not isinstance(stream, TextStream):
                self._streams[f"{stream.source}-{stream.target}"].append(stream)
        self._pairs = sorted(set(self.settings.pairs or self._streams))
        identity = repr((self.settings.dictionaries, self._pairs, self.stage.corpora))
        self._folder = inputs.folder / "dictionaries" / hashlib.sha256(identity.encode()).hexdigest()[:8]
        if not self._folder.exists():
            self._check_pairs()

    def start(self) -> None:
        self.inputs.world.lead(self._store)
        # For a language's tag and a word in lower case, the word's translations into each language that has some.
        self._words: dict[int, dict[str, list[list[str]]]] = collections.defaultdict(dict)
        with self.inputs.world.together():
            for pair in self._pairs:
                words = self._words[self.model.vocabulary.source_tag(pair.split("-")[0])]
                for word, translations in dictionary.read(self._folder / f"{pair}.txt", may_be_empty=True).items():
                    words.setdefault(word, []).append(translations)

    def rewrite(self, examples: list[Example], position: Position, rng: np.random.Generator) -> list[Example]:
        rewritten = []
        for example in examples:
            if example.is_monolingual or rng.random() < self.settings.share:
                pieces = self._substituted(example.x, self._words[example.source_tag], rng)
                if len(pieces) <= self.model.card.max_length:
                    example = example.with_source(pieces, example.source_tag)
            rewritten.append(example)
        return rewritten

    def _substituted(self, pieces: Any, words: dict[str, list[list[str]]], rng: np.random.Generator) -> Any:
        """A monolingual example may be several sentences, with `</s>` between them."""

        def replace(match: re.Match[str]) -> str:
            by_language = words.get(match[0].lower())
            if by_language is None or rng.random() >= self.settings.probability:
                return match[0]
            translations = by_language[rng.integers(len(by_language))]
            chosen = translations[rng.integers(len(translations))]
            is_first = match.start() == 0 and match[0][0].isupper()
            return chosen[0].upper() + chosen[1:] if is_first else chosen

        vocabulary = self.model.vocabulary
        result: list[int] = []
        for is_end, run in itertools.groupby(pieces.tolist(), lambda piece: piece == EOS):
            own = list(run)
            text = "" if is_end else vocabulary.decode(own)
            changed = dictionary.word_pattern().sub(replace, text)
            result += own if changed == text else vocabulary.encode([changed])[0]
        return np.array(result, np.int64)

    def _check_pairs(self) -> None:
        table = f"stages.{self.inputs.folder.name}.substitution"
        if not self._pairs:
            raise MnmtError(f"{table} needs dictionaries and their pairs, since the stage trains on no pairs")
        for pair in self._pairs:
            if pair.split("-")[0] not in {stream.source for stream in self.inputs.streams}:
                self.inputs.data.vocabulary.tag(pair.split("-")[0])  # it raises for a language that the model lacks
            if self.settings.dictionaries is None and pair not in self._streams:
                raise MnmtError(
                    f"{table}.pairs has {pair}, but the stage has no such pairs to derive a dictionary from"
                )
            if self.settings.dictionaries is not None:
                if not self._original(pair).is_file():
                    raise MnmtError(
                        f"{table} needs {self._original(pair)}. Give the dictionaries that you have as pairs, or leave "
                        "out dictionaries to derive them from the training pairs."
                    )
                dictionary.read(self._original(pair))

    def _original(self, pair: str) -> Path:
        assert self.settings.dictionaries is not None
        return self.inputs.text_folder.expanduser() / self.settings.dictionaries.replace("{pair}", pair)

    def _store(self) -> None:
        if self._folder.exists():
            return
        with storage.replacing(self._folder) as partial:
            partial.mkdir()
            for pair in self._pairs:
                is_derived = self.settings.dictionaries is None
                entries = derive_dictionary(self._sample(pair)) if is_derived else dictionary.read(self._original(pair))
                dictionary.write(partial / f"{pair}.txt", entries)

    def _sample(self, pair: str) -> Iterator[tuple[str, str]]:
        """Pairs from all over the direction's corpora, as text."""
        decode = self.model.vocabulary.decode
        step = -(-sum(map(len, self._streams[pair])) // _DERIVED_FROM)
        for stream in self._streams[pair]:
            for x, y in map(stream.pair, range(0, len(stream), step)):
                yield decode(x.tolist()), decode(y.tolist())


METHOD = Substitution
