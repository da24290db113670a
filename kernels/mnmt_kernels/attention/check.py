"""The kernels against the reference, on the device that is about to use them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mnmt_kernels.attention import reference as attention
from mnmt_kernels.attention.op import packed_attention
from mnmt_kernels.checks import CPU, TOLERANCE, Draws, compare, with_gradients


def check_attention(backend: str, device: torch.device, dtype: torch.dtype, heads: int, width: int) -> None:
    draw = Draws(dtype)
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
            with_gradients([actual], ours, upstream),
            with_gradients([wanted], wide, upstream),
            TOLERANCE[dtype],
        )


def _pair(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    return tensors[0], tensors[1] if len(tensors) == 2 else None


def _sentences(spans: list[tuple[int, int]], rows: int) -> attention.Sentences:
    owners = torch.full((rows,), -1, device=CPU)
    for sentence, (start, length) in enumerate(spans):
        owners[start : start + length] = sentence
    return attention.Sentences(torch.tensor(spans, device=CPU), owners)
