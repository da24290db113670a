"""Rows from records whose fields have names, as those of JSON Lines, Parquet, TMX and WMT's XML have."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mnmt.data.formats.labels import ambiguous, find_labels, is_code, not_found, refuse_counters
from mnmt.data.formats.layout import Layout, Row
from mnmt.support.errors import MnmtError

Record = Mapping[str, Any]
_TEXT_FIELDS = ("text", "sentence")  # where a file of one language has it


def select(records: Iterable[Record], path: Path, languages: Sequence[str], layout: Layout) -> Iterator[Row]:
    """Each record's sentences in these languages. A record that lacks one of them gives a blank row."""

    @functools.lru_cache(maxsize=1024)
    def fields_among(names: tuple[str, ...]) -> list[str] | None:
        places = find_labels(names, languages, layout.columns, path)
        text = next((name for name in _TEXT_FIELDS if name in names), None)
        if text and len(languages) == 1 and layout.columns is None:
            # Alone, `id` is a record's number far more often than Indonesian.
            codes = [name for name in names if len(name) == 2 and is_code(name)]
            if places[0] is not None and (names[places[0]] != "id" or len(codes) > 1):
                raise ambiguous(path, [text, names[places[0]]], languages[0])
            return [text]
        found = [place for place in places if place is not None]
        if len(found) < len(languages):
            return None
        if layout.columns is None:
            refuse_counters(names, found, path)
        return [names[place] for place in found]

    blank = ("",) * len(languages)
    others: dict[str, None] = {}  # the names met, for as long as no record has had the languages
    has_languages = False
    for number, record in enumerate(records, 1):
        fields = fields_among(tuple(record))
        if fields is None:
            if not has_languages and len(others) < 100:
                others.update(dict.fromkeys(record))
            yield blank
            continue
        has_languages = True
        if any(record[field] is None for field in fields):
            yield blank
        else:
            yield tuple(_sentence(record[field], field, number, path) for field in fields)
    if others and not has_languages:
        raise not_found(path, list(others), layout.columns or languages)


def from_translation_layout(record: Record, layout: Layout) -> Record:
    """Lifts the languages out of the field `translation`, where Hugging Face's datasets keep them."""
    nested = record.get("translation")
    if not isinstance(nested, dict):
        return record
    if isinstance(nested.get("language"), list) and isinstance(nested.get("translation"), list):
        # Each record of a TranslationVariableLanguages has its own languages.
        nested = dict(zip(map(str, nested["language"]), nested["translation"], strict=False))
    if layout.columns is None:
        return nested  # or the record's `id` would be taken for Indonesian
    return {**record, **nested}


def _sentence(value: Any, field: str, number: int, path: Path) -> str:
    if not isinstance(value, str):
        raise MnmtError(f"{path}, record {number}: {field!r} is not a sentence but {value!r:.60}")
    try:
        value.encode()
    except UnicodeError:
        raise MnmtError(f"{path}, record {number}: {field!r} holds half of a surrogate pair") from None
    return " ".join(value.replace("\0", " ").splitlines())  # so that it can be a line of a text file
