"""A small output layer, and the linear loss over it, for the tests of the linear losses."""

import torch

from mnmt.losses import linear_consistency_loss

SMALL = 60_000  # bytes: a few rows to a chunk, and several tiles of the vocabulary


def make_layer(shape=(2, 7), vocab=301, width=16, dtype=torch.float32, device="cpu"):
    hidden = torch.randn(*shape, width)
    tensors = [hidden, hidden + torch.randn_like(hidden), torch.randn(vocab, width) / 3, torch.randn(vocab)]
    target = torch.randint(vocab, shape)
    target.view(-1)[1::4] = -100
    return [x.to(device, dtype) for x in tensors], target.to(device)


def fused(a, b, weight, bias, target, **options):
    return linear_consistency_loss(a, b, weight, target, bias=bias, **options)


def peak_memory(events, outside_products):
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    skipped = [e for e in events if outside_products and e.name() in ("aten::mm", "aten::addmm")]
    peak = total = 0
    for moment, change in changes:
        if not any(e.start_ns() <= moment <= e.end_ns() for e in skipped):
            peak = max(peak, total, total + change)
        total += change
    return peak
