"""What a recipe says about the inside of a corpus's files."""

import dataclasses
from typing import Literal

Row = tuple[str, ...]  # a sentence in each language that was asked for
Column = str | int  # a name, or a place counted from 1
Quoting = Literal["detect", "spreadsheet", "none"]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Whatever is None is left to the format, or to the file's own header."""

    columns: tuple[Column, ...] | None = None  # one for each language
    quoting: Quoting = "detect"
    delimiter: str | None = None
    shared: bool = False  # several language pairs read this file, so a column's place does not tell its language
