"""Whether the quotation marks in a TSV file are a spreadsheet's, or belong to the sentences."""

from pathlib import Path

from mnmt.data.formats.header import is_scored
from mnmt.data.formats.layout import Quoting
from mnmt.data.text import LONGEST_LINE, open_bytes, read_lines
from mnmt.support.errors import MnmtError

ADVICE = 'If a spreadsheet saved it, give the corpus quoting = "spreadsheet".'


def scored_row(score: str, source: str, target: str) -> str:
    """A line of mined pairs, which quotes nothing. It reads back as it is.

    Where a sentence looks as if a spreadsheet had quoted it, a space follows the score. No spreadsheet writes that.
    """
    looks_quoted = any(_is_wrapped(cell) and '"' in cell[1:-1] for cell in (source, target))
    return f"{score}{' ' if looks_quoted else ''}\t{source}\t{target}"


def is_quoted(path: Path, delimiter: str, quoting: Quoting) -> bool:
    """A spreadsheet wraps each cell that has a quotation mark in a pair of them, and doubles those inside.

    So one mark anywhere else shows that they are all text. A file whose only marks are pairs around a few cells can be
    either. That is an error.
    """
    if quoting in ("spreadsheet", "none"):
        return quoting == "spreadsheet"
    first_wrapped = 0  # the line's number
    has_doubled = False
    has_bare = False
    scored = False
    for number, line in enumerate(read_lines(path), 1):
        if has_bare and '"' not in line:
            continue
        cells = line.split(delimiter)
        if is_scored(cells):
            scored = True
            if cells[0].endswith(" "):
                return False
        for cell in filter(str.strip, cells):
            if '"' not in cell:
                has_bare = True
                continue
            if not _is_wrapped(cell):
                return False
            first_wrapped = first_wrapped or number
            has_doubled = has_doubled or '"' in cell[1:-1]
    if not first_wrapped or (scored and not has_doubled):
        return False
    if not has_bare or (has_doubled and (not scored or _has_crlf(path))):
        return True
    raise MnmtError(
        f"{path}, line {first_wrapped}, has a whole cell in quotation marks, which may or may not belong to the "
        f'sentence. {ADVICE} If they are text, give it quoting = "none".'
    )


def _is_wrapped(cell: str) -> bool:
    return len(cell) > 1 and cell[0] + cell[-1] == '""' and '"' not in cell[1:-1].replace('""', "")


def _has_crlf(path: Path) -> bool:
    """mnmt writes none."""
    with open_bytes(path) as stream:
        return stream.readline(LONGEST_LINE).endswith(b"\r\n")
