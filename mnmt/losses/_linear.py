"""The losses over hidden states and the output layer, which never hold all the logits."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from mnmt.losses import _inputs, _reduction, _weights
from mnmt.losses._call import Call, Weigh, target_of
from mnmt.losses._inputs import Hidden
from mnmt.losses._options import LinearDistillationOptions, LinearOptions, PairedLinearOptions
from mnmt.losses._prepare import prepare
from mnmt.losses._reduction import LossResult
from mnmt_kernels.loss.adding_op import linear_loss_adding
from mnmt_kernels.loss.linear_op import linear_loss
from mnmt_kernels.loss.problem import Problem

#: An option for mnmt's own trainer alone, with reduction="sum". Its value is a `WeightSum`.
WEIGHT_SUM = "_weight_sum"


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, target: Tensor, *, bias: Tensor | None = None, **options: Unpack[LinearOptions]
) -> LossResult:
    """`cross_entropy(F.linear(hidden, weight, bias), target)`, a chunk of rows at a time.

    Args:
        hidden: [..., D].
        weight: [V, D], as in `nn.Linear` and `nn.Embedding`.
        target: [...], class indices.
        bias: [V].

    It takes the options of `cross_entropy` except `inplace`, and:
        memory_budget (None): bytes of working memory, beyond the gradients. None is 96 MiB on a CPU and 256 MiB
            elsewhere, or 2·V·D if that is more. On CUDA it grows to hold 2,048 rows, up to a sixteenth
            of the card's memory.
        drop_ignored (True): leave ignored rows out of the products, for which the host waits to count them. With
            False nothing is read back, as a CUDA graph needs, and those rows' hidden states must be finite.
        dense (False): take no product in bytes. Otherwise a CPU does so for half precision, where that is faster and
            a chunk's own figures show it to be as accurate as bfloat16.
        sharding (None): what a DTensor weight means. "data": each rank has its own rows, as under FSDP2, and the
            weight's gradient is their average. "vocab": all have the same rows, as under tensor parallelism.

    With gradients enabled, "mean" and "sum" compute them during this call. Use `torch.no_grad()` to evaluate.
    """
    return _loss(Hidden(hidden, weight, bias, target), _weights.cross_entropy, options)


def linear_crossconst_loss(
    hidden: Tensor,
    paired_hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    alpha: float = 0.25,
    **options: Unpack[PairedLinearOptions],
) -> LossResult:
    """`crossconst_loss` of both hidden states' logits. It takes the options of `linear_cross_entropy`, and:

    detach_paired (False): stop the gradient at the paired logits. `paired_hidden.detach()` alone would still let
    it reach the weight and the bias.
    """
    return _loss(Hidden(hidden, weight, bias, target, paired_hidden), lambda: _weights.crossconst(alpha), options)


def linear_rdrop_loss(
    hidden: Tensor,
    paired_hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    alpha: float = 5.0,
    **options: Unpack[PairedLinearOptions],
) -> LossResult:
    """`rdrop_loss` of both hidden states' logits. See `linear_crossconst_loss` for the options."""
    return _loss(Hidden(hidden, weight, bias, target, paired_hidden), lambda: _weights.rdrop(alpha), options)


def linear_consistency_loss(
    hidden: Tensor,
    paired_hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ce_weights: Sequence[float],
    kl_weights: Sequence[float],
    **options: Unpack[PairedLinearOptions],
) -> LossResult:
    """`consistency_loss` of both hidden states' logits. See `linear_crossconst_loss` for the options."""
    inputs = Hidden(hidden, weight, bias, target, paired_hidden)
    return _loss(inputs, lambda: _weights.consistency(ce_weights, kl_weights), options)


def linear_distillation_loss(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    target: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    alpha: float = 0.5,
    temperature: float = 1.0,
    beta: float = 0.0,
    **options: Unpack[LinearDistillationOptions],
) -> LossResult:
    """`distillation_loss` of both models' logits, of which it holds only a chunk of rows at a time.

    The teacher has its own output layer, width and dtype, and gets no gradient. It takes the options of
    `linear_cross_entropy`, and `teacher_logit_scale` and `teacher_softcap`.
    """
    inputs = Hidden(
        hidden,
        weight,
        bias,
        target,
        teacher_hidden=teacher_hidden,
        teacher_weight=teacher_weight,
        teacher_bias=teacher_bias,
    )
    return _loss(inputs, lambda: _weights.distillation(alpha, temperature, beta, target is not None), options)


def linear_top_k_distillation_loss(
    hidden: Tensor,
    weight: Tensor,
    teacher_indices: Tensor,
    teacher_log_probs: Tensor,
    target: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    alpha: float = 0.5,
    temperature: float = 1.0,
    beta: float = 0.0,
    **options: Unpack[LinearOptions],
) -> LossResult:
    """`top_k_distillation_loss` of the student's logits. It takes the options of `linear_cross_entropy`."""
    inputs = Hidden(hidden, weight, bias, target, teacher_indices=teacher_indices, teacher_log_probs=teacher_log_probs)
    return _loss(inputs, lambda: _weights.top_k_distillation(alpha, temperature, beta, target is not None), options)


def _loss(arguments: Hidden, weigh: Weigh, given: Mapping[str, Any]) -> LossResult:
    weight_sum = given.get(WEIGHT_SUM)
    if weight_sum is not None:
        given = {name: value for name, value in given.items() if name != WEIGHT_SUM}
    inputs, call = prepare(arguments, weigh, given)
    problem = _problem(inputs, call)
    is_summed = call.options.reduction != "none"
    is_early = is_summed and torch.is_grad_enabled()  # the forward computes the gradients too
    differentiable = (problem.a, problem.b, problem.weight, problem.bias)
    needs = [is_early and x is not None and x.requires_grad for x in differentiable]
    if weight_sum is None:
        loss, saved, *_ = linear_loss(*problem.as_arguments(), needs, is_summed, call.stats())
    else:
        loss, saved = linear_loss_adding(problem, needs, call.stats(), weight_sum)
    return _reduction.finish(loss, "sum" if is_summed else "none", saved, problem.target, call)


def _problem(inputs: Hidden, call: Call) -> Problem:
    options = call.options
    dtype = inputs.precision()
    second = inputs.paired_hidden if inputs.teacher_indices is None else inputs.teacher_log_probs
    teacher_dtype = inputs.teacher_precision()
    if teacher_dtype is not None:
        second = inputs.teacher_hidden
        teacher_dtype = _inputs.teacher_dtype(teacher_dtype, dtype)
    detach_second = options.detach_paired or call.weights.second in ("teacher", "top_k")
    return Problem(
        a=inputs.hidden,
        b=_detached(second) if detach_second else _inputs.savable(second),
        weight=inputs.weight,
        bias=inputs.bias,
        teacher_weight=_detached(inputs.teacher_weight),
        teacher_bias=_detached(inputs.teacher_bias),
        teacher_indices=_inputs.savable(inputs.teacher_indices),
        target=target_of(inputs),
        class_weight=options.class_weight,
        terms=call.terms(),
        ignore_index=options.ignore_index,
        drop_ignored=options.drop_ignored,
        detach_b=detach_second,
        dtype=dtype,
        teacher_dtype=teacher_dtype,
        dense=options.dense,
        budget=options.memory_budget,
        backend=options.backend,
        group=call.group,
    )


def _detached(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else _inputs.savable(tensor.detach())
