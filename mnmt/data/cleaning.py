"""Decides which training sentences to leave out, for the trainer and for CRISS.

A file is judged in one pass, which leaves a verdict and a hash for each row. Both are kept on the disk, so memory does
not grow with the corpus.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import hashlib
import itertools
import tempfile
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from mnmt.data.corpus import CleanSettings
from mnmt.data.formats.layout import Row
from mnmt.data.languages import is_clearly_not, is_identifiable
from mnmt.data.sources import Bitext, Text, name_files
from mnmt.support.terminal import console

# For str.translate: deletes punctuation (P), spaces (Z) and control characters (C).
_IGNORED = dict.fromkeys(code for code in range(1 << 16) if unicodedata.category(chr(code))[0] in "PZC")
_IGNORED_ASCII = bytes(code for code in _IGNORED if code < 128)
_HASHES = 1 << 24  # the most that are sorted at once, which takes about 0.7 GB
_CHUNK = 1 << 20  # rows read at once
_NO_HASH = bytes(8)


class _Verdict(enum.IntEnum):
    """Each but the first is a key of `CleanSettings`."""

    KEPT = 0
    OVERLAP = 1
    COPIES = 2
    WRONG_LANGUAGE = 3
    DUPLICATES = 4


#: For the log, by the key of `CleanSettings` that asks for it.
_REASONS = {
    "overlap": "with validation or test text",
    "copies": "as untranslated copies",
    "wrong_language": "in the wrong language",
    "duplicates": "as duplicates",
    "max_ratio": "for their length ratio",
}


@dataclasses.dataclass(frozen=True)
class Judged:
    """One shard of a corpus. Iterating over it reads the rows that stay. Blank rows do, for their reader to count."""

    shard: Bitext | Text
    verdicts: Path  # a byte for each row

    def __len__(self) -> int:
        return self._counts[_Verdict.KEPT]

    def __iter__(self) -> Iterator[Row]:
        return itertools.compress(self.shard.rows(), self.stays())

    def stays(self) -> Iterator[bool]:
        """For each row of the shard, whether it stays."""
        return (verdict == _Verdict.KEPT for block in self._blocks() for verdict in block)

    @property
    def rows(self) -> int:
        """How many the shard has, kept or not."""
        return self.verdicts.stat().st_size

    def left_out(self) -> collections.Counter[str]:
        """The number of rows, by the key of `CleanSettings` that left them out."""
        counts = self._counts.items()
        return collections.Counter({verdict.name.lower(): n for verdict, n in counts if n and verdict != _Verdict.KEPT})

    @functools.cached_property
    def _counts(self) -> collections.Counter[_Verdict]:
        counts: collections.Counter[_Verdict] = collections.Counter()
        for block in self._blocks():
            counts.update({verdict: block.count(verdict) for verdict in _Verdict})
        return counts

    def _blocks(self) -> Iterator[bytes]:
        with self.verdicts.open("rb") as file:
            yield from iter(functools.partial(file.read, _CHUNK), b"")


def fingerprint(sentence: str) -> bytes:
    """Equal for sentences that differ only in case, spacing, punctuation or Unicode form. Empty if nothing is left."""
    if sentence.isascii():  # the same, several times as fast
        letters = sentence.encode().lower().translate(None, _IGNORED_ASCII)
    else:
        letters = unicodedata.normalize("NFKC", sentence).casefold().translate(_IGNORED).encode()
    return hashlib.blake2b(letters, digest_size=16).digest() if letters else b""


def fingerprints(bitexts: Iterable[Bitext]) -> set[bytes]:
    """Of every sentence, in either language, that has any letters."""
    return {fingerprint(sentence) for bitext in bitexts for pair in bitext for sentence in pair} - {b""}


@contextlib.contextmanager
def judge(
    sources: Sequence[Bitext | Text],
    settings: CleanSettings,
    held_out: set[bytes],
    scratch: Path,
    advance: Callable[[], None] = lambda: None,
) -> Iterator[list[list[Judged]]]:
    """The shards of each source, which can be read until the `with` block ends. Of a duplicate, the first stays.

    `max_ratio` needs pieces, so it is not judged here.

    Args:
        held_out: the `fingerprints` of the validation and test sets.
        scratch: a folder with room for 9 bytes a row.
        advance: called after each source.
    """
    if settings.wrong_language:
        _warn_of_unknown_languages(sources)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        judged = []
        groups = collections.defaultdict(list)
        for i, source in enumerate(sources):
            parts: Sequence[Bitext | Text] = source.shards()
            shards = [Judged(part, Path(folder, f"{i}.{j}")) for j, part in enumerate(parts)]
            judged.append(shards)
            groups[_group(source)].append(shards)
        for group in groups.values():
            with tempfile.TemporaryFile(dir=folder) as hashes:
                for shards in group:
                    for shard in shards:
                        _judge_rows(shard, settings, held_out, hashes)
                    advance()
                if settings.duplicates:
                    _mark_duplicates(list(itertools.chain.from_iterable(group)), hashes)
        yield judged


def describe(left_out: collections.Counter[str]) -> str:
    """Such as "3 as untranslated copies, 12 as duplicates"."""
    return ", ".join(f"{left_out[key]:,} {reason}" for key, reason in _REASONS.items() if left_out[key])


def report(judged: Judged, left_out: collections.Counter[str]) -> None:
    """Logs what was left out of a shard."""
    files = name_files(judged.shard.paths)
    rows = "pairs" if isinstance(judged.shard, Bitext) else "sentences"
    what = f"{judged.rows:,} {'-'.join(judged.shard.languages)} {rows}"
    if left_out:
        console.print(f"{files}: of {what}, left out {describe(left_out)}")


def _warn_of_unknown_languages(sources: Sequence[Bitext | Text]) -> None:
    languages = {language for source in sources for language in source.languages}
    if unknown := [language for language in sorted(languages) if not is_identifiable(language)]:
        console.print(f"warning: data.clean.wrong_language cannot identify {', '.join(unknown)}, so keeps it all")


def _group(source: Bitext | Text) -> tuple[object, ...]:
    """Sources can repeat each other if they train the same directions, and no stage can choose between them."""
    if isinstance(source, Bitext) and source.both_ways:
        return source.name, frozenset(source.languages)
    return source.name, source.languages


def _judge_rows(judged: Judged, settings: CleanSettings, held_out: set[bytes], hashes: IO[bytes]) -> None:
    """With `duplicates`, it also writes a hash for each row, which is zero for one that is blank or left out."""
    languages = judged.shard.languages
    needs_keys = bool(held_out) or settings.duplicates or settings.copies
    with judged.verdicts.open("wb") as verdicts:
        for row in judged.shard.rows():
            is_whole = all(map(str.strip, row))
            keys = list(map(fingerprint, row)) if is_whole and needs_keys else []
            verdict = _verdict(row, keys, languages, settings, held_out) if is_whole else _Verdict.KEPT
            verdicts.write(bytes((verdict,)))
            if settings.duplicates:
                hashes.write(_row_hash(keys, languages) if is_whole and verdict == _Verdict.KEPT else _NO_HASH)


def _verdict(
    row: Row, keys: list[bytes], languages: Sequence[str], settings: CleanSettings, held_out: set[bytes]
) -> _Verdict:
    """The first reason that applies. `keys` has the fingerprint of each of the row's sentences."""
    if settings.overlap and not held_out.isdisjoint(keys):
        return _Verdict.OVERLAP
    if settings.copies and len(keys) == 2 and keys[0] == keys[1]:
        return _Verdict.COPIES
    if settings.wrong_language and any(map(is_clearly_not, row, languages)):
        return _Verdict.WRONG_LANGUAGE
    return _Verdict.KEPT


