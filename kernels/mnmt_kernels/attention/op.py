"""`mnmt::packed_attention` and its autograd rule."""

import importlib
from typing import Any

import torch
from torch import Tensor

from mnmt_kernels.attention.reference import Parts, Problem, Sentences
from mnmt_kernels.dispatch import Operator

_MODULES = {"cpu": "mnmt_kernels.attention.cpu", "triton": "mnmt_kernels.attention.gpu"}


def packed_attention(
    first: Tensor, second: Tensor | None, queries: Sentences, keys: Sentences, *, heads: int, causal: bool, backend: str
) -> Tensor:
    """`reference.attend`, by the "cpu" or "triton" backend. `first` and `second` are as for `Parts.of`."""
    out, _ = forward(first, second, *queries, *keys, heads, causal, backend)
    return out


def _problem(first: Tensor, second: Tensor | None, layout: tuple[Tensor, ...], heads: int, causal: bool) -> Problem:
    parts = Parts.of(first.contiguous(), None if second is None else second.contiguous())
    return Problem(parts, Sentences(*layout[:2]), Sentences(*layout[2:]), heads, causal)


def _forward(
    first: Tensor,
    second: Tensor | None,
    query_spans: Tensor,
    query_owners: Tensor,
    key_spans: Tensor,
    key_owners: Tensor,
    heads: int,
    causal: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The result, and what the backend saves of each query's softmax, [heads, queries]."""
    layout = (query_spans, query_owners, key_spans, key_owners)
    out, log_sums = _empty_results(first, second, *layout, heads, causal, backend)
    importlib.import_module(_MODULES[backend]).forward(_problem(first, second, layout, heads, causal), out, log_sums)
    return out, log_sums


def _empty_results(first: Tensor, second: Tensor | None, *others: Any) -> tuple[Tensor, Tensor]:
    *_, heads, _, _ = others
    rows, columns = first.shape
    out = first.new_empty((rows, columns // 3 if second is None else columns))
    return out, first.new_empty((heads, rows), dtype=torch.float32)


def _gradients(
    first: Tensor,
    second: Tensor | None,
    query_spans: Tensor,
    query_owners: Tensor,
    key_spans: Tensor,
    key_owners: Tensor,
    out: Tensor,
    log_sums: Tensor,
    upstream: Tensor,
    heads: int,
    causal: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Of `first` and `second`. Where there is no second, its gradient is empty."""
    grad_first, grad_second = _empty_gradients(first, second)
    importlib.import_module(_MODULES[backend]).backward(
        _problem(first, second, (query_spans, query_owners, key_spans, key_owners), heads, causal),
        out,
        log_sums,
        upstream.contiguous(),
        Parts.of(grad_first, None if second is None else grad_second),
    )
    return grad_first, grad_second


def _empty_gradients(first: Tensor, second: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
    return first.new_empty(first.shape), first.new_empty((0,) if second is None else second.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.settings = inputs[6:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:6], *output)


def _backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
    grad_first, grad_second = backward(*ctx.saved_tensors, upstream, *ctx.settings)
    return grad_first, grad_second if ctx.needs_input_grad[1] else None, *(None,) * 7


forward = Operator(
    "mnmt::packed_attention", _forward, fake=_empty_results, setup_context=_setup_context, backward=_backward
)
backward = Operator("mnmt::packed_attention_backward", _gradients, fake=_empty_gradients)
