"""Whether low-precision tiles pay on a block: they do not where their error bound rules out too few pairs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mnmt_kernels.mining.keys import Side, scores_of

SCALE, OFFSET, NORM, ERROR = range(4)  # the columns of `Bound` in select.h
_SAMPLE = 32
_FEWEST_ROWS = 16 * _SAMPLE  # below this, probing and rounding cost what they could save
_ENOUGH_OTHERS = 4096  # for a sampled row to be compared with

Bounds = Callable[[Tensor, Tensor], Tensor]  # [rows, 4], from some rows and their centre


class _Sample(NamedTuple):
    """A few evenly spaced rows of one side."""

    bounds: Tensor  # [rows, 4]
    gaps: Tensor  # [rows, some others]: how far each cosine lies below its row's k-th best


def centre(side: Side) -> Tensor:
    """Any vector of norm up to 1 gives the same result. One near the mean gives tight bounds."""
    return side.rows[:: max(1, len(side) // 1024)].mean(0)


def rounding_pays(x: Side, y: Side, bounds_of: Bounds, most_rescored: float) -> bool:
    """Whether at most that share of the pairs would need rescoring, judged by a few rows of each side."""
    k = x.best.shape[1]
    if min(len(x), len(y)) < max(_FEWEST_ROWS, k):
        return False
    x_sample = _sample(x, y, bounds_of)
    y_sample = _sample(y, x, bounds_of)
    x_share = _rescored_share(x_sample, other_bound=y_sample.bounds.mean(0))
    y_share = _rescored_share(y_sample, other_bound=x_sample.bounds.mean(0))
    return bool(x_share + y_share <= 2 * most_rescored)


def _sample(own: Side, other: Side, bounds_of: Bounds) -> _Sample:
    k = own.best.shape[1]
    places = torch.linspace(0, len(own) - 1, _SAMPLE, dtype=torch.float64).long()
    rows = own.rows[places]
    # The k-th best of all the others is about the (k / step)-th best of every step-th.
    step = max(1, min(k, len(other) // _ENOUGH_OTHERS))
    cosines = rows @ other.rows[::step].T
    floor = torch.maximum(cosines.topk(round(k / step)).values[:, -1], scores_of(own.best[places, -1]))
    return _Sample(bounds=bounds_of(rows, centre(own)), gaps=torch.sub(floor[:, None], cosines, out=cosines))


def _rescored_share(sample: _Sample, *, other_bound: Tensor) -> Tensor:
    """The share of the sample's pairs that come within the error bound of their row's k-th best cosine.

    `other_bound` [4] belongs to a typical row of the other side.
    """
    bounds = sample.bounds
    slack = bounds[:, ERROR] * other_bound[NORM] + bounds[:, NORM] * other_bound[ERROR] + 1e-5
    return (sample.gaps <= slack[:, None]).count_nonzero() / sample.gaps.numel()
