"""The linear losses with their products in bytes: against float32, beside dense bfloat16, and in every trap."""

import itertools
import math
import types

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from mnmt import losses
from mnmt_kernels import cpu as machine
from mnmt_kernels.loss import cpu as cpu_backend
from mnmt_kernels.loss import reference
from mnmt_kernels.loss.in_bytes import choice
from mnmt_kernels.loss.in_bytes.products import ByteProducts
from mnmt_kernels.matmul import products
from oracle import ALL_TERMS, assert_near, run
from output_layers import fused, peak_memory

VOCAB, WIDTH = 1500, 128
TWO_CHUNKS = 2_000_000  # bytes, for the default rows of both sides
NEAR = 3e-3  # to float32, which dense bfloat16 is not on these inputs


@pytest.fixture
def chunks(monkeypatch):
    """Takes bytes however small the call, and lists whether each chunk was then accepted."""
    verdicts = []
    accepts = ByteProducts.accepts
    monkeypatch.setattr(choice, "is_faster", lambda *_: True)
    monkeypatch.setattr(ByteProducts, "accepts", lambda *given: verdicts.append(accepts(*given)) or verdicts[-1])
    return verdicts


def make_trained(rows=64, width=WIDTH):
    """Like a trained model's: frequent and rare classes, a few likely ones, shared means and one large dimension.

    The tensors are float32, and hold only what bfloat16 can.
    """
    weight = torch.randn(VOCAB, width) / width**0.5
    likely = torch.multinomial(1 / torch.arange(1.0, VOCAB + 1), 2 * rows, replacement=True).view(2, rows)
    a = torch.randn(rows, width) + 4 * weight[likely].sum(0) + torch.randn(width)
    a[:, 3] *= 30
    weight[:, 3] /= 30
    bias = 12 - torch.arange(1.0, VOCAB + 1).log()
    tensors = [a, a + 0.5 * torch.randn_like(a), weight + 0.05 * torch.randn(width), bias]
    target = likely[0].clone()
    target[1::8] = -100
    return [x.bfloat16().float() for x in tensors], target


def in_half(function, tensors, target, upstream=None, dtype=torch.bfloat16, **options):
    """Under autocast, so that no gradient is rounded at the end."""
    with torch.autocast("cpu", dtype):
        return run(function, tensors, target, upstream, **options)


def assert_as_float32(function, tensors, target, upstream=None, **options):
    actual = in_half(function, tensors, target, upstream, **options)
    for value, right in zip(actual, run(function, tensors, target, upstream, **options), strict=True):
        assert_near(value, right, NEAR)
    return actual


def cross_entropy(hidden, weight, bias, target, **options):
    return losses.linear_cross_entropy(hidden, weight, target, bias=bias, **options)


def each_loss(tensors):
    """Its function and options, and which of the tensors it takes."""
    a, b, weight, bias = tensors
    teacher = (F.pad(b + torch.randn_like(b).sign(), (0, 64)).bfloat16().float(), F.pad(weight, (0, 64), value=0.25))
    top = losses.linear_top_k(b, weight, 20, bias=bias, temperature=2.0)

    def distilled(hidden, weight, own_bias, target, **options):
        return losses.linear_distillation_loss(
            hidden, weight, *teacher, target, bias=own_bias, teacher_bias=bias, **options
        )

    def from_the_best(hidden, weight, bias, target, **options):
        return losses.linear_top_k_distillation_loss(hidden, weight, *top, target, bias=bias, **options)

    one_side = [a, weight, bias]
    return {
        "CE": (cross_entropy, one_side, {}),
        "capped": (
            cross_entropy,
            one_side,
            {"softcap": 30.0, "logit_scale": 1.2, "z_loss": 1e-3, "label_smoothing": 0.1},
        ),
        "weighted": (cross_entropy, one_side, {"class_weight": torch.rand(VOCAB), "label_smoothing": 0.1}),
        "paired": (fused, tensors, {**ALL_TERMS, "label_smoothing": 0.1}),
        "KL": (distilled, one_side, {"temperature": 2.0}),
        "JS": (distilled, one_side, {"beta": 0.5}),
        "top k": (from_the_best, one_side, {"temperature": 2.0}),
    }


def error(actual, wanted, dim=None):
    return (actual - wanted).norm(dim=dim) / wanted.norm(dim=dim)


