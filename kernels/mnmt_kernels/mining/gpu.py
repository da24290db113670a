"""Mining on a GPU: launches the kernels in csrc/mining/cuda/, all on torch's current stream."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mnmt_kernels import _cuda
from mnmt_kernels.mining import gpu_card, gpu_floats, gpu_halves, halves, probe, reference
from mnmt_kernels.mining.keys import MARGINS, Side

# The share of the pairs that may need rescoring, which reads both rows from memory, before float32 tiles are chosen.
_MOST_RESCORED = 0.005

normalize = reference.normalize
search_in_float32 = gpu_floats.search


def bytes_per_row(dim: int, k: int) -> int:
    """The unit row, its keys, what float16 tiles need for it, and its share of the probe."""
    return 4 * dim + 8 * k + gpu_halves.bytes_per_row(dim, k) + 256


def search(x: Side, y: Side, scratch: int) -> Iterator[float]:
    """Offers every pair to both its rows, and yields the share that is done."""
    if probe.rounding_pays(x, y, halves.bounds, _MOST_RESCORED):
        return search_in_float16(x, y, scratch)
    return search_in_float32(x, y, scratch)


def search_in_float16(x: Side, y: Side, scratch: int) -> Iterator[float]:
    """`search`, whatever the probe would say."""
    return gpu_halves.search(x, y, cosines, scratch)


def cosines(x: Tensor, y: Tensor, chosen: Tensor) -> Tensor:
    """The cosines of each row of x with its `chosen` [n, width] rows of y."""
    chosen = chosen.int().contiguous()
    out = x.new_empty(chosen.shape)
    with torch.cuda.device_of(x):
        _cuda.cosines(
            gpu_card.stream(x.device),
            x=x.data_ptr(),
            y=y.data_ptr(),
            dim=x.shape[1],
            chosen=chosen.data_ptr(),
            count=len(x),
            width=out.shape[1],
            out=out.data_ptr(),
        )
    return out


def proposals(margin: str, best: Tensor, means: Tensor, other_means: Tensor) -> Tensor:
    """For each row, the key of its best margin among its `best` neighbours, or NO_KEY."""
    count, k = best.shape
    out = best.new_empty(count)
    with torch.cuda.device_of(best):
        _cuda.proposals(
            gpu_card.stream(best.device),
            margin=MARGINS.index(margin),
            best=best.data_ptr(),
            count=count,
            k=k,
            means=means.data_ptr(),
            other_means=other_means.data_ptr(),
            out=out.data_ptr(),
        )
    return out
