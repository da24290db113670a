"""The formulas in plain torch, for any device and for float64. C++ and Triton use the same names.

    total  = residual + dropout(branch + bias)     in float32
    wide   = layer_norm(total)·gain + shift        in float32; without a gain it is `total`
    normed = wide, rounded to `dtype`

Dropout has no random state. Whether an element is kept is a hash of its row's key, the call's site and its column.
So every backend draws the same mask, the backward draws it again, and a CUDA graph gets a new one from new keys.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

EPSILON = 1e-5
DRAWS = 2**24  # an element draws a number below this, and is dropped if that is below the threshold
STRIDE = 0x9E3779B9  # odd, so that no two columns of a row hash the same number
_WORD = 2**32 - 1


class Inputs(NamedTuple):
    """Only `branch` is needed. All but it and the keys are float32, and all are contiguous."""

    branch: Tensor  # [rows, width]
    bias: Tensor | None = None  # [width]
    residual: Tensor | None = None  # [rows, width]
    gain: Tensor | None = None  # [width]
    shift: Tensor | None = None  # [width], if and only if there is a gain
    keys: Tensor | None = None  # [rows], int64, of which the low 32 bits count. Without them nothing is dropped


class Dropout(NamedTuple):
    threshold: int = 0
    site: int = 0  # tells apart the calls that share their keys

    @classmethod
    def of(cls, rate: float, site: int) -> "Dropout":
        return cls(min(round(rate * DRAWS), DRAWS - 1), site)

    @property
    def scale(self) -> float:
        return DRAWS / (DRAWS - self.threshold)


class Outputs(NamedTuple):
    """Each is [rows, width]. The same tuple holds their gradients, of which any may be None."""

    total: Tensor
    normed: Tensor
    wide: Tensor | None


class Gradients(NamedTuple):
    branch: Tensor
    residual: Tensor | None
    parameters: Tensor  # [3, width]: of the bias, the gain and the shift


def add_norm(inputs: Inputs, dropout: Dropout, dtype: torch.dtype) -> Outputs:
    total = inputs.branch.to(torch.promote_types(inputs.branch.dtype, torch.float32))
    if inputs.bias is not None:
        total = total + inputs.bias
    if inputs.keys is not None:
        total = total * is_kept(inputs.keys, total.shape[1], dropout) * dropout.scale
    if inputs.residual is not None:
        total = total + inputs.residual
    wide = total
    if inputs.gain is not None:
        wide = F.layer_norm(total, total.shape[1:], inputs.gain, inputs.shift, EPSILON)
    return Outputs(total, wide.to(dtype), wide)


def is_kept(keys: Tensor, width: int, dropout: Dropout) -> Tensor:
    """[rows] → [rows, width]."""
    row_starts = _mix(keys + dropout.site * STRIDE)
    columns = torch.arange(width, device=keys.device)
    return _mix(row_starts[:, None] + columns * STRIDE) >> 8 >= dropout.threshold


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser, on the low 32 bits of int64."""
    x = x & _WORD
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16
