# What csrc/best/bindings.cpp adds to `_native`.
from mnmt_kernels._native import Isa

def best_of_rows(
    isa: Isa,
    threads: int,
    logits: int,
    rows: int,
    count: int,
    apart: int,
    k: int,
    values: int,
    columns: int,
    at_apart: int,
) -> None: ...
