"""Whether the quotation marks in a TSV file are a spreadsheet's, or belong to the sentences."""

from pathlib import Path

from mnmt.data.formats.header import is_scored
from mnmt.data.formats.layout import Quoting
from mnmt.data.text import read_lines
from mnmt.errors import MnmtError

ADVICE = 'If a spreadsheet saved it, give the corpus quoting = "spreadsheet".'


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
        scored = scored or is_scored(cells)
        for cell in filter(str.strip, cells):
            if '"' not in cell:
                has_bare = True
                continue
            inside = cell[1:-1]
            if len(cell) < 2 or cell[0] + cell[-1] != '""' or '"' in inside.replace('""', ""):
                return False
            first_wrapped = first_wrapped or number
            has_doubled = has_doubled or '"' in inside
    if not first_wrapped:
        return False
    if has_doubled or not has_bare:
        return True
    if scored:  # `mnmt mine` quotes nothing
        return False
    raise MnmtError(
        f"{path}, line {first_wrapped}, has a whole cell in quotation marks, which may or may not belong to the "
        f'sentence. {ADVICE} If they are text, give it quoting = "none".'
    )
