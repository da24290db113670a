"""Every backend against float64 autograd."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from mnmt import losses
from mnmt.losses import consistency_loss, cross_entropy, crossconst_loss, rdrop_loss
from oracle import (
    ALL_TERMS,
    CROSSCONST,
    DTYPES,
    assert_matches,
    assert_near,
    each_backend_once,
    expected,
    make_batch,
    run,
)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("vocab", [2, 7, 33, 1000, 4096, 4097, 12_345])
def test_all_terms(backend, dtype, vocab):
    a, b, target = make_batch((2, 3, vocab), dtype, backend.device)
    options = {**ALL_TERMS, "label_smoothing": 0.1}
    actual = run(consistency_loss, [a, b], target, 64.0, backend=backend.name, **options)
    assert [x.dtype for x in actual] == [torch.float32, dtype, dtype]
    assert_matches(actual, expected(a, b, target, 64.0, **options))


@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
@pytest.mark.parametrize("weights", list(itertools.product([0, 0.9], [0, 0.6], [0, 0.7], [0, 1.3])), ids=str)
def test_each_subset_of_terms(backend, weights, label_smoothing):
    a, b, target = make_batch((3, 77), device=backend.device)
    options = {"ce_weights": weights[:2], "kl_weights": weights[2:], "label_smoothing": label_smoothing}
    assert_matches(
        run(consistency_loss, [a, b], target, backend=backend.name, **options), expected(a, b, target, **options)
    )


@pytest.mark.parametrize("scale", [0.1, 10.0, 40.0])
def test_flat_and_peaked_logits(backend, scale):
    a, b, target = make_batch((8, 9000), device=backend.device, scale=scale)
    options = {**CROSSCONST, "label_smoothing": 0.1}
    actual = run(consistency_loss, [a, b], target, backend=backend.name, **options)
    # b's gradient is (q − p)·alpha/rows. Where p and q are both near 1, float32 rounds relative to them.
    assert_matches(actual, expected(a, b, target, **options), floor=a.softmax(1)[0].norm().item() * 0.25 / 6)


@pytest.mark.parametrize("direction", [1, -1])
def test_maximum_that_moves_all_along_the_row(backend, direction):
    a, b, target = make_batch((4, 40_000), device=backend.device, scale=1.0)
    ramp = torch.linspace(0, 12, 40_000, device=backend.device)
    a, b = a + direction * ramp, b - direction * ramp
    assert_matches(
        run(consistency_loss, [a, b], target, backend=backend.name, **ALL_TERMS), expected(a, b, target, **ALL_TERMS)
    )


@pytest.mark.parametrize(
    ("function", "options", "weights"),
    [
        (crossconst_loss, {}, CROSSCONST),
        (crossconst_loss, {"alpha": 2}, {"ce_weights": (1, 0), "kl_weights": (2, 0)}),
        (rdrop_loss, {}, {"ce_weights": (1, 1), "kl_weights": (2.5, 2.5)}),
    ],
)
def test_named_losses(backend, function, options, weights):
    a, b, target = make_batch((5, 300), device=backend.device)
    assert_matches(run(function, [a, b], target, backend=backend.name, **options), expected(a, b, target, **weights))


@pytest.mark.sampled
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("label_smoothing", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("ignore_index", [-100, 0])
def test_agrees_with_torch_cross_entropy(backend, reduction, label_smoothing, ignore_index):
    a, _, target = make_batch((6, 501), device=backend.device)
    target[target < 0] = ignore_index
    options = {"reduction": reduction, "label_smoothing": label_smoothing, "ignore_index": ignore_index}
    actual = run(cross_entropy, [a], target, backend=backend.name, **options)
    assert_matches(actual, run(F.cross_entropy, [a.double()], target, **options))


@pytest.mark.parametrize("frozen", [0, 1])
@pytest.mark.parametrize("weights", [CROSSCONST, ALL_TERMS], ids=["crossconst", "all"])
def test_one_side_detached(backend, frozen, weights):
    *pair, target = make_batch((4, 5000), device=backend.device)
    wanted = expected(*pair, target, **weights)
    pair[1 - frozen].requires_grad_()
    consistency_loss(*pair, target, backend=backend.name, **weights).backward()
    assert_near(pair[1 - frozen].grad, wanted[2 - frozen], 3e-6)


def test_float64_goes_through_the_reference():
    a, b, target = make_batch((3, 11), torch.float64)
    options = {**ALL_TERMS, "label_smoothing": 0.1}
    actual = run(consistency_loss, [a, b], target, backend="torch", **options)
    assert actual[0].dtype == torch.float64
    assert_matches(actual, expected(a, b, target, **options))


@pytest.mark.parametrize("weights", [ALL_TERMS, {"ce_weights": (0, 1), "kl_weights": (0, 0)}], ids=["all", "none"])
def test_stats_are_sums_whatever_the_weights(backend, weights):
    a, b, target = make_batch((12, 5003), device=backend.device)
    target[::3] = a.argmax(1)[::3]
    loss, stats = consistency_loss(
        a.requires_grad_(), b, target, label_smoothing=0.1, return_stats=True, backend=backend.name, **weights
    )
    assert_near(loss, expected(a, b, target, label_smoothing=0.1, **weights)[0], 3e-6)
    assert_near(stats.nll, F.cross_entropy(a.double(), target, reduction="sum"), 3e-6)
    assert_near(stats.ce, F.cross_entropy(a.double(), target, reduction="sum", label_smoothing=0.1), 3e-6)
    assert_near(stats.kl, expected(a, b, target, ce_weights=(0, 0), kl_weights=(1, 0), reduction="sum")[0], 3e-6)
    assert (stats.correct.item(), stats.tokens.item()) == (4, 10)
    assert not any(value.requires_grad for value in vars(stats).values())


@each_backend_once
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_tie_goes_to_the_first_wherever_it_lies(backend, dtype):
    """The vocabulary is odd, so each row lies otherwise against the 16-byte loads, and has another head and tail."""
    ties = [(0, 1), (1, 12), (9, 10), (8, 15), (15, 16), (3, 36), (20, 35), (35, 36)]
    logits = torch.zeros(2 * len(ties), 37, dtype=dtype, device=backend.device)
    for row, columns in enumerate(ties * 2):
        logits[row, columns] = 1
    target = torch.tensor(ties, device=backend.device).T.flatten()
    _, tokens = cross_entropy(logits, target, return_stats="tokens", backend=backend.name)
    assert tokens.correct.tolist() == [True] * len(ties) + [False] * len(ties)


@pytest.mark.parametrize(("target", "correct"), [(0, 0), (3, 1), (4, 0), (8999, 0), (9000, 0)])
def test_the_first_of_equal_logits_is_the_prediction(backend, target, correct):
    logits = torch.zeros(1, 9001, device=backend.device)
    logits[0, [3, 4, 9000]] = 1
    _, stats = cross_entropy(
        logits, torch.tensor([target], device=backend.device), return_stats=True, backend=backend.name
    )
    assert (stats.correct.item(), stats.kl.item()) == (correct, 0)


@pytest.mark.parametrize(
    ("module", "function", "options"),
    [
        (losses.CrossEntropyLoss, cross_entropy, {}),
        (losses.CrossConSTLoss, crossconst_loss, {}),
        (losses.CrossConSTLoss, crossconst_loss, {"alpha": 0.5}),
        (losses.RDropLoss, rdrop_loss, {}),
        (losses.ConsistencyLoss, consistency_loss, ALL_TERMS),
    ],
)
def test_modules_equal_their_functions(module, function, options):
    a, b, target = make_batch((5, 40))
    inputs = (a, target) if function is cross_entropy else (a, b, target)
    built = module(label_smoothing=0.1, **options)
    assert built(*inputs) == function(*inputs, label_smoothing=0.1, **options)
    assert built(*inputs, normalizer=9) == function(*inputs, label_smoothing=0.1, normalizer=9, **options)
    assert "label_smoothing=0.1" in repr(built)


WEIGHT = st.sampled_from([0.0, 0.3, 1.0, 2.5])


@given(
    leading=st.lists(st.integers(1, 3), max_size=3),
    vocab=st.one_of(st.integers(2, 70), st.integers(4090, 4100)),
    dtype=st.sampled_from(DTYPES),
    options=st.fixed_dictionaries(
        {
            "ce_weights": st.tuples(WEIGHT, WEIGHT),
            "kl_weights": st.tuples(WEIGHT, WEIGHT),
            "label_smoothing": st.sampled_from([0.0, 0.1, 0.5]),
            "smoothing": st.sampled_from(["torch", "fairseq"]),
            "ignore_index": st.sampled_from([-100, 1, None]),
            "reduction": st.sampled_from(["mean", "sum", "none"]),
        }
    ),
    inplace=st.booleans(),
    seed=st.integers(0, 2**16),
)
def test_any_shape_and_options(backend, leading, vocab, dtype, options, inplace, seed):
    torch.manual_seed(seed)
    a, b, target = make_batch((*leading, vocab), dtype, backend.device)
    target = target.where(target >= 0, options["ignore_index"] or 0)
    upstream = torch.rand(target.shape if options["reduction"] == "none" else ()) + 0.5
    wanted = expected(a, b, target, upstream, **options)
    actual = run(consistency_loss, [a, b], target, upstream, inplace=inplace, backend=backend.name, **options)
    assert_matches(actual, wanted, floor=1.0)
