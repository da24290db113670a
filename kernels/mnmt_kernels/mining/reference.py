"""Mining in plain torch: the readable reference, and what a GPU gets without the CUDA extension."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from mnmt_kernels.mining.keys import NO_KEY, Side, indices_of, make_keys, offer, scores_of


def bytes_per_row(dim: int, k: int) -> int:
    """The unit row."""
    return 4 * dim


def normalize(rows: Tensor, unit: Tensor) -> None:
    """Fills `unit` [n, padded_dim] with `rows` scaled to length 1, and zeros after them."""
    wide = rows.to(_widest(rows.device), copy=True)
    unit[:, : rows.shape[1]] = wide.div_(wide.norm(dim=1, keepdim=True))
    unit[:, rows.shape[1] :] = 0


def search(x: Side, y: Side, scratch: int) -> Iterator[float]:
    """Offers every pair to both its rows, and yields the share that is done.

    It multiplies in float64, where the order of summation is too small a matter to part two equal rows.
    """
    size = max(1, min(math.isqrt(scratch // 80), scratch // 32 // x.rows.shape[1]))
    wide = _widest(x.rows.device)
    for i in range(0, len(x), size):
        for j in range(0, len(y), size):
            x_part = x.part(i, size)
            y_part = y.part(j, size)
            tile = (x_part.rows.to(wide) @ y_part.rows.to(wide).T).float()
            _offer_tile(x_part, y_part, tile)
            _offer_tile(y_part, x_part, tile.T)
        yield min(1, (i + size) / len(x))


def cosines(x: Tensor, y: Tensor, chosen: Tensor) -> Tensor:
    """The cosines of each row of x with its `chosen` [n, width] rows of y."""
    wide = x.to(_widest(x.device))
    return torch.stack([(wide * y[column]).sum(1) for column in chosen.T], 1).float()


def proposals(margin: str, best: Tensor, means: Tensor, other_means: Tensor) -> Tensor:
    """For each row, the key of its best margin among its `best` neighbours, or NO_KEY."""
    cosine = scores_of(best)
    index = indices_of(best)
    usual = (means[:, None] + other_means[index]) * 0.5
    ratio = torch.where(usual > 0, cosine / usual, torch.nan)  # a negative mean would rank the cosines backwards
    score = {"ratio": ratio, "distance": cosine - usual, "absolute": cosine}[margin]
    missing = (best == NO_KEY) | score.isnan()
    return make_keys(score, index).masked_fill(missing, NO_KEY).amax(1)


def _offer_tile(own: Side, other: Side, tile: Tensor) -> None:
    """Offers each row of `own` its greatest cosines in `tile` [own's rows, other's rows]."""
    indices = torch.arange(other.first, other.first + len(other), device=tile.device)
    k = min(own.best.shape[1], len(other))
    offer(own.best, make_keys(tile, indices).topk(k).values)


def _widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
