"""Chooses a file's reader: by its suffix, or for a file of one language by how it begins."""

import collections
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from mnmt.data.formats import delimited, json_lines, opus, parquet, sgml, talks, tmx, wmt
from mnmt.data.formats.layout import Column, Layout, Row
from mnmt.data.text import open_bytes, read_lines, suffix_of
from mnmt.support.errors import MnmtError

Reader = Callable[[Path, Sequence[str], Layout], Iterator[Row]]

READERS: dict[str, Reader] = {
    ".csv": delimited.read_csv,
    ".json": json_lines.read,
    ".jsonl": json_lines.read,
    ".ndjson": json_lines.read,
    ".parquet": parquet.read,
    ".tmx": tmx.read,
    ".tsv": delimited.read_tsv,
    ".xml": wmt.read,
    ".zip": opus.read,
}
_NEVER_PLAIN = (".jsonl", ".ndjson", ".parquet", ".tmx", ".zip")  # plain text does go by the other suffixes
_ALWAYS_MARKUP = (".sgm", ".sgml", ".xlf", ".xliff", ".xml")  # if the file begins with some
_DECLARATION = re.compile(rb"""<\?xml[^>]*encoding=["']([\w.:-]+)""")
_HEAD = 50  # lines
_MARKUP = re.compile(r"\s*<(!--|(\?xml|!doctype|mteval|srcset|refset|tstset|dataset|doc|url|seg)[\s>])", re.IGNORECASE)


def read_rows(path: Path, languages: Sequence[str], layout: Layout) -> Iterator[Row]:
    """The sentences of a file that holds all these languages. It may be compressed."""
    if suffix_of(path) not in READERS:
        raise MnmtError(
            f"the name of {path} does not tell its format, as {', '.join(READERS)} would. "
            "For a file in each language use `files`, and for tab-separated columns `tsv`. "
            "Save a workbook as CSV in UTF-8."
        )
    return READERS[suffix_of(path)](path, languages, layout)


def read_sentences(path: Path, language: str = "", column: Column | None = None) -> Iterator[str]:
    """The sentences of one language: a plain file's lines, the segments of markup, or a column of any other format."""
    if column is not None or suffix_of(path) in _NEVER_PLAIN:
        layout = Layout(columns=None if column is None else (column,))
        return (row[0] for row in read_rows(path, [language], layout))
    return _read_text(path, language)


def _read_text(path: Path, language: str) -> Iterator[str]:
    rest = read_lines(path, _encoding_of(path))
    head = list(itertools.islice(rest, _HEAD))
    lines = itertools.chain(head, rest)
    start = "\n".join(head)
    if not _MARKUP.match(start):
        _refuse_structure(path, start)
        yield from lines
    elif "<dataset" in start:
        yield from (row[0] for row in wmt.read(path, [language], Layout()))
    elif re.search(r"<(seg|mteval|srcset|refset|tstset)\b", start, re.IGNORECASE):
        yield from sgml.read(lines, path)
    elif "<talkid>" in start or ".tags." in path.name:
        yield from talks.read(lines)
    elif suffix_of(path) in _ALWAYS_MARKUP:
        raise MnmtError(f"{path} is markup, but not WMT's or IWSLT's. If it is TMX, its name must end in .tmx.")
    else:
        yield from lines  # sentences about markup, or with some in them


def _encoding_of(path: Path) -> str:
    """What markup declares, unless it is valid UTF-8, since an editor changes the bytes and not the declaration."""
    if suffix_of(path) not in _ALWAYS_MARKUP or not path.is_file():
        return "utf-8"
    with open_bytes(path) as stream:
        declared = _DECLARATION.match(stream.read(_HEAD * 4))
    if declared and declared[1].lower() != b"utf-8":
        try:
            collections.deque(read_lines(path), maxlen=0)
        except MnmtError:
            return declared[1].decode()
    return "utf-8"


def _refuse_structure(path: Path, start: str) -> None:
    is_json = suffix_of(path) == ".json" and start.lstrip().startswith(("{", "["))
    if is_json or suffix_of(path) == ".csv":
        raise MnmtError(
            f"{path} would be read as plain text, with any header, delimiters and quotation marks. Choose one of its "
            "columns or fields with `columns`, or `column` for monolingual text. If it is plain text, rename it."
        )
