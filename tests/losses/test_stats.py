"""What a loss reports beside itself, in sum and for each token."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from mnmt import losses
from oracle import assert_matches, assert_near, divergence, kl, make_batch, run, smoothed_ce, transformed


def by_hand(a, b, target, temperature=1.0):
    """The terms of each row, in float64, with zeros in the ignored ones."""
    counted = target != -100
    a = a.double()
    log_p = (a / temperature).log_softmax(-1)
    log_q = (b.double() / temperature).log_softmax(-1)
    terms = {
        "nll": smoothed_ce(a, target.clamp(min=0)),
        "ce": smoothed_ce(a, target.clamp(min=0), label_smoothing=0.1),
        "kl": kl(log_p, log_q),
        "opposite_kl": kl(log_q, log_p),
        "entropy": torch.distributions.Categorical(logits=a).entropy(),
    }
    return {name: value * counted for name, value in terms.items()}


def assert_reports(stats, wanted):
    for name, value in wanted.items():
        assert_near(getattr(stats, name), value, 3e-6, floor=1.0)  # a KL cancels down from about 1


def test_each_token_of_a_pair(backend):
    a, b, target = make_batch((2, 2, 4203), device=backend.device)
    target[1, 0] = a[1, 0].argmax()
    options = {"label_smoothing": 0.1, "softcap": 20.0, "z_loss": 0.1, "backend": backend.name}
    _, tokens = losses.rdrop_loss(a.requires_grad_(), b, target, return_stats="tokens", **options)
    wanted = by_hand(transformed(a.double(), cap=20.0), transformed(b.double(), cap=20.0), target)
    assert_reports(tokens, wanted | {"divergence": (wanted["kl"] + wanted["opposite_kl"]) / 2})
    assert tokens.correct.tolist() == [[False, False], [True, False]]
    assert tokens.counted.tolist() == [[True, False], [True, True]]
    assert not any(value.requires_grad for value in vars(tokens).values())


@pytest.mark.parametrize("alpha", [0.0, 1.0])
@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_distillation_reports_every_term_whatever_it_trains(backend, beta, alpha):
    a, b, target = make_batch((3, 301), device=backend.device)
    options = {"alpha": alpha, "beta": beta, "temperature": 2.0, "label_smoothing": 0.1, "backend": backend.name}
    loss, tokens = losses.distillation_loss(a.requires_grad_(), b, target, return_stats="tokens", **options)
    wanted = by_hand(a, b, target, temperature=2.0)
    assert_reports(tokens, wanted | {"divergence": divergence(a.double(), b.double(), 2.0, beta) * (target >= 0)})
    without = run(lambda a, target: losses.distillation_loss(a, b, target, **options), [a], target)
    assert_matches([loss, *torch.autograd.grad(loss, a)], without)


def test_with_no_target_only_the_divergences_are_reported():
    a, b, _ = make_batch((3, 9))
    loss, stats = losses.distillation_loss(a.sort(descending=True).values, b, return_stats=True)
    assert (stats.nll, stats.ce, stats.correct, stats.tokens) == (0, 0, 0, 3)
    assert stats.divergence == stats.opposite_kl == pytest.approx(3 * loss.item())


@pytest.mark.parametrize("beta", [0.0, 0.5])
def test_the_linear_loss_reports_the_same_and_the_sums_add_up(backend, beta):
    hidden, teacher_hidden, target = make_batch((3, 8), device=backend.device, scale=1.0)
    weight, teacher_weight = torch.randn(2, 50, 8, device=backend.device)
    options = {"beta": beta, "temperature": 2.0, "backend": backend.name}
    logits = (F.linear(hidden, weight), F.linear(teacher_hidden, teacher_weight))
    _, wanted = losses.distillation_loss(*logits, target, return_stats="tokens", **options)
    tensors = (hidden.requires_grad_(), weight, teacher_hidden, teacher_weight, target)
    _, tokens = losses.linear_distillation_loss(*tensors, return_stats="tokens", **options)
    assert_reports(tokens, vars(wanted))
    _, totals = losses.linear_distillation_loss(*tensors, return_stats=True, **options)
    shared = {field.name for field in dataclasses.fields(totals)} - {"tokens"}
    assert_reports(totals, {name: getattr(wanted, name).sum() for name in shared})


def test_changing_the_stats_leaves_the_gradient_alone():
    a, b, target = make_batch((1, 9))
    loss, tokens = losses.crossconst_loss(a.requires_grad_(), b, target, return_stats="tokens")
    tokens.kl.fill_(100)
    assert torch.equal(torch.autograd.grad(loss, a)[0], run(losses.crossconst_loss, [a, b], target)[1])
