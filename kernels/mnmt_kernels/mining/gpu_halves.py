"""The GPU's search through float16 tiles, which are read once, from the L2 cache if the card's is large.

A row's floor is a value that its k-th true cosine is sure to reach. The tiles go by in sweeps, each of which meets
every row once, or every row of the longer side. A sweep adds the pairs whose upper bounds reach a floor to one
shortlist, and then their lower bounds raise the floors. So no true cosine is needed until the end, when the few
candidates that still reach a floor are rescored together. The host waits for the card once in each sweep.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mnmt_kernels import _cuda
from mnmt_kernels.mining import gpu_card, gpu_floats, halves
from mnmt_kernels.mining.keys import NO_KEY, Addresses, Side

_CANDIDATE_WORDS = 3  # `Candidate` in csrc/mining/cuda/mining.h


class SideAt(NamedTuple):
    """`RoundedSide` in csrc/mining/cuda/mining.h. The bindings read this and the next two by their fields' names."""

    side: Addresses
    bounds: int
    floors: int
    lowers: int


class SearchAt(NamedTuple):
    """`HalfSearch` in mining.h."""

    x: SideAt
    y: SideAt
    dim: int
    k: int
    shortlist: int
    room: int
    found: int


class TileAt(NamedTuple):
    """`HalfTile` in mining.h."""

    products: int
    first_row: int
    first_column: int
    rows: int
    columns: int


class _Panel(NamedTuple):
    """A tile's worth of one side."""

    start: int  # within the side's block
    size: int  # with its padding
    numbers: Tensor  # float16: x's are [size, dim], and y's [dim, size]


_Sweep = list[tuple[_Panel, _Panel]]
_TileKernel = Callable[[gpu_card.Stream, SearchAt, TileAt], None]


def bytes_per_row(dim: int, k: int) -> int:
    """The rounded row, its share of the shortlist, its lower bounds, and its `Bound` and floor."""
    return 2 * dim + 4 * _CANDIDATE_WORDS * _room_per_row(k) + 8 * k + 24


def search(x: Side, y: Side, cosines: halves.Cosines, scratch: int) -> Iterator[float]:
    """Offers every pair to both its rows, and yields the share that is done."""
    x_rounded, y_rounded = halves.round_sides(x, y, cosines, scratch)
    job = _Search(_Floors(x, x_rounded), _Floors(y, y_rounded), scratch)
    for number in range(job.sweeps):
        with torch.cuda.device_of(x.rows), gpu_card.rounding_once():
            if number == 0:
                job.start_floors()
            job.run_sweep(number)
        yield (number + 1) / job.sweeps


def _room_per_row(k: int) -> int:
    """Half of it is free when a sweep starts. The first sweep lists about k·(1 + ½ + ⅓ + ... + 1/k) pairs for a row."""
    return 16 * k


class _Floors:
    """One side, with its rows' floors and the lower bounds that raise them."""

    def __init__(self, side: Side, rounded: halves.Rounded) -> None:
        self.side = side
        self.rounded = rounded
        self.floors = side.best[:, -1].clone(memory_format=torch.contiguous_format)  # [rows] keys
        # [rows, k]. They are kept apart from `best`, which may hold the same pairs already if a search was resumed.
        self.lowers = torch.full_like(side.best, NO_KEY)

    @property
    def addresses(self) -> SideAt:
        return SideAt(
            side=self.side.addresses,
            bounds=self.rounded.bounds.data_ptr(),
            floors=self.floors.data_ptr(),
            lowers=self.lowers.data_ptr(),
        )

    def raise_to(self, keys: Tensor) -> None:
        torch.maximum(self.floors, keys, out=self.floors)

    def panels(self, size: int) -> list[_Panel]:
        parts = self.rounded.numbers.split(size)
        return [_Panel(start=i * size, size=len(part), numbers=part) for i, part in enumerate(parts)]


