"""Prepared data: a vocabulary and token arrays, which are memory-mapped. docs/formats.md has the layout."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from mnmt.data.vocabulary import Vocabulary
from mnmt.support import storage
from mnmt.support.errors import MnmtError
from mnmt.support.settings import Settings, validate

MANIFEST = "data.json"
Integers = NDArray[np.int64]
_BLOCK = 2**20  # offsets that are read at once


class _AnyShard(Settings):
    """What a bitext's entry and a monolingual text's both have. The files are NAME.tokens and NAME.offsets."""

    name: str
    corpus: str | None = None  # the name that the recipe gives it
    weight: float = 1.0
    cleaned: dict[str, int] = {}  # how many rows each key of data.clean left out
    unknown: int = 0  # how many rows were left out for a character that has no piece


class Shard(_AnyShard):
    """One bitext."""

    split: Literal["train", "valid"]
    first: str
    second: str
    both_ways: bool
    pairs: int
    empty: int
    too_long: int
    sha256: list[str]  # of the text files. Empty: it is the shard before, the other way round


class TextShard(_AnyShard):
    """One monolingual text, as examples of one or more sentences."""

    language: str
    examples: int
    held_out: int  # the last examples, which are for validation
    empty: int
    too_long: int
    sha256: str | list[str]  # of its text file, or of each if there are several

    @property
    def digests(self) -> list[str]:
        """`sha256`, always as a list."""
        return [self.sha256] if isinstance(self.sha256, str) else self.sha256


_S = TypeVar("_S", bound=_AnyShard)


class Manifest(Settings):
    """The content of data.json: the settings that the data was prepared with, and its shards."""

    settings: dict[str, Any]
    token_type: Literal["<u2", "<u4"]
    shards: list[Shard]
    monolingual: list[TextShard] = []
    added_pieces: int = 0  # that the given vocabulary gained, beyond those of its new languages
    test_sha256: list[str] | None = None  # of the test files that were checked for overlap. None: it is not known


@dataclasses.dataclass(frozen=True)
class Stream:
    """A shard read in one direction. Sentence 2i of it is pair i's first side, and 2i + 1 its second."""

    source: str
    target: str
    tokens: NDArray[Any]
    offsets: Integers  # [sentences + 1]: sentence i is tokens[offsets[i] : offsets[i + 1]]
    source_side: int = 0  # 0 if the first side is the source, and 1 if the second is
    weight: float = 1.0  # multiplies its share of the batches

    def __len__(self) -> int:
        return len(self.offsets) // 2

    @property
    def direction(self) -> str:
        """Such as en-de. Monolingual text is de-de."""
        return f"{self.source}-{self.target}"

    def longest(self) -> int:
        """The length of its longest sentence."""
        blocks = (self.offsets[start : start + _BLOCK + 1] for start in range(0, len(self.offsets) - 1, _BLOCK))
        return max((int(np.diff(block).max()) for block in blocks), default=0)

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

    def streams(self, split: str, corpora: Collection[str] = ()) -> list[Stream]:
        """A stream for each direction of each bitext in the split, which is "train" or "valid".

        If `corpora` has the names of any of the split's corpora, only those are taken.
        """
        streams = []
        for shard in _chosen([shard for shard in self.manifest.shards if shard.split == split], corpora):
            tokens, offsets = self._arrays(shard.name, 2 * shard.pairs)
            streams.append(Stream(shard.first, shard.second, tokens, offsets, source_side=0, weight=shard.weight))
            if shard.both_ways:
                streams.append(Stream(shard.second, shard.first, tokens, offsets, source_side=1, weight=shard.weight))
        return streams

    def text_streams(self, split: str, corpora: Collection[str] = ()) -> list[Stream]:
        """Like `streams`, for each monolingual text: its examples for "train", or else its held-out ones."""
        streams: list[Stream] = []
        for shard in _chosen(self.manifest.monolingual, corpora):
            tokens, offsets = self._arrays(shard.name, shard.examples)
            cut = shard.examples - shard.held_out
            own = offsets[: cut + 1] if split == "train" else offsets[cut:]
            streams.append(TextStream(shard.language, shard.language, tokens, own, weight=shard.weight))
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


def _chosen(shards: list[_S], corpora: Collection[str]) -> list[_S]:
    return [shard for shard in shards if shard.corpus in corpora] or shards
