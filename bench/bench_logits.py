"""`crossconst_loss`, forward and backward, beside its peers and the memory floor."""

import functools
import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import peers
from measure import DEVICE, HALF, OURS, Contender
from mnmt.losses import cross_entropy, crossconst_loss
from mnmt_kernels import cpu

ROWS_BY_VOCAB = {8000: 8192, 32_000: 2048, 64_000: 1024, 250_027: 256}  # 250,027 is mBART's: its rows are unaligned
if DEVICE == "cuda":
    ROWS_BY_VOCAB = {vocab: 4 * rows for vocab, rows in ROWS_BY_VOCAB.items()}


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize("vocab", ROWS_BY_VOCAB)
def test_crossconst(race, shrink, vocab, dtype):
    rows, vocab = shrink(ROWS_BY_VOCAB[vocab]), shrink(vocab) // 2 * 2 + vocab % 2
    a = torch.randn(rows, vocab, device=DEVICE).mul_(3).to(dtype)
    b = a + torch.randn_like(a)
    target = torch.randint(vocab, (rows,), device=DEVICE)
    scratch = a.clone(), b.clone()

    def step(loss, pair):
        leaves = [x.detach().requires_grad_() for x in pair]
        return torch.autograd.grad(loss(*leaves, target), leaves)

    def keeping(loss):
        return Contender(lambda: step(loss, (a, b)))

    def overwriting(loss):
        return Contender(lambda: step(loss, scratch), prepare=lambda: (scratch[0].copy_(a), scratch[1].copy_(b)))

    def floor():  # the fastest read that torch has is a float32 sum
        return [x.view(-1).view(torch.float32).sum() for x in (a, b)], a.clone(), b.clone()

    ours = functools.partial(crossconst_loss, alpha=peers.ALPHA, label_smoothing=peers.SMOOTHING)
    torch.testing.assert_close(ours(a, b, target), peers.textbook(a, b, target), rtol=1e-4, atol=0)
    contenders = {
        OURS: keeping(ours),
        "mnmt in place": overwriting(functools.partial(ours, inplace=True)),
        "memory floor": Contender(floor),
        "torch.compile": keeping(torch.compile(peers.textbook, fullgraph=True)),
        "eager": keeping(peers.textbook),
    }
    if DEVICE == "cpu" and cpu.isa_name().startswith("avx512"):
        contenders["mnmt on AVX2"] = Contender(mock.patch.dict(os.environ, MNMT_CPU_ISA="avx2")(contenders[OURS].run))
    if peers.on_gpu_with("liger_kernel"):
        contenders["Liger"] = overwriting(peers.liger())
    race("crossconst_loss", f"{rows} × {vocab:,}, {str(dtype)[6:]}", contenders, bytes_moved=6 * a.nbytes)


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize("name", ["crossconst_loss", "cross_entropy"])
def test_small_calls(race, shrink, name, dtype):
    """Where the cost of a call counts. Plain cross-entropy has the toughest eager peer: two kernels each way."""
    rows, vocab, calls = 64, 8000, shrink(100)
    a, target = torch.randn(rows, vocab, device=DEVICE).to(dtype), torch.randint(vocab, (rows,), device=DEVICE)
    if name == "cross_entropy":
        leaves, ours, eager = [a.requires_grad_()], cross_entropy, F.cross_entropy
    else:
        leaves, eager = [x.requires_grad_() for x in (a, torch.randn_like(a))], peers.textbook
        ours = functools.partial(crossconst_loss, alpha=peers.ALPHA, label_smoothing=peers.SMOOTHING)

    def repeated(loss):
        def run():
            for _ in range(calls):
                torch.autograd.grad(loss(*leaves, target), leaves)

        return Contender(run)

    case = f"{name}, {str(dtype)[6:]}"
    race(f"{calls} small calls of {rows} × {vocab:,}", case, {OURS: repeated(ours), "eager": repeated(eager)})
