"""The approximate search. A task indexes one block of a side with faiss, and queries it with all of the other."""

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mnmt.mining.options import Approximate
from mnmt.mining.search.job import Job, X, Y, block, count_blocks
from mnmt.mining.vectors.rows import Rows
from mnmt.support import storage
from mnmt.support.errors import MnmtError, import_extra
from mnmt_kernels.mining import op
from mnmt_kernels.mining.keys import NO_KEY, make_keys, offer

FEWEST_ROWS = 1024  # a smaller side cannot train an index, and is searched faster without one
_ROWS_PER_LIST = 40  # that k-means is given; faiss warns below 39
_COPY_BYTES = 12  # for each number of a row that faiss is given, which it copies
_INDEX_VERSION = 1  # in a kept index's name, since faiss's format has no room for it
_CPU = torch.device("cpu")


class _Design(NamedTuple):
    """How to build the index of one block."""

    factory: str  # as `faiss.index_factory` takes it
    sample: int  # the evenly spaced rows that train it


class Indexed:
    """The `Method` in which an IVF-PQ index proposes candidates, whose cosines are then computed exactly.

    With a `folder`, each index is kept there for any later search of the same rows, whatever their other side.
    """

    def __init__(self, job: Job, settings: Approximate, folder: Path | None) -> None:
        self._folder = folder
        self._job = job
        self._settings = settings
        self._faiss = import_extra("faiss", "faiss")
        self._candidates = max(settings.candidates, job.k)
        self._on_gpu = job.device.type == "cuda" and self._faiss.get_num_gpus() > 0
        if self._on_gpu:
            self._resources = self._faiss.StandardGpuResources()
            self._resources.setTempMemory(job.scratch)  # by default, more than the whole budget
        self._faiss.omp_set_num_threads(torch.get_num_threads())

    def plan(self, processes: int) -> tuple[int, int]:
        """As few blocks as let an index fit the budget, each with enough rows to train one."""
        # A row takes its code and an 8-byte id. The lists grow by doubling, and so can take twice what they hold.
        bytes_per_row = 2 * (self._settings.code_bytes + 8)
        fit = self._job.rows_that_fit(bytes_per_row, fewest=2 * FEWEST_ROWS)

        def blocks_of(rows: Rows) -> int:
            return min(count_blocks(len(rows), fit, multiple=processes), len(rows) // FEWEST_ROWS)

        return blocks_of(self._job.rows[X]), blocks_of(self._job.rows[Y])

    def tasks(self, blocks: tuple[int, int]) -> int:
        """One task for each block: first those of x, then those of y."""
        return sum(blocks)

    def run(self, blocks: tuple[int, int], task: int) -> Iterator[float]:
        """Indexes one block and queries it with the other side. Yields the share that is done."""
        job = self._job
        if task < blocks[X]:
            indexed_side, query_side = X, Y
            span = block(len(job.rows[X]), blocks[X], task)
        else:
            indexed_side, query_side = Y, X
            span = block(len(job.rows[Y]), blocks[Y], task - blocks[X])
        indexed = job.rows[indexed_side].part(span.start, span.stop - span.start)
        queries = job.rows[query_side]
        index = self._index_of(indexed)

        step = max(1, job.scratch // (4 * job.dim * (1 + self._candidates)))
        for start in range(0, len(queries), step):
            unit = queries.part(start, step).unit(job.device, job.scratch)
            _, labels = index.search(unit.cpu().numpy(), self._candidates)
            found = torch.from_numpy(labels)  # [queries, candidates] rows of the block; −1 is none
            cosines = self._rescore(unit, indexed, found.clamp(min=0))
            keys = make_keys(cosines, found + span.start)
            keys.masked_fill_(found < 0, NO_KEY)
            offer(job.best[query_side][start : start + step], keys)
            yield (start + len(unit)) / len(queries)

    def _rescore(self, unit: Tensor, indexed: Rows, found: Tensor) -> Tensor:
        """The exact cosines of each query in `unit` with its `found` rows of `indexed`."""
        job = self._job
        needed, places = found.unique(return_inverse=True)  # each read once, in the file's order
        others = indexed.select(needed).unit(job.device, job.scratch)
        return op.cosines(unit, others, places.to(job.device)).cpu()

    def _index_of(self, rows: Rows) -> Any:
        """An index that holds `rows`, ready to search on the job's device."""
        design = self._design(len(rows))
        path = self._folder / self._file_name(rows, design) if self._folder else None
        if path and path.exists():
            with storage.reading(path):
                return self._ready(self._faiss.read_index(str(path)))
        index = self._build(rows, design)
        if path:
            self._save(index, path)
        return index

    def _design(self, rows: int) -> _Design:
        job = self._job
        fit = (job.budget - job.scratch) // (_COPY_BYTES * job.dim)
        trainable = min(rows, max(FEWEST_ROWS, fit))
        lists = self._count_lists(rows, trainable)
        # A CPU looks 4-bit codes up in registers. They encode the row, not its residual, which would need a table
        # for each probe and be twenty times slower. A GPU takes only 8-bit codes, and up to 64 of them.
        if self._on_gpu:
            codes = f"PQ{math.gcd(job.dim, self._settings.code_bytes, 64)}np"
        else:
            codes = f"PQ{math.gcd(job.dim, 2 * self._settings.code_bytes)}x4fs"
        return _Design(factory=f"IVF{lists},{codes}", sample=min(trainable, max(lists, 256) * _ROWS_PER_LIST))

    def _count_lists(self, rows: int, trainable: int) -> int:
        lists = self._settings.lists
        if lists is None:
            return min(2 * math.isqrt(rows), trainable // _ROWS_PER_LIST)
        if lists > trainable:
            raise MnmtError(f"lists = {lists} is more than the {trainable} rows that can train this index")
        return lists

    def _build(self, rows: Rows, design: _Design) -> Any:
        job = self._job
        index = self._faiss.index_factory(job.dim, design.factory)  # on unit rows, L2 ranks as the cosine does
        index.cp.min_points_per_centroid = 1
        index.pq.cp.min_points_per_centroid = 1
        index = self._ready(index)

        sample = torch.linspace(0, len(rows) - 1, design.sample, dtype=torch.float64).long()
        index.train(rows.select(sample).unit(_CPU, job.scratch).numpy())

        step = max(1, job.scratch // (_COPY_BYTES * job.dim))
        for start in range(0, len(rows), step):
            index.add(rows.part(start, step).unit(_CPU, job.scratch).numpy())
        return index

    def _ready(self, index: Any) -> Any:
        """A CPU's index with this search's probes, on the job's device."""
        index.nprobe = self._settings.probes
        if not self._on_gpu:
            return index
        cloning = self._faiss.GpuClonerOptions()
        cloning.useFloat16 = True  # for the lookup tables, which otherwise outgrow shared memory
        return self._faiss.index_cpu_to_gpu(self._resources, self._job.device.index, index, cloning)

    def _file_name(self, rows: Rows, design: _Design) -> str:
        """From all that the index depends on. So it is part of that format."""
        digest = hashlib.sha256(f"{len(rows)} {rows.dim} {design.factory} {design.sample}".encode())
        for piece in rows.pieces(_CPU, self._job.scratch):
            digest.update(piece.numpy().data)
        return f"{digest.hexdigest()[:32]}.v{_INDEX_VERSION}.faiss"

    def _save(self, index: Any, path: Path) -> None:
        on_cpu = self._faiss.index_gpu_to_cpu(index) if self._on_gpu else index
        with storage.replacing(path) as partial, partial.open("wb") as file:
            # Through Python's file, so that a full disk is an OSError.
            self._faiss.write_index(on_cpu, self._faiss.PyCallbackIOWriter(file.write))
