"""The losses from logits, forward and backward, beside their peers and the memory floor."""

import functools
import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import peers
from loss_cases import described, overwriting, pair_of_logits, training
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
    pair, target = pair_of_logits(rows, vocab, dtype)

    def floor():  # the fastest read that torch has is a float32 sum
        return [x.view(-1).view(torch.float32).sum() for x in pair], [x.clone() for x in pair]

    ours = functools.partial(crossconst_loss, alpha=peers.ALPHA, label_smoothing=peers.SMOOTHING)
    torch.testing.assert_close(ours(*pair, target), peers.textbook(*pair, target), rtol=1e-4, atol=0)
    contenders = {
        OURS: training(ours, pair, target),
        "mnmt in place": overwriting(functools.partial(ours, inplace=True), pair, target),
        "memory floor": Contender(floor),
        "torch.compile": training(torch.compile(peers.textbook, fullgraph=True), pair, target),
        "eager": training(peers.textbook, pair, target),
    }
    if DEVICE == "cpu" and cpu.isa_name().startswith("avx512"):
        contenders["mnmt on AVX2"] = Contender(mock.patch.dict(os.environ, MNMT_CPU_ISA="avx2")(contenders[OURS].run))
    if peers.on_gpu_with("liger_kernel"):
        contenders["Liger"] = overwriting(peers.liger(), pair, target)
    race("crossconst_loss", described(rows, vocab, dtype=dtype), contenders, bytes_moved=6 * pair[0].nbytes)


@pytest.mark.parametrize("vocab", [32_000, 64_000])
def test_cross_entropy(race, shrink, vocab):
    """In place, as the fused peers are."""
    rows, vocab = shrink(ROWS_BY_VOCAB[vocab]), shrink(vocab)
    (logits, _), target = pair_of_logits(rows, vocab, HALF)
    losses = {OURS: functools.partial(cross_entropy, inplace=True), "eager": F.cross_entropy}
    losses |= peers.fused_cross_entropy(vocab)
    contenders = {name: overwriting(loss, [logits], target) for name, loss in losses.items()}
    race("cross_entropy", described(rows, vocab, dtype=HALF), contenders, bytes_moved=3 * logits.nbytes)