@pytest.mark.usefixtures("half_products")
@pytest.mark.parametrize(
    ("name", "path"),
    [
        *((name, next(iter(machine.ISAS))) for name in ("CE", "capped", "weighted", "KL", "JS", "top k")),
        *(("paired", path) for path in (*machine.ISAS, "torch")),
    ],
)
def test_it_is_more_accurate_than_dense_bfloat16(chunks, monkeypatch, name, path):
    if path != "torch":
        monkeypatch.setenv("MNMT_CPU_ISA", path)
    tensors, target = make_trained()
    function, tensors, options = each_loss(tensors)[name]
    options |= {"reduction": "none", "backend": "torch" if path == "torch" else "cpu"}
    upstream = torch.rand(len(target)) - 0.3
    wanted = run(function, tensors, target, upstream, **options)
    dense = in_half(function, tensors, target, upstream, dense=True, **options)
    assert not chunks
    ours = in_half(function, tensors, target, upstream, **options)
    assert chunks == [True, True]  # the forward and the backward
    for value, of_dense, right in zip(ours, dense, wanted, strict=True):
        assert error(value, right) < min(error(of_dense, right), NEAR)
    assert error(ours[-2], wanted[-2], dim=1).median() < 0.03


def test_the_noise_does_not_add_up_in_the_mean_of_an_untrained_model(chunks):
    a, weight = torch.randn(2000, 256), 1.3 * torch.randn(VOCAB, 256) / 16
    tensors = (a, a + 0.5 * torch.randn_like(a), weight, torch.randint(VOCAB, (2000,)))
    _, wanted = losses.linear_crossconst_loss(*tensors, return_stats=True)
    with torch.autocast("cpu"):
        _, stats = losses.linear_crossconst_loss(*tensors, return_stats=True)
    assert set(chunks) == {True}
    assert abs(stats.kl - wanted.kl) / 2000 < 4e-5  # the logits' variance is 2e-4, and each term would gain about half
    assert abs(stats.nll - wanted.nll) / 2000 < 6e-5
    assert stats.correct == wanted.correct


@pytest.mark.parametrize("case", ["a flat teacher", "a flat pair", "noisy rare rows", "only the loss"])
def test_a_chunk_that_cannot_promise_its_accuracy_is_dense(chunks, monkeypatch, case):
    monkeypatch.setattr(choice, "is_at_chance", lambda *_: False)
    a, weight, target = torch.randn(8, WIDTH), torch.randn(VOCAB, WIDTH) / WIDTH**0.5, torch.randint(VOCAB, (8,))
    teacher = a + 0.5 * torch.randn_like(a)

    def loss(hidden, weight, target, **options):
        if case == "a flat pair":  # whose gradient is all tail, though the first side's is not
            return losses.linear_crossconst_loss(teacher, hidden, weight, target, **options)
        if case == "noisy rare rows":
            return losses.linear_cross_entropy(6 * hidden, weight, target, **options)
        return losses.linear_distillation_loss(hidden, weight, teacher, weight, temperature=4.0, **options)

    def results(**options):
        if case != "only the loss":
            return in_half(loss, [a, weight], target, **options)
        with torch.autocast("cpu"):
            return [loss(a, weight, target, **options)]

    assert all(map(torch.equal, results(), results(dense=True)))
    assert chunks == [False]


@pytest.mark.parametrize(("knows_the_targets", "tried"), [(True, [True]), (False, [])])
def test_crossconst_spends_no_attempt_on_an_untrained_model(chunks, knows_the_targets, tried):
    tensors, target = make_trained(rows=300)
    if not knows_the_targets:
        target = torch.randint(VOCAB, target.shape).where(target >= 0, target)

    def loss(a, b, weight, bias, target):
        return losses.linear_crossconst_loss(a, b, weight, target, bias=bias)

    in_half(loss, tensors, target)
    assert chunks == tried


def test_dense_chunks_carry_on_from_those_in_bytes(chunks, monkeypatch):
    tensors, target = make_trained()
    wanted = run(fused, tensors, target, **ALL_TERMS)
    accepts = ByteProducts.accepts
    monkeypatch.setattr(ByteProducts, "accepts", lambda *given: accepts(*given) and len(chunks) == 1)
    monkeypatch.setattr(products, "product_dtype", lambda *_: torch.float32)
    for value, right in zip(
        in_half(fused, tensors, target, memory_budget=TWO_CHUNKS, **ALL_TERMS), wanted, strict=True
    ):
        assert_near(value, right, NEAR)
    assert len(chunks) == 2


@pytest.mark.parametrize("live", [*itertools.combinations(range(4), 1), (0, 2), (1, 3)], ids=str)
@pytest.mark.parametrize("detach_paired", [False, True])
def test_any_input_may_be_frozen(chunks, live, detach_paired):
    tensors, target = make_trained()

    def loss(*given, **options):
        *leaves, target = given
        chosen = [dict(zip(live, leaves, strict=True)).get(i, x) for i, x in enumerate(tensors)]
        return fused(*chosen, target, **options) + 0 * leaves[0].sum()

    options = {**ALL_TERMS, "label_smoothing": 0.1, "detach_paired": detach_paired, "memory_budget": TWO_CHUNKS}
    assert_as_float32(loss, [tensors[i] for i in live], target, **options)
    assert chunks == [True, True]


