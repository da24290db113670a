"""The "cpu" backend: hands addresses to csrc/attention/attention.cpp, which computes in float32 whatever the dtype."""

import dataclasses

import torch
from torch import Tensor

from mnmt_kernels import _native, cpu
from mnmt_kernels.attention.reference import Parts, Problem

MAX_LENGTH = 512  # a thread holds all of a sentence's scores; past this they leave the cache


@dataclasses.dataclass(frozen=True)
class Groups:
    """Each group's queries attend to its keys. All tensors are contiguous int64."""

    queries: Tensor  # [groups, 2]: the first row, and how many
    keys: Tensor  # the same
    key_rows: Tensor | None = None  # if given, `keys` are spans of this list of rows
    causal: bool = False  # needs as many keys as queries

    def __post_init__(self) -> None:
        tensors = [x for x in (self.queries, self.keys, self.key_rows) if x is not None]
        assert all(x.is_cpu and x.dtype == torch.int64 and x.is_contiguous() for x in tensors)
        assert self.queries.shape == self.keys.shape


def forward(problem: Problem, out: Tensor, log_sums: Tensor) -> None:
    """The backward computes the probabilities again, so `log_sums` is not needed."""
    log_sums.zero_()
    _whole_sentences(problem).forward(_matrix(out))


def backward(problem: Problem, out: Tensor, log_sums: Tensor, upstream: Tensor, gradients: Parts) -> None:
    _whole_sentences(problem).backward(_matrix(upstream), *map(_matrix, gradients))


def attend_to_cache(queries: Tensor, keys_and_values: Tensor, heads: int, groups: Groups) -> Tensor:
    """[rows, width] and [other rows, 2·width] → [rows, width]. Groups may share keys, so there is no gradient."""
    out = queries.new_empty(queries.shape)
    _problem(Parts.of(queries, keys_and_values), heads, groups).forward(_matrix(out))
    return out


def _whole_sentences(problem: Problem) -> _native.Attention:
    groups = Groups(problem.queries.spans, problem.keys.spans, causal=problem.causal)
    return _problem(problem.parts, problem.heads, groups)


def _matrix(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.stride(0)


def _problem(parts: Parts, heads: int, groups: Groups) -> _native.Attention:
    assert all(x.stride(1) == 1 and x.dtype == parts.q.dtype for x in parts)
    return _native.Attention(
        *cpu.machine(),
        dtype=cpu.DTYPES[parts.q.dtype],
        groups=groups.queries.shape[0],
        heads=heads,
        size=parts.q.shape[1] // heads,
        query_count=parts.q.shape[0],
        key_count=parts.k.shape[0],
        queries=cpu.address(groups.queries),
        keys=cpu.address(groups.keys),
        key_rows=cpu.address(groups.key_rows),
        causal=groups.causal,
        q=_matrix(parts.q),
        k=_matrix(parts.k),
        v=_matrix(parts.v),
    )
