"""Attention over packed sentences, on every backend, against float64 a sentence at a time."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mnmt_kernels.attention import op, reference
from mnmt_kernels.attention.op import packed_attention
from oracle import CPU_PATHS, assert_near, skip_without_tensor_cores

every_backend = pytest.mark.parametrize("backend", [*CPU_PATHS, "triton"], indirect=True)
on_a_cpu = pytest.mark.parametrize("backend", CPU_PATHS, indirect=True)
# The CPU's arithmetic is float32, so a half-precision result is off by its own rounding alone.
ERRORS = {torch.float32: 2e-6, torch.float16: 2**-11, torch.bfloat16: 2**-8}
# For the tensor cores, Triton also rounds the probabilities and their gradient.
TRITON_ROUNDINGS = 2


def lay_out(lengths, gaps, device="cpu"):
    """Each sentence is followed by that many rows of filler."""
    spans, owners = [], []
    for number, (length, gap) in enumerate(zip(lengths, gaps, strict=True)):
        spans.append((len(owners) if length else 0, length))
        owners += [number] * length + [-1] * gap
    return reference.Sentences(torch.tensor(spans, device=device), torch.tensor(owners, device=device))


def plain(q, kv, heads, queries, keys, causal):
    out = torch.zeros_like(q)
    for (start, length), (key_start, key_length) in zip(queries.tolist(), keys.tolist(), strict=True):
        if length:
            rows = [q[start : start + length], *kv[key_start : key_start + key_length].chunk(2, 1)]
            a, b, c = (x.unflatten(1, (heads, -1)).transpose(0, 1) for x in rows)
            scores = a @ b.mT / a.shape[-1] ** 0.5
            scores = scores + torch.full_like(scores, -torch.inf).triu(1) if causal else scores
            out[start : start + length] = (scores.softmax(-1) @ c).transpose(0, 1).flatten(1)
    return out


def check(backend, sentences, heads, size, kind, dtype):
    """`sentences` are (queries, keys, filler)."""
    torch.manual_seed(0)
    sentences = [(9, 9, 0), (0, 0, 0), *sentences]
    gaps = [gap for *_, gap in sentences]
    queries = lay_out([each[0] for each in sentences], gaps, backend.device)
    keys = lay_out([each[1] for each in sentences], gaps[::-1], backend.device) if kind == "cross" else queries
    q, kv = torch.randn(len(queries.owners), heads * size), torch.randn(len(keys.owners), 2 * heads * size)
    ours = [
        x.to(backend.device, dtype).requires_grad_() for x in ([q, kv] if kind == "cross" else [torch.cat([q, kv], 1)])
    ]
    wide = [x.detach().double().requires_grad_() for x in ours]
    upstream = torch.randn_like(q).to(backend.device, dtype)

    second = ours[1] if kind == "cross" else None
    actual = packed_attention(
        ours[0], second, queries, keys, heads=heads, causal=kind == "causal", backend=backend.name
    )
    parts = wide if kind == "cross" else wide[0].split([q.shape[1], kv.shape[1]], 1)
    wanted = plain(*parts, heads, queries.spans, keys.spans, kind == "causal")
    problem = reference.Problem(reference.Parts.of(*parts), queries, keys, heads, kind == "causal")
    assert_near(reference.attend(problem), wanted, 1e-12)

    tolerance = ERRORS[dtype] * (TRITON_ROUNDINGS if backend.name == "triton" and dtype.itemsize == 2 else 1)
    assert_near(actual, wanted, tolerance)
    assert (actual[queries.owners < 0] == 0).all()
    gradients = torch.autograd.grad(actual, ours, upstream), torch.autograd.grad(wanted, wide, upstream.double())
    for gradient, right, layout in zip(*gradients, (queries, keys), strict=False):
        assert_near(gradient, right, tolerance)
        assert (gradient[layout.owners < 0] == 0).all()


@on_a_cpu
@settings(max_examples=25)
@given(
    sentences=st.lists(st.tuples(st.integers(1, 70), st.integers(1, 70), st.integers(0, 3)), min_size=1, max_size=4),
    heads=st.integers(1, 3),
    size=st.sampled_from([3, 8, 32, 40, 64]),
    kind=st.sampled_from(["self", "causal", "cross"]),
    dtype=st.sampled_from(list(ERRORS)),
)
def test_any_sentences(backend, sentences, heads, size, kind, dtype):
    check(backend, sentences, heads, size, kind, dtype)


@every_backend
@pytest.mark.parametrize("kind", ["self", "causal", "cross"])
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 5), (torch.float16, 64), (torch.bfloat16, 40)], ids=str)
def test_sentences_across_tiles_and_a_tile_of_filler(backend, kind, dtype, size):
    skip_without_tensor_cores(backend)
    check(backend, [(1, 30, 0), (100, 1, 130), (20, 128, 0), (33, 7, 5)], 2, size, kind, dtype)


@every_backend
def test_scores_in_the_thousands(backend):
    skip_without_tensor_cores(backend)
    layout = lay_out([40, 50], [0, 3], backend.device)
    qkv = (30 * torch.randn(93, 3 * 16, device=backend.device)).round()  # whole numbers, so that the scores are exact
    actual = packed_attention(qkv, None, layout, layout, heads=1, causal=False, backend=backend.name)
    assert_near(actual, plain(*qkv.double().split([16, 32], 1), 1, layout.spans, layout.spans, False), 2e-5)


@pytest.mark.parametrize("backend", ["cpu", "triton"], indirect=True)
@pytest.mark.parametrize("cross", [False, True])
def test_opcheck(backend, cross):
    skip_without_tensor_cores(backend)
    layout = lay_out([3, 2], [1, 0], backend.device)
    first = torch.randn(6, 8 if cross else 24, device=backend.device)
    second = torch.randn(6, 16, device=backend.device) if cross else None
    tensors, settings = (first, second, *layout, *layout), (2, False, backend.name)
    out, log_sums = op.forward(*tensors, *settings)
    results = [
        torch.library.opcheck(op.backward.registered, (*tensors, out, log_sums, torch.randn_like(out), *settings))
    ]
    first.requires_grad_()
    results.append(torch.library.opcheck(op.forward.registered, (*tensors, *settings)))
    assert {outcome for result in results for outcome in result.values()} == {"SUCCESS"}


@pytest.mark.parametrize(
    ("capability", "dtype", "size", "suits"),
    [
        ((8, 0), torch.bfloat16, 128, True),
        ((9, 0), torch.float16, 64, True),
        ((7, 5), torch.float16, 64, False),
        ((8, 0), torch.float32, 64, False),
        ((8, 0), torch.float16, 129, False),
    ],
)
def test_which_cards_and_heads_get_the_triton_kernels(monkeypatch, capability, dtype, size, suits):
    gpu = pytest.importorskip("mnmt_kernels.attention.gpu")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert gpu.suits(torch.device("cuda"), dtype, size) == suits


@on_a_cpu
def test_single_queries_large_scores_and_any_thread_count(backend, set_threads):
    q = 30 * torch.randn(200, 64)
    kv = torch.randn(50, 128)[torch.randint(50, (200 * 7,))]
    queries, keys = (lay_out([length] * 200, [0] * 200) for length in (1, 7))
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(packed_attention(q, kv, queries, keys, heads=2, causal=False, backend=backend.name))
    assert torch.equal(*results)
    assert_near(results[0], plain(q.double(), kv.double(), 2, queries.spans, keys.spans, False), 2e-6)


@every_backend
def test_an_overflow_reaches_the_loss_scaler(backend):
    skip_without_tensor_cores(backend)
    qkv, layout = torch.randn(20, 24, device=backend.device).half(), lay_out([10, 10], [0, 0], backend.device)
    qkv[3, 9] = torch.inf
    out = packed_attention(qkv.requires_grad_(), None, layout, layout, heads=1, causal=False, backend=backend.name)
    (gradient,) = torch.autograd.grad(out, qkv, torch.ones_like(out))
    assert not any(x[:10].isfinite().all() for x in (out, gradient))
    if backend.name == "cpu":  # a Triton tile multiplies it by the zeros of its other sentences
        assert all(x[10:].isfinite().all() for x in (out, gradient))
