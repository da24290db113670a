"""The losses over logits."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from mnmt.losses import _inputs, _reduction, _weights
from mnmt.losses._call import Call, Weigh, target_of
from mnmt.losses._inputs import Logits
from mnmt.losses._options import DistillationOptions, LogitsOptions
from mnmt.losses._prepare import prepare
from mnmt.losses._reduction import LossResult
from mnmt.losses._signature import signature_of
from mnmt_kernels.dispatch import is_plain_eager
from mnmt_kernels.loss.op import reduced_loss, row_losses
from mnmt_kernels.loss.plan import Plan

#: For each signature that has passed the checks: its call, its plan, and the reduction that `reduced_loss` makes.
_known: dict[Hashable, tuple[Call, Plan, str]] = {}
_MOST_KNOWN = 1024


def cross_entropy(logits: Tensor, target: Tensor, **options: Unpack[LogitsOptions]) -> LossResult:
    """CE(p), where p = softmax(logits).

    Args:
        logits: [..., V], in float32, float16, bfloat16 or float64, with any strides.
        target: [...], class indices.

    Options, which every loss takes:
        label_smoothing (0.0): ε.
        smoothing ("torch"): ε/V on every class, or "fairseq": ε/(V−1) on all but the target.
        ignore_index (-100): rows with this target add nothing and get no gradient. None ignores no row.
        reduction ("mean"): over the rows not ignored, and 0 if there are none; or "sum", or "none".
        normalizer (None): a number or tensor that "mean" divides by instead.
        return_stats (False): return `(loss, LossStats)`; or with "tokens", `(loss, TokenStats)`.
        logit_scale (1.0): multiplies the logits.
        softcap (None): c. After the scale, each logit z becomes c·tanh(z/c). A class at −inf stays there.
        z_loss (0.0): adds z_loss·logsumexp(logits)² to each cross-entropy.
        class_weight (None): [V], as `weight` in `F.cross_entropy`. A loss with a divergence refuses it.
        vocab_group (None): a process group whose ranks each pass their slice of the classes, in rank order, with
            the same rows and the global targets. Logits that are a DTensor split along the classes need none.
        inplace (False): let the backward write the gradients over the logits.
        backend ("auto"): or "triton", "cpu", "torch".

    Returns:
        The loss in float32, or in float64 for float64 logits.
    """
    return _loss(Logits(logits, target), _weights.cross_entropy, options)


def crossconst_loss(
    logits: Tensor, paired_logits: Tensor, target: Tensor, *, alpha: float = 0.25, **options: Unpack[LogitsOptions]
) -> LossResult:
    """CE(p) + alpha·KL(p‖q), with gradients through both p = softmax(logits) and q = softmax(paired_logits).

    This is CrossConST's loss, and SimCut's. Pass `paired_logits.detach()` to stop the gradient on that side.
    See `cross_entropy` for the options.
    """
    return _loss(Logits(logits, target, paired_logits), lambda: _weights.crossconst(alpha), options)


def rdrop_loss(
    logits: Tensor, paired_logits: Tensor, target: Tensor, *, alpha: float = 5.0, **options: Unpack[LogitsOptions]
) -> LossResult:
    """CE(p) + CE(q) + alpha/2·(KL(p‖q) + KL(q‖p)): R-Drop's loss. See `cross_entropy` for the options."""
    return _loss(Logits(logits, target, paired_logits), lambda: _weights.rdrop(alpha), options)


def consistency_loss(
    logits: Tensor,
    paired_logits: Tensor,
    target: Tensor,
    *,
    ce_weights: Sequence[float],
    kl_weights: Sequence[float],
    **options: Unpack[LogitsOptions],
) -> LossResult:
    """w₀·CE(p) + w₁·CE(q) + k₀·KL(p‖q) + k₁·KL(q‖p), for ce_weights (w₀, w₁) and kl_weights (k₀, k₁).

    A term whose weight is 0 is not computed. See `cross_entropy` for the options.
    """
    return _loss(Logits(logits, target, paired_logits), lambda: _weights.consistency(ce_weights, kl_weights), options)


