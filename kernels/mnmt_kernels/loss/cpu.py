"""The "cpu" backend: hands addresses and strides to the C++ kernels in csrc/loss/."""

from torch import Tensor

from mnmt_kernels import _native
from mnmt_kernels.cpu import DTYPES, address, machine
from mnmt_kernels.cpu import prepare_output as prepare_output
from mnmt_kernels.loss.layout import strides
from mnmt_kernels.loss.terms import Rows, Writes

# The arguments go by position, which the bindings take several times as fast. _bindings.pyi has their names.


def forward(rows: Rows, ignore_index: int | None, loss: Tensor, saved: Tensor) -> None:
    """See `Backend`, here and below."""
    _problem(rows).forward(ignore_index, loss.data_ptr(), saved.data_ptr())


def mixture(rows: Rows, saved: Tensor) -> None:
    _problem(rows).mixture(saved.data_ptr())


def backward(rows: Rows, saved: Tensor, upstream: Tensor, grad_a: Tensor | None, grad_b: Tensor | None) -> None:
    _problem(rows).backward(saved.data_ptr(), upstream.data_ptr(), _view(grad_a), _view(grad_b))


def fused(rows: Rows, ignore_index: int | None, upstream: Tensor, loss: Tensor, saved: Tensor, writes: Writes) -> None:
    _problem(rows).fused(ignore_index, rows.trained, upstream.data_ptr(), loss.data_ptr(), saved.data_ptr(), *writes)


def _problem(rows: Rows) -> _native.Problem:
    a, b, target, terms, work, class_weight, _ = rows
    isa, threads = machine()
    shape = (1, *a.shape)[-3:]
    return _native.Problem(
        isa, threads, shape, _view(a), _view(b), target.data_ptr(), address(class_weight), terms, work
    )


def _view(tensor: Tensor | None) -> "tuple[int, _native.Dtype, tuple[int, ...]] | None":
    """Its address, dtype and three strides."""
    if tensor is None:
        return None
    return tensor.data_ptr(), DTYPES[tensor.dtype], strides(tensor)
