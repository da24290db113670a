"""What every backend agrees on: the loss's weights, the sums they call for, and what a row saves.

reference.py has the formulas. csrc/loss/loss.h mirrors `Work`, `Saved` and `Terms`.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Work:
    """Flags for what a call needs. Plain integers, which Triton and `torch.compile` both fold.

    A flag of side b is that of side a, shifted left by one.
    """

    PAIRED = 1  # b is read
    SMOOTH_A = 2  # the sum of a's logits, for label smoothing
    SMOOTH_B = 4
    KL_AB = 8  # KL(p‖q)
    KL_BA = 16  # KL(q‖p)
    SCALED = 32  # a gain is not 1
    TEMPERED = 64  # the divergences see a at another temperature than its cross-entropy does
    MIXED = 128  # KL(p‖m) and KL(q‖m), which take a second pass
    CAPPED_A = 256  # a goes through tanh
    CAPPED_B = 512
    WEIGHTED = 1024  # there are class weights
    SLICED = 2048  # the columns are some of the classes, and a target equal to their number lies elsewhere
    STATS = 4096  # `Saved.CORRECT`, and every term whatever its weight
    ENTROPY = 8192


class Saved:
    """Columns of the [rows, WIDTH] tensor that the forward keeps. What was not asked for is 0."""

    # The maximum stays apart from the log of the sum: added, a large offset would round the log away.
    MAX_A = 0  # after the tanh, if there is one, and before the gain
    LOG_SUM_A = 1  # log Σ exp(x), where x = gain_a·(a − MAX_A)
    SOFT_LOG_SUM_A = 2  # log Σ exp(soften·x)
    MAX_B = 3
    LOG_SUM_B = 4
    KL_AB = 5  # KL(p‖q)
    KL_BA = 6  # KL(q‖p)
    KL_AM = 7  # KL(p‖m)
    KL_BM = 8  # KL(q‖m)
    MASS = 9  # the sum of the smoothed target: 1, but for class weights or a slice
    NLL = 10  # a's −log p[target]
    CE_A = 11  # a's cross-entropy with the smoothed target
    CE_B = 12
    ENTROPY = 13  # a's
    CORRECT = 14  # 1 if a's argmax is the target
    COUNTED = 15  # 1 unless the row is ignored
    WIDTH = 16


class Terms(NamedTuple):
    """loss = w0·CE(a) + w1·CE(b) + k0·KL(p‖q) + k1·KL(q‖p) + js·JS(p, q).

    `js` and `soften` are for a teacher: with either, b gets no gradient. With `js`, k0 and k1 are 0.
    """

    w0: float
    w1: float
    k0: float
    k1: float
    smoothing: float  # the smoothed target has smoothing/V on every class
    z_loss: float = 0.0  # each CE gains z_loss·logsumexp²
    js: float = 0.0
    beta: float = 0.0  # q's share of the mixture m; 0 where there is no JS
    soften: float = 1.0  # p = softmax(soften·a), while CE(a) is of softmax(a)
    # A side's logits z stand for gain·tanh(squash·z), or for gain·z where squash is 0.
    gain_a: float = 1.0
    squash_a: float = 0.0
    gain_b: float = 1.0
    squash_b: float = 0.0
    share: float = 1.0  # of all the classes, that these columns are

    @classmethod
    def needing(cls, work: int) -> "Terms":
        """A loss that needs no work but this, for checking or timing the kernels that do it."""
        smoothed = work & (Work.SMOOTH_A | Work.SMOOTH_B)
        has_teacher = work & (Work.TEMPERED | Work.MIXED)
        has_ce_a = work & Work.SMOOTH_A or not smoothed
        has_ce_b = work & Work.PAIRED and not has_teacher and (work & Work.SMOOTH_B or not smoothed)
        has_kl = not work & Work.MIXED
        return cls(
            w0=0.9 if has_ce_a else 0.0,
            w1=0.6 if has_ce_b else 0.0,
            k0=0.7 if has_kl and work & Work.KL_AB else 0.0,
            k1=1.3 if has_kl and work & Work.KL_BA else 0.0,
            smoothing=0.1 if smoothed else 0.0,
            z_loss=0.001,
            js=1.1 if work & Work.MIXED else 0.0,
            beta=0.3 if work & Work.MIXED else 0.0,
            soften=0.5 if work & Work.TEMPERED else 1.0,
            gain_a=1.5 if work & Work.SCALED else 1.0,
            squash_a=0.2 if work & Work.CAPPED_A else 0.0,
            gain_b=1.2 if work & Work.SCALED else 1.0,
            squash_b=0.3 if work & Work.CAPPED_B else 0.0,
            share=0.4 if work & Work.SLICED else 1.0,
        )

    @property
    def paired(self) -> bool:
        """Whether the loss depends on the second row."""
        return bool(self.w1 or self.k0 or self.k1 or self.js)

    def work(self, *, stats: int = 0, has_pair: bool = False, weighted: bool = False) -> int:
        """What this loss needs. `stats` is 0, or STATS with or without ENTROPY; they report terms of no weight too."""
        compares = stats and has_pair
        work = stats
        if self.paired or compares:
            work |= Work.PAIRED
        if self.k0 or compares:
            work |= Work.KL_AB
        if self.k1 or compares:
            work |= Work.KL_BA
        if self.js or (compares and self.beta):
            work |= Work.MIXED
        if self.smoothing and (self.w0 or stats):
            work |= Work.SMOOTH_A
        if self.smoothing and self.w1:
            work |= Work.SMOOTH_B
        if weighted:
            work |= Work.WEIGHTED
        if self.share != 1:
            work |= Work.SLICED
        return work | self._transforms(paired=bool(work & Work.PAIRED))

    def _transforms(self, paired: bool) -> int:
        work = 0
        if self.gain_a != 1 or (paired and self.gain_b != 1):
            work |= Work.SCALED
        if self.squash_a:
            work |= Work.CAPPED_A
        if paired and self.squash_b:
            work |= Work.CAPPED_B
        if paired and self.soften != 1:
            work |= Work.TEMPERED
        return work


class Top(NamedTuple):
    """A teacher's best classes, which stand in for b. top_k.py has the loss."""

    indices: Tensor  # [rows, k], int64. −1 is an unused slot, and the number of columns a class in another slice
    log_probs: Tensor  # [rows, k], of the softmax over all the classes

    @classmethod
    def of(cls, indices: Tensor, log_probs: Tensor) -> "Top":
        """From two tensors [..., k]."""
        slots = indices.shape[-1]
        return cls(indices.reshape(-1, slots).long().contiguous(), log_probs.reshape(-1, slots).contiguous())


