"""Runs a search: leaves out the unusable rows, deals the tasks to the processes, and merges what they find."""

import contextlib
import dataclasses
import hashlib
import warnings
from pathlib import Path

import torch
from torch import Tensor

from mnmt import storage
from mnmt.devices import choose_device
from mnmt.errors import MnmtError
from mnmt.mining._approximate import FEWEST_ROWS, Indexed
from mnmt.mining._exact import Exact
from mnmt.mining._job import Job, Method
from mnmt.mining._options import Options
from mnmt.mining._state import State, StateFiles, in_pieces
from mnmt.terminal import console, progress_bar
from mnmt.vectors.limits import MAX_K, check_count
from mnmt.vectors.rows import Rows
from mnmt.world import World, join
from mnmt_kernels.mining.keys import NO_KEY, offer

_CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class Found:
    job: Job  # its keys count usable rows only
    usable: tuple[Tensor, Tensor]  # those rows' indices in x and y, ascending


def search(x: Rows, y: Rows, k: int, options: Options) -> Found:
    check_count("k", k, MAX_K)
    if x.dim != y.dim:
        raise MnmtError(f"the two sides have {x.dim} and {y.dim} dimensions; they must come from one encoder")
    device = _device(x, y, options)
    with join(device) if options.distributed else contextlib.nullcontext(World(choose_device(device))) as world:
        with world.together():
            digest = hashlib.sha256(_describe(x, y, k, options).encode())
            whole = digest if options.resume is not None or world.size > 1 else None
            usable = _survey(x, options, whole), _survey(y, options, whole)
        fingerprints = world.gather(torch.tensor(list(digest.digest())))
        if not all(each.equal(fingerprints[0]) for each in fingerprints):
            raise MnmtError("the processes were given different embeddings or options; each needs all of both sides")
        if world.leads and (len(usable[0]), len(usable[1])) != (len(x), len(y)):
            warnings.warn(
                f"left out {len(x) - len(usable[0])} source and {len(y) - len(usable[1])} target rows that are zero "
                "or not finite",
                stacklevel=4,
            )
        x, y = (
            rows if len(kept) == len(rows) else rows.select(kept) for rows, kept in zip((x, y), usable, strict=True)
        )
        best = torch.full((len(x), k), NO_KEY), torch.full((len(y), k), NO_KEY)
        job = Job((x, y), best, world.device, options.memory_budget)
        if len(x) and len(y):
            with torch.autocast(world.device.type, enabled=False):
                _run(job, options, world, digest.hexdigest())
    return Found(job, usable)


def _device(x: Rows, y: Rows, options: Options) -> str:
    on_gpu = [rows.matrix.device for rows in (x, y) if isinstance(rows.matrix, Tensor) and rows.matrix.is_cuda]
    return str(on_gpu[0] if options.device == "auto" and on_gpu else options.device)


def _describe(x: Rows, y: Rows, k: int, options: Options) -> str:
    """With the rows, this names a stored search. So it is part of that format."""
    index = options.approximate
    method = f"{index.lists} {index.probes} {index.candidates} {index.code_bytes}" if index else "exact"
    return f"{len(x)} {len(y)} {x.dim} {k} {method}"


def _survey(rows: Rows, options: Options, digest: "hashlib._Hash | None") -> Tensor:
    """The indices of the rows that have a direction."""
    device = rows.matrix.device if isinstance(rows.matrix, Tensor) else _CPU
    flags, done = torch.empty(len(rows), dtype=torch.bool, device=device), 0
    for piece in rows.pieces(device, options.memory_budget // 4):
        peak = torch.maximum(piece.amax(1), -piece.amin(1))
        flags[done : done + len(piece)] = (peak > 0) & (peak < torch.inf)
        done += len(piece)
        if digest:
            digest.update(piece.cpu().numpy().data)
    return flags.nonzero()[:, 0].cpu()


def _run(job: Job, options: Options, world: World, fingerprint: str) -> None:
    files = None if options.resume is None else StateFiles(Path(options.resume), fingerprint, world.rank)
    with contextlib.ExitStack() as stack:
        with world.together():
            indexed = options.approximate if min(map(len, job.rows)) >= FEWEST_ROWS else None
            method: Method = Indexed(job, indexed) if indexed else Exact(job)
            blocks, stored = method.plan(world.size), None
            if files and world.leads:
                stack.enter_context(storage.exclusively(files.folder))
                stored = files.load(job.best)
        # The first process's word holds. A stored cut is kept unless its blocks are too large for this budget.
        if stored and not stored.done.all() and _block_rows(job, stored.blocks) > _block_rows(job, method.plan(1)):
            console.print("The stored search has blocks too large for this memory budget, so it starts again.")
            stored = None
        x_blocks, y_blocks = world.gather(torch.tensor(stored.blocks if stored else blocks))[0].tolist()
        done = stored.done if stored else torch.zeros(method.tasks((x_blocks, y_blocks)), dtype=torch.bool)
        state = State((x_blocks, y_blocks), world.gather(done)[0], job.best)
        with world.together():
            _work(method, state, files, world, options.progress)
        for piece in (piece for keys in job.best for piece in in_pieces(keys) if world.size > 1):
            offer(piece, torch.cat(world.gather(piece), 1))


def _block_rows(job: Job, blocks: tuple[int, int]) -> float:
    return sum(len(rows) / count for rows, count in zip(job.rows, blocks, strict=True))


def _work(method: Method, state: State, files: StateFiles | None, world: World, progress: bool) -> None:
    left = (~state.done).nonzero()[:, 0].tolist()
    ours, before = left[world.rank :: world.size], 1 - len(left) / len(state.done)
    if before and progress and world.leads:
        console.print(f"Resuming a search that is {before:.0%} done.")
    with progress_bar(progress and world.leads) as bar:
        line = bar.add_task("searching, %", total=100, completed=int(100 * before))
        for count, task in enumerate(ours):
            for share in method.run(state.blocks, task):
                bar.update(line, completed=100 * (before + (1 - before) * (count + share) / len(ours)))
            state.done[task] = True
            if files:
                (files.save if task == ours[-1] else files.save_if_due)(state)
