"""The losses as modules. Each keeps its function's keyword arguments, and checks them when it is built.

None has parameters: the linear ones are handed the weight, which is usually the tied embedding.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from typing_extensions import Unpack

from mnmt.losses import _call, _linear, _logits, _options, _weights
from mnmt.losses._options import (
    DistillationOptions,
    LinearDistillationOptions,
    LinearOptions,
    LogitsOptions,
    PairedLinearOptions,
)
from mnmt.losses._reduction import LossResult


class _Loss(nn.Module):
    _function: ClassVar[Callable[..., LossResult]]
    _known: ClassVar[_options.Known] = _options.LOGITS_OPTIONS
    _has_class_weight = False  # a subclass may have a buffer of that name for its own use

    def __init__(self, weights: _weights.Weights, options: Mapping[str, Any]) -> None:
        super().__init__()
        _options.parse(options, self._known[weights.second])
        self._options = dict(options)
        if options.get("class_weight") is not None:  # a buffer, so that `to` moves it with the model
            _call.refuse_weighted_divergence(weights)
            self.register_buffer("class_weight", self._options.pop("class_weight"))
            self._has_class_weight = True

    def _weights(self) -> dict[str, Any]:
        """The function's own keyword arguments, from attributes that a schedule may change between calls."""
        return {}

    def _call(self, *tensors: Tensor | None, normalizer: float | Tensor | None, **more: Any) -> LossResult:
        if normalizer is not None:
            more["normalizer"] = normalizer
        if self._has_class_weight:
            more["class_weight"] = self.class_weight
        return self._function(*tensors, **self._weights(), **{**self._options, **more})

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in {**self._weights(), **self._options}.items())


class _AlphaLoss(_Loss):
    def __init__(self, alpha: float, options: Mapping[str, Any]) -> None:
        super().__init__(_weights.crossconst(alpha), options)
        self.alpha = alpha

    def _weights(self) -> dict[str, Any]:
        return {"alpha": self.alpha}


class _WeightedLoss(_Loss):
    def __init__(self, ce_weights: Sequence[float], kl_weights: Sequence[float], options: Mapping[str, Any]) -> None:
        super().__init__(_weights.consistency(ce_weights, kl_weights), options)
        self.ce_weights = tuple(ce_weights)
        self.kl_weights = tuple(kl_weights)

    def _weights(self) -> dict[str, Any]:
        return {"ce_weights": self.ce_weights, "kl_weights": self.kl_weights}


class _TeacherLoss(_Loss):
    _weigh = staticmethod(_weights.distillation)

    def __init__(self, alpha: float, temperature: float, beta: float, options: Mapping[str, Any]) -> None:
        super().__init__(self._weigh(alpha, temperature, beta), options)
        self.alpha = alpha
        self.temperature = temperature
        self.beta = beta

    def _weights(self) -> dict[str, Any]:
        return {"alpha": self.alpha, "temperature": self.temperature, "beta": self.beta}


class CrossEntropyLoss(_Loss):
    """`cross_entropy` as a module."""

    _function = staticmethod(_logits.cross_entropy)

    def __init__(self, **options: Unpack[LogitsOptions]) -> None:
        super().__init__(_weights.cross_entropy(), options)

    def forward(self, logits: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None) -> LossResult:
        return self._call(logits, target, normalizer=normalizer)


class _PairedLoss(_Loss):
    def forward(
        self, logits: Tensor, paired_logits: Tensor, target: Tensor, *, normalizer: float | Tensor | None = None
    ) -> LossResult:
        return self._call(logits, paired_logits, target, normalizer=normalizer)


class CrossConSTLoss(_AlphaLoss, _PairedLoss):
    """`crossconst_loss` as a module."""

    _function = staticmethod(_logits.crossconst_loss)

    def __init__(self, *, alpha: float = 0.25, **options: Unpack[LogitsOptions]) -> None:
        super().__init__(alpha, options)


class RDropLoss(_AlphaLoss, _PairedLoss):
    """`rdrop_loss` as a module."""

    _function = staticmethod(_logits.rdrop_loss)

    def __init__(self, *, alpha: float = 5.0, **options: Unpack[LogitsOptions]) -> None:
        super().__init__(alpha, options)


class ConsistencyLoss(_WeightedLoss, _PairedLoss):
    """`consistency_loss` as a module."""

    _function = staticmethod(_logits.consistency_loss)

    def __init__(
        self, *, ce_weights: Sequence[float], kl_weights: Sequence[float], **options: Unpack[LogitsOptions]
    ) -> None:
        super().__init__(ce_weights, kl_weights, options)


