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


class TextShard(Settings):
    """One monolingual file, as examples of one or more sentences. Its files are NAME.tokens and NAME.offsets."""

    name: str
    language: str
    examples: int
    held_out: int  # the last examples, which are for validation
    empty: int
    too_long: int
    sha256: str


class Manifest(Settings):
    """The content of data.json: the settings that the data was prepared with, and its shards."""

    settings: dict[str, Any]
    token_type: Literal["<u2", "<u4"]
    shards: list[Shard]
    monolingual: list[TextShard] = []


@dataclasses.dataclass(frozen=True)
class Stream:
    """A shard read in one direction. Sentence 2i of it is pair i's first side, and 2i + 1 its second."""

    source: str
    target: str
    tokens: NDArray[Any]
    offsets: Integers  # [sentences + 1]: sentence i is tokens[offsets[i] : offsets[i + 1]]
    source_side: int = 0  # 0 if the first side is the source, and 1 if the second is

    def __len__(self) -> int:
        return len(self.offsets) // 2

    def lengths(self, pairs: Integers) -> tuple[Integers, Integers]:
        """The source lengths and the target lengths of these pairs, without tags or `</s>`."""
        start = self.offsets[2 * pairs]
        middle = self.offsets[2 * pairs + 1]
        end = self.offsets[2 * pairs + 2]
        first = middle - start
        second = end - middle
        return (second, first) if self.source_side else (first, second)

    def pair(self, index: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """The source tokens and the target tokens of one pair."""
        start, middle, end = self.offsets[2 * index : 2 * index + 3]
        first = self.tokens[start:middle]
        second = self.tokens[middle:end]
        return (second, first) if self.source_side else (first, second)


class TextStream(Stream):
    """Monolingual examples. Each is its own source, until noise is added."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def lengths(self, pairs: Integers) -> tuple[Integers, Integers]:
        """The lengths of these examples, once as sources and once as targets."""
        lengths = self.offsets[pairs + 1] - self.offsets[pairs]
        return lengths, lengths

    def pair(self, index: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """The tokens of one example, once as the source and once as the target."""
        example = self.tokens[self.offsets[index] : self.offsets[index + 1]]
        return example, example


class PreparedData:
    """A folder that `prepare_data` wrote, opened for reading."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = validate(Manifest, storage.read_json(folder / MANIFEST, "data"), folder / MANIFEST)
        self.vocabulary = Vocabulary.load(folder)

    def streams(self, split: str) -> list[Stream]:
        """A stream for each direction of each bitext in the split, which is "train" or "valid"."""
        streams = []
        for shard in self.manifest.shards:
            if shard.split == split:
                tokens, offsets = self._arrays(shard.name, 2 * shard.pairs)
                streams.append(Stream(shard.first, shard.second, tokens, offsets, source_side=0))
                if shard.both_ways:
                    streams.append(Stream(shard.second, shard.first, tokens, offsets, source_side=1))
        return streams

    def text_streams(self, split: str) -> list[Stream]:
        """A stream for each monolingual file: its examples for "train", or else its held-out ones."""
        streams: list[Stream] = []
        for shard in self.manifest.monolingual:
            tokens, offsets = self._arrays(shard.name, shard.examples)
            cut = shard.examples - shard.held_out
            own = offsets[: cut + 1] if split == "train" else offsets[cut:]
            streams.append(TextStream(shard.language, shard.language, tokens, own))
        return streams

    def _arrays(self, name: str, sentences: int) -> tuple[NDArray[Any], Integers]:
        offsets = self._map(f"{name}.offsets", "<i8", sentences + 1)
        tokens = self._map(f"{name}.tokens", self.manifest.token_type, int(offsets[-1]))
        return tokens, offsets

    def _map(self, name: str, dtype: str, count: int) -> NDArray[Any]:
        path = self.folder / name
        if path.stat().st_size != count * np.dtype(dtype).itemsize:
            raise MnmtError(
                f"{path} is damaged: it should hold {count} numbers. Remove {self.folder} and prepare again."
            )
        return np.asarray(np.memmap(path, dtype, "r"))  # the plain view is much quicker to slice
