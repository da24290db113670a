"""The approximate search. A task indexes one block of a side with faiss, and queries it with all of the other."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mnmt.errors import MnmtError, import_extra
from mnmt.mining._job import Job, block, count_blocks
from mnmt.mining._options import Approximate
from mnmt.vectors.rows import Rows
from mnmt_kernels.mining import backends
from mnmt_kernels.mining.keys import NO_KEY, make_keys, offer

FEWEST_ROWS = 1024  # a smaller side cannot train an index, and is searched faster without one
_ROWS_PER_LIST = 40  # that k-means is given; faiss warns below 39
_CPU = torch.device("cpu")


class Indexed:
    def __init__(self, job: Job, settings: Approximate) -> None:
        self._job, self._settings, self._faiss = job, settings, import_extra("faiss", "faiss")
        self._candidates = max(settings.candidates, job.k)
        self._on_gpu = job.device.type == "cuda" and self._faiss.get_num_gpus() > 0
        if self._on_gpu:
            self._resources = self._faiss.StandardGpuResources()
            self._resources.setTempMemory(job.scratch)  # by default, more than the whole budget
        self._faiss.omp_set_num_threads(torch.get_num_threads())

    def plan(self, processes: int) -> tuple[int, int]:
        """The lists grow by doubling, and so can take twice what they hold."""
        fit = self._job.rows_that_fit(2 * (self._settings.code_bytes + 8), 2 * FEWEST_ROWS)
        x, y = (min(count_blocks(len(rows), fit, processes), len(rows) // FEWEST_ROWS) for rows in self._job.rows)
        return x, y

    def tasks(self, blocks: tuple[int, int]) -> int:
        return sum(blocks)

    def run(self, blocks: tuple[int, int], task: int) -> Iterator[float]:
        job, which = self._job, int(task >= blocks[0])
        span = block(len(job.rows[which]), blocks[which], task - which * blocks[0])
        indexed, queries = job.rows[which].part(span.start, span.stop - span.start), job.rows[1 - which]
        index = self._build(indexed)
        step = max(1, job.scratch // (4 * job.dim * (1 + self._candidates)))
        for start in range(0, len(queries), step):
            unit = queries.part(start, step).unit(job.device, job.scratch)
            found = torch.from_numpy(index.search(unit.cpu().numpy(), self._candidates)[1])  # −1 is none
            keys = make_keys(self._rescore(unit, indexed, found.clamp(min=0)), found + span.start)
            offer(job.best[1 - which][start : start + step], keys.masked_fill_(found < 0, NO_KEY))
            yield (start + len(unit)) / len(queries)

    def _rescore(self, unit: Tensor, indexed: Rows, found: Tensor) -> Tensor:
        job = self._job
        needed, places = found.unique(return_inverse=True)  # each read once, in the file's order
        others = indexed.select(needed).unit(job.device, job.scratch)
        return backends.choose(job.device).cosines(unit, others, places.to(job.device)).cpu()

    def _build(self, rows: Rows) -> Any:
        job, faiss, settings = self._job, self._faiss, self._settings
        most = min(len(rows), max(FEWEST_ROWS, (job.budget - job.scratch) // (12 * job.dim)))  # faiss copies them
        if (settings.lists or 1) > most:
            raise MnmtError(f"lists = {settings.lists} is more than the {most} rows that can train this index")
        lists = settings.lists or min(2 * math.isqrt(len(rows)), most // _ROWS_PER_LIST)
        # A CPU looks 4-bit codes up in registers. They encode the row, not its residual, which would need a table
        # for each probe and be twenty times slower. A GPU takes only 8-bit codes, and up to 64 of them.
        if self._on_gpu:
            codes = f"PQ{math.gcd(job.dim, settings.code_bytes, 64)}np"
        else:
            codes = f"PQ{math.gcd(job.dim, 2 * settings.code_bytes)}x4fs"
        index = faiss.index_factory(job.dim, f"IVF{lists},{codes}")  # on unit rows, L2 ranks as the cosine does
        index.nprobe, index.cp.min_points_per_centroid, index.pq.cp.min_points_per_centroid = settings.probes, 1, 1
        if self._on_gpu:
            cloning = faiss.GpuClonerOptions()
            cloning.useFloat16 = True  # for the lookup tables, which otherwise outgrow shared memory
            index = faiss.index_cpu_to_gpu(self._resources, job.device.index, index, cloning)
        sample = torch.linspace(0, len(rows) - 1, min(most, max(lists, 256) * _ROWS_PER_LIST), dtype=torch.float64)
        index.train(rows.select(sample.long()).unit(_CPU, job.scratch).numpy())
        step = max(1, job.scratch // (12 * job.dim))
        for start in range(0, len(rows), step):
            index.add(rows.part(start, step).unit(_CPU, job.scratch).numpy())
        return index
