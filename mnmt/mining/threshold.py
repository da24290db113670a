"""Estimates the threshold that parts translations from chance, with no gold pairs.

It compares the pairs with *decoys*, which are known to be false. For aligned lines the decoys are a true sample of the
false pairs, so those can be counted. For mined pairs they are only near one. There they anchor the chance group of a
mixture, which alone could not tell whether one of its groups is chance, or both, or neither.

The constants were chosen on Multi30k and on random vectors. bench/mine_threshold.py measures the result.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

NEIGHBOURS = 4  # of each sentence that the estimate looks at, whatever k the scores have
_SAMPLE = 1 << 16  # the most pairs that it looks at
_FEWEST = 40  # pairs or decoys; with fewer, no mixture is fitted and no precision is promised
_STEPS = 40
_LIFT = 0.15  # of the decoys' spread: the best match by chance is a little better than a runner-up
_ANCHOR = 0.5  # the decoys' weight in the chance group, as a share of the pairs
_SPREAD_WEIGHT = 10  # in pairs: the translations borrow chance's spread, or a few of them would collapse to a point
_MOST_TAIL = 0.06  # the weight of chance's upper tail; with more, it would swallow translations
_APART = 1.5  # the translations' mean margin is at least this many of chance's deviations above chance's
_ONLY_FALSE = 0.95  # this share of misaligned pairs scores lower than nearly any translation
_PRECISION = 0.7  # the least that a threshold must promise, or unrelated texts would give their best coincidences
_LEAST_COSINE = 0.01  # under a logarithm
_LEAST_VARIANCE = 1e-6


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A threshold, and the share of the pairs above it that are expected to be translations."""

    threshold: float
    precision: float | None  # 0 if no pair is above it, and None if the pairs are too few to tell


class _Closeness(NamedTuple):
    """Of each of some pairs."""

    cosine: Floats
    usual: Floats  # the mean cosine of its two sentences to their neighbours

    @classmethod
    def of(cls, cosine: Floats, x_near: Floats, y_near: Floats) -> "_Closeness":
        """Each `near` is [pairs, neighbours]: one sentence's cosines, greatest first, and NaN where there is none."""
        near = np.concatenate([x_near, y_near], axis=1)
        return cls(cosine, np.nansum(near, axis=1) / np.isfinite(near).sum(1).clip(min=1))

    def features(self) -> Floats:
        """[pairs, 2]: the ratio margin and the cosine, as logarithms, which draw in the long tail of a best match."""
        cosine, usual = np.log(np.clip([self.cosine, self.usual], _LEAST_COSINE, None))
        return np.stack([cosine - usual, cosine], axis=1)


def sample(pairs: int) -> NDArray[np.int64]:
    """The places of the pairs to estimate from, evenly spaced."""
    return np.linspace(0, pairs - 1, min(pairs, _SAMPLE)).round().astype(np.int64)


def of_mined(scores: Floats, cosines: Floats, x_near: Floats, y_near: Floats) -> Estimate:
    """For the pairs of a search, best first. A pair's decoy is the best that its sentences have after their nearest."""
    pairs = _Closeness.of(cosines, x_near, y_near)
    runners_up = np.fmax(x_near[:, 1], y_near[:, 1])
    has_one = np.isfinite(runners_up)
    decoys = _Closeness.of(runners_up[has_one], x_near[has_one, 1:], y_near[has_one, 1:])
    are_few = len(decoys.cosine) < _FEWEST
    truth = _beat_every_decoy(pairs, decoys) if are_few else _probabilities(pairs.features(), decoys.features())
    # How many pairs stand out is judged in the order of the ratio, since another margin may rank them less surely.
    by_ratio = truth[np.argsort(-pairs.features()[:, 0], kind="stable")]
    return _best_cut(scores, truth.cumsum(), _are_precise(by_ratio.cumsum(), are_few=are_few), are_few=are_few)


def of_aligned(scores: Floats, decoys: Floats) -> Estimate:
    """For pairs that were given, from their scores and those of the same sentences paired wrongly."""
    scores = -np.sort(-scores)
    decoys = np.sort(decoys)
    correct = np.arange(1.0, len(scores) + 1)
    if len(decoys) > 0:
        false = min(len(scores), np.count_nonzero(scores <= np.quantile(decoys, _ONLY_FALSE)) / _ONLY_FALSE)
        correct -= false * (1 - np.searchsorted(decoys, scores) / len(decoys))
    are_few = min(len(scores), len(decoys)) < _FEWEST
    return _best_cut(scores, correct, _are_precise(correct, are_few=are_few), are_few=are_few)


def _are_precise(correct: Floats, *, are_few: bool) -> NDArray[np.bool_]:
    """Whether each cut is surely precise enough, if `correct[i]` of the pairs up to place i are translations."""
    kept = np.arange(1, len(correct) + 1)
    doubt = 0 if are_few else np.sqrt(kept * _PRECISION * (1 - _PRECISION))  # a standard error of the count
    return correct - doubt > _PRECISION * kept


