"""The "cpu" backend: hands addresses and strides to the C++ kernels in csrc/."""

import os

import torch
from torch import Tensor

from mnmt_kernels import _native
from mnmt_kernels.terms import Rows, Writes

DTYPES = {
    torch.float32: _native.Dtype.float32,
    torch.float16: _native.Dtype.float16,
    torch.bfloat16: _native.Dtype.bfloat16,
}
_HUGE_PAGE = 2 << 20

#: The instruction sets that this CPU runs, fastest first.
ISAS = {isa.name: isa for isa in _native.supported_isas()}


def isa_name() -> str:
    """The instruction set in use: the fastest, unless MNMT_CPU_ISA names another."""
    name = os.environ.get("MNMT_CPU_ISA") or next(iter(ISAS))
    if name not in ISAS:
        raise ValueError(f"MNMT_CPU_ISA={name!r} does not run on this CPU; choose from {', '.join(ISAS)}")
    return name


def machine() -> tuple[_native.Isa, int]:
    """The first two arguments of most kernels: the instruction set and the threads."""
    return ISAS[isa_name()], torch.get_num_threads()


def address(tensor: Tensor | None) -> int:
    """As the native module takes a tensor: 0 stands for none."""
    return 0 if tensor is None else tensor.data_ptr()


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


def prepare_output(fresh: Tensor) -> None:
    """Asks for huge pages under it."""
    if fresh.nbytes >= 2 * _HUGE_PAGE:
        _native.advise_huge_pages(fresh.data_ptr(), fresh.nbytes)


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
