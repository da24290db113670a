"""The "torch" backend: the formulas in plain torch, for any device and for float64.

With rows a and b, p = softmax(a), q = softmax(b), and s the smoothed target:

    loss     = w0·CE(a) + w1·CE(b) + k0·KL(p‖q) + k1·KL(q‖p)
    ∂loss/∂a = w0·(p − s) + k0·p·(log p − log q − KL(p‖q)) + k1·(p − q)
    ∂loss/∂b = w1·(q − s) + k1·q·(log q − log p − KL(q‖p)) + k0·(q − p)

The options change that as follows.

- A scale or a cap: a stands for gain·tanh(squash·a), and its gradient takes that function's slope. Likewise b.
- Class weights multiply s, whose sum is then `mass`. A z-loss adds z_loss·logsumexp(a)² to CE(a). With both, the
  cross-entropy's p − s becomes (mass + 2·z_loss·logsumexp(a))·p − s.
- A temperature: the divergences take p = softmax(soften·a), and their gradient is multiplied by `soften`.
- Jensen-Shannon: with m = (1 − beta)·p + beta·q, the loss gains js·((1 − beta)·KL(p‖m) + beta·KL(q‖m)), and
  ∂loss/∂a gains js·(1 − beta)·p·(log p − log m − KL(p‖m)).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mnmt_kernels.loss.terms import Rows, Saved, Terms, Work, Writes, loss_dtype


class _Side(NamedTuple):
    """One side of some rows, taken up again from what the forward saved. Tensors are [rows, V] or [rows, 1]."""

    log_own: Tensor  # the log-softmax that the cross-entropy sees
    log_p: Tensor  # and the one that the divergences see
    logsumexp: Tensor
    kl: Tensor  # from this side to the other
    slope: Tensor | float  # of the scale and the cap
    soften: float
    ce_weight: float
    kl_weight: float


def temporaries(work: int) -> int:
    """The most row-sized float tensors that this backend holds at once, for each row."""
    has_more = work & (Work.TEMPERED | Work.MIXED | Work.CAPPED_A | Work.CAPPED_B)
    return 15 if has_more else 10


def prepare_output(fresh: Tensor) -> None:
    """Nothing to do."""


def forward(rows: Rows, ignore_index: int | None, loss: Tensor, saved: Tensor) -> None:
    """Fills `loss` [rows] and `saved` [rows, Saved.WIDTH], but for the JS term. An ignored row gets zeros."""
    terms = rows.terms
    counted = torch.ones_like(rows.target, dtype=torch.bool)
    if ignore_index is not None:
        counted = rows.target != ignore_index
    target = _Target(rows, counted)
    saved.zero_()
    column = saved.T

    a = squashed(rows.a, terms.squash_a, saved.dtype)
    log_p = _log_softmax(a, terms.gain_a, column[Saved.MAX_A], column[Saved.LOG_SUM_A])
    column[Saved.MASS] = target.mass()
    column[Saved.NLL] = target.nll(log_p)
    column[Saved.CE_A] = target.cross_entropy(log_p, smoothed=bool(rows.work & Work.SMOOTH_A))
    if rows.work & Work.ENTROPY:
        column[Saved.ENTROPY] = -times_or_zero(log_p.exp(), log_p).sum(1)
    if rows.work & Work.STATS:
        column[Saved.CORRECT] = (a.argmax(1) == rows.target) & ~column[Saved.NLL].isnan()

    column[Saved.SOFT_LOG_SUM_A] = column[Saved.LOG_SUM_A]
    if rows.work & Work.TEMPERED:
        log_p = _log_softmax(a, terms.soften * terms.gain_a, column[Saved.MAX_A], column[Saved.SOFT_LOG_SUM_A])
    if rows.b is not None:
        b = squashed(rows.b, terms.squash_b, saved.dtype)
        log_q = _log_softmax(b, terms.gain_b, column[Saved.MAX_B], column[Saved.LOG_SUM_B])
        column[Saved.CE_B] = target.cross_entropy(log_q, smoothed=bool(rows.work & Work.SMOOTH_B))
        if rows.work & Work.KL_AB:
            column[Saved.KL_AB] = _kl(log_p, log_q)
        if rows.work & Work.KL_BA:
            column[Saved.KL_BA] = _kl(log_q, log_p)

    column[Saved.COUNTED] = 1
    saved.masked_fill_(~counted[:, None], 0)
    loss.copy_(loss_of(saved, terms))


def mixture(rows: Rows, saved: Tensor) -> None:
    """Fills `Saved.KL_AM` and `Saved.KL_BM`, which need the forward's sums."""
    a, b = _sides(rows, saved)
    log_m = _log_mixture(a.log_p, b.log_p, rows.terms.beta)
    counted = saved[:, Saved.COUNTED] != 0
    saved[:, Saved.KL_AM] = _kl(a.log_p, log_m).where(counted, 0)
    saved[:, Saved.KL_BM] = _kl(b.log_p, log_m).where(counted, 0)


