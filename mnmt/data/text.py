"""Lines of UTF-8 text. Only LF ends a line, so a stray CR or U+2028 cannot shift an alignment."""

import bz2
import codecs
import contextlib
import gzip
import hashlib
import io
import lzma
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mnmt import storage
from mnmt.errors import MnmtError

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, which may be compressed, without their line endings."""
    for block in read_file_blocks(path):
        yield from block


def read_encoded_lines(path: Path, encoding: str) -> Iterator[str]:
    """Like `read_lines`, for a file in any encoding."""
    try:
        if codecs.lookup(encoding).name == "utf-8":
            yield from read_lines(path)
            return
        with _open(path) as stream, io.TextIOWrapper(stream, encoding, newline="\n") as text:
            yield from (line.removesuffix("\n").removesuffix("\r") for line in text)
    except (LookupError, UnicodeError) as error:
        raise MnmtError(f"could not read {path} as {encoding}: {error}") from None


def read_file_blocks(path: Path) -> Iterator[list[str]]:
    """The lines of a UTF-8 file, a block at a time."""
    with _open(path) as stream:
        yield from read_blocks(stream, path)


def write_lines(path: Path, lines: Iterable[str], encoding: str) -> int:
    """Whole or not at all, and compressed if the name says so. Gives the number of lines."""
    opener = _OPENERS.get(path.suffix.lower(), open)
    count = 0
    with storage.replacing(path) as partial, opener(partial, "wt", encoding=encoding, newline="\n") as file:
        for line in lines:
            file.write(f"{line}\n")
            count += 1
    return count


def digest(path: Path) -> str:
    """The SHA-256 of a file's text, however it is compressed."""
    state = hashlib.sha256()
    with _open(path) as stream:
        while block := stream.read(1 << 20):
            state.update(block)
    return state.hexdigest()


def changed_texts(paths: Iterable[Path], digests: Iterable[str]) -> list[str]:
    """A phrase for each file that no longer has its digest. A file that is gone has not changed."""
    return [
        f"the text of {path}" for path, old in zip(paths, digests, strict=True) if path.exists() and digest(path) != old
    ]


@contextlib.contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as stream:
            yield stream
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise MnmtError(f"could not read {path}: {getattr(error, 'strerror', None) or error}") from None


def read_blocks(stream: Any, name: object) -> Iterator[list[str]]:
    """The lines of a binary stream, as many at a time as have arrived. Lines before a bad one are still given."""
    number = 0
    for raw_lines in _split(stream):
        lines: list[str] = []
        for raw in raw_lines:
            number += 1
            try:
                if b"\0" in raw:  # valid UTF-8, but no sentence has one, and UTF-16 is full of them
                    raise UnicodeError("it holds a NUL byte")
                lines.append(raw.decode("utf-8-sig").removesuffix("\r"))
            except UnicodeError as error:
                yield lines
                raise MnmtError(
                    f"{name}, line {number}, is not UTF-8 text ({error}). Save it as UTF-8. "
                    f"Compressed text must be a file, whose name ends in {', '.join(_OPENERS)}."
                ) from None
        yield lines


def _split(stream: Any) -> Iterator[list[bytes]]:
    """Blocks of whole lines, without their LF. The last line need not end in one."""
    pending: list[bytes] = []
    while chunk := stream.read1(1 << 18):
        pending.append(chunk)
        if b"\n" in chunk:
            *lines, rest = b"".join(pending).split(b"\n")
            pending = [rest]
            yield lines
    if last := b"".join(pending):
        yield [last]
