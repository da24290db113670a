"""Hands addresses and strides to csrc/matmul/matmul.cpp."""

import torch
from torch import Tensor

from mnmt_kernels import _native, cpu

_IS_AMD = _native.is_amd()


def beats_mkl() -> bool:
    return _IS_AMD and cpu.isa_name() != "portable"


def multiply_into(
    out: Tensor, left: Tensor, right: Tensor, *, bias: Tensor | None = None, add: bool = False, relu: bool = False
) -> None:
    """Writes `left @ right + bias` to `out`, whose columns are adjacent; or adds the product, with `add`."""
    rows, depth = left.shape
    assert left.numel(), "the kernel takes no empty product"
    assert (depth, out.shape, out.stride(1)) == (len(right), (rows, right.shape[1]), 1)
    left = _with_a_unit_stride(left)
    right = _with_a_unit_stride(right)
    bias = None if bias is None else bias.contiguous()
    _native.multiply(
        *cpu.machine(),
        rows=rows,
        columns=right.shape[1],
        depth=depth,
        left=(left.data_ptr(), left.stride(0), left.stride(1)),
        right=(right.data_ptr(), right.stride(0), right.stride(1)),
        out=(out.data_ptr(), out.stride(0)),
        bias=cpu.address(bias),
        accumulate=add,
        relu=relu,
    )


def _with_a_unit_stride(matrix: Tensor) -> Tensor:
    return matrix if 1 in matrix.stride() else matrix.clone(memory_format=torch.contiguous_format)
