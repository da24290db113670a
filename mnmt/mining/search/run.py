"""Runs a search: leaves out the unusable rows, deals the tasks to the processes, and merges what they find."""

import contextlib
import dataclasses
import hashlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from mnmt.mining.options import Options
from mnmt.mining.search.approximate import FEWEST_ROWS, Indexed
from mnmt.mining.search.exact import Exact
from mnmt.mining.search.job import Job, Method, X, Y
from mnmt.mining.search.state import State, StateFiles, in_pieces
from mnmt.mining.vectors.limits import MAX_K, check_count
from mnmt.mining.vectors.rows import Rows
from mnmt.support import storage
from mnmt.support.devices import choose_device
from mnmt.support.errors import MnmtError
from mnmt.support.terminal import console, progress_bar
from mnmt.support.world import World, join
from mnmt_kernels.mining.keys import NO_KEY, offer

_CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class Found:
    """A finished search."""

    job: Job  # its keys count usable rows only
    usable: tuple[Tensor, Tensor]  # those rows' indices in x and y, ascending


def search(x: Rows, y: Rows, k: int, options: Options) -> Found:
    """Finds each usable row's k nearest on the other side. Every process gets the whole result."""
    check_count("k", k, MAX_K)
    if x.dim != y.dim:
        raise MnmtError(f"the two sides have {x.dim} and {y.dim} dimensions; they must come from one encoder")
    device = _device(x, y, options)
    with join(device) if options.distributed else contextlib.nullcontext(World(choose_device(device))) as world:
        with world.together():
            digest = hashlib.sha256(_describe(x, y, k, options).encode())
            # Hashing the rows takes time, and is needed only to name a stored search or to compare processes.
            hashes_rows = options.resume is not None or world.size > 1
            rows_digest = digest if hashes_rows else None
            x_usable = _survey(x, options, rows_digest)
            y_usable = _survey(y, options, rows_digest)
        _check_same_input(world, digest.digest())

        x_left_out = len(x) - len(x_usable)
        y_left_out = len(y) - len(y_usable)
        if world.leads and (x_left_out or y_left_out):
            message = f"left out {x_left_out} source and {y_left_out} target rows that are zero or not finite"
            warnings.warn(message, stacklevel=4)
        if x_left_out:
            x = x.select(x_usable)
        if y_left_out:
            y = y.select(y_usable)

        x_best = torch.full((len(x), k), NO_KEY)
        y_best = torch.full((len(y), k), NO_KEY)
        job = Job(rows=(x, y), best=(x_best, y_best), device=world.device, budget=options.memory_budget)
        if len(x) and len(y):
            with torch.autocast(world.device.type, enabled=False):
                _run(job, options, world, digest.hexdigest())
    return Found(job, usable=(x_usable, y_usable))


def _device(x: Rows, y: Rows, options: Options) -> str:
    """The device that was asked for. Under "auto", a side that is already on a GPU decides."""
    if options.device == "auto":
        for rows in (x, y):
            if isinstance(rows.matrix, Tensor) and rows.matrix.is_cuda:
                return str(rows.matrix.device)
    return str(options.device)


def _check_same_input(world: World, fingerprint: bytes) -> None:
    fingerprints = world.gather(torch.tensor(list(fingerprint)))
    if not all(each.equal(fingerprints[0]) for each in fingerprints):
        raise MnmtError("the processes were given different embeddings or options; each needs all of both sides")


def _describe(x: Rows, y: Rows, k: int, options: Options) -> str:
    """With the rows, this names a stored search. So it is part of that format."""
    index = options.approximate
    method = f"{index.lists} {index.probes} {index.candidates} {index.code_bytes}" if index else "exact"
    return f"{len(x)} {len(y)} {x.dim} {k} {method}"


