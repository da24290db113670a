"""A text as the user gives it: in any format that the trainer reads, or with an ID before each sentence."""

import codecs
import dataclasses
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mnmt.data.formats.layout import Layout
from mnmt.data.formats.reader import read_rows, read_sentences
from mnmt.data.text import read_lines
from mnmt.support.errors import MnmtError


class Line(NamedTuple):
    """Both are empty for a blank line, and so is the ID of a text without IDs."""

    id: str
    sentence: str


@dataclasses.dataclass(frozen=True)
class TextFile:
    """A file, and how to read it."""

    path: Path
    encoding: str = "utf-8"
    ids: bool = False  # each line is an ID, a tab and a sentence, as in BUCC
    language: str | None = None  # which to take from a file of several
    column: str | None = None  # a name, or a number from 1
    column_flag: str = "--column"  # for messages
    beside: "TextFile | None" = None  # another column of the same table

    def lines(self) -> Iterator[Line]:
        """Reads the file once, so it may be a pipe."""
        sentences = 0
        with_tabs = 0
        for number, text in enumerate(self._texts(), 1):
            line = self._with_id(text, number) if self.ids else Line(id="", sentence=text)
            if not line.sentence.strip():
                yield Line(id="", sentence="")
                continue
            sentences += 1
            if "\t" in line.sentence:
                with_tabs += 1
            yield line
        if self.ids or self.column is not None:
            return
        if with_tabs == sentences > 1:
            advice = f"if an ID comes before it, give --ids, and if it is a table, give {self.column_flag}"
            warnings.warn(f"every line of {self.path} has a tab; {advice}", stacklevel=1)

    def with_other_side(self, other: "TextFile") -> "TextFile":
        """For the two sides of a bitext, which may be columns of one table."""
        is_shared = self.path.is_file() and other.path.is_file() and self.path.samefile(other.path)
        return dataclasses.replace(self, beside=other) if is_shared else self

    def _texts(self) -> Iterator[str]:
        if self.ids or not _is_utf8(self.encoding):
            if self.column is not None:
                raise MnmtError(f"{self.column_flag} is for a UTF-8 table, so it goes with no IDs and no --encoding")
            yield from read_lines(self.path, self.encoding)
            return
        try:
            column = self._column()
            other = self.beside and self.beside._column()
            if self.beside and isinstance(column, int) and isinstance(other, int):
                # Both at once, so that the two cannot differ on whether there is a header.
                languages = [self.language or "", self.beside.language or ""]
                yield from (row[0] for row in read_rows(self.path, languages, Layout(columns=(column, other))))
            else:
                yield from read_sentences(self.path, self.language or "", column)
        except MnmtError as error:
            raise MnmtError(f"{error}{self._in_our_terms(str(error))}") from None

    def _in_our_terms(self, message: str) -> str:
        """What to add to one of the reader's errors, whose advice names a recipe's keys."""
        if "quoting =" in message or "`delimiter`" in message:
            return " Only a recipe has that key, so here save the column as plain text, a sentence a line."
        if "columns" in message:
            return f" On the command line, that is {self.column_flag}."
        return ""

    def _column(self) -> str | int | None:
        if self.column is None or not self.column.isdecimal():
            return self.column
        if int(self.column) < 1:
            raise MnmtError(f"{self.column_flag} counts from 1")
        return int(self.column)

    def _with_id(self, text: str, number: int) -> Line:
        name, tab, sentence = text.partition("\t")
        if name.strip() and not tab:
            raise MnmtError(f"{self.path}, line {number}, has no tab; each line must be an ID, a tab and a sentence")
        return Line(id=name.strip(), sentence=sentence)


def _is_utf8(encoding: str) -> bool:
    try:
        return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
    except LookupError:
        return False  # reading it says that there is no such encoding