def _best_cut(scores: Floats, correct: Floats, is_precise: NDArray[np.bool_], *, are_few: bool) -> Estimate:
    """Of the precise cuts of the descending `scores`, the one with the best expected F1."""
    kept = np.arange(1, len(scores) + 1)
    can_cut = np.diff(scores, append=-np.inf) < 0  # no threshold parts equal scores
    f1 = np.where(is_precise & can_cut, 2 * correct / (kept + correct.max(initial=0)), 0)
    cut = int(np.append(0, f1).argmax())
    precision = float(correct[cut - 1] / cut) if cut else 0.0
    return Estimate(_threshold_after(scores, cut), None if are_few else precision)


def _beat_every_decoy(pairs: _Closeness, decoys: _Closeness) -> Floats:
    """1 or 0 for each pair. It goes by the distance margin, since among few sentences a ratio is wild."""
    best_decoy = (decoys.cosine - decoys.usual).max(initial=-np.inf)
    return ((pairs.cosine - pairs.usual > best_decoy) & (pairs.cosine > 0)).astype(np.float64)


class _Group(NamedTuple):
    """A Gaussian over the features, and how many pairs it stands for."""

    size: float
    mean: Floats  # [2]
    covariance: Floats  # [2, 2]

    @classmethod
    def of(cls, features: Floats, weights: Floats) -> "_Group":
        size = weights.sum()
        mean = weights @ features / size
        centred = features - mean
        return cls(size, mean, (centred.T * weights) @ centred / size + _LEAST_VARIANCE * np.eye(2))

    @property
    def deviation(self) -> float:
        """The margin's standard deviation."""
        return math.sqrt(self.covariance[0, 0])

    def raised(self, deviations: float) -> "_Group":
        """With higher margins, and the higher cosines that go with those."""
        return self._replace(mean=self.mean + deviations * self.covariance[0] / self.deviation)

    def drawn_to(self, other: "_Group") -> "_Group":
        """The mean and covariance of both groups together, with this one's size."""
        share = other.size / (self.size + other.size)
        step = other.mean - self.mean
        covariance = (1 - share) * self.covariance + share * other.covariance
        return _Group(self.size, self.mean + share * step, covariance + share * (1 - share) * np.outer(step, step))

    def log_density(self, features: Floats) -> Floats:
        """Times the size, and up to a constant."""
        centred = features - self.mean
        distances = (centred @ np.linalg.inv(self.covariance) * centred).sum(1)
        return math.log(self.size) - (distances + np.linalg.slogdet(self.covariance)[1]) / 2


def _probabilities(features: Floats, decoy_features: Floats) -> Floats:
    """That each pair is a translation, by expectation-maximisation."""
    decoys = _Group.of(decoy_features, np.ones(len(decoy_features)))
    anchor = _Group(_ANCHOR * len(features), decoys.raised(_LIFT).mean, (1 + _LIFT) * decoys.covariance)
    # A best match is skewed upwards, which would pass for a second group. Sentences that differ in their usual cosine
    # blur that skew away. Where they hardly differ, the two features are correlated, and chance gets a tail of its own.
    correlation = decoys.covariance[0, 1] / math.sqrt(decoys.covariance.diagonal().prod())
    tail = min(max(correlation, 0.01) ** 8, _MOST_TAIL)
    truth = np.where(features[:, 0] > anchor.mean[0] + 2 * anchor.deviation, 0.999, 0.001)
    for _ in range(_STEPS):
        chance = _Group.of(features, 1 - truth).drawn_to(anchor)
        true = _Group.of(features, truth)
        true = true.drawn_to(_Group(_SPREAD_WEIGHT, true.mean, chance.covariance))
        true.mean[0] = max(true.mean[0], chance.mean[0] + _APART * chance.deviation)
        in_tail = math.log(tail * chance.size / len(features)) + chance.raised(2).log_density(features)
        log_odds = true.log_density(features) - np.logaddexp(chance.log_density(features), in_tail)
        truth = 1 / (1 + np.exp(-log_odds.clip(-20, 20)))  # never 0 or 1, so neither group is ever empty
    return truth


def _threshold_after(scores: Floats, kept: int) -> float:
    """A number of few digits that only the first `kept` of the descending `scores` are above."""
    if len(scores) == 0:
        return 0.0
    high = float(scores[kept - 1] if kept > 0 else scores[0] + 0.01)
    low = float(scores[kept] if kept < len(scores) else scores[-1] - 0.01)
    middle = (low + high) / 2
    roundings = (round(middle, digits) for digits in range(2, 12))
    return next((rounded for rounded in roundings if low < rounded < high), middle)
