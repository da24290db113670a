"""Mining on a CPU: hands addresses to the C++ kernels in csrc/mining/."""

import math
import time
from collections.abc import Iterator

import torch
from torch import Tensor

from mnmt_kernels import _native
from mnmt_kernels.cpu import machine
from mnmt_kernels.mining import probe
from mnmt_kernels.mining.keys import MARGINS, Side

_CANDIDATE_BYTES = 8  # `Candidate` in csrc/mining/tiles.h

# The share of the pairs that may need rescoring, before float32 tiles are faster.
_MOST_RESCORED = 0.025

# How far a guess lies below a rounded product, in standard deviations of the rounding's error.
_DEVIATIONS = 4.5


def bytes_per_row(dim: int, k: int) -> int:
    """The unit row; its float32 panel, or its int8 panel and candidates; its guesses; its bound, floor and probe."""
    panel = max(4 * dim, _byte_panel(dim) + _CANDIDATE_BYTES * _room_per_row(dim, k))
    return 4 * dim + panel + 4 * k + 48


def normalize(rows: Tensor, unit: Tensor) -> None:
    """Fills `unit` [n, padded_dim] with `rows` scaled to length 1, and zeros after them."""
    _native.normalize(*machine(), rows=rows.data_ptr(), count=len(rows), dim=rows.shape[1], unit=unit.data_ptr())


def search(x: Side, y: Side, scratch: int) -> Iterator[float]:
    """Offers every pair to both its rows, and yields the share that is done."""
    isa, threads = machine()
    dim = x.rows.shape[1]
    k = x.best.shape[1]
    rounded = _native.has_byte_tiles(isa) and probe.rounding_pays(x, y, _bounds, _MOST_RESCORED)
    # The kernels get only the addresses, so the centres are kept in variables.
    x_centre = probe.centre(x)
    y_centre = probe.centre(y)
    job = _native.Search(
        isa,
        threads,
        x=x.addresses,
        y=y.addresses,
        dim=dim,
        k=k,
        rounded=rounded,
        x_centre=x_centre.data_ptr(),
        y_centre=y_centre.data_ptr(),
        room=(len(x) + len(y)) * _room_per_row(dim, k),
        caution=_caution(dim),
    )
    yield from _run_tasks(job, threads)
    while not job.finish():  # once at most, for the rows whose floors were guessed too high
        for _ in _run_tasks(job, threads):
            yield 1.0


def _run_tasks(job: _native.Search, threads: int) -> Iterator[float]:
    """In slices of about a second, between which Python can show progress or be interrupted."""
    done = 0
    step = 8 * threads
    while done < job.tasks:
        began = time.perf_counter()
        end = min(done + step, job.tasks)
        job.run(done, end)
        done = end
        if time.perf_counter() - began < 0.5:
            step *= 2
        yield done / job.tasks


def _byte_panel(dim: int) -> int:
    return dim + dim // 16


def _room_per_row(dim: int, k: int) -> int:
    """How many candidates may wait, for each row: at least those that fit where a float32 panel would be."""
    return max(40 + 8 * k, (4 * dim - _byte_panel(dim)) // _CANDIDATE_BYTES)


def _caution(dim: int) -> float:
    """The error of a rounded product has a standard deviation of about its bound over √(2·dimensions)."""
    fewest_unpadded = dim - _native.ROW_ALIGNMENT + 1
    return min(1.0, _DEVIATIONS / math.sqrt(2 * fewest_unpadded))


def cosines(x: Tensor, y: Tensor, chosen: Tensor) -> Tensor:
    """The cosines of each row of x with its `chosen` [n, width] rows of y."""
    chosen = chosen.int().contiguous()
    out = x.new_empty(chosen.shape)
    _native.cosines(
        *machine(),
        x=x.data_ptr(),
        y=y.data_ptr(),
        dim=x.shape[1],
        chosen=chosen.data_ptr(),
        count=len(x),
        width=out.shape[1],
        out=out.data_ptr(),
    )
    return out


def proposals(margin: str, best: Tensor, means: Tensor, other_means: Tensor) -> Tensor:
    """For each row, the key of its best margin among its `best` neighbours, or NO_KEY."""
    count, k = best.shape
    out = best.new_empty(count)
    _native.proposals(
        threads=torch.get_num_threads(),
        margin=MARGINS.index(margin),
        best=best.data_ptr(),
        count=count,
        k=k,
        means=means.data_ptr(),
        other_means=other_means.data_ptr(),
        out=out.data_ptr(),
    )
    return out


def one_to_one(src: Tensor, tgt: Tensor, sources: int, targets: int) -> Tensor:
    """Which of these pairs are kept if each is taken in turn, unless one of its rows is taken already."""
    keep = src.new_empty(len(src), dtype=torch.bool)
    _native.one_to_one(
        src=src.data_ptr(),
        tgt=tgt.data_ptr(),
        count=len(src),
        sources=sources,
        targets=targets,
        keep=keep.data_ptr(),
    )
    return keep


def _bounds(rows: Tensor, centre: Tensor) -> Tensor:
    """Each row's `Bound` when it is rounded to bytes about `centre`, as [rows, 4]."""
    out = rows.new_empty(len(rows), 4)
    isa, _ = machine()
    _native.bounds(
        isa, rows=rows.data_ptr(), count=len(rows), dim=rows.shape[1], centre=centre.data_ptr(), out=out.data_ptr()
    )
    return out