class DistillationLoss(_TeacherLoss):
    """`distillation_loss` as a module."""

    _function = staticmethod(_logits.distillation_loss)

    def __init__(
        self, *, alpha: float = 0.5, temperature: float = 1.0, beta: float = 0.0, **options: Unpack[DistillationOptions]
    ) -> None:
        super().__init__(alpha, temperature, beta, options)

    def forward(
        self,
        logits: Tensor,
        teacher_logits: Tensor,
        target: Tensor | None = None,
        *,
        normalizer: float | Tensor | None = None,
    ) -> LossResult:
        return self._call(logits, teacher_logits, target, normalizer=normalizer)


class TopKDistillationLoss(_TeacherLoss):
    """`top_k_distillation_loss` as a module."""

    _function = staticmethod(_logits.top_k_distillation_loss)
    _weigh = staticmethod(_weights.top_k_distillation)

    def __init__(
        self, *, alpha: float = 0.5, temperature: float = 1.0, beta: float = 0.0, **options: Unpack[LogitsOptions]
    ) -> None:
        super().__init__(alpha, temperature, beta, options)

    def forward(
        self,
        logits: Tensor,
        teacher_indices: Tensor,
        teacher_log_probs: Tensor,
        target: Tensor | None = None,
        *,
        normalizer: float | Tensor | None = None,
    ) -> LossResult:
        return self._call(logits, teacher_indices, teacher_log_probs, target, normalizer=normalizer)


class LinearCrossEntropyLoss(_Loss):
    """`linear_cross_entropy` as a module."""

    _function = staticmethod(_linear.linear_cross_entropy)
    _known = _options.LINEAR_OPTIONS

    def __init__(self, **options: Unpack[LinearOptions]) -> None:
        super().__init__(_weights.cross_entropy(), options)

    def forward(
        self,
        hidden: Tensor,
        weight: Tensor,
        target: Tensor,
        *,
        bias: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> LossResult:
        return self._call(hidden, weight, target, bias=bias, normalizer=normalizer)


class _PairedLinearLoss(_Loss):
    _known = _options.LINEAR_OPTIONS

    def forward(
        self,
        hidden: Tensor,
        paired_hidden: Tensor,
        weight: Tensor,
        target: Tensor,
        *,
        bias: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> LossResult:
        return self._call(hidden, paired_hidden, weight, target, bias=bias, normalizer=normalizer)


class LinearCrossConSTLoss(_AlphaLoss, _PairedLinearLoss):
    """`linear_crossconst_loss` as a module."""

    _function = staticmethod(_linear.linear_crossconst_loss)

    def __init__(self, *, alpha: float = 0.25, **options: Unpack[PairedLinearOptions]) -> None:
        super().__init__(alpha, options)


class LinearRDropLoss(_AlphaLoss, _PairedLinearLoss):
    """`linear_rdrop_loss` as a module."""

    _function = staticmethod(_linear.linear_rdrop_loss)

    def __init__(self, *, alpha: float = 5.0, **options: Unpack[PairedLinearOptions]) -> None:
        super().__init__(alpha, options)


class LinearConsistencyLoss(_WeightedLoss, _PairedLinearLoss):
    """`linear_consistency_loss` as a module."""

    _function = staticmethod(_linear.linear_consistency_loss)

    def __init__(
        self, *, ce_weights: Sequence[float], kl_weights: Sequence[float], **options: Unpack[PairedLinearOptions]
    ) -> None:
        super().__init__(ce_weights, kl_weights, options)


class LinearDistillationLoss(_TeacherLoss):
    """`linear_distillation_loss` as a module."""

    _function = staticmethod(_linear.linear_distillation_loss)
    _known = _options.LINEAR_OPTIONS

    def __init__(
        self,
        *,
        alpha: float = 0.5,
        temperature: float = 1.0,
        beta: float = 0.0,
        **options: Unpack[LinearDistillationOptions],
    ) -> None:
        super().__init__(alpha, temperature, beta, options)

    def forward(
        self,
        hidden: Tensor,
        weight: Tensor,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        target: Tensor | None = None,
        *,
        bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> LossResult:
        tensors = (hidden, weight, teacher_hidden, teacher_weight, target)
        return self._call(*tensors, bias=bias, teacher_bias=teacher_bias, normalizer=normalizer)


class LinearTopKDistillationLoss(_TeacherLoss):
    """`linear_top_k_distillation_loss` as a module."""

    _function = staticmethod(_linear.linear_top_k_distillation_loss)
    _weigh = staticmethod(_weights.top_k_distillation)
    _known = _options.LINEAR_OPTIONS

    def __init__(
        self, *, alpha: float = 0.5, temperature: float = 1.0, beta: float = 0.0, **options: Unpack[LinearOptions]
    ) -> None:
        super().__init__(alpha, temperature, beta, options)

    def forward(
        self,
        hidden: Tensor,
        weight: Tensor,
        teacher_indices: Tensor,
        teacher_log_probs: Tensor,
        target: Tensor | None = None,
        *,
        bias: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> LossResult:
        tensors = (hidden, weight, teacher_indices, teacher_log_probs, target)
        return self._call(*tensors, bias=bias, normalizer=normalizer)