def test_masked_classes_add_nothing(chunks):
    tensors, target = make_trained()
    tensors[3][700:] = -math.inf
    *_, of_weight, of_bias = assert_as_float32(fused, tensors, target.clamp(max=699), **ALL_TERMS)
    assert (of_weight[700:] == 0).all()
    assert (of_bias[700:] == 0).all()
    assert chunks == [True]
    tensors[3][1:] = -math.inf
    assert all((result == 0).all() for result in in_half(fused, tensors, target.clamp(max=0), **ALL_TERMS))


def test_rows_offset_by_thousands(chunks):
    (a, b, weight, bias), target = make_trained()
    weight[:, 0] = 1
    a[:, 0] = b[:, 0] = 0
    loss, of_a, _, of_weight, _ = run(fused, [a, b, weight, bias], target, **ALL_TERMS)
    a[:, 0], b[:, 0] = 2000 * torch.randn(2, len(a))
    actual = in_half(fused, [a, b, weight, bias], target, **ALL_TERMS)
    assert chunks == [True]
    for value, right in ((actual[0], loss), (actual[1], of_a), (actual[3][:, 1:], of_weight[:, 1:])):
        assert_near(value, right, NEAR)


@pytest.mark.parametrize("drop_ignored", [True, False])
def test_ignored_rows_change_no_bit_and_may_be_all(chunks, drop_ignored):
    tensors, target = make_trained()
    options = {**ALL_TERMS, "label_smoothing": 0.1, "drop_ignored": drop_ignored}
    wanted = in_half(fused, tensors, target, **options)
    tensors[0][1] = math.nan if drop_ignored else 1e30
    assert all(map(torch.equal, in_half(fused, tensors, target, **options), wanted))
    assert (wanted[1][1] == 0).all()
    assert all((result == 0).all() for result in in_half(fused, tensors, target.fill_(-100), **options))
    assert chunks == [True, True]


@pytest.mark.parametrize("rows", [1, 3])
def test_very_few_rows(chunks, rows):
    tensors, target = make_trained(rows)
    assert_as_float32(fused, tensors, target, **ALL_TERMS)
    assert chunks == [True]


def test_any_strides_give_the_same_bits_and_are_left_alone(chunks):
    tensors, target = make_trained()
    a, b, weight, bias = tensors = [x.bfloat16() for x in tensors]
    wanted = run(fused, tensors, target, ignore_index=-100, **ALL_TERMS)
    strided = [*torch.stack([a, b], -1).unbind(-1), F.pad(weight, (1, 2))[:, 1:-2], bias.repeat_interleave(2)[::2]]
    assert all(map(torch.equal, run(fused, strided, target.repeat_interleave(2)[::2], **ALL_TERMS), wanted))
    assert all(map(torch.equal, strided, tensors))
    assert chunks == [True, True]


def test_a_weight_that_reaches_past_32_bits(chunks):
    (a, _, weight, bias), target = make_trained(8)
    tensors = [a.bfloat16(), weight[:64].bfloat16(), bias[:64].bfloat16()]
    wanted = run(cross_entropy, tensors, target.clamp(max=63))
    storage = torch.empty(2**31 + 2**26, dtype=torch.bfloat16)  # pages that are never touched cost nothing
    tensors[1] = storage.as_strided((64, WIDTH), (2**25 + 2**20, 1)).copy_(tensors[1])
    assert all(map(torch.equal, run(cross_entropy, tensors, target.clamp(max=63)), wanted))
    assert chunks == [True, True]


def test_float16_with_a_loss_scale_two_backwards_and_micro_batches(chunks):
    tensors, target = make_trained()
    options = {**ALL_TERMS, "label_smoothing": 0.1, "normalizer": 4096}
    wanted = run(fused, tensors, target, 65_536.0, **options)
    a, b, *layer = leaves = [x.half().requires_grad_() for x in tensors]
    loss = sum(fused(a[rows], b[rows], *layer, target[rows], **options) for rows in (slice(24), slice(24, None)))
    for _ in range(2):
        gradients = torch.autograd.grad(65_536 * loss, leaves, retain_graph=True)
        for value, right in zip([loss, *gradients], wanted, strict=True):
            assert_near(value, right, NEAR)
    assert chunks == [True] * 4


