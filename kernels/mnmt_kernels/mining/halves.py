"""Rounds rows to float16, and bounds what a float16 product of them loses. See `Bound` in csrc/mining/select.h."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mnmt_kernels import _native
from mnmt_kernels.matmul.products import padded
from mnmt_kernels.mining import probe
from mnmt_kernels.mining.keys import Side

# A centred row is at most 2 long. Over this scale a product stays near or under 2¹⁴, where float16 ends at 2¹⁶.
_SCALE = 2.0**-6

Cosines = Callable[[Tensor, Tensor, Tensor], Tensor]  # a backend's


class Rounded(NamedTuple):
    """Some rows, centred and rounded."""

    numbers: Tensor  # float16 [rows, dim], over _SCALE. A side's are padded with zeros, as tensor cores want
    bounds: Tensor  # float32 [rows, 4]: each row's `Bound`


def round_sides(x: Side, y: Side, cosines: Cosines, scratch: int) -> tuple[Rounded, Rounded]:
    """For the centres μ and ν, x·y = (x − μ)·(y − ν) + x·ν + μ·(y − ν). The last two terms are the rows' offsets."""
    mu = probe.centre(x)
    nu = probe.centre(y)

    def times(rows: Tensor, centre: Tensor) -> Tensor:
        only_row = rows.new_zeros(len(rows), 1, dtype=torch.int32)
        return cosines(rows, centre[None], only_row)[:, 0]

    x_rounded = _round_side(x, mu, offsets_of=lambda rows: times(rows, nu), scratch=scratch)
    y_rounded = _round_side(y, nu, offsets_of=lambda rows: times(rows - nu, mu), scratch=scratch)
    return x_rounded, y_rounded


def bounds(rows: Tensor, centre: Tensor) -> Tensor:
    """Each row's `Bound` when it is rounded about `centre`, as [rows, 4]. The offsets are left at zero."""
    return _round(rows, centre).bounds


def _round_side(side: Side, centre: Tensor, offsets_of: Callable[[Tensor], Tensor], scratch: int) -> Rounded:
    count, dim = side.rows.shape
    whole = Rounded(side.rows.new_empty(padded(count), dim, dtype=torch.float16), side.rows.new_empty(count, 4))
    whole.numbers[count:] = 0
    step = max(1, scratch // (16 * dim))
    for start in range(0, count, step):
        span = slice(start, min(start + step, count))
        whole.numbers[span], whole.bounds[span] = _round(side.rows[span], centre)
        whole.bounds[span, probe.OFFSET] = offsets_of(side.rows[span]) + _native.rounding_slack(dim)
    return whole


def _round(rows: Tensor, centre: Tensor) -> Rounded:
    centred = rows - centre
    numbers = (centred / _SCALE).half()
    error = centred.sub(numbers, alpha=_SCALE).norm(dim=1) * _native.NORM_SLACK
    norm = centred.norm(dim=1) * _native.NORM_SLACK + error
    error += norm * (_product_error(len(centre)) / 2)  # each side answers for half
    scale = torch.full_like(norm, _SCALE)
    offset = torch.zeros_like(norm)
    return Rounded(numbers, bounds=torch.stack([scale, offset, norm, error], dim=1))


def _product_error(dim: int) -> float:
    """How far a tile's value can be from â·b̂, as a share of |â|·|b̂|.

    A value too small to be a normal float16 is off by under 2⁻²⁶ in all, for which `rounding_slack` has room.
    """
    of_sum = dim * 2.0**-22  # tensor cores truncate as they add
    of_output = 2.0**-11 * (1 + of_sum)  # that sum is rounded to float16
    return of_sum + of_output
