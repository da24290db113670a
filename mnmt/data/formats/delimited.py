"""TSV and CSV: a row for each sentence, and a column for each language."""

import csv
import itertools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from mnmt.data.formats import header, quoting
from mnmt.data.formats.header import Cells, Columns
from mnmt.data.formats.layout import Layout, Row
from mnmt.data.text import LONGEST_LINE, read_lines
from mnmt.support.errors import MnmtError

_CSV_DELIMITERS = ",;\t|"  # where decimals have a comma, spreadsheets write the second
_PLURALS = {"\t": "tabs", ",": "commas", ";": "semicolons"}


def read_tsv(path: Path, languages: Sequence[str], layout: Layout) -> Iterator[Row]:
    """The rows below the header, if there is one."""
    delimiter = layout.delimiter or "\t"
    quoted = quoting.is_quoted(path, delimiter, layout.quoting)
    yield from _read(path, languages, layout, delimiter=delimiter, quoted=quoted)


def read_csv(path: Path, languages: Sequence[str], layout: Layout) -> Iterator[Row]:
    """The rows below the header, if there is one. The header also shows the delimiter."""
    delimiter = layout.delimiter or _delimiter_of_header(path, languages, layout)
    yield from _read(path, languages, layout, delimiter=delimiter, quoted=layout.quoting != "none")


def _delimiter_of_header(path: Path, languages: Sequence[str], layout: Layout) -> str:
    lines = list(itertools.islice(read_lines(path), header.ROWS))
    for delimiter in _CSV_DELIMITERS:
        top = [[cell.strip('"') for cell in line.split(delimiter)] for line in lines]
        if header.find_header(top, path, languages, layout):
            return delimiter
    return ","


def _read(path: Path, languages: Sequence[str], layout: Layout, *, delimiter: str, quoted: bool) -> Iterator[Row]:
    rows = _quoted_rows(path, delimiter) if quoted else _literal_rows(path, delimiter)
    first_rows = list(itertools.islice(rows, header.ROWS))
    top = [cells for _, cells in first_rows]
    columns = header.find_columns(top, path, languages, layout)
    titles = None
    if columns.header is not None:
        titles = top[columns.header]
        if any(cell.strip() for cells in top[: columns.header] for cell in cells):
            number, _ = first_rows[columns.header]
            warnings.warn(f"{path} has its header on line {number}, and what stands above is left out", stacklevel=1)
        del first_rows[: columns.header + 1]

    if layout.columns is None:
        header.refuse_numbers([cells for _, cells in first_rows], columns, path)

    needed = max(columns.places) + 1
    for number, cells in itertools.chain(first_rows, rows):
        if cells == titles:  # files that were joined repeat it
            continue
        if not any(map(str.strip, cells)):
            yield ("",) * len(languages)
        elif len(cells) < needed or any(map(str.strip, cells[columns.width :])):  # spreadsheets add empty columns
            raise _wrong_width(f"{path}, line {number},", cells, columns, delimiter)
        elif columns.scored and not header.NUMBER.fullmatch(cells[0].strip()):
            raise MnmtError(
                f"{path}, line {number}, does not start with a score, as other lines do. "
                "Say where the sentences are: if they follow the score, columns = [2, 3]."
            )
        else:
            yield tuple(cells[place] for place in columns.places)


def _literal_rows(path: Path, delimiter: str) -> Iterator[tuple[int, Cells]]:
    for number, line in enumerate(read_lines(path), 1):
        yield number, line.split(delimiter)


def _quoted_rows(path: Path, delimiter: str) -> Iterator[tuple[int, Cells]]:
    """Each row with the line that it starts on. A line break in a cell becomes a space."""
    lines = (line.replace("\r", " ") + "\n" for line in read_lines(path))
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))  # it is the whole process's, so it is only raised
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, [cell.replace("\n", " ") for cell in cells]
            number = reader.line_num + 1
    except csv.Error as error:
        raise MnmtError(
            f"{path}, line {number}, is not quoted as a spreadsheet would ({error}). Check the corpus's `delimiter`. "
            'If quotation marks are only text in this file, give the corpus quoting = "none".'
        ) from None


def _wrong_width(where: str, cells: Cells, columns: Columns, delimiter: str) -> MnmtError:
    name = _PLURALS.get(delimiter, repr(delimiter))
    advice = []
    if len(cells) == 1:
        advice.append("If another character divides the columns, give it as the corpus's `delimiter`.")
    if delimiter == "\t" and any('"' in cell for cell in cells):
        advice.append(quoting.ADVICE)
    if len(cells) > columns.width:
        advice.append(f"If there are more columns, choose two with `columns`. If sentences hold {name}, use `files`.")
    problem = f"{where} has {len(cells) - 1} {name}, and a row of this file needs {columns.width - 1}."
    return MnmtError(" ".join([problem, *advice]))
