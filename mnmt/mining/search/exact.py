"""The exact search. A task is one block of x against one block of y, in both directions at once."""

from collections.abc import Iterator

from torch import Tensor

from mnmt.mining.search.job import Job, X, Y, block, ceil_div, count_blocks
from mnmt.mining.vectors.rows import empty_rows
from mnmt_kernels.mining import backends, op
from mnmt_kernels.mining.keys import Side

_MOST_ROWS = 1 << 18  # however large the budget, so that a stopped job loses minutes at most


class Exact:
    """The `Method` that compares every pair. It holds one block of each side on the device."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._rooms: dict[int, Tensor] = {}  # for each side, a buffer that fits its largest block
        self._loaded: dict[int, slice] = {}  # for each side, the rows that are in that buffer
        self._y_is_larger = len(job.rows[Y]) >= len(job.rows[X])

    def plan(self, processes: int) -> tuple[int, int]:
        """A block of the smaller side takes up to half of the rows that fit, and one of the larger side the rest."""
        job = self._job
        bytes_per_row = backends.choose(job.device).bytes_per_row(job.dim, job.k)
        fit = job.rows_that_fit(bytes_per_row, fewest=16)
        smaller_rows, larger_rows = sorted(len(rows) for rows in job.rows)
        smaller_blocks = count_blocks(smaller_rows, min(fit // 2, _MOST_ROWS))
        rest = fit - ceil_div(smaller_rows, smaller_blocks)
        larger_blocks = count_blocks(larger_rows, min(rest, _MOST_ROWS), multiple=processes)
        if self._y_is_larger:
            return smaller_blocks, larger_blocks
        return larger_blocks, smaller_blocks

    def tasks(self, blocks: tuple[int, int]) -> int:
        """One task for each pair of blocks."""
        return blocks[X] * blocks[Y]

    def run(self, blocks: tuple[int, int], task: int) -> Iterator[float]:
        """Searches one pair of blocks, and yields the share that is done."""
        # The larger side changes fastest. So each process keeps to its own blocks of it, whose floors stay high.
        if self._y_is_larger:
            x_index, y_index = divmod(task, blocks[Y])
        else:
            y_index, x_index = divmod(task, blocks[X])
        x = self._load(X, blocks[X], x_index)
        y = self._load(Y, blocks[Y], y_index)
        yield from op.search(x, y, self._job.scratch)
        for best, side in zip(self._job.best, (x, y), strict=True):
            best[side.first : side.first + len(side)] = side.best

    def _load(self, which: int, blocks: int, index: int) -> Side:
        """A block of side `which` on the device. Its rows are read only if the last task had another block."""
        job = self._job
        rows = job.rows[which]
        span = block(len(rows), blocks, index)
        if which not in self._rooms:
            self._rooms[which] = empty_rows(ceil_div(len(rows), blocks), job.dim, job.device)
        unit = self._rooms[which][: span.stop - span.start]
        if self._loaded.get(which) != span:
            rows.part(span.start, len(unit)).unit(job.device, job.scratch, room=unit)
            self._loaded[which] = span
        return Side(rows=unit, best=job.best[which][span].to(job.device), first=span.start)
