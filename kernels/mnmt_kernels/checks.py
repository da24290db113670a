"""Each kernel against its reference in float64, on a small input, on the device that is about to use it.

A check raises if the kernel is wrong or does not run. It leaves the caller's random numbers alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mnmt_kernels import reference
from mnmt_kernels.add_norm.op import add_norm
from mnmt_kernels.add_norm.reference import Dropout, Inputs
from mnmt_kernels.attention import reference as attention
from mnmt_kernels.attention.op import packed_attention
from mnmt_kernels.terms import Rows, Terms, Variant, empty_results

#: The relative error that rounding a result to each dtype allows.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}
_CPU = torch.device("cpu")
_IGNORED = -100


def failure(check: Callable[[], object]) -> str | None:
    """Why the check failed, in one line; or None. A lack of memory says nothing of a kernel, and is raised."""
    try:
        check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a compiler, a driver or the comparison may raise anything
        return describe(error)
    return None


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def compare(what: str, actual: Sequence[Tensor], wanted: Sequence[Tensor], tolerance: float) -> None:
    """By the relative norm of each tensor's error."""
    for ours, right in zip(actual, wanted, strict=True):
        error = (ours.cpu().to(right.dtype) - right).norm().item()
        size = right.norm().item()
        if not error <= tolerance * size:  # NaN fails too
            raise ArithmeticError(f"{what} is off by {error / (size or 1):.1e}, where {tolerance:.1e} is allowed")


def check_loss(kernels: Any, device: torch.device, dtype: torch.dtype, variant: Variant) -> None:
    """Of one of the loss's backends, at the caller's own vocabulary, and so with the launch settings that it gets."""
    draw = _Draws(dtype)
    terms = Terms.needing(variant.work)
    logits = [draw(1, 4, variant.vocab, scale=3) for _ in range(2 if terms.paired else 1)]
    target = torch.tensor([0, _IGNORED, variant.vocab - 1, variant.vocab // 2], device=_CPU)
    upstream = 1024 * torch.arange(1, 5, device=_CPU)  # so that float16 holds the small gradients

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
        compare("the loss", run(kernels, device, dtype), run(reference, _CPU, torch.float64), TOLERANCE[dtype])


def check_add_norm(backend: str, device: torch.device, dtype: torch.dtype, width: int, post_norm: bool) -> None:
    draw = _Draws(dtype)
    rows = 70
    floats = [draw(rows, width), draw(width), draw(rows, width), draw(width), draw(width)]
    upstream = [draw(rows, width), draw(rows, width)]

    def run(backend: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        wide = torch.promote_types(dtype, torch.float32)
        leaves = [x.to(device, wide if i else dtype, copy=True).requires_grad_() for i, x in enumerate(floats)]
        inputs = Inputs._make([*leaves, torch.arange(rows, device=device)])
        outputs = add_norm(inputs, Dropout.of(0.1, site=3), dtype, wants_wide=post_norm, backend=backend)
        return _with_gradients([outputs.normed, outputs.wide if post_norm else outputs.total], leaves, upstream)

    compare("add_norm", run(backend, device, dtype), run("torch", _CPU, torch.float64), TOLERANCE[dtype])


def check_attention(backend: str, device: torch.device, dtype: torch.dtype, heads: int, width: int) -> None:
    draw = _Draws(dtype)
    targets = _sentences([(0, 25), (25, 1), (26, 70), (0, 0), (100, 31)], rows=140)
    sources = _sentences([(0, 9), (9, 40), (49, 66), (0, 0), (120, 3)], rows=128)
    cases = [
        ([draw(140, 3 * width)], targets, False),
        ([draw(140, 3 * width)], targets, True),
        ([draw(140, width), draw(128, 2 * width)], sources, False),
    ]
    for tensors, keys, causal in cases:
        upstream = [draw(140, width)]
        ours = [x.to(device, dtype, copy=True).requires_grad_() for x in tensors]
        wide = [x.requires_grad_() for x in tensors]
        layout = [attention.Sentences(each.spans.to(device), each.owners.to(device)) for each in (targets, keys)]
        actual = packed_attention(*_pair(ours), *layout, heads=heads, causal=causal, backend=backend)
        wanted = attention.attend(attention.Problem(attention.Parts.of(*_pair(wide)), targets, keys, heads, causal))
        compare(
            "attention",
            _with_gradients([actual], ours, upstream),
            _with_gradients([wanted], wide, upstream),
            TOLERANCE[dtype],
        )


class _Draws:
    """Normal numbers in float64 on the CPU, which `dtype` holds exactly."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.generator = torch.Generator(_CPU).manual_seed(0)

    def __call__(self, *shape: int, scale: float = 1) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32, device=_CPU)
        return (scale * values).to(self.dtype).double()


def _with_gradients(results: Sequence[Any], leaves: Sequence[Tensor], upstream: Sequence[Tensor]) -> list[Tensor]:
    cast = [gradient.to(result) for gradient, result in zip(upstream, results, strict=True)]
    return [*(result.detach() for result in results), *torch.autograd.grad(results, leaves, cast)]


def _pair(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    return tensors[0], tensors[1] if len(tensors) == 2 else None


def _sentences(spans: list[tuple[int, int]], rows: int) -> attention.Sentences:
    owners = torch.full((rows,), -1, device=_CPU)
    for sentence, (start, length) in enumerate(spans):
        owners[start : start + length] = sentence
    return attention.Sentences(torch.tensor(spans, device=_CPU), owners)
