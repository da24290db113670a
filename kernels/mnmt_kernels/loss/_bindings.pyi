# What csrc/loss/bindings.cpp adds to `_native`.
from mnmt_kernels._native import Dtype, Isa

_View = tuple[int, int, int, int]

class Problem:
    def __init__(
        self,
        isa: Isa,
        threads: int,
        dtype: Dtype,
        shape: tuple[int, ...],
        a: _View,
        b: _View,
        target: int,
        terms: tuple[float, float, float, float, float],
        work: int,
        /,
    ) -> None: ...
    def forward(self, ignore_index: int | None, loss: int, saved: int) -> None: ...
    def backward(self, saved: int, upstream: int, grad_a: _View, grad_b: _View, /) -> None: ...
    def fused(
        self, ignore_index: int | None, upstream: int, loss: int, saved: int, write_a: bool, write_b: bool
    ) -> None: ...
