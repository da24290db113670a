"""The losses over logits."""

from collections.abc import Sequence

import torch
from torch import Tensor
from typing_extensions import Unpack

from mnmt.losses import _checks, _options, _reduction
from mnmt.losses._options import LogitsOptions, Weights
from mnmt.losses._reduction import LossResult
from mnmt_kernels.loss.op import row_losses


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
        return_stats (False): return `(loss, LossStats)`.
        inplace (False): let the backward write the gradients over the logits.
        backend ("auto"): or "triton", "cpu", "torch".

    Returns:
        The loss in float32, or in float64 for float64 logits.
    """
    _checks.check_floats("logits", logits)
    return _loss(logits, None, target, _options.CE_WEIGHTS, options)


def crossconst_loss(
    logits: Tensor, paired_logits: Tensor, target: Tensor, *, alpha: float = 0.25, **options: Unpack[LogitsOptions]
) -> LossResult:
    """CE(p) + alpha·KL(p‖q), with gradients through both p = softmax(logits) and q = softmax(paired_logits).

    This is CrossConST's loss, and SimCut's. Pass `paired_logits.detach()` to stop the gradient on that side.
    See `cross_entropy` for the options.
    """
    return _paired_loss(logits, paired_logits, target, _options.crossconst_weights(alpha), options)


def rdrop_loss(
    logits: Tensor, paired_logits: Tensor, target: Tensor, *, alpha: float = 5.0, **options: Unpack[LogitsOptions]
) -> LossResult:
    """CE(p) + CE(q) + alpha/2·(KL(p‖q) + KL(q‖p)): R-Drop's loss. See `cross_entropy` for the options."""
    return _paired_loss(logits, paired_logits, target, _options.rdrop_weights(alpha), options)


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
    weights = _options.consistency_weights(ce_weights, kl_weights)
    return _paired_loss(logits, paired_logits, target, weights, options)


def _paired_loss(logits: Tensor, paired: Tensor, target: Tensor, weights: Weights, given: LogitsOptions) -> LossResult:
    _checks.check_floats("logits", logits)
    _checks.check_pair("logits", logits, paired)
    _checks.check_dtype("paired_logits", paired, "logits", logits)
    return _loss(logits, paired, target, weights, given)


def _loss(logits: Tensor, paired: Tensor | None, target: Tensor, weights: Weights, given: LogitsOptions) -> LossResult:
    options = _options.parse(given, _options.LOGITS_OPTIONS)
    _checks.check_target(target, "logits", logits, logits.shape[-1])
    losses, saved = row_losses(
        logits,
        paired,
        target.long(),
        list(options.terms(weights, logits.shape[-1])),
        options.ignore_index,
        options.return_stats,
        options.inplace and not torch.compiler.is_compiling(),  # a compiled graph plans its own memory
        options.backend,
    )
    return _reduction.finish(losses.view(target.shape) if options.reduction == "none" else losses.sum(), saved, options)
