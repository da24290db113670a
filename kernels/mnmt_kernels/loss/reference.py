"""The "torch" backend: the formulas in plain torch, for any device and for float64.

With rows a and b, p = softmax(a), q = softmax(b), and s the smoothed target:

    loss     = w0·CE(p) + w1·CE(q) + k0·KL(p‖q) + k1·KL(q‖p)
    ∂loss/∂a = w0·(p − s) + k0·p·(log p − log q − KL(p‖q)) + k1·(p − q)
    ∂loss/∂b = w1·(q − s) + k1·q·(log q − log p − KL(q‖p)) + k0·(q − p)
"""

import torch
from torch import Tensor

from mnmt_kernels.loss.terms import Rows, Saved, Work, Writes, loss_dtype

#: The most row-sized float tensors that the code below holds at once, for each row.
TEMPORARIES = 10


def prepare_output(fresh: Tensor) -> None:
    """Nothing to do."""


def forward(rows: Rows, ignore_index: int | None, loss: Tensor, saved: Tensor) -> None:
    """Fills `loss` [rows] and `saved` [rows, Saved.WIDTH]. An ignored row gets zeros."""
    w0, w1, k0, k1, smoothing = rows.terms
    counted = torch.ones_like(rows.target, dtype=torch.bool)
    if ignore_index is not None:
        counted = rows.target != ignore_index
    target = rows.target.where(counted, 0)
    loss.zero_()
    saved.zero_()

    a = _widen(rows.a)
    log_p = _log_softmax(a, saved[:, Saved.MAX_A], saved[:, Saved.LOG_SUM_A])
    ce = _cross_entropy(log_p, target, smoothing)
    if w0:
        loss += w0 * ce
    if rows.b is not None:
        log_q = _log_softmax(_widen(rows.b), saved[:, Saved.MAX_B], saved[:, Saved.LOG_SUM_B])
        if rows.work & Work.KL_AB:
            saved[:, Saved.KL_AB] = _times_or_zero(log_p.exp(), log_p - log_q).sum(1)
        if w1:
            loss += w1 * _cross_entropy(log_q, target, smoothing)
        if k0:
            loss += k0 * saved[:, Saved.KL_AB]
        if k1:
            saved[:, Saved.KL_BA] = _times_or_zero(log_q.exp(), log_q - log_p).sum(1)
            loss += k1 * saved[:, Saved.KL_BA]
    if rows.work & Work.STATS:
        saved[:, Saved.NLL] = _cross_entropy(log_p, target, 0.0)
        saved[:, Saved.CE] = ce
        saved[:, Saved.CORRECT] = (a.argmax(1) == target) & ~saved[:, Saved.NLL].isnan()
    saved[:, Saved.COUNTED] = 1
    loss.masked_fill_(~counted, 0)
    saved.masked_fill_(~counted[:, None], 0)


def backward(rows: Rows, saved: Tensor, upstream: Tensor, grad_a: Tensor | None, grad_b: Tensor | None) -> None:
    """Fills the gradients that are not None, each row scaled by `upstream` [rows]."""
    w0, w1, k0, k1, smoothing = rows.terms
    column = saved.T.unsqueeze(2)  # [Saved.WIDTH, rows, 1]
    counted = column[Saved.COUNTED] != 0
    log_p = _widen(rows.a) - column[Saved.MAX_A] - column[Saved.LOG_SUM_A]
    log_q = log_p  # without a pair, no term reads it
    if rows.b is not None:
        log_q = _widen(rows.b) - column[Saved.MAX_B] - column[Saved.LOG_SUM_B]
    s = torch.full_like(log_p, smoothing / log_p.shape[1])
    s.scatter_(1, rows.target[:, None].where(counted, 0), 1 - smoothing + smoothing / log_p.shape[1])

    def write(out: Tensor, log_p: Tensor, log_q: Tensor, kl: Tensor, w0: float, k0: float, k1: float) -> None:
        """∂loss/∂a. With the sides swapped it is ∂loss/∂b."""
        p = log_p.exp()
        gradient = w0 * (p - s)
        if k0:
            gradient += k0 * _times_or_zero(p, log_p - log_q - kl)
        if k1:
            gradient += k1 * (p - log_q.exp())
        out.copy_((gradient * upstream[:, None]).where(counted, 0).reshape(out.shape))

    if grad_a is not None:
        write(grad_a, log_p, log_q, column[Saved.KL_AB], w0, k0, k1)
    if grad_b is not None:
        write(grad_b, log_q, log_p, column[Saved.KL_BA], w1, k1, k0)


def fused(rows: Rows, ignore_index: int | None, upstream: Tensor, loss: Tensor, saved: Tensor, writes: Writes) -> None:
    """Both passes, with the gradients written over the logits."""
    forward(rows, ignore_index, loss, saved)
    backward(rows, saved, upstream, rows.a if writes.a else None, rows.b if writes.b else None)


def _widen(logits: Tensor) -> Tensor:
    return logits.flatten(0, 1).to(loss_dtype(logits.dtype))


def _log_softmax(logits: Tensor, saved_max: Tensor, saved_log_sum: Tensor) -> Tensor:
    """Of logits [rows, V]. It also fills the two saved columns, from which the backward takes it again."""
    saved_max.copy_(logits.amax(1))
    shifted = logits - saved_max[:, None]
    saved_log_sum.copy_(shifted.exp().sum(1).log())
    return shifted - saved_log_sum[:, None]


def _cross_entropy(log_p: Tensor, target: Tensor, smoothing: float) -> Tensor:
    nll = -log_p.gather(1, target[:, None]).squeeze(1)
    return (1 - smoothing) * nll - smoothing * log_p.mean(1) if smoothing else nll


def _times_or_zero(weight: Tensor, value: Tensor) -> Tensor:
    """A masked class adds nothing, though its log-ratio is not finite."""
    return weight * value.masked_fill(weight == 0, 0)
