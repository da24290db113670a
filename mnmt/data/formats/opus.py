"""A zip in OPUS's Moses format, with members such as `Europarl.de-en.de`, or with TMX files. It is read in place."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from mnmt.data.formats import tmx
from mnmt.data.formats.aligned import pair_up
from mnmt.data.formats.labels import find_labels, not_found
from mnmt.data.formats.layout import Layout, Row
from mnmt.data.text import lines_of
from mnmt.support.errors import MnmtError

# A RuntimeError stands for a password, or for a method of compression that Python lacks.
_UNREADABLE = (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


def read(path: Path, languages: Sequence[str], layout: Layout) -> Iterator[Row]:
    """A row for each line of the languages' members. A column is a member's name, but in TMX a language's label."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if not name.startswith("__MACOSX/") and not name.endswith("/")]
            if memories := [name for name in names if name.lower().endswith(".tmx")]:
                for name in memories:
                    with archive.open(name) as stream:
                        yield from tmx.read_stream(stream, path / name.lstrip("/"), languages, layout)
                return
            members = _members(names, path, languages, layout)
            texts = [_lines(archive, member, path) for member in members]
            if len(texts) == 1:
                yield from zip(texts[0])
            else:
                yield from pair_up(texts[0], texts[1], [f"{member} in {path}" for member in members])
    except _UNREADABLE as error:
        raise MnmtError(f"could not read {path} as a zip: {getattr(error, 'strerror', None) or error}") from None


def _members(names: list[str], path: Path, languages: Sequence[str], layout: Layout) -> list[str]:
    labels = names
    if layout.columns is None:
        labels = [PurePosixPath(name).suffix for name in names]
    places = find_labels(labels, languages, layout.columns, path)
    members = [names[place] for place in places if place is not None]
    if len(members) < len(languages):
        raise not_found(path, names, layout.columns or languages)
    return members


def _lines(archive: zipfile.ZipFile, member: str, path: Path) -> Iterator[str]:
    with archive.open(member) as stream:
        yield from lines_of(stream, f"{member} in {path}")
