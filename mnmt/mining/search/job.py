"""What a search works on, and the interface of the two ways to cut it into tasks."""

import dataclasses
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from mnmt.mining.vectors.rows import Rows
from mnmt.support.errors import MnmtError
from mnmt_kernels.mining import backends

X = 0  # the place of each side in a pair such as `Job.rows`
Y = 1


@dataclasses.dataclass(frozen=True)
class Job:
    """The two sides of a search, the neighbours found so far, and the memory that it may use."""

    rows: tuple[Rows, Rows]  # of x and y, all usable
    best: tuple[Tensor, Tensor]  # [rows, k] keys, on the CPU. Every task offers what it finds to these
    device: torch.device
    budget: int  # in bytes

    @property
    def k(self) -> int:
        """The number of neighbours that each row keeps."""
        return self.best[X].shape[1]

    @property
    def dim(self) -> int:
        """The width of a row once it is padded for the kernels."""
        return backends.padded_dim(self.rows[X].dim)

    @property
    def scratch(self) -> int:
        """The part of the budget that is for reading rows, and on a GPU for a tile."""
        return self.budget // (16 if self.device.type == "cpu" else 4)

    def rows_that_fit(self, bytes_per_row: int, fewest: int) -> int:
        """How many rows the budget holds beside the scratch. It is an error if that is under `fewest`."""
        rows = (self.budget - self.scratch) // bytes_per_row
        if rows < fewest:
            enough = ceil_div(2 * fewest * bytes_per_row, 2**20)
            raise MnmtError(f"a memory budget of {self.budget:,} bytes is too small here; give it {enough} MiB")
        return rows


class Method(Protocol):
    """A way to cut a search into tasks, which may run in any order and on any process."""

    def plan(self, processes: int) -> tuple[int, int]:
        """Into how many blocks to cut x and y."""

    def tasks(self, blocks: tuple[int, int]) -> int:
        """How many tasks that cut gives."""

    def run(self, blocks: tuple[int, int], task: int) -> Iterator[float]:
        """Yields the share of the task that is done."""


def block(rows: int, blocks: int, index: int) -> slice:
    """The rows of block `index`, when `rows` are cut into `blocks` whose sizes differ by at most one."""
    return slice(rows * index // blocks, rows * (index + 1) // blocks)


def count_blocks(rows: int, most: int, multiple: int = 1) -> int:
    """Blocks of at most `most` rows, a multiple of `multiple` of them, but none empty."""
    return min(rows, ceil_div(rows, most * multiple) * multiple)


def ceil_div(dividend: int, divisor: int) -> int:
    """The quotient, rounded up."""
    return -(-dividend // divisor)
