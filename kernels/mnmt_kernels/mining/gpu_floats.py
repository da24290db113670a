"""The GPU's search through float32 tiles, for rows that a rounded product cannot tell apart."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mnmt_kernels import _cuda
from mnmt_kernels.matmul.products import padded
from mnmt_kernels.mining import gpu_card
from mnmt_kernels.mining.keys import Side

_CHAINS = 16  # `kChains` in csrc/mining/select.h


def search(x: Side, y: Side, scratch: int) -> Iterator[float]:
    """Offers every pair to both its rows, and yields the share that is done."""
    # Half of the scratch is for the tile, and half for its two panels while they are made.
    most_rows = min(math.isqrt(scratch // 8), scratch // 32 // x.rows.shape[1])
    size = max(8, most_rows // 8 * 8)
    room = x.rows.new_empty(padded(min(size, len(x))) * padded(min(size, len(y))))
    for row in range(0, len(x), size):
        for column in range(0, len(y), size):
            _search_tile(x.part(row, size), y.part(column, size), room)
        yield min(1, (row + size) / len(x))


def _search_tile(x: Side, y: Side, room: Tensor) -> None:
    """Writes the cosines into `room`, and offers them to the rows of both sides."""
    x_panel = _panel(x.rows)
    y_panel = _panel(y.rows)
    with torch.cuda.device_of(room):
        stream = gpu_card.stream(room.device)
        _cuda.float_tile(
            stream,
            x=x_panel.data_ptr(),
            rows=padded(len(x)),
            y=y_panel.data_ptr(),
            columns=padded(len(y)),
            dim=x.rows.shape[1],
            out=room.data_ptr(),
        )
        _cuda.select_both_ways(
            stream, cosines=room.data_ptr(), stride=padded(len(y)), x=x.addresses, y=y.addresses, k=x.best.shape[1]
        )


def _panel(rows: Tensor) -> Tensor:
    """[chains, dim / chains, padded rows]: the dimensions in the order in which they are summed."""
    with_padding = F.pad(rows, (0, 0, 0, padded(len(rows)) - len(rows)))
    return with_padding.unflatten(1, (-1, _CHAINS)).permute(2, 1, 0).contiguous()
