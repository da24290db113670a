"""The losses over hidden states and the output layer, which never hold all the logits."""

from collections.abc import Sequence

import torch
from torch import Tensor
from typing_extensions import Unpack

from mnmt.losses import _checks, _options, _reduction
from mnmt.losses._options import LinearOptions, PairedLinearOptions, Weights
from mnmt.losses._reduction import LossResult
from mnmt_kernels.loss.linear_op import linear_loss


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
            elsewhere, or 2·V·D if that is more.
        drop_ignored (True): leave ignored rows out of the products, for which the host waits to count them. With
            False nothing is read back, as a CUDA graph needs, and those rows' hidden states must be finite.

    With gradients enabled, "mean" and "sum" compute them during this call. Use `torch.no_grad()` to evaluate.
    """
    _checks.check_floats("hidden", hidden)
    parsed = _options.parse(options, _options.LINEAR_OPTIONS)
    return _loss(hidden, None, weight, bias, target, _options.CE_WEIGHTS, parsed)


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
    return _paired_loss(hidden, paired_hidden, weight, bias, target, _options.crossconst_weights(alpha), options)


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
    return _paired_loss(hidden, paired_hidden, weight, bias, target, _options.rdrop_weights(alpha), options)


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
    weights = _options.consistency_weights(ce_weights, kl_weights)
    return _paired_loss(hidden, paired_hidden, weight, bias, target, weights, options)


def _paired_loss(
    hidden: Tensor,
    paired: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weights: Weights,
    given: PairedLinearOptions,
) -> LossResult:
    _checks.check_floats("hidden", hidden)
    _checks.check_pair("hidden", hidden, paired)
    return _loss(hidden, paired, weight, bias, target, weights, _options.parse(given, _options.PAIRED_LINEAR_OPTIONS))


def _loss(
    hidden: Tensor,
    paired: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    weights: Weights,
    options: _options.Options,
) -> LossResult:
    _checks.check_output_layer(hidden, weight, bias)
    _checks.check_target(target, "hidden", hidden, weight.shape[0])
    dtype = _precision(hidden, paired, weight, bias)
    if paired is not None and options.detach_paired:
        paired = paired.detach()
    summed = options.reduction != "none"
    early = summed and torch.is_grad_enabled()
    needs = [early and x is not None and x.requires_grad for x in (hidden, paired, weight, bias)]
    loss, saved, *_ = linear_loss(
        hidden, paired, weight, bias, target.long(), list(options.terms(weights, weight.shape[0])),
        options.ignore_index, options.drop_ignored, options.detach_paired,
        dtype, options.memory_budget, options.backend,
        needs, summed, options.return_stats,
    )  # fmt: skip
    return _reduction.finish(loss if summed else loss.view(target.shape), saved, options)


def _precision(hidden: Tensor, paired: Tensor | None, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """As for `F.linear`: autocast's, which leaves float64 alone, or else the one dtype of all the inputs."""
    others = [(name, x) for name, x in (("paired_hidden", paired), ("weight", weight), ("bias", bias)) if x is not None]
    device = hidden.device.type
    doubles = hidden.dtype == torch.float64 or any(x.dtype == torch.float64 for _, x in others)
    if device != "meta" and torch.is_autocast_enabled(device) and not doubles:
        return torch.get_autocast_dtype(device)
    for name, tensor in others:
        _checks.check_dtype(name, tensor, "hidden", hidden)
    return hidden.dtype
