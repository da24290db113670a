"""The C++ of the products in bytes, against their formulas in plain torch."""

import pytest
import torch

from mnmt_kernels import cpu as machine
from mnmt_kernels.loss.in_bytes import cpu, reference
from mnmt_kernels.loss.in_bytes.products import row_stride
from mnmt_kernels.loss.in_bytes.reference import Centred, Frame, Split
from oracle import assert_near

# A number on the edge of two bytes may go to either, which is about a hundredth of the rounding's own error.
ROUNDED = 3e-4
SHAPES = [(1, 64, 64), (37, 192, 4300), (330, 64, 131)]  # rows, width, vocabulary


@pytest.fixture(autouse=True, params=list(machine.ISAS))
def _each_isa(request, monkeypatch):
    monkeypatch.setenv("MNMT_CPU_ISA", request.param)
    monkeypatch.setattr(reference, "is_narrow", lambda: request.param != "avx512_vnni")


def make_split(rows, vocab):
    """A tail that is mostly near 0, of either sign, with one row and one column that are only the floor."""
    floor = -1e-4 * torch.rand(rows)
    tail = (2 * torch.randn(rows, vocab)).softmax(1) * (torch.rand(rows, vocab) - 0.2)
    tail[1:2] = tail[:, 5] = 0
    room = floor[:, None].repeat(1, row_stride(vocab))
    room[:, :vocab] += tail
    return Split(room[:, :vocab], floor, torch.randint(vocab, (rows, 7)), 0.01 * torch.randn(rows, 7).relu())


@pytest.mark.parametrize(
    ("shape", "dtype"), list(zip(SHAPES, [torch.float32, torch.bfloat16, torch.float16], strict=True)), ids=str
)
def test_a_layer(shape, dtype):
    rows, width, vocab = shape
    weight = (torch.randn(vocab, width + 3) + 2).to(dtype)[:, 3:]
    bias = torch.randn(vocab) if rows > 1 else None
    hidden = torch.randn(rows, width)
    mean, variance = cpu.moments(weight)
    for actual, wanted in zip((mean, variance), reference.moments(weight), strict=True):
        assert_near(actual, wanted, 1e-5)

    frame = Frame(mean, 0.1 * torch.randn(width), torch.rand(width) + 0.5)
    gradient = make_split(rows, vocab)
    results = []
    for kernels in (cpu, reference):
        layer = kernels.Layer(weight, bias, frame)
        logits = torch.empty(rows, row_stride(vocab))[:, :vocab]
        layer.logits(hidden, logits)
        results.append([logits, layer.exact(hidden, gradient.head), layer.hidden_gradient(gradient)])
    for actual, wanted, tolerance in zip(*results, (ROUNDED, 1e-6, ROUNDED), strict=True):
        assert_near(actual, wanted, tolerance)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_weights_gradient(shape):
    rows, width, vocab = shape
    gradient = make_split(rows, vocab)
    hidden = Centred(torch.randn(width), torch.rand(rows) + 0.5, torch.randn(rows, width))
    constant = 1e-3 * torch.randn(width)
    results = []
    for kernels in (cpu, reference):
        total = torch.full((vocab, width), torch.nan)
        for first in (True, False):
            sums = kernels.weight_tail(gradient.tail, gradient.floor, hidden, constant, total, first)
        assert torch.equal(total[5], 2 * constant)
        kernels.add_weight_head(total, gradient, hidden.unit)
        results.append([total, sums, kernels.weight_tail(gradient.tail, gradient.floor, hidden, constant, None, True)])
    for actual, wanted, tolerance in zip(*results, (ROUNDED, 1e-6, 1e-6), strict=True):
        assert_near(actual, wanted, tolerance)


def test_sums_of_the_largest_bytes_do_not_saturate():
    signs = torch.tensor([1.0, -1.0]).repeat_interleave(32)[:, None]
    weight = signs * torch.ones(64, 64)
    layer = cpu.Layer(weight, None, Frame(torch.zeros(64), torch.zeros(64), torch.ones(64)))
    tail = (signs.T > 0).float()
    gradient = Split(tail, torch.zeros(1), torch.zeros(1, 1, dtype=torch.int64), torch.zeros(1, 1))
    assert_near(layer.hidden_gradient(gradient), tail @ weight, 0.01)


@pytest.mark.parametrize("vocab", [64, 97, 3001])
def test_the_best_classes_in_any_order(vocab):
    logits = torch.randn(4, vocab)
    logits[1] = logits[1].sort().values
    logits[2, ::96] += 9  # all in one lane
    target = torch.tensor([0, vocab - 1, 0, logits[3].argmax()])
    assert torch.equal(cpu.best_classes(logits, target, 32), reference.best_classes(logits, target, 32))
