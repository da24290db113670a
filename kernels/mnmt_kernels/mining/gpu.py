"""Mining on a GPU: float16 tiles from cuBLAS, and the kernels in csrc/mining/cuda/, all on torch's current stream."""

import dataclasses
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from mnmt_kernels import _cuda, _native
from mnmt_kernels.matmul.products import padded, product_dtype
from mnmt_kernels.mining import probe, reference
from mnmt_kernels.mining.keys import MARGINS, Side

_MOST_RESCORED = 0.005  # a warp rescores one pair at a time, from memory
_SCALE = 2.0**-8  # keeps the centred numbers clear of float16's subnormals, and under 512
_CHAINS = 16

normalize = reference.normalize


@dataclasses.dataclass(frozen=True)
class _Panel:
    """A tile's worth of one side. Its numbers are padded to whole groups of eight rows, as tensor cores want."""

    side: Side
    numbers: Tensor  # float16 [rows, dim] with bounds; without, float32 [dim, rows], in the order of the chains
    bounds: Tensor | None


def bytes_per_row(dim: int, k: int) -> int:
    return 8 * dim + 8 * k + 256  # the unit row and its panel, its keys, and its share of the probe


def search(x: Side, y: Side, scratch: int) -> Iterator[float]:
    device, dim, k = x.rows.device, x.rows.shape[1], x.best.shape[1]
    rounded = _has_half_products(device) and probe.rounding_pays(x, y, lambda *a: _round(*a)[1], _MOST_RESCORED)
    size = max(8, min(math.isqrt(scratch // 4), scratch // 16 // dim) // 8 * 8)
    rows, columns = _panels(x, y, size, rounded)
    room = x.rows.new_empty(padded(len(rows[0].side)) * padded(len(columns[0].side)))
    for done, a in enumerate(rows, 1):
        for b in columns:
            height, width = padded(len(a.side)), padded(len(b.side))
            tile, bounds = room[: height * width].view(height, width), (0, 0)
            with torch.cuda.device_of(tile):
                if a.bounds is not None and b.bounds is not None:
                    _half_product(a.numbers, b.numbers, tile)
                    bounds = a.bounds.data_ptr(), b.bounds.data_ptr()
                else:
                    sides = a.numbers.data_ptr(), height, b.numbers.data_ptr(), width
                    _cuda.float_tile(_stream(device), *sides, dim, tile.data_ptr())
                _cuda.select_both_ways(
                    _stream(device), tile.data_ptr(), width, *bounds, a.side.addresses, b.side.addresses, dim, k
                )
        yield done / len(rows)


def cosines(x: Tensor, y: Tensor, chosen: Tensor) -> Tensor:
    chosen, out = chosen.int().contiguous(), x.new_empty(chosen.shape)
    with torch.cuda.device_of(x):
        sides = x.data_ptr(), y.data_ptr(), x.shape[1]
        _cuda.cosines(_stream(x.device), *sides, chosen.data_ptr(), len(x), out.shape[1], out.data_ptr())
    return out


def proposals(margin: str, best: Tensor, means: Tensor, other_means: Tensor) -> Tensor:
    out, (count, k) = best.new_empty(len(best)), best.shape
    addresses = means.data_ptr(), other_means.data_ptr(), out.data_ptr()
    with torch.cuda.device_of(best):
        _cuda.proposals(_stream(best.device), MARGINS.index(margin), best.data_ptr(), count, k, *addresses)
    return out


def _panels(x: Side, y: Side, size: int, rounded: bool) -> tuple[list[_Panel], list[_Panel]]:
    xs, ys = ([side.part(start, size) for start in range(0, len(side), size)] for side in (x, y))
    if not rounded:
        return list(map(_float_panel, xs)), list(map(_float_panel, ys))
    mu, nu = probe.centre(x), probe.centre(y)
    return [_half_panel(a, mu, a.rows, nu) for a in xs], [_half_panel(b, nu, b.rows - nu, mu) for b in ys]


def _float_panel(side: Side) -> _Panel:
    return _Panel(side, _pad(side.rows).unflatten(1, (-1, _CHAINS)).permute(2, 1, 0).contiguous(), None)


def _half_panel(side: Side, centre: Tensor, offset_rows: Tensor, other_centre: Tensor) -> _Panel:
    numbers, bounds = _round(side.rows, centre)
    offsets = cosines(offset_rows, other_centre[None], bounds.new_zeros(len(side), 1, dtype=torch.int32))
    bounds[:, probe.OFFSET] = offsets[:, 0] + _native.rounding_slack(len(centre))
    return _Panel(side, _pad(numbers), bounds)


def _round(rows: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
    """The stored numbers, and each row's `Bound` but for its offset."""
    centred = rows - centre
    numbers = (centred / _SCALE).half()
    error = centred.sub(numbers, alpha=_SCALE).norm(dim=1) * _native.NORM_SLACK
    norm = centred.norm(dim=1) * _native.NORM_SLACK + error
    # Tensor cores truncate as they add, so a product can lose dim·2⁻²² of |â|·|b̂|. Each side answers for half.
    error += norm * (len(centre) * 2.0**-23)
    return numbers, torch.stack([torch.full_like(norm, _SCALE), torch.zeros_like(norm), norm, error], 1)


def _pad(rows: Tensor) -> Tensor:
    return F.pad(rows, (0, 0, 0, -len(rows) % 8)) if len(rows) % 8 else rows


def _has_half_products(device: torch.device) -> bool:
    return product_dtype(device, torch.float16) == torch.float16


def _half_product(a: Tensor, b: Tensor, out: Tensor) -> None:
    torch.mm(a, b.T, out_dtype=torch.float32, out=out)


def _stream(device: torch.device) -> tuple[int, int]:
    return device.index, torch.cuda.current_stream(device).cuda_stream
