"""Mining on a CPU: hands addresses to the C++ kernels in csrc/mining/."""

import time
from collections.abc import Iterator

import torch
from torch import Tensor

from mnmt_kernels import _native
from mnmt_kernels.cpu import machine
from mnmt_kernels.mining import probe
from mnmt_kernels.mining.keys import MARGINS, Side

# Rescoring a pair costs what about twenty pairs save by being int8, and a pair can be rescored for both its rows.
_MOST_RESCORED = 0.015


def bytes_per_row(dim: int, k: int) -> int:
    """The unit row; its float32 panel, or its int8 panel and shortlist; and its bound, floor and probe."""
    return 4 * dim + max(4 * dim, dim + dim // 16 + 8 * _native.shortlist_capacity(k)) + 32


def normalize(rows: Tensor, unit: Tensor) -> None:
    _native.normalize(*machine(), rows.data_ptr(), len(rows), rows.shape[1], unit.data_ptr())


def search(x: Side, y: Side, scratch: int) -> Iterator[float]:
    isa, threads = machine()
    rounded = _native.has_byte_tiles(isa) and probe.rounding_pays(x, y, _bounds, _MOST_RESCORED)
    centres = probe.centre(x), probe.centre(y)
    x_centre, y_centre = (centre.data_ptr() if rounded else 0 for centre in centres)
    job = _native.Search(isa, threads, x.addresses, y.addresses, x.rows.shape[1], x.best.shape[1], x_centre, y_centre)
    done, step = 0, 8 * threads
    while done < job.tasks:  # in slices of about a second, between which Python can show progress or be interrupted
        start, end = time.perf_counter(), min(done + step, job.tasks)
        job.run(done, end)
        done, step = end, step * 2 if time.perf_counter() - start < 0.5 else step
        if done == job.tasks:
            job.finish()
        yield done / job.tasks


def cosines(x: Tensor, y: Tensor, chosen: Tensor) -> Tensor:
    chosen, out = chosen.int().contiguous(), x.new_empty(chosen.shape)
    _native.cosines(
        *machine(), x.data_ptr(), y.data_ptr(), x.shape[1], chosen.data_ptr(), len(x), out.shape[1], out.data_ptr()
    )
    return out


def proposals(margin: str, best: Tensor, means: Tensor, other_means: Tensor) -> Tensor:
    out, (count, k) = best.new_empty(len(best)), best.shape
    addresses = means.data_ptr(), other_means.data_ptr(), out.data_ptr()
    _native.proposals(torch.get_num_threads(), MARGINS.index(margin), best.data_ptr(), count, k, *addresses)
    return out


def one_to_one(src: Tensor, tgt: Tensor, sources: int, targets: int) -> Tensor:
    """Which of these pairs are kept if each is taken in turn, unless one of its rows is taken already."""
    keep = src.new_empty(len(src), dtype=torch.bool)
    _native.one_to_one(src.data_ptr(), tgt.data_ptr(), len(src), sources, targets, keep.data_ptr())
    return keep


def _bounds(rows: Tensor, centre: Tensor) -> Tensor:
    out = rows.new_empty(len(rows), 4)
    _native.bounds(machine()[0], rows.data_ptr(), len(rows), rows.shape[1], centre.data_ptr(), out.data_ptr())
    return out