def _survey(rows: Rows, options: Options, digest: "hashlib._Hash | None") -> Tensor:
    """The indices of the rows that have a direction. All the rows are fed to `digest`, if there is one."""
    device = rows.matrix.device if isinstance(rows.matrix, Tensor) else _CPU
    flags = torch.empty(len(rows), dtype=torch.bool, device=device)
    done = 0
    for piece in rows.pieces(device, options.memory_budget // 4):
        peak = torch.maximum(piece.amax(1), -piece.amin(1))
        flags[done : done + len(piece)] = (peak > 0) & (peak < torch.inf)
        done += len(piece)
        if digest:
            digest.update(piece.cpu().numpy().data)
    return flags.nonzero()[:, 0].cpu()


def _run(job: Job, options: Options, world: World, fingerprint: str) -> None:
    """Fills `job.best`, going on from a stored search if there is one."""
    files = None if options.resume is None else StateFiles(Path(options.resume), fingerprint, world.rank)
    with contextlib.ExitStack() as stack:
        with world.together():
            method = _choose_method(job, options)
            blocks = method.plan(world.size)
            stored = None
            if files and world.leads:
                stack.enter_context(storage.exclusively(files.folder))
                stored = files.load(job.best)
        if stored and _outgrows_budget(job, method, stored):
            console.print("The stored search has blocks too large for this memory budget, so it starts again.")
            stored = None
        state = _agree_on_state(job, method, world, planned=blocks, stored=stored)
        with world.together():
            _work(method, state, files, world, progress=options.progress)
        if world.size > 1:
            _merge_processes(job, world)


def _choose_method(job: Job, options: Options) -> Method:
    if options.approximate and all(len(rows) >= FEWEST_ROWS for rows in job.rows):
        return Indexed(job, options.approximate, folder=None if options.resume is None else Path(options.resume))
    return Exact(job)


def _outgrows_budget(job: Job, method: Method, stored: State) -> bool:
    """Whether a stored search has tasks left, with blocks larger than this budget allows."""
    if stored.done.all():
        return False
    return _block_rows(job, stored.blocks) > _block_rows(job, method.plan(1))


def _block_rows(job: Job, blocks: tuple[int, int]) -> float:
    """The mean number of rows in a block of x and a block of y together."""
    return len(job.rows[X]) / blocks[X] + len(job.rows[Y]) / blocks[Y]


def _agree_on_state(job: Job, method: Method, world: World, *, planned: tuple[int, int], stored: State | None) -> State:
    """Every process takes the first process's cut and finished tasks: its stored ones, or else a new plan."""
    own_blocks = stored.blocks if stored else planned
    x_blocks, y_blocks = world.gather(torch.tensor(own_blocks))[0].tolist()
    blocks = (x_blocks, y_blocks)
    own_done = stored.done if stored else torch.zeros(method.tasks(blocks), dtype=torch.bool)
    return State(blocks=blocks, done=world.gather(own_done)[0], best=job.best)


def _work(method: Method, state: State, files: StateFiles | None, world: World, *, progress: bool) -> None:
    """Runs this process's share of the tasks that are left."""
    left = (~state.done).nonzero()[:, 0].tolist()
    ours = left[world.rank :: world.size]
    done_before = 1 - len(left) / len(state.done)
    shows_progress = progress and world.leads
    if shows_progress and done_before > 0:
        console.print(f"Resuming a search that is {done_before:.0%} done.")
    with progress_bar(shows_progress) as bar, _saved_if_stopped(state, files):
        line = bar.add_task("searching, %", total=100, completed=int(100 * done_before))
        for finished, task in enumerate(ours):
            for share in method.run(state.blocks, task):
                done_since = (1 - done_before) * (finished + share) / len(ours)
                bar.update(line, completed=100 * (done_before + done_since))
            state.done[task] = True
            if files is None:
                continue
            if task == ours[-1]:
                files.save(state)
            else:
                files.save_if_due(state)


@contextlib.contextmanager
def _saved_if_stopped(state: State, files: StateFiles | None) -> Iterator[None]:
    """Ctrl-C or SIGTERM then costs one task at most. What that task has found so far is true, so it may stay."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if files:
            files.save(state)
        raise


def _merge_processes(job: Job, world: World) -> None:
    """Leaves every process with the best keys that any of them found."""
    for keys in job.best:
        for piece in in_pieces(keys):
            offer(piece, torch.cat(world.gather(piece), dim=1))
