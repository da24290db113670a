"""Bias, dropout, residual, layer norm and cast, on every backend, against float64 written out by hand."""

import pytest
import torch

from mnmt_kernels.add_norm import op
from mnmt_kernels.add_norm.op import add_norm
from mnmt_kernels.add_norm.reference import Dropout, Inputs, draws, is_kept
from oracle import CPU_PATHS, DTYPES, TOLERANCE, assert_near

DROPOUT = Dropout.of(0.25, site=5)


def make_inputs(rows, width, dtype, device, without=()):
    inputs = Inputs(
        branch=torch.randn(rows, width).to(dtype),
        bias=torch.randn(width),
        residual=torch.randn(rows, width),
        gain=torch.randn(width),
        shift=torch.randn(width),
        keys=torch.randint(2**32, (rows,)),
    )
    moved = (None if name in without else x.to(device) for name, x in inputs._asdict().items())
    return Inputs._make(x if x is None or not x.is_floating_point() else x.requires_grad_() for x in moved)


def by_hand(inputs):
    x = inputs.branch.double() + (0 if inputs.bias is None else inputs.bias.double())
    if inputs.keys is not None:
        x = torch.where(is_kept(inputs.keys, x.shape[1], DROPOUT), x / 0.75, 0)
    total = x + (0 if inputs.residual is None else inputs.residual.double())
    if inputs.gain is None:
        return total, total
    standard = (total - total.mean(1, keepdim=True)) / (total.var(1, keepdim=True, correction=0) + 1e-5).sqrt()
    return total, standard * inputs.gain.double() + inputs.shift.double()


def check(backend, inputs, dtype, post):
    outputs = add_norm(inputs, DROPOUT, dtype, wants_wide=post, backend=backend.name)
    total, normed = by_hand(inputs)
    actual, wanted = [outputs.normed, outputs.wide if post else outputs.total], [normed, normed if post else total]
    assert [x.dtype for x in actual] == [dtype, torch.float32]
    leaves = [x for x in inputs if x is not None and x.requires_grad]
    upstream = [torch.randn_like(x) for x in actual]
    actual += torch.autograd.grad(actual, leaves, upstream)
    wanted += torch.autograd.grad(wanted, leaves, [x.double() for x in upstream])
    for ours, right in zip(actual, wanted, strict=True):
        assert_near(ours, right, TOLERANCE[ours.dtype])


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("post", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(1, 6), (131, 64), (9, 1030)])
def test_values_and_gradients(backend, dtype, post, rows, width):
    if backend.interpreted:  # which is slow. It has 32 programs, so some still take a second row
        rows = min(rows, 35)
    check(backend, make_inputs(rows, width, dtype, backend.device), dtype, post)


@pytest.mark.parametrize("without", [["bias", "residual"], ["bias", "residual", "gain", "shift"], ["keys"]], ids=str)
def test_parts_left_out_and_a_float32_branch(backend, without):
    check(backend, make_inputs(7, 40, torch.float32, backend.device, without), torch.float16, post=True)


def test_rows_offset_by_thousands(backend):
    inputs = make_inputs(5, 128, torch.float32, backend.device, without=["bias", "residual", "keys"])
    inputs = inputs._replace(branch=torch.randint(-8, 9, (5, 128), device=backend.device) + 4096.0)
    normed = add_norm(inputs, DROPOUT, torch.float32, wants_wide=False, backend=backend.name).normed
    assert_near(normed, by_hand(inputs)[1], 1e-4)  # a sum of squares would be off by a tenth


def test_rows_whose_variance_is_as_small_as_epsilon(backend):
    inputs = make_inputs(3, 40, torch.float32, backend.device, without=["bias", "residual", "keys"])
    branch = (inputs.branch.detach() * 3e-3).requires_grad_()
    check(backend, inputs._replace(branch=branch), torch.float32, post=False)


def test_a_draw_at_the_threshold_is_kept_and_one_below_it_is_dropped(backend):
    keys = torch.tensor([2**40 + 7], device=backend.device)
    inputs = Inputs(torch.ones(1, 9, device=backend.device), keys=keys)
    draw = draws(keys, width=9, site=2)[0, 4].item()
    for threshold, is_wanted in ((draw, True), (draw + 1, False)):
        total = add_norm(
            inputs, Dropout(threshold, site=2), torch.float32, wants_wide=False, backend=backend.name
        ).total
        assert (total[0, 4].item() != 0) == is_wanted


