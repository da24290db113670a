"""`mnmt::add_norm` and its autograd rule. The forward saves only `total`, from which the backward takes the norm again.

An operator's result cannot be None, so one that is not wanted comes back empty.
"""

import importlib
from typing import Any

import torch
from torch import Tensor

from mnmt_kernels.add_norm import reference
from mnmt_kernels.add_norm.reference import Dropout, Gradients, Inputs, Outputs
from mnmt_kernels.dispatch import Operator

_MODULES = {"cpu": "mnmt_kernels.add_norm.cpu", "triton": "mnmt_kernels.add_norm.gpu"}


def add_norm(inputs: Inputs, dropout: Dropout, dtype: torch.dtype, *, wants_wide: bool, backend: str) -> Outputs:
    """`reference.add_norm`, by the "cpu", "triton" or "torch" backend. `wide` may be None unless it is wanted."""
    if dropout.threshold == 0:
        inputs = inputs._replace(keys=None)
    if backend == "torch":
        return reference.add_norm(inputs, dropout, dtype)
    is_rounded = dtype != torch.float32
    total, normed, wide = forward(*inputs, *dropout, dtype, wants_wide and is_rounded, backend)
    if not wants_wide:
        return Outputs(total, normed, None)
    return Outputs(total, normed, wide if is_rounded else normed)


def _forward(
    branch: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    gain: Tensor | None,
    shift: Tensor | None,
    keys: Tensor | None,
    threshold: int,
    site: int,
    dtype: torch.dtype,
    wants_wide: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = Inputs(*map(_contiguous, (branch, bias, residual, gain, shift, keys)))
    _check(inputs)
    total, normed, wide = _empty_outputs(*inputs, threshold, site, dtype, wants_wide, backend)
    outputs = Outputs(total, normed, wide if wants_wide else None)
    importlib.import_module(_MODULES[backend]).forward(inputs, Dropout(threshold, site), outputs)
    return total, normed, wide


def _empty_outputs(branch: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, dtype, wants_wide, _ = others
    total = branch.new_empty(branch.shape, dtype=torch.float32)
    normed = branch.new_empty(branch.shape, dtype=dtype)
    return total, normed, total.new_empty(branch.shape if wants_wide else (0,))


def _check(inputs: Inputs) -> None:
    """The kernels take addresses on trust."""
    rows, width = inputs.branch.shape
    for vector in (inputs.bias, inputs.gain, inputs.shift):
        assert vector is None or (vector.shape, vector.dtype) == ((width,), torch.float32)
    assert inputs.residual is None or (inputs.residual.shape, inputs.residual.dtype) == ((rows, width), torch.float32)
    assert inputs.keys is None or (inputs.keys.shape, inputs.keys.dtype) == ((rows,), torch.int64)


def _contiguous(tensor: Any) -> Any:
    return None if tensor is None else tensor.contiguous()


def _gradients(
    total: Tensor,
    gain: Tensor | None,
    keys: Tensor | None,
    grad_total: Tensor | None,
    grad_normed: Tensor | None,
    grad_wide: Tensor | None,
    threshold: int,
    site: int,
    branch_dtype: torch.dtype,
    has_residual: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    branch, residual, parameters = _empty_gradients(total, branch_dtype, has_residual, backend)
    importlib.import_module(_MODULES[backend]).backward(
        total.contiguous(),
        _contiguous(gain),
        _contiguous(keys),
        Dropout(threshold, site),
        upstream=Outputs(*map(_contiguous, (grad_total, grad_normed, grad_wide))),
        gradients=Gradients(branch, residual if has_residual else None, parameters),
    )
    return branch, residual, parameters


def _empty_gradients(total: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, branch_dtype, has_residual, _ = others
    branch = total.new_empty(total.shape, dtype=branch_dtype)
    residual = total.new_empty(total.shape if has_residual else (0,))
    return branch, residual, total.new_empty((3, total.shape[1]))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors = Inputs(*inputs[:6])
    threshold, site, _, ctx.has_wide, backend = inputs[6:]
    ctx.settings = (threshold, site, tensors.branch.dtype, tensors.residual is not None, backend)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[0], tensors.gain, tensors.keys)


def _backward(
    ctx: Any, grad_total: Tensor | None, grad_normed: Tensor | None, grad_wide: Tensor | None
) -> tuple[Tensor | None, ...]:
    upstream = (grad_total, grad_normed, grad_wide if ctx.has_wide else None)
    branch, residual, parameters = backward(*ctx.saved_tensors, *upstream, *ctx.settings)
    bias, gain, shift = parameters.unbind()
    gradients = (branch, bias, residual, gain, shift, *(None,) * 6)
    return tuple(gradient if needed else None for gradient, needed in zip(gradients, ctx.needs_input_grad, strict=True))


forward = Operator("mnmt::add_norm", _forward, fake=_empty_outputs, setup_context=_setup_context, backward=_backward)
backward = Operator("mnmt::add_norm_backward", _gradients, fake=_empty_gradients)
