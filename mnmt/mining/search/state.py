"""How far a search has come, and the files that let it go on from there."""

import dataclasses
import time
from pathlib import Path

import torch
from torch import Tensor

from mnmt.mining.search.job import X, Y
from mnmt.support import storage
from mnmt.support.errors import MnmtError
from mnmt_kernels.mining.keys import offer

SAVE_SECONDS = 60.0
_MERGE_KEYS = 1 << 20


@dataclasses.dataclass(frozen=True)
class State:
    """A search's cut, its finished tasks, and what they found."""

    blocks: tuple[int, int]  # into how many x and y are cut
    done: Tensor  # a flag for each task
    best: tuple[Tensor, Tensor]  # the [rows, k] keys of x and y


class StateFiles:
    """One file for each process, named after the job, so that many jobs can share a folder."""

    def __init__(self, folder: Path, fingerprint: str, rank: int) -> None:
        self.folder = folder
        self._name = fingerprint[:32]
        self._rank = rank
        self._due = time.monotonic() + SAVE_SECONDS

    def load(self, best: tuple[Tensor, Tensor]) -> State | None:
        """Merges what all processes stored, however many there were, into `best` and into this process's file."""
        paths = sorted(self.folder.glob(f"{self._name}.*.safetensors"))
        state = None
        for path in paths:
            header = storage.unstamp("search", storage.read_header(path), path)
            x_blocks, y_blocks = header["blocks"]
            blocks = (x_blocks, y_blocks)
            stored = storage.read_tensors(path)
            if (stored["x"].shape, stored["y"].shape) != (best[X].shape, best[Y].shape):
                raise MnmtError(f"{path} is damaged; remove it")
            _merge(best[X], stored["x"])
            _merge(best[Y], stored["y"])
            if state is None:
                state = State(blocks=blocks, done=torch.zeros_like(stored["done"]), best=best)
            if state.blocks == blocks:  # another cut's keys are still true, but its flags mean nothing
                state.done.logical_or_(stored["done"])
        if state and paths != [self._path]:
            self.save(state)
            for path in set(paths) - {self._path}:
                path.unlink()
        return state

    def save(self, state: State) -> None:
        """Writes this process's file, and puts off the next save so that saving takes about 5% of the time at most."""
        start = time.monotonic()
        tensors = {"x": state.best[X], "y": state.best[Y], "done": state.done}
        storage.write_tensors(self._path, tensors, storage.stamp("search", {"blocks": state.blocks}))
        took = time.monotonic() - start
        self._due = time.monotonic() + max(SAVE_SECONDS, 20 * took)

    def save_if_due(self, state: State) -> None:
        """Saves, unless the last save was too recent."""
        if time.monotonic() >= self._due:
            self.save(state)

    @property
    def _path(self) -> Path:
        return self.folder / f"{self._name}.{self._rank}.safetensors"


def in_pieces(keys: Tensor) -> tuple[Tensor, ...]:
    """Views that are small enough to merge."""
    return keys.split(_MERGE_KEYS // keys.shape[1])


def _merge(best: Tensor, stored: Tensor) -> None:
    for ours, theirs in zip(in_pieces(best), in_pieces(stored), strict=True):
        offer(ours, theirs)
