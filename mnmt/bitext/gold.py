"""Mined pairs against gold pairs in BUCC's format. Pairs are compared by their text, as in LASER."""

import dataclasses
import math
from pathlib import Path

import numpy as np

from mnmt.bitext.corpus import Corpus
from mnmt.data.text import read_encoded_lines
from mnmt.errors import MnmtError
from mnmt.mining._api import Pairs

Gold = set[tuple[str, str]]


@dataclasses.dataclass(frozen=True)
class Quality:
    threshold: float | None
    pairs: int
    correct: int
    gold: int

    @property
    def precision(self) -> float:
        return self.correct / max(self.pairs, 1)

    @property
    def recall(self) -> float:
        return self.correct / self.gold

    @property
    def f1(self) -> float:
        return 2 * self.correct / (self.pairs + self.gold)


def read_gold(path: Path, encoding: str, source: Corpus, target: Corpus) -> Gold:
    """Each line is a source's ID, a tab and a target's ID."""
    gold, texts = set(), (_texts_by_id(source), _texts_by_id(target))
    for number, line in enumerate(read_encoded_lines(path, encoding), 1):
        if not line.strip():
            continue
        names = [name.strip() for name in line.strip().split("\t")]
        if len(names) != 2:
            raise MnmtError(f"{path}, line {number}, must be a source's ID, a tab and a target's ID")
        for name, corpus, own, other in zip(names, (source, target), texts, texts[::-1], strict=True):
            if name not in own:
                hint = "; the other side has, so swap the two texts" if name in other else ""
                raise MnmtError(f"{path}, line {number}: {corpus.path} has no sentence with the ID {name!r}{hint}")
        gold.add((texts[0][names[0]], texts[1][names[1]]))
    if not gold:
        raise MnmtError(f"{path} has no pairs")
    return gold


def judge(pairs: Pairs, source: Corpus, target: Corpus, gold: Gold, threshold: float | None) -> tuple[Quality, Quality]:
    """At `threshold`, and at the one with the best F1, which lies midway between two scores."""
    best: dict[tuple[str, str], float] = {}
    for i, j, score in zip(pairs.src.tolist(), pairs.tgt.tolist(), pairs.score.tolist(), strict=True):
        best.setdefault((source.sentences[i], target.sentences[j]), score)
    scores = np.array([math.inf, *best.values(), -math.inf])  # a cut after n pairs lies between n and n + 1
    correct = np.cumsum([0, *(pair in gold for pair in best)])
    f1 = np.where(scores[:-1] > scores[1:], correct / (np.arange(len(correct)) + len(gold)), -1)
    cut = int(f1.argmax())
    kept = len(best) if threshold is None else int((scores[1:-1] > threshold).sum())
    middle = None if cut == len(best) else scores[1] if cut == 0 else (scores[cut] + scores[cut + 1]) / 2
    return Quality(threshold, kept, int(correct[kept]), len(gold)), Quality(middle, cut, int(correct[cut]), len(gold))


def _texts_by_id(corpus: Corpus) -> dict[str, str]:
    texts: dict[str, str] = {}
    for name, place in zip(corpus.ids or (), corpus.sentence_of.tolist(), strict=True):
        if place >= 0 and texts.setdefault(name, corpus.sentences[place]) != corpus.sentences[place]:
            raise MnmtError(f"{corpus.path} has two sentences with the ID {name!r}")
    return texts
