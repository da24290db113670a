"""The textbook loss in float64 with autograd, which shares no code with mnmt, and how results are compared."""

import math

import pytest
import torch
import torch.nn.functional as F

# Relative error norms. A gradient in half precision is rounded once, to 2⁻¹¹ or 2⁻⁸ at worst.
LOSS_TOLERANCE = 3e-6
TOLERANCE = {torch.float64: 1e-12, torch.float32: 3e-6, torch.float16: 2**-11, torch.bfloat16: 2**-8}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
CPU_PATHS = ["cpu-avx512", "cpu-avx2", "cpu-portable"]
#: For a test of how an operator is traced, which the instruction set does not change.
each_backend_once = pytest.mark.parametrize("backend", ["torch", "cpu", "triton"], indirect=True)

CROSSCONST = {"ce_weights": (1.0, 0.0), "kl_weights": (0.25, 0.0)}
ALL_TERMS = {"ce_weights": (0.9, 0.6), "kl_weights": (0.7, 1.3)}


def transformed(logits, scale=1.0, cap=None):
    """A class at −inf stays there."""
    if cap is None:
        return logits * scale
    return torch.where(logits.isinf(), logits, cap * (logits * scale / cap).tanh())


def kl(log_p, log_q):
    """Of each row. A class that p rules out adds nothing."""
    live = log_p > -math.inf
    return (log_p.exp() * (log_p.where(live, 0) - log_q.where(live, 0))).sum(-1)


def smoothed_ce(logits, target, label_smoothing=0.0, smoothing="torch", z_loss=0.0):
    """Of each row."""
    vocab = logits.shape[-1]
    hot = F.one_hot(target.long(), vocab).to(logits.dtype)
    rest = (1 - hot) / (vocab - 1) if smoothing == "fairseq" and label_smoothing else 1 / vocab
    s = (1 - label_smoothing) * hot + label_smoothing * rest
    return -(s * logits.log_softmax(-1).where(s != 0, 0)).sum(-1) + z_loss * logits.logsumexp(-1).square()


def divergence(student, teacher, temperature=1.0, beta=0.0):
    """Distillation's T²·D of each row."""
    log_p = (student / temperature).log_softmax(-1)
    log_q = (teacher / temperature).log_softmax(-1)
    if beta == 0:
        return temperature**2 * kl(log_q, log_p)
    if beta == 1:
        return temperature**2 * kl(log_p, log_q)
    log_m = (beta * log_q.exp() + (1 - beta) * log_p.exp()).clamp(min=1e-300).log()
    return temperature**2 * (beta * kl(log_q, log_m) + (1 - beta) * kl(log_p, log_m))


def _counted(target, ignore_index):
    return torch.ones_like(target, dtype=torch.bool) if ignore_index is None else target != ignore_index


def _reduced(rows, counted, reduction, normalizer):
    if reduction == "none":
        return rows.new_zeros(counted.shape).masked_scatter(counted, rows)
    return rows.sum() / (1 if reduction == "sum" else normalizer or max(len(rows), 1))


def textbook(a, b, target, *, ce_weights, kl_weights, logit_scale=1.0, softcap=None, ignore_index=-100,
             reduction="mean", normalizer=None, **of_ce):  # fmt: skip
    counted = _counted(target, ignore_index)
    a = transformed(a[counted], logit_scale, softcap)
    b = transformed(b[counted], logit_scale, softcap)
    rows = ce_weights[0] * smoothed_ce(a, target[counted], **of_ce)
    rows += ce_weights[1] * smoothed_ce(b, target[counted], **of_ce)
    rows += kl_weights[0] * kl(a.log_softmax(-1), b.log_softmax(-1))
    rows += kl_weights[1] * kl(b.log_softmax(-1), a.log_softmax(-1))
    return _reduced(rows, counted, reduction, normalizer)


