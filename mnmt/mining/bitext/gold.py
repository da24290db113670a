"""Mined pairs against gold pairs in BUCC's format. Pairs are compared by their IDs, as in the shared task."""

import dataclasses
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mnmt.data.text import read_lines
from mnmt.mining import Pairs
from mnmt.mining.bitext.corpus import Corpus
from mnmt.support.errors import MnmtError

Gold = set[tuple[str, str]]  # each the ID of a source sentence and that of its translation


@dataclasses.dataclass(frozen=True)
class Quality:
    """Of the `pairs` mined above `threshold`, `correct` are among the `gold` pairs."""

    threshold: float | None
    pairs: int
    correct: int
    gold: int

    @property
    def precision(self) -> float:
        """The share of the mined pairs that are gold, or 0 if none was mined."""
        return self.correct / max(self.pairs, 1)

    @property
    def recall(self) -> float:
        """The share of the gold pairs that were mined."""
        return self.correct / self.gold

    @property
    def f1(self) -> float:
        """The harmonic mean of precision and recall."""
        return 2 * self.correct / (self.pairs + self.gold)


class Judgement(NamedTuple):
    """The quality at the threshold that was given, and at the one with the best F1."""

    given: Quality
    best: Quality


def read_gold(path: Path, encoding: str, source: Corpus, target: Corpus) -> Gold:
    """Each line is a source's ID, a tab and a target's ID."""
    gold = set()
    source_lines = _lines_by_id(source)
    target_lines = _lines_by_id(target)
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not line.strip():
            continue
        names = [name.strip() for name in line.strip().split("\t")]
        if len(names) != 2:
            raise MnmtError(f"{path}, line {number}, must be a source's ID, a tab and a target's ID")
        source_id, target_id = names
        for name, corpus, own, other in (
            (source_id, source, source_lines, target_lines),
            (target_id, target, target_lines, source_lines),
        ):
            if name not in own:
                hint = "; the other side has, so swap the two texts" if name in other else ""
                problem = f"{corpus.file.path} has no sentence with the ID {name!r}"
                raise MnmtError(f"{path}, line {number}: {problem}{hint}")
        gold.add((source_id, target_id))
    if not gold:
        raise MnmtError(f"{path} has no pairs")
    return gold


def judge(pairs: Pairs, source: Corpus, target: Corpus, gold: Gold, threshold: float | None) -> Judgement:
    """Scores `pairs`, which count lines and come best first. The best threshold lies midway between two scores."""
    mined: dict[tuple[str, str], float] = {}  # the best score of each pair of IDs
    source_ids = source.ids.select(pairs.src.numpy())
    target_ids = target.ids.select(pairs.tgt.numpy())
    for source_id, target_id, score in zip(source_ids, target_ids, pairs.score.tolist(), strict=True):
        mined.setdefault((source_id, target_id), score)

    # Cut n keeps the first n pairs, of which correct[n] are gold. It lies between scores[n] and scores[n + 1].
    scores = np.array([math.inf, *mined.values(), -math.inf])
    correct = np.cumsum([0, *(pair in gold for pair in mined)])
    half_f1 = correct / (np.arange(len(correct)) + len(gold))
    possible = scores[:-1] > scores[1:]  # no threshold parts equal scores
    best_cut = int(np.where(possible, half_f1, -1).argmax())
    if best_cut == len(mined):
        best_threshold = None
    elif best_cut == 0:
        best_threshold = scores[1]
    else:
        best_threshold = (scores[best_cut] + scores[best_cut + 1]) / 2

    given_cut = len(mined) if threshold is None else int((scores[1:-1] > threshold).sum())
    return Judgement(
        given=Quality(threshold, pairs=given_cut, correct=int(correct[given_cut]), gold=len(gold)),
        best=Quality(best_threshold, pairs=best_cut, correct=int(correct[best_cut]), gold=len(gold)),
    )


def _lines_by_id(corpus: Corpus) -> dict[str, int]:
    """The first line with each ID. An ID may come again only with the same sentence."""
    lines: dict[str, int] = {}
    for line, (name, text) in enumerate(zip(corpus.ids, corpus.texts, strict=True)):
        if not text:
            continue
        first = lines.setdefault(name, line)
        if first != line and corpus.texts[first] != text:
            raise MnmtError(f"{corpus.file.path} has two sentences with the ID {name!r}")
    return lines
