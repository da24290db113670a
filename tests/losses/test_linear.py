"""The losses that never hold the logits, against float64 autograd through a plain projection."""

import itertools
import math
import types

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from mnmt import losses
from mnmt.losses import linear_cross_entropy, linear_crossconst_loss
from mnmt_kernels.loss import backends
from mnmt_kernels.loss.linear_op import linear_loss, linear_loss_backward
from mnmt_kernels.loss.problem import Problem
from mnmt_kernels.loss.terms import Terms, Work
from mnmt_kernels.matmul import products
from oracle import ALL_TERMS, CROSSCONST, DTYPES, assert_near, each_backend_once, run, textbook
from output_layers import SMALL, fused, make_layer

# Half precision rounds three times: the logits, their gradient and the result.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 5e-6, torch.float16: 3 * 2**-11, torch.bfloat16: 3 * 2**-8}


def plain(a, b, weight, bias, target, detach_paired=False, **options):
    paired = F.linear(b, weight, bias)
    return textbook(
        F.linear(a, weight, bias), paired.detach() + 0 * paired if detach_paired else paired, target, **options
    )


def expected(tensors, target, upstream=None, **options):
    return run(plain, [x.double() for x in tensors], target, upstream, **options)


def assert_all_near(actual, wanted, dtype=torch.float32, floor=0.0):
    for value, right in zip(actual, wanted, strict=True):
        assert_near(value, right, TOLERANCE[dtype], floor)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("precision", ["chosen", "half"])
