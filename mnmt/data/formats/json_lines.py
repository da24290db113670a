"""JSON Lines: an object on each line, such as `{"translation": {"en": "Yes.", "de": "Ja."}}`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from mnmt.data.formats.layout import Layout, Row
from mnmt.data.formats.records import Record, from_translation_layout, select
from mnmt.data.text import read_lines
from mnmt.support.errors import MnmtError

_RULE = "JSON Lines has one whole object on each line"


def read(path: Path, languages: Sequence[str], layout: Layout) -> Iterator[Row]:
    """A row for each line that is not blank."""
    return select(_records(path, layout), path, languages, layout)


def _records(path: Path, layout: Layout) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise MnmtError(f"{path}, line {number}, is not JSON ({getattr(error, 'msg', error)}). {_RULE}.") from None
        if not isinstance(record, dict):
            raise MnmtError(f"{path}, line {number}, is not a JSON object. {_RULE}.")
        yield from_translation_layout(record, layout)
