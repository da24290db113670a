"""Lines of UTF-8 text.

Only LF ends a line, so a stray CR or U+2028 cannot shift an alignment. In a text that has no LF at all, CR does.
A text that has some LFs, but more lone CRs, is refused.
"""

import bz2
import codecs
import contextlib
import functools
import gzip
import hashlib
import io
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mnmt.support import storage
from mnmt.support.errors import MnmtError

LONGEST_LINE = 1 << 24  # characters
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_CHUNK = 1 << 18  # bytes
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")  # NUL is valid, but no sentence has one, and UTF-16 is full of them
_STRAY_RETURNS = 1000  # that a text may have early on, beyond one for each line


def read_lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """The lines of a file, which may be compressed, without their line endings."""
    with open_bytes(path) as stream:
        yield from lines_of(stream, path, encoding)


def lines_of(stream: Any, name: object, encoding: str = "utf-8", first: int = 1) -> Iterator[str]:
    """The lines of a binary stream, which it closes. An error counts them from `first`."""
    stream = io.BufferedReader(stream, _CHUNK)
    head = stream.peek(_CHUNK)
    end = "\r" if first == 1 and b"\n" not in head and b"\r" in head[:-1] else "\n"
    number = returns = 0
    try:
        is_utf8 = codecs.lookup(encoding).name == "utf-8"
        with io.TextIOWrapper(stream, encoding, "surrogateescape" if is_utf8 else "strict", newline=end) as text:
            for number, raw in enumerate(iter(functools.partial(text.readline, LONGEST_LINE + 2), ""), first):
                line = raw.removeprefix("\ufeff").rstrip("\r\n")
                if len(line) > LONGEST_LINE:
                    raise _too_long(name, number)
                if is_utf8 and ("\0" in line or not line.isascii()) and (bad := _NOT_UTF8.search(line)):
                    raise MnmtError(
                        f"{name}, line {number}, is not UTF-8 text (it has the byte 0x{ord(bad[0]) & 255:02x}). "
                        f"Save it as UTF-8. Compressed text must be a file, whose name ends in {', '.join(_OPENERS)}."
                    )
                if "\r" in line:
                    returns += line.lstrip("\r").count("\r")
                if returns > number + _STRAY_RETURNS or (end == "\r" and "\n" in raw):
                    raise _mixed_line_ends(name)
                yield line
    except (LookupError, UnicodeError) as error:
        raise MnmtError(f"could not read {name} as {encoding}: {error}") from None
    if returns > number:
        raise _mixed_line_ends(name)


def read_blocks(stream: Any, name: object) -> Iterator[list[str]]:
    """The lines of a binary stream, as many at a time as have arrived. Lines before a bad one are still given."""
    most = 4 * LONGEST_LINE + 8  # bytes
    number = 1
    while arrived := stream.read1(_CHUNK):
        if not arrived.endswith(b"\n"):
            arrived += stream.readline(most)
            if len(arrived) > most and not arrived.endswith(b"\n"):
                raise _too_long(name, number + arrived.count(b"\n"))
        lines: list[str] = []
        try:
            for line in lines_of(io.BytesIO(arrived), name, first=number):
                lines.append(line)
        except MnmtError:
            yield lines
            raise
        yield lines
        number += len(lines)


def read_file_blocks(path: Path) -> Iterator[list[str]]:
    """The lines of a UTF-8 file, a block at a time."""
    with open_bytes(path) as stream:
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
    with open_bytes(path) as stream:
        while block := stream.read(1 << 20):
            state.update(block)
    return state.hexdigest()


def changed_texts(paths: Iterable[Path], digests: Iterable[str]) -> list[str]:
    """A phrase for each file that no longer has its digest. A file that is gone has not changed."""
    paths = list(paths)
    digests = list(digests)
    if len(paths) != len(digests):  # a wildcard matches more files than it did, or fewer
        return [f"the text of {path}" for path in paths if path.exists() and digest(path) not in digests]
    return [
        f"the text of {path}" for path, old in zip(paths, digests, strict=True) if path.exists() and digest(path) != old
    ]


def suffix_of(path: Path) -> str:
    """The suffix that tells a file's format, in lower case: `.tmx` for `de-en.TMX.gz`."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in _OPENERS else name.suffix


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Opens a file, which is decompressed if its name says so. A failure to read it is an error that names it."""
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as stream:
            yield stream
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise MnmtError(f"could not read {path}: {getattr(error, 'strerror', None) or error}") from None


def _too_long(name: object, number: int) -> MnmtError:
    return MnmtError(
        f"{name}, line {number}, has over {LONGEST_LINE:,} characters. Put each sentence on a line of its own."
    )


def _mixed_line_ends(name: object) -> MnmtError:
    return MnmtError(f"{name} ends most of its lines with CR, but some with LF. Save it with LF or CRLF throughout.")
