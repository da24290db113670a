"""From what the kernels give for each row to what a loss returns."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from mnmt.losses import _stats
from mnmt.losses._call import Call
from mnmt.losses._options import Options
from mnmt_kernels.loss import shards
from mnmt_kernels.loss.terms import Saved

#: The loss; with `return_stats`, the pair of it and its `LossStats` or `TokenStats`. (`Any` spares callers a cast.)
LossResult: TypeAlias = Tensor | Any


def of_the_kernels(options: Options) -> str:
    """The reduction to ask of `reduced_loss`, whose only mean is over the counted rows."""
    has_own_divisor = options.normalizer is not None or options.class_weight is not None
    return "sum" if options.reduction == "mean" and has_own_divisor else options.reduction


def finish(loss: Tensor, reduced: str, saved: Tensor, target: Tensor, call: Call) -> LossResult:
    """`reduced` is the reduction that `loss` has had: the one that was asked for, or "sum" on the way to "mean"."""
    options = call.options
    if options.reduction == "none":
        loss = loss.view(target.shape)
    if options.reduction == reduced and not options.return_stats:
        return loss

    tokens = saved[:, Saved.COUNTED].sum(dtype=torch.int64)
    if options.reduction != reduced:
        loss = loss / _divisor(tokens, target, call, loss.dtype)
    if options.return_stats == "tokens":
        return loss, _stats.by_token(saved, target.shape, call)
    if options.return_stats:
        return loss, _stats.totals(saved, tokens, call)
    return loss


def _divisor(tokens: Tensor, target: Tensor, call: Call, dtype: torch.dtype) -> Tensor:
    """Never 0 where no row counts, so that the mean of nothing is 0. It takes no host synchronisation."""
    normalizer = call.options.normalizer
    class_weight = call.options.class_weight
    if normalizer is None and class_weight is None:
        return tokens.clamp(min=1)
    if normalizer is None:
        assert class_weight is not None
        total = _weight_of_targets(class_weight.to(dtype), target, call)
        return total.masked_fill(total == 0, 1)
    if isinstance(normalizer, Tensor):
        normalizer = normalizer.reshape(()).to(dtype)
    return (tokens == 0).to(dtype) + normalizer


def _weight_of_targets(class_weight: Tensor, target: Tensor, call: Call) -> Tensor:
    """Σ class_weight[target] over the counted rows, which `F.cross_entropy` divides by."""
    is_here = (target >= 0) & (target < len(class_weight))  # and not in another rank's slice
    if call.options.ignore_index is not None:
        is_here &= target != call.options.ignore_index
    total = class_weight[target.where(is_here, 0)].where(is_here, 0).sum()
    if call.group is not None:
        shards.add_up(call.group, total)
    return total