def loss_of(saved: Tensor, terms: Terms) -> Tensor:
    """Each row's loss, from its saved columns. A term with no weight adds nothing, even where it is infinite."""
    column = saved.T
    ce_a = column[Saved.CE_A]
    ce_b = column[Saved.CE_B]
    if terms.z_loss:
        ce_a = ce_a + terms.z_loss * (terms.gain_a * column[Saved.MAX_A] + column[Saved.LOG_SUM_A]).square()
        ce_b = ce_b + terms.z_loss * (terms.gain_b * column[Saved.MAX_B] + column[Saved.LOG_SUM_B]).square()
    weighted_terms = [
        (terms.w0, ce_a),
        (terms.w1, ce_b),
        (terms.k0, column[Saved.KL_AB]),
        (terms.k1, column[Saved.KL_BA]),
        (terms.js * (1 - terms.beta), column[Saved.KL_AM]),
        (terms.js * terms.beta, column[Saved.KL_BM]),
    ]
    loss = saved.new_zeros(len(saved))
    for weight, term in weighted_terms:
        if weight:
            loss += weight * term
    return loss


def backward(rows: Rows, saved: Tensor, upstream: Tensor, grad_a: Tensor | None, grad_b: Tensor | None) -> None:
    """Fills the gradients that are not None, each row scaled by `upstream` [rows]."""
    terms = rows.terms
    column = saved.T.unsqueeze(2)  # [Saved.WIDTH, rows, 1]
    counted = column[Saved.COUNTED] != 0
    s = _Target(rows, counted.squeeze(1)).smoothed()
    a, b = _sides(rows, saved)

    def write(out: Tensor, own: _Side, other: _Side) -> None:
        """∂loss/∂a. With the sides swapped it is ∂loss/∂b."""
        mass: Tensor | float = column[Saved.MASS] if rows.work & Work.WEIGHTED else 1.0
        if terms.z_loss:
            mass = mass + 2 * terms.z_loss * own.logsumexp
        gradient = own.ce_weight * (mass * own.log_own.exp() - s)
        p = own.log_p.exp()
        if own.kl_weight:
            gradient += own.soften * own.kl_weight * times_or_zero(p, own.log_p - other.log_p - own.kl)
        if other.kl_weight:
            gradient += own.soften * other.kl_weight * (p - other.log_p.exp())
        if terms.js:
            log_ratio = own.log_p - _log_mixture(own.log_p, other.log_p, terms.beta)
            gradient += own.soften * terms.js * (1 - terms.beta) * times_or_zero(p, log_ratio - column[Saved.KL_AM])
        gradient *= own.slope * upstream[:, None]
        out.copy_(gradient.where(counted, 0).reshape(out.shape))

    if grad_a is not None:
        write(grad_a, a, b)
    if grad_b is not None:
        write(grad_b, b, a)


def fused(rows: Rows, ignore_index: int | None, upstream: Tensor, loss: Tensor, saved: Tensor, writes: Writes) -> None:
    """Both passes, with the gradients written over the logits."""
    forward(rows, ignore_index, loss, saved)
    backward(rows, saved, upstream, rows.a if writes.a else None, rows.b if writes.b else None)


def times_or_zero(weight: Tensor, value: Tensor) -> Tensor:
    """A masked class adds nothing, though its log-ratio is not finite."""
    return weight * value.masked_fill(weight == 0, 0)


