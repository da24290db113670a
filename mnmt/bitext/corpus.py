"""The text of one side, and which row of its embeddings belongs to each sentence."""

import dataclasses
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mnmt.data.text import read_encoded_lines
from mnmt.errors import MnmtError
from mnmt.vectors.files import PartialRowError, is_npy, open_embeddings
from mnmt.vectors.limits import MAX_DIM, check_count
from mnmt.vectors.rows import Rows

_OTHER_TEXT = "It was probably made from another text, or cut short. Only LF ends a line."


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Blank lines are no sentences. With `unify`, equal lines are one."""

    path: Path
    sentences: list[str]
    sentence_of: Tensor  # for each line, or −1 if it is blank
    ids: list[str] | None  # of each line

    @classmethod
    def read(cls, path: Path, encoding: str = "utf-8", *, ids: bool = False, unify: bool = False) -> "Corpus":
        """Read a sentence from each line. With `ids`, an ID and a tab come before it."""
        sentences: list[str] = []
        known: dict[str, int] = {}  # with `unify`, the number of each sentence so far
        sentence_of = []
        names = []
        for number, line in enumerate(read_encoded_lines(path, encoding), 1):
            text = line
            if ids:
                name, tab, text = line.partition("\t")
                if name.strip() and not tab:
                    raise MnmtError(f"{path}, line {number}, has no tab; each line must be an ID, a tab and a sentence")
                names.append(name.strip())
            if not text.strip():
                place = -1
            elif unify:
                place = known.setdefault(text, len(sentences))
            else:
                place = len(sentences)
            if place == len(sentences):
                sentences.append(text)
            sentence_of.append(place)
        if len(sentences) == 1 and "\r" in sentences[0].strip():
            warnings.warn(f"{path} is one line, since only LF ends a line and it has CR; convert it", stacklevel=1)
        if not ids and len(sentences) > 1 and all("\t" in sentence for sentence in sentences):
            warnings.warn(f"every line of {path} has a tab; if an ID comes before it, give --ids", stacklevel=1)
        return cls(path, sentences, torch.tensor(sentence_of, dtype=torch.int64), names if ids else None)

    @property
    def lines(self) -> Tensor:
        """`sentence_of`, without the blank lines at the end."""
        filled = (self.sentence_of >= 0).nonzero()
        end = int(filled[-1]) + 1 if len(filled) else 0
        return self.sentence_of[:end]

    def line_of(self, which: str) -> Tensor:
        """Each sentence's first line with "amin", or its last with "amax"."""
        filled = (self.sentence_of >= 0).nonzero()[:, 0]
        lines = torch.empty(len(self.sentences), dtype=torch.int64)
        return lines.scatter_reduce_(0, self.sentence_of[filled], filled, which, include_self=False)

    def embeddings(self, path: Path, dim: int, fp16: bool) -> Rows:
        """The file has a row for each line, or for each that is not blank. A repeat takes its last, as in LASER."""
        check_count("--dim", dim, MAX_DIM)
        filled = self.sentence_of >= 0
        raw = not is_npy(path)
        try:
            rows = Rows.of(open_embeddings(path, dim=dim, fp16=fp16), str(path))
        except PartialRowError as error:
            raise MnmtError(f"{error}, and {self._count()}. {self._cause(path, dim)}") from None
        if raw and len(rows) > 1 and np.isfinite(rows.matrix[:256]).all(1).mean() < 0.5:
            raise MnmtError(
                f"most rows at the start of {path} are not finite as {rows.matrix.dtype}; check --fp16 and --dim"
            )
        if len(rows) == len(self.sentences) == int(filled.sum()):  # a row for each sentence, and no repeats
            return rows
        if len(self.lines) <= len(rows) <= len(filled):  # a row for each line; blank lines at the end need none
            return rows.select(self.line_of("amax"))
        if len(rows) == filled.sum():  # a row for each line that is not blank
            row_of_line = filled.cumsum(0) - 1
            return rows.select(row_of_line[self.line_of("amax")])
        cause = self._cause(path, dim) if raw else _OTHER_TEXT
        raise MnmtError(
            f"{path} has {len(rows):,} rows of {rows.dim} {rows.matrix.dtype}, but {self._count()}. {cause}"
        )

    def _count(self) -> str:
        blank = int((self.sentence_of < 0).sum())
        count = f"{self.path} has {len(self.sentence_of):,} lines"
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
