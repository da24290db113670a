"""Some rows of a matrix that may be larger than memory, read a piece at a time."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mnmt.mining.vectors.limits import MAX_DIM, MAX_ROWS
from mnmt.support.errors import MnmtError
from mnmt_kernels.cpu import prepare_output
from mnmt_kernels.mining import backends, op

Matrix = Tensor | NDArray[Any]
_CPU_PIECE = 4 << 20  # stays in cache, and is small enough for malloc to reuse


@dataclasses.dataclass(frozen=True)
class Rows:
    """A selection of a matrix's rows. Nothing is read until `pieces` or `unit` is called."""

    matrix: Matrix
    chosen: Tensor | None = None  # None is all, in order

    @classmethod
    def of(cls, matrix: "Matrix | Rows", name: str) -> "Rows":
        """All the rows of `matrix`, whose type and shape are checked. Errors call it `name`."""
        if isinstance(matrix, Rows):
            return matrix
        if not isinstance(matrix, Tensor | np.ndarray):
            raise MnmtError(
                f"{name} must be a tensor or a numpy array, got {type(matrix).__name__}; open_embeddings opens a file"
            )
        floats = matrix.is_floating_point() if isinstance(matrix, Tensor) else matrix.dtype.char in "efd"
        if matrix.ndim != 2 or not floats:
            raise MnmtError(f"{name} must be a [rows, dim] matrix of floats, got {list(matrix.shape)} {matrix.dtype}")
        if not 1 <= matrix.shape[1] <= MAX_DIM or len(matrix) > MAX_ROWS:
            raise MnmtError(
                f"{name} is {list(matrix.shape)}; the limits are {MAX_ROWS:,} rows, and 1 to {MAX_DIM:,} dimensions"
            )
        return cls(matrix.detach() if isinstance(matrix, Tensor) else matrix)

    def __len__(self) -> int:
        return len(self.matrix if self.chosen is None else self.chosen)

    @property
    def dim(self) -> int:
        """The width of a row, without padding."""
        return self.matrix.shape[1]

    def select(self, places: Tensor) -> "Rows":
        """The rows at `places`, which count within this selection."""
        return Rows(self.matrix, places if self.chosen is None else self.chosen[places])

    def part(self, start: int, count: int) -> "Rows":
        """Up to `count` consecutive rows of this selection, from `start`."""
        if self.chosen is None:
            return Rows(self.matrix[start : start + count])
        return Rows(self.matrix, self.chosen[start : start + count])

    def pieces(self, device: torch.device, scratch: int) -> Iterator[Tensor]:
        """The rows in order, as contiguous float32 on `device`, with at most `scratch` bytes in use at a time."""
        piece_bytes = scratch // 8
        if device.type == "cpu":
            piece_bytes = min(piece_bytes, _CPU_PIECE)
        step = max(1, piece_bytes // (4 * self.dim))
        for start in range(0, len(self), step):
            yield self.part(start, step)._read().to(device).float().contiguous()

    def unit(self, device: torch.device, scratch: int, room: Tensor | None = None) -> Tensor:
        """Normalised and padded, as the kernels take them, in the first rows of `room` if there is one."""
        unit = empty_rows(len(self), self.dim, device) if room is None else room[: len(self)]
        done = 0
        for piece in self.pieces(device, scratch):
            op.normalize(piece, unit[done : done + len(piece)])
            done += len(piece)
        return unit

    def _read(self) -> Tensor:
        if isinstance(self.matrix, Tensor):
            if self.chosen is None:
                return self.matrix
            return self.matrix.index_select(0, self.chosen.to(self.matrix.device))
        rows = self.matrix if self.chosen is None else self.matrix[self.chosen.numpy()]
        native = rows.dtype.newbyteorder("=")
        return torch.from_numpy(np.array(rows, native, order="C"))  # a copy, as a file's rows are read-only


def empty_rows(count: int, dim: int, device: torch.device) -> Tensor:
    """An uninitialised [count, padded dim] float32 buffer for unit rows."""
    rows = torch.empty(count, backends.padded_dim(dim), dtype=torch.float32, device=device)
    if device.type == "cpu":
        prepare_output(rows)
    return rows
