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
    places = [torch.linspace(0, len(side) - 1, _SAMPLE, dtype=torch.float64).long() for side in (x, y)]
    a, b = (bounds(side.rows[at], centre(side)) for side, at in zip((x, y), places, strict=True))
    shares = []
    for own, other, at, mine, theirs in ((x, y, places[0], a, b.mean(0)), (y, x, places[1], b, a.mean(0))):
        cosines = own.rows[at] @ other.rows.T
        floor = torch.maximum(cosines.topk(k).values[:, -1], scores_of(own.best[at, -1]))
        slack = mine[:, ERROR] * theirs[NORM] + mine[:, NORM] * theirs[ERROR] + 1e-5
        shares.append((cosines >= (floor - slack)[:, None]).count_nonzero() / cosines.numel())
    return bool(shares[0] + shares[1] <= 2 * most)
