"""What every call of a C++ kernel needs: the instruction set, the threads, and addresses."""

import os

import torch
from torch import Tensor

from mnmt_kernels import _native

DTYPES = {
    torch.float32: _native.Dtype.float32,
    torch.float16: _native.Dtype.float16,
    torch.bfloat16: _native.Dtype.bfloat16,
}
_HUGE_PAGE = 2 << 20

#: The instruction sets that this CPU runs, fastest first.
ISAS = {isa.name: isa for isa in _native.supported_isas()}
_FASTEST = next(iter(ISAS))


def isa_name() -> str:
    """The instruction set in use: the fastest, unless MNMT_CPU_ISA names another."""
    name = os.environ.get("MNMT_CPU_ISA") or _FASTEST
    if name not in ISAS:
        raise ValueError(f"MNMT_CPU_ISA={name!r} does not run on this CPU; choose from {', '.join(ISAS)}")
    return name


def machine() -> tuple[_native.Isa, int]:
    """The first two arguments of most kernels: the instruction set and the threads."""
    return ISAS[isa_name()], torch.get_num_threads()


def address(tensor: Tensor | None) -> int:
    """As the native module takes a tensor: 0 stands for none."""
    return 0 if tensor is None else tensor.data_ptr()


def prepare_output(fresh: Tensor) -> None:
    """Asks for huge pages under a contiguous tensor that nothing has written yet, if it is sure to hold one."""
    if fresh.nbytes >= 2 * _HUGE_PAGE:
        _native.advise_huge_pages(fresh.data_ptr(), fresh.nbytes)
