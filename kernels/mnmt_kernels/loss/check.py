"""The loss's kernels against the reference, on the device that is about to use them."""

from typing import Any

import torch
from torch import Tensor

from mnmt_kernels.checks import CPU, TOLERANCE, Draws, compare
from mnmt_kernels.loss import reference
from mnmt_kernels.loss.terms import Rows, Terms, Variant, empty_results

_IGNORED = -100


def check_loss(kernels: Any, device: torch.device, dtype: torch.dtype, variant: Variant) -> None:
    """Of one of the loss's backends, at the caller's own vocabulary, and so with the launch settings that it gets."""
    draw = Draws(dtype)
    terms = Terms.needing(variant.work)
    logits = [draw(1, 4, variant.vocab, scale=3) for _ in range(2 if terms.paired else 1)]
    target = torch.tensor([0, _IGNORED, variant.vocab - 1, variant.vocab // 2], device=CPU)
    upstream = 1024 * torch.arange(1, 5, device=CPU)  # so that float16 holds the small gradients

    def run(backend: Any, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        sides = [x.to(device, dtype, copy=True) for x in logits]
        rows = Rows(sides[0], sides[1] if terms.paired else None, target.to(device), terms, variant.work)
        loss, saved = empty_results(len(target), rows.a)
        if variant.writes is not None:
            backend.fused(rows, _IGNORED, upstream.to(loss), loss, saved, variant.writes)
            return [loss, saved, *sides]
        gradients = [torch.empty_like(x) for x in sides]
        backend.forward(rows, _IGNORED, loss, saved)
        grad_b = gradients[1] if terms.paired else None
        backend.backward(rows._replace(work=terms.work()), saved, upstream.to(loss), gradients[0], grad_b)
        return [loss, saved, *gradients]

    if variant.vocab > 1:  # with one class every result is 0, and has no relative error
        compare("the loss", run(kernels, device, dtype), run(reference, CPU, torch.float64), TOLERANCE[dtype])
