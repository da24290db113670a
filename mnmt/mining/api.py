"""The public functions. They check their arguments."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from typing_extensions import Unpack

from mnmt.mining import margins as _margins
from mnmt.mining import ranking
from mnmt.mining.options import Options, SearchOptions, check_choice
from mnmt.mining.pairs import Pairs, take
from mnmt.mining.search.job import X, Y
from mnmt.mining.search.run import search
from mnmt.mining.vectors.cutoff import are_above, check_threshold
from mnmt.mining.vectors.limits import MAX_K, check_count
from mnmt.mining.vectors.rows import Matrix, Rows
from mnmt.support.errors import MnmtError
from mnmt_kernels.mining.keys import MARGINS, indices_of, scores_of

Indices = Tensor | NDArray[Any] | Sequence[int]


@dataclasses.dataclass(frozen=True, eq=False)
class Neighbours:
    """Each row's nearest on the other side, as [rows, k], nearest first. Where there is none: −1 and −inf."""

    index: Tensor
    cosine: Tensor


@contextlib.contextmanager
def _on_the_host() -> Iterator[None]:
    """Whatever has an entry for every row stays on the CPU, though the caller's default device may be another."""
    with torch.device("cpu"):
        yield


def mine(
    x: Matrix | Rows,
    y: Matrix | Rows,
    k: int = 4,
    margin: str = "ratio",
    retrieval: str = "max",
    threshold: float | Literal["auto"] | None = None,
    **options: Unpack[SearchOptions],
) -> Pairs:
    """The rows of x and y that are likely to be translations of each other.

    Args:
        x, y: [rows, dim] embeddings: tensors, arrays or memory-mapped files. They need not be normalised.
        k: the neighbours over which a row's mean cosine is taken, and among which it proposes the best margin.
        margin: "ratio" c/m, "distance" c − m or "absolute" c, for the cosine c and the two rows' average mean m.
        retrieval: "fwd" keeps x's proposals, "bwd" y's, "intersect" the mutual ones, and "max" takes both sides'
            by score, one-to-one.
        threshold: keep only the scores above this. "auto" estimates where the translations end.
    """
    check_choice("margin", margin, MARGINS)
    check_choice("retrieval", retrieval, _margins.RETRIEVALS)
    check_count("k", k, MAX_K)
    check_threshold(threshold)
    estimate_with = ranking.no_copies if isinstance(threshold, str) else None
    pairs, estimate = ranking.mined(Rows.of(x, "x"), Rows.of(y, "y"), k, margin, retrieval, options, estimate_with)
    return take(pairs, are_above(pairs.score, estimate.threshold if estimate else cast(float | None, threshold)))


def score_pairs(
    x: Matrix | Rows,
    y: Matrix | Rows,
    k: int = 4,
    margin: str = "ratio",
    *,
    src: Indices | None = None,
    tgt: Indices | None = None,
    **options: Unpack[SearchOptions],
) -> Tensor:
    """The margin of each row of x with the same row of y, or of row `src[i]` with row `tgt[i]`.

    Neighbours are sought in all of the other side. A pair with a row that is zero or not finite scores NaN, and
    so does a ratio to a mean that is not positive.
    """
    check_choice("margin", margin, MARGINS)
    x = Rows.of(x, "x")
    y = Rows.of(y, "y")
    sources = _check_indices("src", src, len(x))
    targets = _check_indices("tgt", tgt, len(y))
    if len(sources) != len(targets):
        raise MnmtError(f"cannot pair {len(sources)} rows of x with {len(targets)} rows of y")
    return ranking.aligned(x, y, k, margin, (sources, targets), options, estimate_with=None).pairs.score


@_on_the_host()
def two_way_top_k(
    x: Matrix | Rows, y: Matrix | Rows, k: int = 4, **options: Unpack[SearchOptions]
) -> tuple[Neighbours, Neighbours]:
    """x's nearest in y, and y's nearest in x, by cosine. In each, k is at most the other side's usable rows."""
    x = Rows.of(x, "x")
    y = Rows.of(y, "y")
    found = search(x, y, k, Options(**options))
    forward = _neighbours(found.job.best[X], rows=len(x), usable=found.usable[X], other_usable=found.usable[Y])
    backward = _neighbours(found.job.best[Y], rows=len(y), usable=found.usable[Y], other_usable=found.usable[X])
    return forward, backward


def _neighbours(best: Tensor, *, rows: int, usable: Tensor, other_usable: Tensor) -> Neighbours:
    """Spreads the keys of one side's usable rows over all its `rows`, with the caller's indices."""
    keys = best[:, : len(other_usable)]
    shape = (rows, keys.shape[1])
    index = torch.full(shape, -1)
    cosine = torch.full(shape, -torch.inf, dtype=torch.float32)
    callers_index = torch.cat([other_usable, torch.tensor([-1])])  # a missing neighbour's −1 picks this last entry
    index[usable] = callers_index[indices_of(keys)]
    cosine[usable] = scores_of(keys)
    return Neighbours(index, cosine)


def _check_indices(name: str, given: Indices | None, rows: int) -> Tensor:
    """The `given` row numbers as int64 on the CPU. None stands for all the rows."""
    if given is None:
        return torch.arange(rows, device="cpu")
    indices = given.cpu() if isinstance(given, Tensor) else torch.from_numpy(np.array(given))
    wrong_type = indices.is_floating_point() or indices.dtype == torch.bool
    if indices.ndim != 1 or (len(indices) > 0 and wrong_type):  # an empty list arrives as floats
        raise MnmtError(f"{name} must be a list of row numbers, got {list(indices.shape)} {indices.dtype}")
    indices = indices.long()
    wrong = indices[(indices < 0) | (indices >= rows)]
    if len(wrong) > 0:
        raise MnmtError(f"{name} holds {int(wrong[0])}, and that side has {rows} rows")
    return indices
