"""`mnmt::best_of_rows`, which has no gradient."""

import torch
from torch import Tensor

from mnmt_kernels.best import cpu, reference
from mnmt_kernels.best.reference import Best
from mnmt_kernels.dispatch import Operator


def best_of_rows(logits: Tensor, k: int, apart: int) -> Best:
    """`reference.best_of_rows`, by the C++ kernel on a CPU."""
    assert 1 <= k <= logits.shape[1]
    assert 0 <= apart < logits.shape[1]
    if not logits.is_cpu:
        return reference.best_of_rows(logits, k, apart)
    if logits.requires_grad:
        logits = logits.detach()
    return Best(*operator(logits, k, apart))


def _empty(logits: Tensor, k: int, apart: int) -> Best:
    rows = logits.shape[0]
    return Best(
        values=logits.new_empty((rows, k), dtype=torch.float32),
        columns=logits.new_empty((rows, k), dtype=torch.int64),
        at_apart=logits.new_empty(rows, dtype=torch.float32),
    )


def _best_of_rows(logits: Tensor, k: int, apart: int) -> tuple[Tensor, Tensor, Tensor]:
    best = _empty(logits, k, apart)
    cpu.fill(best, logits, apart)
    return best.values, best.columns, best.at_apart


operator = Operator("mnmt::best_of_rows", _best_of_rows, fake=lambda *arguments: tuple(_empty(*arguments)))