def textbook_distillation(student, teacher, target, *, alpha=0.5, temperature=1.0, beta=0.0, logit_scale=1.0,
                          softcap=None, teacher_logit_scale=1.0, teacher_softcap=None, ignore_index=-100,
                          reduction="mean", normalizer=None, **of_ce):  # fmt: skip
    counted = _counted(student[..., 0], None) if target is None else _counted(target, ignore_index)
    student = transformed(student[counted], logit_scale, softcap)
    teacher = transformed(teacher[counted].detach(), teacher_logit_scale, teacher_softcap)
    rows = divergence(student, teacher, temperature, beta)
    if target is not None:
        rows = (1 - alpha) * smoothed_ce(student, target[counted], **of_ce) + alpha * rows
    return _reduced(rows, counted, reduction, normalizer)


def best_classes(teacher, k, temperature=1.0):
    """The indices and the float32 log-probabilities."""
    log_probs, indices = (teacher.double() / temperature).log_softmax(-1).topk(k)
    return indices, log_probs.float()


def textbook_top_k(student, indices, log_probs, target, *, alpha=0.5, temperature=1.0, beta=0.0, logit_scale=1.0,
                   softcap=None, ignore_index=-100, reduction="mean", normalizer=None, **of_ce):  # fmt: skip
    """The teacher must have some mass left."""
    counted = _counted(student[..., 0], None) if target is None else _counted(target, ignore_index)
    student = transformed(student[counted], logit_scale, softcap)
    rows = []
    for logits, classes, of_teacher in zip(student / temperature, indices[counted], log_probs[counted], strict=True):
        used = classes[classes >= 0]
        log_q = of_teacher[classes >= 0].to(logits)
        rest = logits.index_fill(0, used.long(), -math.inf).logsumexp(0, keepdim=True)
        bins = torch.cat([logits[used], rest]), torch.cat([log_q, (1 - log_q.exp().sum(0, keepdim=True)).log()])
        rows.append(temperature**2 * divergence(*bins, beta=beta))
    rows = torch.stack(rows)
    if target is not None:
        rows = (1 - alpha) * smoothed_ce(student, target[counted], **of_ce) + alpha * rows
    return _reduced(rows, counted, reduction, normalizer)


def textbook_weighted(logits, target, *, class_weight, reduction="mean", normalizer=None, **options):
    """torch's own, but that the mean of no rows is 0."""
    flat = (logits.reshape(-1, logits.shape[-1]), target.reshape(-1), class_weight.to(logits))
    rows = F.cross_entropy(*flat, reduction="none", **options)
    if reduction == "none":
        return rows.view(target.shape)
    if reduction == "sum" or normalizer or (target == -100).all():
        return rows.sum() / (normalizer or 1)
    return F.cross_entropy(*flat, **options)


def run(function, tensors, target, upstream=None, **options):
    """The loss and the gradients of `tensors`, which keep their strides."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    loss = function(*leaves, target, **options)
    upstream = torch.ones_like(loss) if upstream is None else torch.as_tensor(upstream).to(loss)
    return loss.detach(), *torch.autograd.grad(loss, leaves, upstream)


def expected(a, b, target, upstream=None, **options):
    return run(textbook, [a.double(), b.double()], target, upstream, **options)


def assert_near(actual, wanted, tolerance, floor=0.0):
    """By relative norm. `floor` is the least norm to relate to, for results that may cancel to nothing."""
    assert actual.shape == wanted.shape
    error = (actual.double().cpu() - wanted.double().cpu()).norm().item()
    bound = tolerance * max(wanted.double().norm().item(), floor)
    assert error <= bound, f"error {error:.3g} is over {bound:.3g}"


def assert_matches(actual, wanted, floor=0.0):
    """Compares two results of `run`."""
    assert_near(actual[0], wanted[0], min(LOSS_TOLERANCE, TOLERANCE[actual[0].dtype]), floor)
    for gradient, right in zip(actual[1:], wanted[1:], strict=True):
        assert_near(gradient, right, TOLERANCE[gradient.dtype], floor)


def make_batch(shape, dtype=torch.float32, device="cpu", scale=3.0):
    """Two related sets of peaked logits, and a target with every fourth row ignored."""
    a = torch.randn(shape) * scale
    b = a + torch.randn(shape)
    target = torch.randint(shape[-1], shape[:-1])
    target.view(-1)[1::4] = -100
    return a.to(device, dtype), b.to(device, dtype), target.to(device)


def skip_without_tensor_cores(backend):
    if backend.device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this kernel is for sm_80 and newer")
