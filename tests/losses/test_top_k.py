"""Distillation from a teacher's best classes, against float64 autograd over the k + 1 bins."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

from mnmt import losses
from mnmt.losses import linear_top_k, linear_top_k_distillation_loss, top_k_distillation_loss
from mnmt_kernels.loss import chunks, top_k
from oracle import DTYPES, assert_matches, assert_near, best_classes, make_batch, run, textbook_top_k, transformed
from output_layers import SMALL, make_layer

BETAS = [0.0, 0.3, 1.0]
quick_backends = pytest.mark.parametrize("backend", ["torch", "cpu"], indirect=True)


def ours(student, top, target, upstream=None, function=top_k_distillation_loss, **options):
    return run(lambda x, target: function(x, *top, target, **options), [student], target, upstream)


def expected(student, top, target, upstream=None, **options):
    return run(lambda x, target: textbook_top_k(x, *top, target, **options), [student.double()], target, upstream)


def linear(hidden, weight, bias, target, *, top, **options):
    return linear_top_k_distillation_loss(hidden, weight, *top, target, bias=bias, **options)


def projected(hidden, weight, bias, target, *, top, **options):
    return textbook_top_k(F.linear(hidden, weight, bias), *top, target, **options)


def make_case(shape=(4, 50), k=5, device="cpu", temperature=1.0):
    """The first row's target is among the teacher's classes, and the third row has unused slots."""
    student, teacher, target = make_batch(shape, device=device)
    indices, log_probs = best_classes(teacher, k, temperature)
    target.view(-1)[0] = indices.view(-1, k)[0, k // 2]
    indices.view(-1, k)[2::3, ::2] = -1
    log_probs.masked_fill_(indices < 0, math.nan)
    return student, (indices, log_probs), target


@pytest.mark.parametrize(("beta", "temperature", "labelled"), [(0.0, 1.0, True), (0.3, 2.5, True), (1.0, 2.5, False)])
def test_values(backend, beta, temperature, labelled):
    vocab = 203 if backend.interpreted else 4203
    student, top, target = make_case((3, vocab), 7, backend.device, temperature)
    target = target if labelled else None
    options = {"alpha": 0.7, "temperature": temperature, "beta": beta, "label_smoothing": 0.1}
    wanted = expected(student, top, target, **options)
    actual = ours(student, top, target, backend=backend.name, inplace=bool(beta), **options)
    assert_matches(actual, wanted, floor=1.0)


@quick_backends
@settings(max_examples=30)
@given(
    shape=st.sampled_from([(1, 9), (5, 70), (2, 3, 33), (2, 1, 2, 20)]),
    k=st.integers(1, 8),
    dtype=st.sampled_from(DTYPES),
    options=st.fixed_dictionaries(
        {
            "alpha": st.sampled_from([0.0, 0.4, 1.0]),
            "temperature": st.sampled_from([1.0, 2.0]),
            "beta": st.sampled_from([0.0, 0.1, 1.0]),
            "label_smoothing": st.sampled_from([0.0, 0.1]),
            "logit_scale": st.sampled_from([1.0, 0.6]),
            "softcap": st.sampled_from([None, 6.0]),
            "z_loss": st.sampled_from([0.0, 0.01]),
            "reduction": st.sampled_from(["mean", "sum", "none"]),
        }
    ),
    labelled=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_any_options(backend, shape, k, dtype, options, labelled, seed):
    torch.manual_seed(seed)
    student, top, target = make_case(shape, k, backend.device, temperature=2.0)
    student = student.to(dtype)
    target = target if labelled else None
    upstream = torch.randn(shape[:-1]) if options["reduction"] == "none" else None
    actual = ours(student, top, target, upstream, backend=backend.name, **options)
    assert_matches(actual, expected(student, top, target, upstream, **options), floor=2.0)


@quick_backends
@pytest.mark.parametrize("beta", BETAS)
def test_with_every_class_it_is_distillation_loss(backend, beta):
    student, teacher, target = make_batch((6, 40), device=backend.device)
    options = {"temperature": 2.0, "beta": beta, "return_stats": "tokens", "backend": backend.name}
    results = [
        losses.distillation_loss(student.requires_grad_(), teacher, target, **options),
        top_k_distillation_loss(student, *best_classes(teacher, 40, 2.0), target, **options),
    ]
    wanted, actual = ([loss, *torch.autograd.grad(loss, student), *vars(stats).values()] for loss, stats in results)
    for value, right in zip(actual, wanted, strict=True):
        assert_near(value, right, 5e-6)


@quick_backends
@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("excess", [0.0, 1e-7, 0.01])
def test_a_teacher_with_no_remaining_mass_gives_a_finite_loss(backend, beta, excess):
    student, _, target = make_batch((3, 50), device=backend.device)
    indices = torch.tensor([[3, 9]] * 3, device=backend.device)
    log_probs = torch.full((3, 2), math.log(0.5) + excess, device=backend.device)
    actual = ours(student, (indices, log_probs), target, beta=beta, backend=backend.name)
    assert all(result.isfinite().all() for result in actual)
    if beta == 0:
        teacher = torch.full_like(student, -math.inf).scatter(1, indices, 0)
        assert_near(actual[0], losses.distillation_loss(student, teacher, target), 1e-5)


@quick_backends
@pytest.mark.parametrize("gap", [25.0, 200.0])
def test_a_student_so_sure_that_one_minus_its_sum_is_zero(backend, gap):
    student, top, target = make_case(device=backend.device)
    student.scatter_add_(1, top[0][:, 1:2], torch.full_like(student, gap))
    assert_matches(ours(student, top, target, backend=backend.name), expected(student, top, target))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter
@pytest.mark.parametrize(("beta", "fill"), [(0.0, -math.inf), (0.0, -1e9), (0.3, -math.inf)])
def test_classes_that_both_models_mask_add_nothing(backend, beta, fill):
    student, teacher, _ = make_batch((2, 6), device=backend.device)
    target = torch.tensor([1, 4], device=backend.device)
    wanted = run(lambda x, target: losses.distillation_loss(x, teacher, target, beta=beta), [student], target)
    top = best_classes(F.pad(teacher, (0, 20), value=-math.inf), 8)
    loss, gradient = ours(F.pad(student, (0, 20), value=fill), top, target, beta=beta, backend=backend.name)
    assert_matches([loss, gradient[:, :6]], wanted, floor=1.0)
    assert (gradient[:, 6:] == 0).all()


@quick_backends
def test_a_row_with_no_classes_has_no_divergence(backend):
    student, (indices, log_probs), target = make_case(device=backend.device)
    top = (indices.fill_(-1), log_probs)
    wanted = [result / 2 for result in run(losses.cross_entropy, [student], target)]
    assert_matches(ours(student, top, target, backend=backend.name), wanted)


@quick_backends
def test_offsets_strides_and_copies_of_a_few_rows(backend, monkeypatch):
    student, top, target = make_case((3, 5, 50), device=backend.device)
    student += 3e3 * torch.randn(3, 5, 1, device=backend.device)
    student, indices, log_probs = (x.transpose(0, 2).contiguous().transpose(0, 2) for x in (student, *top))
    before = student.clone()
    wanted = expected(student, top, target, temperature=2.0)
    for rows in (2, 11):
        monkeypatch.setitem(top_k._COPIED_LOGITS, backend.device, 50 * rows)
        actual = ours(student, (indices.int(), log_probs), target, temperature=2.0, backend=backend.name)
        assert_matches(actual, wanted, floor=1.0)
    assert torch.equal(student, before)


@quick_backends
def test_ignored_rows_may_hold_anything_and_may_be_all(backend):
    student, (indices, log_probs), target = make_case(device=backend.device)
    wanted = expected(student, (indices, log_probs), target, beta=0.5)
    student[1], indices[1], log_probs[1] = math.nan, 10**6, math.inf
    assert_matches(ours(student, (indices, log_probs), target, beta=0.5, backend=backend.name), wanted, floor=1.0)
    for rows in (slice(None), slice(0)):
        results = ours(student[rows], (indices[rows], log_probs[rows]), target[rows].fill_(-100), backend=backend.name)
        assert all((result == 0).all() for result in results)


@quick_backends
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["listed", "rest", "teacher"])
def test_a_non_finite_number_reaches_the_loss_scaler(backend, value, where):
    student, (indices, log_probs), _ = make_case(device=backend.device)
    if where == "teacher":
        log_probs[0, 0] = value
    else:
        student[0, indices[0, 0] if where == "listed" else student[0].argmin()] = value
    loss, gradient = ours(student, (indices, log_probs), None, backend=backend.name)
    assert not loss.isfinite()
    assert not gradient[0].isfinite().all()
    assert gradient[1:].isfinite().all()


def test_two_backwards_and_a_teacher_that_is_left_alone():
    student, (indices, log_probs), target = make_case()
    with torch.inference_mode():
        frozen = indices.clone()
    loss = top_k_distillation_loss(student.requires_grad_(), frozen, log_probs.requires_grad_(), target)
    for scale in (2.0, -7.0):
        gradient, of_teacher = torch.autograd.grad(
            loss * scale, [student, log_probs], retain_graph=True, allow_unused=True
        )
        assert_matches([loss, gradient], expected(student, (indices, log_probs.detach()), target, scale), floor=1.0)
        assert of_teacher is None


def test_no_bit_depends_on_the_threads(set_threads):
    student, top, target = make_case((601, 101), k=64)
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(ours(student, top, target, beta=0.5, softcap=9.0, temperature=2.0, reduction="none"))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(("beta", "reduction"), [(0.0, "mean"), (0.3, "none")])
def test_linear_values(backend, beta, reduction):
    (hidden, other, weight, bias), target = make_layer((3 if backend.interpreted else 9,), device=backend.device)
    options = {"top": best_classes(F.linear(other, weight, bias), 6, 2.0), "temperature": 2.0, "beta": beta}
    options |= {"softcap": 5.0, "label_smoothing": 0.1, "reduction": reduction}
    upstream = torch.randn(len(target)) if reduction == "none" else 7.0
    budget = SMALL if backend.name == "torch" else SMALL // 6
    actual = run(
        linear, [hidden, weight, bias], target, upstream, backend=backend.name, memory_budget=budget, **options
    )
    wanted = run(projected, [x.double() for x in (hidden, weight, bias)], target, upstream, **options)
    for value, right in zip(actual, wanted, strict=True):
        assert_near(value, right, 5e-6, floor=1.0)


@quick_backends
@pytest.mark.usefixtures("half_products")
def test_linear_float16_with_a_loss_scale(backend):
    (hidden, other, *layer), target = make_layer((4,), vocab=8000, dtype=torch.float16, device=backend.device)
    options = {"top": best_classes(F.linear(other, *layer), 16), "label_smoothing": 0.1, "normalizer": 4096}
    actual = run(linear, [hidden, *layer], target, 65_536.0, backend=backend.name, drop_ignored=False, **options)
    wanted = run(projected, [x.double() for x in (hidden, *layer)], target, 65_536.0, **options)
    for value, right in zip(actual, wanted, strict=True):
        assert_near(value, right, 3 * 2**-11)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_linear_top_k(monkeypatch, dtype):
    monkeypatch.setattr(chunks, "default_budget", lambda _: SMALL // 10)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    (hidden, _, weight, bias), _ = make_layer(dtype=dtype, device=device)
    top = linear_top_k(hidden, weight.requires_grad_(), 5, bias=bias, temperature=2.0, logit_scale=0.7, softcap=9.0)
    logits = transformed(F.linear(hidden, weight, bias).double(), 0.7, 9.0)
    log_probs, indices = (logits / 2).log_softmax(-1).topk(5)
    assert torch.equal(top.indices, indices)
    assert (top.log_probs.dtype, top.log_probs.requires_grad) == (dtype, False)
    assert_near(top.log_probs, log_probs, 1e-6)
    assert linear_top_k(hidden[:0], weight, 5).indices.shape == (0, 7, 5)


def test_all_three_compile_once_for_any_number_of_rows():
    def both(hidden, weight, target):
        top = linear_top_k(hidden.flip(1), weight, 4)
        from_logits = top_k_distillation_loss(hidden @ weight.T, *top, target)
        return from_logits + linear_top_k_distillation_loss(hidden, weight, *top, target)

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(both, backend=counter, fullgraph=True, dynamic=True)
    counts = []
    for rows in (5, 6, 9):
        (hidden, _, weight, _), target = make_layer((rows,))
        assert_matches(*(run(function, [hidden, weight], target) for function in (compiled, both)))
        counts.append(counter.frame_count)
    assert counts[0] == counts[-1]


def test_modules_equal_their_functions():
    (hidden, other, weight, bias), target = make_layer()
    top = linear_top_k(other, weight, 5)
    logits = F.linear(hidden, weight, bias)
    options = {"alpha": 0.3, "beta": 0.5, "softcap": 4.0}
    wanted = top_k_distillation_loss(logits, *top, target, **options)
    assert losses.TopKDistillationLoss(**options)(logits, *top, target) == wanted
    assert_near(losses.LinearTopKDistillationLoss(**options)(hidden, weight, *top, target, bias=bias), wanted, 5e-6)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"teacher_indices": [[0, 1], [9, 2]]}, IndexError, r"teacher_indices\[1\] holds 9, .*\[0, 9\)"),
        ({"teacher_indices": [[0, -2], [1, 2]]}, IndexError, r"teacher_indices\[0\] holds -2, .*unused slot is -1"),
        ({"teacher_indices": [[-1, -1], [4, 4]]}, ValueError, r"teacher_indices\[1\] holds 4 twice"),
        ({"teacher_indices": [[0.0, 1.0], [1.0, 2.0]]}, TypeError, "teacher_indices must hold class indices"),
        ({"teacher_indices": [[0], [1]]}, ValueError, r"teacher_indices has shape \(2, 1\) and teacher_log_probs"),
        ({"teacher_log_probs": [[0, 1], [1, 2]]}, TypeError, "teacher_log_probs must be float32"),
        ({"teacher_softcap": 3.0}, TypeError, "no option teacher_softcap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_argument(change, error, message):
    given = {"teacher_indices": [[0, 1], [1, 2]], "teacher_log_probs": [[-1.0, -2.0]] * 2} | change
    given = {name: torch.tensor(value) if isinstance(value, list) else value for name, value in given.items()}
    with pytest.raises(error, match=message):
        top_k_distillation_loss(torch.zeros(2, 9), **given)
    with pytest.raises(error, match=message):
        linear_top_k_distillation_loss(torch.zeros(2, 4), torch.zeros(9, 4), **given)


@pytest.mark.parametrize("k", [0, 10, 2.0])
def test_a_k_that_the_vocabulary_cannot_give(k):
    with pytest.raises(ValueError, match="k must be an integer from 1 to the 9 classes"):
        linear_top_k(torch.zeros(2, 4), torch.zeros(9, 4), k)
