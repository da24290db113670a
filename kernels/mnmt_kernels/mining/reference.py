"""Mining in plain torch: the readable reference, and what a GPU gets without the CUDA extension."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mnmt_kernels.mining.keys import NO_KEY, Side, indices_of, make_keys, offer, scores_of


def bytes_per_row(dim: int, k: int) -> int:
    return 4 * dim


def normalize(rows: Tensor, unit: Tensor) -> None:
    wide = rows.to(_widest(rows.device), copy=True)
    unit[:, : rows.shape[1]] = wide.div_(wide.norm(dim=1, keepdim=True))
    unit[:, rows.shape[1] :] = 0


def search(x: Side, y: Side, scratch: int) -> Iterator[float]:
    """In float64, where a product's order of summation is too small a matter to part two equal rows."""
    size = max(1, min(math.isqrt(scratch // 80), scratch // 32 // x.rows.shape[1]))
    for i in range(0, len(x), size):
        for j in range(0, len(y), size):
            a, b = x.part(i, size), y.part(j, size)
            wide = _widest(a.rows.device)
            tile = (a.rows.to(wide) @ b.rows.to(wide).T).float()
            for own, other, scores in ((a, b, tile), (b, a, tile.T)):
                keys = make_keys(scores, torch.arange(other.first, other.first + len(other), device=tile.device))
                offer(own.best, keys.topk(min(own.best.shape[1], len(other))).values)
        yield min(1, (i + size) / len(x))


def cosines(x: Tensor, y: Tensor, chosen: Tensor) -> Tensor:
    wide = x.to(_widest(x.device))
    return torch.stack([(wide * y[column]).sum(1) for column in chosen.T], 1).float()


def proposals(margin: str, best: Tensor, means: Tensor, other_means: Tensor) -> Tensor:
    cosine, index = scores_of(best), indices_of(best)
    usual = (means[:, None] + other_means[index]) * 0.5
    score = {"ratio": cosine / usual, "distance": cosine - usual, "absolute": cosine}[margin]
    return make_keys(score, index).masked_fill((best == NO_KEY) | score.isnan(), NO_KEY).amax(1)


def _widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
