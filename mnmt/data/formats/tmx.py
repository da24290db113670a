"""TMX, the format of translation memories: a `<tu>` for each sentence, with a `<tuv>` for each language."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO
from xml.etree.ElementTree import Element

from mnmt.data.formats.elements import read_elements
from mnmt.data.formats.layout import Layout, Row
from mnmt.data.formats.records import Record, select
from mnmt.data.text import open_bytes

_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
_NATIVE_CODES = ("bpt", "ept", "it", "ph", "ut")  # these hold the original document's markup, and not its text


def read(path: Path, languages: Sequence[str], layout: Layout) -> Iterator[Row]:
    """A row for each translation unit."""
    with open_bytes(path) as stream:
        yield from read_stream(stream, path, languages, layout)


def read_stream(stream: IO[bytes], path: Path, languages: Sequence[str], layout: Layout) -> Iterator[Row]:
    """`read`, of a file that is open."""
    return select(map(_record, read_elements(stream, "tu", path)), path, languages, layout)


def _record(unit: Element) -> Record:
    record: dict[str, str] = {}
    for variant in unit.iterfind("tuv"):
        language = variant.get(_XML_LANG) or variant.get("lang", "")  # the second is TMX 1.1's
        segment = variant.find("seg")
        if segment is not None:
            record.setdefault(language, _text(segment))
    return record


def _text(segment: Element) -> str:
    for element in segment.iter():
        if element.tag in _NATIVE_CODES:
            element.text = None
            del element[:]
    return "".join(segment.itertext()).strip()
