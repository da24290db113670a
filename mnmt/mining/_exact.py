"""The exact search. A task is one block of x against one block of y, in both directions at once."""

from collections.abc import Iterator

from torch import Tensor

from mnmt.mining._job import Job, block, count_blocks
from mnmt.vectors.rows import empty_rows
from mnmt_kernels.mining import backends
from mnmt_kernels.mining.keys import Side

_MOST_ROWS = 1 << 18  # however large the budget, so that a stopped job loses minutes at most


class Exact:
    def __init__(self, job: Job) -> None:
        self._job, self._kernels = job, backends.choose(job.device)
        self._rooms: dict[int, Tensor] = {}
        self._loaded: dict[int, slice] = {}
        self._larger = int(len(job.rows[1]) >= len(job.rows[0]))

    def plan(self, processes: int) -> tuple[int, int]:
        job = self._job
        fit = job.rows_that_fit(self._kernels.bytes_per_row(job.dim, job.k), 16)
        few, many = sorted(map(len, job.rows))
        across = count_blocks(few, min(fit // 2, _MOST_ROWS))
        along = count_blocks(many, min(fit + few // -across, _MOST_ROWS), processes)
        return (across, along) if self._larger else (along, across)

    def tasks(self, blocks: tuple[int, int]) -> int:
        return blocks[0] * blocks[1]

    def run(self, blocks: tuple[int, int], task: int) -> Iterator[float]:
        # The larger side changes fastest. So each process keeps to its own blocks of it, whose floors stay high.
        across, along = divmod(task, blocks[self._larger])
        indices = (across, along) if self._larger else (along, across)
        x, y = (self._load(which, blocks[which], indices[which]) for which in (0, 1))
        yield from self._kernels.search(x, y, self._job.scratch)
        for best, side in zip(self._job.best, (x, y), strict=True):
            best[side.first : side.first + len(side)] = side.best

    def _load(self, which: int, blocks: int, index: int) -> Side:
        job, rows = self._job, self._job.rows[which]
        span = block(len(rows), blocks, index)
        if which not in self._rooms:
            self._rooms[which] = empty_rows(-(-len(rows) // blocks), job.dim, job.device)
        unit = self._rooms[which][: span.stop - span.start]
        if self._loaded.get(which) != span:
            rows.part(span.start, len(unit)).unit(job.device, job.scratch, unit)
            self._loaded[which] = span
        return Side(unit, job.best[which][span].to(job.device), span.start)
