"""The Transformer's CPU kernels on every instruction set, against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mnmt_kernels import best
from mnmt_kernels.attention import Groups, attend
from oracle import assert_near

pytestmark = pytest.mark.parametrize("backend", ["cpu-avx512", "cpu-avx2", "cpu-portable"], indirect=True)
# The arithmetic is float32, so a half-precision result is off by its own rounding alone.
ERRORS = {torch.float32: 2e-6, torch.float16: 2**-11, torch.bfloat16: 2**-8}


def spans(lengths):
    lengths = torch.tensor(lengths)
    return torch.stack([lengths.cumsum(0) - lengths, lengths], 1)


def plain(q, kv, heads, q_lengths, k_lengths, causal):
    results = []
    for queries, rest in zip(q.split(q_lengths), kv.split(k_lengths), strict=True):
        a, b, c = (x.unflatten(1, (heads, -1)).transpose(0, 1) for x in (queries, *rest.chunk(2, 1)))
        scores = a @ b.mT / a.shape[-1] ** 0.5
        scores = scores + torch.full_like(scores, -torch.inf).triu(1) if causal else scores
        results.append((scores.softmax(-1) @ c).transpose(0, 1).flatten(1))
    return torch.cat(results)


@given(
    lengths=st.lists(st.tuples(st.integers(1, 70), st.integers(1, 70)), min_size=1, max_size=4),
    heads=st.integers(1, 3),
    size=st.sampled_from([3, 8, 32, 40, 64]),
    kind=st.sampled_from(["self", "causal", "cross"]),
    dtype=st.sampled_from(list(ERRORS)),
)
def test_attention_and_its_gradients(backend, lengths, heads, size, kind, dtype):
    torch.manual_seed(0)
    q_lengths, k_lengths = ([9, *(pair[side] for pair in lengths)] for side in (0, kind == "cross"))
    q, kv = torch.randn(sum(q_lengths), heads * size), torch.randn(sum(k_lengths), 2 * heads * size)
    ours = [x.to(dtype).requires_grad_() for x in ([q, kv] if kind == "cross" else [torch.cat([q, kv], 1)])]
    wide = [x.detach().double().requires_grad_() for x in ours]
    groups, upstream = (
        Groups(spans(q_lengths), spans(k_lengths), causal=kind == "causal"),
        torch.randn_like(q).to(dtype),
    )

    actual = attend(ours[0], ours[1] if kind == "cross" else None, heads, groups)
    parts = wide if kind == "cross" else wide[0].split([q.shape[1], kv.shape[1]], 1)
    wanted = plain(*parts, heads, q_lengths, k_lengths, groups.causal)
    assert_near(actual, wanted, ERRORS[dtype])
    gradients = torch.autograd.grad(actual, ours, upstream), torch.autograd.grad(wanted, wide, upstream.double())
    for gradient, right in zip(*gradients, strict=True):
        assert_near(gradient, right, ERRORS[dtype])


def test_listed_keys_large_scores_and_any_thread_count(backend, set_threads):
    q, kv, rows = 30 * torch.randn(200, 64), torch.randn(50, 128), torch.randint(50, (200 * 7,))
    groups, results = Groups(spans([1] * 200), spans([7] * 200), rows), []
    for threads in (1, 3):
        set_threads(threads)
        results.append(attend(q, kv, 2, groups))
    assert torch.equal(*results)
    assert_near(results[0], plain(q.double(), kv[rows].double(), 2, [1] * 200, [7] * 200, False), 2e-6)


def test_an_overflow_reaches_the_loss_scaler_and_no_other_sentence(backend):
    qkv = torch.randn(20, 24, dtype=torch.float16)
    qkv[3, 9] = torch.inf
    out = attend(qkv.requires_grad_(), None, 1, Groups(spans([10, 10]), spans([10, 10])))
    (gradient,) = torch.autograd.grad(out, qkv, torch.ones_like(out))
    assert [half.isfinite().all() for x in (out, gradient) for half in x.chunk(2)] == [False, True] * 2


@pytest.mark.parametrize(("count", "k"), [(5, 5), (33, 1), (4001, 5), (4001, 64)])
def test_best_of_rows(backend, count, k):
    logits = 5 * torch.randn(40, count) + 1000
    logits[:, 0], logits[1, 2], logits[2] = -torch.inf, 1200, logits[2].sort().values
    values, columns, ending = best.best_of_rows(logits, k, 2)
    log_p = logits.double().log_softmax(1)
    torch.testing.assert_close(ending.double(), log_p[:, 2], rtol=1e-6, atol=1e-6)
    wanted = log_p.index_fill(1, torch.tensor(2), -torch.inf).sort(dim=1, descending=True, stable=True)
    torch.testing.assert_close(values.double(), wanted.values[:, :k], rtol=1e-6, atol=1e-6)
    assert torch.equal(columns[values.isfinite()], wanted.indices[:, :k][values.isfinite()])
    logits[0, -1] = torch.nan
    assert best.best_of_rows(logits, k, 2)[0][0].isnan().all()
