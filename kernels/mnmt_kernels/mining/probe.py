"""Whether low-precision tiles pay on a block: they do not where their error bound rules out too few pairs."""

from collections.abc import Callable

import torch
from torch import Tensor

from mnmt_kernels.mining.keys import Side, scores_of

SCALE, OFFSET, NORM, ERROR = range(4)  # the columns of `Bound` in select.h
_SAMPLE = 32
_FEWEST_ROWS = 16 * _SAMPLE  # below this, probing and rounding cost what they could save


def centre(side: Side) -> Tensor:
    """Any vector of norm up to 1 gives the same result. One near the mean gives tight bounds."""
    return side.rows[:: max(1, len(side) // 1024)].mean(0)


def rounding_pays(x: Side, y: Side, bounds: Callable[[Tensor, Tensor], Tensor], most: float) -> bool:
    """Whether at most a share `most` of the pairs would need rescoring, judged by a few rows of each side.

    `bounds` is given some rows and their centre.
    """
    k = x.best.shape[1]
    if min(len(x), len(y)) < max(_FEWEST_ROWS, k):
        return False
    x_places = _sample(x)
    y_places = _sample(y)
    x_bounds = bounds(x.rows[x_places], centre(x))
    y_bounds = bounds(y.rows[y_places], centre(y))
    x_share = _rescored_share(x, y, places=x_places, bounds=x_bounds, other_bound=y_bounds.mean(0))
    y_share = _rescored_share(y, x, places=y_places, bounds=y_bounds, other_bound=x_bounds.mean(0))
    return bool(x_share + y_share <= 2 * most)


def _sample(side: Side) -> Tensor:
    """The indices of a few evenly spaced rows."""
    return torch.linspace(0, len(side) - 1, _SAMPLE, dtype=torch.float64).long()


def _rescored_share(own: Side, other: Side, *, places: Tensor, bounds: Tensor, other_bound: Tensor) -> Tensor:
    """The share of the sampled rows' pairs that come within the error bound of their row's k-th best cosine.

    `bounds` [sample, 4] belongs to the rows of `own` at `places`, and `other_bound` [4] to a typical row of `other`.
    """
    k = own.best.shape[1]
    cosines = own.rows[places] @ other.rows.T  # [sample, other's rows]
    floor = torch.maximum(cosines.topk(k).values[:, -1], scores_of(own.best[places, -1]))
    slack = bounds[:, ERROR] * other_bound[NORM] + bounds[:, NORM] * other_bound[ERROR] + 1e-5
    rescored = cosines >= (floor - slack)[:, None]
    return rescored.count_nonzero() / cosines.numel()
