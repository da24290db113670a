"""`mnmt::linear_loss_adding`: the summed `linear_loss`, for a trainer that keeps a float32 sum of gradients.

The weight's gradient is as large as the output layer. This operator adds it to that sum while each chunk is at hand,
and so never holds it. It must therefore be told the gradient that the backward will bring to the loss.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mnmt_kernels.dispatch import only_needed
from mnmt_kernels.loss import chunks
from mnmt_kernels.loss.problem import SCHEMA, Needs, Problem

_RESULTS = "Tensor, Tensor, Tensor, Tensor, Tensor"


class WeightSum(NamedTuple):
    """Where the weight's gradient goes."""

    total: Tensor  # [V, D], float32
    upstream: Tensor  # the scalar that the backward will bring. With any other, the gradients that it gives are NaN


def _add(*arguments: Any) -> tuple[Tensor, ...]:
    *fields, needs, stats, total, upstream = arguments
    problem = Problem.from_arguments(fields)
    result = chunks.run(problem, Needs(*needs), upstream.expand(problem.target.numel()), stats, total)
    gradients = result.gradients
    return result.losses.sum(), result.saved, gradients.a, gradients.b, gradients.bias


_operator = torch.library.custom_op(
    "mnmt::linear_loss_adding",
    _add,
    mutates_args=["total"],
    schema=f"({SCHEMA}, bool[] needs, SymInt stats, Tensor(a!) total, Tensor upstream) -> ({_RESULTS})",
)


class _LinearLossAdding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *fields, needs, stats, weight_sum = arguments
        loss, saved, *ctx.gradients = _operator(*fields, needs, stats, *weight_sum)
        ctx.announced = weight_sum.upstream
        ctx.mark_non_differentiable(saved)
        ctx.set_materialize_grads(False)
        return loss, saved

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
        is_wrong = upstream != ctx.announced
        a, b, bias = (gradient.masked_fill_(is_wrong, torch.nan) for gradient in ctx.gradients)
        del ctx.gradients
        return only_needed(ctx, (a, b, None, bias))


def linear_loss_adding(problem: Problem, needs: list[bool], stats: int, weight_sum: WeightSum) -> tuple[Tensor, Tensor]:
    """The summed loss and the `Saved` columns. Its backward can run once."""
    return _LinearLossAdding.apply(*problem.as_arguments(), needs, stats, weight_sum)