class _Target:
    """The smoothed target s of each row: an even spread, with 1 − smoothing more at the target, times the weights."""

    def __init__(self, rows: Rows, counted: Tensor) -> None:
        self.vocab = rows.a.shape[-1]
        self.class_weight = rows.class_weight
        self.spread = rows.terms.smoothing * rows.terms.share  # over these columns
        self.is_here = counted & (rows.target != self.vocab) if rows.work & Work.SLICED else counted
        self.column = rows.target.where(self.is_here, 0)[:, None]
        self.smoothing = rows.terms.smoothing
        self.weight = self.is_here.to(loss_dtype(rows.a.dtype))  # [rows], of the target's class
        if self.class_weight is not None:
            self.weight *= self.class_weight[self.column[:, 0]]

    def mass(self) -> Tensor:
        mean_weight = 1 if self.class_weight is None else self.class_weight.mean()
        return (1 - self.smoothing) * self.weight + self.spread * mean_weight

    def nll(self, log_p: Tensor) -> Tensor:
        return -log_p.gather(1, self.column).squeeze(1).where(self.is_here, 0)

    def cross_entropy(self, log_p: Tensor, smoothed: bool) -> Tensor:
        nll = times_or_zero(self.weight, self.nll(log_p))
        if not smoothed:
            return nll
        if not self.spread:
            return (1 - self.smoothing) * nll
        weighted = log_p if self.class_weight is None else times_or_zero(self.class_weight, log_p)
        return (1 - self.smoothing) * nll - self.spread * weighted.mean(1)

    def smoothed(self) -> Tensor:
        """s itself, [rows, V]."""
        uniform = self.spread / self.vocab
        s = self.weight.new_full((len(self.weight), self.vocab), uniform)
        at_column = s[:, :1].masked_fill(self.is_here[:, None], 1 - self.smoothing + uniform)
        s.scatter_(1, self.column, at_column)
        return s if self.class_weight is None else s.mul_(self.class_weight)


def squashed(logits: Tensor, squash: float, dtype: torch.dtype) -> Tensor:
    """[rows, V]. An infinite logit stays as it is: a masked class stays masked, and an overflow is still seen."""
    wide = logits.flatten(0, -2).to(dtype)
    return (squash * wide).tanh().where(wide.isfinite(), wide) if squash else wide


def _log_softmax(logits: Tensor, gain: float, saved_max: Tensor, saved_log_sum: Tensor) -> Tensor:
    """Of gain·logits [rows, V]. It also fills the two saved columns, from which the backward takes it again."""
    saved_max.copy_(logits.amax(1).clamp(min=torch.finfo(logits.dtype).min))  # a slice may be all masked
    x = (logits - saved_max[:, None]).mul_(gain)
    saved_log_sum.copy_(x.exp().sum(1).log())
    return x.sub_(saved_log_sum[:, None])


def _sides(rows: Rows, saved: Tensor) -> tuple[_Side, _Side]:
    """Without a pair, a stands in for b, and no term reads it."""
    terms = rows.terms
    column = saved.T.unsqueeze(2)

    a = squashed(rows.a, terms.squash_a, saved.dtype)
    x = (a - column[Saved.MAX_A]).mul_(terms.gain_a)
    log_own = x - column[Saved.LOG_SUM_A]
    side_a = _Side(
        log_own=log_own,
        log_p=terms.soften * x - column[Saved.SOFT_LOG_SUM_A] if rows.work & Work.TEMPERED else log_own,
        logsumexp=terms.gain_a * column[Saved.MAX_A] + column[Saved.LOG_SUM_A],
        kl=column[Saved.KL_AB],
        slope=slope(a, terms.gain_a, terms.squash_a),
        soften=terms.soften,
        ce_weight=terms.w0,
        kl_weight=terms.k0,
    )
    if rows.b is None:
        return side_a, side_a._replace(ce_weight=0.0, kl_weight=0.0)

    b = squashed(rows.b, terms.squash_b, saved.dtype)
    log_q = (b - column[Saved.MAX_B]).mul_(terms.gain_b).sub_(column[Saved.LOG_SUM_B])
    side_b = _Side(
        log_own=log_q,
        log_p=log_q,
        logsumexp=terms.gain_b * column[Saved.MAX_B] + column[Saved.LOG_SUM_B],
        kl=column[Saved.KL_BA],
        slope=slope(b, terms.gain_b, terms.squash_b),
        soften=1.0,
        ce_weight=terms.w1,
        kl_weight=terms.k1,
    )
    return side_a, side_b


def slope(tanh: Tensor, gain: float, squash: float) -> Tensor | float:
    """The derivative of gain·tanh(squash·z), from the tanh; or that of gain·z."""
    return gain * squash * (1 - tanh.square()).clamp_(min=0) if squash else gain


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return times_or_zero(log_p.exp(), log_p - log_q).sum(1)


def _log_mixture(log_p: Tensor, log_q: Tensor, beta: float) -> Tensor:
    return torch.logaddexp(log_p + math.log1p(-beta), log_q + math.log(beta))
