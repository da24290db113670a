"""The elements of an XML file, one at a time."""

from collections.abc import Iterator
from typing import IO
from xml.etree import ElementTree

from mnmt.support.errors import MnmtError


def read_elements(stream: IO[bytes], name: str, origin: object) -> Iterator[ElementTree.Element]:
    """Each element of this name, with namespaces taken off the tags. Memory does not grow with the file.

    ElementTree reads no DTD and no external entity, so no other file is opened.
    """
    parents: list[ElementTree.Element] = []
    try:
        for event, element in ElementTree.iterparse(stream, ("start", "end")):
            if event == "start":
                element.tag = element.tag.rpartition("}")[2]
                parents.append(element)
                continue
            parents.pop()
            if element.tag == name:
                yield element
                if parents:
                    parents[-1].remove(element)
    except (ElementTree.ParseError, LookupError, ValueError) as error:  # the last two are for its encoding
        raise MnmtError(f"could not read {origin} as XML: {error}") from None