def test_a_confident_target(chunks):
    (a, _, weight, bias), target = make_trained()
    logits = F.linear(a, weight, bias)
    bias[7] += (logits.logsumexp(1) - logits[:, 7]).median() + math.log(999)
    assert_as_float32(cross_entropy, [a, weight, bias], target.fill_(7))
    assert chunks == [True]


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["hidden", "paired", "weight", "bias", "upstream"])
def test_a_non_finite_number_reaches_the_loss_scaler(chunks, value, where):
    tensors, target = make_trained(8)
    upstream = torch.ones(8)
    places = dict(zip(["hidden", "paired", "weight", "bias", "upstream"], [*tensors, upstream], strict=True))
    places[where].view(-1)[-1] = value
    loss, *gradients = in_half(fused, tensors, target, upstream, reduction="none", **ALL_TERMS)
    assert where == "upstream" or not loss.isfinite().all()
    assert not any(gradient.isfinite().all() for gradient in gradients)
    assert chunks[-1] is False


def test_a_target_outside_the_vocabulary(chunks):
    tensors, target = make_trained(8)
    with pytest.raises(IndexError, match=rf"target\[0\] is {VOCAB}"):
        in_half(fused, tensors, target.fill_(VOCAB), **ALL_TERMS)


def test_compiled_it_gives_the_same_bits(chunks):
    torch.compiler.reset()
    tensors, target = make_trained()
    tensors = [x.bfloat16() for x in tensors]
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True)
    assert all(map(torch.equal, *(run(function, tensors, target, **ALL_TERMS) for function in (compiled, fused))))
    assert chunks == [True, True]


@pytest.mark.parametrize("name", ["paired", "JS", "top k"])
def test_no_bit_depends_on_the_threads(chunks, set_threads, name):
    tensors, target = make_trained(700)
    function, tensors, options = each_loss(tensors)[name]
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(in_half(function, tensors, target, **options))
    assert all(map(torch.equal, *results))
    assert set(chunks) == {True}


@pytest.mark.parametrize("name", ["paired", "KL", "top k"])
def test_memory_stays_within_the_budget(chunks, name):
    rows, budget = 300, 3_000_000
    tensors, target = make_trained(rows)
    function, tensors, options = each_loss(tensors)[name]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        in_half(function, tensors, target, memory_budget=budget, **options)
    assert chunks[0]  # the guard may refuse a later one on another chip's draws, and the budget must hold then too
    peak = peak_memory(profiler.profiler.kineto_results.events(), outside_products=False)
    assert budget // 3 < peak - 4 * sum(x.numel() for x in tensors) <= budget + 100 * rows


@pytest.mark.parametrize("reason", ["float32", "a float32 teacher", "the width", "a transposed weight", "the budget"])
def test_what_stays_dense(chunks, reason):
    (a, b, weight, _), target = make_trained(8, width=96 if reason == "the width" else WIDTH)
    teacher = (b, weight) if reason == "a float32 teacher" else (b.bfloat16(), weight.bfloat16())
    student = (a, weight) if reason == "float32" else (a.bfloat16(), weight.bfloat16())
    if reason == "a transposed weight":
        student = (student[0], student[1].T.contiguous().T)
    budget = VOCAB * WIDTH if reason == "the budget" else None
    assert losses.linear_distillation_loss(*student, *teacher, target, memory_budget=budget).isfinite()
    assert not chunks


@pytest.mark.parametrize(
    ("chip", "rows", "width", "vocab", "is_faster"),
    [
        ("Zen 5", 2048, 768, 50_257, True),
        ("Zen 5", 1024, 1024, 256_000, True),
        ("Zen 5", 32, 768, 50_257, False),
        ("Zen 5", 4096, 128, 4000, False),
        ("Zen 3", 2048, 768, 50_257, True),
        ("Zen 3", 4096, 128, 4000, False),
        ("Ice Lake", 2048, 512, 8192, True),
        ("AMX", 2048, 768, 50_257, False),
        ("Arm", 2048, 768, 50_257, False),
    ],
)
def test_it_is_the_default_only_where_it_is_faster(monkeypatch, chip, rows, width, vocab, is_faster):
    monkeypatch.setattr(machine, "isa_name", lambda: {"Zen 3": "avx2", "Arm": "portable"}.get(chip, "avx512_vnni"))
    monkeypatch.setattr(products, "_cpu_has_bfloat16", lambda: chip in ("Zen 5", "AMX"))
    monkeypatch.setattr(choice, "_has_matrix_tiles", lambda: chip == "AMX")
    weight = torch.empty(()).expand(vocab, width)
    problem = types.SimpleNamespace(weight=weight, teacher_weight=None, dtype=torch.bfloat16)
    load = choice.Load([weight], backward_products=2)
    assert choice.is_faster(problem, cpu_backend, load, rows, in_a_chunk=200) == is_faster
    assert not choice.is_faster(problem, reference, load, rows, in_a_chunk=200)
