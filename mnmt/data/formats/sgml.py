"""The `<seg>` elements of WMT's SGML and of IWSLT's XML, which hold one language in a file.

These files often have a bare `&` or `<` in their text, so no XML parser takes them.
"""

import html
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from mnmt.support.errors import MnmtError

_COMMENT = re.compile(r"<!--.*?-->", re.DOTALL)
_OPENING = re.compile(r"<seg\b([^<>]*)>", re.IGNORECASE)
_COMMENT_OR_OPENING = re.compile(f"<!--|{_OPENING.pattern}", re.IGNORECASE)
_CLOSING = re.compile(r"</seg\s*>", re.IGNORECASE)
_CDATA = re.compile(r"<!\[CDATA\[(.*?)\]\]>", re.DOTALL)
_ENTITY = re.compile(r"&(?:amp|lt|gt|quot|apos|#\d{1,7}|#[xX][0-9a-fA-F]{1,6});")


def read(lines: Iterable[str], path: Path) -> Iterator[str]:
    """The text of each segment. A comment lies between segments or within one, so it never takes a sentence's end."""
    text = "\n".join(lines)
    place = number = 0
    while found := _COMMENT_OR_OPENING.search(text, place):
        place = found.end()
        if found[0] == "<!--":
            place = text.find("-->", place)
            if place < 0:
                line = text.count("\n", 0, found.start()) + 1
                raise MnmtError(f"{path}, line {line}, begins a comment that has no -->.")
            continue
        number += 1
        if found[1].endswith("/"):
            yield ""
            continue
        closing = _CLOSING.search(text, place)
        if closing is None or _OPENING.search(text, place, closing.start()):
            raise MnmtError(f"{path}: segment {number} has no </seg>. The file may have been cut short.")
        content = _replaced(_COMMENT, lambda _: "", text[place : closing.start()], "-->")
        yield plain_text(_replaced(_CDATA, lambda match: html.escape(match[1]), content, "]]>"))
        place = closing.end()
    if not number:
        raise MnmtError(f"{path} begins with markup, but has no <seg> elements to take sentences from")


def _replaced(pattern: re.Pattern[str], by: Callable[[re.Match[str]], str], text: str, end: str) -> str:
    """Only up to the last `end`, since each opening after that would be searched to the text's end."""
    before, last, after = text.rpartition(end)
    return pattern.sub(by, before + last) + after


def plain_text(content: str) -> str:
    """An element's content as one line, with XML's entities replaced by their characters."""
    text = _ENTITY.sub(lambda match: html.unescape(match[0]), content)
    return " ".join(line.strip(" \t") for line in text.splitlines()).strip(" ")