def distillation_loss(
    logits: Tensor,
    teacher_logits: Tensor,
    target: Tensor | None = None,
    *,
    alpha: float = 0.5,
    temperature: float = 1.0,
    beta: float = 0.0,
    **options: Unpack[DistillationOptions],
) -> LossResult:
    """(1 − alpha)·CE(softmax(logits)) + alpha·T²·D. With no target it is T²·D, over every row.

    D compares the student p = softmax(logits / T) with the teacher q = softmax(teacher_logits / T):

        beta = 0      KL(q‖p), the forward KL
        beta = 1      KL(p‖q), the reverse KL
        between       beta·KL(q‖m) + (1 − beta)·KL(p‖m), with m = beta·q + (1 − beta)·p

    The teacher gets no gradient, and may have another dtype. It takes the options of `cross_entropy`, of which
    `logit_scale` and `softcap` apply to the student, and:
        teacher_logit_scale (1.0), teacher_softcap (None): the same two for the teacher.
    """
    inputs = Logits(logits, target, teacher_logits=teacher_logits)
    return _loss(inputs, lambda: _weights.distillation(alpha, temperature, beta, target is not None), options)


def top_k_distillation_loss(
    logits: Tensor,
    teacher_indices: Tensor,
    teacher_log_probs: Tensor,
    target: Tensor | None = None,
    *,
    alpha: float = 0.5,
    temperature: float = 1.0,
    beta: float = 0.0,
    **options: Unpack[LogitsOptions],
) -> LossResult:
    """`distillation_loss`, with D over k + 1 bins: the teacher's k best classes, and each model's remaining mass.

    Args:
        teacher_indices: [..., k], each class at most once in a row. −1 is an unused slot.
        teacher_log_probs: [..., k], from the teacher's softmax over its whole vocabulary, at this `temperature`.

    It takes the options of `cross_entropy`.
    """
    inputs = Logits(logits, target, teacher_indices=teacher_indices, teacher_log_probs=teacher_log_probs)
    return _loss(inputs, lambda: _weights.top_k_distillation(alpha, temperature, beta, target is not None), options)


def _loss(inputs: Logits, weigh: Weigh, given: Mapping[str, Any]) -> LossResult:
    signature = signature_of(inputs, weigh, given)
    known = None if signature is None else _known.get(signature)
    if known is None:
        inputs, call = prepare(inputs, weigh, given)
        if not is_plain_eager(*inputs, call.options.class_weight):
            return _by_operator(inputs, call)
        known = (call, _plan(call), _reduction.of_the_kernels(call.options))
        if signature is not None:
            if len(_known) >= _MOST_KNOWN:
                _known.clear()
            _known[signature] = known

    call, plan, reduction = known
    options = call.options
    target = target_of(inputs)
    loss, saved = reduced_loss(*_tensors(inputs, target, call), plan, reduction, options.inplace)
    return _reduction.finish(loss, reduction, saved, target, call)


def _plan(call: Call) -> Plan:
    return Plan(
        call.terms(),
        call.options.backend,
        has_pair=call.weights.second is not None,
        weighted=call.options.class_weight is not None,
        stats=call.stats(),
        ignore_index=call.options.ignore_index,
        group=call.group,
    )


def _by_operator(inputs: Logits, call: Call) -> LossResult:
    """For whatever traces the call. It is never in place, since a compiled graph plans its own memory."""
    options = call.options
    target = target_of(inputs)
    settings = (list(call.terms()), options.ignore_index, call.stats(), options.backend, call.group)
    losses, saved = row_losses(*_tensors(inputs, target, call), *settings)
    if options.reduction == "none":
        return _reduction.finish(losses, "none", saved, target, call)
    return _reduction.finish(losses.sum(), "sum", saved, target, call)


def _tensors(
    inputs: Logits, target: Tensor, call: Call
) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None, Tensor | None]:
    indices = _inputs.savable(inputs.teacher_indices)
    return inputs.logits, _second_logits(inputs), target, call.options.class_weight, indices


def _second_logits(inputs: Logits) -> Tensor | None:
    if inputs.teacher_log_probs is not None:
        return _inputs.savable(inputs.teacher_log_probs.detach())
    teacher = inputs.teacher_logits
    if teacher is None:
        return _inputs.savable(inputs.paired_logits)
    return _inputs.savable(teacher.detach().to(_inputs.teacher_dtype(teacher.dtype, inputs.logits.dtype)))
