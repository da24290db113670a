"""All the pairs of a search with their scores, and the estimate of a threshold for them."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mnmt.mining import margins as _margins
from mnmt.mining import threshold
from mnmt.mining.options import Options, SearchOptions
from mnmt.mining.pairs import Pairs, take
from mnmt.mining.search.job import Job, X, Y
from mnmt.mining.search.run import search
from mnmt.mining.threshold import NEIGHBOURS, Estimate, Floats
from mnmt.mining.vectors.rows import Rows
from mnmt_kernels.mining.keys import NO_KEY, scores_of

#: Whether each of these rows of x has the same text as its row of y. Copies outscore translations, and would mislead.
AreCopies = Callable[[NDArray[np.int64], NDArray[np.int64]], NDArray[np.bool_]]
_MOST_SHIFT = 20  # lines; so a decoy is from the same document, as a misaligned pair is


class Ranked(NamedTuple):
    """Pairs of the caller's rows, at any score."""

    pairs: Pairs
    estimate: Estimate | None  # None unless it was asked for


def no_copies(src: NDArray[np.int64], _: NDArray[np.int64]) -> NDArray[np.bool_]:
    """The `AreCopies` for rows whose text is not known, or whose copies are wanted."""
    return np.zeros(len(src), bool)


def mined(
    x: Rows, y: Rows, k: int, margin: str, retrieval: str, options: SearchOptions, estimate_with: AreCopies | None
) -> Ranked:
    """The pairs that `retrieval` keeps, best first."""
    with torch.device("cpu"):
        found = search(x, y, max(k, NEIGHBOURS) if estimate_with else k, Options(**options))
        usable = found.usable
        proposals = _margins.propose(_with_neighbours(found.job, k), margin)
        near = _near(found.job) if estimate_with else None
        job = _with_neighbours(found.job, 0)
        del found  # the neighbours' memory is free for the sort
        pairs = _margins.retrieve(proposals, retrieval)
        del proposals
        estimate = None
        if estimate_with and near:
            some = _sample(pairs, usable, estimate_with)
            cosines = _floats(_margins.cosines(job, some.src, some.tgt))
            x_near, y_near = _floats(near[X][some.src]), _floats(near[Y][some.tgt])
            estimate = threshold.of_mined(_floats(some.score), cosines, x_near, y_near)
        return Ranked(Pairs(src=usable[X][pairs.src], tgt=usable[Y][pairs.tgt], score=pairs.score), estimate)


def aligned(
    x: Rows,
    y: Rows,
    k: int,
    margin: str,
    given: tuple[Tensor, Tensor],
    options: SearchOptions,
    estimate_with: AreCopies | None,
) -> Ranked:
    """The `given` rows of x and y, in their order. A pair with an unusable row scores NaN."""
    with torch.device("cpu"):
        found = search(x, y, k, Options(**options))
        # The search counts usable rows only, so each pair's rows are looked up among those.
        real = torch.isin(given[X], found.usable[X]) & torch.isin(given[Y], found.usable[Y])
        src = torch.searchsorted(found.usable[X], given[X][real])
        tgt = torch.searchsorted(found.usable[Y], given[Y][real])
        pairs = Pairs(src=src, tgt=tgt, score=_margins.score(found.job, margin, src, tgt))
        estimate = None
        if estimate_with:
            some = _sample(pairs, found.usable, estimate_with)
            estimate = threshold.of_aligned(_floats(some.score), _misaligned(found.job, margin, pairs))
        scores = torch.full((len(real),), torch.nan, dtype=torch.float32)
        scores[real] = pairs.score
        return Ranked(Pairs(src=given[X], tgt=given[Y], score=scores), estimate)


def _misaligned(job: Job, margin: str, pairs: Pairs) -> Floats:
    """The scores of sources with the target of a pair some lines on. One fixed shift could be the true alignment."""
    own = torch.from_numpy(threshold.sample(len(pairs) * _MOST_SHIFT)) // _MOST_SHIFT  # few pairs get every shift
    other = (own + 1 + torch.arange(len(own)) % _MOST_SHIFT) % max(len(pairs), 1)
    is_wrong = (pairs.src[own] != pairs.src[other]) & (pairs.tgt[own] != pairs.tgt[other])
    scores = _margins.score(job, margin, pairs.src[own[is_wrong]], pairs.tgt[other[is_wrong]])
    return _floats(scores[scores.isfinite()])


def _sample(pairs: Pairs, usable: tuple[Tensor, Tensor], are_copies: AreCopies) -> Pairs:
    """The pairs to estimate from. Like `pairs`, they count usable rows."""
    some = take(pairs, torch.from_numpy(threshold.sample(len(pairs))))
    copies = are_copies(usable[X][some.src].numpy(), usable[Y][some.tgt].numpy())
    return take(some, some.score.isfinite() & ~torch.from_numpy(copies))


def _with_neighbours(job: Job, k: int) -> Job:
    """With only the nearest k of each row's neighbours, and no hold on the memory of any others."""
    if k == job.k:
        return job
    return dataclasses.replace(job, best=(job.best[X][:, :k].clone(), job.best[Y][:, :k].clone()))


def _near(job: Job) -> tuple[Tensor, Tensor]:
    """For x and y, [rows, NEIGHBOURS]: each row's greatest cosines, and NaN where it has no more."""

    def cosines(best: Tensor) -> Tensor:
        near = torch.empty(len(best), NEIGHBOURS, dtype=torch.float32)
        for keys, own in zip(
            best[:, :NEIGHBOURS].split(_margins.PIECE_ROWS), near.split(_margins.PIECE_ROWS), strict=True
        ):
            own.copy_(scores_of(keys).masked_fill(keys == NO_KEY, torch.nan))
        return near

    return cosines(job.best[X]), cosines(job.best[Y])


def _floats(values: Tensor) -> Floats:
    return values.double().numpy()
