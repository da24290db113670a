"""Lines of text that stay on the disk, and are fetched by their numbers."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import overload

import numpy as np
from numpy.typing import NDArray

from mnmt.support import storage

Numbers = NDArray[np.int64]
_SCAN_BYTES = 1 << 20
_BLOCK = 4096  # lines whose offsets are Python numbers at one time


@dataclasses.dataclass(frozen=True, eq=False)
class Lines(Sequence[str]):
    """Some lines of a file that mnmt wrote: plain UTF-8, with an LF after every line. Each takes 8 bytes of memory."""

    path: Path
    starts: Numbers  # [lines + 1]: the offset of each line of the file, and then the file's size
    chosen: Numbers | None = None  # None is all, in order

    @classmethod
    def of(cls, path: Path) -> "Lines":
        """All the lines, which it finds in one pass."""
        starts = [np.zeros(1, np.int64)]
        offset = 0
        with storage.reading(path), path.open("rb") as file:
            while chunk := file.read(_SCAN_BYTES):
                line_ends = np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord("\n"))
                starts.append(offset + line_ends + 1)
                offset += len(chunk)
        return cls(path, np.concatenate(starts))

    def select(self, places: Numbers) -> "Lines":
        """The lines at `places`, which count within this selection and may repeat."""
        return Lines(self.path, self.starts, places if self.chosen is None else self.chosen[places])

    def __len__(self) -> int:
        return len(self.starts) - 1 if self.chosen is None else len(self.chosen)

    @overload
    def __getitem__(self, place: int) -> str: ...
    @overload
    def __getitem__(self, place: slice) -> list[str]: ...
    def __getitem__(self, place: int | slice) -> str | list[str]:
        places = range(len(self))[place]  # which also refuses a place past the end
        if isinstance(places, range):
            return list(self.select(np.array(places, np.int64)))
        return self[places : places + 1][0]

    def __iter__(self) -> Iterator[str]:
        with storage.reading(self.path), self.path.open("rb") as file:
            for first in range(0, len(self), _BLOCK):
                places = np.arange(first, min(first + _BLOCK, len(self)))
                numbers = places if self.chosen is None else self.chosen[places]
                starts = self.starts[numbers]
                sizes = self.starts[numbers + 1] - starts - 1  # without the LF
                for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
                    yield os.pread(file.fileno(), size, start).decode()
