"""`mnmt::linear_loss`: output layer and loss as one torch operator, which never holds all the logits.

A summed loss computes its gradients in the forward, while each chunk's logits are at hand, and the backward only
scales them: three matrix products. Where that cannot serve (a loss for each row, a second backward) the backward
computes the logits again.
"""

from typing import Any

import torch
from torch import Tensor

from mnmt_kernels.dispatch import refuse_second_derivative
from mnmt_kernels.loss import chunks
from mnmt_kernels.loss.chunks import Needs, Problem
from mnmt_kernels.loss.terms import Terms, empty_results

_Gradients = tuple[Tensor, Tensor, Tensor, Tensor]


@torch.library.custom_op("mnmt::linear_loss", mutates_args=())
def linear_loss(
    a: Tensor, b: Tensor | None, weight: Tensor, bias: Tensor | None, target: Tensor,
    terms: list[float], ignore_index: int | None, drop_ignored: bool, detach_b: bool,
    dtype: torch.dtype, budget: int | None, backend: str,
    needs: list[bool], summed: bool, stats: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The loss (a scalar if `summed`, else [rows]), the `Saved` columns, and the sum's gradients that `needs` names."""
    problem = Problem(
        a, b, weight, bias, target, Terms(*terms), ignore_index, drop_ignored, detach_b, dtype, budget, backend
    )
    result = chunks.run(problem, Needs(*needs), stats=stats)
    loss = result.losses.sum() if summed else result.losses
    return loss, result.saved, *result.gradients


@linear_loss.register_fake
def _(a: Tensor, b: Any, weight: Tensor, bias: Any, target: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    *_, dtype, _, _, needs, summed, _ = settings
    gradients = chunks.empty_gradients(a, b, weight, bias, Needs(*needs), dtype)
    losses, saved = empty_results(target.numel(), gradients.a)
    return losses.new_empty(()) if summed else losses, saved, *gradients


@torch.library.custom_op("mnmt::linear_loss_backward", mutates_args=())
def linear_loss_backward(
    a: Tensor, b: Tensor | None, weight: Tensor, bias: Tensor | None, target: Tensor,
    terms: list[float], ignore_index: int | None, drop_ignored: bool, detach_b: bool,
    dtype: torch.dtype, budget: int | None, backend: str,
    needs: list[bool], upstream: Tensor,
) -> _Gradients:  # fmt: skip
    """The gradients that `needs` names, for an `upstream` gradient that is a scalar or [rows]."""
    problem = Problem(
        a, b, weight, bias, target, Terms(*terms), ignore_index, drop_ignored, detach_b, dtype, budget, backend
    )
    gradients = chunks.run(problem, Needs(*needs), upstream.expand(target.numel())).gradients
    return gradients.a, gradients.b, gradients.weight, gradients.bias


@linear_loss_backward.register_fake
def _(a: Tensor, b: Any, weight: Tensor, bias: Any, target: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    *_, dtype, _, _, needs, _ = settings
    return tuple(chunks.empty_gradients(a, b, weight, bias, Needs(*needs), dtype))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *ctx.settings, ctx.computed, summed, _ = inputs[5:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:5])
    # Not saved for backward: the first backward scales them in place and gives them away, which spares a copy of
    # the weight's gradient.
    ctx.early = output[2:] if summed else None


def _backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if upstream is None:
        return (None,) * 15
    needs = [bool(need) for need in ctx.needs_input_grad[:4]]
    early, ctx.early = ctx.early, None
    usable = early is not None and all(had or not need for had, need in zip(ctx.computed, needs, strict=True))
    if usable and not torch.is_grad_enabled():
        traced = type(upstream) is not Tensor  # a compiled graph plans its own memory
        gradients = [gradient * upstream if traced else gradient.mul_(upstream) for gradient in early]
    else:
        del early
        gradients = linear_loss_backward(*ctx.saved_tensors, *ctx.settings, needs, upstream)
    # Autograd rounds each gradient to its input's dtype, now that the caller's loss scale is in it.
    return *(gradient if need else None for gradient, need in zip(gradients, needs, strict=True)), *(None,) * 11


linear_loss.register_autograd(_backward, setup_context=_setup_context)
linear_loss_backward.register_autograd(refuse_second_derivative)
