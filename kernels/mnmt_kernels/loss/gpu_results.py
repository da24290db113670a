"""From a whole row's sums to its loss, and to the columns that it saves."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from mnmt_kernels.loss.gpu_tiles import (
    ENTROPY,
    KL_AB,
    KL_BA,
    PAIRED,
    SLICED,
    SMOOTH_A,
    STATS,
    WEIGHTED,
    scaled,
    seen_from_b,
    times_or_zero,
)
from mnmt_kernels.loss.terms import Saved

SAVED_WIDTH = tl.constexpr(Saved.WIDTH)


class SavedRow(NamedTuple):
    """The columns of `Saved`, in their order."""

    max_a: Any
    log_sum_a: Any
    soft_log_sum_a: Any
    max_b: Any
    log_sum_b: Any
    kl_ab: Any
    kl_ba: Any
    kl_am: Any
    kl_bm: Any
    mass: Any
    nll: Any
    ce_a: Any
    ce_b: Any
    entropy: Any
    correct: Any
    counted: Any


@triton.jit
def is_kept(target, ignore_index):
    return target == target if ignore_index is None else target != ignore_index


@triton.jit
def is_in_range(target, vocab, WORK: tl.constexpr):
    is_not_past = target <= vocab if SLICED & WORK else target < vocab
    return (target >= 0) & is_not_past


@triton.jit
def is_counted(target, ignore_index, vocab, WORK: tl.constexpr):
    """The assertion holds only in a kernel with debug=True."""
    kept = is_kept(target, ignore_index)
    in_range = is_in_range(target, vocab, WORK)
    tl.device_assert(in_range | ~kept, "mnmt: a target is outside the vocabulary and is not ignore_index")
    return kept & in_range


@triton.jit
def _nll(sums, at_target, is_here, gain, WORK: tl.constexpr):
    return tl.where(is_here, tl.log(sums.exp) + scaled(sums.top - at_target, gain, WORK), 0.0)


@triton.jit
def _cross_entropy(sums, weighted_nll, mean_weight, terms, vocab, WORK: tl.constexpr):
    result = weighted_nll
    if SMOOTH_A & WORK:
        over_all = mean_weight * tl.log(sums.exp) - sums.shifted / vocab
        result = (1 - terms.smoothing) * weighted_nll + times_or_zero(terms.smoothing * terms.share, over_all)
    return result


@triton.jit
def _z_loss(sums, gain, terms):
    logsumexp = gain * sums.top + tl.log(sums.exp)
    return times_or_zero(terms.z_loss, logsumexp * logsumexp)


@triton.jit
def _kl(sums, other_sums):
    return sums.cross / sums.soft_exp + tl.log(other_sums.soft_exp / sums.soft_exp)


@triton.jit
def _is_argmax(summary, target):
    """As in torch's argmax, the first of equal logits wins."""
    return target.is_here & (target.a >= summary.a.top) & (target.a > summary.earlier)


@triton.jit
def row_results(summary, target, terms, vocab, WORK: tl.constexpr):
    """The loss, but for the JS term, and the `SavedRow`."""
    a = summary.a
    b = summary.b
    mean_weight = summary.columns / vocab if WEIGHTED & WORK else 1.0
    mass = (1 - terms.smoothing) * target.weight + terms.smoothing * terms.share * mean_weight
    nll = _nll(a, target.a, target.is_here, terms.gain_a, WORK)
    ce_a = _cross_entropy(a, times_or_zero(target.weight, nll), mean_weight, terms, vocab, WORK)
    kl_ab = _kl(a, b) if KL_AB & WORK else 0.0
    kl_ba = _kl(b, a) if KL_BA & WORK else 0.0
    loss = times_or_zero(terms.w0, ce_a + _z_loss(a, terms.gain_a, terms))
    loss += times_or_zero(terms.k0, kl_ab)
    loss += times_or_zero(terms.k1, kl_ba)

    max_b = 0.0
    log_sum_b = 0.0
    ce_b = 0.0
    if PAIRED & WORK:
        max_b = b.top
        log_sum_b = tl.log(b.exp)
        nll_b = _nll(b, target.b, target.is_here, terms.gain_b, WORK)
        ce_b = _cross_entropy(b, times_or_zero(target.weight, nll_b), mean_weight, terms, vocab, seen_from_b(WORK))
        loss += times_or_zero(terms.w1, ce_b + _z_loss(b, terms.gain_b, terms))

    return loss, SavedRow(
        max_a=a.top,
        log_sum_a=tl.log(a.exp),
        soft_log_sum_a=tl.log(a.soft_exp),
        max_b=max_b,
        log_sum_b=log_sum_b,
        kl_ab=kl_ab,
        kl_ba=kl_ba,
        kl_am=0.0,
        kl_bm=0.0,
        mass=mass,
        nll=nll,
        ce_a=ce_a,
        ce_b=ce_b,
        entropy=tl.log(a.exp) - a.moment / a.exp if ENTROPY & WORK else 0.0,
        correct=tl.where(_is_argmax(summary, target) & (nll == nll), 1.0, 0.0) if STATS & WORK else 0.0,
        counted=1.0,
    )


@triton.jit
def store_results(losses, saved, index, counted, loss, kept):
    """An ignored row gets zeros."""
    tl.store(losses + index, tl.where(counted, loss, 0.0))
    for column in tl.static_range(SAVED_WIDTH):
        tl.store(saved + index * SAVED_WIDTH + column, tl.where(counted, kept[column], 0.0))


@triton.jit
def load_saved(saved, index):
    """The compiler drops the loads of the columns that are not used."""
    at = saved + index.to(tl.int64) * SAVED_WIDTH
    return SavedRow(
        max_a=tl.load(at),
        log_sum_a=tl.load(at + 1),
        soft_log_sum_a=tl.load(at + 2),
        max_b=tl.load(at + 3),
        log_sum_b=tl.load(at + 4),
        kl_ab=tl.load(at + 5),
        kl_ba=tl.load(at + 6),
        kl_am=tl.load(at + 7),
        kl_bm=tl.load(at + 8),
        mass=tl.load(at + 9),
        nll=tl.load(at + 10),
        ce_a=tl.load(at + 11),
        ce_b=tl.load(at + 12),
        entropy=tl.load(at + 13),
        correct=tl.load(at + 14),
        counted=tl.load(at + 15),
    )
