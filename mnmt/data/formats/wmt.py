"""WMT's XML, used since 2021: each `<doc>` has a `<src>` and any number of `<ref>`, whose segments match by `id`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO
from xml.etree.ElementTree import Element

from mnmt.data.formats.elements import read_elements
from mnmt.data.formats.layout import Layout, Row
from mnmt.data.formats.records import Record, select
from mnmt.data.text import open_bytes
from mnmt.support.errors import MnmtError


def read(path: Path, languages: Sequence[str], layout: Layout) -> Iterator[Row]:
    """A row for each source segment. A document's first reference counts, unless a column such as `ref:B` is named."""
    with open_bytes(path) as stream:
        yield from select(_records(stream, path), path, languages, layout)


def _records(stream: IO[bytes], path: Path) -> Iterator[Record]:
    for document in read_elements(stream, "doc", path):
        if "testsuite" in document.attrib:  # sacreBLEU leaves these out too
            continue
        source = document.find("src")
        if source is None:
            raise MnmtError(
                f"{path} is not in WMT's XML format, since a <doc> has no <src>. "
                "If each language has a file of its own, as in IWSLT, name the two with `files`."
            )
        source_segments = _segments(source, document, path)
        texts = {source.get("lang", ""): source_segments}
        for reference in document.iterfind("ref"):
            segments = _segments(reference, document, path)
            texts.setdefault(reference.get("lang", ""), segments)
            texts[f"ref:{reference.get('translator', '')}"] = segments
        for number in source_segments:
            yield {label: segments.get(number) or None for label, segments in texts.items()}


def _segments(text: Element, document: Element, path: Path) -> dict[str | None, str]:
    segments: dict[str | None, str] = {}
    for segment in text.iter("seg"):
        number = segment.get("id")
        if number in segments:
            raise MnmtError(
                f"{path}: a <{text.tag}> of document {document.get('id')!r} has two segments whose id is {number!r}. "
                "Sources and references are matched by id, so give each segment its own."
            )
        segments[number] = "".join(segment.itertext()).strip()
    return segments
