# What csrc/loss/bindings.cpp adds to `_native`.
from mnmt_kernels._native import Dtype, Isa

_View = tuple[int, Dtype, tuple[int, ...]] | None

class Problem:
    def __init__(
        self,
        isa: Isa,
        threads: int,
        shape: tuple[int, ...],
        a: _View,
        b: _View,
        target: int,
        class_weight: int,
        terms: tuple[float, ...],
        work: int,
    ) -> None: ...
    def forward(self, ignore_index: int | None, loss: int, saved: int) -> None: ...
    def mixture(self, saved: int) -> None: ...
    def backward(self, saved: int, upstream: int, grad_a: _View, grad_b: _View) -> None: ...
    def fused(
        self,
        ignore_index: int | None,
        trained: int,
        upstream: int,
        loss: int,
        saved: int,
        write_a: bool,
        write_b: bool,
    ) -> None: ...

# And csrc/loss/bytes/bindings.cpp. A plain `int` that names a tensor is its address.
_Machine = tuple[Isa, int]
_Matrix = tuple[int, Dtype, int, int, int]
_Head = tuple[int, int, int]

PANEL_HEADER_WORDS: int

class ByteLayer:
    def __init__(
        self, weight: _Matrix, bias: int, mean: int, centre: int, balance: int, panels: int, scales: int, /
    ) -> None: ...
    def round(self, machine: _Machine, /) -> None: ...
    def logits(self, machine: _Machine, hidden: _Matrix, out: _Matrix, /) -> None: ...
    def exact(self, machine: _Machine, hidden: _Matrix, head: _Head, /) -> None: ...
    def hidden_gradient(self, machine: _Machine, tail: _Matrix, floor: int, head: _Head, out: _Matrix, /) -> None: ...

def moments(machine: _Machine, matrix: _Matrix, mean: int, variance: int, /) -> None: ...
def best_classes(machine: _Machine, logits: _Matrix, target: int, k: int, best: int, /) -> None: ...
def weight_tail(
    machine: _Machine,
    tail: _Matrix,
    floor: int,
    unit: _Matrix,
    norms: int,
    centre: int,
    constant: int,
    out: int,
    add: bool,
    sums: int,
    /,
) -> None: ...
def add_weight_head(machine: _Machine, head: _Head, hidden: _Matrix, out: _Matrix, /) -> None: ...
