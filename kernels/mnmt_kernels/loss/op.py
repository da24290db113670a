"""The loss of rows of logits, with its autograd rule: `reduced_loss` for a plain call, and `mnmt::loss_rows` for any.

The forward is one pass and saves a few floats a row. The backward is element-wise and sees the real upstream
gradient, so a float16 gradient is rounded once, after any loss scale.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from mnmt_kernels.dispatch import Operator, is_traced
from mnmt_kernels.loss import layout
from mnmt_kernels.loss.plan import FEW, Plan
from mnmt_kernels.loss.terms import Saved, Work, empty_results, empty_saved
from mnmt_kernels.torch_private import is_batched_gradient


def reduced_loss(
    a: Tensor,
    b: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    indices: Tensor | None,
    plan: Plan,
    reduction: str,
    inplace: bool,
) -> tuple[Tensor, Tensor]:
    """`row_losses` and its reduction, for tensors that are `is_plain_eager`. "mean" is over the counted rows."""
    saved = empty_saved(target.numel(), a)
    return _apply(a, b, (target, class_weight, indices, saved, plan, reduction, inplace)), saved


class _ReducedLoss(torch.autograd.Function):
    """One node, since each of a sum and a division would cost a small call as much as its kernels do."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor | None, others: tuple[Any, ...]) -> Tensor:
        target, class_weight, indices, saved, plan, reduction, inplace = others
        loss, counted = plan.forward(a, b, target, class_weight, indices, saved)
        _keep(ctx, plan, inplace, a, b, target, class_weight, indices, saved)
        if reduction == "none":
            ctx.reduced = None
            return loss
        if reduction == "sum":
            ctx.reduced = (loss.shape, 1)
            return loss.sum()
        divisor = saved[:, Saved.COUNTED].sum().clamp_(min=1) if counted is None else counted or 1
        ctx.reduced = (loss.shape, divisor)
        if counted is not None and loss.numel() <= FEW:
            return loss.new_full((), sum(loss.tolist()) / divisor)
        return loss.sum().div_(divisor)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        is_plain = _is_plain(upstream)
        if ctx.reduced:
            rows, divisor = ctx.reduced
            if is_plain and upstream.is_cpu:  # where reading a number is quicker than any operation on it
                upstream = upstream.new_full(rows, upstream.item() / float(divisor))
            else:
                upstream = upstream.expand(rows) / divisor
        return *_gradients(ctx, upstream, is_plain), None


# `Function.apply` wraps this in Python, for the sake of `torch.func`, under which no call is plain.
_apply = super(torch.autograd.Function, _ReducedLoss).apply


def _keep(ctx: Any, plan: Plan, inplace: bool, a: Tensor, *others: Tensor | None) -> None:
    ctx.plan = plan
    ctx.overwritable = weakref.ref(a) if inplace else None
    ctx.save_for_backward(a, *others)


def _is_plain(upstream: Tensor) -> bool:
    """Whether a kernel may read it. A batched one (`is_grads_batched`) has no address."""
    if type(upstream) is not Tensor or upstream.is_neg() or is_batched_gradient(upstream):
        return False
    return not torch.is_grad_enabled() and not is_traced()


def _gradients(ctx: Any, upstream: Tensor, is_plain: bool) -> tuple[Tensor | None, Tensor | None]:
    """Of a and b, from an `upstream` [rows]."""
    a, b, target, class_weight, indices, saved = ctx.saved_tensors
    plan = ctx.plan
    need_a, wants_b = ctx.needs_input_grad[:2]
    need_b = wants_b and bool(plan.trained & Work.PAIRED)

    if is_plain:
        rows = plan.rows(a, b, target, class_weight, plan.trained, indices)
        # Saved-tensor hooks (activation checkpointing, offloading) hand back another tensor, and autograd checks no
        # version on those: it could not tell another op that its saved logits are gone.
        inplace = ctx.overwritable is not None and ctx.overwritable() is a and target.numel() > 0
        inplace = inplace and layout.can_overwrite(rows.a, None if b is None else layout.as_rows(b), need_a, need_b)
        grad_a, grad_b = plan.gradients(rows, saved, upstream, need_a, need_b, inplace)
        if inplace:
            torch.autograd.graph.increment_version([x for x, need in ((a, need_a), (b, need_b)) if need])
        if inplace or rows.a is not a:
            grad_a, grad_b = (None if x is None else x.detach().view(a.shape) for x in (grad_a, grad_b))
    else:
        arguments = (
            a,
            need_a,
            need_b,
            b,
            target,
            class_weight,
            indices,
            saved,
            upstream,
            list(plan.terms),
            plan.backend,
        )
        grad_a, grad_b = row_gradients.registered(*arguments)

    if not need_b:  # with alpha = 0 the pair stays in the graph, as it would in a loss written by hand
        grad_b = torch.zeros_like(a) if wants_b else None
    return grad_a if need_a else None, grad_b


def _loss_rows(
    a: Tensor,
    b: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    indices: Tensor | None,
    terms: list[float],
    ignore_index: int | None,
    stats: int,
    backend: str,
    group: str | None,
) -> tuple[Tensor, Tensor]:
    """The loss [rows] and the `Saved` columns [rows, WIDTH] of logits [..., V] with an int64 target [...].

    With `indices` [..., k], `b` is a teacher's log-probabilities of those classes.
    """
    has = {"has_pair": b is not None, "weighted": class_weight is not None}
    plan = Plan(terms, backend, **has, stats=stats, ignore_index=ignore_index, group=group)
    saved = empty_saved(target.numel(), a)
    loss, _ = plan.forward(a, b, target, class_weight, indices, saved)
    return loss, saved


def _empty_losses(a: Tensor, b: Tensor | None, target: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return empty_results(target.numel(), a)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    a, b, target, class_weight, indices, terms, _ignore_index, _stats, backend, _group = inputs
    _, saved = output
    ctx.mark_non_differentiable(saved)
    ctx.set_materialize_grads(False)
    plan = Plan(terms, backend, has_pair=b is not None, weighted=class_weight is not None)
    _keep(ctx, plan, False, a, b, target, class_weight, indices, saved)


def _backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    gradients = (None, None) if upstream is None else _gradients(ctx, upstream, is_plain=False)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 2)


def _loss_rows_backward(
    a: Tensor,
    need_a: bool,
    need_b: bool,
    b: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    indices: Tensor | None,
    saved: Tensor,
    upstream: Tensor,
    terms: list[float],
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Contiguous gradients for a and b. One that is not needed comes back empty."""
    plan = Plan(terms, backend, has_pair=b is not None, weighted=class_weight is not None)
    rows = plan.rows(a, b, target, class_weight, plan.trained, indices)
    gradients = plan.gradients(rows, saved, upstream, need_a, need_b)
    grad_a, grad_b = (a.new_empty(0) if gradient is None else gradient.view(a.shape) for gradient in gradients)
    return grad_a, grad_b


def _empty_gradients(a: Tensor, need_a: bool, need_b: bool, *_: Any) -> tuple[Tensor, Tensor]:
    return a.new_empty(a.shape if need_a else (0,)), a.new_empty(a.shape if need_b else (0,))


row_losses = Operator(
    "mnmt::loss_rows", _loss_rows, fake=_empty_losses, setup_context=_setup_context, backward=_backward
)
row_gradients = Operator("mnmt::loss_rows_backward", _loss_rows_backward, fake=_empty_gradients)