def _row_hash(keys: list[bytes], languages: Sequence[str]) -> bytes:
    """The same whichever language comes first."""
    ordered = keys[::-1] if languages[0] > languages[-1] else keys
    return hashlib.blake2b(b"\t".join(ordered), digest_size=8).digest()


def _mark_duplicates(shards: list[Judged], hashes: IO[bytes]) -> None:
    """Equal hashes have the same remainder, so the hashes of one remainder are sorted at a time."""
    ends = np.cumsum([shard.rows for shard in shards])
    starts = [0, *ends[:-1]]
    parts = int(ends[-1]) // _HASHES + 1
    for part in range(parts):
        for repeats in _repeats(hashes, part, parts):
            for shard, start, end in zip(shards, starts, ends, strict=True):
                low, high = np.searchsorted(repeats, (start, end))
                if low < high:
                    np.memmap(shard.verdicts, np.uint8, "r+")[repeats[low:high] - start] = _Verdict.DUPLICATES


def _repeats(hashes: IO[bytes], part: int, parts: int) -> Iterator[NDArray[np.int64]]:
    """Ascending runs of the rows whose hash has this remainder and has come before.

    Each chunk's own repeats go at once, so that a pair that fills the corpus does not fill the memory.
    """
    values = [np.empty(0, np.uint64)]  # of each chunk, its distinct hashes
    rows = [np.empty(0, np.int64)]  # and where it first has them
    hashes.seek(0)
    start = 0
    while block := hashes.read(8 * _CHUNK):
        chunk = np.frombuffer(block, np.uint64)
        own = np.flatnonzero((chunk != 0) & (chunk % parts == part))
        distinct, firsts = np.unique(chunk[own], return_index=True)
        yield start + np.delete(own, firsts)
        values.append(distinct)
        rows.append(start + own[firsts])
        start += len(chunk)
    _, firsts = np.unique(np.concatenate(values), return_index=True)
    yield np.sort(np.delete(np.concatenate(rows), firsts))