@pytest.mark.parametrize("backend", CPU_PATHS, indirect=True)
def test_every_float16_is_read_exactly_and_ties_are_rounded_to_even(backend):
    def convert(values, dtype):
        return add_norm(Inputs(values[None]), Dropout(), dtype, wants_wide=False, backend=backend.name).normed[0]

    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    torch.testing.assert_close(convert(every, torch.float32), every.float(), **exactly)

    ascending = torch.cat([every[every.isfinite()].float(), torch.tensor([-65536.0, 65536.0])]).sort().values
    ties = (ascending[:-1] + ascending[1:]) / 2
    values = torch.cat([every.float(), ties, ties.nextafter(ascending[:-1]), ties.nextafter(ascending[1:])])
    torch.testing.assert_close(convert(values, torch.float16), values.half(), **exactly)


@pytest.mark.parametrize("name", ["bias", "residual", "gain", "shift", "keys"])
def test_a_tensor_of_another_shape_or_dtype_never_reaches_the_kernel(name):
    inputs = make_inputs(3, 8, torch.float32, "cpu")
    right = getattr(inputs, name)
    for wrong in (torch.cat([right, right]), right.double()):
        with pytest.raises(AssertionError):
            add_norm(inputs._replace(**{name: wrong}), DROPOUT, torch.float32, wants_wide=False, backend="cpu")


def test_no_upstream_gives_exactly_zero_and_an_overflow_is_never_dropped(backend):
    inputs = make_inputs(3, 32, torch.float16, backend.device)
    normed = add_norm(inputs, DROPOUT, torch.float16, wants_wide=False, backend=backend.name).normed
    assert all((x == 0).all() for x in torch.autograd.grad(normed, inputs[:5], torch.zeros_like(normed)))
    inputs = inputs._replace(branch=torch.full_like(inputs.branch, torch.inf))
    assert not add_norm(inputs, DROPOUT, torch.float16, wants_wide=False, backend=backend.name).total.isfinite().any()


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.5])
def test_the_rate_of_dropout(rate):
    inputs = Inputs(torch.ones(100_001, 5), keys=torch.arange(100_001))
    y = add_norm(inputs, Dropout.of(rate, site=0), torch.float32, wants_wide=False, backend="cpu").total
    assert (y == 0).float().mean(0).tolist() == pytest.approx([rate] * 5, abs=0.007)  # four standard deviations
    assert y.max().item() == pytest.approx(1 / (1 - rate), rel=1e-6)


def test_masks_are_independent_across_sites_rows_and_columns():
    first, second = (is_kept(torch.arange(1000), 512, Dropout.of(0.5, site)).float() for site in (0, 1))
    for a, b in (
        (first, second),
        (first[1:], first[:-1]),
        (first[:, 1:], first[:, :-1]),
        (first[:, 1:], second[:, :-1]),
    ):
        assert (a == b).float().mean().item() == pytest.approx(0.5, abs=0.003)  # four standard deviations


def test_no_bit_depends_on_the_threads(set_threads):
    inputs, results = make_inputs(1000, 128, torch.float32, "cpu"), []
    for threads in (1, 3):
        set_threads(threads)
        normed = add_norm(inputs, DROPOUT, torch.float32, wants_wide=False, backend="cpu").normed
        results.append([normed, *torch.autograd.grad(normed, inputs[:5], inputs.residual.detach())])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("backend", ["cpu-portable", "triton"], indirect=True)
@pytest.mark.parametrize("wide", [False, True])
def test_opcheck(backend, wide):
    inputs = make_inputs(3, 8, torch.float16, backend.device)
    total, upstream = torch.randn(2, 3, 8, device=backend.device)
    backward = (
        total,
        inputs.gain.detach(),
        inputs.keys,
        upstream,
        upstream.half(),
        None,
        *DROPOUT,
        torch.float16,
        wide,
    )
    results = [
        torch.library.opcheck(op.forward.registered, (*inputs, *DROPOUT, torch.float16, wide, backend.name)),
        torch.library.opcheck(op.backward.registered, (*backward, backend.name)),
    ]
    assert {outcome for result in results for outcome in result.values()} == {"SUCCESS"}
