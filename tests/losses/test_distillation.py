"""Distillation, from logits and from hidden states, against float64 autograd."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.profiler import ProfilerActivity, profile

from mnmt.losses import DistillationLoss, LinearDistillationLoss, distillation_loss, linear_distillation_loss
from mnmt_kernels.matmul import products
from oracle import DTYPES, assert_matches, assert_near, make_batch, run, textbook_distillation

BETAS = [0.0, 0.3, 1.0]
LINEAR_TOLERANCE = {torch.float32: 5e-6, torch.float16: 3 * 2**-11, torch.bfloat16: 3 * 2**-8}


def ours(student, teacher, target, upstream=None, **options):
    return run(lambda x, target: distillation_loss(x, teacher, target, **options), [student], target, upstream)


def expected(student, teacher, target, upstream=None, **options):
    def loss(x, target):
        return textbook_distillation(x, teacher.double(), target, **options)

    return run(loss, [student.double()], target, upstream)


@pytest.mark.sampled
@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("temperature", [1.0, 2.5])
@pytest.mark.parametrize("beta", BETAS)
def test_values(backend, beta, temperature, labelled):
    student, teacher, target = make_batch((3, 4203), device=backend.device)
    target = target if labelled else None
    options = {"alpha": 0.7, "temperature": temperature, "beta": beta, "label_smoothing": 0.1}
    actual = ours(student, teacher, target, backend=backend.name, **options)
    wanted = expected(student, teacher, target, **options)
    assert_near(actual[0], wanted[0], 3e-6, floor=temperature**2)  # D is a difference of logs that are 1 or more
    assert_near(actual[1], wanted[1], 3e-6)


def test_the_forward_kl_is_torchs_kl_div():
    student, teacher, _ = make_batch((5, 40))
    wanted = 4 * F.kl_div((student / 2).log_softmax(1), (teacher / 2).softmax(1), reduction="batchmean")
    assert distillation_loss(student, teacher, temperature=2).item() == pytest.approx(wanted.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("dtype", "teacher_dtype"),
    [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32), (torch.float16, torch.bfloat16)],
    ids=str,
)
@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_a_teacher_has_its_own_dtype_and_is_left_alone(backend, dtype, teacher_dtype, beta):
    student, teacher, target = make_batch((3, 1003), device=backend.device)
    student = student.to(dtype)
    teacher = teacher.to(teacher_dtype).requires_grad_()
    before = teacher.detach().clone()
    wanted = expected(student, teacher, target, 64.0, temperature=2, beta=beta)
    options = {"temperature": 2, "beta": beta, "inplace": True, "backend": backend.name}
    loss = distillation_loss(student.requires_grad_(), teacher, target, **options)
    (64 * loss).backward()
    assert_matches([loss, student.grad], wanted)
    assert teacher.grad is None
    assert torch.equal(teacher, before)


@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_a_teacher_of_only_its_top_classes(backend, beta):
    student, teacher, target = make_batch((3, 9001), device=backend.device)
    teacher = teacher.where(teacher >= teacher.topk(5).values[:, -1:], -math.inf)
    options = {"temperature": 2, "beta": beta}
    actual = ours(student, teacher, target, backend=backend.name, **options)
    assert_matches(actual, expected(student, teacher, target, **options))
    assert distillation_loss(student, teacher, target, beta=1, backend=backend.name) == math.inf


@pytest.mark.parametrize("beta", BETAS)
def test_a_student_that_equals_its_teacher_learns_nothing(backend, beta):
    student, _, _ = make_batch((2, 500), device=backend.device)
    loss, gradient = ours(student, student, None, temperature=2, beta=beta, backend=backend.name)
    assert loss.abs() < 2e-6
    assert gradient.abs().max() < 2e-7


@settings(max_examples=20)
@given(
    vocab=st.one_of(st.integers(2, 70), st.integers(4090, 4100)),
    dtypes=st.tuples(st.sampled_from(DTYPES), st.sampled_from(DTYPES)),
    options=st.fixed_dictionaries(
        {
            "alpha": st.sampled_from([0.0, 0.4, 1.0]),
            "temperature": st.sampled_from([0.7, 1.0, 2.0]),
            "beta": st.sampled_from([0.0, 0.1, 0.9, 1.0]),
            "label_smoothing": st.sampled_from([0.0, 0.1]),
            "logit_scale": st.sampled_from([1.0, 0.6]),
            "softcap": st.sampled_from([None, 6.0]),
            "teacher_logit_scale": st.sampled_from([1.0, 1.3]),
            "teacher_softcap": st.sampled_from([None, 9.0]),
            "z_loss": st.sampled_from([0.0, 0.01]),
            "reduction": st.sampled_from(["mean", "sum", "none"]),
        }
    ),
    labelled=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_any_options(backend, vocab, dtypes, options, labelled, seed):
    torch.manual_seed(seed)
    student, teacher, target = make_batch((2, vocab), device=backend.device)
    student = student.to(dtypes[0])
    teacher = teacher.to(dtypes[1])
    target = target if labelled else None
    actual = ours(student, teacher, target, backend=backend.name, **options)
    assert_matches(actual, expected(student, teacher, target, **options), floor=1.0)


class Models:
    """Two output layers of different widths over one vocabulary, and their hidden states."""

    def __init__(self, rows=7, vocab=301, dtype=torch.float32, teacher_dtype=torch.float32, device="cpu"):
        student = [torch.randn(rows, 16), torch.randn(vocab, 16) / 3, torch.randn(vocab)]
        teacher = [torch.randn(rows, 24), torch.randn(vocab, 24) / 3, torch.randn(vocab)]
        self.student = [x.to(device, dtype) for x in student]
        self.teacher = [x.to(device, teacher_dtype) for x in teacher]
        self.target = torch.randint(vocab, (rows,), device=device)
        self.target[1::4] = -100

    def ours(self, upstream=None, function=linear_distillation_loss, **options):
        def loss(hidden, weight, bias, target):
            teacher_hidden, teacher_weight, teacher_bias = self.teacher
            biases = {"bias": bias, "teacher_bias": teacher_bias}
            return function(hidden, weight, teacher_hidden, teacher_weight, target, **biases, **options)

        return run(loss, self.student, self.target, upstream)

    def expected(self, upstream=None, **options):
        def loss(hidden, weight, bias, target):
            teacher = F.linear(*(x.double() for x in self.teacher))
            return textbook_distillation(F.linear(hidden, weight, bias), teacher, target, **options)

        return run(loss, [x.double() for x in self.student], self.target, upstream)


def assert_all_near(actual, wanted, dtype=torch.float32):
    for value, right in zip(actual, wanted, strict=True):
        assert_near(value, right, LINEAR_TOLERANCE[dtype])


@pytest.mark.parametrize(("labelled", "reduction"), [(True, "mean"), (False, "sum"), (True, "none")])
@pytest.mark.parametrize("beta", BETAS)
def test_linear_values(backend, beta, labelled, reduction):
    models = Models(rows=5, device=backend.device)
    models.target = models.target if labelled else None
    upstream = torch.randn(5) * 10 if reduction == "none" else 7.0
    options = {"temperature": 2, "beta": beta, "softcap": 5.0, "teacher_logit_scale": 0.8, "reduction": reduction}
    actual = models.ours(
        upstream, backend=backend.name, memory_budget=50_000 if backend.name == "torch" else 10_000, **options
    )
    assert_all_near(actual, models.expected(upstream, **options))


@pytest.mark.parametrize("precision", ["chosen", "half"])
@pytest.mark.parametrize(
    ("dtype", "teacher_dtype"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)], ids=str
)
def test_linear_teacher_has_its_own_dtype(backend, monkeypatch, dtype, teacher_dtype, precision):
    if precision == "half":
        monkeypatch.setattr(products, "product_dtype", lambda device, wanted: wanted)
    models = Models(rows=3, dtype=dtype, teacher_dtype=teacher_dtype, device=backend.device)
    for tensor in models.teacher:
        tensor.requires_grad_()
    actual = models.ours(backend=backend.name, temperature=2)
    assert [x.dtype for x in actual] == [torch.float32, dtype, dtype, dtype]
    assert_all_near(actual, models.expected(temperature=2), torch.bfloat16)


@pytest.mark.parametrize("beta", BETAS)
def test_linear_float16_with_a_loss_scale_and_a_high_temperature(backend, monkeypatch, beta):
    monkeypatch.setattr(products, "product_dtype", lambda device, wanted: wanted)
    models = Models(rows=2, vocab=8000, dtype=torch.float16, teacher_dtype=torch.float16, device=backend.device)
    options = {"temperature": 4, "beta": beta, "label_smoothing": 0.1, "normalizer": 4096}
    actual = models.ours(65_536.0, backend=backend.name, **options)
    assert_all_near(actual, models.expected(65_536.0, **options), torch.float16)


def test_linear_under_autocast_with_float32_parameters(backend):
    models = Models(rows=3, teacher_dtype=torch.bfloat16, device=backend.device)
    with torch.autocast(backend.device, torch.bfloat16):
        actual = models.ours(backend=backend.name)
    assert {x.dtype for x in actual} == {torch.float32}
    assert_all_near(actual, models.expected(), torch.bfloat16)


def test_linear_ignored_rows_may_hold_anything_and_may_be_all(backend):
    models = Models(rows=3, device=backend.device)
    wanted = models.expected(beta=0.5)
    models.student[0][1] = math.nan
    models.teacher[0][1] = math.inf
    assert_all_near(models.ours(beta=0.5, backend=backend.name), wanted)
    models.target[:] = -100
    assert all((result == 0).all() for result in models.ours(beta=0.5, backend=backend.name))


@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_linear_takes_four_products_and_never_holds_all_the_logits(beta):
    models = Models(rows=400, vocab=4000)
    hidden, weight, _ = models.student
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True, profile_memory=True) as profiler:
        tensors = (hidden.requires_grad_(), weight.requires_grad_(), *models.teacher[:2], models.target)
        linear_distillation_loss(*tensors, beta=beta, memory_budget=2**20).backward()
    first_matrix = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1}
    shapes = [e.input_shapes[first_matrix[e.name] :] for e in profiler.events() if e.name in first_matrix]
    assert sum(left[0] * left[1] * right[1] for left, right, *_ in shapes) == 300 * 4000 * (3 * 16 + 24)
    sizes = [e.nbytes() for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    assert 2**17 < max(sizes) <= 2**19


def test_linear_compiles_once_for_any_number_of_rows():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(linear_distillation_loss, backend=counter, fullgraph=True, dynamic=True)
    counts = []
    for rows in (5, 6, 9):
        models = Models(rows)
        assert_all_near(models.ours(function=compiled, temperature=2.0), models.expected(temperature=2.0))
        counts.append(counter.frame_count)
    assert counts[0] == counts[-1]


def test_a_teacher_that_ran_in_inference_mode():
    models = Models()
    wanted = models.expected()
    student = F.linear(*models.student)
    with torch.inference_mode():
        models.teacher = [x.clone() for x in models.teacher]
        teacher = F.linear(*models.teacher)
    assert_all_near(models.ours(), wanted)
    assert_matches(ours(student, teacher, models.target), expected(student, teacher, models.target))


def test_modules_equal_their_functions_and_follow_a_schedule():
    models = Models()
    hidden, weight, bias = models.student
    teacher_hidden, teacher_weight, teacher_bias = models.teacher
    logits = (F.linear(*models.student), F.linear(*models.teacher))
    options = {"alpha": 0.3, "beta": 0.5, "softcap": 4.0}
    plain = DistillationLoss(**options)
    linear = LinearDistillationLoss(**options)
    for temperature in (1.0, 3.0):
        plain.temperature = linear.temperature = temperature
        wanted = distillation_loss(*logits, models.target, temperature=temperature, **options)
        assert plain(*logits, models.target) == wanted
        tensors = (hidden, weight, teacher_hidden, teacher_weight, models.target)
        assert_near(linear(*tensors, bias=bias, teacher_bias=teacher_bias), wanted, 5e-6)