class _Search:
    def __init__(self, x: _Floors, y: _Floors, scratch: int) -> None:
        self._x = x
        self._y = y
        self._scratch = scratch
        self._device = x.side.rows.device
        dim = x.side.rows.shape[1]
        k = x.side.best.shape[1]

        # A tile takes up to half of the scratch. The rest is for float32 tiles, in case the shortlist overflows.
        longest = max(8, math.isqrt(scratch // 4) // 8 * 8)
        shape = gpu_card.cached_tile(self._device)
        self._x_panels = x.panels(min(shape.rows, longest))
        y_panels = y.panels(min(shape.columns, longest))
        self._y_panels = [panel._replace(numbers=panel.numbers.T) for panel in y_panels]
        self.sweeps = min(len(self._x_panels), len(self._y_panels))
        # Only the last panel of a side can be shorter than its first. So tiles have four shapes at most.
        products = x.rounded.numbers.new_empty(self._x_panels[0].size * y_panels[0].size)
        heights = {panel.size for panel in self._x_panels}
        widths = {panel.size for panel in y_panels}
        self._tiles = {(h, w): products[: h * w].view(h, w) for h in heights for w in widths}

        room = (len(x.side) + len(y.side)) * _room_per_row(k)
        self._shortlist = torch.empty(room, _CANDIDATE_WORDS, dtype=torch.int32, device=self._device)
        self._found = torch.zeros(1, dtype=torch.int64, device=self._device)  # it counts on past the room
        self._waiting = 0  # the candidates that earlier sweeps have left in the shortlist
        self._at = SearchAt(
            x=x.addresses,
            y=y.addresses,
            dim=dim,
            k=k,
            shortlist=self._shortlist.data_ptr(),
            room=room,
            found=self._found.data_ptr(),
        )

    def start_floors(self) -> None:
        """A row with no floor would list all its pairs. So the first sweep's tiles serve once before, as a sample."""
        sides = (self._x, self._y)
        if not any((side.floors == NO_KEY).any() for side in sides):
            return
        self._run_tiles(self._sweep(0), _cuda.sample_lowers)
        for side in sides:
            side.raise_to(side.lowers.amin(1))
            side.lowers.fill_(NO_KEY)

    def run_sweep(self, number: int) -> None:
        """After the last, every row's `best` is complete."""
        sweep = self._sweep(number)
        self._run_tiles(sweep, _cuda.shortlist_tile)
        found = int(self._found)
        if found > self._at.room:
            self._search_in_float32(sweep)
            self._rescore()
            return
        _cuda.raise_floors(gpu_card.stream(self._device), self._at, begin=self._waiting, end=found)
        self._waiting = found
        if found > self._at.room // 2 or number == self.sweeps - 1:
            self._rescore()

    def _sweep(self, number: int) -> _Sweep:
        """A diagonal of the grid of tiles, which wraps around the shorter side."""
        rows = self._x_panels
        columns = self._y_panels
        if len(rows) >= len(columns):
            return [(row, columns[(i + number) % len(columns)]) for i, row in enumerate(rows)]
        return [(rows[(i + number) % len(rows)], column) for i, column in enumerate(columns)]

    def _run_tiles(self, sweep: _Sweep, kernel: _TileKernel) -> None:
        """The card is soon done with a tile, so the host does little but two launches for each."""
        stream = gpu_card.stream(self._device)
        for x, y in sweep:
            tile = self._tiles[x.size, y.size]
            gpu_card.half_product(x.numbers, y.numbers, tile)
            at = TileAt(tile.data_ptr(), first_row=x.start, first_column=y.start, rows=x.size, columns=y.size)
            kernel(stream, self._at, at)

    def _search_in_float32(self, sweep: _Sweep) -> None:
        """For a sweep that has lost candidates. Those that it did list are not needed either."""
        for x, y in sweep:
            x_part = self._x.side.part(x.start, x.size)
            y_part = self._y.side.part(y.start, y.size)
            for _ in gpu_floats.search(x_part, y_part, self._scratch // 2):
                pass

    def _rescore(self) -> None:
        """Empties the shortlist."""
        _cuda.rescore(gpu_card.stream(self._device), self._at, count=self._waiting)
        self._found.zero_()
        self._waiting = 0
        for side in (self._x, self._y):
            side.raise_to(side.side.best[:, -1])
