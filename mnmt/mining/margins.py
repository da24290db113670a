"""From neighbours to margin scores, and from each row's proposal to pairs. Indices count usable rows only."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mnmt.mining.pairs import Pairs
from mnmt.mining.search.job import Job, X, Y
from mnmt_kernels.mining import op
from mnmt_kernels.mining.keys import NO_KEY, indices_of, make_keys, scores_of

RETRIEVALS = ("max", "intersect", "fwd", "bwd")
PIECE_ROWS = 1 << 16  # at a time, in the steps whose temporaries take more memory than their result


class Proposals(NamedTuple):
    """For each usable row, the key of its best margin and of the other side's row that has it, or NO_KEY."""

    forward: Tensor  # of x's rows
    backward: Tensor  # of y's


def propose(job: Job, margin: str) -> Proposals:
    """What each row of a finished search proposes."""
    x_means = _means(job.best[X])
    y_means = _means(job.best[Y])
    return Proposals(
        forward=_propose(job, margin, job.best[X], means=x_means, other_means=y_means),
        backward=_propose(job, margin, job.best[Y], means=y_means, other_means=x_means),
    )


def retrieve(proposals: Proposals, retrieval: str) -> Pairs:
    """The pairs that `retrieval` keeps: best first, and among equal scores by source and then target."""
    keys, tgt = _candidates(proposals, retrieval)

    # A key orders by score and then by source, and its complement does so best first. torch's sort needs more memory.
    order = torch.from_numpy(np.lexsort((tgt.numpy(), ~keys.numpy())))
    keys = keys[order]
    tgt = tgt[order]
    if retrieval == "max":
        keep = op.one_to_one(indices_of(keys), tgt, sources=len(proposals.forward), targets=len(proposals.backward))
        keys = keys[keep]
        tgt = tgt[keep]
    return Pairs(src=indices_of(keys), tgt=tgt, score=scores_of(keys))


def _candidates(proposals: Proposals, retrieval: str) -> tuple[Tensor, Tensor]:
    """The pairs that `retrieval` considers, unsorted: a key of each one's score and source, and its target."""
    forward, backward = proposals
    sources = (forward != NO_KEY).nonzero()[:, 0]
    targets = (backward != NO_KEY).nonzero()[:, 0]
    if retrieval == "intersect":
        proposed = indices_of(forward[sources])
        mutual = indices_of(backward[proposed]) == sources
        sources = sources[mutual]
    if retrieval in ("fwd", "intersect"):
        targets = targets[:0]
    if retrieval == "bwd":
        sources = sources[:0]
    forward_keys = (make_keys(scores_of(forward[some]), some) for some in sources.split(PIECE_ROWS))
    keys = torch.cat([*forward_keys, backward[targets]])
    return keys, torch.cat([indices_of(forward[sources]), targets])


def score(job: Job, margin: str, src: Tensor, tgt: Tensor) -> Tensor:
    """The margins of given pairs, or NaN. Each is its source's proposal, from among that one target."""
    neighbours = make_keys(cosines(job, src, tgt), tgt)[:, None]  # [pairs, 1]
    keys = _propose(job, margin, neighbours, means=_means(job.best[X])[src], other_means=_means(job.best[Y]))
    return scores_of(keys).masked_fill(keys == NO_KEY, torch.nan)


def cosines(job: Job, src: Tensor, tgt: Tensor) -> Tensor:
    """The cosine of row `src[i]` of x with row `tgt[i]` of y."""
    result = torch.empty(len(src), dtype=torch.float32)
    step = max(1, job.scratch // (8 * job.dim))
    for start in range(0, len(src), step):
        span = slice(start, start + step)
        x = job.rows[X].select(src[span]).unit(job.device, job.scratch)
        y = job.rows[Y].select(tgt[span]).unit(job.device, job.scratch)
        same_row = torch.arange(len(x), device=job.device)[:, None]
        result[span] = op.cosines(x, y, same_row)[:, 0]
    return result


def _means(best: Tensor) -> Tensor:
    """Each row's mean cosine to the neighbours that it has."""
    return torch.cat([_means_of_piece(piece) for piece in best.split(PIECE_ROWS)])


def _means_of_piece(best: Tensor) -> Tensor:
    total = torch.zeros(len(best), dtype=torch.float64)
    count = torch.zeros(len(best), dtype=torch.float64)
    for column in best.T:
        real = column != NO_KEY
        total += scores_of(column).masked_fill(~real, 0)
        count += real.double()
    return (total / count).float()


def _propose(job: Job, margin: str, best: Tensor, means: Tensor, other_means: Tensor) -> Tensor:
    """For each row, the key of its best margin among its `best` [rows, k] neighbours, or NO_KEY."""
    if not len(best) or not len(other_means):
        return torch.full((len(best),), NO_KEY)
    # Any row may name any of the other side, so all their means must be where the work is.
    device = job.device if other_means.nbytes <= job.scratch else best.device
    other_means = other_means.to(device)
    step = max(1, job.scratch // (8 * best.shape[1] + 12))  # a row's keys, its mean and its proposal
    proposals = [
        op.proposals(margin, keys.to(device), own_means.to(device), other_means).cpu()
        for keys, own_means in zip(best.split(step), means.split(step), strict=True)
    ]
    return torch.cat(proposals)
