"""How far a search has come, and the files that let it go on from there."""

import dataclasses
import time
from pathlib import Path

import torch
from torch import Tensor

from mnmt import storage
from mnmt.errors import MnmtError
from mnmt_kernels.mining.keys import offer

SAVE_SECONDS = 60.0
_MERGE_KEYS = 1 << 20


@dataclasses.dataclass(frozen=True)
class State:
    blocks: tuple[int, int]
    done: Tensor  # a flag for each task
    best: tuple[Tensor, Tensor]


class StateFiles:
    """One file for each process, named after the job, so that many jobs can share a folder."""

    def __init__(self, folder: Path, fingerprint: str, rank: int) -> None:
        self.folder, self._name, self._rank = folder, fingerprint[:32], rank
        self._due = time.monotonic() + SAVE_SECONDS

    def load(self, best: tuple[Tensor, Tensor]) -> State | None:
        """Merges what all processes stored, however many there were, into `best` and into this process's file."""
        state, paths = None, sorted(self.folder.glob(f"{self._name}.*.safetensors"))
        for path in paths:
            x_blocks, y_blocks = storage.unstamp("search", storage.read_header(path), path)["blocks"]
            stored = storage.read_tensors(path)
            if [stored[name].shape for name in "xy"] != [keys.shape for keys in best]:
                raise MnmtError(f"{path} is damaged; remove it")
            for keys, name in zip(best, "xy", strict=True):
                for ours, theirs in zip(in_pieces(keys), in_pieces(stored[name]), strict=True):
                    offer(ours, theirs)
            state = state or State((x_blocks, y_blocks), torch.zeros_like(stored["done"]), best)
            if state.blocks == (x_blocks, y_blocks):  # another cut's keys are still true, but its flags mean nothing
                state.done.logical_or_(stored["done"])
        if state and paths != [self._path]:
            self.save(state)
            for path in set(paths) - {self._path}:
                path.unlink()
        return state

    def save(self, state: State) -> None:
        start = time.monotonic()
        tensors = {"x": state.best[0], "y": state.best[1], "done": state.done}
        storage.write_tensors(self._path, tensors, storage.stamp("search", {"blocks": state.blocks}))
        self._due = time.monotonic() + max(SAVE_SECONDS, 20 * (time.monotonic() - start))

    def save_if_due(self, state: State) -> None:
        if time.monotonic() >= self._due:
            self.save(state)

    @property
    def _path(self) -> Path:
        return self.folder / f"{self._name}.{self._rank}.safetensors"


def in_pieces(keys: Tensor) -> tuple[Tensor, ...]:
    """Views that are small enough to merge."""
    return keys.split(_MERGE_KEYS // keys.shape[1])
