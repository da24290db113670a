"""Guesses a dictionary, mines with it, learns a better one from the surest pairs, and mines again."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from mnmt.criss.lexical import cooccurrence, lexicon
from mnmt.criss.lexical.likelihood import similarities
from mnmt.criss.lexical.shortlist import shortlist
from mnmt.criss.lexical.words import Floats, Words
from mnmt.data.prepared import Integers
from mnmt.mining import threshold
from mnmt.mining.ranking import AreCopies

_MAX_PASSES = 8
_SURE = 1.15  # the margin above which a pair is learnt from
_SETTLED = 0.1  # the passes end once no more than this share of the sure pairs is new


class Margins(NamedTuple):
    """Sentence `src[i]` of x and sentence `tgt[i]` of y have the ratio margin `score[i]`, of `similarity[i]`."""

    src: Integers
    tgt: Integers
    score: Floats
    similarity: Floats

    def take(self, chosen: Integers) -> "Margins":
        """The pairs at these places."""
        return Margins(self.src[chosen], self.tgt[chosen], self.score[chosen], self.similarity[chosen])

    def mutual_best(self) -> "Margins":
        """The pairs that are the best of both their sentences, best first."""
        ranked = self.take(np.argsort(-self.score, kind="stable"))
        _, best_of_src = np.unique(ranked.src, return_index=True)
        _, best_of_tgt = np.unique(ranked.tgt, return_index=True)
        return ranked.take(np.intersect1d(best_of_src, best_of_tgt, assume_unique=True))

    def estimate(self, chosen: "Margins", are_copies: AreCopies) -> threshold.Estimate:
        """A threshold for the `chosen` ones among these pairs. A similarity takes the place of a cosine."""
        some = chosen.take(threshold.sample(len(chosen.score)))
        some = some.take(np.flatnonzero(np.isfinite(some.score) & ~are_copies(some.src, some.tgt)))
        x_near = _best(self.src, self.similarity, threshold.NEIGHBOURS)[some.src]
        y_near = _best(self.tgt, self.similarity, threshold.NEIGHBOURS)[some.tgt]
        return threshold.of_mined(some.score, some.similarity, x_near, y_near)


def search(x_lines: Iterable[str], y_lines: Iterable[str], k: int, device: torch.device) -> Margins:
    """Several pairs for each sentence, in no order. A margin compares with each sentence's `k` best."""
    x = Words.of(x_lines)
    y = Words.of(y_lines)
    found = _margins(x, y, lexicon.from_guess(x, y, cooccurrence.guess(x, y)), k, device)
    before: set[tuple[int, int]] = set()
    for _ in range(_MAX_PASSES - 1):
        best = found.mutual_best()
        sure = best.take(np.flatnonzero(best.score > _SURE))
        now = set(zip(sure.src.tolist(), sure.tgt.tolist(), strict=True))
        if len(now - before) <= _SETTLED * len(now):
            break
        before = now
        found = _margins(x, y, lexicon.from_pairs(x, y, sure.src, sure.tgt), k, device)
    return found


def _margins(x: Words, y: Words, known: lexicon.Lexicon, k: int, device: torch.device) -> Margins:
    src, tgt = shortlist(x, y, known, k, device)
    similarity = similarities(x, y, known, src, tgt)
    usual = (_mean_of_best(src, similarity, k) + _mean_of_best(tgt, similarity, k)) / 2
    related = np.flatnonzero(similarity > 0)
    return Margins(src[related], tgt[related], similarity[related] / usual[related], similarity[related])


def _mean_of_best(sentences: Integers, similarity: Floats, k: int) -> Floats:
    """For each pair, the mean of the k highest similarities that its sentence has in any pair."""
    best = _best(sentences, similarity, k)
    return np.nansum(best, axis=1)[sentences] / np.isfinite(best).sum(1)[sentences]


def _best(sentences: Integers, similarity: Floats, k: int) -> Floats:
    """[sentences, k]: the highest similarities that each sentence has in any pair, and then NaN."""
    order = np.lexsort((-similarity, sentences))
    grouped = sentences[order]
    rank = np.arange(len(order)) - np.searchsorted(grouped, grouped)
    best = np.full((sentences.max(initial=-1) + 1, k), np.nan)
    best[grouped[rank < k], rank[rank < k]] = similarity[order[rank < k]]
    return best
