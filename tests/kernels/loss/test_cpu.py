"""What is particular to the C++ kernels."""

import pytest
import torch

from mnmt.losses import consistency_loss, cross_entropy
from oracle import ALL_TERMS, DTYPES, make_batch, run

every_isa = pytest.mark.parametrize("backend", ["cpu-avx512", "cpu-avx2", "cpu-portable"], indirect=True)


@every_isa
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 250_027), (20, 20_001), (300, 515)], ids=str)
def test_the_thread_count_changes_no_bit(backend, set_threads, dtype, shape):
    a, b, target = make_batch(shape, dtype)
    results = []
    for threads in (1, 2, 7):
        set_threads(threads)
        results.append(run(consistency_loss, [a, b], target, reduction="none", label_smoothing=0.1, **ALL_TERMS))
    assert all(torch.equal(x, y) for other in results[1:] for x, y in zip(results[0], other, strict=True))


@every_isa
def test_each_probability_is_accurate(backend):
    """Element by element, where a norm would hide the small ones."""
    a = torch.linspace(0, -60, 100_001)[None]
    _, grad = run(cross_entropy, [a], torch.tensor([0]))
    error = (grad / a.double().softmax(1) - 1).abs()
    assert (error < (8 + a.abs()) * 2**-23)[0, 1:].all()  # one rounding of x moves eˣ by |x| roundings


@every_isa
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_precision_value_is_read_exactly(backend, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    a = torch.zeros(2**16, 33, dtype=dtype)
    a[:, 1] = a[:, 32] = values
    target = torch.ones(2**16, dtype=torch.int64)
    narrow, wide = (cross_entropy(x, target, reduction="none") for x in (a, a.float()))
    torch.testing.assert_close(narrow, wide, rtol=3e-7, atol=0, equal_nan=True)


@every_isa
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_gradients_round_to_nearest_over_the_whole_range(backend, dtype):
    upstream = (2 ** torch.linspace(-27, 23, 20_000)) * torch.tensor([1, -1]).repeat(10_000)
    target = torch.zeros(20_000, dtype=torch.int64)
    _, narrow = run(cross_entropy, [torch.zeros(20_000, 64, dtype=dtype)], target, upstream, reduction="none")
    exact = upstream / 64
    nearest = exact.to(dtype)
    assert torch.equal((narrow[:, 5].float() - exact).abs(), (nearest.float() - exact).abs())


def test_denormals_work_again_afterwards():
    cross_entropy(torch.randn(64, 8000), torch.zeros(64, dtype=torch.int64))
    assert ((torch.full((1 << 20,), 1e-30) * 1e-10) != 0).all()
