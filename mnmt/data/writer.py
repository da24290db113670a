"""Encodes sentences and writes them as the shards of prepared data, a block at a time."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from mnmt.data import cleaning, new_pieces
from mnmt.data.blocks import BLOCK, BLOCK_SIZE, blocks
from mnmt.data.cleaning import Judged
from mnmt.data.corpus import DataSettings
from mnmt.data.formats.layout import Row
from mnmt.data.prepared import Shard, TextShard
from mnmt.data.sources import Bitext, Text, name_files
from mnmt.data.text import digest
from mnmt.data.vocabulary import EOS, Vocabulary
from mnmt.support.errors import MnmtError
from mnmt.support.terminal import console

_Split = Literal["train", "valid"]
Pieces = list[int]


def held_out(count: int) -> int:
    """How many of `count` examples validate, where no file is given for that."""
    one_per_cent = (count + 99) // 100  # rounded up
    return min(one_per_cent, 1000)


@dataclasses.dataclass
class _Dropped:
    """How many pairs, or lone sentences, were left out of a shard."""

    empty: int = 0
    too_long: int = 0
    unknown: int = 0  # they would have had <unk>
    lacking: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # what it stood for
    cleaned: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


class Writer:
    """Writes shards into a folder. `advance` is told how many more rows are encoded."""

    def __init__(
        self, folder: Path, vocabulary: Vocabulary, settings: DataSettings, advance: Callable[[int], None]
    ) -> None:
        self.folder = folder
        self.vocabulary = vocabulary
        self.limit = settings.max_length  # the most pieces in a sentence, or in an example
        self.max_ratio = settings.clean.max_ratio
        self.advance = advance
        self.token_type: Literal["<u2", "<u4"] = "<u2" if len(vocabulary) <= 1 << 16 else "<u4"
        self.shards: list[Shard] = []
        self.text_shards: list[TextShard] = []

    def add_bitext(self, split: _Split, bitext: Bitext, files: Sequence[Judged]) -> None:
        """Writes the pairs of a bitext's `files`, and adds their entry to `shards`."""
        if not (bitext.both_ways and self.vocabulary.splits_targets_apart):
            self._add_pairs(split, bitext, files)
            return
        # A sentence has other pieces as a source than as a target, so each direction needs a shard.
        one_way = dataclasses.replace(bitext, both_ways=False)
        self._add_pairs(split, one_way, files)
        way_back = dataclasses.replace(one_way, first=bitext.second, second=bitext.first)
        self._add_pairs(split, way_back, files, is_way_back=True)

    def _add_pairs(self, split: _Split, bitext: Bitext, files: Sequence[Judged], is_way_back: bool = False) -> None:
        """On the way back each row is reversed, and the files' digests are left to the shard before."""
        pair = f"{bitext.first}-{bitext.second}"
        name = f"{self._number}.{split}.{pair}"
        dropped = _Dropped()
        max_ratio = self.max_ratio if split == "train" else None
        pairs = self._kept(files, dropped, max_ratio=max_ratio, reverse=is_way_back)
        count = self._write(name, itertools.chain.from_iterable(pairs)) // 2
        self._report(f"{split} {pair}", bitext.paths, f"{count} pairs kept", dropped, enough=count > 0)
        shard = Shard(
            name=name,
            split=split,
            first=bitext.first,
            second=bitext.second,
            both_ways=bitext.both_ways,
            pairs=count,
            empty=dropped.empty,
            too_long=dropped.too_long,
            unknown=dropped.unknown,
            sha256=[] if is_way_back else [digest(path) for path in bitext.paths],
            corpus=bitext.name,
            weight=bitext.weight,
            cleaned=dropped.cleaned,
        )
        if not is_way_back:
            _warn_of_copies(files, shard.sha256)
        self.shards.append(shard)

    def add_text(self, text: Text, files: Sequence[Judged]) -> None:
        """Writes the sentences of a text's `files` as examples, and adds their entry to `text_shards`."""
        name = f"{self._number}.monolingual.{text.language}"
        dropped = _Dropped()
        sentences = (row[0] for row in self._kept(files, dropped, max_ratio=None))
        count = self._write(name, self._join(sentences, text.join))
        kept = f"{count} examples"
        if count < 2:
            kept += " (two are needed, one of them to validate)"
        self._report(f"monolingual {text.language}", text.paths, kept, dropped, enough=count > 1)
        first, *others = map(digest, text.paths)
        shard = TextShard(
            name=name,
            language=text.language,
            examples=count,
            held_out=held_out(count),
            sha256=[first, *others] if others else first,
            empty=dropped.empty,
            too_long=dropped.too_long,
            unknown=dropped.unknown,
            corpus=text.name,
            weight=text.weight,
            cleaned=dropped.cleaned,
        )
        _warn_of_copies(files, shard.digests)
        self.text_shards.append(shard)

    @property
    def _number(self) -> int:
        """The next shard's."""
        return len(self.shards) + len(self.text_shards)

    def _kept(
        self, files: Sequence[Judged], dropped: _Dropped, max_ratio: float | None, reverse: bool = False
    ) -> Iterator[list[Pieces]]:
        """The pieces of each pair, or lone sentence, that is kept. The others are counted."""
        for judged in files:
            left_out = judged.left_out()
            for text, row in self._encode((row[::-1] for row in judged) if reverse else judged):
                shortest = min(map(len, row))
                longest = max(map(len, row))
                if not shortest:
                    dropped.empty += 1
                elif longest > self.limit:
                    dropped.too_long += 1
                elif max_ratio is not None and longest > max_ratio * shortest:
                    left_out["max_ratio"] += 1
                elif any(self.vocabulary.unk in pieces for pieces in row):
                    dropped.unknown += 1
                    for place, sentence in enumerate(text, 1):
                        is_target = place == len(text)
                        dropped.lacking.update(new_pieces.unknown_in([sentence], self.vocabulary, is_target))
                else:
                    yield row
            if not reverse:
                cleaning.report(judged, left_out)
            dropped.cleaned.update(left_out)

    def _encode(self, rows: Iterable[Row]) -> Iterator[tuple[Row, list[Pieces]]]:
        """Each row, with its pieces. A row's last sentence is a target."""
        for block in blocks(rows):
            columns = list(zip(*block, strict=True))
            encoded = [self.vocabulary.encode(column, target=column is columns[-1]) for column in columns]
            yield from zip(block, map(list, zip(*encoded, strict=True)), strict=True)
            self.advance(len(block))

    def _join(self, sentences: Iterable[Pieces], most: int | None) -> Iterator[Pieces]:
        """Consecutive sentences, as many as fit, with `</s>` between them."""
        example: Pieces = []
        count = 0
        for sentence in sentences:
            if count and (count == most or len(example) + 1 + len(sentence) > self.limit):
                yield example
                count = 0
            example = [*example, EOS, *sentence] if count else sentence
            count += 1
        if count:
            yield example

    def _write(self, name: str, sentences: Iterator[Pieces]) -> int:
        """Writes NAME.tokens and NAME.offsets, and returns the number of sentences."""
        stem = self.folder / name
        count = 0
        end = 0  # tokens written so far
        at_once = BLOCK_SIZE // self.limit
        with Path(f"{stem}.tokens").open("wb") as tokens, Path(f"{stem}.offsets").open("wb") as offsets:
            offsets.write(np.zeros(1, "<i8").tobytes())
            while block := list(itertools.islice(sentences, min(at_once, BLOCK))):
                lengths = np.fromiter(map(len, block), "<i8")
                tokens.write(np.fromiter(itertools.chain.from_iterable(block), self.token_type).tobytes())
                offsets.write((end + lengths.cumsum()).tobytes())
                count += len(block)
                end += int(lengths.sum())
        return count

    def _report(self, what: str, paths: Sequence[Path], kept: str, dropped: _Dropped, enough: bool) -> None:
        summary = f"{kept}, {dropped.empty} dropped as empty, {dropped.too_long} as too long"
        if dropped.cleaned:
            summary += f", {dropped.cleaned.total()} by data.clean"
        if dropped.unknown:
            lacking = new_pieces.listed(dropped.lacking)
            summary += f", {dropped.unknown} for what the vocabulary lacks and this run cannot learn ({lacking})"
        if not enough:
            raise MnmtError(f"{name_files(paths)}: {summary} (data.max_length = {self.limit})")
        console.print(f"{what}: {summary}")


def _warn_of_copies(files: Sequence[Judged], digests: Sequence[str]) -> None:
    """A wildcard also matches a download that was unpacked twice, or a file beside its own compressed copy."""
    each = len(digests) // len(files)  # files in a shard
    firsts: dict[tuple[str, ...], Judged] = {}
    for i, judged in enumerate(files):
        first = firsts.setdefault(tuple(digests[i * each : (i + 1) * each]), judged)
        if first is not judged and judged.rows:
            console.print(f"warning: {judged.shard.paths[0]} has the same text as {first.shard.paths[0]}")
