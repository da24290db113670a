"""What a loss reports beside itself, from the columns that the kernels save for each row."""

import dataclasses

import torch
from torch import Tensor

from mnmt.losses._call import Call
from mnmt_kernels.loss.terms import Saved


@dataclasses.dataclass(frozen=True)
class LossStats:
    """Detached sums over the rows that are not ignored, whatever the reduction and the weights.

    p is the softmax of the first logits, and q that of the paired logits or the teacher's. In distillation the
    divergences are taken at the temperature, and with no target `nll`, `ce` and `correct` are 0.
    """

    nll: Tensor
    """−log p[target]."""
    ce: Tensor
    """The cross-entropy of p, with the label smoothing and the class weights, and without the z-loss."""
    kl: Tensor
    """KL(p‖q); 0 without a q."""
    correct: Tensor
    """Rows whose argmax is the target (int64)."""
    tokens: Tensor
    """Rows (int64)."""
    opposite_kl: Tensor
    """KL(q‖p)."""
    divergence: Tensor
    """The divergence that the loss trains, before alpha: the two KLs' weighted mean, or distillation's T²·D."""


@dataclasses.dataclass(frozen=True)
class TokenStats:
    """The terms of `LossStats` for each row, detached and shaped like the target. An ignored row has zeros."""

    nll: Tensor
    ce: Tensor
    kl: Tensor
    opposite_kl: Tensor
    divergence: Tensor
    entropy: Tensor
    """Of p, at a temperature of 1."""
    correct: Tensor
    """Whether the argmax is the target."""
    counted: Tensor
    """Whether the row is not ignored."""


def totals(saved: Tensor, tokens: Tensor, call: Call) -> LossStats:
    """From `saved` [rows, Saved.WIDTH], of which `tokens` rows are counted."""
    saved = _without_false_target(saved, call)
    column = saved.sum(0)
    return LossStats(
        nll=column[Saved.NLL],
        ce=column[Saved.CE_A],
        kl=column[Saved.KL_AB],
        correct=saved[:, Saved.CORRECT].sum(dtype=torch.int64),
        tokens=tokens,
        opposite_kl=column[Saved.KL_BA],
        divergence=_divergence(column, call),
    )


def by_token(saved: Tensor, shape: torch.Size, call: Call) -> TokenStats:
    """From `saved` [rows, Saved.WIDTH]. They are copies, since the backward reads `saved` again."""
    column = _without_false_target(saved, call).T.clone(memory_format=torch.contiguous_format)
    column = column.view(Saved.WIDTH, *shape)
    return TokenStats(
        nll=column[Saved.NLL],
        ce=column[Saved.CE_A],
        kl=column[Saved.KL_AB],
        opposite_kl=column[Saved.KL_BA],
        divergence=_divergence(column, call),
        entropy=column[Saved.ENTROPY],
        correct=column[Saved.CORRECT] != 0,
        counted=column[Saved.COUNTED] != 0,
    )


def _without_false_target(saved: Tensor, call: Call) -> Tensor:
    """With no target the kernels were given class 0, and what they say of it means nothing."""
    if call.has_target:
        return saved
    saved = saved.clone()
    for index in (Saved.NLL, Saved.CE_A, Saved.CORRECT):
        saved[:, index] = 0
    return saved


def _divergence(column: Tensor, call: Call) -> Tensor:
    """A term with no weight is left out, since it may be infinite."""
    reported = call.weights.reported
    beta = call.weights.beta
    weighted_columns = [
        (reported.k0, Saved.KL_AB),
        (reported.k1, Saved.KL_BA),
        (reported.js * (1 - beta), Saved.KL_AM),
        (reported.js * beta, Saved.KL_BM),
    ]
    first, *others = [weight * column[index] for weight, index in weighted_columns if weight]
    return sum(others, first)
