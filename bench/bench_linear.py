"""The losses that never hold the logits, beside their bare matrix products and beside projection plus textbook loss."""

import functools

import pytest
import torch
import torch.nn.functional as F

import peers
from loss_cases import described, states_and_weight, training
from measure import DEVICE, HALF, OURS, Contender
from mnmt.losses import linear_cross_entropy, linear_crossconst_loss
from mnmt_kernels.loss.chunks import default_budget
from mnmt_kernels.matmul.products import multiply, product_dtype

SHAPES = [(4096, 512, 32_000), (512, 1024, 250_027)]  # rows, width, vocabulary


def make_inputs(shrink, shape, dtype, sides):
    shape = [shrink(size) for size in shape]
    tensors, target = states_and_weight(*shape, dtype, sides)
    # Half-precision gradients are summed in float32, and for a moment both copies exist.
    sizes = {"float32 gradients": sum(x.numel() for x in tensors) * 4, "budget": default_budget(tensors[-1])}
    return tensors, target, described(*shape, dtype=dtype), sizes


def bare_products(tensors, dtype):
    """Logits, hidden gradient and weight gradient, each one call over all rows, into memory that is already there.

    They go where mnmt's own go: to torch, or in float32 on AMD's CPUs to mnmt's kernel.
    """
    hidden, weight = torch.cat(tensors[:-1]).detach().to(dtype), tensors[-1].detach().to(dtype)
    logits, grad_hidden, grad_weight = hidden @ weight.T, torch.zeros_like(hidden), torch.zeros_like(weight)

    def run():
        multiply(hidden, weight.T, logits)
        multiply(logits, weight, grad_hidden)
        multiply(logits.T, hidden, grad_weight)

    return Contender(run)


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_crossconst(race, shrink, shape, dtype):
    tensors, target, case, sizes = make_inputs(shrink, shape, dtype, sides=2)
    # On a CPU without bfloat16 instructions, torch's own bfloat16 products take minutes. There the peers are given
    # the same shortcut as mnmt takes, and multiply in float32.
    fast = product_dtype(torch.device(DEVICE), dtype)

    def textbook(a, b, weight, target):
        weight = weight.to(fast)
        return peers.textbook(F.linear(a.to(fast), weight), F.linear(b.to(fast), weight), target)

    ours = functools.partial(linear_crossconst_loss, alpha=peers.ALPHA, label_smoothing=peers.SMOOTHING)
    contenders = {
        OURS: training(ours, tensors, target),
        "three products": bare_products(tensors, fast),
        "torch.compile": training(torch.compile(textbook, fullgraph=True), tensors, target),
        "eager": training(textbook, tensors, target),
    }
    race("linear_crossconst_loss", case + ("" if fast == dtype else " (products in float32)"), contenders, sizes=sizes)


def test_ten_times_the_rows(race, shrink):
    """For memory: beyond the gradients it should not grow."""
    tensors, target, case, sizes = make_inputs(shrink, (40_960, 512, 32_000), torch.float32, sides=2)
    race.memory_only("linear_crossconst_loss", case, training(linear_crossconst_loss, tensors, target), sizes=sizes)


@pytest.mark.parametrize("shape", SHAPES if DEVICE == "cuda" else SHAPES[:1], ids=str)
def test_cross_entropy(race, shrink, shape):
    dtype = product_dtype(torch.device(DEVICE), HALF)  # float32 on a CPU whose half-precision products are slow
    tensors, target, case, sizes = make_inputs(shrink, shape, dtype, sides=1)

    def textbook(hidden, weight, target):
        return F.cross_entropy(F.linear(hidden, weight).float(), target)

    losses = {OURS: linear_cross_entropy, "torch.compile": torch.compile(textbook), "eager": textbook}
    losses |= peers.fused_linear(vocab=len(tensors[-1]))
    contenders = {name: training(loss, tensors, target) for name, loss in losses.items()}
    race("linear_cross_entropy", case, contenders | {"three products": bare_products(tensors, dtype)}, sizes=sizes)
