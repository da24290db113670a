"""Whether a chunk in bytes is as accurate as it would be in bfloat16, from figures that the chunk has anyway.

The head's logits are known both rounded and exact, which measures the noise that the tail still has. It reaches the
loss and the gradient in proportion to the tail's probabilities. bfloat16 has a smaller share of each logit's size as
its noise, but has it at the head too, and rounds its results once more. Both errors are summed over the chunk's rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mnmt_kernels.loss import reference
from mnmt_kernels.loss.in_bytes.reference import Split
from mnmt_kernels.loss.terms import Rows, Saved, Work

_BFLOAT16 = 1.65e-3  # the root mean square of its relative rounding error
_BYTES = 0.015  # the same of the two factors of a gradient's product, together
#: The most that the median row of the weight's gradient may be off, unless bfloat16's would be worse.
WORST_MEDIAN_ROW = 0.03


class Head(NamedTuple):
    """Each row's classes that are exact. All are [rows, slots]."""

    classes: Tensor  # in order, so that one which came twice lies beside itself
    is_first: Tensor
    is_target: Tensor


class Side(NamedTuple):
    """What was measured of one side's logits."""

    head: Tensor  # [rows, slots], exact
    errors: Tensor  # [rows, slots]: of the rounded logits there, and 0 where a slot repeats or is masked
    edge: Tensor  # [rows, 1]: the least logit that was chosen for its size
    sample: Tensor  # [rows, samples]: the logits of a few fixed classes, as the loss saw them
    sample_errors: Tensor
    width: int


def least_variance(at_head: Tensor, at_sample: Tensor) -> Tensor:
    """[rows]. Likely classes and rare ones differ in their noise, and a correction for it must not overshoot."""
    return _mean_square(at_head).minimum(_mean_square(at_sample))


def _mean_square(errors: Tensor) -> Tensor:
    """[rows], over the slots that have an error."""
    return errors.square().sum(1) / (errors != 0).sum(1).clamp(min=1)


class _Softmax:
    """One side at one temperature, and what noise does to it. Figures are [rows]."""

    def __init__(self, side: Side, head: Head, gain: float, squash: float, top: Tensor, log_sum: Tensor) -> None:
        def probabilities(logits: Tensor) -> Tensor:
            return (gain * (reference.squashed(logits, squash, logits.dtype) - top[:, None]) - log_sum[:, None]).exp()

        self.side = side
        self.slope = gain * (squash or 1)
        self.p = probabilities(side.head) * head.is_first
        self.sample = probabilities(side.sample)
        edge = probabilities(side.edge)[:, 0]
        self.mass = (1 - self.p.sum(1)).maximum(edge)  # the tail's
        self.squares = self.mass * edge  # at least the tail's Σ p²

        # A hidden state's own rounding moves all its likely classes together, so their errors correlate.
        count = (side.errors != 0).sum(1)
        together = side.errors.sum(1).square() - side.errors.square().sum(1)
        shift = self.slope**2 * together / (count * (count - 1)).clamp(min=1)  # the mean square of that move
        self.scatter = self.slope**2 * _mean_square(side.errors) * (self.squares + self.mass.square() / side.width)
        self.shift_of_log_sum = shift * self.mass.square()  # variances, like `scatter`
        self.shift_of_p = shift * (self.mass * (1 - self.mass)).square()

        slopes = reference.slope(reference.squashed(side.head, squash, top.dtype), gain, squash)
        self._dense_noise = (_BFLOAT16 * slopes * side.head).nan_to_num(neginf=0).square()
        self.dense_p_error = self.dense_error(self.p * (1 - self.p))

    def dense_error(self, weights: Tensor) -> Tensor:
        """The variance that bfloat16 would give the sum of the head's logits with these weights."""
        return (weights.square() * self._dense_noise).sum(1)


class _Term(NamedTuple):
    """A part of the loss that reads one softmax."""

    weight: Tensor | float
    softmax: _Softmax
    is_cross_entropy: bool


