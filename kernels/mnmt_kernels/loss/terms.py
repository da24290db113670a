"""What every backend agrees on: the loss's weights, the sums they call for, and what a row saves.

csrc/loss/loss.h mirrors `Work`, `Saved` and `Terms`.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Work:
    """Flags for the sums that a call needs. Plain integers, which Triton and `torch.compile` both fold."""

    PAIRED = 1  # b is read
    SMOOTH_A = 2  # the sum of a's logits, for label smoothing
    SMOOTH_B = 4
    KL_AB = 8  # KL(p‖q)
    KL_BA = 16  # KL(q‖p)
    STATS = 32  # `Saved.NLL`, `CE` and `CORRECT`


class Saved:
    """Columns of the [rows, WIDTH] tensor that the forward keeps. What was not asked for is 0."""

    # The maximum stays apart from the log of the sum: added, a large offset would round the log away.
    MAX_A = 0
    LOG_SUM_A = 1  # log Σ exp(a − MAX_A)
    MAX_B = 2
    LOG_SUM_B = 3
    KL_AB = 4  # KL(p‖q)
    KL_BA = 5  # KL(q‖p)
    NLL = 6  # −log p[target]
    CE = 7  # the label-smoothed cross-entropy of p
    CORRECT = 8  # 1 if a's argmax is the target
    COUNTED = 9  # 1 unless the row is ignored
    WIDTH = 10


class Terms(NamedTuple):
    """loss = w0·CE(p) + w1·CE(q) + k0·KL(p‖q) + k1·KL(q‖p), with smoothing/V on every class."""

    w0: float
    w1: float
    k0: float
    k1: float
    smoothing: float

    @classmethod
    def needing(cls, work: int) -> "Terms":
        """A loss that needs no sums but these, for checking or timing the kernels that compute them."""
        smoothed = work & (Work.SMOOTH_A | Work.SMOOTH_B)
        has_ce_a = work & Work.SMOOTH_A or not smoothed
        has_ce_b = work & Work.PAIRED and (work & Work.SMOOTH_B or not smoothed)
        return cls(
            w0=0.9 if has_ce_a else 0.0,
            w1=0.6 if has_ce_b else 0.0,
            k0=0.7 if work & Work.KL_AB else 0.0,
            k1=1.3 if work & Work.KL_BA else 0.0,
            smoothing=0.1 if smoothed else 0.0,
        )

    @property
    def paired(self) -> bool:
        """Whether the loss depends on the second row."""
        return bool(self.w1 or self.k0 or self.k1)

    def work(self, *, stats: bool = False, has_pair: bool = False) -> int:
        """The sums for this loss. The stats report CE(p), and KL(p‖q) of any pair, whatever their weights."""
        work = 0
        if self.paired:
            work |= Work.PAIRED
        if self.k0 or (stats and has_pair):
            work |= Work.PAIRED | Work.KL_AB
        if self.k1:
            work |= Work.KL_BA
        if self.smoothing and (self.w0 or stats):
            work |= Work.SMOOTH_A
        if self.smoothing and self.w1:
            work |= Work.SMOOTH_B
        if stats:
            work |= Work.STATS
        return work


class Rows(NamedTuple):
    """One call's inputs, as a backend gets them: at least one row, checked and in a fixed form."""

    a: Tensor  # [outer, inner, V], any strides; two row axes let logits[:, :-1] pass without a copy
    b: Tensor | None  # the same shape and dtype; None without Work.PAIRED
    target: Tensor  # [outer·inner], int64, contiguous
    terms: Terms
    work: int


class Writes(NamedTuple):
    """Which logits a fused call replaces by their gradients."""

    a: bool
    b: bool


class Variant(NamedTuple):
    """What tells one call's kernels from another's, beside the dtype."""

    vocab: int
    work: int
    writes: Writes | None = None  # None: a forward, and a backward of its own


def loss_dtype(logits_dtype: torch.dtype) -> torch.dtype:
    """The dtype of the loss and of every sum: float32, unless the logits are float64."""
    return torch.float64 if logits_dtype == torch.float64 else torch.float32


def empty_results(rows: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Room for the loss of each row and for what it saves."""
    dtype = loss_dtype(like.dtype)
    return like.new_empty(rows, dtype=dtype), like.new_empty((rows, Saved.WIDTH), dtype=dtype)
