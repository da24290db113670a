# What csrc/attention/bindings.cpp adds to `_native`.
from mnmt_kernels._native import Dtype, Isa

_Matrix = tuple[int, int]

class Attention:
    def __init__(
        self,
        isa: Isa,
        threads: int,
        dtype: Dtype,
        groups: int,
        heads: int,
        size: int,
        query_count: int,
        key_count: int,
        queries: int,
        keys: int,
        key_rows: int,
        causal: bool,
        q: _Matrix,
        k: _Matrix,
        v: _Matrix,
    ) -> None: ...
    def forward(self, out: _Matrix, /) -> None: ...
    def backward(self, out: _Matrix, q: _Matrix, k: _Matrix, v: _Matrix, /) -> None: ...
