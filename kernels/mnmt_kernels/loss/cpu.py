"""The "cpu" backend: hands addresses and strides to the C++ kernels in csrc/loss/."""

from torch import Tensor

from mnmt_kernels import _native
from mnmt_kernels.cpu import DTYPES, machine
from mnmt_kernels.cpu import prepare_output as prepare_output
from mnmt_kernels.loss.terms import Rows, Writes


def forward(rows: Rows, ignore_index: int | None, loss: Tensor, saved: Tensor) -> None:
    _problem(rows).forward(ignore_index, loss.data_ptr(), saved.data_ptr())


def backward(rows: Rows, saved: Tensor, upstream: Tensor, grad_a: Tensor | None, grad_b: Tensor | None) -> None:
    _problem(rows).backward(saved.data_ptr(), upstream.data_ptr(), _view(grad_a), _view(grad_b))


def fused(rows: Rows, ignore_index: int | None, upstream: Tensor, loss: Tensor, saved: Tensor, writes: Writes) -> None:
    _problem(rows).fused(
        ignore_index=ignore_index,
        upstream=upstream.data_ptr(),
        loss=loss.data_ptr(),
        saved=saved.data_ptr(),
        write_a=writes.a,
        write_b=writes.b,
    )


def _problem(rows: Rows) -> _native.Problem:
    return _native.Problem(
        *machine(),
        DTYPES[rows.a.dtype],
        tuple(rows.a.shape),
        _view(rows.a),
        _view(rows.b),
        rows.target.data_ptr(),
        rows.terms,
        rows.work,
    )


def _view(tensor: Tensor | None) -> tuple[int, int, int, int]:
    if tensor is None:
        return 0, 0, 0, 0
    outer, inner, column = tensor.stride()
    return tensor.data_ptr(), outer, inner, column
