"""What a search works on, and the interface of the two ways to cut it into tasks."""

import dataclasses
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from mnmt.errors import MnmtError
from mnmt.vectors.rows import Rows
from mnmt_kernels.mining import backends


@dataclasses.dataclass(frozen=True)
class Job:
    rows: tuple[Rows, Rows]  # of x and y, all usable
    best: tuple[Tensor, Tensor]  # [rows, k] keys, on the CPU. Every task offers what it finds to these
    device: torch.device
    budget: int

    @property
    def k(self) -> int:
        return self.best[0].shape[1]

    @property
    def dim(self) -> int:
        return backends.padded_dim(self.rows[0].dim)

    @property
    def scratch(self) -> int:
        """The part of the budget that is for reading rows, and on a GPU for a tile."""
        return self.budget // (16 if self.device.type == "cpu" else 4)

    def rows_that_fit(self, bytes_per_row: int, fewest: int) -> int:
        if (rows := (self.budget - self.scratch) // bytes_per_row) < fewest:
            enough = -(-2 * fewest * bytes_per_row // 2**20)
            raise MnmtError(f"a memory budget of {self.budget:,} bytes is too small here; give it {enough} MiB")
        return rows


class Method(Protocol):
    def plan(self, processes: int) -> tuple[int, int]:
        """Into how many blocks to cut x and y."""

    def tasks(self, blocks: tuple[int, int]) -> int: ...

    def run(self, blocks: tuple[int, int], task: int) -> Iterator[float]:
        """Yields the share of the task that is done."""


def block(rows: int, blocks: int, index: int) -> slice:
    return slice(rows * index // blocks, rows * (index + 1) // blocks)


def count_blocks(rows: int, most: int, multiple: int = 1) -> int:
    """Blocks of at most `most` rows, a multiple of `multiple` of them, but none empty."""
    return min(rows, -(-rows // (most * multiple)) * multiple)
