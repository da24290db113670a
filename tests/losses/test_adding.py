"""The linear losses as the trainer calls them: with the weight's gradient added straight to its sum."""

import pytest
import torch

from mnmt.losses import linear_crossconst_loss
from mnmt.losses._linear import WEIGHT_SUM
from mnmt_kernels.loss.adding_op import WeightSum
from mnmt_kernels.loss.in_bytes import choice
from mnmt_kernels.matmul import products


def gradients(dtype, earlier, factor, announced=None, ignored=slice(0, 3), **options):
    """Of both hidden states, the bias and the weight. With `announced`, the last is added to `earlier`."""
    torch.manual_seed(0)
    shapes = [(70, 64), (70, 64), (300,), (300, 64)]
    a, b, bias, weight = leaves = [(torch.randn(shape) / 3).to(dtype).requires_grad_() for shape in shapes]
    target = torch.randint(300, (70,))
    target[ignored] = -100
    total = earlier.clone()
    if announced is not None:
        options[WEIGHT_SUM] = WeightSum(total, announced)
    loss = linear_crossconst_loss(a, b, weight, target, bias=bias, label_smoothing=0.1, reduction="sum", **options)
    *others, of_weight = torch.autograd.grad(loss, leaves, factor, allow_unused=True)
    assert (of_weight is None) == (announced is not None)
    return [loss, *others, total if of_weight is None else total + of_weight]


@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [
        (torch.float32, {"memory_budget": 100_000}, 1e-6),
        (torch.float32, {"ignored": slice(None)}, 0),
        (torch.float32, {"backend": "torch"}, 1e-6),
        (torch.bfloat16, {"dense": True}, 2**-7),
        (torch.bfloat16, {}, 2**-7),
        (torch.float16, {"dense": True, "drop_ignored": False}, 2**-10),
    ],
    ids=str,
)
def test_it_is_the_sum_that_autograd_would_make(monkeypatch, dtype, options, tolerance):
    monkeypatch.setattr(choice, "is_faster", lambda *_: True)
    monkeypatch.setattr(products, "product_dtype", lambda device, wanted: wanted)  # so float16 has its own scale
    earlier, factor = torch.randn(300, 64), torch.tensor(0.7)
    added = gradients(dtype, earlier, factor, factor, **options)
    for actual, wanted in zip(added, gradients(dtype, earlier, factor, **options), strict=True):
        torch.testing.assert_close(actual, wanted, rtol=0, atol=tolerance * wanted.abs().max().item())


def test_another_factor_than_the_announced_one_cannot_pass_unnoticed():
    _, *others, _ = gradients(torch.float32, torch.zeros(300, 64), torch.tensor(0.5), torch.tensor(1.0))
    assert all(gradient.isnan().all() for gradient in others)