class Guard:
    """For a chunk whose forward has filled `saved`. A figure that is not finite promises nothing."""

    def __init__(self, rows: Rows, saved: Tensor, head: Head, a: Side, b: Side | None) -> None:
        terms = self._terms = rows.terms
        self._head = head
        self._saved = saved
        column = saved.T
        own = _Softmax(a, head, terms.gain_a, terms.squash_a, column[Saved.MAX_A], column[Saved.LOG_SUM_A])
        self._own = self._p = own
        if rows.work & Work.TEMPERED:
            gain = terms.soften * terms.gain_a
            self._p = _Softmax(a, head, gain, terms.squash_a, column[Saved.MAX_A], column[Saved.SOFT_LOG_SUM_A])
        self._q = None
        if b is not None:
            self._q = _Softmax(b, head, terms.gain_b, terms.squash_b, column[Saved.MAX_B], column[Saved.LOG_SUM_B])

        self._mixed = terms.js * terms.beta * (1 - terms.beta)  # near its least, JS is this multiple of a KL
        divergence = terms.k0 + terms.k1 + self._mixed
        self._parts = [_Term(terms.w0 * column[Saved.MASS], own, True)] if terms.w0 else []
        if self._q is not None and terms.w1:
            self._parts.append(_Term(terms.w1, self._q, True))
        if divergence:
            self._parts += [_Term(divergence, each, False) for each in (self._p, self._q) if each is not None]

    def remove_noise_from_kl(self, losses: Tensor) -> None:
        """Noise alone makes two equal tails differ, by half its variance. In a mean over rows that would not cancel."""
        p, q = self._p, self._q
        if q is None:
            return
        half = least_variance(p.slope * p.side.errors - q.slope * q.side.errors, self._sample_errors_apart(q)) / 2
        for index, weight, mass in ((Saved.KL_AB, self._terms.k0, p.mass), (Saved.KL_BA, self._terms.k1, q.mass)):
            excess = (half * mass).minimum(self._saved[:, index]).clamp(min=0)
            self._saved[:, index] -= excess
            losses -= weight * excess

    def promises_the_loss(self, losses: Tensor) -> bool:
        """That the rows' losses are no further from the truth than bfloat16's would be."""
        ours = dense = losses * 0
        column = self._saved.T
        kl = column[Saved.KL_AB].maximum(column[Saved.KL_BA]).maximum(2 * (column[Saved.KL_AM] + column[Saved.KL_BM]))
        apart = (2 * kl).clamp(0, 1)  # about the mean of (1 − q/p)², by which a divergence feels a change in p
        for weight, softmax, is_cross_entropy in self._parts:
            if is_cross_entropy:
                ours = ours + weight**2 * (softmax.scatter + softmax.shift_of_log_sum)
                dense = dense + weight**2 * softmax.dense_error(softmax.p - self._head.is_target.float())
            else:
                ours = ours + weight**2 * apart * (softmax.scatter + softmax.shift_of_p)
                dense = dense + weight**2 * apart * softmax.dense_p_error
        return _is_within(ours.sum(), dense.sum())

    def promises_the_gradient(self, upstream: Tensor, gradient: Split, sampled_tail: Tensor) -> bool:
        """The same of each side's gradient in norm, and so of its products. `sampled_tail` is without the floor."""
        unit = upstream.abs().max().clamp(min=1e-30)  # so that no square overflows
        of_head = (_BFLOAT16 * gradient.of_head / unit).square().sum(1).view(-1, len(upstream))
        dense = of_head.sum(1)  # for each side that has a gradient, like `ours`
        ours = torch.zeros_like(dense)
        for weight, softmax, is_cross_entropy in self._parts:
            reached = slice(None)
            if is_cross_entropy:
                reached = slice(1, None) if softmax is self._q else slice(1)
            size = (weight * softmax.slope * upstream / unit).abs()
            dense[reached] += (size.square() * softmax.dense_p_error).sum()
            ours[reached] += (size.square() * softmax.shift_of_p).sum()
            if softmax is self._p and not is_cross_entropy:
                steepness = self._steepness(upstream, gradient.floor, sampled_tail) / unit
                size = steepness if self._q is None else size.maximum(steepness)  # with no q, the tail is one bin
            ours[reached] += (size.square() * (softmax.scatter + _BYTES**2 * softmax.squares)).sum()
        return _is_within(ours, dense)

    def has_less_noise(self) -> bool:
        """Than bfloat16 would have, even at the rare classes. That is so where their logits are far from 0."""
        side = self._own.side
        dense = (_BFLOAT16 * side.sample).nan_to_num(neginf=0).square().mean(1).mean()
        return _is_within(side.sample_errors.square().mean(1).mean() + _BYTES**2, dense)

    def _steepness(self, upstream: Tensor, floor: Tensor, sampled_tail: Tensor) -> Tensor:
        """[rows]: the divergence's gradient over p, in the tail. It is large where the two tails are far apart."""
        count = len(upstream)
        is_tail = sampled_tail[:count] != 0
        rounding = 1e-6 * floor[:count, None].abs()
        rest = (sampled_tail[:count] - self._of_cross_entropy(upstream)).abs() - rounding
        return (rest.clamp(min=0) * is_tail).sum(1) / (self._p.sample * is_tail).sum(1).clamp(min=1e-30)

    def sampled_errors(self, upstream: Tensor, sampled_tail: Tensor) -> Tensor:
        """What the logits' noise has added to `sampled_tail` [sides·rows, samples], to the first order."""
        p, q = self._p, self._q
        of_a, *of_b = sampled_tail.split(len(upstream))
        unsoftened = (self._own.slope - p.slope) * self._of_cross_entropy(upstream)
        errors = [(p.slope * of_a + unsoftened) * p.side.sample_errors]
        if q is not None:
            terms = self._terms
            weight = terms.k0 * p.sample + terms.k1 * q.sample
            if terms.js:
                weight += self._mixed * p.sample * (q.sample / p.sample.lerp(q.sample, terms.beta).clamp(min=1e-37))
            apart = upstream[:, None] * weight * self._sample_errors_apart(q)
            errors[0] += p.slope * apart
            errors += [q.slope * (tail * q.side.sample_errors - apart) for tail in of_b]
        return torch.cat(errors)

    def _of_cross_entropy(self, upstream: Tensor) -> Tensor:
        """Its part of the first side's sampled tail."""
        return upstream[:, None] * (self._terms.w0 * self._own.slope) * self._own.sample

    def _sample_errors_apart(self, q: _Softmax) -> Tensor:
        return self._p.slope * self._p.side.sample_errors - q.slope * q.side.sample_errors


def _is_within(ours: Tensor, dense: Tensor) -> bool:
    return bool(((ours <= dense) & dense.isfinite()).all())
