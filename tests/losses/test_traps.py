"""The ways in which fused losses go wrong, each with its right value."""

import math

import pytest
import torch

from mnmt.losses import consistency_loss, cross_entropy, crossconst_loss
from oracle import ALL_TERMS, CROSSCONST, DTYPES, assert_matches, assert_near, expected, make_batch, run


def test_inputs_are_unchanged(backend):
    x, b, target = make_batch((4, 100), device=backend.device)
    a = x.requires_grad_().tanh()  # tanh saves its output
    before = a.detach().clone(), b.clone()
    crossconst_loss(a, b.requires_grad_(), target, backend=backend.name).backward()
    assert torch.equal(a, before[0])
    assert torch.equal(b, before[1])
    assert_near(x.grad, expected(a, b, target, **CROSSCONST)[1] * (1 - a.double() ** 2), 3e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_all_masked_but_the_target(backend, dtype):
    a = torch.full((1, 100_000), -math.inf, dtype=dtype, device=backend.device)
    a[0, 50_000] = 3.0
    target = torch.tensor([50_000], device=backend.device)
    for result in run(consistency_loss, [a, a.clone()], target, backend=backend.name, **ALL_TERMS):
        assert (result == 0).all()


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min, -1e9])
def test_classes_masked_in_both_rows_add_nothing(backend, fill):
    a, b, _ = make_batch((3, 20_001), device=backend.device)
    live = torch.rand(20_001, device=backend.device) < 0.5
    live[:9000] = live[-3:] = False  # whole blocks, and the end of a row
    target = torch.tensor([0, 17, 999], device=backend.device)
    loss, *grads = run(
        consistency_loss,
        [a.where(live, fill), b.where(live, fill)],
        live.nonzero()[target, 0],
        backend=backend.name,
        **ALL_TERMS,
    )
    assert_matches([loss, *(g[:, live] for g in grads)], expected(a[:, live], b[:, live], target, **ALL_TERMS))
    assert all((g[:, ~live] == 0).all() for g in grads)


def test_masked_classes_with_smoothing_give_infinity(backend):
    a, b, target = make_batch((1, 5000), device=backend.device)
    a[:, :4500] = b[:, :4500] = -math.inf
    assert crossconst_loss(a, b, target.fill_(4700), label_smoothing=0.1, backend=backend.name) == math.inf


def test_an_infinite_term_with_no_weight_adds_nothing(backend):
    a, b, target = make_batch((1, 50), device=backend.device, scale=1.0)
    a[:, 7], target[0] = -math.inf, 0  # KL(q‖p) is infinite
    wanted = expected(a.clamp(min=-1e4), b, target, **CROSSCONST)
    assert_matches(run(crossconst_loss, [a, b], target, backend=backend.name), wanted)
    loss, stats = crossconst_loss(b, a, target, alpha=0, return_stats=True, backend=backend.name)
    assert (loss, stats.kl) == (cross_entropy(b, target, backend=backend.name), math.inf)


def test_rows_offset_by_thousands(backend):
    a, b, target = make_batch((6, 9001), device=backend.device)
    a += torch.tensor([3e3, -8e3, 2e4, 0, -3e4, 5e3], device=backend.device)[:, None]
    b += torch.tensor([-4e3, 6e3, 0, 9e3, 1e4, 5e3], device=backend.device)[:, None]
    options = {**ALL_TERMS, "label_smoothing": 0.1}
    assert_matches(
        run(consistency_loss, [a, b], target, backend=backend.name, **options), expected(a, b, target, **options)
    )


@pytest.mark.parametrize("shape", [(3, 9), (0, 9), (2, 0, 9)])
@pytest.mark.parametrize(
    "options", [{}, {"reduction": "sum"}, {"reduction": "none"}, {"normalizer": 0}, {"inplace": True}], ids=str
)
def test_no_counted_rows(backend, shape, options):
    a, b, target = make_batch(shape, device=backend.device)
    loss, *grads = run(crossconst_loss, [a, b], target.fill_(-100), backend=backend.name, **options)
    assert loss.shape == (shape[:-1] if options.get("reduction") == "none" else ())
    assert all(g.shape == shape for g in grads)
    assert all((result == 0).all() for result in (loss, *grads))


def test_ignored_rows_may_hold_anything(backend):
    a, b, target = make_batch((6, 77), device=backend.device)
    upstream = torch.ones(6)
    options = {**ALL_TERMS, "reduction": "none", "label_smoothing": 0.1}
    wanted = expected(a, b, target, upstream, **options)
    a[1], b[5], upstream[1] = math.nan, math.inf, math.nan
    assert_matches(run(consistency_loss, [a, b], target, upstream, backend=backend.name, **options), wanted)


def test_uneven_weights_for_each_row(backend):
    a, b, target = make_batch((2, 4, 300), device=backend.device)
    upstream = (torch.randn(4, 2) * 10).T
    actual = run(crossconst_loss, [a, b], target, upstream, reduction="none", backend=backend.name)
    assert_matches(actual, expected(a, b, target, upstream, reduction="none", **CROSSCONST))


