"""Margin mining as the paper writes it, in float64, and embeddings that are hard in different ways."""

import torch
import torch.nn.functional as F


def cosines(x, y):
    return F.normalize(x.double(), eps=1e-300) @ F.normalize(y.double(), eps=1e-300).T


def margins(x, y, k, margin):
    c = cosines(x, y)
    m = (c.topk(min(k, len(y)), 1).values.mean(1)[:, None] + c.topk(min(k, len(x)), 0).values.mean(0)) / 2
    return c, {"ratio": (c / m).masked_fill(m <= 0, torch.nan), "distance": c - m, "absolute": c}[margin]


def mine(x, y, k=4, margin="ratio", retrieval="max"):
    """{(i, j): score}, best first."""
    c, scores = margins(x, y, k, margin)

    def proposals(c, scores):
        near = c.sort(descending=True, stable=True).indices[:, :k].sort().values
        best, place = scores.gather(1, near).nan_to_num(-torch.inf).max(1)
        return [(i, int(near[i, place[i]])) for i in range(len(c)) if best[i] > -torch.inf]

    fwd, bwd = set(proposals(c, scores)), {(i, j) for j, i in proposals(c.T, scores.T)}
    chosen = {"fwd": fwd, "bwd": bwd, "intersect": fwd & bwd, "max": fwd | bwd}[retrieval]
    result, sources, targets = {}, set(), set()
    for i, j in sorted(chosen, key=lambda pair: (-scores[pair], pair)):
        if retrieval != "max" or (i not in sources and j not in targets):
            result[i, j] = float(scores[i, j])
            sources.add(i)
            targets.add(j)
    return result


def as_dict(pairs):
    return dict(zip(zip(pairs.src.tolist(), pairs.tgt.tolist(), strict=True), pairs.score.tolist(), strict=True))


def same(a, b):
    """Two results of `two_way_top_k`, bit for bit."""
    return all(p.index.equal(q.index) and p.cosine.equal(q.cosine) for p, q in zip(a, b, strict=True))


KINDS = {
    "random": lambda z: z,
    "cone": lambda z: z + 10,  # every cosine is near 0.99
    "outlier": lambda z: z * torch.tensor([60.0] + [1.0] * (z.shape[1] - 1)),  # one dimension sets the scale
    "near-duplicates": lambda z: z[torch.arange(len(z)) % 3] + 1e-4 * z,
    "signs": torch.sign,  # every byte is at its limit, and cosines tie
    "bunched": lambda z: torch.sign(z[:, :1]) * (torch.arange(z.shape[1]) < 64) + 1e-3 * z,  # the largest 16-bit sums
    "scales": lambda z: z * 10.0 ** torch.randint(-30, 30, (len(z), 1)),  # squares leave float32's range
    "sparse": lambda z: z * (z.abs() == z.abs().amax(1, keepdim=True)),
}


def embeddings(rows, columns, dim, kind="random"):
    """Half of the smaller side has a noisy translation."""
    z, shared = torch.randn(rows + columns, dim), min(rows, columns) // 2
    z[rows : rows + shared] = z[:shared].flip(0) + 0.6 * z[rows : rows + shared]
    return KINDS[kind](z).split([rows, columns])
