"""Hands addresses to the C++ kernel in csrc/best/."""

from torch import Tensor

from mnmt_kernels import _native, cpu
from mnmt_kernels.best.reference import Best


def fill(best: Best, logits: Tensor, apart: int) -> None:
    """Writes to `best`, whose tensors are contiguous and give k."""
    logits = logits.float().contiguous()
    rows, count = logits.shape
    _native.best_of_rows(
        *cpu.machine(),
        logits=logits.data_ptr(),
        rows=rows,
        count=count,
        apart=apart,
        k=best.values.shape[1],
        values=best.values.data_ptr(),
        columns=best.columns.data_ptr(),
        at_apart=best.at_apart.data_ptr(),
    )
