"""Prepared data: a vocabulary and token arrays, which are memory-mapped. docs/formats.md has the layout."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from mnmt import storage
from mnmt.data.vocabulary import Vocabulary
from mnmt.errors import MnmtError
from mnmt.settings import Settings, validate

MANIFEST = "data.json"
Integers = NDArray[np.int64]


class Shard(Settings):
    """One bitext. Its files are NAME.tokens and NAME.offsets."""

    name: str
    split: Literal["train", "valid"]
    first: str
    second: str
    both_ways: bool
    pairs: int
    empty: int
    too_long: int
    sha256: list[str]  # of the text files


class Manifest(Settings):
    settings: dict[str, Any]
    token_type: Literal["<u2", "<u4"]
    shards: list[Shard]


@dataclasses.dataclass(frozen=True)
class Stream:
    """A shard read in one direction. Sentence 2i of it is pair i's first side, and 2i + 1 its second."""

    source: str
    target: str
    tag: int
    tokens: NDArray[Any]
    offsets: Integers
    source_side: int

    def __len__(self) -> int:
        return len(self.offsets) // 2

    def lengths(self, pairs: Integers) -> tuple[Integers, Integers]:
        start, middle, end = (self.offsets[2 * pairs + i] for i in range(3))
        return (end - middle, middle - start) if self.source_side else (middle - start, end - middle)

    def pair(self, index: int) -> tuple[NDArray[Any], NDArray[Any]]:
        start, middle, end = self.offsets[2 * index : 2 * index + 3]
        first, second = self.tokens[start:middle], self.tokens[middle:end]
        return (second, first) if self.source_side else (first, second)


class PreparedData:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = validate(Manifest, storage.read_json(folder / MANIFEST, "data"), folder / MANIFEST)
        self.vocabulary = Vocabulary.load(folder)

    def streams(self, split: str) -> list[Stream]:
        streams = []
        for shard in self.manifest.shards:
            if shard.split == split:
                offsets = self._map(f"{shard.name}.offsets", "<i8", 2 * shard.pairs + 1)
                tokens = self._map(f"{shard.name}.tokens", self.manifest.token_type, int(offsets[-1]))
                ways = [(shard.first, shard.second), (shard.second, shard.first)][: 1 + shard.both_ways]
                streams += [
                    Stream(x, y, self.vocabulary.tag(y), tokens, offsets, side) for side, (x, y) in enumerate(ways)
                ]
        return streams

    def _map(self, name: str, dtype: str, count: int) -> NDArray[Any]:
        path = self.folder / name
        if path.stat().st_size != count * np.dtype(dtype).itemsize:
            raise MnmtError(
                f"{path} is damaged: it should hold {count} numbers. Remove {self.folder} and prepare again."
            )
        return np.asarray(np.memmap(path, dtype, "r"))  # the plain view is much quicker to slice
