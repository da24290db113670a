"""The textbook loss in float64 with autograd, which shares no code with mnmt, and how results are compared."""

import pytest
import torch
import torch.nn.functional as F

# Relative error norms. A gradient in half precision is rounded once, to 2⁻¹¹ or 2⁻⁸ at worst.
LOSS_TOLERANCE = 3e-6
TOLERANCE = {torch.float64: 1e-12, torch.float32: 3e-6, torch.float16: 2**-11, torch.bfloat16: 2**-8}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
CPU_PATHS = ["cpu-avx512", "cpu-avx2", "cpu-portable"]

CROSSCONST = {"ce_weights": (1.0, 0.0), "kl_weights": (0.25, 0.0)}
ALL_TERMS = {"ce_weights": (0.9, 0.6), "kl_weights": (0.7, 1.3)}


def textbook(a, b, target, *, ce_weights, kl_weights, label_smoothing=0.0, smoothing="torch", ignore_index=-100,
             reduction="mean", normalizer=None):  # fmt: skip
    counted = torch.ones_like(target, dtype=torch.bool) if ignore_index is None else target != ignore_index
    log_p, log_q, kept = a[counted].log_softmax(-1), b[counted].log_softmax(-1), target[counted].long()
    vocab = a.shape[-1]
    hot = F.one_hot(kept, vocab).to(a.dtype)
    rest = (1 - hot) / (vocab - 1) if smoothing == "fairseq" and label_smoothing else 1 / vocab
    s = (1 - label_smoothing) * hot + label_smoothing * rest
    terms = [-s * log_p, -s * log_q, log_p.exp() * (log_p - log_q), log_q.exp() * (log_q - log_p)]
    rows = sum(weight * term.sum(-1) for weight, term in zip([*ce_weights, *kl_weights], terms, strict=True))
    if reduction == "none":
        return a.new_zeros(target.shape).masked_scatter(counted, rows)
    return rows.sum() / (1 if reduction == "sum" else normalizer or max(len(rows), 1))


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
