"""Which columns of a TSV or CSV file hold the sentences, going by its first rows."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from mnmt.data.formats.labels import find_labels, is_code, not_found, refuse_counters, words_of
from mnmt.data.formats.layout import Layout
from mnmt.support.errors import MnmtError

ROWS = 10  # a header is looked for in this many, since a title may stand above it
NUMBER = re.compile(r"[-+]?(\d+([.,]\d+)?(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_ROLES = ({"source", "src"}, {"target", "tgt", "trg"})
Cells = list[str]


@dataclasses.dataclass(frozen=True)
class Columns:
    """Where a table has its sentences."""

    places: list[int]  # one for each language, from 0
    width: int  # a row has nothing past this many cells
    header: int | None = None  # the header's row, from 0
    scored: bool = False  # each row starts with a number


def find_columns(top: Sequence[Cells], path: Path, languages: Sequence[str], layout: Layout) -> Columns:
    """From `top`, the first rows. Without a header or `columns`, the sentences are in the order of the languages."""
    filled = [cells for cells in top if sum(1 for cell in cells if cell.strip()) >= len(languages)]
    first = filled[0] if filled else []
    numbers = [column - 1 for column in layout.columns or () if isinstance(column, int)]
    if len(numbers) == len(languages):
        is_literal = layout.quoting == "none"  # then every row is a pair, whatever it looks like
        header = None if is_literal else find_header(top, path, languages, Layout())
        width = max(len(first), max(numbers) + 1)
        return Columns(places=numbers, width=width, header=header.header if header else None)

    if header := find_header(top, path, languages, layout):
        return header
    needs_header = bool(layout.columns) or layout.shared
    if first and (needs_header or _names_a_language(first, path, languages)):
        problem = not_found(path, first, layout.columns or languages)
        advice = "If that row is no header, give their numbers, as in columns = [1, 2]."
        raise MnmtError(f"{problem} {advice}")
    if any(map(is_scored, top)):
        return Columns(places=[1, 2], width=3, scored=True)
    return Columns(places=list(range(len(languages))), width=len(languages))


def find_header(top: Sequence[Cells], path: Path, languages: Sequence[str], layout: Layout) -> Columns | None:
    """The first row that names every language, or the `columns`, or else a source and a target."""
    for row, cells in enumerate(top):
        if is_scored(cells):
            continue
        places = find_labels(cells, languages, layout.columns, path)
        if places == [None, None] and layout.columns is None and not layout.shared:
            places = [_find_role(cells, role) for role in _ROLES]
        found = [place for place in places if place is not None]
        if len(found) == len(languages) and not _is_labelled_in_every_row(top, row, found, languages, path):
            if layout.columns is None:
                refuse_counters(cells, found, path)
            return Columns(places=found, width=len(cells), header=row)
    return None


def is_scored(cells: Cells) -> bool:
    """Whether this is a row of `mnmt mine`: a score and two sentences. Where one is blank, the score is nan."""
    if len(cells) < 3 or not NUMBER.fullmatch(cells[0].strip()):
        return False
    return bool(cells[2].strip()) or cells[0] == "nan"


def _is_labelled_in_every_row(
    top: Sequence[Cells], row: int, places: Sequence[int], languages: Sequence[str], path: Path
) -> bool:
    """As in `eng deu source target` or `English German source target`, where no such row is a header."""

    def is_labelled(cells: Cells) -> bool:
        labels = [cells[place] if place < len(cells) else "" for place in places]
        return all(is_code(label) or 0 in find_labels([label], languages, None, path) for label in labels)

    own = top[row]
    above, below = (
        [cells for cells in rows if cells != own and any(map(str.strip, cells))] for rows in (top[:row], top[row:])
    )
    others = below or above[-1:]
    has_more = sum(1 for cell in own if cell.strip()) > len(places)
    return has_more and bool(others) and all(map(is_labelled, others))


def refuse_numbers(rows: Sequence[Cells], columns: Columns, path: Path) -> None:
    """Of columns that were not asked for by name or place."""
    whole = [cells for cells in rows if len(cells) > max(columns.places) and any(map(str.strip, cells))]
    numbered = [place for place in columns.places if all(NUMBER.fullmatch(cells[place].strip()) for cells in whole)]
    if len(whole) > 2 and len(numbered) == 1:
        raise MnmtError(
            f"column {numbered[0] + 1} of {path} begins with numbers, not sentences. "
            "Say which to read with the corpus's `columns`."
        )


def _find_role(cells: Cells, role: set[str]) -> int | None:
    for place, cell in enumerate(cells):
        words = [word for word in words_of(cell) if word not in ("text", "sentence")]
        if len(words) == 1 and words[0] in role:
            return place
    return None


def _names_a_language(cells: Cells, path: Path, languages: Sequence[str]) -> bool:
    """Such a row is probably a header, but not this pair's: `en fr`, or `English Deutsch`, for en-de.

    A code counts only beside other codes, since "No" and "Hi" are sentences too.
    """
    if is_scored(cells):
        return False
    named = [cells[place] for place in find_labels(cells, languages, None, path) if place is not None]
    all_codes = all(is_code(cell) for cell in cells if cell.strip())
    return any(all_codes or not is_code(cell) for cell in named)
