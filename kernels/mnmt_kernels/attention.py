"""Attention on a CPU over sentences that lie end to end, in float32 whatever the dtype. csrc/model/ has the kernel.

It is for mnmt's own Transformer, which is never compiled, so this is an autograd function and no `torch.library` op.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from mnmt_kernels import _native, cpu

MAX_LENGTH = 512  # a thread holds all of a sentence's scores; past this they leave the cache


@dataclasses.dataclass(frozen=True)
class Groups:
    """Each group's queries attend to its keys. All tensors are contiguous int64."""

    queries: Tensor  # [groups, 2]: the first row, and how many
    keys: Tensor  # the same, of at least one key
    key_rows: Tensor | None = None  # if given, `keys` are spans of this list of rows. There is then no gradient
    causal: bool = False  # needs as many keys as queries

    def __post_init__(self) -> None:
        tensors = [x for x in (self.queries, self.keys, self.key_rows) if x is not None]
        assert all(x.is_cpu and x.dtype == torch.int64 and x.is_contiguous() for x in tensors)
        assert self.queries.shape == self.keys.shape


def attend(queries: Tensor, keys_and_values: Tensor | None, heads: int, groups: Groups) -> Tensor:
    """[rows, width] and [other rows, 2·width] → [rows, width]; or, with no second tensor, from one [rows, 3·width].

    A row's elements lie side by side. The groups cover every query, and for a gradient every key, exactly once.
    """
    if torch.is_grad_enabled():
        return _Attend.apply(queries, keys_and_values, heads, groups)
    return _Attend.forward(queries, keys_and_values, heads, groups)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(first: Tensor, second: Tensor | None, heads: int, groups: Groups) -> Tensor:
        out = first.new_empty((len(first), _width(first, second)))
        _problem(first, second, heads, groups).forward((out.data_ptr(), out.stride(0)))
        return out

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.settings = inputs[2:]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        assert ctx.settings[1].key_rows is None, "listed keys may be shared, and have no gradient"
        (first, second), upstream = ctx.saved_tensors, upstream.contiguous()
        gradients = first.new_empty(first.shape), None if second is None else second.new_empty(second.shape)
        _problem(first, second, *ctx.settings).backward((upstream.data_ptr(), upstream.stride(0)), *_parts(*gradients))
        return *gradients, None, None


def _width(first: Tensor, second: Tensor | None) -> int:
    return first.shape[1] // 3 if second is None else first.shape[1]


def _parts(first: Tensor, second: Tensor | None) -> list[tuple[int, int]]:
    """The address and the stride of q, k and v."""
    step = _width(first, second) * first.itemsize
    places = [(first, 0), (first, 1), (first, 2)] if second is None else [(first, 0), (second, 0), (second, 1)]
    return [(tensor.data_ptr() + place * step, tensor.stride(0)) for tensor, place in places]


def _problem(first: Tensor, second: Tensor | None, heads: int, groups: Groups) -> _native.Attention:
    assert all(x is None or (x.stride(1) == 1 and x.dtype == first.dtype) for x in (first, second))
    q, k, v = _parts(first, second)
    return _native.Attention(
        *cpu.machine(), cpu.DTYPES[first.dtype],
        len(groups.queries), heads, _width(first, second) // heads, groups.queries.data_ptr(), groups.keys.data_ptr(),
        0 if groups.key_rows is None else groups.key_rows.data_ptr(), groups.causal, q, k, v,
    )  # fmt: skip