def _padded(x, before, after):
    return torch.nn.functional.pad(x, (before, after), value=math.nan)[..., before : before + x.shape[-1]]


LAYOUTS = {
    "transposed": lambda a, b: (a.mT.contiguous().mT, b.mT.contiguous().mT),
    "time-major": lambda a, b: [x.transpose(0, 1).contiguous().transpose(0, 1) for x in (a, b)],
    "sliced": lambda a, b: (_padded(a, 0, 5), _padded(b, 0, 5)),
    "sliced apart": lambda a, b: (_padded(a, 3, 0), _padded(b, 0, 2)),
    "without the last step": lambda a, b: [torch.cat([x, x], 1)[:, : x.shape[1]] for x in (a, b)],
    "halves": lambda a, b: torch.cat([a, b]).chunk(2),
    "interleaved": lambda a, b: torch.stack([a, b], -1).unbind(-1),
    "side by side": lambda a, b: torch.cat([a, b], -1).chunk(2, -1),
    "one transposed": lambda a, b: (a, b.mT.contiguous().mT),
    "expanded": lambda a, b: (a, b[:1, :1].expand_as(b)),
    "the same tensor": lambda a, b: (a, a),
    "overlapping": lambda a, b: torch.cat([a, b[:1]]).unfold(0, 2, 1).movedim(-1, 1).unbind(),
}


@pytest.mark.sampled
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(backend, layout, dtype, inplace):
    vocab = 203 if backend.interpreted else 4203  # the C++ needs two blocks, and the interpreter is slow
    a, b, target = make_batch((2, 2 if backend.interpreted else 3, vocab), dtype, backend.device)
    a, b = LAYOUTS[layout](a, b)
    target = target.T.contiguous().T
    options = {**ALL_TERMS, "label_smoothing": 0.1}
    wanted = expected(a, b, target, **options)
    assert_matches(run(consistency_loss, [a, b], target, inplace=inplace, backend=backend.name, **options), wanted)


def test_two_backwards_with_different_scales(backend):
    a, b, target = make_batch((4, 300), device=backend.device)
    loss = crossconst_loss(a.requires_grad_(), b.requires_grad_(), target, backend=backend.name)
    results = {scale: torch.autograd.grad(loss * scale, [a, b], retain_graph=True) for scale in (2.0, -7.0)}
    for scale, grads in results.items():
        assert_matches([loss, *grads], expected(a, b, target, scale, **CROSSCONST))


@pytest.mark.usefixtures("_much_gpu_memory")
def test_float16_with_a_loss_scale(backend):
    """The mean of 4096 rows, all but eight of which the CPU leaves to `normalizer`."""
    rows = 4096 if backend.device == "cuda" else 8
    a, b, target = make_batch((rows, 32_000), torch.float16, backend.device)
    options = {"label_smoothing": 0.1, "normalizer": 4096}
    actual = run(crossconst_loss, [a, b], target, 65_536.0, backend=backend.name, **options)
    # In slices, which the normalizer lets add up: all rows at once would take 12 GiB in float64.
    slices = zip(a.split(256), b.split(256), target.split(256), strict=True)
    losses, *gradients = zip(*(expected(*part, 65_536.0, **options, **CROSSCONST) for part in slices), strict=True)
    wanted = [sum(losses), *map(torch.cat, gradients)]
    assert_matches(actual, wanted)
    # The smoothing's ε/V is 1e-9 before the scale: gone, if it were rounded then.
    small = wanted[1].abs() < 1e-4
    assert_near(actual[1][small], wanted[1][small], 2**-10)


def test_float16_with_a_loss_scale_at_full_size():
    a, b, target = make_batch((8, 32_000), torch.float16)
    target = target.abs()
    tiled = [x.expand(512, *x.shape) for x in (a, b, target)]
    loss, grad_a, grad_b = run(crossconst_loss, tiled[:2], tiled[2], 65_536.0, label_smoothing=0.1)
    wanted = expected(a, b, target, 65_536.0 / 512, label_smoothing=0.1, **CROSSCONST)
    assert_matches([loss, grad_a[-1], grad_b[-1]], wanted)


