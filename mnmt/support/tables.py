"""Tables as plain text, Markdown or LaTeX. Whatever a cell holds is shown as it is, never read as markup."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence

from tabulate import tabulate

# An underscore inside a word starts no emphasis, so `pt_BR` needs no backslash.
_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_SIGNS = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "&%$#_{}"},
        **{sign: f"{{{sign}}}" for sign in "[]*"},  # these would belong to the \\ that ends the row before
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
        "→": r"$\rightarrow$",
        "†": r"\textdagger{}",
    }
)


@dataclasses.dataclass(frozen=True)
class Cell:
    """A cell with more than text. `mark` is a footnote's sign, which follows the text."""

    text: str
    mark: str = ""
    bold: bool = False


@dataclasses.dataclass(frozen=True)
class Table:
    """The first column is aligned to the left, and the others to the right. The title may be empty."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]

    @classmethod
    def from_dicts(cls, title: str, rows: Sequence[Mapping[str, str]], missing: str = "") -> "Table":
        """Each row is its cells by heading, and may lack some."""
        headings = list(dict.fromkeys(heading for row in rows for heading in row))
        return cls(title, headings, [[row.get(heading, missing) for heading in headings] for row in rows])

    def text(self) -> str:
        """For a terminal. No figure is ever cut to fit."""
        marked = {place for row in self._cells() for place, cell in enumerate(row) if cell.mark}
        rows = [
            [_one_line(cell.text) + cell.mark.ljust(1 if place in marked else 0) for place, cell in enumerate(row)]
            for row in self._cells()
        ]
        table = self._tabulated(rows, "simple")
        return f"{_one_line(self.title)}\n\n{table}" if self.title else table

    def markdown(self) -> str:
        """A pipe table, after its title as a paragraph."""
        table = self._tabulated(self._written(_markdown_cell), "pipe")
        return f"{as_markdown(self.title)}:\n\n{table}" if self.title else table

    def latex(self) -> str:
        """A table environment. It needs the booktabs package."""
        headings, *body = [" & ".join(row) + r" \\" for row in self._written(_latex_cell)]
        columns = "l" + "r" * (len(self.headings) - 1)
        lines = [r"\begin{table}", r"\centering", rf"\begin{{tabular}}{{{columns}}}"]
        lines += [r"\toprule", headings, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
        if self.title:
            lines.append(rf"\caption{{{as_latex(self.title)}}}")
        return "\n".join([*lines, r"\end{table}", ""])

    def _cells(self) -> list[list[Cell]]:
        rows = (self.headings, *self.rows)
        return [[Cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows]

    def _written(self, write: Callable[[Cell], str]) -> list[list[str]]:
        return [[write(cell) for cell in row] for row in self._cells()]

    def _tabulated(self, rows: list[list[str]], style: str) -> str:
        headings, *body = rows
        alignment = ["left", *["right"] * (len(headings) - 1)] if body else None
        table = tabulate(body, headings, style, colalign=alignment, disable_numparse=True, preserve_whitespace=True)
        return f"{table}\n"


def as_markdown(text: str) -> str:
    """One line of Markdown that shows this text."""
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", _one_line(text))


def as_latex(text: str) -> str:
    """One line of LaTeX that shows this text."""
    return re.sub("-(?=-)", "-{}", _one_line(text).translate(_LATEX_SIGNS))  # two hyphens would make a dash


def _markdown_cell(cell: Cell) -> str:
    text = as_markdown(cell.text)
    if cell.bold:
        text = f"**{text}**"
    return text + as_markdown(cell.mark)


def _latex_cell(cell: Cell) -> str:
    text = as_latex(cell.text)
    if cell.bold:
        text = rf"\textbf{{{text}}}"
    if cell.mark:
        text += rf"\rlap{{\textsuperscript{{{as_latex(cell.mark)}}}}}"  # takes no width, so the digits line up
    return text


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)
