"""The few log-probabilities of each row that beam search reads."""

import torch
from torch import Tensor

from mnmt_kernels import _native, cpu


def best_of_rows(logits: Tensor, k: int, apart: int) -> tuple[Tensor, Tensor, Tensor]:
    """In float32: the k largest of log_softmax(logits) outside column `apart`, their columns, and that at `apart`.

    The k come in no particular order.
    """
    assert 1 <= k <= logits.shape[1] > apart >= 0
    if not logits.is_cpu:
        return reference(logits, k, apart)
    logits, (rows, count) = logits.float().contiguous(), logits.shape
    values, columns, at_apart = (
        logits.new_empty(rows, k),
        logits.new_empty(rows, k, dtype=torch.int64),
        logits.new_empty(rows),
    )
    _native.best_of_rows(
        *cpu.machine(), logits.data_ptr(), rows, count, apart, k,
        values.data_ptr(), columns.data_ptr(), at_apart.data_ptr(),
    )  # fmt: skip
    return values, columns, at_apart


def reference(logits: Tensor, k: int, apart: int) -> tuple[Tensor, Tensor, Tensor]:
    log_p = logits.log_softmax(1, dtype=torch.float32)
    at_apart = log_p[:, apart].clone()
    log_p[:, apart] = -torch.inf
    values, columns = log_p.topk(k, sorted=False)
    return values, columns, at_apart
