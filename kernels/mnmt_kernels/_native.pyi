import enum

_View = tuple[int, int, int, int]
_Matrix = tuple[int, int]
_Factor = tuple[int, int, int]
_Side = tuple[int, int, int, int]

ROW_ALIGNMENT: int
NORM_SLACK: float
ROWS_PER_PART: int

class Isa(enum.Enum):
    avx512_vnni = ...
    avx512 = ...
    avx2 = ...
    portable = ...

class Dtype(enum.Enum):
    float32 = ...
    float16 = ...
    bfloat16 = ...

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

class AddNorm:
    def __init__(
        self,
        isa: Isa,
        threads: int,
        rows: int,
        width: int,
        branch_dtype: Dtype,
        normed_dtype: Dtype,
        gain: int,
        keys: int,
        site: int,
        threshold: int,
    ) -> None: ...
    def forward(
        self, branch: int, bias: int, residual: int, shift: int, total: int, normed: int, wide: int
    ) -> None: ...
    def backward(
        self,
        total: int,
        grad_total: int,
        grad_normed: int,
        grad_wide: int,
        grad_branch: int,
        grad_residual: int,
        parts: int,
    ) -> None: ...

class Search:
    def __init__(
        self, isa: Isa, threads: int, x: _Side, y: _Side, dim: int, k: int, x_centre: int, y_centre: int, /
    ) -> None: ...
    @property
    def tasks(self) -> int: ...
    def run(self, begin: int, end: int, /) -> None: ...
    def finish(self) -> None: ...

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
    /,
) -> None: ...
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
def is_amd() -> bool: ...
def rounding_slack(dim: int, /) -> float: ...
def shortlist_capacity(k: int, /) -> int: ...
def has_byte_tiles(isa: Isa, /) -> bool: ...
def normalize(isa: Isa, threads: int, rows: int, count: int, dim: int, unit: int, /) -> None: ...
def cosines(
    isa: Isa, threads: int, x: int, y: int, dim: int, chosen: int, count: int, width: int, out: int, /
) -> None: ...
def bounds(isa: Isa, rows: int, count: int, dim: int, centre: int, out: int, /) -> None: ...
def proposals(
    threads: int, margin: int, best: int, count: int, k: int, means: int, others: int, out: int, /
) -> None: ...
def one_to_one(src: int, tgt: int, count: int, sources: int, targets: int, keep: int, /) -> None: ...
def supported_isas() -> list[Isa]: ...
def advise_huge_pages(data: int, size: int, /) -> None: ...
