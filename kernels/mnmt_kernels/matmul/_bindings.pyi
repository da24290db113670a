# What csrc/matmul/bindings.cpp adds to `_native`.
from mnmt_kernels._native import Isa

_Matrix = tuple[int, int]
_Factor = tuple[int, int, int]

def multiply(
    isa: Isa,
    threads: int,
    rows: int,
    columns: int,
    depth: int,
    left: _Factor,
    right: _Factor,
    out: _Matrix,
    bias: int,
    accumulate: bool,
    relu: bool,
) -> None: ...
