"""`mnmt::linear_loss`: output layer and loss as one torch operator, which never holds all the logits.

A summed loss computes its gradients in the forward, while each chunk's logits are at hand, and the backward only
scales them: three matrix products, and one for a teacher. Where that cannot serve (a loss for each row, a second
backward) the backward computes the logits again.

Both operators take the fields of a `Problem`, and then a few arguments of their own.
"""

from typing import Any

import torch
from torch import Tensor

from mnmt_kernels.dispatch import Operator
from mnmt_kernels.loss import chunks
from mnmt_kernels.loss.problem import SCHEMA, TENSORS, Needs, Problem, empty_gradients
from mnmt_kernels.loss.terms import empty_results

_GRADIENTS = "Tensor, Tensor, Tensor, Tensor"


def _linear_loss(*arguments: Any) -> tuple[Tensor, ...]:
    """The loss (a scalar if `summed`, else [rows]), the `Saved` columns, and the sum's gradients that `needs` names."""
    *fields, needs, summed, stats = arguments
    result = chunks.run(Problem.from_arguments(fields), Needs(*needs), stats=stats)
    loss = result.losses.sum() if summed else result.losses
    return loss, result.saved, *result.gradients


def _empty_loss(*arguments: Any) -> tuple[Tensor, ...]:
    *fields, needs, summed, _ = arguments
    problem = Problem.from_arguments(fields)
    gradients = empty_gradients(problem, Needs(*needs))
    losses, saved = empty_results(problem.target.numel(), gradients.a)
    return losses.new_empty(()) if summed else losses, saved, *gradients


def _linear_loss_backward(*arguments: Any) -> tuple[Tensor, ...]:
    """The gradients that `needs` names, for an `upstream` gradient that is a scalar or [rows]."""
    *fields, needs, upstream = arguments
    problem = Problem.from_arguments(fields)
    return tuple(chunks.run(problem, Needs(*needs), upstream.expand(problem.target.numel())).gradients)


def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    *fields, needs, _ = arguments
    return tuple(empty_gradients(Problem.from_arguments(fields), Needs(*needs)))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *fields, needs, summed, _ = inputs
    _, saved, *gradients = output
    ctx.save_for_backward(*fields[:TENSORS])
    ctx.settings = fields[TENSORS:]
    ctx.computed = needs
    ctx.mark_non_differentiable(saved, *gradients)
    ctx.set_materialize_grads(False)
    # Not saved for backward: the first backward scales them in place and gives them away, which spares a copy of
    # the weight's gradient.
    ctx.early = gradients if summed else None


def _backward(ctx: Any, upstream: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if upstream is None:
        return tuple(results)
    needs = [bool(need) for need in ctx.needs_input_grad[: len(Needs._fields)]]
    gradients = _scale_early_gradients(ctx, needs, upstream)
    if gradients is None:
        # Through the dispatcher, which can take a batched upstream too. Its cost is nothing beside three products.
        gradients = linear_loss_backward.registered(*ctx.saved_tensors, *ctx.settings, needs, upstream)
    # Autograd rounds each gradient to its input's dtype, now that the caller's loss scale is in it.
    for place, need in enumerate(needs):
        if need:
            results[place] = gradients[place]
    return tuple(results)


def _scale_early_gradients(ctx: Any, needs: list[bool], upstream: Tensor) -> list[Tensor] | None:
    """The forward's gradients times `upstream`, or None if they cannot serve. Either way they are given up."""
    early = ctx.early
    ctx.early = None
    if early is None or torch.is_grad_enabled():
        return None
    if any(need and not had for need, had in zip(needs, ctx.computed, strict=True)):
        return None
    if type(upstream) is not Tensor:  # a subclass: this is being traced, and a compiled graph plans its own memory
        return [gradient * upstream for gradient in early]
    return [gradient.mul_(upstream) if need else gradient for gradient, need in zip(early, needs, strict=True)]


linear_loss = Operator(
    "mnmt::linear_loss",
    _linear_loss,
    schema=f"({SCHEMA}, bool[] needs, bool summed, SymInt stats) -> (Tensor, Tensor, {_GRADIENTS})",
    fake=_empty_loss,
    setup_context=_setup_context,
    backward=_backward,
)
linear_loss_backward = Operator(
    "mnmt::linear_loss_backward",
    _linear_loss_backward,
    schema=f"({SCHEMA}, bool[] needs, Tensor upstream) -> ({_GRADIENTS})",
    fake=_empty_gradients,
)
