"""Which pairs `mnmt mine` keeps: those above the threshold that the trainer's cleaning would keep too."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mnmt.data import cleaning
from mnmt.data.corpus import CleanSettings
from mnmt.data.formats.layout import Row
from mnmt.data.sources import Bitext
from mnmt.mining.bitext.corpus import Corpus
from mnmt.mining.bitext.lines import Lines, Numbers
from mnmt.mining.bitext.reading import TextFile
from mnmt.mining.pairs import Pairs, take
from mnmt.mining.ranking import AreCopies
from mnmt.support import storage


class Cleaned(NamedTuple):
    """The pairs that stay, and how many did not, by the key of `CleanSettings` that left them out."""

    pairs: Pairs
    left_out: collections.Counter[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Candidates(Bitext):
    """Pairs that are in no file yet, in the form that `cleaning.judge` takes."""

    sources: Lines
    targets: Lines

    def shards(self) -> list[Bitext]:
        return [self]

    def rows(self) -> Iterator[Row]:
        return zip(self.sources, self.targets, strict=True)


def copies_among(sources: Callable[[], Lines], targets: Callable[[], Lines]) -> AreCopies:
    """For an estimate of the threshold, from the sentence of each row. Those are opened only after the search."""

    def are_copies(src: Numbers, tgt: Numbers) -> NDArray[np.bool_]:
        rows = zip(sources().select(src), targets().select(tgt), strict=True)
        return np.fromiter((cleaning.fingerprint(left) == cleaning.fingerprint(right) for left, right in rows), bool)

    return are_copies


def first_of_repeats(pairs: Pairs, source: Corpus, target: Corpus) -> Pairs:
    """Without the pairs of lines whose two sentences an earlier pair has too."""
    both = source.sentence_of[pairs.src] * target.count + target.sentence_of[pairs.tgt]
    _, firsts = np.unique(both.numpy(), return_index=True)
    return take(pairs, torch.from_numpy(np.sort(firsts)))


def read_held_out(paths: Iterable[Path], encoding: str) -> set[bytes]:
    """The fingerprints of all sentences in these texts."""
    lines = (line for path in paths for line in TextFile(path, encoding).lines())
    return {cleaning.fingerprint(line.sentence) for line in lines} - {b""}


def clean(pairs: Pairs, source: Corpus, target: Corpus, rules: CleanSettings, held_out: set[bytes]) -> Cleaned:
    """`pairs` count lines, none of them blank. Of duplicates, the first stays."""
    candidates = _Candidates(
        first=source.file.language or "",
        second=target.file.language or "",
        paths=(source.file.path, target.file.path),
        both_ways=False,
        sources=source.texts.select(pairs.src.numpy()),
        targets=target.texts.select(pairs.tgt.numpy()),
    )
    with storage.writing(source.folder), cleaning.judge([candidates], rules, held_out, source.folder) as judged:
        ((shard,),) = judged  # one source of one shard
        left_out = shard.left_out()
        kept = np.fromiter(shard.stays(), bool)
    if rules.max_ratio is not None:
        uneven = np.fromiter(map(_length_ratio, candidates.rows()), np.float64) > rules.max_ratio
        left_out["max_ratio"] = int(np.count_nonzero(kept & uneven))
        kept &= ~uneven
    return Cleaned(take(pairs, torch.from_numpy(kept)), +left_out)


def _length_ratio(row: Row) -> float:
    shorter, longer = sorted(len(sentence.strip()) for sentence in row)
    return longer / shorter