def test_values(request, backend, dtype, reduction, precision):
    if precision == "half":
        request.getfixturevalue("half_products")
    tensors, target = make_layer((7,), dtype=dtype, device=backend.device)
    upstream = torch.randn(7) * 10 if reduction == "none" else 7.0
    options = {**ALL_TERMS, "label_smoothing": 0.1, "reduction": reduction}
    actual = run(fused, tensors, target, upstream, backend=backend.name, memory_budget=SMALL // 3, **options)
    assert [x.dtype for x in actual] == [torch.float32] + 4 * [dtype]
    assert_all_near(actual, expected(tensors, target, upstream, **options), dtype)


@pytest.mark.parametrize(
    ("capability", "narrow_sums", "wanted", "used"),
    [
        ((7, 0), False, torch.float16, torch.float16),
        ((7, 0), False, torch.bfloat16, torch.float32),
        ((8, 0), False, torch.bfloat16, torch.bfloat16),
        ((9, 0), True, torch.float16, torch.float32),
    ],
)
def test_a_gpu_multiplies_in_half_precision_where_it_can_sum_in_float32(
    monkeypatch, capability, narrow_sums, wanted, used
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.backends.cuda, "matmul", types.SimpleNamespace(allow_fp16_accumulation=narrow_sums))
    assert products.product_dtype(torch.device("cuda"), wanted) == used


def test_float64():
    tensors, target = make_layer(dtype=torch.float64)
    actual = run(fused, tensors, target, backend="torch", **ALL_TERMS)
    assert_all_near(actual, expected(tensors, target, **ALL_TERMS), torch.float64)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("live", list(itertools.product([False, True], repeat=4))[1:], ids=str)
def test_any_subset_may_be_frozen(backend, live, reduction):
    tensors, target = make_layer((3,), device=backend.device)
    wanted = expected(tensors, target, reduction=reduction, **ALL_TERMS)[1:]
    tensors = [x.requires_grad_(flag) for x, flag in zip(tensors, live, strict=True)]
    fused(*tensors, target, reduction=reduction, backend=backend.name, **ALL_TERMS).sum().backward()
    assert_all_near([x.grad for x in itertools.compress(tensors, live)], list(itertools.compress(wanted, live)))


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_detach_paired_stops_the_gradient_of_the_weight_too(backend, reduction):
    (a, b, weight, bias), target = make_layer((4,), device=backend.device)
    options = {**ALL_TERMS, "detach_paired": True, "reduction": reduction}
    wanted = expected([a, b, weight, bias], target, **options)
    fused(*(x.requires_grad_() for x in (a, b, weight, bias)), target, backend=backend.name, **options).sum().backward()
    assert b.grad is None
    assert_all_near([a.grad, weight.grad, bias.grad], [wanted[1], *wanted[3:]])


@pytest.mark.parametrize(
    ("name", "module", "options"),
    [
        ("cross_entropy", losses.LinearCrossEntropyLoss, {}),
        ("crossconst_loss", losses.LinearCrossConSTLoss, {}),
        ("crossconst_loss", losses.LinearCrossConSTLoss, {"alpha": 0}),
        ("rdrop_loss", losses.LinearRDropLoss, {}),
        ("consistency_loss", losses.LinearConsistencyLoss, ALL_TERMS),
    ],
)
def test_each_equals_its_logits_loss_with_stats(name, module, options):
    (a, b, weight, bias), target = make_layer()
    hidden = [a] if name == "cross_entropy" else [a, b]
    logits = [F.linear(x, weight.requires_grad_(), bias) for x in hidden]
    target[0] = logits[0].argmax(-1)[0]
    options = {**options, "label_smoothing": 0.1, "smoothing": "fairseq", "return_stats": True}
    wanted, wanted_stats = getattr(losses, name)(*logits, target, normalizer=9, **options)
    (wanted_gradient,) = torch.autograd.grad(wanted, weight)
    for loss, stats in (
        getattr(losses, f"linear_{name}")(*hidden, weight, target, bias=bias, normalizer=9, **options),
        module(memory_budget=SMALL, **options)(*hidden, weight, target, bias=bias, normalizer=9),
    ):
        assert_all_near([loss, *torch.autograd.grad(loss, weight)], [wanted, wanted_gradient])
        assert_all_near(vars(stats).values(), vars(wanted_stats).values())


def test_a_tied_embedding(backend):
    (_, _, weight, _), target = make_layer((6,), device=backend.device)
    tokens = torch.randint(301, (2, 6), device=backend.device)

    def ours(weight, target):
        return linear_crossconst_loss(*weight[tokens].tanh(), weight, target, backend=backend.name)

    def theirs(weight, target):
        return plain(*weight[tokens].tanh(), weight, None, target, **CROSSCONST)

    assert_all_near(run(ours, [weight], target), run(theirs, [weight.double()], target))


def test_any_strides(backend):
    (a, b, weight, bias), target = make_layer((2, 3), device=backend.device)
    a, b = torch.stack([a, b], -1).transpose(0, 1).contiguous().transpose(0, 1).unbind(-1)
    tensors = [a, b, weight.T.contiguous().T, bias.repeat_interleave(2)[::2]]
    actual = run(fused, tensors, target.T.contiguous().T, backend=backend.name, **ALL_TERMS)
    assert_all_near(actual, expected(tensors, target, **ALL_TERMS))


@pytest.mark.parametrize("shape", [(3,), (0,), (2, 0)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_counted_rows(backend, shape, reduction):
    tensors, target = make_layer(shape, device=backend.device)
    results = run(fused, tensors, target.fill_(-100), reduction=reduction, backend=backend.name, **ALL_TERMS)
    assert all((result == 0).all() for result in results)


def test_ignored_rows_reach_no_product(backend):
    tensors, target = make_layer((4,), device=backend.device)
    wanted = expected(tensors, target, **ALL_TERMS)
    tensors[0][1], tensors[1][1] = math.nan, math.inf
    assert_all_near(run(fused, tensors, target, backend=backend.name, **ALL_TERMS), wanted)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("rows", [6, 40], ids=["threads share blocks", "threads share rows"])
def test_ignored_rows_may_stay_in_the_products(backend, reduction, rows):
    rows = rows // 8 + 2 if backend.interpreted else rows
    tensors, target = make_layer((rows,), device=backend.device)
    upstream = torch.randn(rows).where(target.cpu() >= 0, math.nan) if reduction == "none" else None
    options = {**ALL_TERMS, "label_smoothing": 0.1, "reduction": reduction}
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        actual = run(fused, tensors, target, upstream, backend=backend.name, drop_ignored=False, **options)
    assert not {"aten::nonzero", "aten::item"} & {event.name for event in profiler.events()}
    assert_all_near(actual, expected(tensors, target, upstream, **options))
    assert all((gradient[target < 0] == 0).all() for gradient in actual[1:3])


@pytest.mark.parametrize("vocab", [3, 9001])
def test_one_kernel_gives_the_losses_the_stats_and_the_gradients(backend, monkeypatch, vocab):
    (a, b, weight, bias), target = make_layer((20,), vocab=vocab, width=4, device=backend.device)
    rows = slice(3 if backend.interpreted else None)
    a, b, target = a[rows].requires_grad_(), b[rows], target[rows]
    options = {**ALL_TERMS, "label_smoothing": 0.1, "return_stats": True}
    wanted, wanted_stats = losses.consistency_loss(*(F.linear(x, weight, bias) for x in (a, b)), target, **options)
    wanted_gradient = torch.autograd.grad(wanted, a)
    if backend.name != "torch":
        for name in ("forward", "backward"):
            monkeypatch.setattr(backends.choose(backend.name, a.device, a.dtype), name, None)
    loss, stats = fused(a, b, weight, bias, target, backend=backend.name, **options)
    assert_all_near([loss, *torch.autograd.grad(loss, a)], [wanted, *wanted_gradient])
    assert_all_near(vars(stats).values(), vars(wanted_stats).values(), floor=1.0)  # a KL may be all cancellation


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # from Triton's interpreter
def test_a_kl_that_only_the_stats_want_stays_out_of_the_gradient(backend):
    (a, b, weight, _), target = make_layer((4,), device=backend.device)
    b[0] = math.inf
    loss, stats = linear_crossconst_loss(
        a.requires_grad_(), b, weight, target, alpha=0, return_stats=True, backend=backend.name
    )
    assert not stats.kl.isfinite()
    assert_all_near([loss, *torch.autograd.grad(loss, a)], run(linear_cross_entropy_of(weight), [a], target))


def linear_cross_entropy_of(weight):
    return lambda hidden, target: F.cross_entropy(F.linear(hidden, weight), target)


def test_a_non_finite_state_reaches_the_loss_scaler(backend):
    tensors, target = make_layer((4,), device=backend.device)
    tensors[1][2, 0] = math.inf
    assert not any(x.isfinite().all() for x in run(fused, tensors, target, backend=backend.name, **CROSSCONST))


def test_a_bias_may_mask_classes(backend):
    (a, b, weight, bias), target = make_layer((4,), device=backend.device)
    target = target.clamp(max=99)
    wanted = expected([a, b, weight[:100], bias[:100]], target, **ALL_TERMS)
    bias[100:] = -math.inf
    *first, grad_weight, grad_bias = run(fused, [a, b, weight, bias], target, backend=backend.name, **ALL_TERMS)
    assert_all_near([*first, grad_weight[:100], grad_bias[:100]], wanted)
    assert (grad_weight[100:] == 0).all()


@pytest.mark.usefixtures("half_products")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_with_a_loss_scale_that_the_forward_cannot_know(backend, reduction):
    tensors, target = make_layer((4,), vocab=32_000, dtype=torch.float16, device=backend.device)
    tensors[3][16_000:] = -20  # so that these classes' gradient is the smoothing's alone: 1e-9 before the scale
    target = target.clamp(max=15_999)
    options = {**CROSSCONST, "label_smoothing": 0.1, "reduction": reduction}
    if reduction == "mean":
        options["normalizer"], upstream = 4096, 65_536.0
    else:
        upstream = torch.full((4,), 65_536 / 4096)
    actual = run(fused, tensors, target, upstream, backend=backend.name, **options)
    wanted = expected(tensors, target, upstream, **options)
    assert_all_near(actual, wanted, torch.float16)
    assert_near(actual[3][16_000:], wanted[3][16_000:], TOLERANCE[torch.float16])


@pytest.mark.usefixtures("half_products")
def test_the_weights_gradient_accumulates_in_float32():
    """Equal rows, one to a chunk: a bfloat16 sum would stop growing at 256 of them."""
    tensors, target = make_layer((1,), dtype=torch.bfloat16)
    tensors[:2] = [x.expand(600, -1) for x in tensors[:2]]
    actual = run(fused, tensors, target.expand(600), memory_budget=3000, **CROSSCONST)
    assert_all_near(actual, expected(tensors, target.expand(600), **CROSSCONST), torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("precision", ["chosen", "half"])
def test_autocast_with_float32_parameters(request, backend, dtype, precision):
    if precision == "half":
        request.getfixturevalue("half_products")
    tensors, target = make_layer((5,), dtype=dtype, device=backend.device)
    tensors[1:] = [x.float() for x in tensors[1:]]
    with torch.autocast(backend.device, dtype):
        actual = run(fused, tensors, target, backend=backend.name, **CROSSCONST)
    assert [x.dtype for x in actual[1:]] == [dtype] + 3 * [torch.float32]
    assert_all_near(actual, expected(tensors, target, **CROSSCONST), dtype)


def test_two_backwards_with_different_scales(backend):
    tensors, target = make_layer((4,), device=backend.device)
    loss = fused(*(x.requires_grad_() for x in tensors), target, backend=backend.name, **CROSSCONST)
    results = {scale: torch.autograd.grad(loss * scale, tensors, retain_graph=True) for scale in (2.0, -7.0)}
    for scale, gradients in results.items():
        assert_all_near([loss, *gradients], expected(tensors, target, scale, **CROSSCONST))


def test_a_second_derivative_is_refused():
    (a, _, weight, _), target = make_layer()
    (gradient,) = torch.autograd.grad(linear_cross_entropy(a.requires_grad_(), weight, target), a, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.square().sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    tensors, target = make_layer()
    leaves = [x.clone().requires_grad_() for x in tensors]
    loss = checkpoint(lambda *xs: fused(*xs, target, **CROSSCONST), *leaves, use_reentrant=reentrant)
    loss.backward()
    assert_all_near([loss, *(x.grad for x in leaves)], expected(tensors, target, **CROSSCONST))


@pytest.mark.parametrize(("compiler", "reduction"), [("inductor", "mean"), ("aot_eager", "none")])
def test_compiles_once_for_any_number_of_rows(compiler, reduction):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(fused, backend=counter, fullgraph=True, dynamic=True)
    counts = []
    for rows in (5, 6, 9):
        tensors, target = make_layer((rows,), device="cuda" if torch.cuda.is_available() else "cpu")
        options = {**ALL_TERMS, "reduction": reduction}
        assert_all_near(run(compiled, tensors, target, **options), expected(tensors, target, **options))
        counts.append(counter.frame_count)
    assert counts[0] == counts[-1]


@each_backend_once
@pytest.mark.parametrize("summed", [False, True])
def test_opcheck(backend, summed):
    tensors, target = make_layer((2,), vocab=20, device=backend.device)
    problem = Problem(
        *tensors,
        teacher_weight=None,
        teacher_bias=None,
        teacher_indices=None,
        target=target,
        class_weight=None,
        terms=Terms(1.0, 0.5, 0.25, 0.1, 0.1),
        ignore_index=-100,
        drop_ignored=summed,
        detach_b=False,
        dtype=torch.float32,
        teacher_dtype=None,
        dense=False,
        budget=SMALL,
        backend=backend.name,
        group=None,
    )
    settings = problem.as_arguments()[len(tensors) :]
    upstream = torch.rand(() if summed else 2, device=backend.device)
    results = [
        torch.library.opcheck(linear_loss_backward.registered, (*tensors, *settings, [True] * 4, upstream)),
        torch.library.opcheck(
            linear_loss.registered,
            (*(x.requires_grad_() for x in tensors), *settings, [summed] * 4, summed, Work.STATS),
        ),
    ]
    assert {outcome for result in results for outcome in result.values()} == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": torch.zeros(4, 9)}, ValueError, r"weight has shape \(4, 9\).*\(vocabulary, 4\)"),
        ({"weight": torch.zeros(9, 4).half()}, TypeError, "weight is torch.float16, but hidden is torch.float32"),
        ({"weight": torch.zeros(9, 4, device="meta")}, ValueError, "weight is on meta"),
        ({"bias": torch.zeros(1, 9)}, ValueError, r"bias has shape \(1, 9\).*\(9,\)"),
        ({"paired_hidden": torch.zeros(3, 4)}, ValueError, r"paired_hidden has shape \(3, 4\)"),
        ({"target": torch.tensor([0, 9])}, IndexError, r"target\[1\] is 9"),
        ({"memory_budget": 128}, ValueError, "memory_budget=128 bytes is too small"),
        ({"memory_budget": "1GB"}, ValueError, "memory_budget .*'1GB'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_argument(change, error, message):
    hidden = torch.zeros(2, 4)
    good = {"hidden": hidden, "paired_hidden": hidden, "weight": torch.zeros(9, 4), "target": torch.tensor([0, 1])}
    with pytest.raises(error, match=message):
        linear_crossconst_loss(**good | change)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_no_host_synchronisation_without_an_ignore_index():
    tensors, target = make_layer(dtype=torch.float16, device="cuda")
    target = target.abs()
    run(fused, tensors, target, ignore_index=None, **CROSSCONST)  # the first use checks the kernel, and reads that
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = run(fused, tensors, target, ignore_index=None, memory_budget=SMALL // 3, **CROSSCONST)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_all_near(actual, expected(tensors, target, **CROSSCONST), torch.float16)


WEIGHTS = st.tuples(*2 * [st.sampled_from([0.0, 0.3, 2.5])])


@given(
    shape=st.lists(st.integers(1, 5), max_size=3),
    vocab=st.integers(2, 200),
    budget=st.integers(10_000, 100_000),
    options=st.fixed_dictionaries(
        {
            "ce_weights": WEIGHTS,
            "kl_weights": WEIGHTS,
            "label_smoothing": st.sampled_from([0.0, 0.1]),
            "ignore_index": st.sampled_from([-100, 1, None]),
            "reduction": st.sampled_from(["mean", "sum", "none"]),
        }
    ),
    name=st.sampled_from(["cpu", "torch"]),
)
def test_any_shape_budget_and_options(shape, vocab, budget, options, name):
    torch.manual_seed(budget)
    tensors, target = make_layer(shape, vocab, width=3)
    target = target.where(target >= 0, options["ignore_index"] or 0)
    upstream = torch.randn(target.shape if options["reduction"] == "none" else ())
    actual = run(fused, tensors, target, upstream, memory_budget=budget, backend=name, **options)
    assert_all_near(actual, expected(tensors, target, upstream, **options), floor=1.0)
