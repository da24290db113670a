"""The losses as modules. Each keeps its function's keyword arguments, and checks them when it is built.

None has parameters: the linear ones are handed the weight, which is usually the tied embedding.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from typing_extensions import Unpack

from mnmt.losses import _linear, _logits, _options
from mnmt.losses._options import LinearOptions, LogitsOptions, PairedLinearOptions
from mnmt.losses._reduction import LossResult


class _Loss(nn.Module):
    _function: ClassVar[Callable[..., LossResult]]
    _known: ClassVar[Sequence[str]] = _options.LOGITS_OPTIONS

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__()
        _options.parse(options, self._known)
        self._options = dict(options)

    def _weights(self) -> dict[str, Any]:
        return {}

    def _call(self, *tensors: Tensor, normalizer: float | Tensor | None, **more: Any) -> LossResult:
        options = self._options if normalizer is None else {**self._options, "normalizer": normalizer}
        return self._function(*tensors, **self._weights(), **options, **more)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in {**self._weights(), **self._options}.items())


class _AlphaLoss(_Loss):
    def __init__(self, alpha: float, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        _options.crossconst_weights(alpha)
        self.alpha = alpha

    def _weights(self) -> dict[str, Any]:
        return {"alpha": self.alpha}


class _WeightedLoss(_Loss):
    def __init__(self, ce_weights: Sequence[float], kl_weights: Sequence[float], options: Mapping[str, Any]) -> None:
        super().__init__(options)
        _options.consistency_weights(ce_weights, kl_weights)
        self.ce_weights = tuple(ce_weights)
        self.kl_weights = tuple(kl_weights)

    def _weights(self) -> dict[str, Any]:
        return {"ce_weights": self.ce_weights, "kl_weights": self.kl_weights}


class CrossEntropyLoss(_Loss):
    """`cross_entropy` as a module."""

    _function = staticmethod(_logits.cross_entropy)

    def __init__(self, **options: Unpack[LogitsOptions]) -> None:
        super().__init__(options)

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


class LinearCrossEntropyLoss(_Loss):
    """`linear_cross_entropy` as a module."""

    _function = staticmethod(_linear.linear_cross_entropy)
    _known = _options.LINEAR_OPTIONS

    def __init__(self, **options: Unpack[LinearOptions]) -> None:
        super().__init__(options)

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
    _known = _options.PAIRED_LINEAR_OPTIONS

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