class Rows(NamedTuple):
    """One call's inputs, as a backend gets them: at least one row, checked and in a fixed form."""

    a: Tensor  # [inner, V] or [outer, inner, V], any strides; so logits[:, :-1] passes without a copy
    b: Tensor | None  # the same shape, and a teacher's own dtype; None without Work.PAIRED
    target: Tensor  # [outer·inner], int64, contiguous
    terms: Terms  # all floats
    work: int
    class_weight: Tensor | None = None  # [V], contiguous, in the loss's dtype
    top: Top | None = None  # no backend gets rows that have one

    @property
    def trained(self) -> int:
        """The work of the gradient, which leaves out what only the stats ask for."""
        return self.terms.work(weighted=self.class_weight is not None)

    def for_gradient(self) -> "Rows":
        """These rows, with no more than their gradient reads."""
        return self._replace(b=self.b if self.terms.paired else None, work=self.trained)


class Writes(NamedTuple):
    """Which logits a fused call replaces by their gradients."""

    a: bool
    b: bool


class Variant(NamedTuple):
    """What tells one call's kernels from another's, beside the dtype of a."""

    vocab: int
    work: int
    writes: Writes | None = None  # None: a forward, and a backward of its own
    dtype_b: torch.dtype | None = None  # None: as a


def loss_dtype(logits_dtype: torch.dtype) -> torch.dtype:
    """The dtype of the loss and of every sum: float32, unless the logits are float64."""
    return torch.float64 if logits_dtype == torch.float64 else torch.float32


def empty_saved(rows: int, like: Tensor) -> Tensor:
    """Room for what each row saves."""
    return like.new_empty(rows, Saved.WIDTH, dtype=loss_dtype(like.dtype))


def empty_results(rows: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Room for the loss of each row and for what it saves."""
    saved = empty_saved(rows, like)
    return saved.new_empty(rows), saved
