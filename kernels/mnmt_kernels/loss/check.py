"""The loss's kernels against the reference, on the device that is about to use them."""

from typing import Any

import torch
from torch import Tensor

from mnmt_kernels.checks import CPU, TOLERANCE, Draws, compare
from mnmt_kernels.loss import reference
from mnmt_kernels.loss.passes import Passes
from mnmt_kernels.loss.terms import Rows, Terms, Variant, Work, empty_results, loss_dtype

_IGNORED = -100


def check_loss(kernels: Any, device: torch.device, dtype: torch.dtype, variant: Variant) -> None:
    """Of one of the loss's backends, at the caller's own vocabulary, and so with the launch settings that it gets."""
    vocab = variant.vocab
    if vocab == 1:  # every result is 0, and has no relative error
        return
    terms = Terms.needing(variant.work)
    dtype_b = variant.dtype_b or dtype
    draw = Draws(dtype)
    a = draw(4, vocab, scale=3)
    b = draw(4, vocab, scale=3).to(dtype_b) if terms.paired else None
    class_weight = draw(vocab).abs() if variant.work & Work.WEIGHTED else None
    last = vocab if variant.work & Work.SLICED else vocab // 2
    target = torch.tensor([0, _IGNORED, vocab - 1, last], device=CPU)
    upstream = 1024 * torch.arange(1, 5, device=CPU)  # so that float16 holds the small gradients
    is_teacher = dtype_b != dtype or variant.work & (Work.TEMPERED | Work.MIXED)

    def run(backend: Any, device: torch.device, dtype: torch.dtype, dtype_b: torch.dtype) -> list[Tensor]:
        rows = Rows(
            a=a.to(device, dtype, copy=True),
            b=None if b is None else b.to(device, dtype_b, copy=True),
            target=target.to(device),
            terms=terms,
            work=variant.work,
            class_weight=None if class_weight is None else class_weight.to(device, loss_dtype(dtype)),
        )
        trained = [rows.a] if rows.b is None or is_teacher else [rows.a, rows.b]
        loss, saved = empty_results(len(target), rows.a)
        passes = Passes(backend, _IGNORED)
        if variant.writes is not None:
            passes.forward_and_backward(rows, upstream.to(loss), loss, saved, variant.writes)
            return [loss, saved, *trained]
        gradients = [torch.empty_like(logits) for logits in trained]
        passes.forward(rows, loss, saved)
        grad_b = gradients[1] if len(gradients) == 2 else None
        backend.backward(rows.for_gradient(), saved, upstream.to(loss), gradients[0], grad_b)
        return [loss, saved, *gradients]

    wanted = run(reference, CPU, torch.float64, torch.float64)
    compare("the loss", run(kernels, device, dtype, dtype_b), wanted, TOLERANCE[dtype])
