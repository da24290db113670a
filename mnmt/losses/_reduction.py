"""From what the kernels give for each row to what a loss returns."""

import dataclasses
from typing import Any, TypeAlias

import torch
from torch import Tensor

from mnmt.losses._options import Options
from mnmt_kernels.loss.terms import Saved


@dataclasses.dataclass(frozen=True)
class LossStats:
    """Detached sums over the rows that are not ignored, whatever the reduction and the weights."""

    nll: Tensor
    """−log p[target], where p is the softmax of the first logits."""
    ce: Tensor
    """The label-smoothed cross-entropy of p."""
    kl: Tensor
    """KL(p‖q), where q is the softmax of the paired logits; 0 without them."""
    correct: Tensor
    """Rows whose argmax is the target (int64)."""
    tokens: Tensor
    """Rows (int64)."""


#: The loss; with `return_stats=True`, the pair of it and its `LossStats`. (`Any` spares callers a cast.)
LossResult: TypeAlias = Tensor | Any


def finish(loss: Tensor, saved: Tensor, options: Options) -> LossResult:
    """Takes the rows' losses for "none" and their sum otherwise."""
    if options.reduction != "mean" and not options.return_stats:
        return loss
    tokens = saved[:, Saved.COUNTED].sum(dtype=torch.int64)
    if options.reduction == "mean":
        loss = loss / _divisor(tokens, options.normalizer, loss.dtype)
    if not options.return_stats:
        return loss
    sums = saved.sum(0)
    stats = LossStats(
        nll=sums[Saved.NLL],
        ce=sums[Saved.CE],
        kl=sums[Saved.KL_AB],
        correct=saved[:, Saved.CORRECT].sum(dtype=torch.int64),
        tokens=tokens,
    )
    return loss, stats


def _divisor(tokens: Tensor, normalizer: float | Tensor | None, dtype: torch.dtype) -> Tensor:
    """Never 0 where no row counts, so that the mean of nothing is 0. It takes no host synchronisation."""
    if normalizer is None:
        return tokens.clamp(min=1)
    if isinstance(normalizer, Tensor):
        normalizer = normalizer.reshape(()).to(dtype)
    return (tokens == 0).to(dtype) + normalizer
