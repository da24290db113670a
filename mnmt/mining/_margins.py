"""From neighbours to margin scores, and from each row's proposal to pairs. Indices count usable rows only."""

import torch
from torch import Tensor

from mnmt.mining._job import Job
from mnmt_kernels.mining import backends, cpu
from mnmt_kernels.mining.keys import NO_KEY, indices_of, make_keys, scores_of

RETRIEVALS = ("max", "intersect", "fwd", "bwd")


def retrieve(job: Job, margin: str, retrieval: str) -> tuple[Tensor, Tensor, Tensor]:
    """Sources, targets and scores: best first, and among equal scores by source and then target."""
    x_means, y_means = map(_means, job.best)
    forward = _propose(job, margin, job.best[0], x_means, y_means)
    backward = _propose(job, margin, job.best[1], y_means, x_means)
    sources, targets = ((keys != NO_KEY).nonzero()[:, 0] for keys in (forward, backward))
    if retrieval == "intersect":
        sources = sources[indices_of(backward[indices_of(forward[sources])]) == sources]
    if retrieval != "max":
        sources, targets = (sources[:0], targets) if retrieval == "bwd" else (sources, targets[:0])
    src, tgt = torch.cat([sources, indices_of(backward[targets])]), torch.cat([indices_of(forward[sources]), targets])
    score = scores_of(torch.cat([forward[sources], backward[targets]]))
    order = tgt.argsort()
    order = order[make_keys(score, src)[order].argsort(descending=True, stable=True)]
    if retrieval == "max":
        order = order[cpu.one_to_one(src[order], tgt[order], len(forward), len(backward))]
    return src[order], tgt[order], score[order]


def score(job: Job, margin: str, src: Tensor, tgt: Tensor) -> Tensor:
    """Of given pairs: each is its source's proposal, from among that one target."""
    kernels, cosines = backends.choose(job.device), torch.empty(len(src), dtype=torch.float32)
    step = max(1, job.scratch // (8 * job.dim))
    for start in range(0, len(src), step):
        x, y = (
            rows.select(places[start : start + step]).unit(job.device, job.scratch)
            for rows, places in zip(job.rows, (src, tgt), strict=True)
        )
        cosines[start : start + step] = kernels.cosines(x, y, torch.arange(len(x), device=job.device)[:, None])[:, 0]
    keys = _propose(job, margin, make_keys(cosines, tgt)[:, None], _means(job.best[0])[src], _means(job.best[1]))
    return scores_of(keys).masked_fill(keys == NO_KEY, torch.nan)


def _means(best: Tensor) -> Tensor:
    """Each row's mean cosine to the neighbours that it has."""
    total, count = torch.zeros(2, len(best), dtype=torch.float64)
    for column in best.T:
        real = column != NO_KEY
        total += scores_of(column).masked_fill(~real, 0)
        count += real
    return (total / count).float()


def _propose(job: Job, margin: str, best: Tensor, means: Tensor, other_means: Tensor) -> Tensor:
    if not len(best) or not len(other_means):
        return torch.full((len(best),), NO_KEY)
    # Any row may name any of the other side, so all their means must be where the work is.
    device = job.device if other_means.nbytes <= job.scratch else best.device
    step, others = max(1, job.scratch // (8 * best.shape[1] + 12)), other_means.to(device)
    pieces = zip(best.split(step), means.split(step), strict=True)
    kernels = backends.choose(device)
    return torch.cat([kernels.proposals(margin, keys.to(device), own.to(device), others).cpu() for keys, own in pieces])
