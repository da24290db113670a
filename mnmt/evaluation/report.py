"""What `mnmt.evaluate` returns, and its text in each format."""

import csv
import io
import os
from collections.abc import Sequence
from pathlib import Path

from mnmt.evaluation import layout
from mnmt.evaluation.results import Comparison, Figure, Result
from mnmt.evaluation.scores import METRICS
from mnmt.support import storage
from mnmt.support.errors import MnmtError
from mnmt.support.tables import as_latex, as_markdown

FORMATS = {".txt": "text", ".md": "markdown", ".csv": "csv", ".tex": "latex"}  # by a file's suffix


class Evaluation:
    """The results of one or more systems. Make one with `mnmt.evaluate`."""

    def __init__(self, comparison: Comparison, files: Sequence[Path]) -> None:
        self._comparison = comparison
        self._files = files

    @property
    def results(self) -> list[Result]:
        """One for each system, test set and direction, and one for each group's average."""
        return list(self._comparison.results)

    @property
    def files(self) -> list[Path]:
        """The files of scores and tables that `mnmt.evaluate` wrote."""
        return list(self._files)

    def result(self, direction: str, *, system: str | None = None, test_set: str | None = None) -> Result:
        """Of a direction such as "de-fr", or the average of the "supervised" or the "zero-shot" ones.

        `system` and `test_set` may be left out where there is only one to choose from.
        """
        found = self.results
        for key, wanted in (("system", system), ("test_set", test_set), ("direction", direction)):
            known = ", ".join(map(repr, dict.fromkeys(getattr(result, key) for result in found)))
            found = [result for result in found if wanted in (None, getattr(result, key))]
            if not found:
                raise MnmtError(f"there is no result for {key}={wanted!r}; there are {known}")
        if len(found) > 1:
            choices = "; ".join(f"system={result.system!r}, test_set={result.test_set!r}" for result in found)
            raise MnmtError(f"{direction} has several results; choose one of {choices}")
        return found[0]

    def tables(self, format: str = "text") -> str:
        """The tables and their notes, as "text", "markdown" or "latex". "csv" is one table of unrounded figures."""
        if format == "csv":
            return _csv(self._comparison)
        tables = list(layout.tables(self._comparison))
        notes = list(layout.notes(self._comparison))
        if format == "text":
            parts = [*(table.text() for table in tables), "".join(f"{note}\n" for note in notes)]
        elif format == "markdown":
            parts = [*(table.markdown() for table in tables), "".join(f"- {as_markdown(note)}\n" for note in notes)]
        elif format == "latex":
            parts = [*(table.latex() for table in tables), *(f"\\noindent {as_latex(note)}\n" for note in notes)]
        else:
            raise MnmtError(f"unknown format {format!r}; the formats are {', '.join(FORMATS.values())}")
        return "\n".join(parts)

    def write(self, path: str | os.PathLike[str]) -> None:
        """Writes the tables to a file, in the format of its suffix: .md, .csv, .tex or .txt."""
        file = Path(path).expanduser()
        storage.check_output_file(file)
        text = self.tables(format_of(file))
        with storage.replacing(file) as partial:
            partial.write_bytes(text.encode())


def format_of(path: Path) -> str:
    """The format that a file's suffix asks for."""
    if path.suffix.lower() not in FORMATS:
        raise MnmtError(f"{path}: the name of a file of tables must end in {', '.join(FORMATS)}")
    return FORMATS[path.suffix.lower()]


def _csv(comparison: Comparison) -> str:
    rows = [_csv_row(result) | _csv_extras(result, comparison) for result in comparison.results]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _csv_row(result: Result) -> dict[str, object]:
    row: dict[str, object] = {
        "system": _no_formula(result.system),
        "test_set": _no_formula(result.test_set),
        "group": result.group,
        "direction": result.direction,
        "seeds": result.seeds,
    }
    for metric in METRICS:
        figure: Figure = getattr(result, metric)
        row |= {metric: figure.mean, f"{metric}_sd": figure.sd, f"{metric}_p_value": figure.p_value}
    del row["wrong_language_p_value"]  # it is never tested
    return row


def _csv_extras(result: Result, comparison: Comparison) -> dict[str, object]:
    """They are of a system and a test set, so all of its rows repeat them."""
    cells = {extra.title: extra.cells.get(result.system) for extra in comparison.extras_of(result.test_set)}
    return {
        f"extra: {title}": _no_formula(value) if isinstance(value, str) else value for title, value in cells.items()
    }


def _no_formula(name: str) -> str:
    """A spreadsheet would run a cell such as `+ CrossConST` as a formula. It takes one after an apostrophe as text."""
    one_line = " ".join(name.splitlines())
    return f"'{one_line}" if one_line.lstrip().startswith(("=", "+", "-", "@")) else one_line
