"""The "cpu" backend: hands addresses to csrc/attention/attention.cpp, which computes in float32 whatever the dtype."""

import torch
from torch import Tensor

from mnmt_kernels import _native, cpu
from mnmt_kernels.attention.reference import Parts, Problem

#: Tokens in a sentence. A thread holds all of a sentence's scores, and past this they leave the cache.
MAX_LENGTH = 512


def forward(problem: Problem, out: Tensor, log_sums: Tensor) -> None:
    """Fills `out`. The backward computes the probabilities again, so `log_sums` is only cleared."""
    log_sums.zero_()
    _native_problem(problem).forward(_matrix(out))


def backward(problem: Problem, out: Tensor, log_sums: Tensor, upstream: Tensor, gradients: Parts) -> None:
    """Fills `gradients`, from `upstream`, which is the gradient of `out`."""
    _native_problem(problem).backward(
        upstream=_matrix(upstream),
        grad_q=_matrix(gradients.q),
        grad_k=_matrix(gradients.k),
        grad_v=_matrix(gradients.v),
    )


def _native_problem(problem: Problem) -> _native.Attention:
    parts = problem.parts
    query_spans = problem.queries.spans  # [sentences, 2]: each one's first row, and how many it has
    key_spans = problem.keys.spans
    assert query_spans.shape == key_spans.shape
    for spans in (query_spans, key_spans):
        assert spans.is_cpu
        assert spans.dtype == torch.int64
        assert spans.is_contiguous()
    dtype = parts.q.dtype
    for part in parts:
        assert part.stride(1) == 1
        assert part.dtype == dtype
    query_count, width = parts.q.shape
    return _native.Attention(
        *cpu.machine(),
        dtype=cpu.DTYPES[dtype],
        groups=len(query_spans),
        heads=problem.heads,
        size=width // problem.heads,
        query_count=query_count,
        key_count=parts.k.shape[0],
        query_spans=cpu.address(query_spans),
        key_spans=cpu.address(key_spans),
        causal=problem.causal,
        q=_matrix(parts.q),
        k=_matrix(parts.k),
        v=_matrix(parts.v),
    )


def _matrix(tensor: Tensor) -> tuple[int, int]:
    """As the native module takes a matrix: its address, and its row stride."""
    return tensor.data_ptr(), tensor.stride(0)
