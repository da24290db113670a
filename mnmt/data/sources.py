"""The files of one pair or one language, which read as their sentences."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, cast

from mnmt.data.formats.aligned import pair_up
from mnmt.data.formats.delimited import read_tsv
from mnmt.data.formats.layout import Layout, Row
from mnmt.data.formats.reader import read_rows, read_sentences
from mnmt.support.errors import MnmtError

FileKey = Literal["files", "file", "tsv"]


@dataclasses.dataclass(frozen=True)
class Bitext:
    """One language pair of a corpus. Iterating over it reads its pairs of sentences, from all of its shards."""

    first: str
    second: str
    paths: tuple[Path, ...]  # with `files`, each shard's two in turn
    both_ways: bool
    name: str | None = None  # its corpus's
    weight: float = 1.0
    key: FileKey | None = None  # the one that named its files. None: "tsv" for one file, and "files" for two
    layout: Layout = Layout()  # noqa: RUF009, since it is frozen
    part: str = "1/1"  # of each shard

    def __iter__(self) -> Iterator[tuple[str, str]]:
        for shard in self.shards():
            yield from cast("Iterator[tuple[str, str]]", shard.rows())

    @property
    def languages(self) -> tuple[str, ...]:
        """Those of a row's sentences."""
        return self.first, self.second

    def shards(self) -> list["Bitext"]:
        """A bitext for each file, or for each two aligned files."""
        step = 2 if self._is_aligned else 1
        starts = range(0, len(self.paths), step)
        return [dataclasses.replace(self, paths=self.paths[start : start + step]) for start in starts]

    def rows(self) -> Iterator[Row]:
        """The pairs of a bitext that is one shard."""
        which, of = map(int, self.part.split("/"))
        return itertools.islice(self._every_row(), which - 1, None, of)

    def _every_row(self) -> Iterator[Row]:
        if self._is_aligned:
            columns = self.layout.columns or (None, None)
            firsts, seconds = map(read_sentences, self.paths, self.languages, columns)
            return pair_up(firsts, seconds, self.paths)
        (path,) = self.paths
        read = read_rows if self.key == "file" else read_tsv
        return read(path, self.languages, self.layout)

    @property
    def _is_aligned(self) -> bool:
        return self.key == "files" or (self.key is None and len(self.paths) == 2)


@dataclasses.dataclass(frozen=True)
class Text:
    """One language of a monolingual corpus. Iterating over it reads its sentences, from all of its shards."""

    language: str
    paths: tuple[Path, ...]
    join: int | None
    column: str | int | None = None
    name: str | None = None  # its corpus's
    weight: float = 1.0

    def __iter__(self) -> Iterator[str]:
        for path in self.paths:
            yield from read_sentences(path, self.language, self.column)

    @property
    def path(self) -> Path:
        """Its first file."""
        return self.paths[0]

    @property
    def languages(self) -> tuple[str, ...]:
        """That of a row's one sentence."""
        return (self.language,)

    def shards(self) -> list["Text"]:
        """A text for each file."""
        return [dataclasses.replace(self, paths=(path,)) for path in self.paths]

    def rows(self) -> Iterator[Row]:
        """Each sentence as a row of its own."""
        return zip(self)


def require_files(paths: Sequence[Path]) -> None:
    """Raises an error that names the first few missing files, if any are missing."""
    if missing := [str(path) for path in dict.fromkeys(paths) if not path.is_file()]:
        raise MnmtError(
            f"there is no {', '.join(missing[:4])}. Give the text's folder with --data, and unpack any tar archive."
        )


def name_files(paths: Sequence[Path]) -> str:
    """For a message."""
    if len(paths) > 2:
        return f"{paths[0]} and {len(paths) - 1} more files"
    return " and ".join(map(str, paths))