def test_bfloat16_gradient_of_a_confident_target(backend):
    a = torch.zeros(1, 1000, dtype=torch.bfloat16, device=backend.device)
    a[0, 5] = math.log(999 * 999)
    p = a.double().softmax(1)[0, 5].item()
    assert p == pytest.approx(0.999, abs=1e-4)
    _, grad = run(cross_entropy, [a], torch.tensor([5], device=backend.device), backend=backend.name)
    assert grad[0, 5].item() == pytest.approx(p - 1, rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_float32_parameters(backend, dtype):
    layer = torch.nn.Linear(16, 50).to(backend.device)
    x, y, target = make_batch((6, 16), device=backend.device)
    with torch.autocast(backend.device, dtype):
        a, b = layer(x), layer(y)
        loss = crossconst_loss(a, b, target, backend=backend.name)
    loss.backward()
    wanted, grad_a, grad_b = expected(a, b, target, **CROSSCONST)
    assert (loss.dtype, layer.weight.grad.dtype) == (torch.float32, torch.float32)
    assert_near(loss, wanted, 3e-6)
    assert_near(layer.weight.grad, grad_a.T @ x.double() + grad_b.T @ y.double(), 2 * torch.finfo(dtype).eps)


@pytest.mark.usefixtures("_much_gpu_memory")
@pytest.mark.parametrize("axis", ["rows", "columns"])
def test_offsets_past_32_bits(backend, axis):
    """A view that reaches over 2³¹ elements. On a CPU, the pages that are never touched cost nothing."""
    a, b, target = make_batch((3, 1024), torch.bfloat16, backend.device)
    storage = torch.empty(2**31 + 2**26, dtype=torch.bfloat16, device=backend.device)
    strides = (2**30 + 2048, 1) if axis == "rows" else (1, 2**21 + 2**13)
    far_a, far_b = (storage.as_strided(a.shape, strides, 1024 * i).copy_(x) for i, x in enumerate((a, b)))
    wanted = expected(a, b, target, **CROSSCONST)
    assert_matches(run(crossconst_loss, [far_a, far_b], target, backend=backend.name), wanted)
    far_a = far_a.detach().requires_grad_()
    cross_entropy(far_a, target, inplace=True, backend=backend.name).backward()
    assert_near(far_a.grad, expected(a, b, target, ce_weights=(1, 0), kl_weights=(0, 0))[1], 2**-8)


@pytest.mark.parametrize(
    "normalizer", [10, 10.0, torch.tensor(10), torch.tensor([10.0], dtype=torch.float64)], ids=repr
)
def test_micro_batches_with_a_normalizer(backend, normalizer):
    a, b, target = make_batch((10, 200), device=backend.device)
    target = target.abs()
    parts = [
        run(crossconst_loss, [a[rows], b[rows]], target[rows], normalizer=normalizer, backend=backend.name)
        for rows in (slice(3), slice(3, 10))
    ]
    loss, grad_a, grad_b = zip(*parts, strict=True)
    assert loss[0].dtype == torch.float32
    assert_matches([sum(loss), torch.cat(grad_a), torch.cat(grad_b)], expected(a, b, target, **CROSSCONST))


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize(("side", "column"), [(0, 0), (0, 4100), (1, 2000), (1, 4102)])
def test_a_non_finite_logit_reaches_the_loss_scaler(backend, dtype, value, side, column):
    *pair, target = make_batch((3, 4103), dtype, backend.device)
    pair[side][2, column] = value
    loss, *grads = run(crossconst_loss, pair, target, backend=backend.name)
    assert not loss.isfinite()
    assert all(not g[2].isfinite().all() and g[:2].isfinite().all() for g in grads)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_non_finite_upstream_reaches_the_loss_scaler(backend, dtype):
    a, b, target = make_batch((1, 100), dtype, backend.device)
    nan_with_every_bit_set = torch.tensor(-1, dtype=torch.int32).view(torch.float32)
    for upstream in (math.inf, nan_with_every_bit_set):
        _, *grads = run(crossconst_loss, [a, b], target, upstream, reduction="sum", backend=backend.name)
        assert not any(g.isfinite().any() for g in grads)


def test_float16_overflow_gives_infinity(backend):
    a = torch.zeros(1, 100, dtype=torch.float16, device=backend.device)
    _, grad = run(cross_entropy, [a], torch.tensor([3], device=backend.device), 2.0**17, backend=backend.name)
    assert grad[0, 3] == -math.inf
    assert grad[0, 4].item() == pytest.approx(2**17 / 100, rel=2**-11)


@pytest.mark.parametrize(("wrong", "ignore_index"), [(9, -100), (-1, -100), (2**40, -100), (-100, None)])
def test_a_target_outside_the_vocabulary(backend, wrong, ignore_index):
    if backend.device == "cuda":
        pytest.skip("a device-side assertion ends the process; test_gpu.py runs one apart")
    target = torch.tensor([[0, 1], [wrong, 8]])
    with pytest.raises(IndexError, match=rf"target\[1, 0\] is {wrong}, .*\[0, 9\)"):
        cross_entropy(torch.randn(2, 2, 9), target, ignore_index=ignore_index, backend=backend.name)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_second_derivative_is_refused(backend, inplace):
    a, b, target = make_batch((2, 9), device=backend.device)
    loss = crossconst_loss(a.requires_grad_(), b, target, inplace=inplace, backend=backend.name)
    (grad,) = torch.autograd.grad(loss, a, create_graph=True)
    assert_near(grad, expected(a, b, target, **CROSSCONST)[1], 3e-6)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        grad.square().sum().backward()
