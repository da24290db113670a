# What csrc/mining/bindings.cpp adds to `_native`.
from mnmt_kernels._native import Isa
from mnmt_kernels.mining.keys import Addresses as _Side

ROW_ALIGNMENT: int
NORM_SLACK: float

class Search:
    def __init__(
        self,
        isa: Isa,
        threads: int,
        x: _Side,
        y: _Side,
        dim: int,
        k: int,
        rounded: bool,
        x_centre: int,
        y_centre: int,
        room: int,
        caution: float,
    ) -> None: ...
    @property
    def tasks(self) -> int: ...
    def run(self, begin: int, end: int) -> None: ...
    def finish(self) -> bool: ...

def rounding_slack(dim: int) -> float: ...
def has_byte_tiles(isa: Isa) -> bool: ...
def normalize(isa: Isa, threads: int, rows: int, count: int, dim: int, unit: int) -> None: ...
def cosines(
    isa: Isa, threads: int, x: int, y: int, dim: int, chosen: int, count: int, width: int, out: int
) -> None: ...
def bounds(isa: Isa, rows: int, count: int, dim: int, centre: int, out: int) -> None: ...
def proposals(
    threads: int, margin: int, best: int, count: int, k: int, means: int, other_means: int, out: int
) -> None: ...
def one_to_one(src: int, tgt: int, count: int, sources: int, targets: int, keep: int) -> None: ...
