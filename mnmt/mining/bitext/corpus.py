"""One side's text, in a copy on the disk, and which row of its embeddings belongs to each sentence."""

import array
import dataclasses
import functools
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from mnmt.mining.bitext.lines import Lines
from mnmt.mining.bitext.reading import TextFile
from mnmt.mining.bitext.repeats import Ignoring, number_sentences
from mnmt.mining.vectors.files import PartialRowError, is_npy, open_embeddings
from mnmt.mining.vectors.limits import MAX_DIM, check_count
from mnmt.mining.vectors.rows import Rows
from mnmt.support import storage
from mnmt.support.errors import MnmtError

# The files of a copy. Each has an entry for every line.
_TEXTS = "texts"
_IDS = "ids"
_SENTENCE_OF = "sentence_of.npy"
_OTHER_TEXT = "It was probably made from another text, or cut short. Only LF ends a line."


def copy_text(file: TextFile, folder: Path, *, unify: Ignoring | None) -> None:
    """Reads the user's file into a folder that `Corpus.open` takes. The copy lasts for one command only."""
    is_filled = array.array("B")
    with storage.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / _TEXTS).open("wb") as texts, (folder / _IDS).open("wb") as ids:
            for line in file.lines():
                texts.write(line.sentence.replace("\n", " ").encode() + b"\n")
                ids.write(line.id.encode() + b"\n")
                is_filled.append(bool(line.sentence))
        filled = np.flatnonzero(is_filled)
        sentence_of = np.full(len(is_filled), -1, np.int64)
        if unify is None:
            sentence_of[filled] = np.arange(len(filled))
        else:
            sentence_of[filled] = number_sentences(Lines.of(folder / _TEXTS).select(filled), unify)
        np.save(folder / _SENTENCE_OF, sentence_of)


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A text's lines and its sentences. A blank line is no sentence, and several lines may be one."""

    file: TextFile  # the user's
    folder: Path  # of the copy
    sentence_of: Tensor  # for each line, the number of its sentence, or −1 if it is blank

    @classmethod
    def open(cls, file: TextFile, folder: Path) -> "Corpus":
        """What `copy_text` has written. No text is read until it is needed."""
        with storage.reading(folder / _SENTENCE_OF):
            return cls(file, folder, torch.from_numpy(np.load(folder / _SENTENCE_OF)))

    @functools.cached_property
    def texts(self) -> Lines:
        """Of each line, without its ID."""
        return Lines.of(self.folder / _TEXTS)

    @functools.cached_property
    def ids(self) -> Lines:
        """Of each line."""
        return Lines.of(self.folder / _IDS)

    @functools.cached_property
    def count(self) -> int:
        """The number of sentences."""
        return int(self.sentence_of.numpy().max(initial=-1)) + 1

    @functools.cached_property
    def length(self) -> int:
        """The number of lines, without the blank ones at the end."""
        return int(np.flatnonzero(self.sentence_of.numpy() >= 0).max(initial=-1)) + 1

    def sentences(self) -> Lines:
        """The text of each sentence's first line."""
        return self.texts.select(self.line_of("amin").numpy())

    def line_of(self, which: Literal["amin", "amax"]) -> Tensor:
        """Each sentence's first line with "amin", or its last with "amax"."""
        filled = (self.sentence_of >= 0).nonzero()[:, 0]
        lines = torch.empty(self.count, dtype=torch.int64)
        return lines.scatter_reduce_(0, self.sentence_of[filled], filled, which, include_self=False)

    def embeddings(self, path: Path, *, dim: int, fp16: bool, takes_last: bool) -> Rows:
        """A row for each sentence, from a file with one for each line, or for each line that is not blank.

        A sentence of several lines takes its first line's row, or with `takes_last` its last line's, as in LASER.
        """
        check_count("--dim", dim, MAX_DIM)
        filled = self.sentence_of >= 0
        raw = not is_npy(path)
        try:
            rows = Rows.of(open_embeddings(path, dim=dim, fp16=fp16), str(path))
        except PartialRowError as error:
            raise MnmtError(f"{error}, and {self._describe()}. {self._cause(path, dim)}") from None
        if raw and len(rows) > 1 and np.isfinite(rows.matrix[:256]).all(1).mean() < 0.5:
            raise MnmtError(
                f"most rows at the start of {path} are not finite as {rows.matrix.dtype}; check --fp16 and --dim"
            )
        if len(rows) == self.count == int(filled.sum()):  # a row for each sentence, and no repeats
            return rows
        chosen_lines = self.line_of("amax" if takes_last else "amin")
        if self.length <= len(rows) <= len(filled):  # a row for each line; blank lines at the end need none
            return rows.select(chosen_lines)
        if len(rows) == filled.sum():  # a row for each line that is not blank
            row_of_line = filled.cumsum(0) - 1
            return rows.select(row_of_line[chosen_lines])
        cause = self._cause(path, dim) if raw else _OTHER_TEXT
        raise MnmtError(
            f"{path} has {len(rows):,} rows of {rows.dim} {rows.matrix.dtype}, but {self._describe()}. {cause}"
        )

    def _describe(self) -> str:
        blank = int((self.sentence_of < 0).sum())
        count = f"{self.file.path} has {len(self.sentence_of):,} lines"
        return f"{count}, {blank:,} of them blank" if blank else count

    def _cause(self, path: Path, dim: int) -> str:
        """The readings of a raw file that would give the right rows, the one that keeps `dim` first."""
        size = path.stat().st_size
        all_lines = len(self.sentence_of)
        filled_lines = int((self.sentence_of >= 0).sum())
        for lines in (all_lines, filled_lines):
            if lines and size and size % (2 * lines) == 0:
                fp16_dim = size // lines // 2
                fits = []
                if fp16_dim % 2 == 0:
                    fits.append(f"--dim {fp16_dim // 2} without --fp16")
                fits.append(f"--dim {fp16_dim} with --fp16")
                if fp16_dim == dim:
                    fits.reverse()
                return f"Its size fits {', or '.join(fits)}."
        return _OTHER_TEXT
